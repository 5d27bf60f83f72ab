"""Evaluating policies in a simulator on the host."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.common import console, system
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.runners import evaluators
from shoal.agents.experiment.runners.evaluators import Snapshot
from shoal.agents.experiment.runners.host import actors
from shoal.blocks import evaluation, spaces, trees
from shoal.blocks.evaluation import Episodes
from shoal.blocks.types import ActorInput, Agent, Array, HostEnv, PyTree, Transition
from shoal.envs.host import pools, workers
from shoal.envs.host.simulators import FALLBACK_MAX_STEPS

# The episodes that are still going are padded to one of these sizes, each of which is compiled.
_BATCHES = (2, 16, 128)


def _in_a_thread(work: Callable[[threading.Event], Episodes], pause: Callable[[], Any]) -> Episodes:
    """Does some work, which a stuck simulator cannot keep `pause` from interrupting."""
    future, stop = Future[Episodes](), threading.Event()
    thread = threading.Thread(target=actors.run_into, args=(future, work, stop), daemon=True)
    thread.start()
    try:
        while not wait([future], actors.POLL_SECONDS).done:
            pause()
    finally:
        stop.set()
        thread.join(actors.SECONDS_TO_STOP)
    return future.result()


def _has_long_episodes(env: HostEnv, limit: int, should_continue: Callable[[int], bool]) -> bool:
    """Whether an episode of one fixed behaviour ends by itself, and only after `limit` steps.

    No policy plays a part, so all that are compared on this env have their episodes cut alike.
    """
    action, keys = env.spec.action, np.zeros((1, 2, 2), np.uint32)
    idle = np.zeros((1, *action.shape)).clip(action.minimum, action.maximum).astype(action.dtype)
    with contextlib.closing(env.open(keys[:, 0], 1)) as pool:
        mask = pool.obs.action_mask
        for length in itertools.takewhile(should_continue, range(evaluation.FALLBACK_MAX_STEPS)):
            if mask is not None and env.spec.joint_mask:
                idle = np.array([np.unravel_index(np.argmax(mask), mask.shape[1:])], action.dtype)
            elif mask is not None:
                idle = np.argmax(mask, axis=-1).astype(action.dtype)
            step = pool.step(keys + np.uint32(length), idle, None)
            if step.over[0]:
                return length >= limit
            mask = step.obs.action_mask
    return False


class HostEvaluator:
    """An `Evaluator` for a `HostEnv`. Each episode has a new simulator, seeded by its number.

    Attributes:
      watch: if set, it is called on each step with the snapshot, the episodes' numbers, which of
        them are live, and their transitions, whose `last` is the end of the reported episode.
    """

    watch: Callable[[Snapshot, np.ndarray, np.ndarray, Transition], None] | None = None

    def __init__(
        self,
        agent: Agent,
        example: Snapshot,
        at_once: int,
        options: RunOptions,
        devices: Sequence[Any],
        say: Callable[[str], None] | None,
    ) -> None:
        self._actor = evaluators.choose_actor(agent, example.env.spec, options)
        self._options, self._device = options, devices[0]
        self._say, self._said_at = say, time.monotonic()
        self._is_long: dict[Any, bool] = {}
        self._act = jax.jit(jax.vmap(self._act_once, (None, None, 0)))

    def _act_once(self, params: PyTree, length: Array, episode: PyTree) -> PyTree:
        key, memory, seen = episode
        act_key, step_key = evaluation.step_keys(trees.as_key(key), length)
        memory, action, _ = self._actor.step(act_key, params, memory, ActorInput(*seen))
        return memory, action, jax.random.key_data(jnp.stack([step_key, act_key]))

    def compile(self) -> None:
        """Programs are compiled as they are needed."""

    def _report(self, text: str) -> None:
        """Says how far an evaluation has got, if nothing has been said for a while."""
        if self._say and time.monotonic() - self._said_at > console.SECONDS_BETWEEN_LINES:
            self._said_at = time.monotonic()
            self._say(text)

    def _lengths(self, env: HostEnv, stop: threading.Event) -> Iterator[int]:
        """Counts an episode's steps, up to where it is cut."""
        limit = evaluators.max_steps(env, self._options, FALLBACK_MAX_STEPS)
        yield from range(limit)
        if self._options.eval_max_steps or env.spec.time_limit:
            return

        def should_continue(length: int) -> bool:
            self._report(f"Finding out whether episodes ever end: step {length:,}")
            return not stop.is_set()

        if env.open not in self._is_long:
            self._is_long[env.open] = _has_long_episodes(env, limit, should_continue)
        if self._is_long[env.open]:
            yield from range(limit, evaluation.FALLBACK_MAX_STEPS)

    def _evaluate(self, snapshot: Snapshot, numbers: np.ndarray, stop: threading.Event) -> Episodes:
        env, size = snapshot.env, len(numbers)
        assert isinstance(env, HostEnv)
        roots = evaluation.episode_keys(jnp.uint32(self._options.eval_seed), jnp.asarray(numbers))
        pairs = np.asarray(jax.random.key_data(jax.vmap(jax.random.split)(roots)))
        keys, starts = pairs[:, 0], pairs[:, 1]
        params = jax.device_put(snapshot.params, self._device)
        dtypes = jax.tree.map(spaces.dtype, env.spec.observation)
        memory = jax.tree.map(lambda x: np.stack([x] * size), jax.device_get(self._actor.init()))
        first, live = np.ones(size, bool), np.ones(size, bool)
        returns, lengths = np.zeros(size, np.float64), np.zeros(size, np.int32)
        metrics = {name: np.full(size, np.nan, np.float32) for name in env.metrics}
        open_pool = workers.in_workers(env, self._options.env_workers).open
        with contextlib.closing(open_pool(starts, system.cores())) as pool:
            actors.check_first(env, pool, size)
            obs = pool.obs
            for length in self._lengths(env, stop):
                if stop.is_set():
                    break
                self._report(
                    f"Evaluating run {snapshot.run}: {numbers[0] + size - live.sum():,} of "
                    f"{self._options.eval_episodes:,} episodes have ended, at step {length:,}"
                )
                # A pool may keep stepping a finished env, and then needs a legal action for it.
                acting = live if obs.action_mask is None else np.ones(size, bool)
                rows = np.flatnonzero(acting)
                rows = np.resize(rows, next(n for n in _BATCHES if n >= len(rows)))
                seen = jax.tree.map(np.asarray, obs, dtypes), first
                given = trees.take((keys, memory, seen), rows)
                acted = jax.device_get(self._act(params, np.int32(length), given))
                memory, actions, step_keys = pools.expand_live_rows(acted, acting)
                step = pool.step(step_keys, actors.without_nan(actions), live)
                if self.watch:
                    fields: Any = obs, first, actions, step.reward, step.discount, step.over
                    self.watch(
                        snapshot, numbers, live, Transition._make((*fields, step.next_obs, ()))
                    )
                returns += np.where(live, step.score, 0)
                lengths += live
                for name, values in metrics.items():
                    values[live] = step.metrics[name][live]
                obs, first = step.obs, np.asarray(step.last, bool)
                if not (live := live & np.logical_not(step.over)).any():
                    break
        return Episodes._make((returns.astype(np.float32), lengths, live, metrics))

    def evaluate(
        self, snapshots: Iterable[Snapshot], pause: Callable[[], Any] = tuple
    ) -> Iterator[tuple[Snapshot, Episodes]]:
        self._said_at = time.monotonic()
        numbers, size = np.arange(self._options.eval_episodes), _BATCHES[-1]
        for snapshot in snapshots:
            jobs = (
                functools.partial(self._evaluate, snapshot, numbers[i : i + size])
                for i in numbers[::size]
            )
            parts = [_in_a_thread(job, pause) for job in jobs]
            pause()
            yield snapshot, jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
