"""The wrapper that turns numbers from each step into episode metrics."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from dm_env import TimeStep

from shoal.blocks import rollout, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, HostEnv, Key, PyTree
from shoal.envs import episode_metrics as reductions
from shoal.envs.host import wrappers as on_host
from shoal.envs.wrappers import core
from shoal.envs.wrappers.core import Params, State


def episode_metrics(
    env: Any,
    names: Any,
    function: Callable[[PyTree, TimeStep], Mapping[str, Any]] | None = None,
) -> Any:
    """Reports numbers for each episode beside its return, such as its success or its cost.

    Args:
      env: an env in JAX, or a simulator. Without `function`, it must come straight from its
        suite, before any other of these wrappers.
      names: as in "success,cost:sum", or a list or a dict. After a name comes how an episode's
        values become one: `last`, which is the default, `sum`, `mean`, `max` or `min`. A name may
        have wildcards. Any reduction but `last` stays in the metric's name.
      function: for an env in JAX, (the state after a step, its time step) -> numbers by name. By
        default they come from the step's `info`, Brax's `metrics` or Jumanji's `extras`.

    Returns:
      The wrapped env. It keeps any metrics that it had.

    Raises:
      InputError: if a name is unknown, or its value is not one number.
    """
    if function or not isinstance(env, HostEnv):
        core.check(env)
    own = rollout.metric_names(env)
    wanted = [name for name in reductions.parse(names) if function or name not in own]
    if not wanted:
        return env
    if isinstance(env, HostEnv):
        return on_host.episode_metrics(env, wanted)
    if not (function or env.info):
        others = f", only {', '.join(own)}" if own else ""
        raise InputError(
            f"The env reports no episode metric {wanted[0]!r}{others}. To take one from a "
            "suite's env, apply wrappers.episode_metrics before any other wrapper."
        )

    def take(key: Key, state: PyTree, action: Array) -> tuple[PyTree, TimeStep, dict[str, Any]]:
        after, timestep = env.step(key, state, action)
        info = function(after, timestep) if function else env.info(key, state, action, after)
        return after, timestep, dict(reductions.entries(info))

    found: dict[str, tuple[str, str]] = {}

    def first_step(key: Key) -> None:
        *_, info = take(key, env.init(key, env.params)[0], spaces.zeros(env.spec.action))
        found.update(reductions.resolve(wanted, info))

    jax.eval_shape(first_step, jax.random.key(0))
    for name in found.keys() & {*own}:
        raise InputError(f"The env already has the episode metric {name!r}.")

    def init(key: Key, params: PyTree, _: Params) -> tuple[PyTree, PyTree, TimeStep]:
        inner, timestep = env.init(key, params)
        return inner, (jnp.int32(0), dict.fromkeys(found, jnp.float32(0))), timestep

    def step(key: Key, state: State, action: Array) -> tuple[State, TimeStep]:
        (inner, timestep, info), (count, totals) = take(key, state.inner, action), state.memory
        totals = {
            name: reductions.add(
                jnp, how, totals[name], count, jnp.float32(info[entry]).reshape(())
            )
            for name, (entry, how) in found.items()
        }
        score = rollout.reported_reward(env, inner, timestep)
        return State(inner, (count + 1, totals), state.params, score), timestep

    wrapped = core.build(env, init, step, lambda spec, _: spec, {})
    return wrapped._replace(
        metrics=lambda state: rollout.reported_metrics(env, state.inner) | state.memory[1]
    )
