"""`dm_env.Environment`s as Shoal's envs, and Shoal's envs as those."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import dm_env
import jax
import numpy as np
from dm_env import specs

from shoal.blocks import spaces, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Env, EnvSpec, HostEnv, Observation, Pool, PoolStep, PyTree
from shoal.envs import hosted, pools, wrappers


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


class _Environment(dm_env.Environment):
    def __init__(self, env: HostEnv, seed: int) -> None:
        self._spec, self._random = env.spec, np.random.default_rng(seed)
        self._pool = env.open(self._keys(), 1)
        self._reopen = lambda: env.open(self._keys(), 1)
        self._obs, self._is_fresh, self._has_begun = self._pool.obs, True, False

    def _keys(self, *shape: int) -> np.ndarray:
        return self._random.integers(2**32, size=(1, *shape, 2), dtype=np.uint32)

    @staticmethod
    def _outward(obs: Observation) -> PyTree:
        features, mask = obs
        if mask is None:
            return features
        named = features if isinstance(features, dict) else {"features": features}
        return named | {"action_mask": mask}

    def _seen(self, batch: Observation) -> PyTree:
        def convert(leaf: specs.Array, x: np.ndarray) -> np.ndarray:
            return np.array(x, leaf.dtype)

        return self._outward(jax.tree.map(convert, self._spec.observation, trees.take(batch, 0)))

    def reset(self) -> dm_env.TimeStep:
        if not self._is_fresh:
            self._pool.close()
            self._pool = self._reopen()
            self._obs = self._pool.obs
        self._is_fresh, self._has_begun = False, True
        return dm_env.restart(self._seen(self._obs))

    def step(self, action: Any) -> dm_env.TimeStep:
        if not self._has_begun:
            return self.reset()
        actions = np.asarray(action, self._spec.action.dtype).reshape(1, *self._spec.action.shape)
        step = self._pool.step(self._keys(2), actions, None)
        self._obs, self._is_fresh = step.obs, bool(step.last[0])
        self._has_begun = not self._is_fresh
        kind = dm_env.StepType.LAST if self._is_fresh else dm_env.StepType.MID
        reward, discount = np.float64(step.reward[0]), np.float64(step.discount[0])
        return dm_env.TimeStep(kind, reward, discount, self._seen(step.next_obs))

    def observation_spec(self) -> PyTree:
        return self._outward(self._spec.observation)

    def action_spec(self) -> specs.BoundedArray:
        return self._spec.action

    def close(self) -> None:
        self._pool.close()


def as_dm_env(env: Env | HostEnv, seed: int = 0) -> dm_env.Environment:
    """Any of Shoal's envs as a `dm_env.Environment`.

    Its observations are the features. If there is a mask, they are a dict with the entry
    `action_mask`, beside the features' own entries or else beside `features`.
    """
    if not isinstance(env, Env | HostEnv):
        raise InputError(f"as_dm_env takes what envs.make or envs.adapt gives, not {env!r}.")
    return _Environment(hosted.on_host(env), seed)
