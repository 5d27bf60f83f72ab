"""Stepping an env with gymnax's interface, to its final observations and with true terminations.

gymnax's `step` resets by itself, and wrappers often transform only the observation that follows
the reset. Envs written for gymnax 0.0.x also have one flag for both kinds of ending. So beside the
env's own step, which decides the state, the reward and whether the episode ends, this takes up to
two more: one that never resets, for the final observation, and one under a later time limit, to
see whether the episode would have terminated anyway.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from dm_env import specs
from gymnax.environments.environment import Environment, EnvParams
from gymnax.wrappers import LegacyStepAPIWrapper, LogWrapper
from jax.extend.core import get_opaque_trace_state

from shoal.blocks import spaces, trees
from shoal.blocks.types import Array, Key, PyTree
from shoal.envs import parameters
from shoal.envs.suites.gymnax import layers, time_limits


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


def _never(state: PyTree, params: PyTree) -> Array:
    return jnp.bool_(False)


def _fitted(env: Any, try_step: Callable[[Any], Any]) -> Any:
    """An env in which wrappers that unpack five values, as PureJaxRL's do, are given five."""
    if not (name := layers.wrapped(env)):
        return env
    with contextlib.suppress(ValueError):
        try_step(env)
        return env
    inner = _fitted(vars(env)[name], try_step)
    with contextlib.suppress(ValueError):
        try_step(fitted := layers.unjitted(env, **{name: inner}))
        return fitted
    is_new = len(try_step(inner)) == 6
    return layers.unjitted(env, **{name: LegacyStepAPIWrapper(inner) if is_new else inner})


def _without_resets(env: Any, hide_endings: bool) -> Any:
    """A copy, for one step, whose resets return where that step led.

    If it hides endings from the wrappers as well, those with a memory, such as a stack of frames,
    go on as in the middle of an episode.
    """
    *_, core = layers.all_of(env)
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
    return layers.rebuilt(env, step_env=step_env, reset_env=reset_env, **hidden)


def _steps_once(env: Any, params: PyTree, action: Array) -> bool:
    """Whether a step of the wrappers is one step of the env inside, and not a repeated action."""
    *_, core = layers.all_of(env)
    key, calls = jax.random.key(0), list[None]()

    def blank(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: function(*arguments, **named)))

    def step_env(*arguments: Any, **named: Any) -> Any:
        calls.append(None)
        return blank(core.step_env, *arguments, **named)

    _, state = blank(env.reset, key, params)
    reset_env = functools.partial(blank, core.reset_env)
    # With no jit, loops run in Python, where they can be counted.
    with jax.disable_jit():
        stand_in = layers.rebuilt(env, step_env=step_env, reset_env=reset_env, is_truncated=_never)
        stand_in.step(key, state, action, params)
    return len(calls) == 1


def _equal(a: PyTree, b: PyTree) -> Array:
    return jnp.array(jax.tree.leaves(jax.tree.map(lambda x, y: jnp.all(x == y), a, b))).all()


def _five_or_six(outputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The six values of gymnax 1's `step`, from those or from the five of gymnax 0.0.x."""
    if len(outputs) == 6:
        return outputs
    *outcome, done, info = outputs
    timed_out = jnp.greater(info.get("truncated", False), info.get("terminated", False))
    return *outcome, jnp.logical_and(done, ~timed_out), done, info


def _clock(env: Any, params: PyTree) -> tuple[Any, bool, bool]:
    """An env that does not look for a `time` that it lacks; `needs_clock`; and `keeps_limit`."""
    *outer, core = layers.all_of(env)
    if getattr(getattr(core, "is_truncated", 0), "__func__", 0) is not Environment.is_truncated:
        return env, False, False
    limit, is_timed = parameters.fields(params).get("max_steps_in_episode"), []

    def reset_env(key: Key, params: PyTree) -> Any:
        obs, state = core.reset_env(key, params)
        is_timed.append(hasattr(state, "time") and hasattr(params, "max_steps_in_episode"))
        return obs, state

    watched = layers.rebuilt(env, reset_env=reset_env)
    jax.eval_shape(lambda: watched.reset(jax.random.key(0), params))
    if all(is_timed):
        # A user's wrapper may join episodes, or change the limit.
        return env, False, all(_is_gymnaxs(layer) for layer in outer)
    # An env that inherits gymnax's limit of one step has not stated any.
    is_stated = limit not in (None, EnvParams().max_steps_in_episode)
    return layers.rebuilt(env, is_truncated=_never), is_stated, is_stated


def stepper(env: Any, params: PyTree, action_spec: specs.Array) -> Stepper:
    """Returns the `Stepper` of an env with gymnax's interface, bare or in wrappers."""
    env = layers.without_own_jit(env)
    layers.check(env)
    while type(env) is LogWrapper:
        env = env._env
    key, example = jax.random.key(0), spaces.zeros(action_spec)

    def try_step(one: Any) -> Any:
        return jax.eval_shape(lambda: one.step(key, one.reset(key, params)[1], example, params))

    env, needs_clock, keeps_limit = _clock(env, params)
    env = _fitted(env, try_step)
    *outer, core = layers.all_of(env)
    has_parts = hasattr(core, "step_env")
    is_bare = has_parts and not outer and not layers.defines(core, "reset", "step")
    # gymnax's own envs, and wrappers that return its six values, tell the two endings apart.
    is_trusted = _is_gymnaxs(core) and (is_bare or len(try_step(env)) == 6)
    hide_endings = not (outer and has_parts) or _steps_once(env, params, example)

    def later(limit: Any) -> Any:
        # Far, in case a step counts for several; or near, where the observation is used too.
        return 2 * limit + 1 if has_parts else limit + 1

    def step_of(env: Any, key: Key, state: PyTree, action: Array, params: PyTree) -> Any:
        if not is_bare:
            return _five_or_six(env.step(key, state, action, params))
        obs, state, reward, done, info = env.step_env(key, state, action, params)
        return obs, state, reward, done, getattr(env, "is_truncated", _never)(state, params), info

    def untimed_step(key: Key, state: PyTree, action: Array, params: PyTree) -> Any:
        """The step under later time limits, or None if there is no limit that can be moved."""
        given, unlimited = (
            {"state": state, "params": params},
            time_limits.with_later_limits(env, later),
        )
        if not (changed := time_limits.postponed(given, later)) and unlimited is env:
            return None
        given |= changed
        with contextlib.suppress(TypeError, ValueError):  # The limit may be the size of an array.
            return step_of(unlimited, key, given["state"], action, given["params"])

    def step(key: Key, state: PyTree, action: Array, params: PyTree) -> tuple[Any, ...]:
        obs, new_state, reward, terminated, truncated, info = step_of(
            env, key, state, action, params
        )
        last, final = jnp.logical_or(terminated, truncated).reshape(()), obs
        if untimed := not is_trusted and untimed_step(key, state, action, params):
            terminated = jnp.logical_and(terminated, untimed[3])
            final = (
                obs if has_parts else trees.select(_equal(new_state, untimed[1]), obs, untimed[0])
            )
        elif not is_trusted and is_bare:
            terminated = jnp.greater(terminated, truncated)
        if is_bare:
            return obs, new_state, reward, terminated, last
        if has_parts:
            final = _without_resets(env, hide_endings).step(key, state, action, params)[0]
        else:
            final = info.get("final_observation", final)
        return trees.select(last, final, obs), new_state, reward, terminated, last

    return Stepper(env, env.reset_env if is_bare else env.reset, step, needs_clock, keeps_limit)
