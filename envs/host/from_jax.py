"""Steps an env that is written in JAX from the host, as if it were a simulator."""

from typing import Any

import jax
import numpy as np

from shoal.blocks import rollout, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Env, HostEnv, Pool, PoolStep, PyTree


def on_host(env: Env | HostEnv) -> HostEnv:
    """Converts an env to a `HostEnv`, so that it trains in the loop that simulators use.

    A run sees the same episodes as it would on the device.

    Args:
      env: an env from `make` or `adapt`. A `HostEnv` is returned unchanged.

    Returns:
      A `HostEnv` with the same spec, fixed to the env's current parameters.

    Examples:
      >>> import numpy as np
      >>> from shoal import envs
      >>> env = envs.on_host(envs.make("toy:constant"))
      >>> pool = env.open(np.zeros((3, 2), np.uint32), 1)  # A key for each env, and one thread.
      >>> pool.obs.features.shape
      (3, 1)
      >>> pool.close()
    """
    if isinstance(env, HostEnv):
        return env
    if rollout.has_copy_number(env.params):
        raise InputError("A pool mixes the copies of several runs, so it cannot have per_copy.")

    def reset(key: Array) -> tuple[PyTree, PyTree]:
        state, timestep = env.init(trees.as_key(key), env.params)
        return trees.as_arrays((state, timestep.observation))

    def step_and_reset(keys: Array, state: PyTree, action: Array) -> tuple[PyTree, PoolStep]:
        state, timestep = env.step(trees.as_key(keys[0]), state, action)
        _, reward, discount, next_obs = timestep
        last, score = timestep.last(), rollout.reported_reward(env, state, timestep)
        metrics = rollout.reported_metrics(env, state) or None
        state, obs = trees.select(last, reset(keys[1]), (state, next_obs))
        return state, PoolStep(obs, reward, discount, last, next_obs, score, last, metrics)

    reset_all, step_all = jax.jit(jax.vmap(reset)), jax.jit(jax.vmap(step_and_reset))

    def open_pool(keys: np.ndarray, threads: int) -> Pool:
        states, obs = reset_all(keys)

        def step(keys: np.ndarray, actions: np.ndarray, live: Any) -> PoolStep:
            nonlocal states
            states, pool_step = step_all(keys, states, actions)
            return jax.device_get(pool_step)

        return Pool(jax.device_get(obs), step, lambda: None)

    return HostEnv(env.spec, open_pool, metrics=tuple(rollout.metric_names(env)))
