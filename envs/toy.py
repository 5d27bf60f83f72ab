"""Tiny environments with known answers, for testing agents. They are also named `toy:NAME`.

Those that take `actions` come in every kind of action space: `discrete`, `multi_discrete`, `joint`
(multi-discrete, under one mask) and `continuous`.
"""

from collections.abc import Callable
from typing import NamedTuple

import dm_env
import jax
import jax.numpy as jnp
import numpy as np
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Array, Env, EnvSpec, Key, Observation, PyTree
from shoal.envs import contract, factories, native, timesteps

__all__ = ["constant", "counter", "masked", "match", "patience"]

ACTION_KINDS = ("discrete", "multi_discrete", "joint", "continuous")


class Params(NamedTuple):
    """The reward of each step, the steps in an episode, and whether the last one terminates."""

    reward: float
    length: int
    terminates: bool


class State(NamedTuple):
    """The steps taken so far, and a number drawn from U(0, 1) when the episode began."""

    time: Array
    draw: Array
    params: PyTree


def _action_spec(actions: str) -> specs.BoundedArray:
    if actions not in ACTION_KINDS:
        raise InputError(f"actions cannot be {actions!r}. {did_you_mean(actions, ACTION_KINDS)}")
    if actions == "continuous":
        return specs.BoundedArray((1,), np.float32, 0.0, 2.0)
    return specs.DiscreteArray(3) if actions == "discrete" else spaces.multi_discrete((3, 3))


def _build(
    actions: str,
    params: PyTree,
    observe: Callable[[State], Observation],
    outcome: Callable[[State, Array], tuple[Array, Array]],
) -> Env:
    """An env from what it shows, and from (reward, terminated) for an action given as a vector."""

    def init(key: Key, params: PyTree) -> tuple[State, dm_env.TimeStep]:
        state = State(jnp.int32(0), jax.random.uniform(key), params)
        return state, timesteps.restart(observe(state))

    def step(key: Key, state: State, action: Array) -> tuple[State, dm_env.TimeStep]:
        reward, terminated = outcome(state, jnp.ravel(action))
        state = state._replace(time=state.time + 1)
        timed_out = state.time >= getattr(state.params, "length", 1)
        return state, timesteps.transition(reward, observe(state), terminated, timed_out)

    _, first = jax.eval_shape(lambda: init(jax.random.key(0), params))
    spec = EnvSpec(
        native.observation_specs(first.observation), _action_spec(actions), actions == "joint"
    )

    def spec_for(params: PyTree) -> EnvSpec:
        return spec._replace(time_limit=max(int(getattr(params, "length", 1)), 1))

    return contract.conform(Env(spec_for(params), params, init, step, spec_for))


def _blank(state: State) -> Observation:
    return Observation(jnp.ones(1))


def _steady(state: State, action: Array) -> tuple[Array, Array]:
    params = state.params
    return params.reward, params.terminates & (state.time + 1 >= params.length)


def constant(
    actions: str = "discrete", reward: float = 1.0, length: int = 1, terminates: bool = False
) -> Env:
    """Pays `reward` for `length` steps, whatever is done, and always looks the same.

    Its value is reward / (1 - gamma), since a time limit ends it. With `terminates`, and a length
    of 1, its value is `reward`.
    """
    return _build(actions, Params(reward, length, terminates), _blank, _steady)


def counter(
    actions: str = "discrete", reward: float = 1.0, length: int = 3, terminates: bool = False
) -> Env:
    """Like `constant`, but it shows `time`, the steps so far, and `draw`, new in each episode."""

    def observe(state: State) -> Observation:
        return Observation({"time": state.time, "draw": state.draw})

    return _build(actions, Params(reward, length, terminates), observe, _steady)


def match(actions: str = "discrete") -> Env:
    """Shows -1 or 1 for one step, and pays 1 less the action's mean distance from 0 or 2.

    The best return is 1. A policy that ignores what it is shown gets 0.
    """

    def side(state: State) -> Array:
        return jnp.where(state.draw < 0.5, -1.0, 1.0)

    def outcome(state: State, action: Array) -> tuple[Array, Array]:
        return 1 - jnp.abs(action - (1 + side(state))).mean(), jnp.array(True)

    return _build(actions, (), lambda state: Observation(side(state)[None]), outcome)


def patience(actions: str = "discrete") -> Env:
    """Actions below 1 pay 1 and wait; others pay 2 and terminate. A time limit falls on every step.

    With gamma above 0.5 waiting is better, being worth 1 / (1 - gamma). An agent that takes time
    limits for terminations cashes in instead. So here the *right* return is 1, and 2 is a fault.
    """

    def outcome(state: State, action: Array) -> tuple[Array, Array]:
        cashed = action[0] >= 1
        return 1.0 + cashed, cashed

    return _build(actions, (), _blank, outcome)


def masked(actions: str = "discrete") -> Env:
    """Pays the mean of its choices for one step, or 100 if the mask forbids them.

    Half of the episodes forbid the choice 2, and only the mask shows which. A joint mask forbids
    just the pair (2, 2), always. So the best legal return is 1.5 on average.
    """
    if actions == "continuous":
        raise InputError("toy:masked has no continuous form: continuous actions have no mask.")

    def mask(state: State) -> Array:
        if actions == "joint":
            return jnp.ones((3, 3), bool).at[2, 2].set(False)
        row = jnp.array([True, True, state.draw < 0.5])
        return row if actions == "discrete" else jnp.stack([row, row])

    def outcome(state: State, action: Array) -> tuple[Array, Array]:
        index = (jnp.arange(2), action) if actions == "multi_discrete" else tuple(action)
        return jnp.where(mask(state)[index].all(), action.mean(), 100.0), jnp.array(True)

    return _build(actions, (), lambda state: Observation(jnp.ones(1), mask(state)), outcome)


_ENVS: dict[str, Callable[..., Env]] = {
    build.__name__: build for build in (constant, counter, match, patience, masked)
}


def ids() -> list[str]:
    """The names of the toy envs."""
    return list(_ENVS)


def factory(env_id: str) -> factories.EnvFactory:
    """The factory for one of them."""
    return factories.EnvFactory(f"toy:{env_id}", _ENVS[env_id], {"actions": "discrete"})
