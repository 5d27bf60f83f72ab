"""A policy objective for ppo, learned by evolution strategies over the weights of a small network.

It follows the idea of "Discovered Policy Optimisation" (Lu et al., 2022), but starts from nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from shoal import envs
from shoal.agents import ppo
from shoal.blocks import losses, objectives, settings

GENERATIONS, PAIRS, NOISE = 12, 8, 0.2
START = {"hidden": np.random.default_rng(0).normal(size=(3, 8)), "output": np.zeros(8)}


@settings.hypers
class Hypers(ppo.Hypers):
    objective: Any = settings.setting(START, "The weights of the policy objective.")


def loss(policy: Any, value: Any, sample: ppo.Sample, hypers: Hypers) -> dict[str, Any]:
    change = policy.log_prob(sample.raw_action) - sample.log_prob
    inputs = jnp.array([change, change * sample.advantage, change**2])
    learned = jnp.tanh(inputs @ hypers.objective["hidden"]) @ hypers.objective["output"]
    return {"loss": learned + losses.squared_error(value, sample.target)}


env = envs.make("toy:match")
config = ppo.Config(num_envs=16, unroll_length=8, num_minibatches=2, hidden_sizes=(16,))
score = objectives.objective(
    ppo.make(env.spec, config, loss=loss), env, config, 2048, measure="area"
)
start, unravel = ravel_pytree(START)


def scores(key: jax.Array, population: jax.Array) -> jax.Array:
    hypers = Hypers(learning_rate=0.01, objective=jax.vmap(unravel)(population))
    return score(jax.random.split(key, 2), hypers).mean(axis=1)


def generation(mean: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Scores the mean, and moves it along antithetic noise that is weighted by ranks."""
    noise_key, seed_key = jax.random.split(key)
    noise = NOISE * jax.random.normal(noise_key, (PAIRS, mean.size))
    noise = jnp.concatenate([noise, -noise])
    found = scores(seed_key, jnp.vstack([mean, mean + noise]))
    ranks = found[1:].argsort().argsort() / (len(noise) - 1) - 0.5
    return mean + ranks @ noise / 2, found[0]


keys = jax.random.split(jax.random.key(0), GENERATIONS)
_, history = jax.jit(lambda: jax.lax.scan(generation, start, keys))()
print("Mean training return by generation:", *(f"{x:.2f}" for x in history))
