"""Evaluating many policies, in tiles of a fixed size so that memory stays bounded."""

import itertools
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.common import compilation, pytrees
from shoal.agents.experiment.config.run_options import Protocol
from shoal.blocks import evaluation, parallel, trees
from shoal.blocks.evaluation import Episodes
from shoal.blocks.types import Agent, Env, HostEnv, PyTree

_TILE_BYTES = 32 * 2**20
_TILE_EPISODES = 1024
_TILE_LANES = 2**16


class Entry(NamedTuple):
    """One run's policy params at one step, and the env that it is to play."""

    run: int
    step: int
    params: PyTree
    env: Env | HostEnv


def rows(entry: Entry, episodes: Episodes) -> Iterator[tuple[Any, ...]]:
    """An entry's rows of eval.csv."""
    columns = (np.asarray(column).tolist() for column in episodes)
    for episode, (total, length, cut) in enumerate(zip(*columns, strict=True)):
        yield entry.run, entry.step, episode, total, length, int(cut)


def mean(values: Any) -> float:
    """The mean of float32 values, summed in float64 as a reader of eval.csv would."""
    return float(np.mean(values, dtype=np.float64))


class Evaluator(typing.Protocol):
    """Plays the episodes of a protocol, for entries that share an agent and an env's program."""

    def compile(self) -> None:
        """Compiles what it can ahead of time."""

    def play(
        self, entries: Iterable[Entry], pause: Callable[[], Any] = tuple
    ) -> Iterator[tuple[Entry, Episodes]]:
        """Each entry with its episodes, in order. `pause` is called wherever it could stop."""


class DeviceEvaluator:
    """An `Evaluator` for an env that is written in JAX."""

    def __init__(
        self, agent: Agent, like: Entry, at_once: int, protocol: Protocol, devices: Sequence[Any]
    ) -> None:
        """Traces the program.

        Args:
          agent: whose actors act.
          like: an entry with the shapes of those to come.
          at_once: how many entries will be given together.
          protocol: the episodes.
          devices: where to play them.
        """
        self._protocol = protocol
        actor, env = protocol.actor(agent), like.env
        assert isinstance(env, Env)
        tiles = -(-protocol.eval_episodes // _TILE_EPISODES)
        self._episodes = size = -(-protocol.eval_episodes // tiles)
        weight = pytrees.num_bytes(like.params)
        fits = max(min(_TILE_BYTES // max(weight, 1), _TILE_LANES // size), len(devices))
        # Tiles of equal size waste the least on padding the last one.
        self._placement = parallel.place(-(-at_once // -(-at_once // fits)), devices)

        def play(own: PyTree, shared: PyTree) -> Episodes:
            (params, env_params, max_steps), (seed, first) = own, shared
            keys = evaluation.episode_keys(seed, first + jnp.arange(size))
            return evaluation.evaluate(keys, env, actor, params, env_params, max_steps)

        blank = like._replace(
            params=jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like.params)
        )
        self._lowered = parallel.over_runs(play, self._placement).lower(
            self._tile([blank]), self._shared(0)
        )
        self._program: Any = None

    def compile(self) -> None:
        """Compiles the program, if that is still to be done."""
        self._program = self._program or compilation.build(self._lowered)

    def _shared(self, first_episode: int) -> PyTree:
        return np.uint32(self._protocol.eval_seed), np.int32(first_episode)

    def _tile(self, entries: list[Entry]) -> PyTree:
        padded = entries + entries[-1:] * (self._placement.num_runs - len(entries))
        own = [(e.params, e.env.params, self._protocol.max_steps(e.env)) for e in padded]
        return self._placement.split(pytrees.stack(own))

    def play(
        self, entries: Iterable[Entry], pause: Callable[[], Any] = tuple
    ) -> Iterator[tuple[Entry, Episodes]]:
        """Only one tile of entries is held at a time."""
        self.compile()
        remaining, total = iter(entries), self._protocol.eval_episodes
        while tile := list(itertools.islice(remaining, self._placement.num_runs)):
            own = self._tile(tile)
            parts = [
                self._placement.merge(self._program(own, self._shared(first)))
                for first in range(0, total, self._episodes)
            ]
            played = jax.tree.map(lambda *xs: np.concatenate(xs, axis=1)[:, :total], *parts)
            for i, entry in enumerate(tile):
                pause()
                yield entry, trees.take(played, i)
