"""`dm_env.Environment`s as Shoal's envs."""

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


def _feature(leaf: specs.Array) -> specs.Array:
    if isinstance(leaf, specs.DiscreteArray):
        return specs.DiscreteArray(leaf.num_values)
    is_declared = spaces.is_pixels(leaf) or isinstance(leaf, spaces.Feature)
    return leaf if is_declared else specs.Array(leaf.shape, spaces.dtype(leaf))


def _spec(env: dm_env.Environment) -> EnvSpec:
    action = env.action_spec()
    if type(action) is specs.Array and action.dtype.kind == "f":
        action = specs.BoundedArray(action.shape, action.dtype, -np.inf, np.inf)
    if not isinstance(action, specs.BoundedArray):
        raise InputError(
            f"The action spec must be a dm_env DiscreteArray or BoundedArray, not {action!r}."
        )
    observation = jax.tree.map(_feature, native.to_observation(env.observation_spec()))
    return native.make_spec(observation, action, None)


def adapt(example: dm_env.Environment, make: Callable[..., dm_env.Environment]) -> HostEnv:
    """An env, which is closed, given a function that makes more like it from a `seed`."""
    with example:
        spec = _spec(example)
    takes_seed = "seed" in inspect.signature(make).parameters

    def simulator(seed: int) -> simulators.Simulator:
        env = make(seed=seed) if takes_seed else make()
        if not takes_seed:
            seeding.seed_generators(seed, env)

        def step(action: Any) -> tuple[Observation, Any, Any, Any]:
            timestep = env.step(np.asarray(action))
            discount = np.asarray(timestep.discount).item()
            return (
                native.to_observation(timestep.observation),
                timestep.reward,
                discount,
                timestep.last(),
            )

        return simulators.Simulator(
            lambda _: native.to_observation(env.reset().observation), step, env.close
        )

    return HostEnv(spec, lambda keys, _: simulators.pool(spec, simulator, keys))
