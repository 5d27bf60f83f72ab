"""Behaviour cloning: the policy that makes a dataset's actions most likely.

See "ALVINN: An Autonomous Land Vehicle in a Neural Network" (Pomerleau, 1988). It takes discrete or
bounded continuous actions. For the latter, the loss is a squared error with a learned scale.
"""

import dataclasses
import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal.blocks import (
    actions,
    networks,
    normalization,
    offline,
    optimizers,
    settings,
    soft_policy,
)
from shoal.blocks.critics import Network
from shoal.blocks.distributions import Distribution
from shoal.blocks.off_policy import Context
from shoal.blocks.offline import State
from shoal.blocks.settings import shared
from shoal.blocks.soft_policy import PolicyParams
from shoal.blocks.types import Agent, Array, Clock, EnvSpec, Key, Metrics, PyTree, Transition

__all__ = ["Config", "Hypers", "Learner", "Network", "PolicyParams", "State", "loss", "make"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(offline.OfflineConfig):
    """The static settings, which shape the compiled program."""


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 1e-3)
    max_grad_norm: float = shared("max_grad_norm", math.inf)


class Learner(NamedTuple):
    """The policy's weights and the optimiser's state."""

    weights: hk.Params
    opt_state: optax.OptState


def loss(policy: Distribution, action: Array) -> Metrics:
    """Computes the negative log-likelihood of one action.

    Args:
      policy: the policy at the step's observation.
      action: the dataset's action, as an index or as a vector in [-1, 1].

    Returns:
      The `loss`, and the policy's `entropy`.
    """
    return {"loss": -policy.log_prob(action), "entropy": policy.entropy()}


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds behaviour cloning, for `loops.offline`.

    Args:
      spec: the env's spec.
      config: the static settings.
      network: your own torso, as for `sac.make`. Its action is always None.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.adamw`.
      axis_name: the axis of the devices that each batch is split over, or None.

    Returns:
      The agent.
    """
    embed = networks.embedder(networks.Torso.of(spec, config), network, "obs", "action")
    model = soft_policy.model(spec, embed, config.precision, squash=False)
    space = actions.simplified(spec)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        weights = model.init(key, stats)
        return State(Learner(weights, optimizers.init(optimizer, hypers, weights)), stats)

    def update(key: Key, learner: Learner, batch: Transition, context: Context) -> PyTree:
        stats = context.obs_stats

        def step_loss(weights: hk.Params, step: Transition) -> Metrics:
            return loss(model.apply(weights, stats, step.obs), space.encode(step.action))

        def batch_loss(weights: hk.Params) -> tuple[Array, Metrics]:
            batched = jax.vmap(step_loss, (None, 0), axis_name=networks.BATCH)
            metrics = jax.tree.map(jnp.mean, batched(networks.training(weights, key), batch))
            return metrics["loss"], metrics

        descend = optimizers.gradient_step(context.optimizer, batch_loss, with_norm=True)
        (weights, opt_state), metrics = descend(learner)
        weights = model.update_state(key, weights, stats, batch.obs, axis_name=axis_name)
        return Learner(weights, opt_state), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        return PolicyParams(state.learner.weights, state.obs_stats, warming_up=jnp.array(False))

    step = offline.agent_step(update, config, optimizer, axis_name)
    return Agent(init, step, policy, *soft_policy.actors(spec, model), soft_policy.predictor(model))
