"""A `Pool` of envs that are Python objects, which it steps one after another."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, Observation, Pool, PoolStep
from shoal.envs import episode_metrics, native
from shoal.envs.host import pools, seeding

# Evaluation cuts episodes at this length in a simulator that states no time limit, unless longer
# episodes were seen. It is low because every step runs in Python.
FALLBACK_MAX_STEPS = 5_000


class Simulator(NamedTuple):
    """One env, with observations, masks and actions in their native forms.

    Attributes:
      reset: seed, or None to continue its random stream -> observation.
      step: action -> (observation, reward, discount, whether the episode ended, `info`).
      close: frees its resources.
    """

    reset: Callable[[int | None], Observation]
    step: Callable[[Any], tuple[Observation, Any, Any, Any, Any]]
    close: Callable[[], None]


class Batcher:
    """Copies observations out of simulators, which may reuse their arrays, and stacks them."""

    def __init__(self, spec: EnvSpec) -> None:
        assert spec.native_observation
        self._spec, self._convert = spec, native.features_converter(spec)
        leaves, self._structure = jax.tree.flatten_with_path(spec.native_observation.features)
        self._paths = [
            [getattr(entry, "key", getattr(entry, "idx", 0)) for entry in path]
            for path, _ in leaves
        ]
        self._leaf_specs = [leaf for _, leaf in leaves]

    def copy(self, obs: Observation) -> list[np.ndarray]:
        """Returns copies of an observation's features, and then its mask if the spec has one.

        Where the spec has a mask and this observation has none, every action is legal.
        """
        arrays = [
            np.array(functools.reduce(operator.getitem, path, obs.features)) for path in self._paths
        ]
        mask_spec = self._spec.observation.action_mask
        if mask_spec is None:
            if obs.action_mask is not None and not spaces.is_continuous(self._spec):
                raise InputError(
                    "The simulator gives an action mask now, and gave none when it started. Give "
                    "one from `reset` too."
                )
            return arrays
        if obs.action_mask is None:
            return [*arrays, np.ones(mask_spec.shape, bool)]
        return [*arrays, native.to_agent_mask(self._spec, obs.action_mask)]

    def stack(self, copies: Sequence[list[np.ndarray]]) -> Observation:
        """Returns N results of `copy` as one `Observation` with arrays of shape [N, ...]."""
        batches = [np.array(arrays) for arrays in zip(*copies, strict=True)]
        for batch, leaf in zip(batches, self._leaf_specs, strict=False):
            if batch.dtype.kind == "f" and leaf.dtype.kind != "f" and (batch % 1).any():
                raise InputError(
                    f"The simulator declares observations of {leaf.dtype}, but they have fractions."
                )
        num_features = len(self._leaf_specs)
        features = jax.tree.unflatten(self._structure, batches[:num_features])
        return Observation(self._convert(features), *batches[num_features:])


def open_pool(
    spec: EnvSpec,
    make: Callable[[int], Simulator],
    keys: np.ndarray,
    isolate_rng: bool = True,
    info: bool = False,
) -> Pool:
    """Opens a simulator for each key.

    Args:
      spec: from `native.make_spec`.
      make: seed -> simulator.
      keys: uint32 [N, 2].
      isolate_rng: whether each simulator gets its own stream of `random` and `np.random`. That
        costs some microseconds a step, so turn it off for envs that are known to use neither.
      info: whether steps are to have each simulator's `info`.

    Returns:
      A pool of the N simulators, already reset.
    """
    batcher, seeds = Batcher(spec), pools.seeds(keys)
    rng_guard: Any = seeding.borrow_global_rngs if isolate_rng else contextlib.nullcontext

    def caller(seed: int) -> Callable[..., Any]:
        return seeding.Stream(seed).call if isolate_rng else operator.call

    def step_and_reset(env: Simulator, action: Any) -> tuple[Any, ...]:
        raw, reward, discount, last, said = env.step(action)
        # A reset may change the same dict.
        said = dict(episode_metrics.entries(said)) if info else None
        next_obs = batcher.copy(raw)
        obs = batcher.copy(env.reset(None)) if last else next_obs
        reward = reward if isinstance(reward, float) else np.asarray(reward, float).item()
        return obs, next_obs, reward, float(discount), bool(last), said

    with rng_guard():
        # Seeds have 31 bits, so with this offset constructors never share a stream with steps.
        envs = [caller(seed + 2**31)(make, seed) for seed in seeds]
        calls = [caller(seed) for seed in seeds]
        first_obs = [
            batcher.copy(call(env.reset, seed))
            for call, env, seed in zip(calls, envs, seeds, strict=True)
        ]
    latest_steps: list[Any] = [(obs, obs, 0.0, 1.0, False, {}) for obs in first_obs]

    def step(_: np.ndarray, actions: np.ndarray, live: np.ndarray | None) -> PoolStep:
        actions = native.to_env_action(spec, actions)
        with rng_guard():
            for i in range(len(envs)) if live is None else np.flatnonzero(live):
                latest_steps[i] = calls[i](step_and_reset, envs[i], actions[i])
        obs_rows, next_obs_rows, *scalars, infos = zip(*latest_steps, strict=True)
        reward, discount, last = map(np.array, scalars)
        next_obs = batcher.stack(next_obs_rows)
        obs = batcher.stack(obs_rows) if last.any() else next_obs
        said = np.array(infos, object) if info else None
        return PoolStep(obs, reward, discount, last, next_obs, reward, last, info=said)

    def close() -> None:
        for env in envs:
            env.close()

    return Pool(batcher.stack(first_obs), step, close)
