"""The critics of SAC and of its variants, which differ in their networks and in their targets.

REDQ's targets are the lowest of a few random critics, and DroQ's critics have dropout. TQC's
predict quantiles, and its targets drop the highest. CrossQ's have batch renormalisation, and make
their own targets.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import actions, critics, networks, replay, settings, trees
from shoal.blocks.critics import Critics, Network, PolicyValue
from shoal.blocks.distributions import Categorical, Distribution
from shoal.blocks.errors import InputError
from shoal.blocks.settings import Only, setting, shared, when
from shoal.blocks.types import Array, EnvSpec, Key, Observation, PyTree

__all__ = ["CriticsConfig", "Policy", "SoftCritics", "check", "embedders", "entropy"]

Policy: TypeAlias = Callable[[Observation], Distribution]
"""A function from one observation to the distribution of actions there."""

_QUANTILES = Only(
    "critic_quantiles above 0", lambda config, _: config.critic_quantiles > 0, ("critic_quantiles",)
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CriticsConfig(settings.TorsoConfig):
    """The settings of the networks and of the critics' targets, as a base class for a `Config`."""

    num_critics: int = shared("num_critics", 2)
    critics_in_target: int = setting(
        0, "How many critics, chosen anew for each batch, make its targets; 0 is all.", at_least=0
    )
    actor_value: str = shared("actor_value", "min")
    critic_quantiles: int = setting(
        0, "How many quantiles of the return each critic predicts; with 0, its mean.", at_least=0
    )
    dropped_quantiles: int = setting(
        2,
        "Targets drop this many of the highest quantiles for each critic.",
        at_least=0,
        only=_QUANTILES,
    )
    target_network: bool = setting(
        True, "Without one, a single pass over both observations gives the values and the targets."
    )
    critic_hidden_sizes: tuple[int, ...] = shared("critic_hidden_sizes", ())
    layer_norm: bool = shared("layer_norm", False)
    critic_layer_norm: bool = shared("critic_layer_norm", False)
    critic_dropout: float = setting(
        0.0, "The rate of dropout in the critics.", at_least=0, at_most=0.99
    )
    batch_renorm: bool = setting(False, "Apply batch renormalisation in the actor and the critics.")
    renorm_warmup: int = setting(
        100_000,
        "For this many updates, batch renormalisation is plain batch normalisation.",
        at_least=0,
        only=when("batch_renorm", True),
    )
    precision: str = shared("precision", "float32")


def check(config: CriticsConfig) -> None:
    """Raises `InputError` for settings that do not go together.

    Args:
      config: the settings.
    """
    if config.critics_in_target > config.num_critics:
        raise InputError(
            f"critics_in_target = {config.critics_in_target} is more than num_critics = "
            f"{config.num_critics}."
        )
    if 0 < config.critic_quantiles <= config.dropped_quantiles:
        raise InputError(
            f"dropped_quantiles = {config.dropped_quantiles} would leave none of critic_quantiles "
            f"= {config.critic_quantiles}."
        )
    if config.network.startswith("simba") and (config.critic_dropout or config.batch_renorm):
        raise InputError(
            f"network={config.network} has no critic_dropout or batch_renorm. Turn those off."
        )


def embedders(
    spec: EnvSpec, config: CriticsConfig, network: Network | None = None
) -> tuple[Network, Network]:
    """Selects the torsos.

    Args:
      spec: the env's spec.
      config: the settings of the built-in ones.
      network: the user's own, which replaces both.

    Returns:
      The actor's, and the critics'.
    """
    renorm = {"renorm_warmup": config.renorm_warmup} if config.batch_renorm else {}
    dropout = {"dropout": config.critic_dropout} if config.critic_dropout else {}
    return critics.embedders(spec, config, network, renorm, renorm | dropout)


def entropy(key: Key, policy: Distribution) -> Array:
    """Computes a policy's entropy as `Critics.policy_value` does.

    Args:
      key: a random key.
      policy: the distribution of actions at one observation.

    Returns:
      The entropy of a `Categorical`, or else an estimate from one sample.
    """
    if isinstance(policy, Categorical):
        return policy.entropy()
    return -policy.log_prob(policy.sample(key))


class SoftCritics:
    """`Critics`, with the targets and the actor's objective that some settings describe.

    Args:
      spec: the env's spec. Quantiles, and having no target network, need continuous actions.
      embed: the critics' torso.
      config: the settings.

    Attributes:
      init: as `Critics.init`.
    """

    def __init__(self, spec: EnvSpec, embed: Network, config: CriticsConfig) -> None:
        if not config.target_network:
            actions.UnitBox(spec)
        size, quantiles = config.num_critics, config.critic_quantiles
        self._critics = Critics(spec, embed, size, config.precision, num_outputs=quantiles)
        self._config, self.init = config, self._critics.init

    def _target_value(self, q: Array) -> Array:
        if self._config.critic_quantiles:
            return critics.truncated(q, self._config.dropped_quantiles)
        return q.min(axis=0)

    def _in_target(self, key: Key, members: PyTree) -> PyTree:
        """Selects the critics that make a batch's targets, along the first axis."""
        if not (count := self._config.critics_in_target):
            return members
        key = jax.random.fold_in(key, jnp.uint32(2**31))
        return trees.take(members, jax.random.permutation(key, self._config.num_critics)[:count])

    def _together(self, keys: Key, steps: replay.NStep, policy: Policy) -> tuple[PyTree, Array]:
        """Returns one batch of both observations with their actions, and the next entropies."""

        def act(key: Key, obs: Observation) -> tuple[Array, Array]:
            sample = (found := policy(obs)).sample(key)
            return found.action(sample), -found.log_prob(sample)

        a_t, entropies = jax.vmap(act)(keys, steps.next_obs)
        pairs = (
            (steps.obs, jax.vmap(self._critics.space.encode)(steps.action)),
            (steps.next_obs, a_t),
        )
        return jax.tree.map(lambda *halves: jnp.concatenate(halves), *pairs), entropies

    def bellman(
        self,
        key: Key,
        action_keys: Key,
        weights: hk.Params,
        target: hk.Params,
        obs_stats: PyTree,
        steps: replay.NStep,
        policy: Policy,
    ) -> tuple[Array, PolicyValue]:
        """Computes both sides of the Bellman equation for a batch.

        Args:
          key: a random key, for the choice of critics.
          action_keys: a key for each next action, [B].
          weights: the online critics, in training mode.
          target: the target critics, unless there is no target network.
          obs_stats: the observation statistics.
          steps: the transitions, [B].
          policy: the policy that chooses the next actions.

        Returns:
          Each critic's value of the action taken, [B, K] or [B, K, N]; and the policy's value at
          the next observations, [B].
        """
        over_batch = functools.partial(jax.vmap, axis_name=networks.BATCH)
        values = over_batch(functools.partial(self._critics.values, weights, obs_stats))
        if not self._config.target_network:
            # Apart, each half would be normalised by its own moments, and they would not compare.
            inputs, entropies = self._together(action_keys, steps, policy)
            q, q_t = jnp.split(values(*inputs), 2)
            v_t = jax.vmap(lambda q: self._target_value(self._in_target(key, q)))(q_t)
            return q, PolicyValue(v_t, entropies)
        target = self._in_target(key, target)

        def next_value(key: Key, obs: Observation) -> PolicyValue:
            return self._critics.policy_value(
                key, target, obs_stats, obs, policy(obs), self._target_value
            )

        q = values(steps.obs, jax.vmap(self._critics.space.encode)(steps.action))
        return q, over_batch(next_value)(action_keys, steps.next_obs)

    def for_actor(
        self,
        key: Key,
        weights: hk.Params,
        obs_stats: PyTree,
        obs: Observation,
        policy: Distribution,
    ) -> PolicyValue:
        """Evaluates a policy as its own loss does: by all critics, and by all of their quantiles.

        Args:
          key: a random key.
          weights: the online critics, which get no gradient.
          obs_stats: the observation statistics.
          obs: one observation.
          policy: the distribution of actions there.

        Returns:
          Its value and its entropy.
        """

        def combine(q: Array) -> Array:
            means = q.mean(axis=-1) if self._config.critic_quantiles else q
            return critics.combined(means, self._config.actor_value)

        return self._critics.policy_value(key, weights, obs_stats, obs, policy, combine)

    def update_state(
        self,
        key: Key,
        weights: hk.Params,
        obs_stats: PyTree,
        steps: replay.NStep,
        policy: Policy,
        axis_name: str | None = None,
    ) -> hk.Params:
        """Updates any running statistics, from the inputs that the online critics train on.

        Args:
          key: a random key.
          weights: the online critics.
          obs_stats: the observation statistics.
          steps: the transitions, [B].
          policy: the policy that chooses the next actions.
          axis_name: the axis of the devices that the run's data is split over, or None.

        Returns:
          The weights, with the new statistics.
        """
        obs, taken = steps.obs, steps.action
        if not self._config.target_network:
            (obs, encoded), _ = self._together(jax.random.split(key, len(taken)), steps, policy)
            taken = jax.vmap(self._critics.space.decode)(encoded)
        return self._critics.update_state(key, weights, obs_stats, obs, taken, axis_name)
