"""Tunes ppo's discount and lambda by gradient ascent on the return that training ends with."""

import jax
import jax.numpy as jnp
import optax

from shoal import envs
from shoal.agents import ppo
from shoal.blocks import objectives

env = envs.make("gymnax:Pendulum-v1", g=1.0, max_steps_in_episode=30)
config = ppo.Config(
    num_envs=32, unroll_length=30, num_epochs=1, num_minibatches=2, hidden_sizes=(16,)
)
objective = objectives.objective(ppo.make(env.spec, config), env, config, 9_600, eval_episodes=64)
optimizer = optax.adam(0.3)


def score(logits: jax.Array, key: jax.Array) -> jax.Array:
    discount, gae_lambda = jax.nn.sigmoid(logits)
    hypers = ppo.Hypers(learning_rate=0.01, discount=discount, gae_lambda=gae_lambda)
    return objective(jax.random.split(key, 4), hypers).mean()


value_and_slope = jax.jit(jax.value_and_grad(score))
first = logits = jnp.array([-1.0, -1.0])
state = optimizer.init(logits)
for key in jax.random.split(jax.random.key(0), 15):
    updates, state = optimizer.update(-value_and_slope(logits, key)[1], state)
    logits += updates

for name, start, end in zip(("discount", "lambda"), first, logits, strict=True):
    print(f"{name} went from {jax.nn.sigmoid(start):.2f} to {jax.nn.sigmoid(end):.2f}")
before, after = (value_and_slope(x, jax.random.key(1))[0] for x in (first, logits))
print(f"On new seeds the return went from {before:.1f} to {after:.1f}, up by {after - before:.1f}")
