"""Converts envs with gymnax's interface to `Env`s."""

from typing import Any, NamedTuple

import dm_env
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from dm_env import specs
from gymnax.environments.classic_control import cartpole

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Env, EnvSpec, Key, PyTree
from shoal.envs import contract, factories, native, parameters, timesteps
from shoal.envs.suites import gym_spaces
from shoal.envs.suites.gymnax import rendering, stepping


class State(NamedTuple):
    """gymnax's own state, the parameters, and the step count if gymnax's state has none."""

    inner: PyTree
    params: PyTree
    time: Any = None


def ids() -> list[str]:
    """Returns the registered ids."""
    return list(gymnax.registered_envs)


def factory(env_id: str) -> factories.EnvFactory:
    """Returns the factory for a registered id."""
    if env_id == "MNISTBandit-bsuite":
        raise InputError(
            "gymnax:MNISTBandit-bsuite downloads MNIST when it is made. To allow that, return "
            "gymnax.make('MNISTBandit-bsuite') from a function, and use import:MODULE.FUNCTION."
        )
    return factories.EnvFactory(
        f"gymnax:{env_id}",
        lambda **arguments: adapt(*gymnax.make(env_id, **arguments)),
        factories.settable_arguments(type(gymnax.make(env_id)[0])),
    )


def _cartpole_totals(params: dict[str, Any], changed: set[str]) -> dict[str, Any]:
    # gymnax stores these separately, so without this, setting `masscart` would have no effect.
    if not changed & {"masscart", "masspole", "length"}:
        return {}
    return {
        "total_mass": params["masscart"] + params["masspole"],
        "polemass_length": params["masspole"] * params["length"],
    }


def _action_spec(space: Any) -> specs.BoundedArray:
    kind = gym_spaces.space_kind(space)
    if kind == "Discrete":
        return specs.DiscreteArray(int(space.n))
    if kind == "Box":
        low, high = np.asarray(space.low), np.asarray(space.high)
        if np.any(low >= high):
            raise InputError(f"The env's actions have no room between the bounds {low} and {high}.")
        dtype = np.float32 if np.issubdtype(space.dtype, np.floating) else np.int32
        return specs.BoundedArray(tuple(np.atleast_1d(space.shape)), dtype, low, high)
    raise InputError(f"gymnax actions must be Discrete or Box, not {type(space).__name__}.")


def _refine_specs(traced: PyTree, space: Any) -> PyTree:
    """Marks traced specs as labels or pixels, wherever the env's declared space agrees."""
    kind = gym_spaces.space_kind(space)
    if isinstance(traced, dict) and kind == "Dict":
        return {name: _refine_specs(part, space.spaces.get(name)) for name, part in traced.items()}
    if isinstance(traced, tuple) and kind == "Tuple" and len(traced) == len(space.spaces):
        return tuple(map(_refine_specs, traced, space.spaces))
    if not isinstance(traced, specs.Array):
        return traced
    if kind == "Discrete" and traced.shape == () and traced.dtype.kind in "iu":
        return specs.DiscreteArray(int(space.n))
    if kind == "Discrete" and traced.shape == (1,) and traced.dtype.kind in "iu":
        return spaces.labelled(traced.shape, traced.dtype, 0, space.n - 1)
    if kind == "Box" and traced.dtype == np.uint8 and np.all(np.asarray(space.high) == 255):
        return specs.BoundedArray(traced.shape, np.uint8, 0, 255)
    return traced


def adapt(env: Any, params: PyTree = None) -> Env:
    """Converts an env with the interface of any version of gymnax, in any wrappers, to an `Env`."""
    params = getattr(env, "default_params", None) if params is None else params
    action_spec = _action_spec(env.action_space(params))
    stepper = stepping.make_stepper(env, params, action_spec)

    def init(key: Key, params: PyTree) -> tuple[State, dm_env.TimeStep]:
        obs, inner = stepper.reset(key, params)
        state = State(inner, params, 0 if stepper.needs_step_count else None)
        return state, timesteps.restart(native.to_observation(obs))

    def step(key: Key, state: State, action: Array) -> tuple[State, dm_env.TimeStep]:
        obs, inner, reward, terminated, last = stepper.step(key, state.inner, action, state.params)
        time = state.time + 1 if stepper.needs_step_count else None
        last |= stepper.needs_step_count and time >= state.params.max_steps_in_episode
        timestep = timesteps.transition(reward, native.to_observation(obs), terminated, last)
        return State(inner, state.params, time), timestep

    def info(key: Key, state: State, action: Array, after: State) -> dict[str, Any]:
        return stepper.info(key, state.inner, action, state.params)

    def first_two_observations() -> tuple[PyTree, PyTree]:
        key, action = jax.random.key(0), spaces.zeros(action_spec)
        state, first = init(key, params)
        return first.observation, step(key, state, action)[1].observation

    # A reset and a step may return different dtypes, so take the one that holds both.
    promoted = jax.tree.map(
        lambda a, b: jax.ShapeDtypeStruct(a.shape, jnp.promote_types(a.dtype, b.dtype)),
        *jax.eval_shape(first_two_observations),
    )
    traced, native_observation = native.observation_specs(promoted), None
    features = _refine_specs(traced.features, env.observation_space(params))
    if type(stepper.env).__module__.startswith("gymnax.environments.minatar."):
        # Each cell is 0 or 1. As bools they take one bit each in replay, where floats take 32.
        features, native_observation = specs.Array(promoted.features.shape, bool), traced

    def spec_for(params: PyTree) -> EnvSpec:
        limit = getattr(params, "max_steps_in_episode", None)
        parameters.check_positive("max_steps_in_episode", limit)
        return EnvSpec(
            traced._replace(features=features),
            _action_spec(env.action_space(params)),
            time_limit=int(np.ceil(limit)) if limit and stepper.obeys_time_limit else None,
            native_observation=native_observation,
        )

    render = rendering.renderer(stepper.env)
    derive = _cartpole_totals if isinstance(params, cartpole.EnvParams) else None
    adapted = Env(
        spec_for(params), params, init, step, spec_for, render, derive_params=derive, info=info
    )
    return contract.conform(adapted)
