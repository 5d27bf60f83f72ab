"""The adapter for Craftax and Craftax-Classic."""

import contextlib
import importlib
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import dm_env
import jax
import numpy as np
from dm_env import specs

from shoal.blocks.types import Array, Env, EnvSpec, Key, Metrics, Observation, PyTree, Video
from shoal.envs import contract, factories, imports, native, parameters, timesteps

_PIXELS_PER_BLOCK = 16


class State(NamedTuple):
    """Craftax's own state, and its parameters."""

    inner: PyTree
    params: PyTree


def ids() -> list[str]:
    """Returns both games, each with symbolic observations or with pixels."""
    return [
        f"Craftax{game}-{view}-v1" for game in ("-Classic", "") for view in ("Symbolic", "Pixels")
    ]


def factory(env_id: str) -> factories.EnvFactory:
    """Returns the factory for an id. All of its settings are parameters."""
    make = imports.optional("craftax.craftax_env", "craftax").make_craftax_env_from_name

    def build() -> Env:
        with contextlib.redirect_stdout(io.StringIO()):
            return adapt(make(env_id, auto_reset=False))

    return factories.EnvFactory(f"craftax:{env_id}", build, {}, "craftax")


def adapt(env: Any, params: Any = None) -> Env:
    """Converts a Craftax env to an `Env`, whose episode metrics are its achievements."""
    params = env.default_params if params is None else params
    game = type(env).__module__.partition(".envs.")[0]
    # Under jit the rules and the making of a world are each traced once.
    reset, advance = jax.jit(env.reset_env), jax.jit(env.step_env)

    def init(key: Key, params: PyTree) -> tuple[State, dm_env.TimeStep]:
        obs, inner = reset(key, params)
        return State(inner, params), timesteps.restart(Observation(obs))

    def step(key: Key, state: State, action: Array) -> tuple[State, dm_env.TimeStep]:
        obs, inner, reward, done, _ = advance(key, state.inner, action, state.params)
        # `done` includes the time limit.
        terminated = env.is_terminal(inner, state.params.replace(max_timesteps=inner.timestep + 1))
        timestep = timesteps.transition(reward, Observation(obs), terminated, done)
        return State(inner, state.params), timestep

    def achievements(state: State) -> Metrics:
        known = importlib.import_module(f"{game}.constants").Achievement
        return {f"achievement/{x.name.lower()}": state.inner.achievements[x.value] for x in known}

    def render(states: Sequence[State]) -> Video:
        with contextlib.redirect_stdout(io.StringIO()):
            renderer = importlib.import_module(f"{game}.renderer")
            draw = jax.jit(renderer.make_craftax_pixel_renderer(_PIXELS_PER_BLOCK))
        frames = (np.asarray(draw(state.inner)).astype(np.uint8) for state in states)
        return Video([frame.repeat(2, axis=0).repeat(2, axis=1) for frame in frames], 0.15)

    _, first = jax.eval_shape(lambda: init(jax.random.key(0), params))
    spec = EnvSpec(
        native.observation_specs(first.observation), specs.DiscreteArray(env.num_actions)
    )

    def spec_for(params: PyTree) -> EnvSpec:
        parameters.check_positive("max_timesteps", params.max_timesteps)
        return spec._replace(time_limit=int(params.max_timesteps))

    adapted = Env(spec_for(params), params, init, step, spec_for, render, costly_reset=True)
    return contract.conform(adapted._replace(metrics=achievements))
