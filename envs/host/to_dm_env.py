"""Shoal's envs as `dm_env.Environment`s."""

from typing import Any

import dm_env
import jax
import numpy as np
from dm_env import specs

from shoal.blocks import trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Env, HostEnv, Observation, PyTree
from shoal.envs.host import from_jax


class _Environment(dm_env.Environment):
    def __init__(self, env: HostEnv, seed: int) -> None:
        self._spec, self._random = env.spec, np.random.default_rng(seed)
        self._action, self._offset = env.spec.action, np.zeros((), int)
        own = env.spec.native_action
        if own and own.dtype.kind != "f" and (own.minimum.any() or len(own.shape) > 1):
            self._action, self._offset = own, own.minimum
        self._pool = env.open(self._keys(), 1)
        self._reopen = lambda: env.open(self._keys(), 1)
        self._obs, self._is_fresh = self._pool.obs, True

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
        self._is_fresh = False
        return dm_env.restart(self._seen(self._obs))

    def step(self, action: Any) -> dm_env.TimeStep:
        if self._is_fresh:
            return self.reset()
        actions = np.asarray(action) - self._offset
        actions = actions.astype(self._spec.action.dtype).reshape(1, *self._spec.action.shape)
        step = self._pool.step(self._keys(2), actions, None)
        self._obs, self._is_fresh = step.obs, bool(step.last[0])
        kind = dm_env.StepType.LAST if self._is_fresh else dm_env.StepType.MID
        reward, discount = np.float64(step.reward[0]), np.float64(step.discount[0])
        return dm_env.TimeStep(kind, reward, discount, self._seen(step.next_obs))

    def observation_spec(self) -> PyTree:
        return self._outward(self._spec.observation)

    def action_spec(self) -> specs.BoundedArray:
        return self._action

    def close(self) -> None:
        self._pool.close()


def as_dm_env(env: Env | HostEnv, seed: int = 0) -> dm_env.Environment:
    """Any of Shoal's envs as a `dm_env.Environment`.

    Its observations are the features. If there is a mask, they are a dict with the entry
    `action_mask`, beside the features' own entries or else beside `features`. Its actions are the
    env's own, as a trained policy returns them.
    """
    if not isinstance(env, Env | HostEnv):
        raise InputError(f"as_dm_env takes what envs.make or envs.adapt gives, not {env!r}.")
    return _Environment(from_jax.on_host(env), seed)
