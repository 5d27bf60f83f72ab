"""Implicit Q-learning (IQL), offline, for discrete and bounded continuous actions.

See "Offline Reinforcement Learning with Implicit Q-Learning" (Kostrikov et al., 2022). No action
from outside the dataset is ever valued. V is an upper expectile of Q over the dataset's actions, Q
bootstraps from V, and the policy clones each action with a weight that grows with its advantage.
"""

import dataclasses
import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal.blocks import (
    gradients,
    losses,
    networks,
    normalization,
    offline,
    optimizers,
    settings,
    soft_policy,
)
from shoal.blocks.critics import Critics, Network
from shoal.blocks.off_policy import Context
from shoal.blocks.offline import State
from shoal.blocks.settings import setting, shared
from shoal.blocks.soft_policy import PolicyParams
from shoal.blocks.types import (
    Agent,
    Array,
    Clock,
    EnvSpec,
    Key,
    Metrics,
    Observation,
    PyTree,
    Transition,
)

__all__ = [
    "Config",
    "Hypers",
    "Learner",
    "Network",
    "Outputs",
    "PolicyParams",
    "State",
    "Weights",
    "loss",
    "make",
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(offline.OfflineConfig):
    """The static settings, which shape the compiled program."""

    num_critics: int = shared("num_critics", 2)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 1e-3)
    discount: float = shared("discount", 0.99)
    max_grad_norm: float = shared("max_grad_norm", math.inf)
    polyak_rate: float = shared("polyak_rate", 0.005)
    expectile: float = setting(
        0.7, "The expectile of Q that V is fitted to. 0.5 is its mean.", above=0, at_most=1
    )
    inverse_temperature: float = setting(
        3.0, "Beta: an action is cloned with the weight exp(beta * advantage).", at_least=0
    )
    max_weight: float = setting(100.0, "That weight is clipped to this.", above=0)


class Weights(NamedTuple):
    """The learned parameters."""

    actor: hk.Params
    critics: hk.Params
    value: hk.Params


class Learner(NamedTuple):
    """The weights, the target critics and the optimiser's state."""

    weights: Weights
    target: hk.Params
    opt_state: optax.OptState


class Outputs(NamedTuple):
    """The networks' outputs for one transition.

    Attributes:
      q: each critic's value of the dataset's action, [K].
      target_q: the same by the target critics, [K].
      value: V of the observation.
      next_value: V of the next observation.
      log_prob: the policy's log-probability of the dataset's action.
    """

    q: Array
    target_q: Array
    value: Array
    next_value: Array
    log_prob: Array


def loss(outputs: Outputs, step: Transition, hypers: Hypers) -> Metrics:
    """Sums the value, critic and actor losses of one transition.

    Args:
      outputs: the networks' outputs. Only `q`, `value` and `log_prob` get gradients.
      step: the transition.
      hypers: the traced settings.

    Returns:
      The total `loss`, its parts, the `value`, and the `weight` that the action is cloned with.
    """
    q, target_q, value, next_value, log_prob = outputs
    advantage = target_q.min() - value
    side = jnp.where(advantage > 0, hypers.expectile, 1 - hypers.expectile)
    value_loss = side * losses.squared_error(value, target_q.min())
    target = step.reward + hypers.discount * step.discount * next_value
    critic_loss = losses.squared_error(q, jnp.full_like(q, target)).sum()
    # Clipping the exponent keeps the weight, and its meta-gradient, from overflowing.
    exponent = jnp.minimum(hypers.inverse_temperature * advantage, jnp.log(hypers.max_weight))
    weight = gradients.constant(jnp.exp(exponent), log_prob)
    parts = {"value_loss": value_loss, "critic_loss": critic_loss, "actor_loss": -weight * log_prob}
    return {"loss": sum(parts.values(), jnp.zeros(())), **parts, "value": value, "weight": weight}


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds IQL, for `loops.offline`.

    Args:
      spec: the env's spec.
      config: the static settings.
      network: your own torso, as for `sac.make`. V gets a copy too, with None as the action.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.adamw`.
      axis_name: the axis of the devices that each batch is split over, or None.

    Returns:
      The agent.
    """
    embed = networks.embedder(networks.Torso.of(spec, config), network, "obs", "action")

    def state_value(obs: Observation) -> Array:
        return networks.dense(embed(obs, None), 1, 0.1, "value")[0]

    actor = soft_policy.model(spec, embed, config.precision, squash=False)
    critics = Critics(spec, embed, config.num_critics, config.precision)
    value = networks.model(spec, state_value, config.precision, critic=True)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        pairs = zip((actor, critics, value), jax.random.split(key, 3), strict=True)
        weights = Weights(*(model.init(key, stats) for model, key in pairs))  # type: ignore[attr-defined]
        target = jax.tree.map(jnp.copy, weights.critics)
        return State(Learner(weights, target, optimizers.init(optimizer, hypers, weights)), stats)

    def update(key: Key, learner: Learner, batch: Transition, context: Context[Hypers]) -> PyTree:
        stats, hypers = context.obs_stats, context.hypers

        def step_loss(weights: Weights, step: Transition) -> Metrics:
            action = critics.space.encode(step.action)
            outputs = Outputs(
                q=critics.values(weights.critics, stats, step.obs, action),
                target_q=critics.values(learner.target, stats, step.obs, action),
                value=value.apply(weights.value, stats, step.obs),
                next_value=value.apply(learner.weights.value, stats, step.next_obs),
                log_prob=actor.apply(weights.actor, stats, step.obs).log_prob(action),
            )
            return loss(outputs, step, hypers)

        def batch_loss(weights: Weights) -> tuple[Array, Metrics]:
            batched = jax.vmap(step_loss, (None, 0), axis_name=networks.BATCH)
            metrics = jax.tree.map(jnp.mean, batched(networks.training(weights, key), batch))
            return metrics.pop("loss"), metrics

        descend = optimizers.gradient_step(context.optimizer, batch_loss, with_norm=True)
        (weights, opt_state), metrics = descend((learner.weights, learner.opt_state))
        weights = Weights(
            actor.update_state(key, weights.actor, stats, batch.obs, axis_name=axis_name),
            critics.update_state(key, weights.critics, stats, batch.obs, batch.action, axis_name),
            value.update_state(key, weights.value, stats, batch.obs, axis_name=axis_name),
        )
        target = optax.incremental_update(weights.critics, learner.target, hypers.polyak_rate)
        return Learner(weights, target, opt_state), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        weights = state.learner.weights.actor
        return PolicyParams(weights, state.obs_stats, warming_up=jnp.array(False))

    step = offline.agent_step(update, config, optimizer, axis_name)
    return Agent(init, step, policy, *soft_policy.actors(spec, actor), soft_policy.predictor(actor))
