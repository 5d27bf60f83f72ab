"""Sequential Monte Carlo policy optimisation (SPO), for discrete or bounded continuous actions.

See "SPO: Sequential Monte Carlo Policy Optimisation" (Macfarlane et al., 2024). Each action comes
from particles that are rolled out in the env's own step function. The prior is fitted to their
weights within a bound on its KL, and the value to lambda returns. It learns from each rollout for
some epochs, where the paper keeps a short replay. Without the env, the prior acts.
"""

import dataclasses
import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import (
    actions,
    actor_critic,
    gradients,
    m_step,
    minibatches,
    optimizers,
    particle_search,
    planning,
    search_policy,
    settings,
    trust_regions,
)
from shoal.blocks.actor_critic import Network
from shoal.blocks.m_step import State
from shoal.blocks.search_policy import Evaluator
from shoal.blocks.settings import setting, shared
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

__all__ = ["Config", "Hypers", "Network", "PolicyParams", "State", "make"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    num_particles: int = setting(16, "The number of particles in each search.", at_least=2)
    num_rounds: int = setting(
        2, "The rounds of a search, between which particles are resampled.", at_least=1
    )
    round_length: int = setting(2, "The steps that particles take in each round.", at_least=1)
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

    learning_rate: float = shared("learning_rate", 3e-3)
    discount: float = shared("discount", 0.99)
    td_lambda: float = shared("td_lambda", 0.95)
    weights_kl: float = shared("weights_kl", 0.2)
    policy_kl: float = shared("policy_kl", 0.02)
    std_kl: float = shared("std_kl", 0.0001)
    dual_rate: float = shared("dual_rate", 0.05)
    value_cost: float = shared("value_cost", 1.0)
    max_grad_norm: float = shared("max_grad_norm", 0.5)


class PolicyParams(NamedTuple):
    """Everything that acting needs. `value_scale` converts values to the env's reward units."""

    weights: hk.Params
    obs_stats: PyTree
    value_scale: Array
    discount: Array
    temperature: Array


def make(
    spec: EnvSpec,
    config: Config,
    *,
    env_step: EnvStep | None,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds SPO for an environment with discrete or bounded continuous actions.

    Args:
      spec: the env's spec.
      config: the static settings.
      env_step: the env's `step`, for the search. With None, the prior can act but cannot learn.
      network: your own network, as for `alphazero.make`.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.adamw`.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    space, model = actions.simplified(spec), planning.model(spec, config, network, config.precision)
    init, fit = m_step.learner(model, spec, config, optimizer, axis_name)

    def search(
        key: Key, params: PolicyParams, evaluator: Evaluator, inputs: ActorInput, greedy: bool
    ) -> tuple[Array, PyTree]:
        assert env_step is not None
        key, choice_key = jax.random.split(key)
        found = particle_search.search(
            key,
            lambda key, state, action: env_step(key, state, space.decode(action)),
            evaluator,
            inputs.env_state,
            inputs.obs,
            params.discount,
            params.temperature,
            num_particles=config.num_particles,
            num_rounds=config.num_rounds,
            round_length=config.round_length,
        )
        sampled = jax.random.choice(choice_key, found.samples, p=found.weights)
        prior, _ = evaluator(inputs.obs)
        return space.decode(prior.action(found.best() if greedy else sampled)), found

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        return_stats, steps, scale = actor_critic.scale_rewards(
            state.return_stats, rollout.steps, config, hypers.discount, axis_name
        )
        target = search_policy.value_targets(
            model, state.params, steps, hypers.discount, hypers.td_lambda
        )
        found, v_tm1 = steps.extras
        # The next searches use the temperature that would have met the bound in these.
        advantages = found.advantages.reshape(-1, config.num_particles)
        uniform = jnp.full_like(advantages, -math.log(config.num_particles))
        temperature = trust_regions.temperature(advantages, uniform, hypers.weights_kl, axis_name)
        state = state._replace(return_stats=return_stats, temperature=temperature)
        targets = m_step.Targets(found.samples, found.weights, target)
        state, metrics = fit(key, state, rollout, targets, hypers, clock)
        return state, metrics | {"value": scale * v_tm1.mean()}

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        scale = actor_critic.value_scale(state.return_stats, config)
        return PolicyParams(
            *state.params, jnp.float32(scale), jnp.float32(hypers.discount), state.temperature
        )

    return Agent(init, step, policy, *search_policy.actors(spec, model, env_step and search))
