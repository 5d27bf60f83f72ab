"""An ensemble of action-value critics, for off-policy actor-critic agents such as SAC and TD3."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import action_values, actions, networks, spaces, trees
from shoal.blocks.distributions import Categorical, Distribution
from shoal.blocks.types import Array, EnvSpec, Key, Observation, PyTree

__all__ = [
    "Critics",
    "Network",
    "PolicyValue",
    "TorsoSettings",
    "combined",
    "embedders",
    "truncated",
]

Network: TypeAlias = Callable[[Observation, Array | None], Array]
"""A Haiku function from one observation and an action to an embedding, [D].

The action is a vector in [-1, 1] for a critic of continuous actions. It is None for the actor, and
for a critic of discrete actions. The agent adds a linear layer to the embedding.
"""


class PolicyValue(NamedTuple):
    """The two terms of a soft state value, V(s) = value + temperature * entropy.

    Attributes:
      value: E[min_i Q_i(s, a)] for a ~ pi(s), unless the critics are combined in another way.
      entropy: the entropy of pi(s).
    """

    value: Array
    entropy: Array


class TorsoSettings(networks.TorsoSettings, Protocol):
    """What `embedders` reads from an agent's `Config`."""

    @property
    def critic_hidden_sizes(self) -> Sequence[int]: ...
    @property
    def layer_norm(self) -> bool: ...
    @property
    def critic_layer_norm(self) -> bool: ...


def embedders(
    spec: EnvSpec,
    config: TorsoSettings,
    network: Network | None = None,
    actor_options: Mapping[str, Any] | None = None,
    critic_options: Mapping[str, Any] | None = None,
) -> tuple[Network, Network]:
    """Selects the torsos of an actor and of its critics.

    Args:
      spec: the env's spec.
      config: the settings of the built-in ones.
      network: the user's own, which replaces both.
      actor_options: more keywords for the actor's `networks.embedder`.
      critic_options: the same for the critics'.

    Returns:
      The actor's, and the critics'.
    """
    torso = networks.Torso.of(spec, config)
    of_critics = dataclasses.replace(
        torso,
        hidden_sizes=tuple(config.critic_hidden_sizes or config.hidden_sizes),
        layer_norm=config.layer_norm or config.critic_layer_norm,
    )
    return (
        networks.embedder(torso, network, "obs", "action", **actor_options or {}),
        networks.embedder(of_critics, network, "obs", "action", **critic_options or {}),
    )


def combined(q: Array, how: str) -> Array:
    """Combines the critics' values into the one that an actor climbs.

    Args:
      q: each critic's, [K, ...].
      how: "min", "mean" or "first".

    Returns:
      The value, [...].
    """
    if how == "first":
        return q[0]
    return q.min(axis=0) if how == "min" else q.mean(axis=0)


def truncated(quantiles: Array, dropped: int) -> Array:
    """Pools the critics' quantiles, and drops the highest, which makes targets less optimistic.

    See "Controlling Overestimation Bias with Truncated Mixture of Continuous Distributional
    Quantile Critics" (Kuznetsov et al., 2020).

    Args:
      quantiles: each critic's, [K, N].
      dropped: how many to drop for each critic. They are the pool's highest, whoever's they are.

    Returns:
      The rest, in order, [K * (N - dropped)].
    """
    return jnp.sort(quantiles.ravel())[: quantiles.size - dropped * len(quantiles)]


def _lowest(q: Array) -> Array:
    return q.min(axis=0)


class Critics:
    """K independently initialised Q-functions, for one example.

    A critic of continuous actions takes the action as an input. A critic of discrete actions
    predicts a value for every action. `obs_stats` is None without normalisation.

    Args:
      spec: the env's spec.
      embed: the torso. Each critic gets a copy with its own weights.
      size: the number of critics, K.
      precision: that of the matrix products, as for `networks.model`.
      num_outputs: if above 0, each value is that many quantiles or logits of the return, on a last
        axis. That needs continuous actions.

    Attributes:
      space: the env's actions, which converts them to and from the form that the critics take.
    """

    def __init__(
        self,
        spec: EnvSpec,
        embed: Network,
        size: int,
        precision: str = "float32",
        *,
        num_outputs: int = 0,
    ) -> None:
        self._continuous = spaces.is_continuous(spec)
        self.space = actions.UnitBox(spec) if num_outputs else actions.simplified(spec)

        def critic(obs: Observation, action: Array | None) -> Array:
            if num_outputs:
                return networks.dense(embed(obs, action), num_outputs, 0.1, "value")
            if self._continuous:
                return networks.dense(embed(obs, action), 1, 0.1, "value")[0]
            return networks.dense(embed(obs, None), self.space.size, 0.1, "value")

        self._single = networks.model(spec, critic, precision, critic=True)
        self._ensemble = networks.ensemble(self._single, size)

    def init(self, key: Key, obs_stats: PyTree) -> hk.Params:
        """Initialises the critics.

        Args:
          key: a random key.
          obs_stats: the observation statistics.

        Returns:
          The weights, with a leading axis [K].
        """
        action = jnp.zeros(self.space.size) if self._continuous else None
        return self._ensemble.init(key, obs_stats, action)

    def values(
        self, weights: hk.Params, obs_stats: PyTree, obs: Observation, action: Array
    ) -> Array:
        """Computes Q_i(s, a) for every critic.

        Args:
          weights: the online or the target weights, [K].
          obs_stats: the observation statistics.
          obs: the observation.
          action: the action, as `space.encode` returns it.

        Returns:
          The values, [K].
        """
        if self._continuous:
            return self._ensemble.apply(weights, obs_stats, obs, action)
        return action_values.chosen(self._ensemble.apply(weights, obs_stats, obs, None).T, action)

    def update_state(
        self,
        key: Key,
        weights: hk.Params,
        obs_stats: PyTree,
        obs: Observation,
        actions: Array,
        axis_name: str | None = None,
    ) -> hk.Params:
        """Updates any running statistics of the critics from a batch.

        Args:
          key: a random key.
          weights: the online weights, [K].
          obs_stats: the observation statistics.
          obs: the observations, [N].
          actions: the env's actions, [N].
          axis_name: the axis of the devices that the run's data is split over, or None.

        Returns:
          The weights, with the new statistics.
        """
        encoded = jax.vmap(self.space.encode)(actions) if self._continuous else None
        return self._ensemble.update_state(
            key, weights, obs_stats, obs, encoded, axis_name=axis_name
        )

    def first_value(
        self, weights: hk.Params, obs_stats: PyTree, obs: Observation, action: Array
    ) -> Array:
        """Computes Q_1(s, a), without running the other critics.

        Args:
          weights: the weights of all the critics, [K].
          obs_stats: the observation statistics.
          obs: the observation.
          action: the action, as `space.encode` returns it.

        Returns:
          The first critic's value, a scalar.
        """
        q = self._single.apply(trees.take(weights, 0), obs_stats, obs, action)
        return q if self._continuous else action_values.chosen(q, action)

    def policy_value(
        self,
        key: Key,
        weights: hk.Params,
        obs_stats: PyTree,
        obs: Observation,
        policy: Distribution,
        combine: Callable[[Array], Array] = _lowest,
    ) -> PolicyValue:
        """Evaluates a policy at one observation. Gradients reach the policy, but not the critics.

        The result is exact for discrete actions. For continuous ones it is an estimate from one
        reparameterised sample.

        Args:
          key: the random key for that sample.
          weights: the online or the target weights, [K].
          obs_stats: the observation statistics.
          obs: the observation.
          policy: a `Categorical` over `space`, or a distribution over vectors in [-1, 1].
          combine: from the critics' values [K, ...] to one. By default, the lowest.

        Returns:
          The policy's expected value under the combined critics, and its entropy.
        """
        weights = jax.lax.stop_gradient(weights)
        if isinstance(policy, Categorical):
            q = combine(self._ensemble.apply(weights, obs_stats, obs, None))
            return PolicyValue(jnp.sum(policy.probs() * q), policy.entropy())
        sample = policy.sample(key)
        q = self.values(weights, obs_stats, obs, policy.action(sample))
        return PolicyValue(combine(q), -policy.log_prob(sample))
