"""The M-step of V-MPO and SPO: epochs that fit an actor-critic to a rollout's weighted actions."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal.blocks import (
    actor_critic,
    losses,
    minibatches,
    networks,
    normalization,
    optimizers,
    trees,
    trust_regions,
)
from shoal.blocks.types import Array, Clock, EnvSpec, Key, Metrics, PyTree, Rollout, Scalar

__all__ = ["FitHypers", "FitSettings", "State", "Targets", "learner"]


class FitSettings(
    minibatches.EpochSettings,
    optimizers.ScheduleSettings,
    actor_critic.NormalizationSettings,
    Protocol,
):
    """What `learner` reads from an agent's `Config`."""


class FitHypers(optimizers.OptimizerHypers, trust_regions.BoundHypers, Protocol):
    """What `learner` reads from an agent's `Hypers`."""

    @property
    def value_cost(self) -> Scalar: ...


class State(NamedTuple):
    """An `actor_critic.State`, with the M-step's multipliers and the E-step's last temperature."""

    params: actor_critic.PolicyParams
    opt_state: optax.OptState
    return_stats: normalization.ReturnStats
    log_multipliers: Array
    temperature: Array


class Targets(NamedTuple):
    """What the E-step found for each step of a rollout.

    Attributes:
      samples: the policy's raw samples, [T, B, M, ...].
      weights: their weights, whose sum over M averages 1, [T, B, M].
      values: the targets of the value function, [T, B].
    """

    samples: Array
    weights: Array
    values: Array


def learner(
    model: networks.Recurrent,
    spec: EnvSpec,
    config: FitSettings,
    optimizer: optimizers.OptimizerFn,
    axis_name: str | None = None,
) -> tuple[Callable[[Key, FitHypers], State], Callable[..., tuple[State, Metrics]]]:
    """Creates the functions that start a `State` and update it, by `trust_regions.fit`.

    Args:
      model: a network from an observation to (a policy, a value).
      spec: the env's spec.
      config: the numbers of epochs and minibatches, the schedule and the normalisation.
      optimizer: a function from the learning rate to an optimiser.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      `Agent.init`, and a function (key, state, rollout, `Targets`, hypers, clock) -> (state,
      metrics). The KL is measured from the policy as it was before that call.
    """
    start = actor_critic.init(model, spec, config, optimizer, axis_name)

    def init(key: Key, hypers: FitHypers) -> State:
        return State(*start(key, hypers), jnp.zeros(2), jnp.ones(()))

    def update(
        key: Key, state: State, rollout: Rollout, targets: Targets, hypers: FitHypers, clock: Clock
    ) -> tuple[State, Metrics]:
        (weights, stats), seen = state.params, (rollout.steps.obs, rollout.steps.first)
        _, (old, _) = model.unroll(weights, stats, rollout.memory, *seen)
        scheduled = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)

        def update_state(key: Key, weights: hk.Params, data: PyTree, memory: PyTree) -> hk.Params:
            return model.update_state(key, weights, stats, memory, *data[0], axis_name=axis_name)

        def descend(carry: PyTree, *batch: PyTree) -> tuple[PyTree, Metrics]:
            def loss(weights: hk.Params, data: PyTree, memory: PyTree) -> tuple[Array, Metrics]:
                _, outputs = model.unroll(weights, stats, memory, *data[0])
                policy, value, old, wanted = trees.merge_leading((*outputs, *data[1:]))
                fit = jax.vmap(trust_regions.fit, (0, 0, 0, 0, None))
                metrics = fit(policy, old, wanted.samples, wanted.weights, carry[1])
                metrics["value_loss"] = losses.squared_error(value, wanted.values)
                metrics["entropy"] = jax.vmap(type(policy).entropy)(policy)
                metrics = jax.tree.map(jnp.mean, metrics)
                total = metrics["policy_loss"] + hypers.value_cost * metrics["value_loss"]
                return total, metrics | {"loss": total}

            stepped, metrics = minibatches.gradient_step(scheduled, loss, update_state)(
                carry[0], *batch
            )
            return (stepped, trust_regions.adapt(carry[1], metrics, hypers, axis_name)), metrics

        carry = (weights, state.opt_state), state.log_multipliers
        ((weights, opt_state), log_multipliers), metrics = minibatches.epochs(
            key, descend, carry, (seen, old, targets), rollout.memory, config, axis_name
        )
        stats = normalization.update_observations(stats, seen[0].features, axis_name)
        metrics["learning_rate"] = optimizers.learning_rate(config, hypers, clock)
        params = actor_critic.PolicyParams(weights, stats)
        state = state._replace(params=params, opt_state=opt_state, log_multipliers=log_multipliers)
        return state, metrics | {"temperature": state.temperature}

    return init, update
