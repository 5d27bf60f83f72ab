"""Converts Jumanji's envs to `Env`s. Several agents act as one, whose reward is their sum."""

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
from jumanji.environments.routing.sokoban import generator as sokoban_levels
from jumanji.wrappers import AutoResetWrapper, VmapAutoResetWrapper, VmapWrapper, Wrapper

from shoal.blocks import spaces, trees
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Array, Env, EnvSpec, Key, Observation, PyTree
from shoal.envs import contract, factories, native, parameters, timesteps
from shoal.envs.suites import wrappers
from shoal.envs.suites.jumanji import rendering, sizes, structure

_BOXOBAN_SETS = (
    "unfiltered-train",
    "unfiltered-valid",
    "unfiltered-test",
    "medium-train",
    "medium-valid",
    "hard",
)
_LEVELS_HELP = (
    "Name a Boxoban set, such as unfiltered-train, which is then downloaded from Hugging Face; or "
    "toy, for two levels that need no download."
)
_BATCHING_WRAPPERS = (VmapWrapper, VmapAutoResetWrapper)
_REMOVED_WRAPPERS = (AutoResetWrapper, *_BATCHING_WRAPPERS)


def ids() -> list[str]:
    """Returns the registered ids."""
    return sorted(jumanji.registered_environments())


def _generator_arguments(generator: Any) -> dict[str, Any]:
    """Returns the arguments that a generator was made with, read back from its attributes."""
    if not generator:
        return {}
    arguments = {}
    for name, argument in inspect.signature(type(generator)).parameters.items():
        value = getattr(generator, name, getattr(generator, f"_{name}", argument.empty))
        # A default of None means that the value is computed from the others.
        arguments[name] = None if argument.default is None else value
    return arguments


def factory(env_id: str) -> factories.EnvFactory:
    """Returns the factory for a registered id.

    Its settings are the arguments of its constructor, and the sizes of its generator, which is the
    object that creates a new problem for each episode.
    """
    name, registered = f"jumanji:{env_id}", registration._REGISTRY[env_id]
    arguments = factories.settable_arguments(registration.load(registered.entry_point))
    arguments |= {key: registered.kwargs[key] for key in arguments.keys() & registered.kwargs}
    if env_id == "Sokoban-v0":
        return factories.EnvFactory(
            name, _make_sokoban, arguments | {"levels": ""}, required={"levels": _LEVELS_HELP}
        )
    example = jumanji.make(env_id)
    generator = getattr(example, "generator", getattr(example, "_generator", None))
    generator_class: Any = type(generator)
    generator_defaults = _generator_arguments(generator)
    default_sizes = {
        key: value
        for key, value in generator_defaults.items()
        if isinstance(value, bool | int | float)
    }
    # MMST's generator makes room for `max_step` steps, which must follow the time limit.
    max_step = default_sizes.pop("max_step", None)

    def build(**settings: Any) -> Env:
        sizes.check(env_id, arguments | default_sizes | settings)
        new_sizes = {key: settings.pop(key) for key in default_sizes.keys() & settings.keys()}
        if new_sizes:
            if max_step:
                new_sizes["max_step"] = settings.get("time_limit", max_step)
            settings["generator"] = generator_class(**generator_defaults | new_sizes)
        return adapt(jumanji.make(env_id, **settings))

    return factories.EnvFactory(name, build, arguments | default_sizes)


def _make_sokoban(levels: str = "", **arguments: Any) -> Env:
    sizes.check("Sokoban-v0", arguments)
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
            f"Sokoban-v0 plays two toy levels without env.levels. {_LEVELS_HELP}", stacklevel=2
        )
    return adapt(jumanji.make("Sokoban-v0", generator=generator, **arguments))


def _env_spec(env: Any, observation: Observation) -> EnvSpec:
    name, action, mask = type(env.unwrapped).__name__, env.action_spec, observation.action_mask
    limit = getattr(env, "time_limit", None)
    parameters.check_positive("time_limit", limit)
    is_bounded = isinstance(action, jumanji.specs.BoundedArray)
    if is_bounded and jnp.issubdtype(action.dtype, jnp.floating):
        low, high = np.asarray(action.minimum), np.asarray(action.maximum)
        box = specs.BoundedArray(action.shape, np.float32, low, high)
        return EnvSpec(observation, box, time_limit=limit)
    if not is_bounded or np.any(action.minimum):
        raise InputError(
            f"Jumanji's {name} has actions that are neither choices that count from 0 nor bounded "
            "floats, and those are the kinds that this adapter takes."
        )
    choices = tuple(int(n) + 1 for n in np.broadcast_to(action.maximum, action.shape).flat)
    if not action.shape:
        return EnvSpec(observation, specs.DiscreteArray(choices[0]), time_limit=limit)
    is_joint = mask is not None and mask.shape == choices
    if is_joint and choices == (2, 2) and name != "Minesweeper":
        raise InputError(
            f"{name}'s 2x2 action mask could be joint, or have a row for each choice. Wrap it as "
            "a Shoal Env, whose spec says which."
        )
    if mask is not None and not is_joint:
        # MultiCVRP declares one choice more than its mask has.
        choices = tuple(min(n, mask.shape[-1]) for n in choices)
    return EnvSpec(observation, spaces.multi_discrete(choices), is_joint, limit)


def _with_key(state: PyTree, key: Key) -> PyTree:
    """Replaces the key in Jumanji's state, with which a planner could foresee random events."""
    if not hasattr(state, "key"):
        return state
    key = key if trees.is_key(state.key) else jax.random.key_data(key)
    if hasattr(state, "_replace"):
        return state._replace(key=key)
    return dataclasses.replace(state, key=key)


def _without_batching_or_resets(env: Any) -> Any:
    """Returns an env without the wrappers that batch or reset it, since Shoal does both itself."""
    if not isinstance(env, Wrapper):
        return env
    if type(env) in _REMOVED_WRAPPERS:
        return _without_batching_or_resets(env._env)
    if isinstance(env, _REMOVED_WRAPPERS) or isinstance(env._env, _BATCHING_WRAPPERS):
        raise InputError(
            f"Shoal resets and batches envs itself, which {type(env).__name__} may not expect. "
            "Pass it without AutoResetWrapper and VmapWrapper."
        )
    return wrappers.copy_with(env, _env=_without_batching_or_resets(env._env))


def _extend_time_limit(env: Any) -> Any:
    """Returns a copy of an env whose time limit is one step later, or None if it has no limit.

    Jumanji reports a time limit as a termination. The copy never reaches its limit, so any
    termination that it reports is real, even on the episode's last step.
    """
    changes = {}
    if vars(env).get("time_limit") is not None:
        changes["time_limit"] = env.time_limit + 1
    if isinstance(env, Wrapper) and (inner := _extend_time_limit(env._env)):
        changes["_env"] = inner
    return wrappers.copy_with(env, **changes) if changes else None


def _is_terminal(timestep: Any) -> Array:
    return timestep.last() & jnp.all(timestep.discount == 0)


def adapt(env: Any) -> Env:
    """Converts a Jumanji env to an `Env`, whose features are a dict of the observation's fields."""
    env = _without_batching_or_resets(env)
    extended = _extend_time_limit(env)
    # In Jumanji's own envs, except SearchAndRescue, the limit changes no reward. So it is enough to
    # step the extended copy. Any other env is stepped both ways.
    is_built_in = type(env).__module__.startswith("jumanji.environments")
    extended_only = (
        extended and is_built_in and type(env) is not jumanji.environments.SearchAndRescue
    )

    def init(key: Key, params: PyTree) -> tuple[PyTree, dm_env.TimeStep]:
        state, timestep = env.reset(trees.as_key(key))
        return state, timesteps.restart(native.to_observation(timestep.observation))

    def inputs(key: Key, state: PyTree, action: Array) -> tuple[PyTree, Array]:
        return _with_key(state, trees.as_key(key)), action.astype(env.action_spec.dtype)

    def info(key: Key, state: PyTree, action: Array, after: PyTree) -> dict[str, Any]:
        return env.step(*inputs(key, state, action))[1].extras or {}

    def step(key: Key, state: PyTree, action: Array) -> tuple[PyTree, dm_env.TimeStep]:
        state, action = inputs(key, state, action)
        next_state, timestep = (extended if extended_only else env).step(state, action)
        terminated, last = _is_terminal(timestep), timestep.last()
        if extended_only:
            last |= next_state.step_count >= env.time_limit
        elif extended:
            terminated &= _is_terminal(extended.step(state, action)[1])
        obs = native.to_observation(timestep.observation)
        return next_state, timesteps.transition(jnp.sum(timestep.reward), obs, terminated, last)

    _, first = jax.eval_shape(lambda: init(jax.random.key(0), ()))
    spec = structure.annotate(env, _env_spec(env, native.observation_specs(first.observation)))
    can_render = hasattr(env.unwrapped, "animate")
    render = functools.partial(rendering.render, env) if can_render else None
    return contract.conform(Env(spec, (), init, step, render=render, costly_reset=True, info=info))
