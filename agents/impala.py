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
    normalization,
    optimizers,
    returns,
    settings,
)
from shoal.blocks.actor_critic import Network, PolicyParams, State
from shoal.blocks.settings import setting, shared
from shoal.blocks.types import Agent, Array, Clock, EnvSpec, Key, Metrics, Rollout, Transition

__all__ = ["Config", "Hypers", "Network", "Outputs", "PolicyParams", "State", "loss", "make"]


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings that shape the compiled program."""

    num_envs: int = shared("num_envs", 16)
    unroll_length: int = shared("unroll_length", 10)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    network: str = shared("network", "auto")
    hidden_sizes: tuple[int, ...] = shared("hidden_sizes", (64, 64))
    conv_channels: tuple[int, ...] = shared("conv_channels", (16,))
    conv_scale: float = shared("conv_scale", 1.0)
    embedding_size: int = shared("embedding_size", 32)
    num_blocks: int = shared("num_blocks", 2)
    num_heads: int = shared("num_heads", 0)
    memory: str = shared("memory", "none")
    memory_size: int = shared("memory_size", 64)
    activation: str = shared("activation", "tanh")
    shared_torso: bool = shared("shared_torso", False)
    normalize_observations: bool = shared("normalize_observations", True)
    normalize_returns: bool = shared("normalize_returns", True)
    squash_actions: bool = shared("squash_actions", False)
    initial_std: float = shared("initial_std", 1.0)

    def __post_init__(self) -> None:
        settings.check(self)


@settings.hypers
class Hypers:
    """The settings that are traced, so that a sweep over them compiles once."""

    learning_rate: float = shared("learning_rate", 1e-3)
    discount: float = shared("discount", 0.99)
    vtrace_lambda: float = setting(1.0, "The targets' trace decay.", at_least=0, at_most=1)
    max_importance: float = setting(1.0, "Importance weights are clipped at this.", above=0)
    entropy_cost: float = shared("entropy_cost", 0.001)
    value_cost: float = shared("value_cost", 0.5)
    max_grad_norm: float = shared("max_grad_norm", 0.5)


class Outputs(NamedTuple):
    """What the learner's network makes of each step of a trajectory, [T]."""

    log_prob: Array
    entropy: Array
    value: Array
    next_value: Array


def loss(now: Outputs, steps: Transition, behavior_log_prob: Array, hypers: Hypers) -> Metrics:
    """The `loss` of each step of one trajectory, beside its parts and diagnostics."""
    target, advantage = returns.vtrace(
        steps.reward,
        hypers.discount * steps.discount,
        steps.last,
        now.value,
        now.next_value,
        jnp.exp(now.log_prob - behavior_log_prob),
        hypers.vtrace_lambda,
        hypers.max_importance,
    )
    policy_loss = losses.policy_gradient(now.log_prob, advantage)
    value_loss = losses.squared_error(now.value, target)
    return {
        "loss": policy_loss + hypers.value_cost * value_loss - hypers.entropy_cost * now.entropy,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": now.entropy,
        "approx_kl": losses.approximate_kl(now.log_prob, behavior_log_prob),
        "value": now.value,
    }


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
      config: the settings that shape the program.
      network: your own network, as for `ppo.make`.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.rmsprop`.
      axis_name: of the devices that one run's data is split over, if it is.
    """
    model = actor_critic.model(spec, config, network)

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        weights, stats = state.params
        sums, steps, scale = actor_critic.scale_rewards(
            state.return_stats, rollout.steps, config, hypers.discount, axis_name
        )

        def batch_loss(weights: hk.Params) -> tuple[Array, Metrics]:
            memories, (policy, value) = model.unroll(
                weights, stats, rollout.memory, steps.obs, steps.first
            )
            fixed, memories = jax.lax.stop_gradient((weights, memories))
            _, next_value = model.following(fixed, stats, memories, steps.next_obs)
            judge = jax.vmap(jax.vmap(lambda one, draw: (one.log_prob(draw), one.entropy())))
            log_prob, entropy = judge(policy, steps.extras[0])
            now = Outputs(log_prob, entropy, value, next_value)
            each = jax.vmap(loss, (1, 1, 1, None))(now, steps, steps.extras[1], hypers)
            metrics = jax.tree.map(jnp.mean, each)
            return metrics["loss"], metrics

        grads, metrics = jax.grad(batch_loss, has_aux=True)(weights)
        chain = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)
        weights, opt_state = optimizers.apply_gradients(chain, grads, weights, state.opt_state)
        stats = normalization.update_observations(stats, steps.obs.features, axis_name)
        metrics["value"] *= scale
        return State(PolicyParams(weights, stats), opt_state, sums), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        return state.params

    init = actor_critic.init(model, spec, config, optimizer, axis_name)
    return Agent(init, step, policy, *(actor_critic.actor(model, g) for g in (False, True)))
