"""What policy-gradient agents share: a network with a policy and a value, and its actors."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import haiku as hk

from shoal.blocks import networks, spaces
from shoal.blocks.distributions import Distribution
from shoal.blocks.types import Actor, ActorInput, Array, EnvSpec, Key, Observation, PyTree

__all__ = ["Network", "PolicyParams", "actor", "model"]

Network: TypeAlias = Callable[[Observation, int], tuple[Array, Array]]
"""A Haiku function from (one observation, the number of policy outputs) to (outputs, value)."""


class PolicyParams(NamedTuple):
    """All that acting needs. `obs_stats` is None unless observations are normalised."""

    weights: hk.Params
    obs_stats: PyTree


def model(spec: EnvSpec, config: Any, network: Network | None = None) -> networks.Model:
    """A model from an observation to (a distribution over actions, a value).

    Args:
      spec: the env's spec.
      config: has `shared_torso`, `squash_actions`, `initial_std`, and any fields of a `Torso`.
      network: your own, in place of the torsos and heads. The mask and the noise follow it.
    """
    spaces.check(spec)
    body = network or networks.actor_critic(networks.Torso.of(spec, config), config.shared_torso)

    def policy_and_value(obs: Observation) -> tuple[Distribution, Array]:
        outputs, value = body(obs, spaces.num_outputs(spec))
        policy = networks.policy_head(
            spec,
            outputs,
            obs.action_mask,
            squash=config.squash_actions,
            initial_std=config.initial_std,
        )
        return policy, value.reshape(())

    return networks.model(spec, policy_and_value)


def actor(of: networks.Model, greedy: bool) -> Actor:
    """The actor of such a model. Its extras are the policy's draw and its log-probability."""

    def act(
        key: Key, params: PolicyParams, memory: PyTree, seen: ActorInput
    ) -> tuple[PyTree, Array, PyTree]:
        policy, _ = of.apply(*params, seen.obs)
        draw = policy.mode() if greedy else policy.sample(key)
        return memory, policy.action(draw), (draw, policy.log_prob(draw))

    return Actor(tuple, act)
