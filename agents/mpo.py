"""Maximum a posteriori policy optimisation (MPO), for discrete and bounded continuous actions.

See "Maximum a Posteriori Policy Optimisation" (Abdolmaleki et al., 2018). The target critic weights
actions of the target policy, and the policy is fitted to them within a bound on its KL. The critic
learns from n-step returns, where the paper has Retrace.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import (
    losses,
    networks,
    normalization,
    off_policy,
    optimizers,
    replay,
    schedules,
    settings,
    soft_policy,
    trust_regions,
)
from shoal.blocks.critics import Critics, Network
from shoal.blocks.distributions import Categorical, Distribution
from shoal.blocks.off_policy import Context, State
from shoal.blocks.settings import shared
from shoal.blocks.soft_policy import PolicyParams
from shoal.blocks.types import (
    Agent,
    Array,
    Clock,
    EnvSpec,
    Key,
    Metrics,
    Observation,
    PyTree,
    Rollout,
)

__all__ = ["Config", "Hypers", "Learner", "Network", "PolicyParams", "State", "candidates", "make"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    num_samples: int = shared("num_samples", 8)
    num_critics: int = shared("num_critics", 1)
    n_step: int = shared("n_step", 3)
    target_period: int = shared("target_period", 64)
    num_envs: int = shared("num_envs", 8)
    unroll_length: int = shared("unroll_length", 1)
    num_updates: int = shared("num_updates", 4)
    batch_size: int = shared("batch_size", 128)
    replay_capacity: int = shared("replay_capacity", 100000)
    warmup_steps: int = shared("warmup_steps", 1000)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    layer_norm: bool = shared("layer_norm", True)
    precision: str = shared("precision", "float32")
    normalize_observations: bool = shared("normalize_observations", True)

    def __post_init__(self) -> None:
        settings.check(self)
        off_policy.check(self)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 0.002)
    discount: float = shared("discount", 0.99)
    weights_kl: float = shared("weights_kl", 0.1)
    policy_kl: float = shared("policy_kl", 0.01)
    std_kl: float = shared("std_kl", 0.0001)
    dual_rate: float = shared("dual_rate", 0.05)
    max_grad_norm: float = shared("max_grad_norm", math.inf)


class Learner(NamedTuple):
    """The actor and the critics, each with its target network, and the M-step's multipliers."""

    actor: off_policy.Learner
    critics: off_policy.Learner
    log_multipliers: Array


def candidates(key: Key, policy: Distribution, num_samples: int) -> tuple[Array, Array]:
    """Chooses the actions that the E-step weights: all discrete ones, or some continuous samples.

    Args:
      key: a random key.
      policy: the target policy at one observation.
      num_samples: how many continuous actions to sample.

    Returns:
      The raw samples, [M, ...], and their prior log-probabilities, [M]. Those of samples are
      uniform, since sampling has already weighted them by the policy.
    """
    if isinstance(policy, Categorical):
        return jnp.arange(policy.logits.size), policy.log_probs()
    samples = jax.vmap(policy.sample)(jax.random.split(key, num_samples))
    return samples, jnp.full(num_samples, -math.log(num_samples))


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds MPO for an environment with discrete or bounded continuous actions.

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
    trainer = off_policy.trainer(spec, config, axis_name=axis_name)
    over_batch = functools.partial(jax.vmap, axis_name=networks.BATCH)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        keys = jax.random.split(key)
        weights = actor.init(keys[0], stats), critics.init(keys[1], stats)
        first, second = (off_policy.init_learner(optimizer, hypers, own) for own in weights)
        return State(Learner(first, second, jnp.zeros(2)), stats, trainer.init())

    def update(
        key: Key, learner: Learner, sample: replay.Sample, context: Context[Hypers]
    ) -> PyTree:
        stats, hypers, steps = context.obs_stats, context.hypers, sample.items
        keys, frozen = jax.random.split(key, (2, len(steps.reward))), learner.critics.target
        old_policy = functools.partial(actor.apply, learner.actor.target, stats)

        def next_value(key: Key, obs: Observation) -> Array:
            return critics.policy_value(key, frozen, stats, obs, old_policy(obs)).value

        def critic_loss(weights: hk.Params) -> tuple[Array, Metrics]:
            values = functools.partial(critics.values, networks.training(weights, key), stats)
            q = over_batch(values)(steps.obs, jax.vmap(critics.space.encode)(steps.action))
            target = steps.reward + steps.discount * jax.vmap(next_value)(keys[0], steps.next_obs)
            loss = losses.squared_error(q, jnp.broadcast_to(target[:, None], q.shape)).sum(1).mean()
            return loss, {"critic_loss": loss, "value": q.mean()}

        def evaluate(key: Key, obs: Observation) -> PyTree:
            samples, log_prior = candidates(key, old := old_policy(obs), config.num_samples)
            q = jax.vmap(lambda x: critics.values(frozen, stats, obs, old.action(x)).min())(samples)
            return old, samples, q, log_prior

        old, samples, q, log_prior = jax.vmap(evaluate)(keys[1], steps.obs)
        temperature = trust_regions.temperature(q, log_prior, hypers.weights_kl, axis_name)
        improved = trust_regions.weights(q, log_prior, temperature)

        def actor_loss(weights: hk.Params) -> tuple[Array, Metrics]:
            policy = functools.partial(actor.apply, networks.training(weights, key), stats)
            fit = jax.vmap(trust_regions.fit, (0, 0, 0, 0, None))
            each = fit(
                over_batch(policy)(steps.obs), old, samples, improved, learner.log_multipliers
            )
            return each["policy_loss"].mean(), jax.tree.map(jnp.mean, each)

        new_actor, fitted = learner.actor.gradient_step(context.optimizer, actor_loss)
        new_critics, metrics = learner.critics.gradient_step(context.optimizer, critic_loss)
        of_actor = actor.update_state(key, new_actor.weights, stats, steps.obs, axis_name=axis_name)
        of_critics = critics.update_state(
            key, new_critics.weights, stats, steps.obs, steps.action, axis_name
        )
        learner = Learner(
            new_actor._replace(weights=of_actor),
            new_critics._replace(weights=of_critics),
            trust_regions.adapt(learner.log_multipliers, fitted, hypers, axis_name),
        )
        return learner, fitted | metrics | {"temperature": temperature}, None

    learn = off_policy.agent_step(trainer, update, config, optimizer, axis_name)

    def step(key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock) -> PyTree:
        state, metrics = learn(key, state, rollout, hypers, clock)
        due, (actor, critics, multipliers) = (
            schedules.crosses(clock, config, config.target_period),
            state.learner,
        )
        learner = Learner(actor.hard_update(due), critics.hard_update(due), multipliers)
        return state._replace(learner=learner), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        warming_up = off_policy.warming_up(config, clock)
        return PolicyParams(state.learner.actor.weights, state.obs_stats, warming_up)

    actors = soft_policy.actors(spec, actor)
    return Agent(init, step, policy, *actors, soft_policy.predictor(actor), trainer.prefetcher)
