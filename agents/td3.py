"""Twin delayed deep deterministic policy gradients (TD3), for bounded continuous actions.

See "Addressing Function Approximation Error in Actor-Critic Methods" (Fujimoto et al., 2018).
Without its three changes it is `DDPG`: "Continuous Control with Deep Reinforcement Learning"
(Lillicrap et al., 2016). Actions, and all noise on them, are scaled to [-1, 1].

`D4PG` and `FASTTD3` have categorical critics (Barth-Maron et al., 2018; Seo et al., 2025).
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
    deterministic_policy,
    exploration,
    losses,
    networks,
    normalization,
    off_policy,
    optimizers,
    replay,
    settings,
    supports,
    targets,
)
from shoal.blocks.action_values import Atoms
from shoal.blocks.critics import Critics, Network, combined, embedders
from shoal.blocks.deterministic_policy import Learner, PolicyParams
from shoal.blocks.off_policy import Context, State
from shoal.blocks.settings import setting, shared, when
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
    Transition,
)

__all__ = [
    "D4PG",
    "DDPG",
    "FASTTD3",
    "FASTTD3_HYPERS",
    "CategoricalState",
    "Config",
    "Hypers",
    "Learner",
    "Network",
    "PolicyParams",
    "State",
    "actor_loss",
    "categorical_loss",
    "loss",
    "make",
]

_SMOOTH = when("smooth_targets", True)
_ATOMS = settings.Only(
    "critic_atoms above 0", lambda config, _: config.critic_atoms > 0, ("critic_atoms",)
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    num_critics: int = shared("num_critics", 2)
    policy_delay: int = shared("policy_delay", 2)
    smooth_targets: bool = setting(True, "Use target policy smoothing: noise on the next action.")
    critic_atoms: int = setting(
        0,
        "The atoms of each critic's distribution of returns; with 0, it predicts their mean.",
        at_least=0,
    )
    min_value: float = shared("min_value", -math.inf, _ATOMS)
    max_value: float = shared("max_value", math.inf, _ATOMS)
    actor_value: str = shared("actor_value", "first")
    mixed_noise: bool = setting(
        False, "Give each episode its own noise, between 0 and action_noise."
    )
    n_step: int = shared("n_step", 1)
    num_envs: int = shared("num_envs", 8)
    unroll_length: int = shared("unroll_length", 1)
    num_updates: int = shared("num_updates", 4)
    batch_size: int = shared("batch_size", 128)
    replay_capacity: int = shared("replay_capacity", 100_000)
    warmup_steps: int = shared("warmup_steps", 1000)
    max_repeat: int = shared("max_repeat", 1)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    weight_decay: float = shared("weight_decay", 0.0)
    critic_hidden_sizes: tuple[int, ...] = shared("critic_hidden_sizes", ())
    layer_norm: bool = shared("layer_norm", False)
    critic_layer_norm: bool = shared("critic_layer_norm", False)
    precision: str = shared("precision", "float32")
    normalize_observations: bool = shared("normalize_observations", True)

    def __post_init__(self) -> None:
        settings.check(self)
        off_policy.check(self)
        supports.check(self.min_value, self.max_value, self.critic_atoms or 2)


DDPG = Config(num_critics=1, policy_delay=1, smooth_targets=False)
D4PG = dataclasses.replace(DDPG, critic_atoms=51, n_step=5)
FASTTD3 = Config(critic_atoms=51, actor_value="min", mixed_noise=True, weight_decay=0.1)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 2e-3)
    discount: float = shared("discount", 0.99)
    max_grad_norm: float = shared("max_grad_norm", math.inf)
    polyak_rate: float = shared("polyak_rate", 0.04)
    action_noise: float = setting(
        0.1, "The exploration noise's standard deviation, in half action ranges.", at_least=0
    )
    target_noise: float = shared("target_noise", 0.2, _SMOOTH)
    target_noise_clip: float = shared("target_noise_clip", 0.5, _SMOOTH)


FASTTD3_HYPERS = Hypers(discount=0.97, polyak_rate=0.1, action_noise=0.4, target_noise=0.001)


class CategoricalState(NamedTuple):
    """A `State`, plus the bounds on returns that the critics' support follows."""

    learner: Learner
    obs_stats: PyTree
    buffer: replay.State
    return_stats: supports.Bounds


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


def categorical_loss(logits: Array, logits_t: Array, step: replay.NStep, support: Array) -> Metrics:
    """Computes `loss` for categorical critics. The target is the distribution with the lowest mean.

    Args:
      logits: each critic's distribution of the return of the action taken, [K, N].
      logits_t: each target critic's, for the target policy's next action, [K, N].
      step: the transition.
      support: the atoms, [N].

    Returns:
      The `critic_loss`, summed over the critics, and the first critic's `value` and `edge_mass`.
    """
    first, following = Atoms(logits[:1], support), Atoms(logits_t, support)
    lowest = jax.nn.softmax(logits_t[following.means().argmin()])
    target = targets.categorical(step.reward, step.discount, support, lowest)
    each = jax.vmap(losses.categorical_kl, (0, None))(logits, target)
    return {"critic_loss": each.sum(), "value": first.means()[0], "edge_mass": first.edge_mass()[0]}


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
    box, atoms = actions.UnitBox(spec), config.critic_atoms
    embeds = embedders(spec, config, network)
    actor = deterministic_policy.model(spec, embeds[0], config.precision)
    critics = Critics(spec, embeds[1], config.num_critics, config.precision, num_outputs=atoms)
    if optimizer is optimizers.adam:
        optimizer = optimizers.adamw(0.9, config.weight_decay)
    trainer = off_policy.trainer(spec, config, axis_name=axis_name)

    def init(key: Key, hypers: Hypers) -> State | CategoricalState:
        stats = normalization.init_observations(spec, config.normalize_observations)
        learner = deterministic_policy.init(key, actor, critics, stats, optimizer, hypers)
        state = State(learner, stats, trainer.init())
        return (
            CategoricalState(*state, supports.init(config.num_envs, axis_name)) if atoms else state
        )

    def update(
        key: Key, learner: Learner, sample: replay.Sample, context: Context[Hypers], support: PyTree
    ) -> PyTree:
        stats, hypers, steps = context.obs_stats, context.hypers, sample.items
        over_batch = functools.partial(jax.vmap, axis_name=networks.BATCH)
        # Critics keep their dropout where they are only evaluated, as in DroQ.
        held = functools.partial(networks.training, batch_statistics=False)
        actor_key = jax.random.fold_in(key, len(steps.reward))

        def target_values(key: Key, next_obs: Observation) -> Array:
            a_t = actor.apply(learner.actor.target, stats, next_obs)
            if config.smooth_targets:
                noise = hypers.target_noise, hypers.target_noise_clip
                a_t = targets.smoothed_action(key, a_t, *noise)
            return critics.values(held(learner.critics.target, key), stats, next_obs, a_t)

        def critic_objective(weights: hk.Params) -> tuple[Array, Metrics]:
            q_t = over_batch(target_values)(
                jax.random.split(key, len(steps.reward)), steps.next_obs
            )
            values = over_batch(
                functools.partial(critics.values, networks.training(weights, key), stats)
            )
            q = values(steps.obs, jax.vmap(box.encode)(steps.action))
            each = functools.partial(categorical_loss, support=support) if atoms else loss
            metrics = jax.tree.map(jnp.mean, jax.vmap(each)(q, q_t, steps))
            return metrics["critic_loss"], metrics

        new_critics, metrics = learner.critics.gradient_step(context.optimizer, critic_objective)
        weights = critics.update_state(
            key, new_critics.weights, stats, steps.obs, steps.action, axis_name
        )
        new_critics = new_critics._replace(weights=weights)

        def critic(obs: Observation, action: Array) -> Array:
            inputs = held(new_critics.weights, actor_key), stats, obs, action
            is_first = config.actor_value == "first"
            q = critics.first_value(*inputs) if is_first else critics.values(*inputs)
            q = jax.nn.softmax(q) @ support if atoms else q
            return q if is_first else combined(q, config.actor_value)

        def actor_objective(weights: hk.Params) -> Array:
            policy = functools.partial(actor.apply, weights, stats)
            return over_batch(actor_loss, (None, None, 0))(policy, critic, steps.obs).mean()

        learner = learner._replace(critics=new_critics)
        learner = deterministic_policy.delayed_update(
            actor_key, learner, actor, actor_objective, steps.obs, context, config.policy_delay
        )
        return learner, metrics, None

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        noise, warming_up = jnp.asarray(hypers.action_noise), off_policy.warming_up(config, clock)
        return PolicyParams(state.learner.actor.weights, state.obs_stats, noise, warming_up)

    learn = off_policy.agent_step(trainer, update, config, optimizer, axis_name)

    def count_rewards(state: PyTree, steps: Transition, hypers: Hypers) -> PyTree:
        if not atoms:
            return state
        seen = state.return_stats, steps.reward, steps.discount, hypers.discount
        return state._replace(return_stats=supports.update(*seen, axis_name=axis_name))

    def step(key: Key, state: PyTree, rollout: Rollout, hypers: Hypers, clock: Clock) -> PyTree:
        state = count_rewards(state, rollout.steps, hypers)
        ends = config.min_value, config.max_value
        support = supports.atoms(*ends, atoms, state.return_stats.online) if atoms else None
        return learn(key, state, rollout, hypers, clock, support)

    actors = deterministic_policy.actors(spec, actor, mixed_noise=config.mixed_noise)
    agent = Agent(init, step, policy, *actors, None, trainer.prefetcher, count_rewards)
    return exploration.with_repeats(agent, spec, config.max_repeat, exploration.in_warmup)
