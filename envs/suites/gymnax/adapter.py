"""gymnax environments."""

from typing import Any, NamedTuple

import dm_env
import gymnax
import jax
import numpy as np
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Env, EnvSpec, Key, PyTree
from shoal.envs import contract, factories, native, timesteps
from shoal.envs.suites import gym_spaces
from shoal.envs.suites.gymnax import rendering, stepping


class State(NamedTuple):
    """gymnax's own state, the parameters that it steps under, and the time if it has none."""

    inner: PyTree
    params: PyTree
    time: Any = None


def ids() -> list[str]:
    """The registered ids."""
    return list(gymnax.registered_envs)


def factory(env_id: str) -> factories.EnvFactory:
    """The factory for a registered id."""
    if env_id == "MNISTBandit-bsuite":
        raise InputError(
            "gymnax:MNISTBandit-bsuite downloads MNIST when it is made. To allow that, return "
            "gymnax.make('MNISTBandit-bsuite') from a function, and use import:MODULE.FUNCTION."
        )
    return factories.EnvFactory(
        f"gymnax:{env_id}",
        lambda **arguments: adapt(*gymnax.make(env_id, **arguments)),
        factories.simple_arguments(type(gymnax.make(env_id)[0])),
        _cartpole_totals if env_id == "CartPole-v1" else None,
    )


def _cartpole_totals(params: dict[str, Any]) -> dict[str, Any]:
    # gymnax stores these apart, so without this, setting `masscart` would do nothing at all.
    return {
        "total_mass": params["masscart"] + params["masspole"],
        "polemass_length": params["masspole"] * params["length"],
    }


def _action_spec(space: Any) -> specs.BoundedArray:
    kind = gym_spaces.kind_of(space)
    if kind == "Discrete":
        return specs.DiscreteArray(int(space.n))
    if kind == "Box":
        low, high = np.asarray(space.low), np.asarray(space.high)
        if np.any(low >= high):
            raise InputError(f"The env's actions have no room between the bounds {low} and {high}.")
        dtype = np.float32 if np.issubdtype(space.dtype, np.floating) else np.int32
        return specs.BoundedArray(tuple(np.atleast_1d(space.shape)), dtype, low, high)
    raise InputError(f"gymnax actions must be Discrete or Box, not {type(space).__name__}.")


def _declare(found: PyTree, space: Any) -> PyTree:
    """The specs of what an env returns, as labels or pixels where its space says so and fits."""
    kind = gym_spaces.kind_of(space)
    if isinstance(found, dict) and kind == "Dict":
        return {name: _declare(part, space.spaces.get(name)) for name, part in found.items()}
    if isinstance(found, tuple) and kind == "Tuple" and len(found) == len(space.spaces):
        return tuple(map(_declare, found, space.spaces))
    if not isinstance(found, specs.Array):
        return found
    if kind == "Discrete" and found.shape == () and found.dtype.kind in "iu":
        return specs.DiscreteArray(int(space.n))
    if kind == "Discrete" and found.shape == (1,) and found.dtype.kind in "iu":
        return spaces.labelled(found.shape, found.dtype, 0, space.n - 1)
    if kind == "Box" and found.dtype == np.uint8 and np.all(np.asarray(space.high) == 255):
        return specs.BoundedArray(found.shape, np.uint8, 0, 255)
    return found


def adapt(env: Any, params: PyTree = None) -> Env:
    """An environment with gymnax's interface, of any version and in any wrappers, as an `Env`."""
    params = getattr(env, "default_params", None) if params is None else params
    action_spec = _action_spec(env.action_space(params))
    stepper = stepping.stepper(env, params, action_spec)

    def init(key: Key, params: PyTree) -> tuple[State, dm_env.TimeStep]:
        obs, inner = stepper.reset(key, params)
        state = State(inner, params, 0 if stepper.needs_clock else None)
        return state, timesteps.restart(native.to_observation(obs))

    def step(key: Key, state: State, action: Array) -> tuple[State, dm_env.TimeStep]:
        obs, inner, reward, terminated, last = stepper.step(key, state.inner, action, state.params)
        time = state.time + 1 if stepper.needs_clock else None
        last |= stepper.needs_clock and time >= state.params.max_steps_in_episode
        timestep = timesteps.transition(reward, native.to_observation(obs), terminated, last)
        return State(inner, state.params, time), timestep

    def observations() -> tuple[PyTree, PyTree]:
        key, action = jax.random.key(0), spaces.zeros(action_spec)
        state, first = init(key, params)
        return first.observation, step(key, state, action)[1].observation

    widest = jax.tree.map(
        lambda a, b: jax.ShapeDtypeStruct(a.shape, jax.numpy.promote_types(a.dtype, b.dtype)),
        *jax.eval_shape(observations),
    )
    found, own = native.observation_specs(widest), None
    observation = found._replace(features=_declare(found.features, env.observation_space(params)))
    if type(stepper.env).__module__.startswith("gymnax.environments.minatar."):
        # Each cell is 0 or 1. As flags they take a bit each in replay, where floats take 32.
        observation, own = found._replace(features=specs.Array(widest.features.shape, bool)), found

    def spec_for(params: PyTree) -> EnvSpec:
        limit = getattr(params, "max_steps_in_episode", None)
        if limit is not None and limit < 1:
            raise InputError(f"env.max_steps_in_episode = {limit} must be at least 1.")
        known = int(np.ceil(limit)) if limit and stepper.keeps_limit else None
        action = _action_spec(env.action_space(params))
        return EnvSpec(observation, action, time_limit=known, native_observation=own)

    render = rendering.renderer(stepper.env)
    return contract.conform(Env(spec_for(params), params, init, step, spec_for, render))
