"""Soft actor-critic with a learned temperature, for continuous and for discrete actions.

See "Soft Actor-Critic Algorithms and Applications" (Haarnoja et al., 2018), and "Soft Actor-Critic
for Discrete Action Settings" (Christodoulou, 2019). The two differ in how a mean over the policy is
taken: from one reparameterised draw, or exactly.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal.blocks import (
    action_values,
    actions,
    distributions,
    gradients,
    losses,
    networks,
    normalization,
    off_policy,
    optimizers,
    replay,
    settings,
    spaces,
    trees,
)
from shoal.blocks.off_policy import State
from shoal.blocks.settings import setting, shared
from shoal.blocks.types import (
    Actor,
    ActorInput,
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

__all__ = [
    "Config",
    "Hypers",
    "Learner",
    "Network",
    "Outlook",
    "PolicyParams",
    "State",
    "Weights",
    "loss",
    "make",
]

Network: TypeAlias = Callable[[Observation, Array | None], Array]
"""A Haiku function from one observation and an action to a vector, on which the agent puts a linear
layer. The action lies between -1 and 1. It is None for the actor, and for discrete critics."""

_LOG_STD_RANGE = (-5.0, 2.0)


def _learned(kind: str, continuous: bool) -> settings.Only:
    return settings.Only(
        f"learn_temperature=true and {kind} actions",
        lambda config, spec: config.learn_temperature and spaces.is_continuous(spec) == continuous,
        ("learn_temperature",),
    )


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings that shape the compiled program."""

    num_critics: int = shared("num_critics", 2)
    learn_temperature: bool = setting(True, "Adjust the temperature to meet a target entropy.")
    n_step: int = shared("n_step", 1)
    num_envs: int = shared("num_envs", 8)
    unroll_length: int = shared("unroll_length", 1)
    num_updates: int = shared("num_updates", 4)
    batch_size: int = shared("batch_size", 128)
    replay_capacity: int = shared("replay_capacity", 100_000)
    warmup_steps: int = shared("warmup_steps", 1000)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    network: str = shared("network", "auto")
    hidden_sizes: tuple[int, ...] = shared("hidden_sizes", (64, 64))
    conv_channels: tuple[int, ...] = shared("conv_channels", (16,))
    conv_scale: float = shared("conv_scale", 1.0)
    embedding_size: int = shared("embedding_size", 32)
    num_blocks: int = shared("num_blocks", 2)
    num_heads: int = shared("num_heads", 0)
    activation: str = shared("activation", "relu")
    layer_norm: bool = shared("layer_norm", False)
    normalize_observations: bool = shared("normalize_observations", True)

    def __post_init__(self) -> None:
        settings.check(self)
        off_policy.check(self)


@settings.hypers
class Hypers:
    """The settings that are traced, so that a sweep over them compiles once."""

    learning_rate: float = shared("learning_rate", 2e-3)
    discount: float = shared("discount", 0.99)
    max_grad_norm: float = shared("max_grad_norm", math.inf)
    polyak_rate: float = shared("polyak_rate", 0.01)
    temperature: float = setting(
        0.2, "The weight of entropy; where it starts, if learned.", above=0
    )
    target_entropy: float = setting(
        -1.0,
        "The entropy to aim at, for each dimension on a scale of -1 to 1; uniform would be 0.69.",
        at_most=0.68,
        only=_learned("continuous", True),
    )
    target_entropy_fraction: float = setting(
        0.5,
        "The entropy to aim at, as a share of a uniform legal choice's.",
        at_least=0,
        at_most=0.99,
        only=_learned("discrete", False),
    )


class PolicyParams(NamedTuple):
    """All that acting needs. `obs_stats` is None unless observations are normalised."""

    weights: hk.Params
    obs_stats: PyTree
    warming_up: Array


class Weights(NamedTuple):
    """What the optimiser moves. The temperature is that of `Hypers` times exp(`log_scale`)."""

    actor: hk.Params
    critics: hk.Params
    log_scale: Array


class Learner(NamedTuple):
    """What a gradient step changes. Only the critics have a `target`."""

    weights: Weights
    target: hk.Params
    opt_state: optax.OptState


class Outlook(NamedTuple):
    """The policy at one observation: its mean of the lowest critic, and its entropy."""

    value: Array
    entropy: Array


def loss(
    q: Array,
    now: Outlook,
    following: Outlook,
    step: replay.NStep,
    log_temperature: Array,
    target_entropy: Array,
) -> Metrics:
    """The `loss` of one step, beside its parts and diagnostics.

    Args:
      q: each critic's value of the action taken, [num_critics].
      now: the outlook at the step's observation, with gradients into the actor only.
      following: that at the next observation, by the target critics.
      step: what replay gave, with the entropy bonuses of any inner steps in its reward.
      log_temperature: the logarithm of the entropy's weight.
      target_entropy: what the temperature steers the entropy toward.
    """
    temperature = gradients.constant(jnp.exp(log_temperature), (q, now))
    target = step.reward + step.discount * (following.value + temperature * following.entropy)
    critic_loss = losses.squared_error(q, jnp.full_like(q, target)).sum()
    actor_loss = -(now.value + temperature * now.entropy)
    steering = losses.temperature_tuning(log_temperature, now.entropy, target_entropy)
    return {
        "loss": critic_loss + actor_loss + steering,
        "critic_loss": critic_loss,
        "actor_loss": actor_loss,
        "entropy": now.entropy,
        "temperature": temperature,
        "value": now.value,
    }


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
      config: the settings that shape the program.
      network: your own torso. The actor and each critic get a copy with weights of its own.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.adamw`.
      axis_name: of the devices that one run's data is split over, if it is.
    """
    continuous, torso = spaces.is_continuous(spec), networks.Torso.of(spec, config)
    space: Any = actions.UnitBox(spec) if continuous else actions.Choices(spec)
    embed = networks.embedder(torso, network, "obs", "action")
    trainer = off_policy.trainer(spec, config, axis_name=axis_name, inner_steps=True)

    def distribution(obs: Observation) -> Any:
        outputs = networks.dense(embed(obs, None), space.size * (1 + continuous), 0.01, "policy")
        if not continuous:
            return distributions.Categorical(outputs, space.mask(obs.action_mask))
        (mean, spread), (low, high) = outputs.reshape(2, -1), _LOG_STD_RANGE
        # A smooth bound keeps a gradient. The shift starts the deviation near 1.
        log_std = low + (high - low) * jax.nn.sigmoid(spread + 0.9)
        return distributions.SquashedGaussian(mean, jnp.exp(log_std))

    def values(obs: Observation, action: Array | None) -> Array:
        return networks.dense(embed(obs, action), 1 if continuous else space.size, 0.1, "value")

    actor = networks.model(spec, distribution)
    critics = networks.ensemble(networks.model(spec, values), config.num_critics)

    def make_actor(greedy: bool) -> Actor:
        def act(
            key: Key, params: PolicyParams, memory: PyTree, seen: ActorInput
        ) -> tuple[PyTree, Array, PyTree]:
            policy = actor.apply(params.weights, params.obs_stats, seen.obs)
            action = space.decode(policy.action(policy.mode() if greedy else policy.sample(key)))
            if not greedy:
                random = distributions.uniform_action(key, spec, seen.obs.action_mask)
                action = trees.select(params.warming_up, random.astype(action.dtype), action)
            return memory, action, ()

        return Actor(tuple, act)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        actor_key, critic_key = jax.random.split(key)
        own = critics.init(critic_key, stats, jnp.zeros(space.size) if continuous else None)
        weights = Weights(actor.init(actor_key, stats), own, jnp.zeros(()))
        opt_state = optimizers.init(optimizer, hypers, weights)
        return State(
            Learner(weights, jax.tree.map(jnp.copy, own), opt_state), stats, trainer.init()
        )

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        stats = normalization.update_observations(
            state.obs_stats, rollout.steps.obs.features, axis_name
        )
        chain = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)

        def outlook(key: Key, own: hk.Params, judges: hk.Params, obs: Observation) -> Outlook:
            policy, judges = actor.apply(own, stats, obs), jax.lax.stop_gradient(judges)
            if continuous:
                draw = policy.sample(key)
                q = critics.apply(judges, stats, obs, policy.action(draw))
                return Outlook(q.min(), -policy.log_prob(draw))
            q = critics.apply(judges, stats, obs, None).min(axis=0)
            return Outlook(jnp.sum(policy.probs() * q), policy.entropy())

        def step_loss(
            keys: Key, weights: Weights, target: hk.Params, window: replay.Window
        ) -> Metrics:
            log_scale = weights.log_scale if config.learn_temperature else 0.0
            step, log_temperature = window.step, jnp.log(hypers.temperature) + log_scale
            if config.n_step > 1:
                # Only the entropies are used, so the compiler drops these calls of the critics.
                inner = jax.vmap(outlook, (0, None, None, 0))(
                    keys[2:], weights.actor, target, window.obs
                )
                step = window.with_bonuses(jnp.exp(log_temperature) * inner.entropy)
            action = space.encode(step.action)
            if continuous:
                q = critics.apply(weights.critics, stats, step.obs, action)[:, 0]
                wanted = hypers.target_entropy * space.size
            else:
                q = action_values.chosen(
                    critics.apply(weights.critics, stats, step.obs, None).T, action
                )
                uniform = distributions.Categorical(
                    jnp.zeros(space.size), space.mask(step.obs.action_mask)
                )
                wanted = hypers.target_entropy_fraction * uniform.entropy()
            now = outlook(keys[0], weights.actor, weights.critics, step.obs)
            following = outlook(keys[1], weights.actor, target, step.next_obs)
            return loss(q, now, following, step, log_temperature, wanted)

        def update(key: Key, learner: Learner, sample: replay.Sample, _: Array) -> Any:
            keys = jax.random.split(key, (len(sample.slots), 1 + config.n_step))

            def batch_loss(weights: Weights) -> tuple[Array, Metrics]:
                each = jax.vmap(step_loss, (0, None, None, 0))(
                    keys, weights, learner.target, sample.items
                )
                metrics = jax.tree.map(jnp.mean, each)
                return metrics.pop("loss"), metrics

            grads, metrics = jax.grad(batch_loss, has_aux=True)(learner.weights)
            weights, opt_state = optimizers.apply_gradients(
                chain, grads, learner.weights, learner.opt_state
            )
            target = optax.incremental_update(weights.critics, learner.target, hypers.polyak_rate)
            return Learner(weights, target, opt_state), metrics, None

        buffer, learner, metrics = trainer.step(
            key, state.buffer, state.learner, update, rollout, hypers.discount, clock
        )
        return State(learner, stats, buffer), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        warming_up = off_policy.warming_up(config, clock)
        return PolicyParams(state.learner.weights.actor, state.obs_stats, warming_up)

    return Agent(init, step, policy, make_actor(greedy=False), make_actor(greedy=True))
