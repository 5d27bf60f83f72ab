"""Jumanji environments. Several agents are one team, which is paid the sum of their rewards."""

import dataclasses
import functools
import inspect
import warnings
from typing import Any

import dm_env
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from dm_env import specs
from jumanji import registration
from jumanji import wrappers as jumanji_wrappers
from jumanji.environments.routing.sokoban import generator as sokoban_levels

from shoal.blocks import spaces, trees
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Array, Env, EnvSpec, Key, Observation, PyTree
from shoal.envs import contract, factories, native, timesteps
from shoal.envs.suites import attributes
from shoal.envs.suites.jumanji import rendering, structure
from shoal.envs.suites.jumanji import sizes as jumanji_sizes

_BOXOBAN_SETS = (
    "unfiltered-train",
    "unfiltered-valid",
    "unfiltered-test",
    "medium-train",
    "medium-valid",
    "hard",
)
_LEVELS = (
    "Name a Boxoban set, such as unfiltered-train, which is then downloaded from Hugging Face; or "
    "toy, for two levels that need no download."
)


def ids() -> list[str]:
    """The registered ids."""
    return sorted(jumanji.registered_environments())


def _generator(env: Any) -> tuple[Any, dict[str, Any]]:
    """The class of an env's generator, and the arguments that made it, where it kept them."""
    generator = getattr(env, "generator", getattr(env, "_generator", None))
    arguments = {}
    for name, argument in (
        inspect.signature(type(generator)).parameters.items() if generator else ()
    ):
        kept = getattr(generator, name, getattr(generator, f"_{name}", argument.empty))
        # A default of None stands for a value that follows from the others.
        arguments[name] = None if argument.default is None else kept
    return type(generator), arguments


def factory(env_id: str) -> factories.EnvFactory:
    """The factory for a registered id."""
    registered = registration._REGISTRY[env_id]
    arguments = factories.simple_arguments(registration.load(registered.entry_point))
    arguments |= {name: registered.kwargs[name] for name in arguments.keys() & registered.kwargs}
    if env_id == "Sokoban-v0":
        return factories.EnvFactory(
            f"jumanji:{env_id}", _sokoban, arguments | {"levels": ""}, required={"levels": _LEVELS}
        )
    generator, usual = _generator(jumanji.make(env_id))
    sizes = {name: x for name, x in usual.items() if isinstance(x, bool | int | float)}
    # MMST's generator makes room for as many steps as the time limit allows.
    tied = sizes.pop("max_step", None)

    def build(**given: Any) -> Env:
        jumanji_sizes.check(env_id, arguments | sizes | given)
        own = {name: given.pop(name) for name in sizes.keys() & given.keys()}
        if own:
            own |= {"max_step": given.get("time_limit", tied)} if tied else {}
            given["generator"] = generator(**usual | own)
        return adapt(jumanji.make(env_id, **given))

    return factories.EnvFactory(f"jumanji:{env_id}", build, arguments | sizes)


def _sokoban(levels: str = "", **arguments: Any) -> Env:
    jumanji_sizes.check("Sokoban-v0", arguments)
    generator: sokoban_levels.Generator
    if levels in ("", "toy"):
        generator = sokoban_levels.ToyGenerator()
    elif levels in _BOXOBAN_SETS:
        generator = sokoban_levels.HuggingFaceDeepMindGenerator(levels, proportion_of_files=1)
    else:
        hint = did_you_mean(levels, ("toy", *_BOXOBAN_SETS))
        raise InputError(f"env.levels cannot be {levels!r}. {hint}")
    if not levels:
        warnings.warn(
            f"Sokoban-v0 plays two toy levels without env.levels. {_LEVELS}", stacklevel=2
        )
    return adapt(jumanji.make("Sokoban-v0", generator=generator, **arguments))


def _spec(env: Any, observation: Observation) -> EnvSpec:
    name, action, mask = type(env.unwrapped).__name__, env.action_spec, observation.action_mask
    limit = getattr(env, "time_limit", None)
    if limit is not None and limit < 1:
        raise InputError(f"env.time_limit = {limit} must be at least 1.")
    bounded = isinstance(action, jumanji.specs.BoundedArray)
    if bounded and jnp.issubdtype(action.dtype, jnp.floating):
        low, high = np.asarray(action.minimum), np.asarray(action.maximum)
        box = specs.BoundedArray(action.shape, np.float32, low, high)
        return EnvSpec(observation, box, time_limit=limit)
    if not bounded or np.any(action.minimum):
        raise InputError(
            f"Jumanji's {name} has actions that are neither choices that count from 0 nor bounded "
            "floats, and those are the kinds that this adapter takes."
        )
    choices = tuple(int(n) + 1 for n in np.broadcast_to(action.maximum, action.shape).flat)
    if not action.shape:
        return EnvSpec(observation, specs.DiscreteArray(choices[0]), time_limit=limit)
    joint = mask is not None and mask.shape == choices
    if joint and choices == (2, 2) and name != "Minesweeper":
        raise InputError(
            f"{name}'s 2x2 action mask could be joint, or have a row for each choice. Wrap it as "
            "a Shoal Env, whose spec says which."
        )
    if mask is not None and not joint:
        # MultiCVRP declares one choice more than its mask has.
        choices = tuple(min(n, mask.shape[-1]) for n in choices)
    return EnvSpec(observation, spaces.multi_discrete(choices), joint, limit)


def _with_key(state: PyTree, key: Key) -> PyTree:
    """Jumanji keeps its key in the state, where whatever copies states would see the future."""
    if not hasattr(state, "key"):
        return state
    key = key if trees.is_key(state.key) else jax.random.key_data(key)
    if hasattr(state, "_replace"):
        return state._replace(key=key)
    return dataclasses.replace(state, key=key)


def _single(env: Any) -> Any:
    """An env without the wrappers that batch or reset it, since Shoal does both itself."""
    if not isinstance(env, jumanji_wrappers.Wrapper):
        return env
    batching = jumanji_wrappers.VmapWrapper, jumanji_wrappers.VmapAutoResetWrapper
    if type(env) in (jumanji_wrappers.AutoResetWrapper, *batching):
        return _single(env._env)
    if isinstance(env, (jumanji_wrappers.AutoResetWrapper, *batching)) or isinstance(
        env._env, batching
    ):
        raise InputError(
            f"Shoal resets and batches envs itself, which {type(env).__name__} may not expect. "
            "Pass it without AutoResetWrapper and VmapWrapper."
        )
    return attributes.copy_with(env, _env=_single(env._env))


def _without_limit(env: Any) -> Any:
    """A copy of an env whose time limit comes a step too late to fire, or None if it has none.

    Jumanji reports a time limit as a termination. With its own limit out of the way, whatever it
    reports is a true one, even on the very last step.
    """
    changes = {}
    if vars(env).get("time_limit") is not None:
        changes["time_limit"] = env.time_limit + 1
    if isinstance(env, jumanji_wrappers.Wrapper) and (inner := _without_limit(env._env)):
        changes["_env"] = inner
    return attributes.copy_with(env, **changes) if changes else None


def _is_terminal(timestep: Any) -> Array:
    return timestep.last() & jnp.all(timestep.discount == 0)


def adapt(env: Any) -> Env:
    """A Jumanji environment as an `Env`. Its features are a dict of the observation's fields."""
    env = _single(env)
    unlimited = _without_limit(env)
    # In Jumanji's own envs but one, the limit changes no reward, so one step without it is enough.
    is_own = type(env).__module__.startswith("jumanji.environments")
    steps_once = unlimited and is_own and type(env) is not jumanji.environments.SearchAndRescue

    def init(key: Key, params: PyTree) -> tuple[PyTree, dm_env.TimeStep]:
        state, timestep = env.reset(trees.as_key(key))
        return state, timesteps.restart(native.to_observation(timestep.observation))

    def step(key: Key, state: PyTree, action: Array) -> tuple[PyTree, dm_env.TimeStep]:
        given = _with_key(state, trees.as_key(key)), action.astype(env.action_spec.dtype)
        state, timestep = (unlimited if steps_once else env).step(*given)
        terminated, ended = _is_terminal(timestep), timestep.last()
        if steps_once:
            ended |= state.step_count >= env.time_limit
        elif unlimited:
            terminated &= _is_terminal(unlimited.step(*given)[1])
        obs = native.to_observation(timestep.observation)
        return state, timesteps.transition(jnp.sum(timestep.reward), obs, terminated, ended)

    _, first = jax.eval_shape(lambda: init(jax.random.key(0), ()))
    spec = structure.declared(env, _spec(env, native.observation_specs(first.observation)))
    drawn = hasattr(env.unwrapped, "animate")
    render = functools.partial(rendering.render, env) if drawn else None
    return contract.conform(Env(spec, (), init, step, render=render, costly_reset=True))
