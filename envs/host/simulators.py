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
from shoal.envs import native
from shoal.envs.host import pools, seeding

# Where evaluation cuts an episode in a simulator that states no time limit, unless it is seen to
# have longer ones. Each of its steps takes Python's time.
FALLBACK_MAX_STEPS = 5_000


class Simulator(NamedTuple):
    """One env. Its observations, masks and actions are in its own forms.

    Attributes:
      reset: seed, or None to continue its random stream -> observation.
      step: action -> (observation, reward, discount, whether the episode ended).
      close: frees it.
    """

    reset: Callable[[int | None], Observation]
    step: Callable[[Any], tuple[Observation, Any, Any, Any]]
    close: Callable[[], None]


class Batcher:
    """Copies single observations out of simulators, which may reuse them, and stacks the copies."""

    def __init__(self, spec: EnvSpec) -> None:
        assert spec.native_observation
        self._spec, self._convert = spec, native.features_converter(spec)
        found, self._structure = jax.tree.flatten_with_path(spec.native_observation.features)
        self._paths = [[getattr(p, "key", getattr(p, "idx", 0)) for p in path] for path, _ in found]
        self._leaves = [leaf for _, leaf in found]

    def copy(self, obs: Observation) -> list[np.ndarray]:
        """Returns the features' arrays, and then any mask. With none, every action is legal."""
        arrays = [
            np.array(functools.reduce(operator.getitem, p, obs.features)) for p in self._paths
        ]
        declared = self._spec.observation.action_mask
        if declared is None:
            if obs.action_mask is not None and not spaces.is_continuous(self._spec):
                raise InputError(
                    "The simulator gives an action mask now, and gave none when it started. Give "
                    "one from `reset` too."
                )
            return arrays
        if obs.action_mask is None:
            return [*arrays, np.ones(declared.shape, bool)]
        return [*arrays, native.to_agent_mask(self._spec, obs.action_mask)]

    def stack(self, copies: Sequence[list[np.ndarray]]) -> Observation:
        """Returns the observations of many `copy`s as one batch."""
        batches = [np.array(each) for each in zip(*copies, strict=True)]
        for batch, leaf in zip(batches, self._leaves, strict=False):
            if batch.dtype.kind == "f" and leaf.dtype.kind != "f" and (batch % 1).any():
                raise InputError(
                    f"The simulator declares observations of {leaf.dtype}, but they have fractions."
                )
        features = jax.tree.unflatten(self._structure, batches[: len(self._leaves)])
        return Observation(self._convert(features), *batches[len(self._leaves) :])


def pool(
    spec: EnvSpec, make: Callable[[int], Simulator], keys: np.ndarray, isolated: bool = True
) -> Pool:
    """Opens a simulator for each key.

    Args:
      spec: from `native.make_spec`.
      make: seed -> simulator.
      keys: uint32 [N, 2].
      isolated: whether each simulator gets its own stream of `random` and `np.random`. That takes
        some microseconds a step, which those that are known to use neither can save.
    """
    batcher, seeds = Batcher(spec), pools.seeds(keys)
    borrowed: Any = seeding.borrowed if isolated else contextlib.nullcontext

    def caller(seed: int) -> Callable[..., Any]:
        return seeding.Stream(seed).call if isolated else operator.call

    def advance(env: Simulator, action: Any) -> tuple[Any, ...]:
        obs, reward, discount, last = env.step(action)
        next_obs = batcher.copy(obs)
        start = batcher.copy(env.reset(None)) if last else next_obs
        reward = reward if isinstance(reward, float) else np.asarray(reward, float).item()
        return start, next_obs, reward, float(discount), bool(last)

    with borrowed():
        # Seeds have 31 bits, so no env steps on a stream that another was made with.
        envs = [caller(seed + 2**31)(make, seed) for seed in seeds]
        calls = [caller(seed) for seed in seeds]
        each = zip(calls, envs, seeds, strict=True)
        starts = [batcher.copy(call(env.reset, seed)) for call, env, seed in each]
    latest = [(start, start, 0.0, 1.0, False) for start in starts]

    def step(_: np.ndarray, actions: np.ndarray, live: np.ndarray | None) -> PoolStep:
        actions = native.to_env_action(spec, actions)
        with borrowed():
            for i in range(len(envs)) if live is None else np.flatnonzero(live):
                latest[i] = calls[i](advance, envs[i], actions[i])
        starts, finals, *numbers = zip(*latest, strict=True)
        reward, discount, last = map(np.array, numbers)
        next_obs = batcher.stack(finals)
        obs = batcher.stack(starts) if last.any() else next_obs
        return PoolStep(obs, reward, discount, last, next_obs, reward, last)

    def close() -> None:
        for env in envs:
            env.close()

    return Pool(batcher.stack(starts), step, close)
