"""An evolution strategy over PPO's hyperparameters, entirely inside one jit."""

import jax
import jax.numpy as jnp

from shoal import envs
from shoal.agents import ppo
from shoal.blocks import objectives

GENERATIONS, POPULATION, PARENTS, SEEDS = 8, 12, 3, 2

env = envs.make("toy:match")
config = ppo.Config(num_envs=16, unroll_length=8, hidden_sizes=(16,))
score = objectives.objective(ppo.make(env.spec, config), env, config, 2048, measure="area")


def generation(mean: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Samples exponents around a mean, and moves the mean to the average of the best few."""
    noise_key, seed_key = jax.random.split(key)
    exponents = mean + 0.5 * jax.random.normal(noise_key, (POPULATION, 2))
    hypers = ppo.Hypers(learning_rate=10 ** exponents[:, 0], entropy_cost=10 ** exponents[:, 1])
    scores = score(jax.random.split(seed_key, SEEDS), hypers).mean(axis=1)
    best = jnp.argsort(scores, descending=True)[:PARENTS]
    return exponents[best].mean(axis=0), jnp.median(scores)


@jax.jit
def evolve(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.lax.scan(generation, jnp.array([-4.5, -1.0]), jax.random.split(key, GENERATIONS))


mean, medians = evolve(jax.random.key(0))
print(f"learning_rate = {10 ** mean[0]:.2g}, entropy_cost = {10 ** mean[1]:.2g}")
print("Median score by generation:", *(f"{median:.2f}" for median in medians))
