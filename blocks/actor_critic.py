"""The network, actors, state and reward scaling that on-policy actor-critic agents share."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal.blocks import (
    bootstrap,
    distributions,
    networks,
    normalization,
    optimizers,
    replicas,
    spaces,
)
from shoal.blocks.distributions import Distribution
from shoal.blocks.errors import InputError
from shoal.blocks.networks import custom
from shoal.blocks.types import (
    Actor,
    ActorInput,
    Array,
    EnvSpec,
    Key,
    Observation,
    Predictor,
    PyTree,
    Scalar,
    Transition,
)

__all__ = [
    "ModelSettings",
    "Network",
    "NormalizationSettings",
    "PolicyParams",
    "ScaledParams",
    "ScorerSettings",
    "State",
    "actor",
    "init",
    "model",
    "next_values",
    "policy",
    "predictor",
    "scale_rewards",
    "scorer",
    "value_scale",
]

Network: TypeAlias = Callable[..., tuple[Array, Array]]
"""A Haiku function from (one observation, the number of policy outputs) to (outputs, value).

With memory it takes a third argument, a `networks.Remember`, which it must call once.
"""


class PolicyParams(NamedTuple):
    """Everything that acting needs. `obs_stats` is None without normalisation."""

    weights: hk.Params
    obs_stats: PyTree


class ScaledParams(NamedTuple):
    """`PolicyParams`, with the factor that turns the network's values back into returns."""

    weights: hk.Params
    obs_stats: PyTree
    value_scale: Array


class State(NamedTuple):
    """An on-policy actor-critic agent's state."""

    params: PolicyParams
    opt_state: optax.OptState
    return_stats: normalization.ReturnStats


class ScorerSettings(networks.DenseSettings, Protocol):
    """What `scorer` reads from an agent's `Config`, besides what `Torso.of` reads."""

    @property
    def shared_torso(self) -> bool: ...


class ModelSettings(ScorerSettings, networks.MemorySettings, Protocol):
    """What `model` reads from an agent's `Config`."""

    @property
    def squash_actions(self) -> bool: ...
    @property
    def initial_std(self) -> float: ...
    @property
    def normalize_observations(self) -> bool: ...


class NormalizationSettings(Protocol):
    """What `init` and `scale_rewards` read from an agent's `Config`."""

    @property
    def num_envs(self) -> int: ...
    @property
    def normalize_observations(self) -> bool: ...
    @property
    def normalize_returns(self) -> bool: ...


def scorer(
    spec: EnvSpec,
    config: ScorerSettings,
    num_outputs: int,
    network: Network | None = None,
    *,
    remembers: bool = False,
) -> Callable[..., tuple[Array, Array]]:
    """Creates the layers from an observation to raw policy outputs and a value.

    Args:
      spec: the env's spec.
      config: the settings of the torso, and whether the policy and the value share it.
      num_outputs: the number of logits or means that the policy needs.
      network: your own network, which replaces the torsos and heads. Its signature and the shapes
        of its outputs are checked.
      remembers: whether to pass the `Remember` on to the network.

    Returns:
      A Haiku function (observation, optional `Remember`) -> (outputs [num_outputs], scalar value).
    """
    # With features for the critic alone, each of two copies of the network has one head in use.
    shared = config.shared_torso or bool(spec.critic_only)
    inputs = ("obs", "num_outputs", "remember")[: 2 + remembers]
    body, expected = custom.checked(
        network or networks.actor_critic(networks.Torso.of(spec, config), shared),
        inputs,
        "(outputs, value)",
    )

    def score(obs: Observation, remember: networks.Remember | None = None) -> tuple[Array, Array]:
        result = body(*(obs, num_outputs, remember)[: len(inputs)])
        shapes = jax.tree.map(jnp.shape, result)
        sizes = [x.size for x in jax.tree.leaves(result)]
        if not isinstance(result, tuple | list) or sizes != [num_outputs, 1]:
            raise InputError(
                f"{expected}, of shapes ({num_outputs},) and (), but it returned {shapes}."
            )
        return result[0].ravel(), result[1].reshape(())

    return score


def model(
    spec: EnvSpec,
    config: ModelSettings,
    network: Network | None = None,
    *,
    precision: str = "float32",
) -> networks.Recurrent:
    """Creates an actor-critic network, with optional memory, for any kind of actions.

    Args:
      spec: the env's spec.
      config: the settings of the torso, the memory and the action distribution.
      network: your own network, which replaces the torsos and heads. The action mask and the
        action noise are applied to its outputs.
      precision: that of the matrix products, as for `networks.model`.

    Returns:
      A network from one observation to (a distribution over actions, a scalar value).
    """
    spaces.check(spec)
    core = networks.core_of(config)
    body = scorer(spec, config, spaces.num_outputs(spec), network, remembers=bool(core))

    def policy_and_value(
        obs: Observation, remember: networks.Remember
    ) -> tuple[Distribution, Array]:
        outputs, value = body(obs, remember)
        policy = networks.policy_head(
            spec,
            outputs,
            obs.action_mask,
            squash=config.squash_actions and spaces.is_bounded_box(spec),
            initial_std=config.initial_std,
        )
        return policy, value

    return networks.asymmetric(
        spec, policy_and_value, core, normalized=config.normalize_observations, precision=precision
    )


def actor(model: networks.Recurrent, greedy: bool, *, with_values: bool = False) -> Actor:
    """Creates the actor of a `model`, whose params are `PolicyParams` or `ScaledParams`.

    Args:
      model: the actor-critic network.
      greedy: whether to take the policy's mode, as in evaluation, instead of sampling from it.
      with_values: whether to record what `bootstrap.next_values` needs.

    Returns:
      The actor. Its extras are (the policy's raw sample, that sample's log-probability), and
      `with_values` also the observation's value and the memory after the step.
    """

    def act(
        key: Key, params: PolicyParams, memory: PyTree, inputs: ActorInput
    ) -> tuple[PyTree, Array, PyTree]:
        memory, (policy, value) = model.step(
            params.weights, params.obs_stats, memory, inputs.obs, inputs.first
        )
        sample = policy.mode() if greedy else policy.sample(key)
        extras = sample, policy.log_prob(sample), *((value, memory) if with_values else ())
        return memory, policy.action(sample), extras

    return Actor(model.blank, act)


def policy(state: State, config: NormalizationSettings) -> PolicyParams | ScaledParams:
    """Selects what `Agent.policy` returns.

    Args:
      state: the agent's state.
      config: whether returns are normalised.

    Returns:
      The state's params, with the scale of returns if they are normalised.
    """
    if not config.normalize_returns:
        return state.params
    return ScaledParams(*state.params, normalization.return_scale(state.return_stats))


def predictor(model: networks.Recurrent) -> Predictor:
    """Creates the `Agent.predict` of a `model`, whose params are the result of `policy`.

    Args:
      model: the actor-critic network.

    Returns:
      A function (params, memory, input) -> `distributions.predictions`, and the `value` in the
      units of the env's rewards.
    """

    def predict(params: PyTree, memory: PyTree, inputs: ActorInput) -> dict[str, Array]:
        _, (choice, value) = model.step(
            params.weights, params.obs_stats, memory, inputs.obs, inputs.first
        )
        scale = params.value_scale if isinstance(params, ScaledParams) else 1.0
        return distributions.predictions(choice) | {"value": scale * value}

    return predict


def next_values(
    model: networks.Recurrent,
    params: PolicyParams,
    steps: Transition,
    values: Array,
    memories: PyTree,
) -> Array:
    """Computes the values of a rollout's next observations, as `bootstrap.next_values` does.

    Args:
      model: the actor-critic network.
      params: its weights and observation statistics.
      steps: the rollout's transitions, [T, B].
      values: the value of each step's observation, [T, B].
      memories: the memory after each step, [T, B].

    Returns:
      The values, [T, B].
    """

    def value(next_obs: Observation, memory: PyTree) -> Array:
        return model.step(*params, memory, next_obs, jnp.array(False))[1][1]

    return bootstrap.next_values(value, steps, values, memories)


def init(
    model: networks.Model | networks.Recurrent,
    spec: EnvSpec,
    config: NormalizationSettings,
    optimizer: optimizers.OptimizerFn,
    axis_name: str | None = None,
) -> Callable[[Key, optimizers.OptimizerHypers], State]:
    """Creates the `Agent.init` of an actor-critic agent.

    Args:
      model: the network.
      spec: the env's spec.
      config: the number of envs, and whether observations are normalised.
      optimizer: a function from the learning rate to an optimiser.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      A function (key, hypers) -> the initial `State`.
    """

    def init_state(key: Key, hypers: optimizers.OptimizerHypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        weights = model.init(key, stats)
        num_envs = replicas.share("num_envs", config.num_envs, axis_name)
        opt_state = optimizers.init(optimizer, hypers, weights)
        return State(PolicyParams(weights, stats), opt_state, normalization.init_returns(num_envs))

    return init_state


def value_scale(stats: normalization.ReturnStats, config: NormalizationSettings) -> Scalar:
    """Computes the factor from the network's values to the units of the env's rewards.

    Args:
      stats: the running statistics of returns.
      config: whether returns are normalised.

    Returns:
      What `scale_rewards` divides by, which is 1 if they are not.
    """
    return normalization.return_scale(stats) if config.normalize_returns else 1.0


def scale_rewards(
    stats: normalization.ReturnStats,
    steps: Transition,
    config: NormalizationSettings,
    discount: Scalar,
    axis_name: str | None = None,
) -> tuple[normalization.ReturnStats, Transition, Array]:
    """Divides a rollout's rewards by the running root mean square of the discounted returns.

    Args:
      stats: the running statistics of returns.
      steps: the rollout's transitions, [T, B].
      config: whether returns are normalised. If not, the scale is 1.
      discount: gamma.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The updated statistics, the transitions with scaled rewards [T, B], and the scale.
    """
    scale = jnp.ones(())
    if config.normalize_returns:
        stats = normalization.update_returns(stats, steps.reward, steps.last, discount, axis_name)
        scale = normalization.return_scale(stats)
    return stats, steps._replace(reward=steps.reward / scale), scale
