"""Wrappers that change an env's rewards, the ends of its episodes, or its parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import dm_env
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


def map_reward(env: Env, function: Callable[[Array], Array]) -> Env:
    """Applies a function to the rewards that agents learn from. Reported returns do not change.

    Args:
      env: an env in JAX.
      function: maps a reward to another, as `jnp.sign` does.

    Returns:
      The wrapped env.
    """

    def after(key: Key, params: Params, memory: PyTree, timestep: TimeStep) -> Any:
        return memory, timestep._replace(reward=function(timestep.reward))

    return core.wrap(env, after=after)


def time_limit(env: Env, steps: int) -> Env:
    """Truncates episodes, which agents bootstrap through. Any limit of the env's own still applies.

    Args:
      env: an env in JAX.
      steps: the most steps in an episode. It becomes the parameter `time_limit`.

    Returns:
      The wrapped env.
    """

    def after(key: Key, params: Params, time: Array, timestep: TimeStep) -> Any:
        is_over = time + 1 >= params["time_limit"]
        step_type = jnp.where(is_over, dm_env.StepType.LAST, timestep.step_type)
        return time + 1, timestep._replace(step_type=step_type)

    def spec(inner: EnvSpec, params: Params) -> EnvSpec:
        core.check_count("time_limit", limit := params["time_limit"])
        return inner._replace(time_limit=min(inner.time_limit or limit, limit))

    def start(key: Key, params: Params, timestep: TimeStep) -> tuple[Array, TimeStep]:
        return jnp.int32(0), timestep

    return core.wrap(env, start=start, after=after, params={"time_limit": steps}, spec=spec)


def _uniform(key: Key, like: Any, low: Any, high: Any) -> Array:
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
    own_key, known, added = core.stream(env), parameters.fields(env.params), {}
    for name, given in ranges.items():
        if name not in known:
            raise InputError(
                f"The env has no parameter {name!r}. {parameters.suggest(name, known)}"
            )
        if callable(given):
            if parameters.with_params(env, **{name: given(jax.random.key(0))}).spec != env.spec:
                raise InputError(f"{name} changes the env's spec, so a function cannot sample it.")
            continue
        if not (isinstance(given, tuple | list) and len(given) == 2):
            raise InputError(f"{name} needs (low, high) or a function of a key, not {given!r}.")
        is_whole = np.asarray(known[name]).dtype.kind != "f"
        for end, value in zip(_ENDS, map(np.asarray, given), strict=True):
            if is_whole and np.any(value % 1):
                raise InputError(f"{name} is a whole number, so its range cannot end at {value}.")
            value = value.astype(int if is_whole else float)
            added[f"{name}_{end}"] = value if value.ndim else value.item()
    uniform = [name for name, given in ranges.items() if not callable(given)]

    def init(key: Key, params: PyTree, own: Params) -> tuple[PyTree, PyTree, TimeStep]:
        keys = dict(zip(sorted(ranges), jax.random.split(own_key(key), len(ranges)), strict=True))
        values = {
            name: _uniform(keys[name], known[name], *(own[f"{name}_{end}"] for end in _ENDS))
            if name in uniform
            else ranges[name](keys[name])
            for name in ranges
        }
        inner, timestep = env.init(key, parameters.updated(env, params, values))
        return inner, (), timestep

    def step(key: Key, state: State, action: Array) -> tuple[State, TimeStep]:
        inner, timestep = env.step(key, state.inner, action)
        score = rollout.reported_reward(env, inner, timestep)
        return state._replace(inner=inner, score=score), timestep

    def spec_for(params: PyTree) -> EnvSpec:
        ends = [{name: params.added[f"{name}_{end}"] for name in uniform} for end in _ENDS]
        for name in uniform:
            if not np.all(ends[0][name] <= ends[1][name]):
                raise InputError(f"{name}_low = {ends[0][name]} is above {name}_high.")
        low, high = (
            parameters.spec_with(env, parameters.updated(env, params.inner, end)) for end in ends
        )
        if low.action != high.action:
            raise InputError(f"Sampling {', '.join(uniform)} would change the action bounds.")
        return high if (high.time_limit or 0) >= (low.time_limit or 0) else low

    wrapped = core.build(env, init, step, lambda spec, own: spec, added, [*ranges])
    return wrapped._replace(spec=spec_for(wrapped.params), spec_for=spec_for)
