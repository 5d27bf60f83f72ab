"""The adapter for `dm_env.Environment`s."""

import inspect
from collections.abc import Callable
from typing import Any

import dm_env
import jax
import numpy as np
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, HostEnv, Observation
from shoal.envs import native
from shoal.envs.host import seeding, simulators


def _feature_spec(leaf: specs.Array) -> specs.Array:
    if isinstance(leaf, specs.DiscreteArray):
        return specs.DiscreteArray(leaf.num_values)
    has_meaning = spaces.is_pixels(leaf) or isinstance(leaf, spaces.Feature)
    return leaf if has_meaning else specs.Array(leaf.shape, spaces.dtype(leaf))


def _env_spec(env: dm_env.Environment) -> EnvSpec:
    action = env.action_spec()
    if type(action) is specs.Array and action.dtype.kind == "f":
        action = specs.BoundedArray(action.shape, action.dtype, -np.inf, np.inf)
    if not isinstance(action, specs.BoundedArray):
        raise InputError(
            f"The action spec must be a dm_env DiscreteArray or BoundedArray, not {action!r}."
        )
    observation = jax.tree.map(_feature_spec, native.to_observation(env.observation_spec()))
    return native.make_spec(observation, action, None)


def adapt(example: dm_env.Environment, make: Callable[..., dm_env.Environment]) -> HostEnv:
    """Converts a `dm_env.Environment` to a `HostEnv`.

    Args:
      example: an env from which to read the specs. It is closed afterwards.
      make: makes more envs like it. It is passed `seed` if it has that argument.

    Returns:
      The `HostEnv`.
    """
    with example:
        spec = _env_spec(example)
    takes_seed = "seed" in inspect.signature(make).parameters

    def make_simulator(seed: int) -> simulators.Simulator:
        env = make(seed=seed) if takes_seed else make()
        if not takes_seed:
            seeding.seed_generators(seed, env)

        def reset(_: int | None) -> Observation:
            return native.to_observation(env.reset().observation)

        def step(action: Any) -> tuple[Observation, Any, Any, Any, Any]:
            timestep = env.step(np.asarray(action))
            obs = native.to_observation(timestep.observation)
            return obs, timestep.reward, np.asarray(timestep.discount).item(), timestep.last(), {}

        return simulators.Simulator(reset, step, env.close)

    return HostEnv(spec, lambda keys, _: simulators.open_pool(spec, make_simulator, keys))
