"""Wrappers that vary an env's parameters between episodes, or between a run's copies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from dm_env import TimeStep

from shoal.blocks import rollout
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Env, EnvSpec, Key, PyTree
from shoal.envs import parameters
from shoal.envs.wrappers import core
from shoal.envs.wrappers.core import Params, State

_ENDS = ("low", "high")


def _current(env: Env, names: Sequence[str]) -> dict[str, Any]:
    core.check(env)
    known = parameters.fields(env.params)
    for name in {*names} - known.keys():
        raise InputError(f"The env has no parameter {name!r}. {parameters.suggest(name, known)}")
    return known


def _like(name: str, current: Any, value: Any) -> Any:
    """Returns a value as whole numbers if the parameter is one, and otherwise as floats."""
    value, is_whole = np.asarray(value), np.asarray(current).dtype.kind != "f"
    if is_whole and np.any(value % 1):
        raise InputError(f"{name} is a whole number, so it cannot be {value}.")
    value = value.astype(int if is_whole else float)
    return value if value.ndim else value.item()


def _varying(
    env: Env,
    names: Sequence[str],
    added: Params,
    choose: Callable[[Key, Params], Params],
    extremes: Callable[[Params], Sequence[Params]],
) -> Env:
    """Sets some parameters at each episode's start. The spec must serve all their `extremes`."""
    own_key = core.stream(env)

    def init(key: Key, params: PyTree, own: Params) -> tuple[PyTree, PyTree, TimeStep]:
        inner, timestep = env.init(key, parameters.updated(env, params, choose(own_key(key), own)))
        return inner, (), timestep

    def step(key: Key, state: State, action: Array) -> tuple[State, TimeStep]:
        inner, timestep = env.step(key, state.inner, action)
        score = rollout.reported_reward(env, inner, timestep)
        return state._replace(inner=inner, score=score), timestep

    def spec_for(params: PyTree) -> EnvSpec:
        each = (parameters.updated(env, params.inner, values) for values in extremes(params.added))
        found = [parameters.spec_with(env, inner) for inner in each]
        if any(spec.action != found[0].action for spec in found):
            raise InputError(f"Varying {', '.join(names)} would change the action bounds.")
        return max(found, key=lambda spec: spec.time_limit or 0)

    wrapped = core.build(env, init, step, lambda spec, own: spec, added, names)
    return wrapped._replace(spec=spec_for(wrapped.params), spec_for=spec_for)


def _uniform(key: Key, like: Any, low: Any, high: Any) -> Array:
    like = np.asarray(like) if isinstance(like, tuple) else like
    if jnp.issubdtype(jnp.result_type(like), jnp.floating):
        return jax.random.uniform(key, jnp.shape(like), jnp.result_type(like), low, high)
    return jax.random.randint(key, jnp.shape(like), low, high + 1).astype(jnp.result_type(like))


def randomize(env: Env, ranges: Mapping[str, Any]) -> Env:
    """Samples some of an env's parameters anew for each episode: domain randomisation.

    Args:
      env: an env in JAX.
      ranges: for each parameter's name, either (low, high) or a function from a key to a value. A
        range is sampled uniformly, with both ends for integers, and for each element of a vector.
        Its ends become the parameters `NAME_low` and `NAME_high`, in place of `NAME`.

    Returns:
      The wrapped env.

    Raises:
      InputError: if a parameter is unknown, or would change the action bounds. One that changes
        the time limit needs a range.
    """
    known, added = _current(env, [*ranges]), {}
    for name, given in ranges.items():
        if callable(given):
            if parameters.with_params(env, **{name: given(jax.random.key(0))}).spec != env.spec:
                raise InputError(f"{name} changes the env's spec, so a function cannot sample it.")
            continue
        if not (isinstance(given, tuple | list) and len(given) == 2):
            raise InputError(f"{name} needs (low, high) or a function of a key, not {given!r}.")
        for end, value in zip(_ENDS, given, strict=True):
            added[f"{name}_{end}"] = _like(name, known[name], value)
    uniform = [name for name, given in ranges.items() if not callable(given)]

    def choose(key: Key, own: Params) -> Params:
        keys = dict(zip(sorted(ranges), jax.random.split(key, len(ranges)), strict=True))
        return {
            name: _uniform(keys[name], known[name], *(own[f"{name}_{end}"] for end in _ENDS))
            if name in uniform
            else ranges[name](keys[name])
            for name in ranges
        }

    def extremes(own: Params) -> list[Params]:
        low, high = ({name: own[f"{name}_{end}"] for name in uniform} for end in _ENDS)
        for name in uniform:
            if not np.all(low[name] <= high[name]):
                raise InputError(f"{name}_low = {low[name]} is above {name}_high.")
        return [low, high]

    return _varying(env, [*ranges], added, choose, extremes)


def per_copy(env: Env, values: Mapping[str, Sequence[Any]]) -> Env:
    """Gives each of a run's copies of an env its own parameters, for all of its episodes.

    Copy i has value i of each list, which starts again if there are more copies. Elsewhere, as in
    evaluation, each episode takes one place in the lists at random.

    Args:
      env: an env in JAX.
      values: for each parameter's name, a list of values. The lists are equally long, and each
        becomes the parameter `NAME_values`, in place of `NAME`.

    Returns:
      The wrapped env.

    Raises:
      InputError: if a parameter is unknown or would change the action bounds, or if the values do
        not have its shape.
    """
    known = _current(env, [*values])
    lists = {f"{name}_values": _like(name, known[name], given) for name, given in values.items()}
    count = max((len(x) for x in lists.values() if np.ndim(x)), default=0)
    for name in values:
        if not count or np.shape(lists[f"{name}_values"]) != (count, *np.shape(known[name])):
            raise InputError(
                f"{name} needs a list of values of shape {np.shape(known[name])}, as long as the "
                "other parameters' lists."
            )

    def at(own: Params, place: Any) -> Params:
        return {name: own[f"{name}_values"][place] for name in values}

    def choose(key: Key, own: Params) -> Params:
        number = own["copy"].number
        place = jnp.where(number < 0, jax.random.randint(key, (), 0, count), number % count)
        return at(jax.tree.map(jnp.asarray, own), place)

    def extremes(own: Params) -> list[Params]:
        return [jax.tree.map(lambda x: x if x.ndim else x.item(), at(own, i)) for i in range(count)]

    return _varying(env, [*values], lists | {"copy": rollout.CopyNumber()}, choose, extremes)
