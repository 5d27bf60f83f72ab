"""An env that is written in JAX, stepped from the host as a simulator is."""

from typing import Any

import jax
import numpy as np

from shoal.blocks import trees
from shoal.blocks.types import Array, Env, HostEnv, Pool, PoolStep, PyTree


def on_host(env: Env | HostEnv) -> HostEnv:
    """An env as a `HostEnv`. A run in it has the episodes that it would have on the device."""
    if isinstance(env, HostEnv):
        return env

    def start(key: Array) -> tuple[PyTree, PyTree]:
        state, timestep = env.init(trees.as_key(key), env.params)
        return trees.as_arrays((state, timestep.observation))

    def advance(keys: Array, state: PyTree, action: Array) -> tuple[PyTree, PoolStep]:
        state, timestep = env.step(trees.as_key(keys[0]), state, action)
        _, reward, discount, next_obs = timestep
        last = timestep.last()
        state, obs = trees.select(last, start(keys[1]), (state, next_obs))
        return state, PoolStep(obs, reward, discount, last, next_obs, reward, last)

    start_all, advance_all = jax.jit(jax.vmap(start)), jax.jit(jax.vmap(advance))

    def open_pool(keys: np.ndarray, threads: int) -> Pool:
        states, obs = start_all(keys)

        def step(keys: np.ndarray, actions: np.ndarray, live: Any) -> PoolStep:
            nonlocal states
            states, outcome = advance_all(keys, states, actions)
            return jax.device_get(outcome)

        return Pool(jax.device_get(obs), step, lambda: None)

    return HostEnv(env.spec, open_pool)
