"""The stochastic policy of maximum-entropy agents such as SAC, for any bounded actions.

The policy is a tanh-squashed Gaussian over an `actions.UnitBox`, or a categorical distribution over
`actions.Choices`. See "Soft Actor-Critic Algorithms and Applications" (Haarnoja et al., 2018).
"""

from typing import NamedTuple

import haiku as hk
import jax.numpy as jnp

from shoal.blocks import actions, distributions, networks, off_policy
from shoal.blocks.critics import Network
from shoal.blocks.distributions import Categorical, Distribution
from shoal.blocks.types import Actor, Array, EnvSpec, Key, Observation, Predictor, PyTree, Scalar

__all__ = ["PolicyParams", "actors", "model", "predictor", "target_entropy"]


class PolicyParams(NamedTuple):
    """Everything that acting needs. `obs_stats` is None without normalisation."""

    weights: hk.Params
    obs_stats: PyTree
    warming_up: Array


def model(
    spec: EnvSpec, embed: Network, precision: str = "float32", *, squash: bool = True
) -> networks.Model:
    """Creates the policy network.

    Args:
      spec: the env's spec.
      embed: the torso. It is called with None as the action.
      precision: that of the matrix products, as for `networks.model`.
      squash: if False, only the Gaussian's mean is bounded, and its spread does not depend on the
        observation. That suits cloning, since an action on a bound then has a finite density.

    Returns:
      A network from one observation to a distribution over the legal actions.
    """
    space = actions.simplified(spec)

    def policy(obs: Observation) -> Distribution:
        if isinstance(space, actions.UnitBox) and not squash:
            mean = jnp.tanh(networks.dense(embed(obs, None), space.size, 0.01, "policy"))
            log_std = jnp.clip(hk.get_parameter("log_std", mean.shape, init=jnp.zeros), -5, 2)
            return distributions.Gaussian(mean, jnp.exp(log_std), -1.0, 1.0)
        if isinstance(space, actions.UnitBox):
            return networks.squashed_gaussian_head(embed(obs, None), space.size)
        logits = networks.dense(embed(obs, None), space.size, 0.01, "policy")
        return Categorical(logits, space.mask(obs.action_mask))

    return networks.model(spec, policy, precision)


def actors(spec: EnvSpec, model: networks.Model) -> tuple[Actor, Actor]:
    """Creates the two actors of a policy network, whose params are `PolicyParams`.

    Args:
      spec: the env's spec.
      model: the policy network.

    Returns:
      The actor that samples, uniformly during the warm-up, and the one that takes the mode.
    """
    space = actions.simplified(spec)

    def select_action(key: Key, params: PolicyParams, obs: Observation, greedy: bool) -> Array:
        policy = model.apply(params.weights, params.obs_stats, obs)
        return space.decode(policy.action(policy.mode() if greedy else policy.sample(key)))

    return off_policy.actors(
        select_action, lambda key, obs: distributions.uniform_action(key, spec, obs.action_mask)
    )


def predictor(model: networks.Model) -> Predictor:
    """Creates the `Agent.predict` of a policy network, whose params are `PolicyParams`.

    Args:
      model: the policy network.

    Returns:
      A function (params, memory, input) -> `distributions.predictions`.
    """
    return lambda params, memory, inputs: distributions.predictions(
        model.apply(params.weights, params.obs_stats, inputs.obs)
    )


def target_entropy(
    spec: EnvSpec, obs: Observation, per_dimension: Scalar, fraction: Scalar
) -> Array:
    """Computes the entropy that a learned temperature should steer the policy to.

    Args:
      spec: the env's spec.
      obs: one observation, for its action mask.
      per_dimension: for continuous actions, the target for each dimension, scaled to [-1, 1].
      fraction: for discrete actions, the target as a fraction of the largest possible entropy.

    Returns:
      The target entropy, a scalar.
    """
    space = actions.simplified(spec)
    if isinstance(space, actions.UnitBox):
        return jnp.asarray(per_dimension * space.size)
    return fraction * Categorical(jnp.zeros(space.size), space.mask(obs.action_mask)).entropy()
