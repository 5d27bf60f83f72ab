"""Tiny environments with known answers, for testing agents. They are also named `toy:NAME`.

Their argument `actions` selects the action space: `discrete` (3 actions), `multi_discrete` (two
choices of 3), `joint` (the same, with one mask over the 3 x 3 pairs) or `continuous` (one number
from 0 to 2).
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
from shoal.envs import contract, native, timesteps
from shoal.envs.factories import EnvFactory

__all__ = ["constant", "counter", "masked", "match", "patience"]

ACTION_KINDS = ("discrete", "multi_discrete", "joint", "continuous")


class Params(NamedTuple):
    """The reward of each step, the steps in an episode, and whether the last one terminates."""

    reward: float
    length: int
    terminates: bool


class State(NamedTuple):
    """The steps taken so far, a sample from U(0, 1) for this episode, and the parameters."""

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
    """Builds an env. `outcome` maps a state and a flattened action to (reward, terminated)."""

    def init(key: Key, params: PyTree) -> tuple[State, dm_env.TimeStep]:
        state = State(jnp.int32(0), jax.random.uniform(key), params)
        return state, timesteps.restart(observe(state))

    def step(key: Key, state: State, action: Array) -> tuple[State, dm_env.TimeStep]:
        reward, terminated = outcome(state, jnp.ravel(action))
        state = state._replace(time=state.time + 1)
        truncated = state.time >= getattr(state.params, "length", 1)
        return state, timesteps.transition(reward, observe(state), terminated, truncated)

    _, first = jax.eval_shape(lambda: init(jax.random.key(0), params))
    observation = native.observation_specs(first.observation)
    spec = EnvSpec(observation, _action_spec(actions), joint_mask=actions == "joint")

    def spec_for(params: PyTree) -> EnvSpec:
        return spec._replace(time_limit=max(int(getattr(params, "length", 1)), 1))

    return contract.conform(Env(spec_for(params), params, init, step, spec_for))


def _constant_observation(state: State) -> Observation:
    return Observation(jnp.ones(1))


def _constant_outcome(state: State, action: Array) -> tuple[Array, Array]:
    params = state.params
    return params.reward, params.terminates & (state.time + 1 >= params.length)


def constant(
    actions: str = "discrete", reward: float = 1.0, length: int = 1, terminates: bool = False
) -> Env:
    """Makes an env whose observation and reward never change, to test value estimates.

    By default a time limit ends each episode, so the value is reward / (1 - gamma). With
    `terminates` and a length of 1, the value is `reward`.

    Args:
      actions: the kind of action space. Actions have no effect.
      reward: the reward of every step.
      length: the steps in an episode.
      terminates: whether the last step is a termination, rather than a time limit.

    Returns:
      The env. Its observation has shape [1].
    """
    params = Params(reward, length, terminates)
    return _build(actions, params, _constant_observation, _constant_outcome)


def counter(
    actions: str = "discrete", reward: float = 1.0, length: int = 3, terminates: bool = False
) -> Env:
    """Makes an env like `constant` whose observation identifies the step and the episode.

    Args:
      actions: the kind of action space. Actions have no effect.
      reward: the reward of every step.
      length: the steps in an episode.
      terminates: whether the last step is a termination, rather than a time limit.

    Returns:
      The env. Its observation is a dict of two scalars: `time`, the steps taken so far, and `draw`,
      a sample from U(0, 1) that is new in each episode.
    """

    def observe(state: State) -> Observation:
        return Observation({"time": state.time, "draw": state.draw})

    return _build(actions, Params(reward, length, terminates), observe, _constant_outcome)


def match(actions: str = "discrete") -> Env:
    """Makes a one-step env in which the best action depends on the observation.

    The observation is -1 or 1, and the target action is then 0 or 2. The reward is 1 minus the
    action's mean distance from the target. So the best return is 1, and a policy that ignores the
    observation averages 0.

    Args:
      actions: the kind of action space.

    Returns:
      The env. Its observation has shape [1].
    """

    def side(state: State) -> Array:
        return jnp.where(state.draw < 0.5, -1.0, 1.0)

    def outcome(state: State, action: Array) -> tuple[Array, Array]:
        return 1 - jnp.abs(action - (1 + side(state))).mean(), jnp.array(True)

    return _build(actions, (), lambda state: Observation(side(state)[None]), outcome)


def patience(actions: str = "discrete") -> Env:
    """Makes a one-step env that tests whether an agent bootstraps through time limits.

    An action below 1 waits: it earns 1, and a time limit ends the episode. Any other action earns 2
    and terminates. With gamma above 0.5 waiting is better, since it is worth 1 / (1 - gamma). So a
    correct agent has a return of 1, and one that treats time limits as terminations has 2.

    Args:
      actions: the kind of action space. Only an action's first entry counts.

    Returns:
      The env. Its observation is constant, and has shape [1].
    """

    def outcome(state: State, action: Array) -> tuple[Array, Array]:
        terminated = action[0] >= 1
        return 1.0 + terminated, terminated

    return _build(actions, (), _constant_observation, outcome)


def masked(actions: str = "discrete") -> Env:
    """Makes a one-step env that tests whether an agent obeys the action mask.

    The reward is the mean of the action's entries, or 100 for an illegal action. Half of the
    episodes forbid the choice 2, and only the mask shows which. A joint mask always forbids just
    the pair (2, 2). Either way, the best legal return is 1.5 on average.

    Args:
      actions: the kind of action space, except `continuous`.

    Returns:
      The env. Its features are constant. Its mask has shape [3] for `discrete`, [2, 3] for
      `multi_discrete` and [3, 3] for `joint`.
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
    """Returns the names of the toy envs."""
    return list(_ENVS)


def factory(env_id: str) -> EnvFactory:
    """Returns the factory for a toy env."""
    return EnvFactory(f"toy:{env_id}", _ENVS[env_id], {"actions": "discrete"})
