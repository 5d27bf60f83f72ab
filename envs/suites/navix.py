"""The adapter for Navix, in its version 0.7 for Python 3.11 and in its version 4."""

from collections.abc import Sequence
from typing import Any

import dm_env
import jax
import numpy as np
from dm_env import specs

from shoal.blocks import spaces, trees
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Array, Env, EnvSpec, Key, Observation, PyTree, Video
from shoal.envs import contract, factories, imports, native, parameters, timesteps

_OF_IDS = ("symbolic", "symbolic_first_person", "categorical", "categorical_first_person")
_OF_PIXELS = ("rgb", "rgb_first_person")
# The kinds of entity, which outnumber the colours and the states.
_LABELS = range(11)


def _navix() -> Any:
    return imports.optional("navix", "navix")


def ids() -> list[str]:
    """Returns the registered ids."""
    return sorted(_navix().registry())


def factory(env_id: str) -> factories.EnvFactory:
    """Returns the factory for an id. Its defaults are those of `navix.make`."""
    example = _navix().make(env_id)
    penalty = "penalty_coeff" if "penalty_coeff" in vars(example) else "penality_coeff"
    arguments = {
        "observation": example.observation_fn.__name__,
        "max_steps": example.max_steps,
        "penalty_coeff": float(getattr(example, penalty)),
    }

    def build(**settings: Any) -> Env:
        view, max_steps, coefficient = (arguments | settings).values()
        if view not in (known := (*_OF_IDS, *_OF_PIXELS)):
            raise InputError(f"env.observation cannot be {view!r}. {did_you_mean(view, known)}")
        parameters.check_positive("max_steps", max_steps)
        env = _navix().make(env_id, observation_fn=getattr(_navix().observations, view))
        return adapt(env.replace(max_steps=max_steps, **{penalty: coefficient}))

    return factories.EnvFactory(f"navix:{env_id}", build, arguments, "minigrid")


def adapt(env: Any) -> Env:
    """Converts a Navix env to an `Env`."""
    views = _navix().observations
    has_ids, has_pixels = (
        env.observation_fn in [getattr(views, name) for name in names]
        for names in (_OF_IDS, _OF_PIXELS)
    )

    def with_state(inner: PyTree, **changes: Any) -> PyTree:
        return inner.replace(state=inner.state.replace(**changes))

    def init(key: Key, params: PyTree) -> tuple[PyTree, dm_env.TimeStep]:
        inner = env.reset(trees.as_key(key))
        # The cache is a picture of the whole grid, which every env would carry from step to step.
        inner = with_state(inner, cache=None) if has_ids else inner
        return inner, timesteps.restart(Observation(inner.observation))

    def step(key: Key, state: PyTree, action: Array) -> tuple[PyTree, dm_env.TimeStep]:
        # `step` would reset an episode that has ended. With the state's own key, a planner could
        # foresee random events.
        inner = env._step(with_state(state, key=trees.as_key(key)), action)
        obs = Observation(inner.observation)
        return inner, timesteps.transition(
            inner.reward, obs, inner.is_termination(), inner.is_done()
        )

    def render(states: Sequence[PyTree]) -> Video:
        cache = _navix().rendering.cache.RenderingCache.init(states[0].state.grid)
        draw = jax.jit(lambda inner: views.rgb(inner.state.replace(cache=cache)))
        return Video([np.asarray(draw(state), np.uint8) for state in states], 0.2)

    _, first = jax.eval_shape(lambda: init(jax.random.key(0), ()))
    features = native.observation_specs(first.observation).features
    if has_ids:
        features = spaces.Feature(features.shape, features.dtype, labels=_LABELS)
    elif has_pixels:
        features = specs.BoundedArray(features.shape, np.uint8, 0, 255)
    choices = specs.DiscreteArray(len(env.action_set))
    spec = EnvSpec(Observation(features), choices, time_limit=env.max_steps)
    return contract.conform(Env(spec, (), init, step, render=render, costly_reset=True))
