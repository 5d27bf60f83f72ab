"""Steps a gymnax env so as to get its final observations and its true terminations.

gymnax's `step` resets automatically, and wrappers often transform only the observation that follows
the reset. Envs written for gymnax 0.0.x also have one `done` flag for terminations and time limits.
So besides the env's real step, which decides the state, the reward and whether the episode ends,
this takes up to two more from the same state:

- a step that never resets, to get the final observation;
- a step under an extended time limit, to see whether the episode would have terminated anyway.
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
    """An env's functions, and what is known about its time limit.

    Attributes:
      env: the env, without outer wrappers that have no effect.
      reset: (key, params) -> (observation, state).
      step: (key, state, action, params) -> (observation from before any reset, state, reward,
        whether the episode terminated, whether it ended).
      needs_step_count: whether its state has no `time`, so that the caller must count steps and
        apply the time limit.
      obeys_time_limit: whether no episode can be longer than `params.max_steps_in_episode`.
      info: the arguments of `step` -> that step's `info`.
    """

    env: Any
    reset: Callable[..., tuple[PyTree, PyTree]]
    step: Callable[..., tuple[PyTree, PyTree, Array, Array, Array]]
    needs_step_count: bool
    obeys_time_limit: bool
    info: Callable[..., dict[str, Any]]


class _Step(NamedTuple):
    """The six results of `step` in gymnax 1."""

    obs: PyTree
    state: PyTree
    reward: Array
    terminated: Array
    truncated: Array
    info: dict[str, Any]


def _parse_step(results: tuple[Any, ...]) -> _Step:
    """Reads the six results of gymnax 1's `step`, or the five of gymnax 0.0.x."""
    if len(results) == 6:
        return _Step(*results)
    obs, state, reward, done, info = results
    only_truncated = jnp.greater(info.get("truncated", False), info.get("terminated", False))
    return _Step(obs, state, reward, jnp.logical_and(done, ~only_truncated), done, info)


def _is_built_in(layer: Any) -> bool:
    return type(layer).__module__.startswith("gymnax.")


def _never_truncated(state: PyTree, params: PyTree) -> Array:
    return jnp.bool_(False)


def _trees_equal(a: PyTree, b: PyTree) -> Array:
    return jnp.array(jax.tree.leaves(jax.tree.map(lambda x, y: jnp.all(x == y), a, b))).all()


def _support_legacy_wrappers(env: Any, trace_step: Callable[[Any], Any]) -> Any:
    """Inserts a LegacyStepAPIWrapper under each wrapper that unpacks five results, as PureJaxRL's.

    Such a wrapper is recognised by the ValueError that it raises when it is given six.
    """
    if not (name := layers.inner_name(env)):
        return env
    with contextlib.suppress(ValueError):
        trace_step(env)
        return env
    inner = _support_legacy_wrappers(vars(env)[name], trace_step)
    with contextlib.suppress(ValueError):
        trace_step(repaired := layers.unjitted_copy(env, **{name: inner}))
        return repaired
    if len(trace_step(inner)) == 6:
        inner = LegacyStepAPIWrapper(inner)
    return layers.unjitted_copy(env, **{name: inner})


def _without_resets(env: Any, hide_episode_ends: bool) -> Any:
    """Returns a copy, good for one step, whose resets return the result of that step instead.

    With `hide_episode_ends`, the wrappers are not told that the episode ended either. Those with a
    memory, such as a stack of frames, then continue as they would in the middle of an episode.
    """
    *_, base = layers.walk(env)
    caller_trace, step_trace, step_result = get_opaque_trace_state(), None, None

    def step_env(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        nonlocal step_trace, step_result
        obs, state, reward, done, info = base.step_env(*args, **kwargs)
        step_trace, step_result = get_opaque_trace_state(), (obs, state)
        return obs, state, reward, jnp.logical_and(done, not hide_episode_ends), info

    def reset_env(*args: Any, **kwargs: Any) -> Any:
        # A wrapper may step inside `lax.scan` and reset outside it. The step's tracers would leak
        # there, and only JAX's trace state can tell.
        if step_result and step_trace in (caller_trace, get_opaque_trace_state()):
            return step_result
        return base.reset_env(*args, **kwargs)

    methods = {"is_truncated": _never_truncated} if hide_episode_ends else {}
    return layers.replace_base_methods(env, step_env=step_env, reset_env=reset_env, **methods)


def _steps_base_once(env: Any, params: PyTree, action: Array) -> bool:
    """Whether one step of the wrappers is one step of the base env, and not a repeated action."""
    *_, base = layers.walk(env)
    key, num_calls = jax.random.key(0), 0

    def zero_results(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: function(*args, **kwargs)))

    def step_env(*args: Any, **kwargs: Any) -> Any:
        nonlocal num_calls
        num_calls += 1
        return zero_results(base.step_env, *args, **kwargs)

    _, state = zero_results(env.reset, key, params)
    reset_env = functools.partial(zero_results, base.reset_env)
    # Without jit, loops run in Python, where their iterations can be counted.
    with jax.disable_jit():
        counting = layers.replace_base_methods(
            env, step_env=step_env, reset_env=reset_env, is_truncated=_never_truncated
        )
        counting.step(key, state, action, params)
    return num_calls == 1


def _resolve_time_limit(env: Any, params: PyTree) -> tuple[Any, bool, bool]:
    """Returns (env, needs_step_count, obeys_time_limit), as in `Stepper`.

    gymnax's default `is_truncated` reads `state.time`. If the state has none, the env that is
    returned never truncates.
    """
    *outer, base = layers.walk(env)
    is_truncated = getattr(base, "is_truncated", None)
    if getattr(is_truncated, "__func__", None) is not Environment.is_truncated:
        return env, False, False
    has_time = []

    def reset_env(key: Key, params: PyTree) -> Any:
        obs, state = base.reset_env(key, params)
        has_time.append(hasattr(state, "time") and hasattr(params, "max_steps_in_episode"))
        return obs, state

    # Wrappers may nest the state and the parameters, so look at what reaches the base env.
    watched = layers.replace_base_methods(env, reset_env=reset_env)
    jax.eval_shape(lambda: watched.reset(jax.random.key(0), params))
    if all(has_time):
        # A user's wrapper may join episodes, or change the limit.
        return env, False, all(_is_built_in(layer) for layer in outer)
    # An env that inherits gymnax's default limit, of one step, has not chosen a limit.
    limit = parameters.fields(params).get("max_steps_in_episode")
    has_limit = limit not in (None, EnvParams().max_steps_in_episode)
    return layers.replace_base_methods(env, is_truncated=_never_truncated), has_limit, has_limit


def make_stepper(env: Any, params: PyTree, action_spec: specs.Array) -> Stepper:
    """Returns the `Stepper` for an env with gymnax's interface, with or without wrappers."""
    env = layers.remove_instance_jit(env)
    layers.check_supported(env)
    while type(env) is LogWrapper:
        env = env._env
    example_key, example_action = jax.random.key(0), spaces.zeros(action_spec)

    def trace_step(env: Any) -> Any:
        def reset_and_step() -> Any:
            _, state = env.reset(example_key, params)
            return env.step(example_key, state, example_action, params)

        return jax.eval_shape(reset_and_step)

    env, needs_step_count, obeys_time_limit = _resolve_time_limit(env, params)
    env = _support_legacy_wrappers(env, trace_step)
    *outer, base = layers.walk(env)
    has_step_env = hasattr(base, "step_env")
    # A bare env can be stepped through `step_env`, which never resets.
    is_bare = has_step_env and not outer and not layers.defines(base, "reset", "step")
    # gymnax's own envs, and wrappers that keep their six results, report terminations correctly.
    trust_terminated = _is_built_in(base) and (is_bare or len(trace_step(env)) == 6)
    # A wrapper that repeats actions must see the episode end, or it would step past it.
    hide_episode_ends = not (outer and has_step_env) or _steps_base_once(
        env, params, example_action
    )

    def extend(limit: Any) -> Any:
        # By a lot, in case one step counts as several. But with no `step_env`, the extended step
        # also supplies the final observation, which may depend on the limit.
        return 2 * limit + 1 if has_step_env else limit + 1

    def raw_step(env: Any, key: Key, state: PyTree, action: Array, params: PyTree) -> _Step:
        if not is_bare:
            return _parse_step(env.step(key, state, action, params))
        obs, state, reward, done, info = env.step_env(key, state, action, params)
        truncated = getattr(env, "is_truncated", _never_truncated)(state, params)
        return _Step(obs, state, reward, done, truncated, info)

    def extended_step(key: Key, state: PyTree, action: Array, params: PyTree) -> _Step | None:
        """Returns the step under extended time limits, or None if no limit can be extended."""
        extended_env = time_limits.extend_in_env(env, extend)
        changed = time_limits.extend_in_fields({"state": state, "params": params}, extend)
        if not changed and extended_env is env:
            return None
        state, params = changed.get("state", state), changed.get("params", params)
        try:
            return raw_step(extended_env, key, state, action, params)
        except (TypeError, ValueError):  # The limit may be the size of an array.
            return None

    def step(key: Key, state: PyTree, action: Array, params: PyTree) -> tuple[Any, ...]:
        obs, next_state, reward, terminated, truncated, info = raw_step(
            env, key, state, action, params
        )
        last, final_obs = jnp.logical_or(terminated, truncated).reshape(()), obs
        extended = None if trust_terminated else extended_step(key, state, action, params)
        if extended is not None:
            terminated = jnp.logical_and(terminated, extended.terminated)
            if not has_step_env:
                # If the states differ, only the real step reset, at its time limit.
                same_state = _trees_equal(next_state, extended.state)
                final_obs = trees.select(same_state, obs, extended.obs)
        elif is_bare and not trust_terminated:
            terminated = jnp.greater(terminated, truncated)
        if is_bare:
            return obs, next_state, reward, terminated, last
        if has_step_env:
            final_obs = _without_resets(env, hide_episode_ends).step(key, state, action, params)[0]
        else:
            final_obs = info.get("final_observation", final_obs)
        return trees.select(last, final_obs, obs), next_state, reward, terminated, last

    reset = env.reset_env if is_bare else env.reset
    return Stepper(
        env,
        reset,
        step,
        needs_step_count,
        obeys_time_limit,
        lambda *given: raw_step(env, *given).info,
    )
