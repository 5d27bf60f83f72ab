"""The adapter for MuJoCo Playground, whose physics is MJX."""

import contextlib
import functools
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import dm_env
import jax
import jax.numpy as jnp
import numpy as np
from dm_env import specs

from shoal.blocks import trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Env, EnvSpec, Key, PyTree, Video
from shoal.envs import contract, factories, imports, native, parameters, timesteps
from shoal.envs.host import pools
from shoal.envs.suites import wrappers
from shoal.envs.suites.brax import Params, without_log_file
from shoal.envs.wrappers import actions

# Shoal limits and repeats steps itself. Pixels need Warp, which fails under nested vmaps.
_NOT_SETTINGS = ("episode_length", "action_repeat", "vision", "impl")


class State(NamedTuple):
    """Playground's state, the steps so far, whether the physics gave NaN, and the parameters."""

    inner: PyTree
    time: Array
    unstable: Array
    params: Params


def _suite() -> Any:
    return imports.optional("mujoco_playground", "playground").dm_control_suite


def ids() -> list[str]:
    """Returns the DM Control tasks. Playground's others clone a repository when they are made."""
    return [*_suite().ALL_ENVS]


def _make(env_id: str, **settings: Any) -> Env:
    suite, mujoco = _suite(), imports.optional("mujoco", "playground")
    try:
        with without_log_file(mujoco):
            return adapt(suite.load(env_id, config_overrides=settings | {"impl": "jax"}))
    except AttributeError as error:
        if error.name != "find_body":
            raise
        raise InputError(
            f"playground:{env_id} cannot be made: Playground compares MuJoCo's version as text, "
            "and so takes 3.10 and later for older than 3.3."
        ) from error


def factory(env_id: str) -> factories.EnvFactory:
    """Returns the factory for a task. Its settings are the numbers in its config."""
    arguments = {
        name: value
        for name, value in _suite().get_default_config(env_id).items()
        if isinstance(value, factories.SCALAR_TYPES) and name not in _NOT_SETTINGS
    }
    build = functools.partial(_make, env_id)
    return factories.EnvFactory(f"playground:{env_id}", build, arguments, "playground")


def _is_for_training(env: Any) -> bool:
    return wrappers.is_exactly(env, "mujoco_playground", "BraxAutoResetWrapper") or (
        wrappers.is_exactly(env, "brax", "EpisodeWrapper", "VmapWrapper")
    )


def _bare(env: Any) -> tuple[Any, int, int]:
    """Returns an env without `wrap_for_brax_training`, its time limit and its action repeat."""
    limits = env.unwrapped._config
    while _is_for_training(env):
        limits, env = env if "episode_length" in vars(env) else limits, env.env
    layer = env
    while "env" in vars(layer):
        if _is_for_training(layer) or "Vmap" in type(layer).__name__:
            raise InputError(
                "Shoal resets and batches envs itself, so pass the env without its "
                f"{type(layer).__name__}."
            )
        layer = layer.env
    return env, getattr(limits, "episode_length", 1000), getattr(limits, "action_repeat", 1)


def adapt(env: Any) -> Env:
    """Converts a Playground env to an `Env`. Its `privileged_state` is for critics only."""
    env, episode_length, action_repeat = _bare(env)

    # Under jit the physics is traced once, and Playground's changes to a state's dicts stay inside.
    @functools.partial(jax.jit, static_argnums=0)
    def call(method: str, *arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):  # TensorFloat-32 makes the physics unstable.
            return getattr(env, method)(*arguments)

    def init(key: Key, params: Params) -> tuple[State, dm_env.TimeStep]:
        inner = call("reset", trees.as_key(key))
        state = State(inner, jnp.int32(0), jnp.array(False), params)
        return state, timesteps.restart(native.to_observation(inner.obs))

    def step(key: Key, state: State, action: Array) -> tuple[State, dm_env.TimeStep]:
        before, time = state.inner, state.time + 1
        if "rng" in before.info:  # With that key, a planner could foresee random events.
            before = before.replace(info=before.info | {"rng": trees.as_key(key)})
        inner = call("step", before, action)
        # One NaN would spoil the running statistics, and so the whole run.
        unstable = ~trees.all_finite((inner.obs, inner.reward))
        obs, reward = trees.select(unstable, (before.obs, 0.0), (inner.obs, inner.reward))
        ends = unstable | (inner.done != 0), time >= state.params.episode_length
        timestep = timesteps.transition(reward, native.to_observation(obs), *ends)
        return State(inner, time, unstable, state.params), timestep

    params = Params(episode_length)
    _, first = jax.eval_shape(lambda: init(jax.random.key(0), params))
    observation = native.observation_specs(first.observation)
    names = observation.features if isinstance(observation.features, dict) else ()
    box = specs.BoundedArray((env.action_size,), np.float32, -1.0, 1.0)
    spec = EnvSpec(observation, box, critic_only=tuple({"privileged_state"} & {*names}))

    def spec_for(params: Params) -> EnvSpec:
        parameters.check_positive("episode_length", params.episode_length)
        return spec._replace(time_limit=int(params.episode_length))

    def render(states: Sequence[State]) -> Video:
        physics = [state.inner.replace(info={}) for state in states]
        with pools.drawing(), contextlib.redirect_stderr(io.StringIO()):
            camera = 0 if env.mj_model.ncam else None
            return Video(env.render(physics, 360, 480, camera), float(env.dt))

    adapted = Env(spec_for(params), params, init, step, spec_for, render, costly_reset=True)
    adapted = adapted._replace(
        metrics=lambda state: {"unstable": state.unstable},
        info=lambda key, state, action, after: {**after.inner.info, **after.inner.metrics},
    )
    adapted = contract.conform(adapted)
    return adapted if action_repeat == 1 else actions.action_repeat(adapted, action_repeat)
