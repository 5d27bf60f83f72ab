"""Proximal policy optimisation (PPO), for discrete, multi-discrete and continuous actions.

See "Proximal Policy Optimization Algorithms" (Schulman et al., 2017). With the plain policy
gradient and one gradient step on each rollout, it is the advantage actor-critic, `A2C`. With Monte
Carlo returns as well, it is `REINFORCE` with a baseline (Williams, 1992).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import (
    actor_critic,
    diagnostics,
    gradients,
    losses,
    minibatches,
    normalization,
    optimizers,
    returns,
    settings,
    trees,
)
from shoal.blocks.actor_critic import Network, PolicyParams, State
from shoal.blocks.distributions import Distribution
from shoal.blocks.errors import InputError
from shoal.blocks.settings import setting, shared, when
from shoal.blocks.types import (
    Agent,
    Array,
    Clock,
    EnvSpec,
    Key,
    Metrics,
    PyTree,
    Rollout,
)

__all__ = [
    "A2C",
    "A2C_HYPERS",
    "REINFORCE",
    "REINFORCE_HYPERS",
    "Config",
    "Hypers",
    "Loss",
    "Network",
    "PolicyParams",
    "Sample",
    "State",
    "loss",
    "make",
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    num_envs: int = shared("num_envs", 32)
    unroll_length: int = shared("unroll_length", 64)
    num_epochs: int = shared("num_epochs", 4)
    num_minibatches: int = shared("num_minibatches", 8)
    objective: str = setting(
        "clip",
        "The policy loss: PPO's clipped one, a KL penalty, DPO's, or the plain policy gradient.",
        choices=("clip", "kl", "dpo", "plain"),
    )
    monte_carlo: bool = setting(
        False, "Sum rewards to the end of the episode or rollout, without GAE."
    )
    self_play: bool = shared("self_play", True)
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
    normalize_advantages: bool = setting(True, "Standardise advantages in each minibatch.")
    squash_actions: bool = shared("squash_actions", False)
    initial_std: float = shared("initial_std", 0.5)

    def __post_init__(self) -> None:
        settings.check(self)
        minibatches.check(self, recurrent=self.memory != "none")
        if self.num_envs * self.unroll_length == self.num_minibatches and self.normalize_advantages:
            raise InputError(
                "A minibatch of one sample has a standardised advantage of 0, so nothing would be "
                "learned. Lower num_minibatches, or set normalize_advantages=false."
            )


A2C = Config(
    objective="plain",
    num_envs=16,
    unroll_length=8,
    num_epochs=1,
    num_minibatches=1,
    squash_actions=True,
    initial_std=1.0,
)
REINFORCE = dataclasses.replace(A2C, monte_carlo=True, unroll_length=32)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 2e-3)
    discount: float = shared("discount", 0.99)
    gae_lambda: float = shared("gae_lambda", 0.95, when("monte_carlo", False))
    clip_epsilon: float = setting(
        0.2, "The clip range of the probability ratio.", above=0, only=when("objective", "clip")
    )
    kl_cost: float = setting(
        3.0, "The coefficient of the KL penalty.", at_least=0, only=when("objective", "kl")
    )
    dpo_alpha: float = setting(
        2.0, "DPO's alpha, for positive advantages.", above=0, only=when("objective", "dpo")
    )
    dpo_beta: float = setting(
        0.6, "DPO's beta, for negative advantages.", above=0, only=when("objective", "dpo")
    )
    entropy_cost: float = shared("entropy_cost", 0.01)
    value_cost: float = shared("value_cost", 0.5)
    max_grad_norm: float = shared("max_grad_norm", 0.5)


A2C_HYPERS = REINFORCE_HYPERS = Hypers(learning_rate=3e-3)


class Sample(NamedTuple):
    """What the loss needs to know about one step.

    Attributes:
      raw_action: the policy's sample, before any clipping or squashing.
      log_prob: its log-probability under the policy that acted.
      advantage: its estimated advantage.
      target: the target of the value function.
    """

    raw_action: Array
    log_prob: Array
    advantage: Array
    target: Array


def loss(
    policy: Distribution, value: Array, sample: Sample, hypers: Hypers, objective: str = "clip"
) -> Metrics:
    """Computes the actor-critic loss of one step.

    Args:
      policy: the current policy at the step's observation.
      value: the current value of that observation.
      sample: the action, its advantage and the value target.
      hypers: the traced settings.
      objective: the policy loss: "clip", "kl", "dpo" or "plain".

    Returns:
      The total `loss`, with its parts and diagnostics, all scalars.
    """
    log_prob, entropy = policy.log_prob(sample.raw_action), policy.entropy()
    step = (log_prob, sample.log_prob, sample.advantage)
    policy_loss = {
        "clip": lambda: losses.clipped_surrogate(*step, hypers.clip_epsilon),
        "kl": lambda: losses.penalized_surrogate(*step, hypers.kl_cost),
        "dpo": lambda: losses.discovered_surrogate(*step, hypers.dpo_alpha, hypers.dpo_beta),
        "plain": lambda: losses.policy_gradient(log_prob, sample.advantage),
    }[objective]()
    value_loss = losses.squared_error(value, sample.target)
    metrics = {
        "loss": policy_loss + hypers.value_cost * value_loss - hypers.entropy_cost * entropy,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": losses.approximate_kl(log_prob, sample.log_prob),
    }
    if objective == "clip":
        metrics["clip_fraction"] = diagnostics.is_clipped(
            log_prob, sample.log_prob, hypers.clip_epsilon
        )
    return metrics


Loss: TypeAlias = Callable[[Distribution, Array, Sample, Any], Metrics]
"""Like `loss`: (policy, value, sample, hypers) -> metrics, whose entry "loss" is minimised."""


def _objective(config: Config, own_loss: Loss | None) -> Loss:
    if own_loss is None:
        return functools.partial(loss, objective=config.objective)

    def checked(*arguments: Any) -> Metrics:
        metrics = own_loss(*arguments)
        if not isinstance(metrics, dict) or "loss" not in metrics or jnp.shape(metrics["loss"]):
            raise InputError('ppo\'s loss must return a dict whose entry "loss" is a scalar.')
        return metrics

    return checked


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    loss: Loss | None = None,
    axis_name: str | None = None,
) -> Agent:
    """Builds PPO for an environment.

    Args:
      spec: the env's spec.
      config: the static settings.
      network: your own network, which replaces the built-in one. It returns logits or means, and
        the agent applies the action mask and the action noise to them.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.sgd`.
      loss: your own loss of one step, which replaces the one that `config.objective` names.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    model = actor_critic.model(spec, config, network, precision=config.precision)
    batched_loss: Any = jax.vmap(_objective(config, loss), (0, 0, 0, None))

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        weights, stats = state.params
        return_stats, steps, scale = actor_critic.scale_rewards(
            state.return_stats, rollout.steps, config, hypers.discount, axis_name
        )
        raw_action, log_prob, v_tm1, memories = steps.extras
        v_t = actor_critic.next_values(model, state.params, steps, v_tm1, memories)
        advantage = jax.vmap(returns.advantages, (1, 1, 1, 1, 1, None), 1)(
            steps.reward,
            hypers.discount * steps.discount,
            steps.last,
            v_tm1,
            v_t,
            1.0 if config.monte_carlo else hypers.gae_lambda,
        )
        samples = Sample(raw_action, log_prob, advantage, target=advantage + v_tm1)
        data = steps.obs, steps.first, samples

        scheduled = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)

        def batch_loss(weights: hk.Params, data: PyTree, memory: PyTree) -> tuple[Array, Metrics]:
            obs, first, batch = data
            _, outputs = model.unroll(weights, stats, memory, obs, first)
            metrics = batched_loss(*trees.merge_leading((*outputs, batch)), hypers)
            metrics = jax.tree.map(jnp.mean, metrics)
            return metrics["loss"], metrics

        def update_state(key: Key, weights: hk.Params, data: PyTree, memory: PyTree) -> hk.Params:
            return model.update_state(key, weights, stats, memory, *data[:2], axis_name=axis_name)

        descend = minibatches.gradient_step(scheduled, batch_loss, update_state)

        def update(learner: PyTree, data: PyTree, *more: PyTree) -> tuple[PyTree, Metrics]:
            *seen, batch = data
            if config.normalize_advantages:
                advantage = normalization.standardize(batch.advantage, axis_name)
                batch = batch._replace(advantage=advantage)
            return descend(learner, (*seen, batch), *more)

        (weights, opt_state), metrics = minibatches.epochs(
            key, update, (weights, state.opt_state), data, rollout.memory, config, axis_name
        )
        # Updated last, so that the ratios above see observations normalised as the actor did.
        stats = normalization.update_observations(stats, steps.obs.features, axis_name)
        metrics["value"] = scale * v_tm1.mean()
        metrics["explained_variance"] = diagnostics.explained_variance(
            v_tm1, samples.target, axis_name
        )
        metrics["learning_rate"] = optimizers.learning_rate(config, hypers, clock)
        return State(PolicyParams(weights, stats), opt_state, return_stats), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PyTree:
        return actor_critic.policy(state, config)

    init = actor_critic.init(model, spec, config, optimizer, axis_name)
    actor = actor_critic.actor(model, greedy=False, with_values=True)
    greedy = actor_critic.actor(model, greedy=True)
    return Agent(init, step, policy, actor, greedy, actor_critic.predictor(model))
