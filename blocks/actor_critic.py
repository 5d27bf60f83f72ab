"""What policy-gradient agents share: a network with a policy and a value, its actors and state."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal.blocks import networks, normalization, optimizers, replicas, spaces
from shoal.blocks.distributions import Distribution
from shoal.blocks.errors import InputError
from shoal.blocks.networks.own import check_signature
from shoal.blocks.types import (
    Actor,
    ActorInput,
    Array,
    EnvSpec,
    Key,
    Observation,
    PyTree,
    Scalar,
    Transition,
)

__all__ = ["Network", "PolicyParams", "State", "actor", "init", "model", "scale_rewards", "scorer"]

Network: TypeAlias = Callable[..., tuple[Array, Array]]
"""A Haiku function from (one observation, the number of policy outputs) to (outputs, value).

With memory it takes a third argument, a `networks.Remember`, and calls that once.
"""


class PolicyParams(NamedTuple):
    """All that acting needs. `obs_stats` is None unless observations are normalised."""

    weights: hk.Params
    obs_stats: PyTree


class State(NamedTuple):
    """What such an agent learns."""

    params: PolicyParams
    opt_state: optax.OptState
    return_stats: normalization.ReturnStats


def scorer(
    spec: EnvSpec,
    config: Any,
    num_outputs: int,
    network: Network | None = None,
    *,
    remembers: bool = False,
) -> Callable[..., tuple[Array, Array]]:
    """A Haiku function (observation, any `Remember`) -> (policy outputs [num_outputs], value).

    Args:
      spec: the env's spec.
      config: has `shared_torso`, and any fields of a `Torso`.
      num_outputs: how many logits or means the policy needs.
      network: your own, in place of the torsos and heads. What it takes and gives is checked.
      remembers: whether the network is given the `Remember`.
    """
    body: Network = network or networks.actor_critic(
        networks.Torso.of(spec, config), config.shared_torso
    )
    inputs = ("obs", "num_outputs", "remember")[: 2 + remembers]
    wanted = check_signature(body, inputs, "(outputs, value)")

    def score(obs: Observation, remember: networks.Remember | None = None) -> tuple[Array, Array]:
        given = body(*(obs, num_outputs, remember)[: len(inputs)])
        shapes = jax.tree.map(jnp.shape, given)
        sizes = [x.size for x in jax.tree.leaves(given)]
        if not isinstance(given, tuple | list) or sizes != [num_outputs, 1]:
            raise InputError(f"{wanted}, of shapes ({num_outputs},) and (), but it gave {shapes}.")
        return given[0].ravel(), given[1].reshape(())

    return score


def model(spec: EnvSpec, config: Any, network: Network | None = None) -> networks.Recurrent:
    """A model from an observation to (a distribution over actions, a value).

    Args:
      spec: the env's spec.
      config: has `shared_torso`, `memory`, `memory_size`, `squash_actions`, `initial_std`,
        `normalize_observations`, and any fields of a `Torso`.
      network: your own, in place of the torsos and heads. The mask and the noise follow it.
    """
    spaces.check(spec)
    core = networks.core(config.memory, config.memory_size)
    body = scorer(spec, config, spaces.num_outputs(spec), network, remembers=bool(core))

    def policy_and_value(
        obs: Observation, remember: networks.Remember
    ) -> tuple[Distribution, Array]:
        outputs, value = body(obs, remember)
        policy = networks.policy_head(
            spec,
            outputs,
            obs.action_mask,
            squash=config.squash_actions,
            initial_std=config.initial_std,
        )
        return policy, value

    return networks.recurrent(
        spec, policy_and_value, core, normalized=config.normalize_observations
    )


def actor(model: networks.Recurrent, greedy: bool) -> Actor:
    """The actor of such a model. Its extras are the policy's draw and its log-probability."""

    def act(
        key: Key, params: PolicyParams, memory: PyTree, seen: ActorInput
    ) -> tuple[PyTree, Array, PyTree]:
        memory, (policy, _) = model.step(*params, memory, seen.obs, seen.first)
        draw = policy.mode() if greedy else policy.sample(key)
        return memory, policy.action(draw), (draw, policy.log_prob(draw))

    return Actor(model.blank, act)


def init(
    model: networks.Model | networks.Recurrent,
    spec: EnvSpec,
    config: Any,
    optimizer: optimizers.OptimizerFn,
    axis_name: str | None = None,
) -> Callable[[Key, Any], State]:
    """An `Agent.init` for such a model. `config` has `normalize_observations` and `num_envs`."""

    def start(key: Key, hypers: Any) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        weights = model.init(key, stats)
        sums = normalization.init_returns(replicas.share("num_envs", config.num_envs, axis_name))
        return State(
            PolicyParams(weights, stats), optimizers.init(optimizer, hypers, weights), sums
        )

    return start


def scale_rewards(
    stats: normalization.ReturnStats,
    steps: Transition,
    config: Any,
    discount: Scalar,
    axis_name: str | None = None,
) -> tuple[normalization.ReturnStats, Transition, Array]:
    """The new statistics, and steps [T, B] with their rewards divided by a scale, and that scale.

    The scale is 1 unless `config.normalize_returns`.
    """
    scale = jnp.ones(())
    if config.normalize_returns:
        stats = normalization.update_returns(stats, steps.reward, steps.last, discount, axis_name)
        scale = normalization.return_scale(stats)
    return stats, steps._replace(reward=steps.reward / scale), scale
