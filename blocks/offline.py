"""The parts that offline agents share, and filling an online agent's replay from a dataset.

A dataset is a `Transition` with leaves [N, ...], in which each episode's steps are consecutive. Its
`extras` are the action that followed each step, which means nothing where a step is `last`. An
offline agent is an `Agent` whose rollout is a batch of those, [1, batch_size]: see `loops.offline`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax

from shoal.blocks import gradients, normalization, optimizers, replay, settings, trees
from shoal.blocks.errors import InputError
from shoal.blocks.off_policy import Context
from shoal.blocks.settings import shared
from shoal.blocks.types import Agent, Clock, Key, Metrics, PyTree, Rollout, Transition

__all__ = ["OfflineConfig", "State", "agent_step", "fill_replay"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflineConfig(settings.TorsoConfig):
    """The base class of an offline agent's `Config`. Its budget counts gradient steps."""

    num_envs: ClassVar[int] = 1
    unroll_length: ClassVar[int] = 1

    batch_size: int = shared("batch_size", 256)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    layer_norm: bool = shared("layer_norm", False)
    precision: str = shared("precision", "float32")
    normalize_observations: bool = shared("normalize_observations", True)

    def __post_init__(self) -> None:
        settings.check(self)


class State(NamedTuple):
    """The state of an offline agent.

    Attributes:
      learner: the pytree that a gradient step changes.
      obs_stats: the observation statistics, or None without normalisation.
    """

    learner: PyTree
    obs_stats: PyTree


def agent_step(
    update: Callable[[Key, PyTree, Transition, Context], tuple[PyTree, Metrics]],
    config: optimizers.ScheduleSettings,
    optimizer: optimizers.OptimizerFn,
    axis_name: str | None = None,
) -> Callable[..., tuple[State, Metrics]]:
    """Creates the `Agent.step` of an offline agent, from its gradient step.

    Args:
      update: (key, learner, transitions [batch_size], `off_policy.Context`) -> (learner, metrics).
      config: names the learning rate's schedule.
      optimizer: a function from the learning rate to an optimiser.
      axis_name: the axis of the devices that each batch is split over, or None.

    Returns:
      A function (key, state, rollout, hypers, clock) -> (state, metrics). It updates the
      observation statistics from the batch, and then calls `update`.
    """

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Any, clock: Clock
    ) -> tuple[State, Metrics]:
        batch = trees.merge_leading(rollout.steps)
        stats = normalization.update_observations(state.obs_stats, batch.obs.features, axis_name)
        scheduled = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)
        context = Context(stats, scheduled, hypers, clock, clock.iteration, axis_name)
        learner, metrics = update(key, state.learner, batch, context)
        metrics["learning_rate"] = optimizers.learning_rate(config, hypers, clock)
        return State(learner, stats), metrics

    return step


def fill_replay(agent: Agent, state: PyTree, dataset: Transition, hypers: Any) -> PyTree:
    """Adds a dataset to an online agent's replay, where new steps will in time replace it.

    Each of the agent's envs gets an equal stretch of consecutive steps. Any remainder, which is
    less than a step for each env, is left out. Their rewards count toward any scale or support of
    the agent's values.

    Args:
      agent: an agent with replay, which has its trainer's `prefetcher`.
      state: its state, from `agent.init`.
      dataset: the transitions, [N].
      hypers: the agent's `Hypers`.

    Returns:
      The new state.

    Raises:
      InputError: if the agent has no replay, or the dataset does not fit in it.
    """

    def is_buffer(node: Any) -> bool:
        return isinstance(node, replay.State)

    nodes, structure = jax.tree.flatten(state, is_buffer)
    if not (agent.prefetcher and any(map(is_buffer, nodes))):
        raise InputError(
            "A dataset is for an offline agent, or for one with replay on the device, and this is "
            "neither. Try bc, iql, td3_bc or rebrac; or dqn, r2d2, sac or td3."
        )
    for i in [i for i, node in enumerate(nodes) if is_buffer(node)]:
        nodes[i], steps = agent.prefetcher.fill(nodes[i], dataset)
    state = jax.tree.unflatten(structure, nodes)
    return agent.count_rewards(state, steps, hypers) if agent.count_rewards else state
