"""Brax environments. Brax is an extra, and is imported only when one of them is made."""

import contextlib
import functools
import io
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import dm_env
import jax
import jax.numpy as jnp
import numpy as np
from dm_env import specs

from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Array, Env, EnvSpec, Key, PyTree
from shoal.envs import contract, factories, native, timesteps
from shoal.envs.suites import attributes

_BACKENDS = ("spring", "positional", "generalized", "mjx")
_INSTALL = 'Install the extra, with: pip install "shoal-rl[brax]"'


class Params(NamedTuple):
    """The time limit. The default is that of Brax's own trainers."""

    episode_length: int = 1000


class State(NamedTuple):
    """Brax's own state, the steps taken in the episode, and the parameters."""

    inner: PyTree
    time: Array
    params: Params


def ids() -> list[str]:
    """Brax's tasks. They are listed here so that looking a name up needs no import."""
    return [
        *("ant", "halfcheetah", "hopper", "humanoid", "humanoidstandup", "inverted_pendulum"),
        *("inverted_double_pendulum", "pusher", "reacher", "swimmer", "walker2d"),
    ]


@contextlib.contextmanager
def _brax() -> Iterator[Any]:
    """`brax.envs`, without the notices that it prints, and the log file that MuJoCo leaves."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.filterwarnings("ignore", module="(brax|jaxopt|mujoco)")
        try:
            import mujoco
            from brax import envs
        except ImportError as error:
            raise InputError(f"Brax's envs need {error.name}. {_INSTALL}") from None
        handler = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(lambda message: None)
        try:
            yield envs
        finally:
            mujoco.set_mju_user_warning(handler)


def _make(env_id: str, backends: tuple[str, ...], backend: str = "", **arguments: Any) -> Env:
    backend = backend or backends[0]
    if backend not in backends:
        hint = did_you_mean(backend, backends)
        raise InputError(f"env.backend cannot be {backend!r} for brax:{env_id}. {hint}")
    with _brax() as envs:
        import mujoco

        if backend != "mjx" and int(mujoco.__version__.split(".")[0]) >= 4:
            raise InputError(f"Brax's {backend} backend needs mujoco<4. {_INSTALL}")
        try:
            return adapt(envs.get_environment(env_id, backend=backend, **arguments))
        except TypeError as error:
            if "a_min" not in str(error):
                raise
            raise InputError(
                f"brax:{env_id} cannot run: Brax's model of fluids calls jnp.clip(a_min=...), "
                "which this JAX no longer has."
            ) from None


def factory(env_id: str) -> factories.EnvFactory:
    """The factory for a task. Its backend is `spring`, the fastest, wherever the task has that."""
    backends = ("generalized",) if env_id == "swimmer" else _BACKENDS
    with _brax() as envs:
        arguments = factories.simple_arguments(envs._envs[env_id]) | {"backend": backends[0]}
    return factories.EnvFactory(
        f"brax:{env_id}", functools.partial(_make, env_id, backends), arguments
    )


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if "env" in vars(env):
        yield from _layers(env.env)


def _is_wrapper(env: Any, *names: str) -> bool:
    return type(env).__module__ == "brax.envs.wrappers.training" and type(env).__name__ in names


def _single(env: Any) -> Any:
    """An env without the wrappers that batch or reset it, since Shoal does both itself."""
    if _is_wrapper(env, "DomainRandomizationVmapWrapper"):
        raise InputError(
            "Shoal batches envs itself, so it cannot take Brax's DomainRandomizationVmapWrapper."
        )
    if _is_wrapper(env, "AutoResetWrapper", "EvalWrapper", "VmapWrapper"):
        return _single(env.env)
    if "env" not in vars(env):
        return env
    is_batched = any(_is_wrapper(layer, "VmapWrapper") for layer in _layers(env))
    if is_batched and not _is_wrapper(env, "EpisodeWrapper"):
        raise InputError(
            f"Shoal batches envs itself, and {type(env).__name__} may expect a batch. Leave out "
            "Brax's VmapWrapper, or put it outermost."
        )
    return attributes.copy_with(env, env=_single(env.env))


def adapt(env: Any) -> Env:
    """A Brax environment as an `Env`. Any EpisodeWrapper gives it its time limit."""
    env = _single(env)
    timers = [layer for layer in _layers(env) if _is_wrapper(layer, "EpisodeWrapper")]
    longest = min((math.ceil(t.episode_length / t.action_repeat) for t in timers), default=None)
    params = Params(longest) if longest else Params()
    # Under jit the physics is traced once for all the programs that use it, and Brax's habit of
    # changing a state's dicts in place cannot reach the caller's state.
    reset, advance = jax.jit(env.reset), jax.jit(env.step)

    def init(key: Key, params: Params) -> tuple[State, dm_env.TimeStep]:
        inner = reset(key)
        return State(inner, jnp.int32(0), params), timesteps.restart(
            native.to_observation(inner.obs)
        )

    def step(key: Key, state: State, action: Array) -> tuple[State, dm_env.TimeStep]:
        inner, time = advance(state.inner, action), state.time + 1
        obs, truncated = native.to_observation(inner.obs), time >= state.params.episode_length
        done, timed_out = inner.done != 0, inner.info.get("truncation", 0) != 0
        terminated = done & jnp.logical_not(timed_out)
        timestep = timesteps.transition(inner.reward, obs, terminated, done | truncated)
        return State(inner, time, state.params), timestep

    _, first = jax.eval_shape(lambda: init(jax.random.key(0), params))
    # Tasks whose motors have another range stretch the action to it themselves.
    action = specs.BoundedArray((env.action_size,), np.float32, -1.0, 1.0)

    def spec_for(params: Params) -> EnvSpec:
        if params.episode_length < 1:
            raise InputError(f"env.episode_length = {params.episode_length} must be at least 1.")
        if longest and params.episode_length > longest:
            raise InputError(
                f"env.episode_length = {params.episode_length} would have no effect: the env's "
                f"EpisodeWrapper ends episodes after {longest} steps."
            )
        observation = native.observation_specs(first.observation)
        return EnvSpec(observation, action, time_limit=int(params.episode_length))

    return contract.conform(Env(spec_for(params), params, init, step, spec_for, costly_reset=True))
