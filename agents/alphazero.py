"""AlphaZero with Gumbel search, for discrete or bounded continuous actions in an env in JAX.

See "Policy Improvement by Planning with Gumbel" (Danihelka et al., 2022). Each action comes from a
tree search over the env's own step function. The network's prior is trained toward the search's
policy, and its value toward lambda returns. Without the env, as in a saved policy, the prior acts.
With continuous actions, the search is over samples from the prior (Hubert et al., 2021).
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
    distributions,
    gradients,
    losses,
    minibatches,
    normalization,
    optimizers,
    planning,
    returns,
    settings,
    spaces,
    trees,
)
from shoal.blocks.actor_critic import Network, State
from shoal.blocks.distributions import Categorical, Distribution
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

    num_simulations: int = shared("num_simulations", 16)
    num_candidates: int = shared("num_candidates", 16)
    prior_temperature: float = setting(
        1.0,
        "Divides the prior's logits in the search. Above 1, it keeps the prior from collapsing.",
        above=0,
        only=settings.Only("discrete actions", lambda _, spec: not spaces.is_continuous(spec)),
    )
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

    def apply(params: PyTree, obs: Observation) -> tuple[Distribution, Array]:
        return model.step(params.weights, params.obs_stats, (), obs, jnp.array(False))[1]

    def evaluate(params: PolicyParams, obs: Observation) -> tuple[Distribution, Array]:
        prior, value = apply(params, obs)
        if isinstance(prior, Categorical):
            prior = prior._replace(logits=prior.logits / config.prior_temperature)
        return prior, params.value_scale * value

    def act(
        key: Key, params: PolicyParams, memory: PyTree, inputs: ActorInput, greedy: bool
    ) -> tuple[PyTree, Array, PyTree]:
        prior, value = apply(params, inputs.obs)
        if env_step is None or inputs.env_state is None:
            sample = prior.mode() if greedy else prior.sample(key)
            return memory, space.decode(prior.action(sample)), None
        evaluator, root = functools.partial(evaluate, params), (inputs.env_state, inputs.obs)
        action, probs, samples = planning.search(
            key,
            env_step,
            space,
            evaluator,
            root,
            params.discount,
            params.value_weight,
            config,
            greedy,
        )
        return memory, action, (probs, value, *(() if samples is None else (samples,)))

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
        probs, v_tm1, *samples = steps.extras
        v_t = bootstrap.next_values(lambda obs: apply(state.params, obs)[1], steps, v_tm1)
        target = jax.vmap(returns.lambda_returns, (1, 1, 1, 1, None), 1)(
            steps.reward, hypers.discount * steps.discount, steps.last, v_t, hypers.td_lambda
        )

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
        scale = normalization.return_scale(state.return_stats) if config.normalize_returns else 1.0
        numbers = map(jnp.float32, (scale, hypers.discount, hypers.value_weight))
        return PolicyParams(state.params.weights, state.params.obs_stats, *numbers)

    def predict(params: PolicyParams, memory: PyTree, inputs: ActorInput) -> dict[str, Array]:
        prior, value = apply(params, inputs.obs)
        return distributions.predictions(prior) | {"value": params.value_scale * value}

    init = actor_critic.init(model, spec, config, optimizer, axis_name)
    actor, greedy_actor = (
        Actor(tuple, functools.partial(act, greedy=greedy)) for greedy in (False, True)
    )
    return Agent(init, step, policy, actor, greedy_actor, predict)
