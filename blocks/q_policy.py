"""What Q-learning agents share: a network of action values, and epsilon-greedy acting on them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import haiku as hk

from shoal.blocks import actions, distributions, networks, schedules
from shoal.blocks.types import Actor, ActorInput, Array, Clock, EnvSpec, Key, Observation, PyTree

__all__ = ["Network", "PolicyParams", "actor", "choose", "epsilon", "model"]

Network: TypeAlias = Callable[[Observation], Array]
"""A Haiku function from one observation to a vector, on which the agent puts its head."""


class PolicyParams(NamedTuple):
    """All that acting needs. `obs_stats` is None unless observations are normalised."""

    weights: hk.Params
    obs_stats: PyTree
    epsilon: Array


def model(
    spec: EnvSpec, config: Any, network: Network | None = None, *, dueling: bool = False
) -> networks.Recurrent:
    """A model from an observation to a value for each of its `actions.Choices`.

    Args:
      spec: the env's spec.
      config: has `memory`, `memory_size`, `normalize_observations`, and any fields of a `Torso`.
      network: your own, in place of the torso. Any memory comes after it.
      dueling: whether they are the state's value plus advantages of mean 0.
    """
    size, torso = actions.Choices(spec).size, networks.Torso.of(spec, config)
    own = networks.embedder(torso, network, "obs")

    def values(obs: Observation, remember: networks.Remember) -> Array:
        vector, parts = networks.Embedding(own(obs)) if network else torso.embed(obs)
        embedding = networks.Embedding(remember(vector), parts)
        q = networks.action_scores(spec, embedding, size, 0.1, "actions")
        return q - q.mean() + networks.dense(embedding.vector, 1, 0.1, "value") if dueling else q

    core = networks.core(config.memory, config.memory_size)
    return networks.recurrent(spec, values, core, normalized=config.normalize_observations)


def epsilon(hypers: Any, clock: Clock) -> Array:
    """The chance of a random action, by `epsilon_start`, `epsilon_end` and `epsilon_fraction`."""
    fallen = clock.progress / hypers.epsilon_fraction
    return schedules.linear(fallen, hypers.epsilon_start, hypers.epsilon_end)


def choose(
    key: Key, choices: actions.Choices, q: Array, obs: Observation, epsilon: Array | None
) -> Array:
    """The env's action: the best legal one, or with probability `epsilon` any legal one."""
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
    """The actor of such a model. `extras` gets its memory before the step, what it saw, and q."""

    def act(
        key: Key, params: PolicyParams, memory: PyTree, seen: ActorInput
    ) -> tuple[PyTree, Array, PyTree]:
        later, q = model.step(params.weights, params.obs_stats, memory, seen.obs, seen.first)
        action = choose(key, choices, q, seen.obs, None if greedy else params.epsilon)
        return later, action, extras(memory, seen.obs, q)

    return Actor(model.blank, act)
