"""Twin delayed deep deterministic policy gradients, for bounded continuous actions.

See "Addressing Function Approximation Error in Actor-Critic Methods" (Fujimoto et al., 2018).
Without its three changes it is `DDPG`: "Continuous Control with Deep Reinforcement Learning"
(Lillicrap et al., 2016). Actions, and all noise on them, are on a scale whose bounds are -1 and 1.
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
    actions,
    gradients,
    losses,
    networks,
    normalization,
    off_policy,
    optimizers,
    replay,
    settings,
    targets,
    trees,
)
from shoal.blocks.off_policy import State
from shoal.blocks.settings import setting, shared, when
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
    "DDPG",
    "Config",
    "Hypers",
    "Learner",
    "Network",
    "PolicyParams",
    "State",
    "loss",
    "make",
]

Network: TypeAlias = Callable[[Observation, Array | None], Array]
"""A Haiku function from one observation and an action to a vector, on which the agent puts a linear
layer. The action lies between -1 and 1, and is None for the actor."""

_SMOOTH = when("smooth_targets", True)


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings that shape the compiled program."""

    num_critics: int = shared("num_critics", 2)
    policy_delay: int = setting(
        2, "Critic updates for each of the actor and the targets.", at_least=1
    )
    smooth_targets: bool = setting(True, "Add noise to the target's action.")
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


DDPG = Config(num_critics=1, policy_delay=1, smooth_targets=False)


@settings.hypers
class Hypers:
    """The settings that are traced, so that a sweep over them compiles once."""

    learning_rate: float = shared("learning_rate", 2e-3)
    discount: float = shared("discount", 0.99)
    max_grad_norm: float = shared("max_grad_norm", math.inf)
    polyak_rate: float = shared("polyak_rate", 0.01)
    action_noise: float = setting(
        0.1, "The exploration noise's deviation, as a share of half the range.", at_least=0
    )
    target_noise: float = setting(
        0.2, "The deviation of the target's noise, on that scale.", at_least=0, only=_SMOOTH
    )
    target_noise_clip: float = setting(
        0.5, "The bound on the target's noise.", at_least=0, only=_SMOOTH
    )


class PolicyParams(NamedTuple):
    """All that acting needs. `obs_stats` is None unless observations are normalised."""

    weights: hk.Params
    obs_stats: PyTree
    action_noise: Array
    warming_up: Array


class Learner(NamedTuple):
    """What a gradient step changes."""

    actor: off_policy.Learner
    critics: off_policy.Learner


def loss(q: Array, q_t: Array, step: replay.NStep) -> Metrics:
    """The critics' loss on one step, from their values and their targets' next, both [K]."""
    target = jnp.full_like(q, step.reward + step.discount * q_t.min())
    return {"critic_loss": losses.squared_error(q, target).sum(), "value": q[0]}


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
      config: the settings that shape the program.
      network: your own torso. The actor and each critic get a copy with weights of its own.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.adamw`.
      axis_name: of the devices that one run's data is split over, if it is.
    """
    box, torso = actions.UnitBox(spec), networks.Torso.of(spec, config)
    embed = networks.embedder(torso, network, "obs", "action")
    actor = networks.model(
        spec, lambda obs: jnp.tanh(networks.dense(embed(obs, None), box.size, 0.01, "policy"))
    )
    critic = networks.model(
        spec, lambda *inputs: networks.dense(embed(*inputs), 1, 0.1, "value")[0]
    )
    critics = networks.ensemble(critic, config.num_critics)
    trainer = off_policy.trainer(spec, config, axis_name=axis_name)

    def make_actor(greedy: bool) -> Actor:
        def act(
            key: Key, params: PolicyParams, memory: PyTree, seen: ActorInput
        ) -> tuple[PyTree, Array, PyTree]:
            action = actor.apply(params.weights, params.obs_stats, seen.obs)
            if not greedy:
                noisy = action + params.action_noise * jax.random.normal(key, action.shape)
                random = jax.random.uniform(key, action.shape, minval=-1)
                action = jnp.where(params.warming_up, random, noisy)
            return memory, box.decode(action), ()

        return Actor(tuple, act)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        actor_key, critic_key = jax.random.split(key)
        both = actor.init(actor_key, stats), critics.init(critic_key, stats, jnp.zeros(box.size))
        parts = (off_policy.init_learner(optimizer, hypers, own) for own in both)
        return State(Learner(*parts), stats, trainer.init())

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        stats = normalization.update_observations(
            state.obs_stats, rollout.steps.obs.features, axis_name
        )
        chain = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)

        def descend(part: off_policy.Learner, grads: hk.Params) -> off_policy.Learner:
            weights, opt_state = optimizers.apply_gradients(
                chain, grads, part.weights, part.opt_state
            )
            return off_policy.Learner(weights, part.target, opt_state)

        def follow(part: off_policy.Learner) -> off_policy.Learner:
            return part._replace(
                target=optax.incremental_update(part.weights, part.target, hypers.polyak_rate)
            )

        def improve_critics(
            key: Key, learner: Learner, batch: replay.NStep
        ) -> tuple[off_policy.Learner, Metrics]:
            def step_loss(key: Key, weights: hk.Params, step: replay.NStep) -> Metrics:
                action = actor.apply(learner.actor.target, stats, step.next_obs)
                if config.smooth_targets:
                    action = targets.smoothed_action(
                        key, action, hypers.target_noise, hypers.target_noise_clip
                    )
                q_t = critics.apply(learner.critics.target, stats, step.next_obs, action)
                return loss(
                    critics.apply(weights, stats, step.obs, box.encode(step.action)), q_t, step
                )

            def batch_loss(weights: hk.Params) -> tuple[Array, Metrics]:
                keys = jax.random.split(key, len(batch.reward))
                metrics = jax.tree.map(
                    jnp.mean, jax.vmap(step_loss, (0, None, 0))(keys, weights, batch)
                )
                return metrics["critic_loss"], metrics

            grads, metrics = jax.grad(batch_loss, has_aux=True)(learner.critics.weights)
            return descend(learner.critics, grads), metrics

        def improve_actor(learner: Learner, observations: Observation) -> Learner:
            first = trees.take(learner.critics.weights, 0)

            def value(weights: hk.Params, obs: Observation) -> Array:
                return critic.apply(first, stats, obs, actor.apply(weights, stats, obs))

            grads = jax.grad(lambda w: -jax.vmap(value, (None, 0))(w, observations).mean())(
                learner.actor.weights
            )
            return Learner(follow(descend(learner.actor, grads)), follow(learner.critics))

        def update(key: Key, learner: Learner, sample: replay.Sample, count: Array) -> Any:
            improved, metrics = improve_critics(key, learner, sample.items)
            learner = learner._replace(critics=improved)
            due = (count + 1) % config.policy_delay == 0
            learner = jax.lax.cond(
                due, improve_actor, lambda same, _: same, learner, sample.items.obs
            )
            return learner, metrics, None

        buffer, learner, metrics = trainer.step(
            key, state.buffer, state.learner, update, rollout, hypers.discount, clock
        )
        return State(learner, stats, buffer), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        noise, warming_up = jnp.asarray(hypers.action_noise), off_policy.warming_up(config, clock)
        return PolicyParams(state.learner.actor.weights, state.obs_stats, noise, warming_up)

    return Agent(init, step, policy, make_actor(greedy=False), make_actor(greedy=True))
