"""A whole training run as one pure function, under your own vmap, with your own network."""

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal import envs
from shoal.agents import ppo
from shoal.blocks import loops
from shoal.blocks.types import Observation


def network(obs: Observation, num_outputs: int) -> tuple[jax.Array, jax.Array]:
    hidden = hk.nets.MLP([32, 32], activate_final=True)(obs.features)
    return hk.Linear(num_outputs, w_init=jnp.zeros)(hidden), hk.Linear(1)(hidden)


env, config = envs.make("gymnax:CartPole-v1"), ppo.Config(num_envs=16)
agent = ppo.make(env.spec, config, network=network, optimizer=optax.rmsprop)
train = loops.whole_run(agent, env, config, steps=30_000)


def final_return(key: jax.Array, learning_rate: float) -> jax.Array:
    metrics = train(key, ppo.Hypers(learning_rate=learning_rate)).metrics
    return jnp.nanmean(metrics["return"][-5:])


keys, rates = jax.random.split(jax.random.key(0), 2), jnp.array([0, 1e-3])
over_both = jax.vmap(jax.vmap(final_return, (0, None)), (None, 0))
print("Returns by learning rate and seed:", jax.jit(over_both)(keys, rates), sep="\n")
