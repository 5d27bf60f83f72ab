"""Evaluating policies in a simulator on the host."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment import runtime
from shoal.agents.experiment.evaluator import Entry
from shoal.agents.experiment.hosting import actors
from shoal.agents.experiment.protocol import Protocol
from shoal.blocks import evaluation, spaces, trees
from shoal.blocks.evaluation import Episodes
from shoal.blocks.types import ActorInput, Agent, Array, HostEnv, PyTree

# The episodes that are still going are padded to one of these sizes, each of which is compiled.
_BATCHES = (2, 16, 128)


class HostEvaluator:
    """An `Evaluator` for a `HostEnv`. Each episode has a new simulator, seeded by its number."""

    def __init__(self, agent: Agent, protocol: Protocol, device: Any) -> None:
        self._actor, self._protocol, self._device = protocol.actor(agent), protocol, device
        self._act = jax.jit(jax.vmap(self._act_once, (None, None, 0)))

    def _act_once(self, params: PyTree, length: Array, own: PyTree) -> PyTree:
        key, memory, seen = own
        act_key, step_key = evaluation.step_keys(trees.as_key(key), length)
        memory, action, _ = self._actor.step(act_key, params, memory, ActorInput(*seen))
        return memory, action, jax.random.key_data(jnp.stack([step_key, act_key]))

    def compile(self) -> None:
        """Programs are compiled as they are needed."""

    def _play(self, entry: Entry, numbers: np.ndarray, pause: Callable[[], Any]) -> Episodes:
        env, size = entry.env, len(numbers)
        assert isinstance(env, HostEnv)
        roots = evaluation.episode_keys(jnp.uint32(self._protocol.eval_seed), jnp.asarray(numbers))
        pairs = np.asarray(jax.random.key_data(jax.vmap(jax.random.split)(roots)))
        keys, starts = pairs[:, 0], pairs[:, 1]
        params = jax.device_put(entry.params, self._device)
        dtypes = jax.tree.map(spaces.dtype, env.spec.observation)
        memory = jax.tree.map(lambda x: np.stack([x] * size), jax.device_get(self._actor.init()))
        first, live = np.ones(size, bool), np.ones(size, bool)
        returns, lengths = np.zeros(size, np.float32), np.zeros(size, np.int32)
        with contextlib.closing(env.open(starts, runtime.cores())) as pool:
            actors.check_first(env, pool, size)
            obs = pool.obs
            for length in range(self._protocol.max_steps(env.spec)):
                pause()
                rows = np.flatnonzero(live)
                rows = np.resize(rows, next(n for n in _BATCHES if n >= len(rows)))
                seen = jax.tree.map(np.asarray, obs, dtypes), first
                given = trees.take((keys, memory, seen), rows)
                acted = jax.device_get(self._act(params, np.int32(length), given))
                memory, actions, step_keys = trees.take(acted, np.maximum(np.cumsum(live) - 1, 0))
                step = pool.step(step_keys, actors.harmless(actions), live)
                returns += np.where(live, step.score, 0).astype(np.float32)
                lengths += live
                obs, first = step.obs, np.asarray(step.last, bool)
                if not (live := live & np.logical_not(step.over)).any():
                    break
        return Episodes(*jax.tree.leaves((returns, lengths, live)))

    def play(
        self, entries: Iterable[Entry], pause: Callable[[], Any] = tuple
    ) -> Iterator[tuple[Entry, Episodes]]:
        """Each entry with its episodes, in order. `pause` is called before every step."""
        numbers, tile = np.arange(self._protocol.eval_episodes), _BATCHES[-1]
        for entry in entries:
            parts = [self._play(entry, numbers[i : i + tile], pause) for i in numbers[::tile]]
            yield entry, jax.tree.map(lambda *each: np.concatenate(each), *parts)
