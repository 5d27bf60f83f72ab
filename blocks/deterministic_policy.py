"""The deterministic policy of DDPG and its descendants, with its delayed updates.

See "Continuous Control with Deep Reinforcement Learning" (Lillicrap et al., 2016).
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import actions, control_flow, networks, off_policy, optimizers
from shoal.blocks.critics import Critics, Network
from shoal.blocks.types import Actor, ActorInput, Array, EnvSpec, Key, Observation, PyTree, Scalar

__all__ = ["Learner", "PolicyParams", "PolyakHypers", "actors", "delayed_update", "init", "model"]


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


class PolyakHypers(Protocol):
    """What `delayed_update` reads from an agent's `Hypers`."""

    @property
    def polyak_rate(self) -> Scalar: ...


def model(spec: EnvSpec, embed: Network, precision: str = "float32") -> networks.Model:
    """Creates the policy network.

    Args:
      spec: the env's spec.
      embed: the torso. It is called with None as the action.
      precision: that of the matrix products, as for `networks.model`.

    Returns:
      A network from one observation to a vector in [-1, 1], as `actions.UnitBox` decodes.
    """
    size = actions.UnitBox(spec).size

    def policy(obs: Observation) -> Array:
        return jnp.tanh(networks.dense(embed(obs, None), size, 0.01, "policy"))

    return networks.model(spec, policy, precision)


def actors(
    spec: EnvSpec, model: networks.Model, *, mixed_noise: bool = False
) -> tuple[Actor, Actor]:
    """Creates the two actors of a policy network, whose params are `PolicyParams`.

    Args:
      spec: the env's spec.
      model: the policy network.
      mixed_noise: whether each episode has its own scale of noise, uniform between 0 and
        `action_noise`. The exploring actor keeps it as its memory.

    Returns:
      The actor that adds Gaussian noise, or acts uniformly in the warm-up; and the one with none.
    """
    box = actions.UnitBox(spec)

    def select_action(key: Key, params: PolicyParams, obs: Observation, greedy: bool) -> Array:
        action = model.apply(params.weights, params.obs_stats, obs)
        if not greedy:
            action += params.action_noise * jax.random.normal(key, action.shape)
        return box.decode(action)

    noisy, greedy = off_policy.actors(select_action, lambda key, obs: box.sample(key))

    def mixed(key: Key, params: PolicyParams, share: Array, inputs: ActorInput) -> PyTree:
        key, share_key = jax.random.split(key)
        share = jnp.where(inputs.first, jax.random.uniform(share_key, dtype=share.dtype), share)
        return noisy.step(
            key, params._replace(action_noise=share * params.action_noise), share, inputs
        )

    return Actor(lambda: jnp.float32(0.5), mixed) if mixed_noise else noisy, greedy


def init(
    key: Key,
    actor: networks.Model,
    critics: Critics,
    obs_stats: PyTree,
    optimizer: optimizers.OptimizerFn,
    hypers: optimizers.OptimizerHypers,
) -> Learner:
    """Initialises an actor and its critics.

    Args:
      key: a random key.
      actor: the policy network.
      critics: the critics.
      obs_stats: the observation statistics, or None.
      optimizer: a function from the learning rate to an optimiser.
      hypers: the initial learning rate and the largest gradient norm.

    Returns:
      The learner, whose target networks are copies.
    """
    actor_key, critic_key = jax.random.split(key)
    weights = actor.init(actor_key, obs_stats), critics.init(critic_key, obs_stats)
    return Learner(*(off_policy.init_learner(optimizer, hypers, w) for w in weights))


def delayed_update(
    key: Key,
    learner: Learner,
    actor: networks.Model,
    loss: Callable[[hk.Params], Array],
    obs: Observation,
    context: off_policy.Context[PolyakHypers],
    delay: int,
) -> Learner:
    """Takes a gradient step for the actor and moves both targets, if those are due.

    See "Addressing Function Approximation Error in Actor-Critic Methods" (Fujimoto et al., 2018).

    Args:
      key: a random key.
      learner: the actor, and the critics after their own step.
      actor: the policy network.
      loss: the actor's weights, in `networks.training` mode -> its loss on the batch.
      obs: the batch's observations, [N].
      context: the optimiser, the hyperparameters and the count of updates.
      delay: how many steps the critics take for each of the actor's.

    Returns:
      The new learner.
    """

    def update() -> Learner:
        stepped, _ = learner.actor.gradient_step(
            context.optimizer, lambda weights: (loss(networks.training(weights, key)), {})
        )
        weights = actor.update_state(
            key, stepped.weights, context.obs_stats, obs, axis_name=context.axis_name
        )
        parts = stepped._replace(weights=weights), learner.critics
        return Learner(*(part.polyak_update(context.hypers.polyak_rate) for part in parts))

    return control_flow.cond((context.updates_done + 1) % delay == 0, update, lambda: learner)
