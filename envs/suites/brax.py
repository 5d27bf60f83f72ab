"""The adapter for Brax. Brax is an extra, and is imported only when one of its envs is made."""

import contextlib
import functools
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import dm_env
import jax
import jax.numpy as jnp
import numpy as np
from dm_env import specs

from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Array, Env, EnvSpec, Key, PyTree, Video
from shoal.envs import contract, factories, native, parameters, timesteps
from shoal.envs.host import pools
from shoal.envs.suites import wrappers

_BACKENDS = ("spring", "positional", "generalized", "mjx")
_HOW_TO_INSTALL = 'Install the extra, with: pip install "shoal-rl[brax]"'


class Params(NamedTuple):
    """The time limit. The default is that of Brax's own trainers."""

    episode_length: int = 1000


class State(NamedTuple):
    """Brax's own state, the steps taken in the episode, and the parameters."""

    inner: PyTree
    time: Array
    params: Params


def ids() -> list[str]:
    """Returns Brax's tasks. They are listed here so that looking up a name imports nothing."""
    return [
        *("ant", "halfcheetah", "hopper", "humanoid", "humanoidstandup", "inverted_pendulum"),
        *("inverted_double_pendulum", "pusher", "reacher", "swimmer", "walker2d"),
    ]


@contextlib.contextmanager
def without_log_file(mujoco: Any) -> Iterator[None]:
    """Drops MuJoCo's warnings, which it would write to a file in the current directory."""
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(handler)


@contextlib.contextmanager
def _quiet_brax() -> Iterator[Any]:
    """Yields `brax.envs`, suppressing the notices that it prints and MuJoCo's log file."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.filterwarnings("ignore", module="(brax|jaxopt|mujoco)")
        try:
            import mujoco
            from brax import envs
        except ImportError as error:
            raise InputError(f"Brax's envs need {error.name}. {_HOW_TO_INSTALL}") from None
        with without_log_file(mujoco):
            yield envs


def _make(env_id: str, backends: tuple[str, ...], backend: str = "", **arguments: Any) -> Env:
    backend = backend or backends[0]
    if backend not in backends:
        hint = did_you_mean(backend, backends)
        raise InputError(f"env.backend cannot be {backend!r} for brax:{env_id}. {hint}")
    with _quiet_brax() as envs:
        import mujoco

        if backend != "mjx" and int(mujoco.__version__.split(".")[0]) >= 4:
            raise InputError(f"Brax's {backend} backend needs mujoco<4. {_HOW_TO_INSTALL}")
        env = envs.get_environment(env_id, backend=backend, **arguments)
        try:
            return adapt(env)
        except TypeError as error:
            if not env.sys.enable_fluid:
                raise
            raise InputError(
                f"brax:{env_id} cannot run: Brax's model of fluids calls jnp.clip(a_min=...), "
                "which this JAX no longer has."
            ) from error


def factory(env_id: str) -> factories.EnvFactory:
    """Returns the factory for a task. Its backend defaults to `spring`, the fastest."""
    backends = ("generalized",) if env_id == "swimmer" else _BACKENDS
    with _quiet_brax() as envs:
        arguments = factories.settable_arguments(envs._envs[env_id]) | {"backend": backends[0]}
    build = functools.partial(_make, env_id, backends)
    return factories.EnvFactory(f"brax:{env_id}", build, arguments)


def _layers(env: Any) -> Iterator[Any]:
    """Yields an env's wrappers from the outside in, and then the env itself."""
    yield env
    if "env" in vars(env):
        yield from _layers(env.env)


def _is_wrapper(env: Any, *class_names: str) -> bool:
    return wrappers.is_exactly(env, "brax.envs.wrappers.training", *class_names)


def _without_batching_or_resets(env: Any) -> Any:
    """Returns an env without the wrappers that batch or reset it, since Shoal does both itself."""
    if _is_wrapper(env, "DomainRandomizationVmapWrapper"):
        raise InputError(
            "Shoal batches envs itself, so it cannot take Brax's DomainRandomizationVmapWrapper."
        )
    if _is_wrapper(env, "AutoResetWrapper", "EvalWrapper", "VmapWrapper"):
        return _without_batching_or_resets(env.env)
    if "env" not in vars(env):
        return env
    is_batched = any(_is_wrapper(layer, "VmapWrapper") for layer in _layers(env))
    if is_batched and not _is_wrapper(env, "EpisodeWrapper"):
        raise InputError(
            f"Shoal batches envs itself, and {type(env).__name__} may expect a batch. Leave out "
            "Brax's VmapWrapper, or put it outermost."
        )
    return wrappers.copy_with(env, env=_without_batching_or_resets(env.env))


def _wrapper_time_limit(env: Any) -> int | None:
    """Returns the most steps that the env's EpisodeWrappers allow, or None if it has none."""
    limits = [
        math.ceil(layer.episode_length / layer.action_repeat)
        for layer in _layers(env)
        if _is_wrapper(layer, "EpisodeWrapper")
    ]
    return min(limits, default=None)


def adapt(env: Any) -> Env:
    """Converts a Brax env to an `Env`. Its time limit comes from any EpisodeWrapper."""
    env = _without_batching_or_resets(env)
    wrapper_limit = _wrapper_time_limit(env)
    params = Params(wrapper_limit) if wrapper_limit else Params()
    # Under jit the physics is traced once for all the programs that use it. Brax also changes a
    # state's dicts in place, and jit keeps that from reaching the caller's state.
    brax_reset, brax_step = jax.jit(env.reset), jax.jit(env.step)

    def init(key: Key, params: Params) -> tuple[State, dm_env.TimeStep]:
        inner = brax_reset(key)
        obs = native.to_observation(inner.obs)
        return State(inner, jnp.int32(0), params), timesteps.restart(obs)

    def step(key: Key, state: State, action: Array) -> tuple[State, dm_env.TimeStep]:
        inner, time = brax_step(state.inner, action), state.time + 1
        obs, truncated = native.to_observation(inner.obs), time >= state.params.episode_length
        done, wrapper_truncated = inner.done != 0, inner.info.get("truncation", 0) != 0
        terminated = done & jnp.logical_not(wrapper_truncated)
        timestep = timesteps.transition(inner.reward, obs, terminated, done | truncated)
        return State(inner, time, state.params), timestep

    def info(key: Key, state: State, action: Array, after: State) -> dict[str, Any]:
        return {**after.inner.info, **after.inner.metrics}

    _, first = jax.eval_shape(lambda: init(jax.random.key(0), params))
    observation_spec = native.observation_specs(first.observation)
    # Tasks whose motors have another range rescale the action themselves.
    action_spec = specs.BoundedArray((env.action_size,), np.float32, -1.0, 1.0)

    def spec_for(params: Params) -> EnvSpec:
        parameters.check_positive("episode_length", params.episode_length)
        if wrapper_limit and params.episode_length > wrapper_limit:
            raise InputError(
                f"env.episode_length = {params.episode_length} would have no effect: the env's "
                f"EpisodeWrapper ends episodes after {wrapper_limit} steps."
            )
        return EnvSpec(observation_spec, action_spec, time_limit=int(params.episode_length))

    def render(states: Sequence[State]) -> Video:
        physics = jax.device_get([state.inner.pipeline_state for state in states])
        with pools.drawing():
            from brax.io import image

            model = env.sys.mj_model
            camera = (
                "track" if any(model.cam(i).name == "track" for i in range(model.ncam)) else None
            )
            return Video(image.render_array(env.sys, physics, 360, 480, camera), float(env.dt))

    def render_html(states: Sequence[State]) -> str:
        from brax.io import html

        system = env.sys.tree_replace({"opt.timestep": env.dt})
        return html.render(system, [s.inner.pipeline_state for s in states], "100vh", colab=False)

    adapted = Env(spec_for(params), params, init, step, spec_for, costly_reset=True, info=info)
    if hasattr(env, "sys"):  # Only an env with Brax's physics can be drawn.
        adapted = adapted._replace(render=render, render_html=render_html)
    return contract.conform(adapted)
