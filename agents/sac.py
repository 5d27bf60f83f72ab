"""Soft actor-critic (SAC) with a learned temperature, for continuous and discrete actions.

See "Soft Actor-Critic Algorithms and Applications" (Haarnoja et al., 2018), and "Soft Actor-Critic
for Discrete Action Settings" (Christodoulou, 2019).

Its variants are settings. `REDQ` and `DROQ` take many steps of regularised critics for each of the
actor's (Chen et al., 2021; Hiraoka et al., 2022). `TQC` has quantile critics (Kuznetsov et al.,
2020). `CROSSQ` has batch renormalisation in place of a target network (Bhatt et al., 2024).
`SIMBA` has residual networks and weight decay (Lee et al., 2025).
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal.blocks import (
    control_flow,
    exploration,
    gradients,
    losses,
    networks,
    normalization,
    off_policy,
    optimizers,
    replay,
    settings,
    soft_critics,
    soft_policy,
    spaces,
)
from shoal.blocks.critics import Network, PolicyValue
from shoal.blocks.off_policy import Context, State
from shoal.blocks.settings import setting, shared
from shoal.blocks.soft_policy import PolicyParams
from shoal.blocks.types import Agent, Array, Clock, EnvSpec, Key, Metrics, PyTree

__all__ = [
    "CROSSQ",
    "DROQ",
    "REDQ",
    "SIMBA",
    "SIMBA_HYPERS",
    "TQC",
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
class Config(soft_critics.CriticsConfig):
    """The static settings, which shape the compiled program."""

    policy_delay: int = setting(1, "Critic updates per update of the actor.", at_least=1)
    learn_temperature: bool = shared("learn_temperature", True)
    n_step: int = shared("n_step", 1)
    num_envs: int = shared("num_envs", 8)
    unroll_length: int = shared("unroll_length", 1)
    num_updates: int = shared("num_updates", 4)
    batch_size: int = shared("batch_size", 128)
    replay_capacity: int = shared("replay_capacity", 100_000)
    warmup_steps: int = shared("warmup_steps", 1000)
    max_repeat: int = shared("max_repeat", 1)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    adam_b1: float = setting(0.9, "The decay of Adam's first moment.", at_least=0, at_most=0.999)
    weight_decay: float = shared("weight_decay", 0.0)
    normalize_observations: bool = shared("normalize_observations", True)

    def __post_init__(self) -> None:
        settings.check(self)
        off_policy.check(self)
        soft_critics.check(self)


_OFTEN: dict[str, Any] = {
    "num_envs": 2,
    "num_updates": 40,
    "policy_delay": 20,
    "actor_value": "mean",
}
REDQ = Config(**_OFTEN, num_critics=10, critics_in_target=2)
DROQ = Config(**_OFTEN, critic_dropout=0.01, critic_layer_norm=True)
TQC = Config(critic_quantiles=25, actor_value="mean")
CROSSQ = Config(
    num_envs=4,
    policy_delay=2,
    adam_b1=0.5,
    target_network=False,
    batch_renorm=True,
    normalize_observations=False,
)
SIMBA = Config(
    num_envs=2, network="simba", hidden_sizes=(32,), critic_hidden_sizes=(64, 64), weight_decay=0.01
)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 2e-3)
    discount: float = shared("discount", 0.99)
    max_grad_norm: float = shared("max_grad_norm", math.inf)
    polyak_rate: float = shared("polyak_rate", 0.01, settings.when("target_network", True))
    temperature: float = shared("temperature", 0.2)
    target_entropy: float = shared("target_entropy", -1.0, _learned("continuous", True))
    target_entropy_fraction: float = setting(
        0.5,
        "The target entropy, as a fraction of that of a uniformly random legal action.",
        at_least=0,
        at_most=0.99,
        only=_learned("discrete", False),
    )


SIMBA_HYPERS = Hypers(temperature=0.01, target_entropy=-0.5)


class Weights(NamedTuple):
    """The learned parameters. The temperature is `Hypers.temperature * exp(log_scale)`."""

    actor: hk.Params
    critics: hk.Params
    log_scale: Array


class Learner(NamedTuple):
    """The weights, any target critics, and the optimiser's state.

    With a `policy_delay`, that state is a pair: the critics', and that of the other weights.
    """

    weights: Weights
    target: hk.Params
    opt_state: optax.OptState


def critic_loss(q: Array, v_t: PolicyValue, step: replay.NStep, temperature: Array) -> Array:
    """Computes the soft Bellman error of one transition.

    Args:
      q: each critic's value of the action taken, [K]; or its quantiles, [K, N].
      v_t: the policy's value and entropy at the next observation, by the target critics. For
        quantiles, the value is samples of the return, [M].
      step: the transition.
      temperature: the entropy coefficient.

    Returns:
      Half the squared error, or the mean quantile Huber loss, summed over the critics. Only `q`
      gets a gradient.
    """
    target = step.reward + step.discount * (v_t.value + temperature * v_t.entropy)
    if q.ndim == 1:
        return losses.squared_error(q, jnp.full_like(q, target)).sum()
    levels = (jnp.arange(q.shape[1]) + 0.5) / q.shape[1]
    each = jax.vmap(lambda own: losses.quantile_regression(own, levels, target, 1.0))(q)
    return each.sum() / len(levels)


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
    embeds = soft_critics.embedders(spec, config, network)
    actor = soft_policy.model(spec, embeds[0], config.precision)
    critics = soft_critics.SoftCritics(spec, embeds[1], config)
    trainer = off_policy.trainer(spec, config, axis_name=axis_name, inner_steps=True)
    if optimizer is optimizers.adam:
        optimizer = optimizers.adamw(config.adam_b1, config.weight_decay)
    # The fields of `Weights` that each optimiser steps: one has all, unless the actor is delayed.
    parts = [("critics",), ("actor", "log_scale")] if config.policy_delay > 1 else []

    def only(weights: Weights, fields: tuple[str, ...]) -> dict[str, PyTree]:
        return {name: getattr(weights, name) for name in fields}

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        keys = jax.random.split(key)
        weights = Weights(actor.init(keys[0], stats), critics.init(keys[1], stats), jnp.zeros(()))
        target = jax.tree.map(jnp.copy, weights.critics) if config.target_network else {}
        apart = tuple(optimizers.init(optimizer, hypers, only(weights, part)) for part in parts)
        learner = Learner(weights, target, apart or optimizers.init(optimizer, hypers, weights))
        return State(learner, stats, trainer.init())

    def batch_loss(
        key: Key, weights: Weights, learner: Learner, windows: replay.Window, context: Context
    ) -> tuple[Array, Metrics]:
        """`learner` has the same weights, for passes that do not train them."""
        stats, hypers, steps = context.obs_stats, context.hypers, windows.step
        keys = jax.random.split(key, (len(steps.reward), 1 + config.n_step))
        acting = functools.partial(actor.apply, learner.weights.actor, stats)
        learning = networks.training(weights, key)
        online, target = networks.training(
            (weights.critics, learner.target), key, batch_statistics=False
        )
        q, v_t = critics.bellman(key, keys[:, 1], learning.critics, target, stats, steps, acting)
        log_scale = weights.log_scale if config.learn_temperature else 0.0
        log_temperature = jnp.log(hypers.temperature) + log_scale

        def window_loss(keys: Key, window: replay.Window, q: Array, v_t: PolicyValue) -> Metrics:
            step, obs = window.step, window.step.obs
            if config.n_step > 1:
                inner = jax.vmap(lambda key, obs: soft_critics.entropy(key, acting(obs)))
                step = window.with_bonuses(jnp.exp(log_temperature) * inner(keys[2:], window.obs))
            entropy = soft_policy.target_entropy(
                spec, obs, hypers.target_entropy, hypers.target_entropy_fraction
            )
            policy = actor.apply(learning.actor, stats, obs)
            v_tm1 = critics.for_actor(keys[0], online, stats, obs, policy)
            return loss(q, v_tm1, v_t, step, log_temperature, entropy)

        metrics = jax.vmap(window_loss, axis_name=networks.BATCH)(keys, windows, q, v_t)
        return metrics.pop("loss").mean(), jax.tree.map(jnp.mean, metrics)

    def update(key: Key, learner: Learner, sample: replay.Sample, context: Context) -> PyTree:
        def descend(weights: Weights, fields: tuple[str, ...], opt_state: PyTree) -> PyTree:
            """Steps some fields, or with none all. The compiler drops what the others need."""

            def with_own(own: PyTree) -> Weights:
                return weights._replace(**own) if fields else own

            def objective(own: PyTree) -> tuple[Array, Metrics]:
                return batch_loss(key, with_own(own), learner, sample.items, context)

            step = optimizers.gradient_step(context.optimizer, objective, with_norm=True)
            (own, opt_state), metrics = step((only(weights, fields) or weights, opt_state))
            return with_own(own), opt_state, metrics

        if parts:
            weights, of_critics, metrics = descend(learner.weights, parts[0], learner.opt_state[0])
            weights, of_actor = control_flow.cond(
                (context.updates_done + 1) % config.policy_delay == 0,
                lambda: descend(weights, parts[1], learner.opt_state[1])[:2],
                lambda: (weights, learner.opt_state[1]),
            )
            opt_state = of_critics, of_actor
        else:
            weights, opt_state, metrics = descend(learner.weights, (), learner.opt_state)
        stats, steps, target = context.obs_stats, sample.items.step, learner.target
        acting = functools.partial(actor.apply, learner.weights.actor, stats)
        weights = weights._replace(
            actor=actor.update_state(key, weights.actor, stats, steps.obs, axis_name=axis_name),
            critics=critics.update_state(key, weights.critics, stats, steps, acting, axis_name),
        )
        if config.target_network:
            target = optax.incremental_update(weights.critics, target, context.hypers.polyak_rate)
        return Learner(weights, target, opt_state), metrics, None

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        warming_up = off_policy.warming_up(config, clock)
        return PolicyParams(state.learner.weights.actor, state.obs_stats, warming_up)

    step = off_policy.agent_step(trainer, update, config, optimizer, axis_name)
    actors = soft_policy.actors(spec, actor)
    agent = Agent(init, step, policy, *actors, soft_policy.predictor(actor), trainer.prefetcher)
    return exploration.with_repeats(agent, spec, config.max_repeat, exploration.in_warmup)
