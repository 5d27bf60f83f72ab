"""Acting by a search of the env, and the value targets of agents that learn from such searches.

The network is a `planning.model`. Its values are in the units of the scaled rewards that it learns
from, and a search sees them in the env's own.
"""

import functools
from collections.abc import Callable
from typing import Protocol, TypeAlias, TypeVar

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import actions, bootstrap, distributions, networks, returns
from shoal.blocks.distributions import Distribution
from shoal.blocks.errors import InputError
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

__all__ = ["Evaluator", "NetworkParams", "ScaledParams", "actors", "value_targets"]

Evaluator: TypeAlias = Callable[[Observation], tuple[Distribution, Array]]
"""A function from one observation to its prior, and its value in the rewards' units."""

ParamsT = TypeVar("ParamsT", bound="ScaledParams")


class NetworkParams(Protocol):
    """What applying the network needs."""

    @property
    def weights(self) -> hk.Params: ...
    @property
    def obs_stats(self) -> PyTree: ...


class ScaledParams(NetworkParams, Protocol):
    """Those, with the factor that converts the network's values to the rewards' units."""

    @property
    def value_scale(self) -> Array: ...


def _apply(
    model: networks.Recurrent, params: NetworkParams, obs: Observation
) -> tuple[Distribution, Array]:
    return model.step(params.weights, params.obs_stats, (), obs, jnp.array(False))[1]


def actors(
    spec: EnvSpec,
    model: networks.Recurrent,
    search: Callable[[Key, ParamsT, Evaluator, ActorInput, bool], tuple[Array, PyTree]] | None,
) -> tuple[Actor, Actor, Predictor]:
    """Creates actors that search where they have the env's state, and else follow the prior.

    Args:
      spec: the env's spec.
      model: the network.
      search: a function (key, params, evaluator, input, greedy) -> (the env's action, what there is
        to learn from). With None, the prior always acts.

    Returns:
      The actor and the greedy actor, whose extras are (what the search gave, the network's value),
      or None with no search; and the `Agent.predict` of the prior and the value.
    """
    space = actions.simplified(spec)

    def evaluate(params: ParamsT, obs: Observation) -> tuple[Distribution, Array]:
        prior, value = _apply(model, params, obs)
        return prior, params.value_scale * value

    def act(key: Key, params: ParamsT, memory: PyTree, inputs: ActorInput, greedy: bool) -> PyTree:
        prior, value = _apply(model, params, inputs.obs)
        if search is None or inputs.env_state is None:
            sample = prior.mode() if greedy else prior.sample(key)
            return memory, space.decode(prior.action(sample)), None
        action, found = search(key, params, functools.partial(evaluate, params), inputs, greedy)
        return memory, action, (found, value)

    def predict(params: ParamsT, memory: PyTree, inputs: ActorInput) -> dict[str, Array]:
        prior, value = evaluate(params, inputs.obs)
        return distributions.predictions(prior) | {"value": value}

    actor, greedy_actor = (Actor(tuple, functools.partial(act, greedy=g)) for g in (False, True))
    return actor, greedy_actor, predict


def value_targets(
    model: networks.Recurrent,
    params: NetworkParams,
    steps: Transition,
    discount: Scalar,
    lambda_: Scalar,
) -> Array:
    """Computes the lambda returns of a rollout of `actors`.

    Args:
      model: the network.
      params: the weights and the observation statistics that acted.
      steps: the transitions, with scaled rewards, [T, B].
      discount: gamma; may be traced.
      lambda_: the trace decay; may be traced.

    Returns:
      The returns, in the network's units, [T, B].
    """
    if steps.extras is None:
        raise InputError("This agent learns from searches: it needs env_step, and an env in JAX.")
    v_t = bootstrap.next_values(lambda obs: _apply(model, params, obs)[1], steps, steps.extras[1])
    return jax.vmap(returns.lambda_returns, (1, 1, 1, 1, None), 1)(
        steps.reward, discount * steps.discount, steps.last, v_t, lambda_
    )
