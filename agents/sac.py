"""Soft actor-critic (SAC) with a learned temperature, for continuous and discrete actions.

See "Soft Actor-Critic Algorithms and Applications" (Haarnoja et al., 2018), and "Soft Actor-Critic
for Discrete Action Settings" (Christodoulou, 2019).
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
    off_policy,
    optimizers,
    replay,
    settings,
    soft_policy,
    spaces,
)
from shoal.blocks.critics import Critics, Network, PolicyValue
from shoal.blocks.off_policy import Context, State
from shoal.blocks.settings import setting, shared
from shoal.blocks.soft_policy import PolicyParams
from shoal.blocks.types import Agent, Array, Clock, EnvSpec, Key, Metrics, Observation, PyTree

__all__ = [
    "Config",
    "Hypers",
    "Learner",
    "Network",
    "PolicyParams",
    "PolicyValue",
    "State",
    "Weights",
    "actor_loss",
    "critic_loss",
    "loss",
    "make",
    "temperature_loss",
]


def _learned(kind: str, continuous: bool) -> settings.Only:
    return settings.Only(
        f"learn_temperature=true and {kind} actions",
        lambda config, spec: config.learn_temperature and spaces.is_continuous(spec) == continuous,
        ("learn_temperature",),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    num_critics: int = shared("num_critics", 2)
    learn_temperature: bool = setting(True, "Tune the temperature to reach a target entropy.")
    n_step: int = shared("n_step", 1)
    num_envs: int = shared("num_envs", 8)
    unroll_length: int = shared("unroll_length", 1)
    num_updates: int = shared("num_updates", 4)
    batch_size: int = shared("batch_size", 128)
    replay_capacity: int = shared("replay_capacity", 100_000)
    warmup_steps: int = shared("warmup_steps", 1000)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    layer_norm: bool = shared("layer_norm", False)
    precision: str = shared("precision", "float32")
    normalize_observations: bool = shared("normalize_observations", True)

    def __post_init__(self) -> None:
        settings.check(self)
        off_policy.check(self)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 2e-3)
    discount: float = shared("discount", 0.99)
    max_grad_norm: float = shared("max_grad_norm", math.inf)
    polyak_rate: float = shared("polyak_rate", 0.01)
    temperature: float = setting(0.2, "The initial entropy coefficient, alpha.", above=0)
    target_entropy: float = setting(
        -1.0,
        "The target entropy per dimension of actions scaled to [-1, 1]; uniform would be 0.69.",
        at_most=0.68,
        only=_learned("continuous", True),
    )
    target_entropy_fraction: float = setting(
        0.5,
        "The target entropy, as a fraction of that of a uniformly random legal action.",
        at_least=0,
        at_most=0.99,
        only=_learned("discrete", False),
    )


class Weights(NamedTuple):
    """The learned parameters. The temperature is `Hypers.temperature * exp(log_scale)`."""

    actor: hk.Params
    critics: hk.Params
    log_scale: Array


class Learner(NamedTuple):
    """The weights, the target critics and the optimiser's state."""

    weights: Weights
    target: hk.Params
    opt_state: optax.OptState


def critic_loss(q: Array, v_t: PolicyValue, step: replay.NStep, temperature: Array) -> Array:
    """Computes the soft Bellman error of one transition.

    Args:
      q: each critic's value of the action taken, [K].
      v_t: the policy's value and entropy at the next observation, by the target critics.
      step: the transition.
      temperature: the entropy coefficient.

    Returns:
      Half the squared error, summed over the critics. Only `q` gets a gradient.
    """
    target = step.reward + step.discount * (v_t.value + temperature * v_t.entropy)
    return losses.squared_error(q, jnp.full_like(q, target)).sum()


def actor_loss(v_tm1: PolicyValue, temperature: Array) -> Array:
    """Computes minus the soft value of the policy at one observation.

    Args:
      v_tm1: the policy's value and entropy there.
      temperature: the entropy coefficient, which gets no gradient.

    Returns:
      The loss, a scalar.
    """
    return -(v_tm1.value + gradients.constant(temperature, v_tm1) * v_tm1.entropy)


temperature_loss = losses.temperature_tuning
"""The loss of the log-temperature, which falls while the entropy is above its target."""


def loss(
    q: Array,
    v_tm1: PolicyValue,
    v_t: PolicyValue,
    step: replay.NStep,
    log_temperature: Array,
    target_entropy: Array,
) -> Metrics:
    """Sums the critic, actor and temperature losses of one transition.

    Args:
      q: each critic's value of the action taken, [K].
      v_tm1: the policy's value and entropy at the observation, with gradients only for the actor.
      v_t: the same at the next observation, by the target critics.
      step: the transition. An n-step reward includes the entropy bonuses of its inner steps.
      log_temperature: the logarithm of the entropy coefficient.
      target_entropy: the entropy that the temperature is tuned to reach.

    Returns:
      The total `loss`, with its parts and diagnostics.
    """
    temperature = jnp.exp(log_temperature)
    critic, actor = critic_loss(q, v_t, step, temperature), actor_loss(v_tm1, temperature)
    total = critic + actor + temperature_loss(log_temperature, v_tm1.entropy, target_entropy)
    metrics = {"loss": total, "critic_loss": critic, "actor_loss": actor, "value": v_tm1.value}
    return metrics | {"entropy": v_tm1.entropy, "temperature": temperature}


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds SAC for an environment with discrete or bounded continuous actions.

    Args:
      spec: the env's spec.
      config: the static settings.
      network: your own torso. The actor and each critic get a copy with its own weights.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.adamw`.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    embed = networks.embedder(networks.Torso.of(spec, config), network, "obs", "action")
    actor = soft_policy.model(spec, embed, config.precision)
    critics = Critics(spec, embed, config.num_critics, config.precision)
    trainer = off_policy.trainer(spec, config, axis_name=axis_name, inner_steps=True)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        keys = jax.random.split(key)
        weights = Weights(actor.init(keys[0], stats), critics.init(keys[1], stats), jnp.zeros(()))
        target = jax.tree.map(jnp.copy, weights.critics)
        learner = Learner(weights, target, optimizers.init(optimizer, hypers, weights))
        return State(learner, stats, trainer.init())

    def window_loss(
        keys: Key, weights: Weights, held: PyTree, window: replay.Window, context: Context
    ) -> Metrics:
        """`held` has the actor and the critics for passes that do not train them."""
        step, stats, hypers = window.step, context.obs_stats, context.hypers
        acting, online, target = held

        def evaluate(key: Key, both: tuple[hk.Params, hk.Params], obs: Observation) -> PolicyValue:
            return critics.policy_value(key, both[1], stats, obs, actor.apply(both[0], stats, obs))

        log_scale = weights.log_scale if config.learn_temperature else 0.0
        log_temperature = jnp.log(hypers.temperature) + log_scale
        if config.n_step > 1:  # Only the entropies are used, so the compiler drops the critics.
            inner = jax.vmap(evaluate, (0, None, 0))(keys[2:], (acting, target), window.obs)
            step = window.with_bonuses(jnp.exp(log_temperature) * inner.entropy)
        q = critics.values(weights.critics, stats, step.obs, critics.space.encode(step.action))
        entropy = soft_policy.target_entropy(
            spec, step.obs, hypers.target_entropy, hypers.target_entropy_fraction
        )
        v_tm1 = evaluate(keys[0], (weights.actor, online), step.obs)
        v_t = evaluate(keys[1], (acting, target), step.next_obs)
        return loss(q, v_tm1, v_t, step, log_temperature, entropy)

    def update(key: Key, learner: Learner, sample: replay.Sample, context: Context) -> PyTree:
        keys = jax.random.split(key, (len(sample.slots), 1 + config.n_step))

        def batch_loss(weights: Weights) -> tuple[Array, Metrics]:
            held = networks.training((weights.critics, learner.target), key, batch_statistics=False)
            batched = jax.vmap(window_loss, (0, None, None, 0, None), axis_name=networks.BATCH)
            metrics = batched(
                keys, networks.training(weights, key), (weights.actor, *held), sample.items, context
            )
            return metrics.pop("loss").mean(), jax.tree.map(jnp.mean, metrics)

        descend = optimizers.gradient_step(context.optimizer, batch_loss, with_norm=True)
        (weights, opt_state), metrics = descend((learner.weights, learner.opt_state))
        stats, (obs, action, *_) = context.obs_stats, sample.items.step
        weights = weights._replace(
            actor=actor.update_state(key, weights.actor, stats, obs, axis_name=axis_name),
            critics=critics.update_state(key, weights.critics, stats, obs, action, axis_name),
        )
        rate = context.hypers.polyak_rate
        target = optax.incremental_update(weights.critics, learner.target, rate)
        return Learner(weights, target, opt_state), metrics, None

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        warming_up = off_policy.warming_up(config, clock)
        return PolicyParams(state.learner.weights.actor, state.obs_stats, warming_up)

    step = off_policy.agent_step(trainer, update, config, optimizer, axis_name)
    actors = soft_policy.actors(spec, actor)
    return Agent(init, step, policy, *actors, soft_policy.predictor(actor), trainer.prefetcher)
