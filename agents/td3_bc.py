"""TD3 with behaviour cloning (TD3+BC), offline, for bounded continuous actions.

See "A Minimalist Approach to Offline Reinforcement Learning" (Fujimoto and Gu, 2021). With a second
cloning penalty in the critics' targets, and layer normalisation in the critics, it is `REBRAC`:
"Revisiting the Minimalist Approach to Offline Reinforcement Learning" (Tarasov et al., 2023).
Actions, and distances between them, are scaled to [-1, 1].
"""

import dataclasses
import functools
import math

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import (
    deterministic_policy,
    gradients,
    losses,
    networks,
    normalization,
    offline,
    optimizers,
    replicas,
    settings,
    targets,
)
from shoal.blocks.critics import Critics, Network
from shoal.blocks.deterministic_policy import Learner, PolicyParams
from shoal.blocks.off_policy import Context
from shoal.blocks.offline import State
from shoal.blocks.settings import setting, shared, when
from shoal.blocks.types import Agent, Array, Clock, EnvSpec, Key, Metrics, PyTree, Transition

__all__ = [
    "REBRAC",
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

_REBRAC = when("penalty", "rebrac")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(offline.OfflineConfig):
    """The static settings, which shape the compiled program."""

    penalty: str = setting(
        "td3_bc",
        "Whose cloning penalties are used: TD3+BC's in the actor, or ReBRAC's in both.",
        choices=("td3_bc", "rebrac"),
    )
    critic_layer_norm: bool = shared("critic_layer_norm", False)
    num_critics: int = shared("num_critics", 2)
    policy_delay: int = shared("policy_delay", 2)


REBRAC = Config(penalty="rebrac", critic_layer_norm=True)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 1e-3)
    discount: float = shared("discount", 0.99)
    max_grad_norm: float = shared("max_grad_norm", math.inf)
    polyak_rate: float = shared("polyak_rate", 0.005)
    target_noise: float = shared("target_noise", 0.2)
    target_noise_clip: float = shared("target_noise_clip", 0.5)
    bc_alpha: float = setting(
        2.5,
        "TD3+BC's alpha: the weight of normalised values against cloning.",
        at_least=0,
        only=when("penalty", "td3_bc"),
    )
    actor_cloning_cost: float = setting(
        0.001, "ReBRAC's beta 1, on the squared distance to the action.", at_least=0, only=_REBRAC
    )
    critic_cloning_cost: float = setting(
        0.01, "ReBRAC's beta 2, on that to the next action, in targets.", at_least=0, only=_REBRAC
    )


def loss(q: Array, q_t: Array, distance_t: Array, step: Transition, hypers: Hypers) -> Metrics:
    """Computes the critics' loss on one transition.

    Args:
      q: each critic's value of the dataset's action, [K].
      q_t: each target critic's value of the target policy's next action, [K].
      distance_t: the squared distance from that action to the dataset's next one; 0 for TD3+BC.
        It is ignored on an episode's last step, which has no next action.
      step: the transition.
      hypers: the traced settings.

    Returns:
      The `critic_loss`, summed over the critics, and the first critic's `value`.
    """
    v_t = q_t.min() - jnp.where(step.last, 0.0, hypers.critic_cloning_cost * distance_t)
    target = jnp.full_like(q, step.reward + hypers.discount * step.discount * v_t)
    return {"critic_loss": losses.squared_error(q, target).sum(), "value": q[0]}


def actor_loss(
    q: Array, errors: Array, hypers: Hypers, penalty: str = "td3_bc", axis_name: str | None = None
) -> Array:
    """Computes the actor's loss on a batch: a cloning penalty, minus its normalised values.

    Args:
      q: each critic's value of the policy's actions, [N, K].
      errors: the policy's actions minus the dataset's, [N, A].
      hypers: the traced settings.
      penalty: "td3_bc", which takes the first critic, or "rebrac", which takes the lowest.
      axis_name: the axis of the devices that the batch is split over, or None.

    Returns:
      The loss, a scalar. The mean of |Q|, which normalises the values, gets no gradient.
    """
    q = q[:, 0] if penalty == "td3_bc" else q.min(axis=1)
    size = replicas.mean(gradients.constant(jnp.abs(q).mean()), axis_name)
    value = q.mean() / (size + 1e-8)
    if penalty == "td3_bc":
        return jnp.square(errors).mean() - hypers.bc_alpha * value
    return hypers.actor_cloning_cost * jnp.square(errors).sum(axis=1).mean() - value


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds TD3+BC, or ReBRAC, for `loops.offline`.

    Args:
      spec: the env's spec.
      config: the static settings.
      network: your own torso, as for `td3.make`.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.adamw`.
      axis_name: the axis of the devices that each batch is split over, or None.

    Returns:
      The agent.
    """
    torso = networks.Torso.of(spec, config)
    for_critics = dataclasses.replace(
        torso, layer_norm=config.layer_norm or config.critic_layer_norm
    )
    embeds = [networks.embedder(t, network, "obs", "action") for t in (torso, for_critics)]
    actor = deterministic_policy.model(spec, embeds[0], config.precision)
    critics = Critics(spec, embeds[1], config.num_critics, config.precision)
    over_batch = functools.partial(jax.vmap, in_axes=(None, 0), axis_name=networks.BATCH)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        return State(
            deterministic_policy.init(key, actor, critics, stats, optimizer, hypers), stats
        )

    def update(key: Key, learner: Learner, batch: Transition, context: Context[Hypers]) -> PyTree:
        stats, hypers, encode = context.obs_stats, context.hypers, critics.space.encode

        def critic_step_loss(weights: hk.Params, example: tuple[Key, Transition]) -> Metrics:
            noise_key, step = example
            a_t = actor.apply(learner.actor.target, stats, step.next_obs)
            a_t = targets.smoothed_action(
                noise_key, a_t, hypers.target_noise, hypers.target_noise_clip
            )
            q_t = critics.values(learner.critics.target, stats, step.next_obs, a_t)
            distance_t = jnp.square(a_t - encode(step.extras)).sum() * (config.penalty == "rebrac")
            q = critics.values(weights, stats, step.obs, encode(step.action))
            return loss(q, q_t, distance_t, step, hypers)

        def critic_objective(weights: hk.Params) -> tuple[Array, Metrics]:
            examples = jax.random.split(key, len(batch.reward)), batch
            metrics = over_batch(critic_step_loss)(networks.training(weights, key), examples)
            return metrics["critic_loss"].mean(), jax.tree.map(jnp.mean, metrics)

        new_critics, metrics = learner.critics.gradient_step(context.optimizer, critic_objective)
        weights = critics.update_state(
            key, new_critics.weights, stats, batch.obs, batch.action, axis_name
        )
        new_critics = new_critics._replace(weights=weights)

        def act(weights: hk.Params, step: Transition) -> tuple[Array, Array]:
            action = actor.apply(weights, stats, step.obs)
            q = critics.values(new_critics.weights, stats, step.obs, action)
            return q, action - encode(step.action)

        def actor_objective(weights: hk.Params) -> Array:
            q, errors = over_batch(act)(weights, batch)
            return actor_loss(q, errors, hypers, config.penalty, axis_name)

        learner = learner._replace(critics=new_critics)
        actor_key = jax.random.fold_in(key, len(batch.reward))
        return deterministic_policy.delayed_update(
            actor_key, learner, actor, actor_objective, batch.obs, context, config.policy_delay
        ), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        weights, no_noise = state.learner.actor.weights, jnp.float32(0)
        return PolicyParams(weights, state.obs_stats, no_noise, warming_up=jnp.array(False))

    step = offline.agent_step(update, config, optimizer, axis_name)
    return Agent(init, step, policy, *deterministic_policy.actors(spec, actor))
