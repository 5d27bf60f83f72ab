"""Twin delayed deep deterministic policy gradients (TD3), for bounded continuous actions.

See "Addressing Function Approximation Error in Actor-Critic Methods" (Fujimoto et al., 2018).
Without its three changes it is `DDPG`: "Continuous Control with Deep Reinforcement Learning"
(Lillicrap et al., 2016). Actions, and all noise on them, are scaled to [-1, 1].
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import (
    actions,
    control_flow,
    losses,
    networks,
    normalization,
    off_policy,
    optimizers,
    replay,
    settings,
    targets,
)
from shoal.blocks.critics import Critics, Network
from shoal.blocks.off_policy import Context, State
from shoal.blocks.settings import setting, shared, when
from shoal.blocks.types import Agent, Array, Clock, EnvSpec, Key, Metrics, Observation, PyTree

__all__ = [
    "DDPG",
    "Config",
    "Hypers",
    "Learner",
    "Network",
    "PolicyParams",
    "State",
    "actor_loss",
    "loss",
    "make",
]

_SMOOTH = when("smooth_targets", True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    num_critics: int = shared("num_critics", 2)
    policy_delay: int = setting(2, "Critic updates per actor and target update.", at_least=1)
    smooth_targets: bool = setting(True, "Use target policy smoothing: noise on the next action.")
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


DDPG = Config(num_critics=1, policy_delay=1, smooth_targets=False)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 2e-3)
    discount: float = shared("discount", 0.99)
    max_grad_norm: float = shared("max_grad_norm", math.inf)
    polyak_rate: float = shared("polyak_rate", 0.01)
    action_noise: float = setting(
        0.1, "The exploration noise's standard deviation, in half action ranges.", at_least=0
    )
    target_noise: float = setting(
        0.2,
        "The smoothing noise's standard deviation, in the same units.",
        at_least=0,
        only=_SMOOTH,
    )
    target_noise_clip: float = setting(
        0.5, "The smoothing noise is clipped to this size.", at_least=0, only=_SMOOTH
    )


class PolicyParams(NamedTuple):
    """Everything that acting needs. `obs_stats` is None without normalisation."""

    weights: hk.Params
    obs_stats: PyTree
    action_noise: Array
    warming_up: Array


class Learner(NamedTuple):
    """The actor and the critics, each with its own target network and optimiser state."""

    actor: off_policy.Learner
    critics: off_policy.Learner


def loss(q: Array, q_t: Array, step: replay.NStep) -> Metrics:
    """Computes the critics' loss on one transition, by clipped double Q-learning.

    Args:
      q: each critic's value of the action taken, [K].
      q_t: each target critic's value of the target policy's next action, [K].
      step: the transition.

    Returns:
      The `critic_loss`, summed over the critics, and the first critic's `value`.
    """
    target = jnp.full_like(q, step.reward + step.discount * q_t.min())
    return {"critic_loss": losses.squared_error(q, target).sum(), "value": q[0]}


def actor_loss(
    actor: Callable[[Observation], Array],
    critic: Callable[[Observation, Array], Array],
    obs: Observation,
) -> Array:
    """Computes -Q(s, pi(s)), whose gradient is minus the deterministic policy gradient.

    Args:
      actor: the policy, from an observation to an action, [A].
      critic: from an observation and an action [A] to a scalar value.
      obs: one observation.

    Returns:
      The loss, a scalar.
    """
    return -critic(obs, actor(obs))


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds TD3, or DDPG, for an environment with bounded continuous actions.

    Args:
      spec: the env's spec.
      config: the static settings.
      network: your own torso. The actor and each critic get a copy with its own weights.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.adamw`.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    box = actions.UnitBox(spec)
    embed = networks.embedder(networks.Torso.of(spec, config), network, "obs", "action")

    def deterministic(obs: Observation) -> Array:
        return jnp.tanh(networks.dense(embed(obs, None), box.size, 0.01, "policy"))

    actor = networks.model(spec, deterministic, config.precision)
    critics = Critics(spec, embed, config.num_critics, config.precision)
    trainer = off_policy.trainer(spec, config, axis_name=axis_name)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        actor_key, critic_key = jax.random.split(key)
        weights = actor.init(actor_key, stats), critics.init(critic_key, stats)
        learner = Learner(*(off_policy.init_learner(optimizer, hypers, w) for w in weights))
        return State(learner, stats, trainer.init())

    def update(
        key: Key, learner: Learner, sample: replay.Sample, context: Context[Hypers]
    ) -> PyTree:
        stats, hypers, steps = context.obs_stats, context.hypers, sample.items

        def target_values(key: Key, next_obs: Observation) -> Array:
            a_t = actor.apply(learner.actor.target, stats, next_obs)
            if config.smooth_targets:
                noise = hypers.target_noise, hypers.target_noise_clip
                a_t = targets.smoothed_action(key, a_t, *noise)
            return critics.values(learner.critics.target, stats, next_obs, a_t)

        def critic_objective(weights: hk.Params) -> tuple[Array, Metrics]:
            q_t = jax.vmap(target_values)(jax.random.split(key, len(steps.reward)), steps.next_obs)
            values = jax.vmap(functools.partial(critics.values, weights, stats))
            q = values(steps.obs, jax.vmap(box.encode)(steps.action))
            metrics = jax.tree.map(jnp.mean, jax.vmap(loss)(q, q_t, steps))
            return metrics["critic_loss"], metrics

        new_critics, metrics = learner.critics.gradient_step(context.optimizer, critic_objective)

        def actor_objective(weights: hk.Params) -> tuple[Array, Metrics]:
            policy = functools.partial(actor.apply, weights, stats)
            critic = functools.partial(critics.first_value, new_critics.weights, stats)
            return jax.vmap(actor_loss, (None, None, 0))(policy, critic, steps.obs).mean(), {}

        def update_actor_and_targets() -> Learner:
            new_actor, _ = learner.actor.gradient_step(context.optimizer, actor_objective)
            rate = hypers.polyak_rate
            return Learner(new_actor.polyak_update(rate), new_critics.polyak_update(rate))

        due = (context.updates_done + 1) % config.policy_delay == 0
        delayed = Learner(learner.actor, new_critics)
        return control_flow.cond(due, update_actor_and_targets, lambda: delayed), metrics, None

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        noise, warming_up = jnp.asarray(hypers.action_noise), off_policy.warming_up(config, clock)
        return PolicyParams(state.learner.actor.weights, state.obs_stats, noise, warming_up)

    def select_action(key: Key, params: PolicyParams, obs: Observation, greedy: bool) -> Array:
        action = actor.apply(params.weights, params.obs_stats, obs)
        if not greedy:
            action += params.action_noise * jax.random.normal(key, action.shape)
        return box.decode(action)

    step = off_policy.agent_step(trainer, update, config, optimizer, axis_name)
    actors = off_policy.actors(select_action, lambda key, obs: box.sample(key))
    return Agent(init, step, policy, *actors, prefetcher=trainer.prefetcher)
