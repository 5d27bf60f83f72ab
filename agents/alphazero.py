"""AlphaZero with Gumbel search, for discrete or bounded continuous actions in an env in JAX.

See "Policy Improvement by Planning with Gumbel" (Danihelka et al., 2022). Each action comes from a
tree search over the env's own step function. The network's prior is trained toward the search's
policy, and its value toward lambda returns. Without the env, as in a saved policy, the prior acts.
With continuous actions, the search is over samples from the prior (Hubert et al., 2021).
"""

import dataclasses
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import (
    actions,
    actor_critic,
    diagnostics,
    gradients,
    losses,
    minibatches,
    normalization,
    optimizers,
    planning,
    search_policy,
    settings,
    trees,
)
from shoal.blocks.actor_critic import Network, State
from shoal.blocks.distributions import Distribution
from shoal.blocks.search_policy import Evaluator
from shoal.blocks.settings import shared
from shoal.blocks.types import (
    ActorInput,
    Agent,
    Array,
    Clock,
    EnvSpec,
    EnvStep,
    Key,
    Metrics,
    PyTree,
    Rollout,
)

__all__ = ["Config", "Hypers", "Network", "PolicyParams", "State", "loss", "make"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    num_simulations: int = shared("num_simulations", 16)
    num_candidates: int = shared("num_candidates", 16)
    prior_temperature: float = shared("prior_temperature", 1.0)
    self_play: bool = shared("self_play", True)
    num_envs: int = shared("num_envs", 32)
    unroll_length: int = shared("unroll_length", 32)
    num_epochs: int = shared("num_epochs", 4)
    num_minibatches: int = shared("num_minibatches", 8)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    shared_torso: bool = shared("shared_torso", False)
    precision: str = shared("precision", "float32")
    normalize_observations: bool = shared("normalize_observations", True)
    normalize_returns: bool = shared("normalize_returns", True)

    def __post_init__(self) -> None:
        settings.check(self)
        minibatches.check(self)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 1e-3)
    discount: float = shared("discount", 0.99)
    td_lambda: float = shared("td_lambda", 0.8)
    value_weight: float = shared("value_weight", 0.1)
    value_cost: float = shared("value_cost", 1.0)
    max_grad_norm: float = shared("max_grad_norm", 0.5)


class PolicyParams(NamedTuple):
    """Everything that acting needs. `value_scale` converts values to the env's reward units."""

    weights: hk.Params
    obs_stats: PyTree
    value_scale: Array
    discount: Array
    value_weight: Array


def loss(
    prior: Distribution,
    value: Array,
    probs: Array,
    target: Array,
    hypers: Hypers,
    samples: Array | None = None,
) -> Metrics:
    """Computes the policy and value losses of one step.

    Args:
      prior: the network's policy at the step's observation.
      value: the network's value of that observation.
      probs: the search's improved policy, [A].
      target: the target of the value function.
      hypers: the traced settings.
      samples: for continuous actions, the samples that `probs` is over, [A, ...].

    Returns:
      The total `loss`, with its parts and the prior's entropy, all scalars.
    """
    policy_loss = planning.loss(prior, probs, samples)
    value_loss = losses.squared_error(value, target)
    return {
        "loss": policy_loss + hypers.value_cost * value_loss,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": prior.entropy(),
    }


def make(
    spec: EnvSpec,
    config: Config,
    *,
    env_step: EnvStep | None,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds AlphaZero for an environment with discrete or bounded continuous actions.

    Args:
      spec: the env's spec.
      config: the static settings.
      env_step: the `step` of `rollout.training_env`, for the search. With None, the prior can
        act but cannot learn.
      network: your own network, as for `ppo.make`. It returns the outputs of `planning.prior`.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.sgd`.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    space, model = actions.simplified(spec), planning.model(spec, config, network, config.precision)

    def search(
        key: Key, params: PolicyParams, evaluator: Evaluator, inputs: ActorInput, greedy: bool
    ) -> tuple[Array, PyTree]:
        assert env_step is not None
        root = inputs.env_state, inputs.obs
        found = planning.search(key, env_step, space, evaluator, root, params, config, greedy)
        return found.action, found.probs if found.samples is None else found[1:]

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        weights, stats = state.params
        return_stats, steps, scale = actor_critic.scale_rewards(
            state.return_stats, rollout.steps, config, hypers.discount, axis_name
        )
        target = search_policy.value_targets(
            model, state.params, steps, hypers.discount, hypers.td_lambda
        )
        found, v_tm1 = steps.extras
        probs, *samples = jax.tree.leaves(found)

        def batch_loss(weights: hk.Params, data: PyTree, _: PyTree) -> tuple[Array, Metrics]:
            _, outputs = model.unroll(weights, stats, (), *data[:2])
            prior, value, *wanted = trees.merge_leading((*outputs, *data[2:]))
            metrics = jax.vmap(lambda p, v, q, g, *samples: loss(p, v, q, g, hypers, *samples))(
                prior, value, *wanted
            )
            metrics = jax.tree.map(jnp.mean, metrics | {"value": scale * value})
            return metrics["loss"], metrics

        def update_state(key: Key, weights: hk.Params, data: PyTree, _: PyTree) -> hk.Params:
            return model.update_state(key, weights, stats, (), *data[:2], axis_name=axis_name)

        scheduled = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)
        update = minibatches.gradient_step(scheduled, batch_loss, update_state)
        data = steps.obs, steps.first, probs, target, *samples
        (weights, opt_state), metrics = minibatches.epochs(
            key, update, (weights, state.opt_state), data, (), config, axis_name
        )
        stats = normalization.update_observations(stats, steps.obs.features, axis_name)
        metrics["explained_variance"] = diagnostics.explained_variance(v_tm1, target, axis_name)
        metrics["learning_rate"] = optimizers.learning_rate(config, hypers, clock)
        return State(actor_critic.PolicyParams(weights, stats), opt_state, return_stats), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        scale = actor_critic.value_scale(state.return_stats, config)
        numbers = map(jnp.float32, (scale, hypers.discount, hypers.value_weight))
        return PolicyParams(state.params.weights, state.params.obs_stats, *numbers)

    init = actor_critic.init(model, spec, config, optimizer, axis_name)
    return Agent(init, step, policy, *search_policy.actors(spec, model, env_step and search))
