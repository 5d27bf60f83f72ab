"""gymnax environments."""

from typing import Any, NamedTuple

import dm_env
import gymnax
import jax
import numpy as np
from dm_env import specs
from gymnax.environments import spaces as gymnax_spaces

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Env, EnvSpec, Key, PyTree
from shoal.envs import gymnax_pictures, recipes, timesteps, wrappers


class State(NamedTuple):
    """gymnax's own state, and the parameters that it steps under."""

    inner: PyTree
    params: PyTree


def ids() -> list[str]:
    """The registered ids."""
    return list(gymnax.registered_envs)


def recipe(env_id: str) -> recipes.Recipe:
    """The recipe for a registered id."""
    if env_id == "MNISTBandit-bsuite":
        raise InputError(
            "gymnax:MNISTBandit-bsuite downloads MNIST when it is made. To allow that, return "
            "gymnax.make('MNISTBandit-bsuite') from a function, and use import:MODULE.FUNCTION."
        )
    return recipes.Recipe(
        f"gymnax:{env_id}",
        lambda **arguments: adapt(*gymnax.make(env_id, **arguments)),
        recipes.simple_arguments(type(gymnax.make(env_id)[0])),
        _cartpole_totals if env_id == "CartPole-v1" else None,
    )


def _cartpole_totals(params: dict[str, Any]) -> dict[str, Any]:
    # gymnax stores these apart, so without this, setting `masscart` would do nothing at all.
    return {
        "total_mass": params["masscart"] + params["masspole"],
        "polemass_length": params["masspole"] * params["length"],
    }


def _action_spec(space: Any) -> specs.BoundedArray:
    if isinstance(space, gymnax_spaces.Discrete):
        return specs.DiscreteArray(int(space.n))
    if isinstance(space, gymnax_spaces.Box):
        low, high = np.asarray(space.low), np.asarray(space.high)
        if np.any(low >= high):
            raise InputError(f"The env's actions have no room between the bounds {low} and {high}.")
        dtype = np.float32 if np.issubdtype(space.dtype, np.floating) else np.int32
        return specs.BoundedArray(tuple(np.atleast_1d(space.shape)), dtype, low, high)
    raise InputError(f"gymnax actions must be Discrete or Box, not {type(space).__name__}.")


def adapt(env: Any, params: PyTree = None) -> Env:
    """A gymnax environment as an `Env`."""
    params = env.default_params if params is None else params
    for cls in type(env).__mro__[: -len(gymnax.environments.environment.Environment.__mro__)]:
        if {"step", "reset"} & vars(cls).keys() and not cls.__module__.startswith("gymnax."):
            raise InputError(
                f"{cls.__name__} overrides step or reset, which Shoal does not call, because they "
                "reset by themselves. Put its logic in step_env and reset_env."
            )

    def init(key: Key, params: PyTree) -> tuple[State, dm_env.TimeStep]:
        obs, inner = env.reset_env(key, params)
        return State(inner, params), timesteps.restart(wrappers.observe(obs))

    def step(key: Key, state: State, action: Array) -> tuple[State, dm_env.TimeStep]:
        # `step_env` neither resets nor applies the time limit.
        obs, inner, reward, terminated, _ = env.step_env(key, state.inner, action, state.params)
        truncated = env.is_truncated(inner, state.params)
        timestep = timesteps.transition(reward, wrappers.observe(obs), terminated, truncated)
        return State(inner, state.params), timestep

    def observations() -> tuple[PyTree, PyTree]:
        key, action = jax.random.key(0), spaces.zeros(action_spec)
        state, first = init(key, params)
        return first.observation, step(key, state, action)[1].observation

    action_spec = _action_spec(env.action_space(params))
    widest = jax.tree.map(
        lambda a, b: jax.ShapeDtypeStruct(a.shape, jax.numpy.promote_types(a.dtype, b.dtype)),
        *jax.eval_shape(observations),
    )
    observation = wrappers.specs_of(widest)
    if type(env).__module__.startswith("gymnax.environments.minatar."):
        # Each cell is 0 or 1. As flags they take a bit each in replay, where floats take 32.
        observation = observation._replace(features=specs.Array(widest.features.shape, bool))
    declared = env.observation_space(params)
    if isinstance(declared, gymnax_spaces.Discrete):
        observation = observation._replace(features=specs.DiscreteArray(int(declared.n)))

    def spec_for(params: PyTree) -> EnvSpec:
        limit = getattr(params, "max_steps_in_episode", None)
        if limit is not None and limit < 1:
            raise InputError(f"env.max_steps_in_episode = {limit} must be at least 1.")
        action = _action_spec(env.action_space(params))
        return EnvSpec(observation, action, time_limit=limit and int(np.ceil(limit)))

    render = gymnax_pictures.renderer(env)
    return wrappers.conform(Env(spec_for(params), params, init, step, spec_for, render))
