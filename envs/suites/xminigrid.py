"""The adapter for XLand-MiniGrid, and for its ports of MiniGrid."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import dm_env
import jax
import jax.numpy as jnp
import numpy as np
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Array, Env, EnvSpec, Key, Observation, PyTree, Video
from shoal.envs import contract, factories, imports, native, parameters, timesteps
from shoal.envs.suites import wrappers

# There are fewer kinds of tile, of colour, of rule and of goal than this.
_LABELS = range(16)
_BENCHMARK_HELP = "Name one, such as trivial-21k, which XLand then downloads from Hugging Face."


def _xminigrid() -> Any:
    return imports.optional("xminigrid", "xminigrid")


def ids() -> list[str]:
    """Returns the registered ids."""
    return [*_xminigrid().registered_environments()]


def _rulesets(benchmark: str, first: int, count: int) -> Any:
    """Returns some of a benchmark's rulesets. A count of 0 means all the rest."""
    if benchmark not in (known := _xminigrid().registered_benchmarks()):
        raise InputError(f"env.benchmark cannot be {benchmark!r}. {did_you_mean(benchmark, known)}")
    with contextlib.redirect_stdout(sys.stderr):
        every = _xminigrid().load_benchmark(benchmark)
    stop = first + count if count else every.num_rulesets()
    if not 0 <= first < stop <= every.num_rulesets():
        raise InputError(
            f"{benchmark} has {every.num_rulesets():,} rulesets, which env.first_ruleset = "
            f"{first:,} and env.num_rulesets = {count:,} do not fit."
        )
    return jax.tree.map(lambda x: jnp.asarray(x[first:stop]), every)


def factory(env_id: str) -> factories.EnvFactory:
    """Returns the factory for an id. XLand's own ids need a benchmark of rulesets."""
    env, params = _xminigrid().make(env_id)
    arguments = {"view_size": params.view_size, "max_steps": params.max_steps}

    def build(
        benchmark: str = "",
        first_ruleset: int = 0,
        num_rulesets: int = 0,
        show_rules: bool = False,
        **sizes: int,
    ) -> Env:
        for name, size in sizes.items():
            parameters.check_positive(name, size)
        shown = imports.optional("xminigrid.wrappers", "xminigrid").RulesAndGoalsObservationWrapper
        rulesets = _rulesets(benchmark, first_ruleset, num_rulesets) if benchmark else None
        return adapt(shown(env) if show_rules else env, params.replace(**sizes), rulesets)

    required = {}
    if hasattr(params, "ruleset"):
        arguments |= {"benchmark": "", "first_ruleset": 0, "num_rulesets": 0, "show_rules": False}
        required = {"benchmark": _BENCHMARK_HELP}
    return factories.EnvFactory(f"xminigrid:{env_id}", build, arguments, "minigrid", required)


def _without_resets(env: Any) -> Any:
    if wrappers.is_exactly(env, "xminigrid", "GymAutoResetWrapper", "DmEnvAutoResetWrapper"):
        return _without_resets(env._env)
    return wrappers.copy_with(env, _env=_without_resets(env._env)) if "_env" in vars(env) else env


def _feature(x: Any) -> specs.Array:
    """Bytes are pixels if they have three channels, and otherwise ids."""
    if x.dtype != np.uint8:
        return specs.Array(x.shape, x.dtype)
    if x.shape[2:] == (3,):
        return specs.BoundedArray(x.shape, np.uint8, 0, 255)
    return spaces.Feature(x.shape, np.uint8, labels=_LABELS)


def adapt(env: Any, params: Any = None, rulesets: Any = None) -> Env:
    """Converts an env to an `Env`. With a benchmark's `rulesets`, each episode has one of them."""
    if params is None:
        raise InputError(
            "An XLand-MiniGrid env needs its params. Give (env, params), as make returns."
        )
    env = _without_resets(env)

    def init(key: Key, _: PyTree) -> tuple[PyTree, dm_env.TimeStep]:
        task = params
        if rulesets is not None:
            ruleset = rulesets.sample_ruleset(jax.random.fold_in(key, jnp.uint32(2**31)))
            task = params.replace(ruleset=ruleset)
        inner = env.reset(task, key)
        return inner, timesteps.restart(native.to_observation(inner.observation))

    def step(key: Key, state: PyTree, action: Array) -> tuple[PyTree, dm_env.TimeStep]:
        inner = env.step(params, state, action)  # The state has the episode's rules.
        obs, terminated = native.to_observation(inner.observation), inner.discount == 0
        return inner, timesteps.transition(inner.reward, obs, terminated, inner.last())

    def render(states: Sequence[PyTree]) -> Video:
        drawn = params.replace(render_mode="rgb_array")
        return Video([env.render(drawn, state) for state in states], 0.2)

    _, first = jax.eval_shape(lambda: init(jax.random.key(0), ()))
    observation = Observation(jax.tree.map(_feature, first.observation.features))
    choices = specs.DiscreteArray(env.num_actions(params))
    spec = EnvSpec(observation, choices, time_limit=params.max_steps)
    return contract.conform(Env(spec, (), init, step, render=render, costly_reset=True))
