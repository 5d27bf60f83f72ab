"""Relative entropy pathwise policy optimisation (REPPO), for bounded continuous actions.

See "Relative Entropy Pathwise Policy Optimization" (Voelcker et al., 2025). It is on-policy. A
critic classifies the soft lambda returns of a rollout's actions, and predicts its own next
embedding. The actor climbs that critic's gradient, in the states where it is within a KL bound.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import (
    actions,
    gradients,
    histogram_critic,
    minibatches,
    networks,
    normalization,
    optimizers,
    returns,
    settings,
    soft_policy,
    supports,
    trees,
    trust_regions,
)
from shoal.blocks.critics import Network
from shoal.blocks.optimizers import Trainable
from shoal.blocks.settings import setting, shared, when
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

__all__ = ["Config", "Hypers", "Learner", "Network", "PolicyParams", "State", "actor_loss", "make"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    num_bins: int = setting(
        151, "The number of bins in the critic's histogram of returns.", at_least=2
    )
    min_value: float = setting(
        -math.inf, "The lowest bin; -inf adapts it to the returns seen.", at_least=-math.inf
    )
    max_value: float = setting(
        math.inf, "The highest bin; inf adapts it to the returns seen.", at_most=math.inf
    )
    learn_temperature: bool = shared("learn_temperature", True)
    num_envs: int = shared("num_envs", 32)
    unroll_length: int = shared("unroll_length", 32)
    num_epochs: int = shared("num_epochs", 4)
    num_minibatches: int = shared("num_minibatches", 8)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    activation: str = shared("activation", "swish")
    layer_norm: bool = shared("layer_norm", True)
    precision: str = shared("precision", "float32")
    normalize_observations: bool = shared("normalize_observations", True)

    def __post_init__(self) -> None:
        settings.check(self)
        minibatches.check(self)
        supports.check(self.min_value, self.max_value, self.num_bins)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 5e-3)
    discount: float = shared("discount", 0.99)
    td_lambda: float = shared("td_lambda", 0.8)
    temperature: float = shared("temperature", 0.01)
    dual_rate: float = shared("dual_rate", 0.01)
    max_grad_norm: float = shared("max_grad_norm", 0.5)
    target_entropy: float = shared("target_entropy", -0.5, when("learn_temperature", True))
    max_kl: float = setting(
        0.1,
        "Where the policy's KL from the one that acted is above this, it only lowers that KL.",
        above=0,
    )
    embedding_cost: float = setting(
        1.0, "The coefficient of the next embedding's error.", at_least=0
    )


class Learner(NamedTuple):
    """The two networks, and the logarithms of the two learned multipliers.

    The temperature is `Hypers.temperature * exp(log_scale)`.
    """

    actor: Trainable
    critic: Trainable
    log_scale: Array
    log_kl_cost: Array


class State(NamedTuple):
    """The learner, the observation statistics, and the bounds that the critic's bins follow."""

    learner: Learner
    obs_stats: PyTree
    return_stats: supports.Bounds


def actor_loss(
    q: Array, log_prob: Array, kl: Array, temperature: Array, kl_cost: Array, max_kl: float
) -> Array:
    """Computes the actor's loss in one state: minus its soft value, or beyond the bound its KL.

    Args:
      q: the critic's value of a reparameterised sample of the policy.
      log_prob: that sample's log-density.
      kl: KL(the policy that acted || the policy).
      temperature: the entropy coefficient.
      kl_cost: the KL's multiplier.
      max_kl: the bound.

    Returns:
      The loss, a scalar.
    """
    return jnp.where(kl < max_kl, temperature * log_prob - q, kl_cost * kl)


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds REPPO for an environment with bounded continuous actions.

    Args:
      spec: the env's spec.
      config: the static settings.
      network: your own torso. The actor and the critic each get a copy with its own weights.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.adamw`.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    box = actions.UnitBox(spec)
    embed = networks.embedder(networks.Torso.of(spec, config), network, "obs", "action")
    over_batch = functools.partial(jax.vmap, axis_name=networks.BATCH)
    actor = soft_policy.model(spec, embed, config.precision)
    critic = histogram_critic.model(
        spec, embed, config.num_bins, config.activation, config.layer_norm, config.precision
    )
    bins = functools.partial(supports.atoms, config.min_value, config.max_value, config.num_bins)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        keys = jax.random.split(key)
        weights = actor.init(keys[0], stats), critic.init(keys[1], stats, jnp.zeros(box.size))
        first, second = (Trainable(w, optimizers.init(optimizer, hypers, w)) for w in weights)
        learner = Learner(first, second, jnp.zeros(()), jnp.zeros(()))
        return State(learner, stats, supports.init(config.num_envs, axis_name))

    @gradients.differentiable
    def step(key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock) -> PyTree:
        (learner, stats, bounds), steps = state, rollout.steps
        scheduled = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)
        next_key, shuffle_key, update_key = jax.random.split(key, 3)
        acted = functools.partial(actor.apply, learner.actor.weights, stats)

        def temperature(learner: Learner) -> Array:
            return hypers.temperature * jnp.exp(learner.log_scale)

        def following(key: Key, obs: Observation) -> tuple[Array, Array, Array]:
            sample = (policy := acted(obs)).sample(key)
            outputs = critic.apply(learner.critic.weights, stats, obs, policy.action(sample))
            return outputs.value(bins(bounds.online)), -policy.log_prob(sample), outputs.embedding

        keys = jax.random.split(next_key, steps.last.shape)
        q_t, entropy_t, embedding_t = jax.vmap(jax.vmap(following))(keys, steps.next_obs)
        discount_t = hypers.discount * steps.discount
        r_t = steps.reward + discount_t * temperature(learner) * entropy_t
        target = jax.vmap(returns.lambda_returns, (1, 1, 1, 1, None), 1)(
            r_t, discount_t, steps.last, q_t, hypers.td_lambda
        )
        grown = supports.update(bounds, r_t, steps.discount, hypers.discount, axis_name=axis_name)
        support = bins(grown.online)

        def critic_loss(weights: hk.Params, key: Key, data: PyTree) -> tuple[Array, Metrics]:
            apply = functools.partial(critic.apply, networks.training(weights, key), stats)
            each = functools.partial(histogram_critic.loss, support=support)
            metrics = jax.vmap(each)(over_batch(apply)(*data[:2]), *data[2:])
            means = jax.tree.map(jnp.mean, metrics)
            return means["critic_loss"] + hypers.embedding_cost * means["embedding_loss"], means

        def policy_loss(weights: hk.Params, key: Key, obs: Observation, now: Learner) -> PyTree:
            learning = networks.training(weights, key)
            alpha, kl_cost = temperature(now), jnp.exp(now.log_kl_cost)

            def one(key: Key, obs: Observation) -> Metrics:
                sample = (policy := actor.apply(learning, stats, obs)).sample(key)
                outputs = critic.apply(now.critic.weights, stats, obs, policy.action(sample))
                q, log_prob = outputs.value(support), policy.log_prob(sample)
                kl = trust_regions.kl(acted(obs), policy)
                loss = actor_loss(q, log_prob, kl, alpha, kl_cost, hypers.max_kl)
                return {"actor_loss": loss, "entropy": -log_prob, "kl": kl}

            keys = jax.random.split(key, len(jax.tree.leaves(obs)[0]))
            metrics = jax.tree.map(jnp.mean, over_batch(one)(keys, obs))
            return metrics["actor_loss"], metrics | {"temperature": alpha}

        def update(carry: tuple[Key, Learner], data: PyTree, *_: PyTree) -> PyTree:
            (key, own_key), now, data = jax.random.split(carry[0]), carry[1], trees.take(data, 0)
            descend = functools.partial(optimizers.gradient_step, scheduled, with_norm=True)
            (weights, opt_state), metrics = descend(critic_loss)(now.critic, own_key, data)
            weights = critic.update_state(own_key, weights, stats, *data[:2], axis_name=axis_name)
            now = now._replace(critic=Trainable(weights, opt_state))
            (weights, opt_state), found = descend(policy_loss)(now.actor, own_key, data[0], now)
            weights = actor.update_state(own_key, weights, stats, data[0], axis_name=axis_name)
            adapt = functools.partial(
                trust_regions.multiplier_step, rate=hypers.dual_rate, axis_name=axis_name
            )
            lacking = hypers.target_entropy - found["entropy"] / box.size
            log_scale = adapt(now.log_scale, lacking) if config.learn_temperature else now.log_scale
            log_kl_cost = adapt(now.log_kl_cost, found["kl"] / hypers.max_kl - 1)
            now = Learner(Trainable(weights, opt_state), now.critic, log_scale, log_kl_cost)
            return (key, now), found | metrics

        taken = jax.vmap(jax.vmap(box.encode))(steps.action)
        data = steps.obs, taken, target, embedding_t, steps.discount
        (_, trained), metrics = minibatches.epochs(
            shuffle_key, update, (update_key, learner), data, (), config, axis_name
        )
        metrics["learning_rate"] = optimizers.learning_rate(config, hypers, clock)
        new_stats = normalization.update_observations(stats, steps.obs.features, axis_name)
        return State(trained, new_stats, grown), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        return PolicyParams(state.learner.actor.weights, state.obs_stats, jnp.array(False))

    return Agent(init, step, policy, *soft_policy.actors(spec, actor), soft_policy.predictor(actor))
