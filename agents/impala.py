"""IMPALA: an actor-critic whose V-trace targets correct for acting with older weights.

See "IMPALA: Scalable Distributed Deep-RL with Importance Weighted Actor-Learner Architectures"
(Espeholt et al., 2018). It takes one gradient step on each rollout.
"""

import dataclasses
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import (
    actor_critic,
    gradients,
    losses,
    minibatches,
    normalization,
    optimizers,
    returns,
    settings,
)
from shoal.blocks.actor_critic import Network, PolicyParams, State
from shoal.blocks.distributions import Distribution
from shoal.blocks.settings import setting, shared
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

__all__ = ["Config", "Hypers", "Network", "Outputs", "PolicyParams", "State", "loss", "make"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    num_envs: int = shared("num_envs", 16)
    unroll_length: int = shared("unroll_length", 10)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    memory: str = shared("memory", "none")
    memory_size: int = shared("memory_size", 64)
    memory_layers: int = shared("memory_layers", 2)
    memory_window: int = shared("memory_window", 32)
    activation: str = shared("activation", "tanh")
    shared_torso: bool = shared("shared_torso", False)
    precision: str = shared("precision", "float32")
    normalize_observations: bool = shared("normalize_observations", True)
    normalize_returns: bool = shared("normalize_returns", True)
    squash_actions: bool = shared("squash_actions", True)
    initial_std: float = shared("initial_std", 1.0)

    def __post_init__(self) -> None:
        settings.check(self)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 3e-3)
    discount: float = shared("discount", 0.99)
    vtrace_lambda: float = setting(1.0, "The lambda of V-trace.", at_least=0, at_most=1)
    max_importance: float = setting(1.0, "V-trace's clip on importance weights.", above=0)
    entropy_cost: float = shared("entropy_cost", 0.001)
    value_cost: float = shared("value_cost", 0.5)
    max_grad_norm: float = shared("max_grad_norm", 0.5)


class Outputs(NamedTuple):
    """The learner's outputs for each step of one trajectory, all [T]."""

    log_prob: Array
    entropy: Array
    value: Array
    next_value: Array


def loss(outputs: Outputs, steps: Transition, behavior_log_prob: Array, hypers: Hypers) -> Metrics:
    """Computes the V-trace actor-critic loss along one trajectory.

    Args:
      outputs: the learner's log-probabilities, entropies and values, [T].
      steps: the transitions, [T].
      behavior_log_prob: the actions' log-probabilities under the policy that acted, [T].
      hypers: the traced settings.

    Returns:
      The total `loss` of each step, with its parts and diagnostics, all [T].
    """
    target, advantage = returns.vtrace(
        steps.reward,
        hypers.discount * steps.discount,
        steps.last,
        outputs.value,
        outputs.next_value,
        jnp.exp(outputs.log_prob - behavior_log_prob),
        hypers.vtrace_lambda,
        hypers.max_importance,
    )
    policy_loss = losses.policy_gradient(outputs.log_prob, advantage)
    value_loss = losses.squared_error(outputs.value, target)
    return {
        "loss": policy_loss
        + hypers.value_cost * value_loss
        - hypers.entropy_cost * outputs.entropy,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": outputs.entropy,
        "approx_kl": losses.approximate_kl(outputs.log_prob, behavior_log_prob),
        "value": outputs.value,
    }


def _log_prob_and_entropy(policy: Distribution, raw_action: Array) -> tuple[Array, Array]:
    return policy.log_prob(raw_action), policy.entropy()


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds IMPALA for an environment.

    Args:
      spec: the env's spec.
      config: the static settings.
      network: your own network, as for `ppo.make`.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.rmsprop`.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    model = actor_critic.model(spec, config, network, precision=config.precision)

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        weights, stats = state.params
        return_stats, steps, scale = actor_critic.scale_rewards(
            state.return_stats, rollout.steps, config, hypers.discount, axis_name
        )

        def batch_loss(weights: hk.Params, steps: Transition, memory: PyTree) -> PyTree:
            raw_action, behavior_log_prob = steps.extras
            memories, (policy, value) = model.unroll(weights, stats, memory, steps.obs, steps.first)
            params, *known = jax.lax.stop_gradient((state.params, value, memories))
            next_value = actor_critic.next_values(model, params, steps, *known)
            log_prob, entropy = jax.vmap(jax.vmap(_log_prob_and_entropy))(policy, raw_action)
            outputs = Outputs(log_prob, entropy, value, next_value)
            metrics = jax.vmap(loss, (1, 1, 1, None))(outputs, steps, behavior_log_prob, hypers)
            metrics = jax.tree.map(jnp.mean, metrics)
            return metrics["loss"], metrics

        def update_state(key: Key, weights: hk.Params, steps: Transition, memory: PyTree) -> PyTree:
            seen = memory, steps.obs, steps.first
            return model.update_state(key, weights, stats, *seen, axis_name=axis_name)

        scheduled = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)
        update = minibatches.gradient_step(scheduled, batch_loss, update_state)
        (weights, opt_state), metrics = update(
            (weights, state.opt_state), steps, rollout.memory, key
        )
        stats = normalization.update_observations(stats, steps.obs.features, axis_name)
        metrics["value"] *= scale
        metrics["learning_rate"] = optimizers.learning_rate(config, hypers, clock)
        return State(PolicyParams(weights, stats), opt_state, return_stats), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PyTree:
        return actor_critic.policy(state, config)

    init = actor_critic.init(model, spec, config, optimizer, axis_name)
    actors = actor_critic.actor(model, greedy=False), actor_critic.actor(model, greedy=True)
    return Agent(init, step, policy, *actors, actor_critic.predictor(model))
