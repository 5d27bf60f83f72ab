"""Recurrent Q-learning from replayed sequences, for discrete actions.

See "Recurrent Experience Replay in Distributed Reinforcement Learning" (Kapturowski et al., 2019).
Each sequence starts from the memory that the actor stored. Its first steps are a burn-in, which
only refreshes that memory with the current weights. The loss covers the remaining steps.
"""

import dataclasses
import functools
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import rlax

from shoal.blocks import (
    action_values,
    actions,
    exploration,
    losses,
    networks,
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
from shoal.blocks.off_policy import Context, Learner, State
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    sequence_length: int = setting(16, "Steps of each sequence in the loss.", at_least=1)
    burn_in: int = setting(4, "Burn-in steps, which only refresh the memory.", at_least=0)
    rescale_values: bool = setting(True, "Use invertible value rescaling.")
    double_q: bool = shared("double_q", True)
    dueling: bool = shared("dueling", True)
    prioritized: bool = shared("prioritized", True)
    n_step: int = shared("n_step", 5)
    target_period: int = shared("target_period", 250)
    num_envs: int = shared("num_envs", 16)
    unroll_length: int = shared("unroll_length", 4)
    num_updates: int = shared("num_updates", 1)
    batch_size: int = setting(32, "The number of sequences in each gradient step.", at_least=1)
    replay_capacity: int = shared("replay_capacity", 50_000)
    warmup_steps: int = shared("warmup_steps", 2000)
    max_repeat: int = shared("max_repeat", 8)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    hidden_sizes: tuple[int, ...] = shared("hidden_sizes", (64,))
    activation: str = shared("activation", "swish")
    memory: str = shared("memory", "lstm")
    memory_size: int = shared("memory_size", 64)
    memory_layers: int = shared("memory_layers", 2)
    memory_window: int = shared("memory_window", 32)
    optimizer_name: str = shared("optimizer_name", "adam")
    optimizer_epsilon: float = shared("optimizer_epsilon", 1e-5)
    precision: str = shared("precision", "float32")
    normalize_observations: bool = shared("normalize_observations", True)

    def __post_init__(self) -> None:
        settings.check(self)
        off_policy.check(self, self.burn_in + self.sequence_length)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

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
        "Eta: a sequence's priority is eta times its largest error plus 1 - eta times its mean.",
        at_least=0,
        at_most=1,
        only=when("prioritized", True),
    )


class Values(NamedTuple):
    """A network's action values along one sequence.

    Attributes:
      now: the values of each step's `obs`, [T, A].
      following: the values of each step's `next_obs`, [T, A].
    """

    now: Array
    following: Array


def _rescaling(config: Config) -> rlax.TxPair:
    return rlax.SIGNED_HYPERBOLIC_PAIR if config.rescale_values else rlax.IDENTITY_PAIR


def loss(
    online: Values,
    target: Values,
    steps: Transition,
    choices: actions.Choices,
    config: Config,
    hypers: Hypers,
) -> Metrics:
    """Computes the n-step Q-learning loss of one sequence.

    Args:
      online: the online network's values, [T, A].
      target: the target network's values, [T, A]. Only those of the next observations are used.
      steps: the transitions after the burn-in, [T].
      choices: the env's actions.
      config: selects double Q-learning, value rescaling and n.
      hypers: the traced settings.

    Returns:
      Scalars: the mean `loss`, the sequence's `error` for priorities, and the mean `value` of the
      actions taken.
    """
    rescale, invert = _rescaling(config)
    selector = online if config.double_q else target
    masks = jax.vmap(choices.mask, axis_size=len(steps.reward))(steps.next_obs.action_mask)
    v_t = jnp.sum(jax.vmap(targets.greedy)(selector.following, masks) * target.following, axis=1)
    # Restarting a simulator ends its episodes without setting `last`.
    last_t = steps.last | jnp.roll(steps.first, -1)
    discount_t = hypers.discount * steps.discount
    g_t = returns.n_step_returns(steps.reward, discount_t, last_t, invert(v_t), config.n_step)
    value = jax.vmap(action_values.chosen)(online.now, jax.vmap(choices.encode)(steps.action))
    errors = jnp.abs(rescale(g_t) - value)
    return {
        "loss": losses.squared_error(value, rescale(g_t)).mean(),
        "error": hypers.priority_mix * errors.max() + (1 - hypers.priority_mix) * errors.mean(),
        "value": invert(value).mean(),
    }


def _unroll(
    model: networks.Recurrent,
    weights: hk.Params,
    stats: PyTree,
    burn_in: Transition,
    steps: Transition,
    key: Key | None = None,
) -> Values:
    """Returns the values of `steps`, [T, B], after a burn-in that gradients do not reach.

    With a key, those of their own observations are computed in training mode.
    """
    frozen, memory = jax.lax.stop_gradient(weights), trees.take(steps.extras, 0)
    if len(burn_in.reward):
        stored = trees.take(burn_in.extras, 0)
        memory = trees.take(model.unroll(frozen, stats, stored, burn_in.obs, burn_in.first)[0], -1)
    weights = weights if key is None else networks.training(weights, key)
    memories, q = model.unroll(weights, stats, memory, steps.obs, steps.first)
    memories = jax.lax.stop_gradient(memories)
    return Values(q, model.following(frozen, stats, memories, steps.next_obs))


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
      config: the static settings.
      network: your own torso, which replaces the built-in one. The memory comes after it.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.rmsprop`.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    choices, optimizer = actions.Choices(spec), optimizers.configured(optimizer, config)
    model = q_policy.model(
        spec, config, network, dueling=config.dueling, precision=config.precision
    )
    trainer = off_policy.trainer(
        spec,
        config,
        prioritized=config.prioritized,
        length=config.burn_in + config.sequence_length,
        extras=jax.eval_shape(model.blank),
        axis_name=axis_name,
    )

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        learner = off_policy.init_learner(optimizer, hypers, model.init(key, stats))
        return State(learner, stats, trainer.init())

    def update(
        key: Key, learner: Learner, sample: replay.Sample, context: Context[Hypers]
    ) -> PyTree:
        sequences = jax.tree.map(lambda x: x.swapaxes(0, 1), sample.items)
        burn_in = trees.take(sequences, slice(config.burn_in))
        steps = trees.take(sequences, slice(config.burn_in, None))
        target = _unroll(model, learner.target, context.obs_stats, burn_in, steps)

        def batch_losses(weights: hk.Params) -> Metrics:
            online = _unroll(model, weights, context.obs_stats, burn_in, steps, key)
            batched = jax.vmap(loss, (1, 1, 1, None, None, None))
            return batched(online, target, steps, choices, config, context.hypers)

        learner, *results = off_policy.td_step(
            learner, batch_losses, sample, context, config.prioritized
        )
        seen = context.obs_stats, trees.take(steps.extras, 0), steps.obs, steps.first
        weights = model.update_state(key, learner.weights, *seen, axis_name=axis_name)
        return learner._replace(weights=weights), *results

    learn = off_policy.agent_step(trainer, update, config, optimizer, axis_name)

    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        state, metrics = learn(key, state, rollout, hypers, clock)
        due = schedules.crosses(clock, config, config.target_period)
        return state._replace(learner=state.learner.hard_update(due)), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        epsilon = off_policy.epsilon(config, clock, q_policy.epsilon(hypers, clock))
        return PolicyParams(state.learner.weights, state.obs_stats, epsilon)

    actor = functools.partial(q_policy.actor, model, choices, extras=lambda memory, *_: memory)
    predict = q_policy.predictor(model, choices, _rescaling(config).apply_inv)
    agent = Agent(init, step, policy, actor(False), actor(True), predict, trainer.prefetcher)
    return exploration.with_repeats(agent, spec, config.max_repeat)
