"""`dm_env.Environment`s as Shoal's envs."""

import inspect
import warnings
from collections.abc import Callable

import dm_env
import jax
import numpy as np
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.types import EnvSpec, HostEnv, Observation, Pool, PoolStep
from shoal.envs import pools, wrappers


def _feature(leaf: specs.Array) -> specs.Array:
    if spaces.is_categorical(leaf):
        return specs.DiscreteArray(leaf.num_values)
    return leaf if spaces.is_pixels(leaf) else specs.Array(leaf.shape, spaces.dtype(leaf))


def _spec(env: dm_env.Environment) -> EnvSpec:
    features, mask = wrappers.observe(env.observation_spec())
    action = env.action_spec()
    if isinstance(action, specs.BoundedArray):
        action = action.replace(dtype=spaces.dtype(action))
    elif isinstance(action, specs.Array) and np.issubdtype(action.dtype, np.floating):
        action = specs.BoundedArray(action.shape, np.float32, -np.inf, np.inf)
    mask = mask and specs.Array(mask.shape, bool)
    spec = EnvSpec(Observation(jax.tree.map(_feature, features), mask), action)
    spaces.check(spec)
    return spec


def adapt(example: dm_env.Environment, make: Callable[..., dm_env.Environment]) -> HostEnv:
    """An env, which is closed, given a function that makes more like it from a `seed`."""
    with example:
        spec, own = _spec(example), example.action_spec()
    # A bound that was rounded to float32 may lie outside the real one.
    bounds = getattr(own, "minimum", -np.inf), getattr(own, "maximum", np.inf)
    takes_seed = "seed" in inspect.signature(make).parameters
    if not takes_seed:
        warnings.warn(
            "A dm_env.Environment cannot be seeded from outside. Give its factory an argument "
            "`seed`, or runs cannot be repeated, and all envs may share one random stream.",
            stacklevel=2,
        )

    def observe(timestep: dm_env.TimeStep) -> Observation:
        return jax.tree.map(lambda x: np.array(x)[None], wrappers.observe(timestep.observation))

    def open_one(keys: np.ndarray) -> Pool:
        env = make(seed=pools.seeds(keys)[0]) if takes_seed else make()

        def step(_: np.ndarray, actions: np.ndarray, live: np.ndarray | None) -> PoolStep:
            timestep = env.step(np.asarray(actions[0].astype(own.dtype).clip(*bounds)))
            next_obs, last = observe(timestep), np.array([timestep.last()])
            obs = observe(env.reset()) if timestep.last() else next_obs
            reward, discount = (np.reshape(x, 1) for x in (timestep.reward, timestep.discount))
            return PoolStep(obs, reward, discount, last, next_obs, reward, last)

        return Pool(observe(env.reset()), step, env.close)

    return HostEnv(spec, lambda keys, _: pools.joined(open_one, 1, keys))
