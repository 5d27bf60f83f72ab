"""The wrappers that simulators have too: episode metrics, and the previous action and reward."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from shoal.blocks import rollout, spaces
from shoal.blocks.types import EnvSpec, HostEnv, Observation, Pool, PoolStep, PyTree, Video
from shoal.envs import episode_metrics as reductions
from shoal.envs.host import simulators


def _reducing(
    open_pool: Callable[..., Pool], found: Mapping[str, tuple[str, str]], *arguments: Any
) -> Pool:
    pool, size = open_pool(*arguments, info=True), len(arguments[0])
    totals, counts = ({name: np.zeros(size) for name in found} for _ in range(2))

    def step(*arguments: Any) -> PoolStep:
        result, metrics = pool.step(*arguments), {}
        for i, info in enumerate(result.info):
            given = dict(reductions.entries(info))
            for name, (entry, reduction) in found.items():
                if entry in given:
                    rollout.check_metric(entry, given[entry])
                    so_far, value = (
                        (totals[name][i], counts[name][i]),
                        np.asarray(given[entry], float),
                    )
                    totals[name][i] = reductions.add(np, reduction, *so_far, value.item())
                    counts[name][i] += 1
        for name, (_, reduction) in found.items():
            metrics[name] = np.where(counts[name] + (reduction == "sum"), totals[name], np.nan)
            for part in (totals, counts):
                part[name][np.asarray(result.over, bool)] = 0
        return result._replace(info=None, metrics=(result.metrics or {}) | metrics)

    return pool._replace(step=step)


def _random_action(rng: np.random.Generator, spec: EnvSpec, mask: Any) -> np.ndarray:
    if spaces.is_continuous(spec):
        return rng.uniform(-1, 1, spec.action.shape).clip(spec.action.minimum, spec.action.maximum)
    if mask is None:
        return rng.integers(spaces.num_values(spec)).reshape(spec.action.shape)
    preferences = rng.random(mask.shape) + mask
    if spec.joint_mask:
        return np.array(np.unravel_index(preferences.argmax(), mask.shape))
    return preferences.argmax(axis=-1)


def _sample_of_info(env: HostEnv, wanted: Sequence[str]) -> dict[str, Any]:
    """Plays at random until an episode ends, or until `info` has had all of some names."""
    rng, keys, seen = np.random.default_rng(0), np.zeros((1, 2, 2), np.uint32), dict[str, Any]()
    with contextlib.closing(env.open(keys[:, 0], 1, info=True)) as pool:  # type: ignore[call-arg]
        mask = pool.obs.action_mask
        for _ in range(env.spec.time_limit or simulators.FALLBACK_MAX_STEPS):
            action = _random_action(rng, env.spec, None if mask is None else mask[0])
            step = pool.step(keys, np.asarray(action, env.spec.action.dtype)[None], None)
            seen, mask = seen | dict(reductions.entries(step.info[0])), step.obs.action_mask
            if step.over[0] or all(reductions.split(name)[0] in seen for name in wanted):
                break
    return seen


def episode_metrics(env: HostEnv, wanted: Sequence[str]) -> HostEnv:
    """Returns a simulator that reports some entries of its `info`, each with its reduction."""
    has_info = "info" in inspect.signature(env.open).parameters
    found = reductions.resolve(wanted, _sample_of_info(env, wanted) if has_info else {})
    open_pool = functools.partial(_reducing, env.open, found)
    return env._replace(open=open_pool, metrics=(*env.metrics, *found))


def _remembering(pool: Pool, none: np.ndarray, join: Callable[..., PyTree]) -> Pool:
    def showing(obs: Observation, actions: Any, rewards: Any, first: Any) -> Observation:
        first = np.asarray(first, bool)
        actions = np.where(first.reshape(-1, *(1,) * none.ndim), none, actions).astype(none.dtype)
        rewards = np.where(first, 0, rewards).astype(np.float32)
        return obs._replace(features=join(obs.features, actions, rewards))

    def step(keys: Any, actions: np.ndarray, live: Any) -> PoolStep:
        result = pool.step(keys, actions, live)
        return result._replace(
            obs=showing(result.obs, actions, result.reward, result.last),
            next_obs=showing(result.next_obs, actions, result.reward, np.zeros(len(actions))),
        )

    size = len(jax.tree.leaves(pool.obs)[0])
    return Pool(showing(pool.obs, none, 0, np.ones(size)), step, pool.close)


def previous_step(
    env: HostEnv, none: np.ndarray, added: tuple[Any, Any], join: Callable[..., PyTree]
) -> HostEnv:
    """Returns a simulator whose features are `join(features, previous action, previous reward)`.

    `none` stands for the action before an episode's first, and `added` has the two new specs.
    """

    def widened(obs: Observation | None) -> Any:
        return obs and obs._replace(features=join(obs.features, *added))

    def open_pool(keys: np.ndarray, threads: int) -> Pool:
        return _remembering(env.open(keys, threads), none, join)

    def open_recording(keys: np.ndarray) -> tuple[Pool, Video]:
        assert env.open_recording
        pool, video = env.open_recording(keys)
        return _remembering(pool, none, join), video

    spec, (features, _) = env.spec, env.spec.observation
    layouts = jax.tree.unflatten(jax.tree.structure(features), spaces.image_layouts(spec))
    spec = spec._replace(
        observation=widened(spec.observation),
        native_observation=widened(spec.native_observation),
        image_layouts=tuple(jax.tree.leaves(join(layouts, "", ""))),
    )
    recording = open_recording if env.open_recording else None
    return env._replace(spec=spec, open=open_pool, open_recording=recording)
