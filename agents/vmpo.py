"""V-MPO, for discrete, multi-discrete and continuous actions.

See "V-MPO: On-Policy Maximum a Posteriori Policy Optimization for Discrete and Continuous Control"
(Song et al., 2020). It weights the better half of a rollout's actions by exp(advantage /
temperature), and fits the policy to them within a bound on its KL.
"""

import dataclasses

import jax

from shoal.blocks import (
    actor_critic,
    gradients,
    m_step,
    minibatches,
    optimizers,
    returns,
    settings,
    trust_regions,
)
from shoal.blocks.actor_critic import Network, PolicyParams
from shoal.blocks.m_step import State
from shoal.blocks.settings import shared
from shoal.blocks.types import Agent, Array, Clock, EnvSpec, Key, Metrics, PyTree, Rollout, Scalar

__all__ = ["Config", "Hypers", "Network", "PolicyParams", "State", "e_step", "make"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    num_envs: int = shared("num_envs", 32)
    unroll_length: int = shared("unroll_length", 64)
    num_epochs: int = shared("num_epochs", 4)
    num_minibatches: int = shared("num_minibatches", 8)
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
    squash_actions: bool = shared("squash_actions", False)
    initial_std: float = shared("initial_std", 1.0)

    def __post_init__(self) -> None:
        settings.check(self)
        minibatches.check(self, recurrent=self.memory != "none")


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 1e-3)
    discount: float = shared("discount", 0.99)
    gae_lambda: float = shared("gae_lambda", 0.95)
    weights_kl: float = shared("weights_kl", 0.03)
    policy_kl: float = shared("policy_kl", 0.02)
    std_kl: float = shared("std_kl", 0.0001)
    dual_rate: float = shared("dual_rate", 0.05)
    value_cost: float = shared("value_cost", 1.0)
    max_grad_norm: float = shared("max_grad_norm", 0.5)


def e_step(advantages: Array, epsilon: Scalar, axis_name: str | None = None) -> tuple[Array, Array]:
    """Weights the actions of a rollout against each other. The worse half get no weight.

    Args:
      advantages: the actions' advantages, in any shape.
      epsilon: the KL of the weights from those that are uniform over the better half.
      axis_name: the axis of the replicas that share the temperature, or None.

    Returns:
      The weights, which average 1, in the same shape; and the temperature.
    """
    values, log_prior = advantages.reshape(1, -1), trust_regions.top_half(advantages.ravel())[None]
    temperature = trust_regions.temperature(values, log_prior, epsilon, axis_name)
    weights = advantages.size * trust_regions.weights(values, log_prior, temperature)
    return weights.reshape(advantages.shape), temperature


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds V-MPO for an environment.

    Args:
      spec: the env's spec.
      config: the static settings.
      network: your own network, as for `ppo.make`.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.adamw`.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    model = actor_critic.model(spec, config, network, precision=config.precision)
    init, fit = m_step.learner(model, spec, config, optimizer, axis_name)

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        return_stats, steps, scale = actor_critic.scale_rewards(
            state.return_stats, rollout.steps, config, hypers.discount, axis_name
        )
        raw_action, _, v_tm1, memories = steps.extras
        v_t = actor_critic.next_values(model, state.params, steps, v_tm1, memories)
        target = jax.vmap(returns.lambda_returns, (1, 1, 1, 1, None), 1)(
            steps.reward, hypers.discount * steps.discount, steps.last, v_t, hypers.gae_lambda
        )
        weights, temperature = e_step(target - v_tm1, hypers.weights_kl, axis_name)
        targets = m_step.Targets(raw_action[:, :, None], weights[:, :, None], target)
        state = state._replace(return_stats=return_stats, temperature=scale * temperature)
        state, metrics = fit(key, state, rollout, targets, hypers, clock)
        return state, metrics | {"value": scale * v_tm1.mean()}

    def policy(state: State, hypers: Hypers, clock: Clock) -> PyTree:
        return actor_critic.policy(actor_critic.State(*state[:3]), config)

    actors = actor_critic.actor(model, False, with_values=True), actor_critic.actor(model, True)
    return Agent(init, step, policy, *actors, actor_critic.predictor(model))
