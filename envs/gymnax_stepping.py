"""Stepping an env with gymnax's interface, to its final observations and with true terminations.

gymnax's `step` resets by itself, and wrappers often transform only the observation that follows
the reset. Envs written for gymnax 0.0.x also have one flag for both kinds of ending. So beside the
env's own step, which decides the state, the reward and whether the episode ends, this takes up to
two more: one that never resets, for the final observation, and one under a later time limit, to
see whether the episode would have terminated anyway. XLA computes what they share only once.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from dm_env import specs
from gymnax.environments.environment import Environment, EnvParams
from gymnax.wrappers import LegacyStepAPIWrapper, LogWrapper
from jax.extend.core import get_opaque_trace_state

from shoal.blocks import spaces, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Key, PyTree
from shoal.envs import parameters, wrappers

# The names that envs' parameters have for their time limit.
_LIMITS = ("max_steps_in_episode", "max_timesteps", "max_episode_steps", "max_steps")


class Stepper(NamedTuple):
    """An env's functions, and what is known of its time limit.

    Attributes:
      env: the env, without wrappers that change nothing.
      reset: (key, params) -> (observation, state).
      step: (key, state, action, params) -> (observation from before any reset, state, reward,
        whether the episode terminated, whether it ended).
      needs_clock: whether its state has no `time`, so that the caller must apply its time limit.
      keeps_limit: whether no episode can be longer than `params.max_steps_in_episode`.
    """

    env: Any
    reset: Callable[..., tuple[PyTree, PyTree]]
    step: Callable[..., tuple[PyTree, PyTree, Array, Array, Array]]
    needs_clock: bool
    keeps_limit: bool


def _is_gymnaxs(env: Any) -> bool:
    return type(env).__module__.startswith("gymnax.")


def _held(env: Any) -> str | None:
    """The name of an attribute that holds another env, or None."""
    for name, value in vars(env).items():
        if hasattr(value, "step") and callable(getattr(value, "action_space", None)):
            return name
    return None


def _defines(env: Any, *methods: str) -> bool:
    """Whether an env's class has one of these methods, other than from gymnax's base class."""
    return any(
        getattr(type(env), name, None) not in (None, vars(Environment)[name]) for name in methods
    )


def _wrapped(env: Any) -> str | None:
    """The name of the attribute that holds the env inside a wrapper, or None for no wrapper."""
    is_env = _defines(env, "reset_env", "step_env") and not _defines(env, "reset", "step")
    return None if is_env else _held(env)


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if name := _wrapped(env):
        yield from _layers(vars(env)[name])


def _unjitted(env: Any, /, **attributes: Any) -> Any:
    """A copy that is traced anew, in its caller's trace. Under jit, a copy may pass for the env."""
    changed = wrappers.with_attributes(env, **attributes)
    for name in {"reset", "step"} - attributes.keys():
        method = getattr(type(env), name, None)
        if isinstance(method, jax.stages.Wrapped):
            vars(changed)[name] = functools.partial(method.__wrapped__, changed)  # type: ignore[attr-defined]
    return changed


def _rebuilt(env: Any, **methods: Any) -> Any:
    """A copy of all the layers, in which the innermost env has other methods."""
    name = _wrapped(env)
    return _unjitted(env, **({name: _rebuilt(vars(env)[name], **methods)} if name else methods))


def _never(state: PyTree, params: PyTree) -> Array:
    return jnp.bool_(False)


def _fitted(env: Any, try_step: Callable[[Any], Any]) -> Any:
    """An env in which wrappers that unpack five values, as PureJaxRL's do, are given five."""
    if not (name := _wrapped(env)):
        return env
    inner = _fitted(vars(env)[name], try_step)
    if len(try_step(inner)) == 6:
        try:
            try_step(_unjitted(env, **{name: inner}))
        except ValueError:
            inner = LegacyStepAPIWrapper(inner)
    return _unjitted(env, **{name: inner})


def _without_resets(env: Any, hide_endings: bool) -> Any:
    """A copy, for one step, whose resets return where that step led.

    If it hides endings from the wrappers as well, those with a memory, such as a stack of frames,
    go on as in the middle of an episode.
    """
    *_, core = _layers(env)
    outermost, latest = get_opaque_trace_state(), list[Any]()

    def step_env(*arguments: Any, **named: Any) -> tuple[Any, ...]:
        obs, state, reward, done, info = core.step_env(*arguments, **named)
        latest[:] = get_opaque_trace_state(), (obs, state)
        return obs, state, reward, jnp.logical_and(done, not hide_endings), info

    def reset_env(*arguments: Any, **named: Any) -> Any:
        # What was traced inside a loop cannot be used outside it.
        if latest and latest[0] in (outermost, get_opaque_trace_state()):
            return latest[1]
        return core.reset_env(*arguments, **named)

    hidden = {"is_truncated": _never} if hide_endings else {}
    return _rebuilt(env, step_env=step_env, reset_env=reset_env, **hidden)


def _steps_once(env: Any, params: PyTree, action: Array) -> bool:
    """Whether a step of the wrappers is one step of the env inside, and not a repeated action."""
    *_, core = _layers(env)
    key, calls = jax.random.key(0), list[None]()

    def blank(function: Callable[[], Any]) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function))

    state, start = (
        blank(lambda: env.reset(key, params)[1]),
        blank(lambda: core.reset_env(key, params)),
    )

    def step_env(*arguments: Any, **named: Any) -> Any:
        calls.append(None)
        return blank(lambda: core.step_env(*arguments, **named))

    # With no jit, loops run in Python, where they can be counted.
    with jax.disable_jit():
        stand_in = _rebuilt(env, step_env=step_env, reset_env=lambda *_: start, is_truncated=_never)
        stand_in.step(key, state, action, params)
    return len(calls) == 1


def _later(params: PyTree) -> PyTree | None:
    """Parameters under which the time limit does not end this step, or None if they have none."""
    fields = parameters.fields(params)
    later = {name: 2 * fields[name] + 1 for name in _LIMITS if fields.get(name) is not None}
    return parameters.replace(params, **later) if later else None


def _check(env: Any) -> None:
    for layer in _layers(env):
        if "step" in vars(layer):
            raise InputError(
                f"This {type(layer).__name__} has had its `step` replaced, as wrappers do that "
                "batch an env. Shoal batches envs itself: leave such a wrapper out, and write "
                "any other as a class with a method `step`."
            )
    inner = vars(layer).get(_held(layer) or "")
    if inner is not None and not hasattr(type(layer), "step") and _defines(inner, "reset", "step"):
        raise InputError(
            f"{type(layer).__name__} wraps step_env or reset_env, which would skip the "
            f"{type(inner).__name__} inside it. Give it the methods step and reset instead."
        )


def _five_or_six(outputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The six values of gymnax 1's `step`, from those or from the five of gymnax 0.0.x."""
    if len(outputs) == 6:
        return outputs
    *outcome, done, info = outputs
    timed_out = jnp.greater(info.get("truncated", False), info.get("terminated", False))
    return *outcome, jnp.logical_and(done, ~timed_out), done, info


def _clock(env: Any, params: PyTree) -> tuple[Any, bool, bool]:
    """An env that does not look for a `time` that it lacks; `needs_clock`; and `keeps_limit`."""
    *outer, core = _layers(env)
    if getattr(getattr(core, "is_truncated", 0), "__func__", 0) is not Environment.is_truncated:
        return env, False, False
    limit = parameters.fields(params).get("max_steps_in_episode")
    _, state = jax.eval_shape(lambda: core.reset_env(jax.random.key(0), params))
    if limit is not None and hasattr(state, "time"):
        # A user's wrapper may join episodes, or change the limit.
        return env, False, all(_is_gymnaxs(layer) for layer in outer)
    # An env that inherits gymnax's limit of one step has not stated any.
    is_stated = limit not in (None, EnvParams().max_steps_in_episode)
    return _rebuilt(env, is_truncated=_never), is_stated, is_stated


def stepper(env: Any, params: PyTree, action_spec: specs.Array) -> Stepper:
    """Returns the `Stepper` of an env with gymnax's interface, bare or in wrappers."""
    _check(env)
    while type(env) is LogWrapper:
        env = env._env
    key, example = jax.random.key(0), spaces.zeros(action_spec)

    def try_step(one: Any) -> Any:
        return jax.eval_shape(lambda: one.step(key, one.reset(key, params)[1], example, params))

    env, needs_clock, keeps_limit = _clock(env, params)
    env = _fitted(env, try_step)
    *outer, core = _layers(env)
    has_parts = hasattr(core, "step_env")
    is_bare = has_parts and not outer and not _defines(core, "reset", "step")
    # gymnax's own envs never take a time limit for a termination.
    is_trusted = _is_gymnaxs(core) and (is_bare or len(try_step(env)) == 6)
    hide_endings = not (outer and has_parts) or _steps_once(env, params, example)

    def own_step(key: Key, state: PyTree, action: Array, params: PyTree) -> tuple[Any, ...]:
        if not is_bare:
            return _five_or_six(env.step(key, state, action, params))
        obs, state, reward, done, info = env.step_env(key, state, action, params)
        return obs, state, reward, done, getattr(env, "is_truncated", _never)(state, params), info

    def step(key: Key, state: PyTree, action: Array, params: PyTree) -> tuple[Any, ...]:
        obs, new_state, reward, terminated, truncated, info = own_step(key, state, action, params)
        last, final = jnp.logical_or(terminated, truncated).reshape(()), obs
        if not is_trusted and (later := _later(params)) is not None:
            final, _, _, anyway, *_ = own_step(key, state, action, later)
            terminated = jnp.logical_and(terminated, anyway)
        if is_bare:
            return obs, new_state, reward, terminated, last
        if has_parts:
            final = _without_resets(env, hide_endings).step(key, state, action, params)[0]
        else:
            final = info.get("final_observation", final)
        return trees.select(last, final, obs), new_state, reward, terminated, last

    return Stepper(env, env.reset_env if is_bare else env.reset, step, needs_clock, keeps_limit)
