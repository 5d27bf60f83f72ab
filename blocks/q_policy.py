"""A network of action values, and the epsilon-greedy policy of Q-learning agents."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import haiku as hk
import jax.numpy as jnp

from shoal.blocks import actions, distributions, networks, schedules
from shoal.blocks.types import (
    Actor,
    ActorInput,
    Array,
    Clock,
    EnvSpec,
    Key,
    Observation,
    Predictor,
    PyTree,
    Scalar,
)

__all__ = [
    "EpsilonHypers",
    "ModelSettings",
    "Network",
    "PolicyParams",
    "ScaledParams",
    "actor",
    "choose",
    "epsilon",
    "model",
    "predictions",
    "predictor",
    "value_scale",
]

Network: TypeAlias = Callable[[Observation], Array]
"""A Haiku function from one observation to an embedding, [D]. The agent adds its own head."""


class PolicyParams(NamedTuple):
    """Everything that acting needs. `obs_stats` is None without normalisation."""

    weights: hk.Params
    obs_stats: PyTree
    epsilon: Array


class ScaledParams(NamedTuple):
    """`PolicyParams`, with the scale of the rewards, or the bound of an adaptive support."""

    weights: hk.Params
    obs_stats: PyTree
    epsilon: Array
    value_scale: Array


class ModelSettings(networks.DenseSettings, networks.MemorySettings, Protocol):
    """What `model` reads from an agent's `Config`, besides what `Torso.of` reads."""

    @property
    def normalize_observations(self) -> bool: ...


class EpsilonHypers(Protocol):
    """What `epsilon` reads from an agent's `Hypers`."""

    @property
    def epsilon_start(self) -> Scalar: ...
    @property
    def epsilon_end(self) -> Scalar: ...
    @property
    def epsilon_fraction(self) -> Scalar: ...


def model(
    spec: EnvSpec,
    config: ModelSettings,
    network: Network | None = None,
    *,
    dueling: bool = False,
    precision: str = "float32",
) -> networks.Recurrent:
    """Creates a Q-network, with optional memory, that predicts expected returns.

    Args:
      spec: the env's spec, with discrete actions.
      config: the settings of the torso and of the memory.
      network: your own torso. Any memory comes after it.
      dueling: whether to predict a state value and advantages separately.
      precision: that of the matrix products, as for `networks.model`.

    Returns:
      A network from one observation to a value for each of the env's `actions.Choices`, [A].
    """
    size = actions.Choices(spec).size
    torso = networks.Torso(spec) if network else networks.Torso.of(spec, config)
    embed = networks.embedder(torso, network, "obs")

    def values(obs: Observation, remember: networks.Remember) -> Array:
        vector, parts = networks.Embedding(embed(obs)) if network else torso.embed(obs)
        embedding = networks.Embedding(remember(vector), parts)
        q = networks.action_scores(spec, embedding, size, 0.1, "actions")
        if not dueling:
            return q
        value = networks.dense(embedding.vector, 1, 0.1, "value")
        return networks.dueling_values(value, q, center_first=True)

    core = networks.core_of(config)
    return networks.recurrent(
        spec, values, core, normalized=config.normalize_observations, precision=precision
    )


def epsilon(hypers: EpsilonHypers, clock: Clock) -> Array:
    """Computes the exploration rate, which decays linearly and then stays constant.

    Args:
      hypers: the initial and final rates, and the fraction of training between them.
      clock: the progress of training.

    Returns:
      The probability of a random action.
    """
    progress = clock.progress / hypers.epsilon_fraction
    return schedules.linear(progress, hypers.epsilon_start, hypers.epsilon_end)


def choose(
    key: Key, choices: actions.Choices, q: Array, obs: Observation, epsilon: Array | None
) -> Array:
    """Selects a legal action epsilon-greedily.

    Args:
      key: a random key.
      choices: the env's actions.
      q: the action values, [A].
      obs: the observation, for its action mask.
      epsilon: the probability of a uniformly random legal action, or None to act greedily.

    Returns:
      The action, as the env takes it.
    """
    mask = choices.mask(obs.action_mask)
    if epsilon is None:
        return choices.decode(distributions.epsilon_greedy(q, mask, 0.0).mode())
    return choices.decode(distributions.epsilon_greedy(q, mask, epsilon).sample(key))


def actor(
    model: networks.Recurrent,
    choices: actions.Choices,
    greedy: bool,
    *,
    extras: Callable[[PyTree, Observation, Array], PyTree] = lambda memory, obs, q: (),
) -> Actor:
    """Creates the epsilon-greedy actor of a `model`, whose params are `PolicyParams`.

    Args:
      model: the Q-network.
      choices: the env's actions.
      greedy: whether to always take the best action, as in evaluation.
      extras: (memory before the step, observation, action values [A]) -> what to record in the
        transition's `extras`.

    Returns:
      The actor.
    """

    def act(
        key: Key, params: PolicyParams, memory: PyTree, inputs: ActorInput
    ) -> tuple[PyTree, Array, PyTree]:
        new_memory, q = model.step(
            params.weights, params.obs_stats, memory, inputs.obs, inputs.first
        )
        action = choose(key, choices, q, inputs.obs, None if greedy else params.epsilon)
        return new_memory, action, extras(memory, inputs.obs, q)

    return Actor(model.blank, act)


def value_scale(params: PolicyParams | ScaledParams) -> Scalar:
    """Reads the scale of a policy's values. Acting does not need it.

    Args:
      params: the policy's params.

    Returns:
      Their `value_scale`, or 1 if they have none.
    """
    return params.value_scale if isinstance(params, ScaledParams) else 1.0


def predictions(choices: actions.Choices, q: Array, obs: Observation) -> dict[str, Array]:
    """Names a Q-network's outputs for `Agent.predict`.

    Args:
      choices: the env's actions.
      q: the action values, [A].
      obs: the observation, for its action mask.

    Returns:
      `q_values`, [A], which are -inf for illegal actions, and their maximum as `value`.
    """
    if (mask := choices.mask(obs.action_mask)) is not None:
        q = jnp.where(mask, q, -jnp.inf)
    return {"q_values": q, "value": q.max()}


def predictor(
    model: networks.Recurrent,
    choices: actions.Choices,
    to_returns: Callable[[Array], Array] = lambda q: q,
) -> Predictor:
    """Creates the `Agent.predict` of a `model`, whose params are `PolicyParams` or `ScaledParams`.

    Args:
      model: the Q-network.
      choices: the env's actions.
      to_returns: undoes any rescaling of the network's outputs.

    Returns:
      A function (params, memory, input) -> `predictions`.
    """

    def predict(params: PolicyParams, memory: PyTree, inputs: ActorInput) -> dict[str, Array]:
        _, q = model.step(params.weights, params.obs_stats, memory, inputs.obs, inputs.first)
        return predictions(choices, value_scale(params) * to_returns(q), inputs.obs)

    return predict
