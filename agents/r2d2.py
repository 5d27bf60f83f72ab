"""Recurrent Q-learning from replayed sequences, for discrete actions.

See "Recurrent Experience Replay in Distributed Reinforcement Learning" (Kapturowski et al., 2019).
A sequence starts from the memory that the actor had there. Its first steps only bring that memory
up to date with today's weights, and the rest are learned from.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import rlax

from shoal.blocks import (
    action_values,
    actions,
    gradients,
    losses,
    normalization,
    off_policy,
    optimizers,
    q_policy,
    replay,
    returns,
    schedules,
    settings,
    targets,
    trees,
)
from shoal.blocks.off_policy import Learner, State
from shoal.blocks.q_policy import Network, PolicyParams
from shoal.blocks.settings import setting, shared, when
from shoal.blocks.types import (
    Agent,
    Array,
    Clock,
    EnvSpec,
    Key,
    Metrics,
    PyTree,
    Rollout,
    Transition,
)

__all__ = ["Config", "Hypers", "Network", "PolicyParams", "State", "Values", "loss", "make"]


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings that shape the compiled program."""

    sequence_length: int = setting(16, "Steps that each sequence is learned from.", at_least=1)
    burn_in: int = setting(4, "Steps before those, which only refresh the memory.", at_least=0)
    rescale_values: bool = setting(True, "Predict roughly the square roots of returns.")
    double_q: bool = shared("double_q", True)
    dueling: bool = shared("dueling", True)
    prioritized: bool = shared("prioritized", True)
    n_step: int = shared("n_step", 5)
    target_period: int = shared("target_period", 1000)
    num_envs: int = shared("num_envs", 16)
    unroll_length: int = shared("unroll_length", 4)
    num_updates: int = shared("num_updates", 1)
    batch_size: int = setting(32, "Sequences in each gradient step.", at_least=1)
    replay_capacity: int = shared("replay_capacity", 50_000)
    warmup_steps: int = shared("warmup_steps", 2000)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    network: str = shared("network", "auto")
    hidden_sizes: tuple[int, ...] = shared("hidden_sizes", (64,))
    conv_channels: tuple[int, ...] = shared("conv_channels", (16,))
    conv_scale: float = shared("conv_scale", 1.0)
    embedding_size: int = shared("embedding_size", 32)
    num_blocks: int = shared("num_blocks", 2)
    num_heads: int = shared("num_heads", 0)
    memory: str = shared("memory", "lstm")
    memory_size: int = shared("memory_size", 64)
    activation: str = shared("activation", "relu")
    normalize_observations: bool = shared("normalize_observations", False)

    def __post_init__(self) -> None:
        settings.check(self)
        off_policy.check(self, self.burn_in + self.sequence_length)


@settings.hypers
class Hypers:
    """The settings that are traced, so that a sweep over them compiles once."""

    learning_rate: float = shared("learning_rate", 2e-3)
    discount: float = shared("discount", 0.99)
    max_grad_norm: float = shared("max_grad_norm", 10.0)
    epsilon_start: float = shared("epsilon_start", 1.0)
    epsilon_end: float = shared("epsilon_end", 0.05)
    epsilon_fraction: float = shared("epsilon_fraction", 0.2)
    priority_exponent: float = shared("priority_exponent", 0.9)
    importance_exponent: float = shared("importance_exponent", 0.6)
    priority_mix: float = setting(
        0.9,
        "The weight of a sequence's largest error in its priority, against the mean one.",
        at_least=0,
        at_most=1,
        only=when("prioritized", True),
    )


class Values(NamedTuple):
    """A network's action values over one sequence, [T, A]: of `obs`, and of `next_obs`."""

    now: Array
    following: Array


def loss(
    online: Values,
    target: Values,
    steps: Transition,
    choices: actions.Choices,
    config: Config,
    hypers: Hypers,
) -> Metrics:
    """The `loss` of one sequence, its `error` to prioritise by, and its actions' mean `value`."""
    squash, restore = rlax.SIGNED_HYPERBOLIC_PAIR if config.rescale_values else rlax.IDENTITY_PAIR
    judge = online if config.double_q else target
    masks = jax.vmap(choices.mask, axis_size=len(steps.reward))(steps.next_obs.action_mask)
    v_t = jnp.sum(jax.vmap(targets.greedy)(judge.following, masks) * target.following, axis=1)
    # A simulator that was started again cut its episodes short, with no step to say so.
    last_t = steps.last | jnp.roll(steps.first, -1)
    discount_t = hypers.discount * steps.discount
    wanted = returns.n_step_returns(steps.reward, discount_t, last_t, restore(v_t), config.n_step)
    value = jax.vmap(action_values.chosen)(online.now, jax.vmap(choices.encode)(steps.action))
    errors = jnp.abs(squash(wanted) - value)
    return {
        "loss": losses.squared_error(value, squash(wanted)).mean(),
        "error": hypers.priority_mix * errors.max() + (1 - hypers.priority_mix) * errors.mean(),
        "value": restore(value).mean(),
    }


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds R2D2 for an environment with discrete actions.

    Args:
      spec: the env's spec.
      config: the settings that shape the program.
      network: your own torso, in place of the one that `config` describes. Memory comes after it.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.rmsprop`.
      axis_name: of the devices that one run's data is split over, if it is.
    """
    choices = actions.Choices(spec)
    model = q_policy.model(spec, config, network, dueling=config.dueling)
    length, blank = config.burn_in + config.sequence_length, jax.eval_shape(model.blank)
    trainer = off_policy.trainer(
        spec,
        config,
        prioritized=config.prioritized,
        length=length,
        extras=blank,
        axis_name=axis_name,
    )

    def values(weights: hk.Params, stats: PyTree, early: Transition, late: Transition) -> Values:
        """Of the steps [T, B] that come `late` in some sequences."""
        fixed, memory = jax.lax.stop_gradient(weights), trees.take(late.extras, 0)
        if config.burn_in:
            stored = trees.take(early.extras, 0)
            memory = trees.take(model.unroll(fixed, stats, stored, early.obs, early.first)[0], -1)
        memories, now = model.unroll(weights, stats, memory, late.obs, late.first)
        memories = jax.lax.stop_gradient(memories)
        return Values(now, model.following(fixed, stats, memories, late.next_obs))

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        weights = model.init(key, stats)
        return State(off_policy.init_learner(optimizer, hypers, weights), stats, trainer.init())

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        stats = normalization.update_observations(
            state.obs_stats, rollout.steps.obs.features, axis_name
        )
        chain = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)
        correction = schedules.linear(clock.progress, hypers.importance_exponent, 1.0)

        def update(key: Key, learner: Learner, sample: replay.Sample, _: Array) -> Any:
            steps = jax.tree.map(lambda x: x.swapaxes(0, 1), sample.items)
            early = trees.take(steps, slice(config.burn_in))
            late = trees.take(steps, slice(config.burn_in, None))
            target = values(learner.target, stats, early, late)

            def batch_loss(weights: hk.Params) -> tuple[Array, Metrics]:
                one = functools.partial(loss, choices=choices, config=config, hypers=hypers)
                each = jax.vmap(one, 1)(values(weights, stats, early, late), target, late)
                if config.prioritized:
                    each["loss"] *= replay.importance_weights(
                        sample.probabilities, correction, axis_name
                    )
                return each["loss"].mean(), each

            descend = optimizers.gradient_step(chain, batch_loss)
            (weights, opt_state), each = descend((learner.weights, learner.opt_state))
            priorities = (each.pop("error") + 1e-6) ** hypers.priority_exponent
            learner = Learner(weights, learner.target, opt_state)
            return learner, jax.tree.map(jnp.mean, each), priorities

        buffer, learner, metrics = trainer.step(
            key, state.buffer, state.learner, update, rollout, hypers.discount, clock
        )
        due = schedules.crosses(clock, config, config.target_period)
        learner = learner._replace(target=trees.select(due, learner.weights, learner.target))
        return State(learner, stats, buffer), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        warming_up = off_policy.warming_up(config, clock)
        epsilon = jnp.where(warming_up, 1.0, q_policy.epsilon(hypers, clock))
        return PolicyParams(state.learner.weights, state.obs_stats, epsilon)

    actors = (
        q_policy.actor(model, choices, g, extras=lambda memory, *_: memory) for g in (False, True)
    )
    return Agent(init, step, policy, *actors)
