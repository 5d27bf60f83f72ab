"""Evaluating many policies, in batches of a fixed size so that memory stays bounded."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.common import compilation, pytrees
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.blocks import evaluation, parallel, rollout, trees
from shoal.blocks.evaluation import Episodes
from shoal.blocks.types import Actor, Agent, Env, EnvSpec, HostEnv, PyTree

# One call of the program takes at most this much: weights, episodes of a policy, episodes in all.
_BATCH_BYTES, _EPISODES_PER_POLICY, _BATCH_EPISODES = 32 * 2**20, 1024, 2**16


class Snapshot(NamedTuple):
    """One run's policy params at one step, and the env that it is to be evaluated in."""

    run: int
    step: int
    params: PyTree
    env: Env | HostEnv
    point: int = 0  # Its env's place in a grid of env settings.


class Evaluator(Protocol):
    """Evaluates snapshots that share an agent and an env's program."""

    def compile(self) -> None:
        """Compiles what it can ahead of time."""

    def evaluate(
        self, snapshots: Iterable[Snapshot], pause: Callable[[], Any] = tuple
    ) -> Iterator[tuple[Snapshot, Episodes]]:
        """Yields each snapshot with its episodes, in order. Calls `pause` where it could stop."""


def metrics(episodes: Episodes) -> dict[str, Any]:
    """Returns the env's metrics of some episodes, under their columns' names and in their order."""
    return {rollout.METRIC + name: x for name, x in sorted(episodes.metrics.items())}


def episode_rows(snapshot: Snapshot, episodes: Episodes) -> Iterator[tuple[Any, ...]]:
    """Yields a snapshot's rows of eval.csv."""
    columns = (np.asarray(x).tolist() for x in (*episodes[:3], *metrics(episodes).values()))
    for episode, (total, length, cut, *own) in enumerate(zip(*columns, strict=True)):
        yield snapshot.run, snapshot.step, episode, total, length, int(cut), *own


def mean(values: Any) -> float:
    """Returns the mean of float32 values, summed in float64 as a reader of eval.csv would."""
    return float(np.mean(values, dtype=np.float64))


def choose_actor(agent: Agent, spec: EnvSpec, options: RunOptions) -> Actor:
    """Returns the actor that `eval_actions` names, with `eval_epsilon` of random actions."""
    sampling = agent.sampling_actor or agent.actor
    actor = agent.eval_actor if options.eval_actions == "greedy" else sampling
    return evaluation.with_epsilon(actor, spec, options.eval_epsilon)


def max_steps(
    env: Env | HostEnv, options: RunOptions, fallback: int = evaluation.FALLBACK_MAX_STEPS
) -> int:
    """Returns where an episode is cut. By default that is never before the env's time limit."""
    return options.eval_max_steps or env.spec.time_limit or fallback


class DeviceEvaluator:
    """An `Evaluator` for an env in JAX. Its arguments are those of `sources.evaluator`."""

    def __init__(
        self,
        agent: Agent,
        example: Snapshot,
        at_once: int,
        options: RunOptions,
        devices: Sequence[Any],
        say: Callable[[str], None] | None = None,
    ) -> None:
        self._options, actor, env = (
            options,
            choose_actor(agent, example.env.spec, options),
            example.env,
        )
        assert isinstance(env, Env)
        self._episodes = size = pytrees.even_size(options.eval_episodes, _EPISODES_PER_POLICY)
        weights = max(pytrees.num_bytes(example.params), 1)
        fits = max(min(_BATCH_BYTES // weights, _BATCH_EPISODES // size), len(devices))
        self._placement = parallel.place(pytrees.even_size(at_once, fits), devices)

        def play(per_run: PyTree, shared: PyTree) -> Episodes:
            (params, env_params, limit), (seed, first) = per_run, shared
            keys = evaluation.episode_keys(seed, first + jnp.arange(size))
            return evaluation.evaluate(keys, env, actor, params, env_params, limit)

        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), example.params)
        arguments = self._batch([example._replace(params=zeros)]), self._shared(0)
        self._lowered = parallel.over_runs(play, self._placement).lower(*arguments)
        self._program: Any = None

    def compile(self) -> None:
        self._program = self._program or compilation.build(self._lowered)

    def _shared(self, first_episode: int) -> PyTree:
        return np.uint32(self._options.eval_seed), np.int32(first_episode)

    def _batch(self, snapshots: list[Snapshot]) -> PyTree:
        padded = snapshots + snapshots[-1:] * (self._placement.num_runs - len(snapshots))
        per_run = [(s.params, s.env.params, max_steps(s.env, self._options)) for s in padded]
        return self._placement.split(pytrees.stack(per_run))

    def evaluate(
        self, snapshots: Iterable[Snapshot], pause: Callable[[], Any] = tuple
    ) -> Iterator[tuple[Snapshot, Episodes]]:
        self.compile()
        remaining, total = iter(snapshots), self._options.eval_episodes
        while batch := list(itertools.islice(remaining, self._placement.num_runs)):
            per_run = self._batch(batch)
            parts = [
                self._placement.merge(self._program(per_run, self._shared(first)))
                for first in range(0, total, self._episodes)
            ]
            episodes = jax.tree.map(lambda *xs: np.concatenate(xs, axis=1)[:, :total], *parts)
            for i, snapshot in enumerate(batch):
                pause()
                yield snapshot, trees.take(episodes, i)
