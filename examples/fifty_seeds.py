"""Trains 50 seeds, runs all 50 policies, and then runs the best one in gymnax's own env."""

import jax

from shoal.agents import experiment

runs = experiment.train("ppo", "gymnax:CartPole-v1", steps=50_000, seeds=50)

import gymnax  # noqa: E402 - importing it starts JAX, which must come after Shoal sets up devices

env, params = gymnax.make("CartPole-v1")
key = jax.random.key(0)
obs, state = env.reset(key, params)
print("The actions of all 50:", runs.policy()(obs))

best, total, terminated, truncated = runs.best().policy(), 0.0, False, False
while not (terminated or truncated):
    key, step_key = jax.random.split(key)
    obs, state, reward, terminated, truncated, _ = env.step(step_key, state, best(obs), params)
    total += reward
print("The return of the best:", total)
