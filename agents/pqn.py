"""The parallelised Q-network (PQN): Q(lambda) with no replay and no target network.

See "Simplifying Deep Temporal Difference Learning" (Gallici et al., 2025). Layer normalisation and
many parallel envs keep it stable.
"""

import dataclasses
import functools
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal.blocks import (
    action_values,
    actions,
    bootstrap,
    exploration,
    gradients,
    losses,
    minibatches,
    normalization,
    optimizers,
    q_policy,
    returns,
    settings,
    targets,
    trees,
)
from shoal.blocks.q_policy import Network, PolicyParams, ScaledParams
from shoal.blocks.settings import setting, shared
from shoal.blocks.types import (
    Agent,
    Array,
    Clock,
    EnvSpec,
    Key,
    Metrics,
    Observation,
    PyTree,
    Rollout,
)

__all__ = ["Config", "Hypers", "Network", "PolicyParams", "State", "loss", "make"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    num_envs: int = shared("num_envs", 32)
    unroll_length: int = shared("unroll_length", 32)
    num_epochs: int = shared("num_epochs", 4)
    num_minibatches: int = shared("num_minibatches", 8)
    max_repeat: int = shared("max_repeat", 8)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    memory: str = shared("memory", "none")
    memory_size: int = shared("memory_size", 64)
    memory_layers: int = shared("memory_layers", 2)
    memory_window: int = shared("memory_window", 32)
    activation: str = shared("activation", "swish")
    layer_norm: bool = shared("layer_norm", True)
    precision: str = shared("precision", "float32")
    normalize_observations: bool = shared("normalize_observations", True)
    normalize_rewards: bool = shared("normalize_rewards", True)

    def __post_init__(self) -> None:
        settings.check(self)
        minibatches.check(self, recurrent=self.memory != "none")


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 3e-3)
    discount: float = shared("discount", 0.99)
    q_lambda: float = setting(0.8, "The lambda of Q(lambda) returns.", at_least=0, at_most=1)
    epsilon_start: float = shared("epsilon_start", 1.0)
    epsilon_end: float = shared("epsilon_end", 0.05)
    epsilon_fraction: float = shared("epsilon_fraction", 0.3)
    max_grad_norm: float = shared("max_grad_norm", 10.0)


class State(NamedTuple):
    """PQN's state. The statistics are None without normalisation."""

    weights: hk.Params
    obs_stats: PyTree
    opt_state: optax.OptState
    reward_stats: normalization.RewardStats | None = None


def loss(q: Array, choice: Array, target: Array) -> Metrics:
    """Computes the squared error of one action value.

    Args:
      q: the action values, [A].
      choice: the index of the action taken.
      target: its Q(lambda) return.

    Returns:
      The `loss`, and the `value` of the action taken.
    """
    value = action_values.chosen(q, choice)
    return {"loss": losses.squared_error(value, target), "value": value}


def _max_q(choices: actions.Choices, obs: Observation, q: Array) -> Array:
    """Returns the value of the best legal action."""
    return jnp.sum(q * targets.greedy(q, choices.mask(obs.action_mask)))


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds PQN for an environment with discrete actions.

    Args:
      spec: the env's spec.
      config: the static settings.
      network: your own torso, which replaces the built-in one.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.radam`.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    choices = actions.Choices(spec)
    model = q_policy.model(spec, config, network, precision=config.precision)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        weights = model.init(key, stats)
        sizes = normalization.init_rewards() if config.normalize_rewards else None
        return State(weights, stats, optimizers.init(optimizer, hypers, weights), sizes)

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        steps, (weights, stats, opt_state, sizes) = rollout.steps, state
        values, memories = steps.extras
        sizes = sizes and normalization.update_rewards(sizes, steps.reward, axis_name)
        scale = normalization.reward_scale(sizes)

        def max_q(next_obs: Observation, memory: PyTree, obs: Observation, first: Array) -> Array:
            memory, _ = model.step(weights, stats, memory, obs, first)
            _, q = model.step(weights, stats, memory, next_obs, jnp.array(False))
            return _max_q(choices, next_obs, q)

        v_t = bootstrap.next_values(max_q, steps, values, memories, steps.obs, steps.first)
        target = jax.vmap(returns.lambda_returns, (1, 1, 1, 1, None), 1)(
            steps.reward / scale, hypers.discount * steps.discount, steps.last, v_t, hypers.q_lambda
        )
        data = steps.obs, steps.first, steps.action, target

        def batch_loss(weights: hk.Params, data: PyTree, memory: PyTree) -> tuple[Array, Metrics]:
            obs, first, action, target = data
            _, q = model.unroll(weights, stats, memory, obs, first)
            q, action, target = trees.merge_leading((q, action, target))
            metrics = jax.vmap(loss)(q, jax.vmap(choices.encode)(action), target)
            return metrics["loss"].mean(), jax.tree.map(jnp.mean, metrics)

        def update_state(key: Key, weights: hk.Params, data: PyTree, memory: PyTree) -> hk.Params:
            return model.update_state(key, weights, stats, memory, *data[:2], axis_name=axis_name)

        scheduled = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)
        update = minibatches.gradient_step(scheduled, batch_loss, update_state)
        (weights, opt_state), metrics = minibatches.epochs(
            key, update, (weights, opt_state), data, rollout.memory, config, axis_name
        )
        stats = normalization.update_observations(stats, steps.obs.features, axis_name)
        metrics["learning_rate"] = optimizers.learning_rate(config, hypers, clock)
        metrics["value"] *= scale
        return State(weights, stats, opt_state, sizes), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams | ScaledParams:
        params = state.weights, state.obs_stats, q_policy.epsilon(hypers, clock)
        if state.reward_stats:
            return ScaledParams(*params, normalization.reward_scale(state.reward_stats))
        return PolicyParams(*params)

    def extras(memory: PyTree, obs: Observation, q: Array) -> tuple[Array, PyTree]:
        return _max_q(choices, obs, q), memory

    actor = functools.partial(q_policy.actor, model, choices, extras=extras)
    agent = Agent(init, step, policy, actor(False), actor(True), q_policy.predictor(model, choices))
    return exploration.with_repeats(agent, spec, config.max_repeat)
