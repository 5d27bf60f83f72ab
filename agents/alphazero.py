"""AlphaZero with Gumbel search, for discrete actions in an env that is written in JAX.

See "Policy Improvement by Planning with Gumbel" (Danihelka et al., 2022). Each action comes from a
tree search over the env's own step function. The network's prior is trained toward the search's
policy, and its value toward lambda returns. Without the env, as in a saved policy, the prior acts.
"""

import dataclasses
import functools
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import (
    actions,
    actor_critic,
    bootstrap,
    diagnostics,
    gradients,
    losses,
    minibatches,
    networks,
    normalization,
    optimizers,
    returns,
    settings,
    tree_search,
    trees,
)
from shoal.blocks.actor_critic import Network, State
from shoal.blocks.distributions import Categorical
from shoal.blocks.errors import InputError
from shoal.blocks.settings import setting, shared
from shoal.blocks.types import (
    Actor,
    ActorInput,
    Agent,
    Array,
    Clock,
    EnvSpec,
    EnvStep,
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

    num_simulations: int = setting(16, "The number of simulations in each search.", at_least=1)
    num_candidates: int = setting(16, "The most root actions that a search considers.", at_least=1)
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
    td_lambda: float = setting(
        0.8, "The lambda of the TD(lambda) value targets.", at_least=0, at_most=1
    )
    value_weight: float = setting(0.1, "The weight of search values against the prior.", above=0)
    value_cost: float = shared("value_cost", 1.0)
    max_grad_norm: float = shared("max_grad_norm", 0.5)


class PolicyParams(NamedTuple):
    """Everything that acting needs. `value_scale` converts values to the env's reward units."""

    weights: hk.Params
    obs_stats: PyTree
    value_scale: Array
    discount: Array
    value_weight: Array


def loss(prior: Categorical, value: Array, probs: Array, target: Array, hypers: Hypers) -> Metrics:
    """Computes the policy and value losses of one step.

    Args:
      prior: the network's policy at the step's observation.
      value: the network's value of that observation.
      probs: the search's improved policy, [A].
      target: the target of the value function.
      hypers: the traced settings.

    Returns:
      The total `loss`, with its parts and the prior's entropy, all scalars.
    """
    policy_loss = losses.categorical_kl(prior.log_probs(), probs)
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
    """Builds AlphaZero for an environment with discrete actions.

    Args:
      spec: the env's spec.
      config: the static settings.
      env_step: the env's `step`, for the search. With None, the prior can act but cannot learn.
      network: your own network, as for `ppo.make`. It returns a logit for each `actions.Choices`.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.sgd`.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    choices = actions.Choices(spec)
    body = actor_critic.scorer(spec, config, choices.size, network)

    def prior_and_value(obs: Observation, _: networks.Remember) -> tuple[Categorical, Array]:
        logits, value = body(obs)
        return Categorical(logits, choices.mask(obs.action_mask)), value

    model = networks.asymmetric(spec, prior_and_value, precision=config.precision)

    def apply(params: PyTree, obs: Observation) -> tuple[Categorical, Array]:
        return model.step(params.weights, params.obs_stats, (), obs, jnp.array(False))[1]

    def evaluate(params: PolicyParams, obs: Observation) -> tuple[Array, Array]:
        prior, value = apply(params, obs)
        return prior.logits, params.value_scale * value

    def act(
        key: Key, params: PolicyParams, memory: PyTree, inputs: ActorInput, greedy: bool
    ) -> tuple[PyTree, Array, PyTree]:
        prior, value = apply(params, inputs.obs)
        if env_step is None or inputs.env_state is None:
            return memory, choices.decode(prior.mode() if greedy else prior.sample(key)), None
        plan = tree_search.gumbel(
            key,
            env_step,
            choices,
            functools.partial(evaluate, params),
            inputs.env_state,
            inputs.obs,
            params.discount,
            num_simulations=config.num_simulations,
            num_candidates=config.num_candidates,
            value_weight=params.value_weight,
            noise=0.0 if greedy else 1.0,
        )
        return memory, choices.decode(plan.choice), (plan.probs, value)

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        if rollout.steps.extras is None:
            raise InputError(
                "alphazero learns from searches: it needs env_step, and an env in JAX."
            )
        weights, stats = state.params
        return_stats, steps, scale = actor_critic.scale_rewards(
            state.return_stats, rollout.steps, config, hypers.discount, axis_name
        )
        probs, v_tm1 = steps.extras
        v_t = bootstrap.next_values(lambda obs: apply(state.params, obs)[1], steps, v_tm1)
        target = jax.vmap(returns.lambda_returns, (1, 1, 1, 1, None), 1)(
            steps.reward, hypers.discount * steps.discount, steps.last, v_t, hypers.td_lambda
        )

        def batch_loss(weights: hk.Params, data: PyTree, _: PyTree) -> tuple[Array, Metrics]:
            _, outputs = model.unroll(weights, stats, (), *data[:2])
            prior, value, probs, target = trees.merge_leading((*outputs, *data[2:]))
            metrics = jax.vmap(loss, (0, 0, 0, 0, None))(prior, value, probs, target, hypers)
            metrics = jax.tree.map(jnp.mean, metrics | {"value": scale * value})
            return metrics["loss"], metrics

        def update_state(key: Key, weights: hk.Params, data: PyTree, _: PyTree) -> hk.Params:
            return model.update_state(key, weights, stats, (), *data[:2], axis_name=axis_name)

        scheduled = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)
        update = minibatches.gradient_step(scheduled, batch_loss, update_state)
        data = steps.obs, steps.first, probs, target
        (weights, opt_state), metrics = minibatches.epochs(
            key, update, (weights, state.opt_state), data, (), config, axis_name
        )
        stats = normalization.update_observations(stats, steps.obs.features, axis_name)
        metrics["explained_variance"] = diagnostics.explained_variance(v_tm1, target, axis_name)
        metrics["learning_rate"] = optimizers.learning_rate(config, hypers, clock)
        return State(actor_critic.PolicyParams(weights, stats), opt_state, return_stats), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        scale = normalization.return_scale(state.return_stats) if config.normalize_returns else 1.0
        numbers = map(jnp.float32, (scale, hypers.discount, hypers.value_weight))
        return PolicyParams(state.params.weights, state.params.obs_stats, *numbers)

    def predict(params: PolicyParams, memory: PyTree, inputs: ActorInput) -> dict[str, Array]:
        prior, value = apply(params, inputs.obs)
        return {"probabilities": prior.probs(), "value": params.value_scale * value}

    init = actor_critic.init(model, spec, config, optimizer, axis_name)
    actor, greedy_actor = (
        Actor(tuple, functools.partial(act, greedy=greedy)) for greedy in (False, True)
    )
    return Agent(init, step, policy, actor, greedy_actor, predict)
