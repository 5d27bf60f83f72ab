"""The parts that agents with replay share: the warm-up, the update loop and target networks.

`trainer` stores rollouts and runs updates on samples of them. `agent_step` wraps that in a whole
`Agent.step`, so that a learning rule supplies only its gradient step.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from shoal.blocks import (
    gradients,
    normalization,
    optimizers,
    platforms,
    rematerialization,
    replay,
    replicas,
    schedules,
    spaces,
    trees,
)
from shoal.blocks.errors import InputError
from shoal.blocks.replay import prefetch
from shoal.blocks.types import (
    Actor,
    ActorInput,
    Array,
    Clock,
    EnvSpec,
    Key,
    Metrics,
    Observation,
    PyTree,
    Rollout,
    RolloutShape,
    Scalar,
    Transition,
)

__all__ = [
    "Context",
    "Learner",
    "PriorityHypers",
    "ReplayShape",
    "State",
    "StepHypers",
    "Trainer",
    "Update",
    "WarmupParams",
    "actors",
    "agent_step",
    "check",
    "epsilon",
    "init_learner",
    "td_step",
    "trainer",
    "warming_up",
]

HypersT = TypeVar("HypersT", covariant=True)
ParamsT = TypeVar("ParamsT", bound="WarmupParams")

# Keeps a transition with no error from never being sampled again.
_MIN_ERROR = 1e-6


class ReplayShape(RolloutShape, Protocol):
    """What `trainer` reads from an agent's `Config`. `settings.shared` declares each field."""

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


class PriorityHypers(Protocol):
    """What `td_step` reads from an agent's `Hypers`."""

    @property
    def priority_exponent(self) -> Scalar: ...
    @property
    def importance_exponent(self) -> Scalar: ...


class WarmupParams(Protocol):
    """What `actors` reads from an agent's policy params: the result of `warming_up`."""

    @property
    def warming_up(self) -> Array: ...


class Learner(NamedTuple):
    """A network's online weights, its target network's weights and its optimiser's state.

    Examples:
      >>> learner = Learner(weights=jnp.array(8.0), target=jnp.array(0.0), opt_state=())
      >>> float(learner.polyak_update(0.25).target), float(learner.hard_update(True).target)
      (2.0, 8.0)
    """

    weights: hk.Params
    target: hk.Params
    opt_state: optax.OptState

    def gradient_step(
        self,
        optimizer: optax.GradientTransformation,
        loss: Callable[[hk.Params], tuple[Array, Metrics]],
    ) -> tuple["Learner", Metrics]:
        """Takes one step of gradient descent on the online weights.

        Args:
          optimizer: the optimiser.
          loss: a function from the online weights to (a scalar loss, metrics).

        Returns:
          The updated learner, whose target is unchanged, and the loss's metrics with `grad_norm`.
        """
        update = optimizers.gradient_step(optimizer, loss, with_norm=True)
        (weights, opt_state), metrics = update((self.weights, self.opt_state))
        return Learner(weights, self.target, opt_state), metrics

    def polyak_update(self, rate: Scalar) -> "Learner":
        """Moves the target weights toward the online ones.

        Args:
          rate: the fraction of the distance to move, tau.

        Returns:
          The updated learner.
        """
        return self._replace(target=optax.incremental_update(self.weights, self.target, rate))

    def hard_update(self, due: Array) -> "Learner":
        """Copies the online weights to the target network, if a copy is due.

        Args:
          due: a boolean scalar, such as the result of `schedules.crosses`.

        Returns:
          The updated learner.
        """
        return self._replace(target=trees.select(due, self.weights, self.target))


def init_learner(
    optimizer: optimizers.OptimizerFn, hypers: optimizers.OptimizerHypers, weights: hk.Params
) -> Learner:
    """Creates a `Learner` whose target network starts as a copy of its weights.

    Args:
      optimizer: a function from the learning rate to an optimiser, as for `optimizers.scheduled`.
      hypers: the initial learning rate and the largest gradient norm.
      weights: the initial weights.

    Returns:
      The learner.
    """
    target = jax.tree.map(jnp.copy, weights)
    return Learner(weights, target, optimizers.init(optimizer, hypers, weights))


class State(NamedTuple):
    """The state of an agent with replay.

    Attributes:
      learner: the pytree that a gradient step changes, such as a `Learner`.
      obs_stats: the observation statistics, or None without normalisation.
      buffer: the replay buffer's contents.
    """

    learner: PyTree
    obs_stats: PyTree
    buffer: replay.State


Update: TypeAlias = Callable[
    [Key, PyTree, replay.Sample, Array], tuple[PyTree, Metrics, Array | None]
]
"""One gradient step: (key, learner, sample, count) -> (learner, metrics, priorities).

The learner is any pytree, and `count` is the number of earlier gradient steps in the run. The
priorities are the sample's new ones, [batch_size], or None without prioritised replay.
"""


class Trainer(NamedTuple):
    """A replay buffer together with the loop of updates that samples from it.

    Attributes:
      init: () -> an empty buffer.
      step: (key, buffer, learner, `Update`, rollout, gamma, clock) -> (buffer, learner, metrics).
        The metrics are the number of `updates`, and the mean of each of the `Update`'s metrics,
        which is NaN during the warm-up.
      prefetcher: for `Agent.prefetcher`. With it, training can keep the buffer on the host.
    """

    init: Callable[[], replay.State]
    step: Callable[
        [Key, replay.State, PyTree, Update, Rollout, Scalar, Clock],
        tuple[replay.State, PyTree, Metrics],
    ]
    prefetcher: prefetch.Prefetcher | None = None


def check(config: ReplayShape, length: int | None = None) -> None:
    """Raises `InputError` unless the buffer can hold one rollout, and one sample from each env.

    Args:
      config: the sizes of the rollouts and of the buffer.
      length: the length of a sampled sequence, or None for n-step transitions.
    """
    window = {"the steps in a sequence": length} if length else {"n_step": config.n_step}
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
    """Tells whether an iteration belongs to the warm-up, when actions should be random.

    Args:
      config: the size of the rollouts, and `warmup_steps`.
      clock: the iteration.

    Returns:
      A boolean scalar: whether the iteration starts within the first `warmup_steps` steps.
    """
    return jnp.asarray(clock.iteration < schedules.warmup_iterations(config))


def _as_rollout(dataset: Transition, config: ReplayShape, axis_name: str | None) -> Transition:
    """Deals out transitions [N] as this replica's [T, B], with each env's steps consecutive."""
    size, num_envs = len(dataset.last), config.num_envs
    if not 1 <= (length := size // num_envs) <= config.replay_capacity // num_envs:
        raise InputError(
            f"The dataset has {size:,} transitions, and this replay takes from num_envs = "
            f"{num_envs:,} to replay_capacity = {config.replay_capacity:,}."
        )
    own = replicas.share("num_envs", num_envs, axis_name)
    envs = replicas.positions(own, axis_name)[None]
    steps = trees.take(trees.as_arrays(dataset), envs * length + jnp.arange(length)[:, None])
    return steps._replace(first=steps.first.at[0].set(True), last=steps.last.at[-1].set(True))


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
    """Creates a replay buffer and its update loop.

    Each step stores its rollout before it samples, so it never samples from an empty buffer. The
    sampled items are `replay.NStep`s, unless `length` or `inner_steps` is given. With the
    spec's `frame_stack`, each frame is stored once.

    Args:
      spec: the env's spec.
      config: the sizes of the rollouts, the buffer and the batches.
      prioritized: whether to use prioritised replay.
      length: to sample sequences of this many `Transition`s, [batch_size, length].
      extras: an example of the actor's extras, which only sequences keep.
      axis_name: the axis of the devices that the run's data is split over, or None.
        Each device stores its own envs' steps, and samples its share of each batch.
      inner_steps: whether to sample `replay.Window`s.

    Returns:
      The trainer.
    """
    check(config, length)
    example = spaces.transition(spec)._replace(extras=extras)

    def local_buffer() -> replay.Replay:
        num_envs = replicas.share("num_envs", config.num_envs, axis_name)
        sizes = example, config.replay_capacity // config.num_envs * num_envs, num_envs
        options: dict[str, Any] = {"prioritized": prioritized, "frame_stack": spec.frame_stack}
        if length:
            return replay.sequence(*sizes, length=length, **options)
        return replay.n_step(*sizes, n=config.n_step, inner_steps=inner_steps, **options)

    def sample(key: Key, stored: replay.State, gamma: Scalar) -> replay.Sample:
        size = replicas.share("batch_size", config.batch_size, axis_name)
        if not length:
            return local_buffer().sample(key, stored, size, gamma)
        found = local_buffer().sample(key, stored, size)
        # Restarting a simulator truncates its episodes, but marks no step as `last`.
        last = found.items.last.at[:, :-1].max(found.items.first[:, 1:])
        return found._replace(items=found.items._replace(last=last))

    def step(
        key: Key,
        stored: Any,
        learner: PyTree,
        update: Update,
        rollout: Rollout,
        gamma: Scalar,
        clock: Clock,
    ) -> tuple[replay.State, PyTree, Metrics]:
        buffer, keys = local_buffer(), jax.random.split(key, (config.num_updates, 2))
        start, is_prefetched = (
            schedules.warmup_iterations(config),
            isinstance(stored, prefetch.Mailbox),
        )
        if is_prefetched:
            start, batches = max(start, prefetch.FIRST_ITERATION), stored.batches
            unknown = jnp.full_like(stored.request.priorities, jnp.nan)
            stored = prefetch.Request(keys[0, 0], jnp.float32(gamma), batches.slots, unknown)
        else:
            stored = buffer.add(stored, rollout.steps)
        before, is_warmup = (clock.iteration - start) * config.num_updates, clock.iteration < start

        @jax.jit  # So that finding the metrics' shapes and building the loop share one trace.
        def learn(i: Array, stored: PyTree, learner: PyTree) -> tuple[PyTree, ...]:
            sample_key, update_key = keys[i]
            batch = trees.take(batches, i) if is_prefetched else sample(sample_key, stored, gamma)
            learner, metrics, priorities = update(update_key, learner, batch, before + i)
            if prioritized and priorities is None:
                raise InputError("With prioritized replay, an update must return new priorities.")
            metrics = jax.tree.map(lambda x: jnp.asarray(x, float), metrics)
            return learner, metrics, batch.slots, priorities

        def body(i: Array, carry: PyTree) -> PyTree:
            stored, learner, sums = carry
            updated, metrics, slots, priorities = learn(i, stored, learner)
            if platforms.is_accelerator():
                # NaN stands for the highest priority, which every item has until learning starts.
                unchanged = learner, jax.tree.map(lambda _: jnp.nan, priorities)
                updated, priorities = trees.select(is_warmup, unchanged, (updated, priorities))
            if priorities is not None and is_prefetched:
                stored = stored._replace(priorities=stored.priorities.at[i].set(priorities))
            elif priorities is not None:
                stored = buffer.reprioritize(stored, slots, priorities)
            return stored, updated, jax.tree.map(jnp.add, sums, metrics)

        count = jnp.where(is_warmup, 0, jnp.int32(config.num_updates))
        carry = stored, learner, spaces.zeros(learn.eval_shape(count, stored, learner)[1])
        # A CPU skips the warm-up by a loop of no turns, since `lax.cond` would copy the buffer. An
        # accelerator would have to wait for the count, so it updates, and discards the result.
        if platforms.is_accelerator():
            carry = jax.lax.fori_loop(np.int32(0), np.int32(config.num_updates), body, carry)
        else:
            _, carry = rematerialization.while_loop(
                lambda x: x[0] < count,
                lambda x: (x[0] + 1, body(*x)),
                (np.int32(0), carry),
                config.num_updates,
            )
        stored, learner, sums = carry
        means = {
            name: jnp.where(is_warmup, jnp.nan, x / config.num_updates) for name, x in sums.items()
        }
        stored = prefetch.Mailbox(batches, stored) if is_prefetched else stored
        return stored, learner, means | {"updates": count}

    def fill(stored: replay.State, dataset: Transition) -> tuple[replay.State, Transition]:
        steps = _as_rollout(dataset, config, axis_name)
        blank = jax.tree.map(lambda x: jax.lax.broadcast(x, steps.last.shape), spaces.zeros(extras))
        return local_buffer().add(stored, steps._replace(extras=blank)), steps

    prefetcher = prefetch.prefetcher(local_buffer, sample, config.num_updates, fill)
    return Trainer(prefetcher.init, step, prefetcher)


class Context(NamedTuple, Generic[HypersT]):
    """What `agent_step` provides to each gradient step.

    Attributes:
      obs_stats: the observation statistics, updated with the latest rollout, or None.
      optimizer: the optimiser, with this iteration's learning rate.
      hypers: the agent's `Hypers`.
      clock: the progress of training.
      updates_done: the number of earlier gradient steps in the run.
      axis_name: the axis of the devices that the run's data is split over, or None.
    """

    obs_stats: PyTree
    optimizer: optax.GradientTransformation
    hypers: HypersT
    clock: Clock
    updates_done: Array
    axis_name: str | None


class StepHypers(optimizers.OptimizerHypers, Protocol):
    """What the result of `agent_step` reads from an agent's `Hypers`."""

    @property
    def discount(self) -> Scalar: ...


def agent_step(
    trainer: Trainer,
    update: Callable[..., tuple[PyTree, Metrics, Array | None]],
    config: optimizers.ScheduleSettings,
    optimizer: optimizers.OptimizerFn,
    axis_name: str | None = None,
) -> Callable[..., tuple[PyTree, Metrics]]:
    """Creates the `Agent.step` of an agent with replay, from its gradient step.

    The step updates the observation statistics, builds the optimiser, stores the rollout and, after
    the warm-up, calls `update` on `num_updates` batches. It is `gradients.differentiable`.

    Args:
      trainer: the buffer and its update loop.
      update: (key, learner, sample, `Context`, *args) -> (learner, metrics, priorities), like an
        `Update` but with a `Context` instead of the count.
      config: names the learning rate's schedule.
      optimizer: a function from the learning rate to an optimiser.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      A function (key, state, rollout, hypers, clock, *args) -> (state, metrics). The state is a
      `State`, or any named tuple with its fields. Any further arguments are passed to `update`.
    """

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: StepHypers, clock: Clock, *args: PyTree
    ) -> tuple[State, Metrics]:
        features = rollout.steps.obs.features
        obs_stats = normalization.update_observations(state.obs_stats, features, axis_name)
        scheduled = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)

        def learn(key: Key, learner: PyTree, sample: replay.Sample, count: Array) -> PyTree:
            context = Context(obs_stats, scheduled, hypers, clock, count, axis_name)
            return update(key, learner, sample, context, *args)

        buffer, learner, metrics = trainer.step(
            key, state.buffer, state.learner, learn, rollout, hypers.discount, clock
        )
        metrics["learning_rate"] = optimizers.learning_rate(config, hypers, clock)
        return state._replace(learner=learner, obs_stats=obs_stats, buffer=buffer), metrics

    return step


def td_step(
    learner: Learner,
    losses: Callable[[hk.Params], Metrics],
    sample: replay.Sample,
    context: Context[PriorityHypers],
    prioritized: bool,
) -> tuple[Learner, Metrics, Array]:
    """Takes one gradient step on a batch of temporal-difference losses, and computes priorities.

    See "Prioritized Experience Replay" (Schaul et al., 2016).

    Args:
      learner: the Q-network.
      losses: a function from the online weights to each item's `loss`, its absolute `error` and
        any other metrics, all [batch_size].
      sample: the batch, for its sampling probabilities.
      context: the optimiser, the hyperparameters and the clock.
      prioritized: whether to weight the losses by importance sampling.

    Returns:
      The updated learner, the mean of each metric except `error`, and priorities [batch_size].
    """
    hypers = context.hypers

    def mean_loss(weights: hk.Params) -> tuple[Array, Metrics]:
        metrics = losses(weights)
        if prioritized:
            beta = schedules.linear(context.clock.progress, hypers.importance_exponent, 1.0)
            weighting = replay.importance_weights(sample.probabilities, beta, context.axis_name)
            metrics = metrics | {"loss": metrics["loss"] * weighting}
        return metrics["loss"].mean(), metrics

    learner, metrics = learner.gradient_step(context.optimizer, mean_loss)
    priorities = (metrics.pop("error") + _MIN_ERROR) ** hypers.priority_exponent
    return learner, jax.tree.map(jnp.mean, metrics), priorities


def epsilon(config: ReplayShape, clock: Clock, after_warmup: Scalar) -> Array:
    """Makes an epsilon-greedy policy act at random during the warm-up.

    Args:
      config: the size of the rollouts, and `warmup_steps`.
      clock: the iteration.
      after_warmup: the exploration rate otherwise, such as `q_policy.epsilon`.

    Returns:
      The probability of a random action.
    """
    return jnp.where(warming_up(config, clock), jnp.float32(1), after_warmup)


def actors(
    select_action: Callable[[Key, ParamsT, Observation, bool], Array],
    random_action: Callable[[Key, Observation], Array],
) -> tuple[Actor, Actor]:
    """Creates the two actors of an agent that has no memory and no epsilon to raise in the warm-up.

    Args:
      select_action: (key, policy params, observation, greedy) -> the env's action.
      random_action: (key, observation) -> the env's action while `params.warming_up` is true.

    Returns:
      The actor that explores, and the greedy one, which ignores the warm-up.
    """

    def act(
        key: Key, params: ParamsT, memory: PyTree, inputs: ActorInput, greedy: bool
    ) -> tuple[PyTree, Array, PyTree]:
        action = select_action(key, params, inputs.obs, greedy)
        if not greedy:
            random = random_action(key, inputs.obs).astype(action.dtype)
            action = jnp.where(params.warming_up, random, action)
        return memory, action, ()

    explore, exploit = (functools.partial(act, greedy=greedy) for greedy in (False, True))
    return Actor(tuple, explore), Actor(tuple, exploit)
