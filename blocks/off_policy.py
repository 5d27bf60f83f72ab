"""What every agent with replay does: store a rollout and, once warm, sample and update."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal.blocks import optimizers, replay, replicas, schedules, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import (
    Array,
    Clock,
    EnvSpec,
    Key,
    Metrics,
    PyTree,
    Rollout,
    RolloutShape,
    Scalar,
)

__all__ = [
    "Learner",
    "ReplayShape",
    "State",
    "Trainer",
    "Update",
    "check",
    "init_learner",
    "trainer",
    "warming_up",
]


class ReplayShape(RolloutShape, Protocol):
    """What a trainer reads from an agent's `Config`. `settings.shared` declares each."""

    @property
    def batch_size(self) -> int: ...

    @property
    def replay_capacity(self) -> int: ...

    @property
    def warmup_steps(self) -> int: ...

    @property
    def num_updates(self) -> int: ...

    @property
    def n_step(self) -> int: ...


class Learner(NamedTuple):
    """A network that has a target network: what a gradient step changes."""

    weights: hk.Params
    target: hk.Params
    opt_state: optax.OptState


def init_learner(optimizer: optimizers.OptimizerFn, hypers: Any, weights: hk.Params) -> Learner:
    """A learner whose target is a copy of its weights, for `optimizers.scheduled`."""
    target = jax.tree.map(jnp.copy, weights)
    return Learner(weights, target, optimizers.init(optimizer, hypers, weights))


class State(NamedTuple):
    """What an agent with replay learns and remembers. `learner` is what its `Update` changes."""

    learner: PyTree
    obs_stats: PyTree
    buffer: replay.State


Update: TypeAlias = Callable[
    [Key, PyTree, replay.Sample, Array], tuple[PyTree, Metrics, Array | None]
]
"""One gradient step: (key, learner, a `replay.Sample`, how many steps came before) -> (learner,
metrics, the sample's new priorities or None). The learner is any pytree."""


class Trainer(NamedTuple):
    """Replay, and the updates that feed on it.

    Attributes:
      init: () -> an empty buffer.
      step: (key, buffer, learner, `Update`, rollout, gamma, clock) -> (buffer, learner, metrics).
        The metrics are the count of `updates` and their means, which are NaN during the warm-up.
    """

    init: Callable[[], replay.State]
    step: Callable[
        [Key, replay.State, PyTree, Update, Rollout, Scalar, Clock],
        tuple[replay.State, PyTree, Metrics],
    ]


def check(config: ReplayShape, length: int | None = None) -> None:
    """Raises `InputError` unless the buffer holds an iteration's data, and a window when needed."""
    window = {"(burn_in + sequence_length)": length} if length else {"n_step": config.n_step}
    if length and config.warmup_steps < config.num_envs * length:
        raise InputError(
            f"warmup_steps = {config.warmup_steps:,} is too few for a sequence of {length} steps "
            f"from each of {config.num_envs} envs. Use {config.num_envs * length:,} or more."
        )
    for name, steps in ({"unroll_length": config.unroll_length} | window).items():
        if config.replay_capacity < config.num_envs * steps:
            raise InputError(
                f"replay_capacity = {config.replay_capacity:,} is less than num_envs * {name} = "
                f"{config.num_envs * steps:,}. Raise replay_capacity, or lower one of those."
            )


def warming_up(config: ReplayShape, clock: Clock) -> Array:
    """Whether the iteration starts within `warmup_steps`, when actions should be random."""
    return jnp.asarray(clock.iteration < schedules.warmup_iterations(config))


def trainer(
    spec: EnvSpec,
    config: ReplayShape,
    *,
    prioritized: bool = False,
    length: int | None = None,
    extras: PyTree = (),
    axis_name: str | None = None,
    inner_steps: bool = False,
) -> Trainer:
    """A trainer over an n-step buffer. It stores before it samples, so never from an empty one.

    With a `length`, samples are not `replay.NStep`s but windows of that many `Transition`s, whose
    extras are like `extras`. With `inner_steps`, they are `replay.Window`s. With an `axis_name`,
    each replica keeps its own envs' steps, and draws its share of a batch.
    """
    check(config, length)
    example = spaces.transition(spec)._replace(extras=extras)

    def own_buffer() -> replay.Replay:
        num_envs = replicas.share("num_envs", config.num_envs, axis_name)
        sizes = example, config.replay_capacity // config.num_envs * num_envs, num_envs
        if length:
            return replay.sequence(*sizes, length=length, prioritized=prioritized)
        return replay.n_step(
            *sizes, n=config.n_step, prioritized=prioritized, inner_steps=inner_steps
        )

    def step(
        key: Key,
        held: replay.State,
        learner: PyTree,
        update: Update,
        rollout: Rollout,
        gamma: Scalar,
        clock: Clock,
    ) -> tuple[replay.State, PyTree, Metrics]:
        buffer, size = own_buffer(), replicas.share("batch_size", config.batch_size, axis_name)
        held = buffer.add(held, rollout.steps)
        keys = jax.random.split(key, (config.num_updates, 2))
        before = (clock.iteration - schedules.warmup_iterations(config)) * config.num_updates

        @jax.jit  # So that finding the metrics' shapes and building the loop share one trace.
        def learn(i: Array, held: replay.State, learner: PyTree) -> tuple[PyTree, ...]:
            sample_key, update_key = keys[i]
            sample = buffer.sample(sample_key, held, size, *(() if length else (gamma,)))
            learner, metrics, priorities = update(update_key, learner, sample, before + i)
            if prioritized and priorities is None:
                raise InputError("With prioritized replay, an update must give new priorities.")
            metrics = jax.tree.map(lambda x: jnp.asarray(x, float), metrics)
            return learner, metrics, sample.slots, priorities

        def body(i: Array, carry: PyTree) -> PyTree:
            held, learner, sums = carry
            learner, metrics, slots, priorities = learn(i, held, learner)
            if priorities is not None:
                held = buffer.reprioritize(held, slots, priorities)
            return held, learner, jax.tree.map(jnp.add, sums, metrics)

        # A loop of no turns leaves the buffer in place, where a `lax.cond` would copy it.
        count = jnp.where(warming_up(config, clock), 0, jnp.int32(config.num_updates))
        zeros = spaces.zeros(learn.eval_shape(count, held, learner)[1])
        held, learner, sums = jax.lax.fori_loop(jnp.int32(0), count, body, (held, learner, zeros))
        return held, learner, {name: x / count for name, x in sums.items()} | {"updates": count}

    return Trainer(lambda: own_buffer().init(), step)
