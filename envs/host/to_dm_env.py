"""Presents Shoal's envs as `dm_env.Environment`s."""

from typing import Any

import dm_env
import jax
import numpy as np
from dm_env import specs

from shoal.blocks import trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Env, HostEnv, Observation, PyTree
from shoal.envs.host import from_jax


def _merge_mask(obs: Observation) -> PyTree:
    """Returns the features, with any mask among them as the entry `action_mask`."""
    features, mask = obs
    if mask is None:
        return features
    named = features if isinstance(features, dict) else {"features": features}
    return named | {"action_mask": mask}


class _Environment(dm_env.Environment):
    """A pool of one env, behind dm_env's interface."""

    def __init__(self, env: HostEnv, seed: int) -> None:
        self._env, self._spec, self._rng = env, env.spec, np.random.default_rng(seed)
        self._action_spec, self._action_offset = env.spec.action, np.zeros((), int)
        native = env.spec.native_action
        if native and native.dtype.kind != "f" and (native.minimum.any() or len(native.shape) > 1):
            self._action_spec, self._action_offset = native, native.minimum
        self._pool = env.open(self._new_keys(), 1)
        # The pool resets by itself, so an episode may have started that the caller has not seen.
        self._obs, self._at_episode_start = self._pool.obs, True

    def _new_keys(self, *shape: int) -> np.ndarray:
        return self._rng.integers(2**32, size=(1, *shape, 2), dtype=np.uint32)

    def _unbatch(self, batch: Observation) -> PyTree:
        def cast(leaf: specs.Array, x: np.ndarray) -> np.ndarray:
            return np.array(x, leaf.dtype)

        return _merge_mask(jax.tree.map(cast, self._spec.observation, trees.take(batch, 0)))

    def reset(self) -> dm_env.TimeStep:
        if not self._at_episode_start:
            self._pool.close()
            self._pool = self._env.open(self._new_keys(), 1)
            self._obs = self._pool.obs
        self._at_episode_start = False
        return dm_env.restart(self._unbatch(self._obs))

    def step(self, action: Any) -> dm_env.TimeStep:
        if self._at_episode_start:
            return self.reset()
        actions = np.asarray(action) - self._action_offset
        actions = actions.astype(self._spec.action.dtype).reshape(1, *self._spec.action.shape)
        step = self._pool.step(self._new_keys(2), actions, None)
        self._obs, self._at_episode_start = step.obs, bool(step.last[0])
        step_type = dm_env.StepType.LAST if step.last[0] else dm_env.StepType.MID
        reward, discount = np.float64(step.reward[0]), np.float64(step.discount[0])
        return dm_env.TimeStep(step_type, reward, discount, self._unbatch(step.next_obs))

    def observation_spec(self) -> PyTree:
        return _merge_mask(self._spec.observation)

    def action_spec(self) -> specs.BoundedArray:
        return self._action_spec

    def close(self) -> None:
        self._pool.close()


def as_dm_env(env: Env | HostEnv, seed: int = 0) -> dm_env.Environment:
    """Converts an env to a `dm_env.Environment`.

    Args:
      env: an env from `make` or `adapt`.
      seed: seeds all of its episodes.

    Returns:
      An environment whose observations are the env's features. If the env has an action mask, they
      are a dict with the entry `action_mask`, beside the features' own entries or else beside
      `features`. It takes the env's native actions, which is what a trained policy returns.

    Examples:
      >>> from shoal import envs
      >>> env = envs.as_dm_env(envs.make("toy:constant", reward=2.0))
      >>> env.reset().observation
      array([1.], dtype=float32)
      >>> float(env.step(0).reward)
      2.0
    """
    if not isinstance(env, Env | HostEnv):
        raise InputError(f"as_dm_env takes what envs.make or envs.adapt returns, not {env!r}.")
    return _Environment(from_jax.on_host(env), seed)
