"""Collects rollouts: steps an actor in a batch of environments, and tracks their episodes.

Examples:
  >>> import jax
  >>> from shoal.blocks import rollout
  >>> from shoal.blocks.types import Actor
  >>> from shoal.envs import toy
  >>> env = toy.constant(reward=2.0, length=3)
  >>> actor = Actor(init=lambda: (), step=lambda key, params, memory, inputs: (memory, 0, ()))
  >>> collector = rollout.collector(env, actor, num_envs=2, unroll_length=4)
  >>> state = jax.jit(collector.init)(jax.random.key(0), env.params)
  >>> state, experience, metrics = jax.jit(collector.step)(jax.random.key(1), state, ())
  >>> print(experience.steps.last[:, 0], metrics["episodes"], metrics["return"])
  [False False  True False] 2 6.0
"""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from dm_env import TimeStep

from shoal.blocks import control_flow, platforms, rematerialization, replicas, sums, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import (
    Actor,
    ActorInput,
    Array,
    Env,
    HostEnv,
    Key,
    Metrics,
    Observation,
    PyTree,
    Rollout,
    Transition,
)

__all__ = [
    "Collector",
    "CollectorState",
    "collector",
    "episode_metrics",
    "step_keys",
    "training_env",
]


# In a loop's metrics, and in logs, the names of an env's episode metrics start with this.
METRIC = "metric."


class CopyNumber(NamedTuple):
    """An env parameter that a collector sets to each copy's place among its run's envs."""

    number: Any = -1


class Lane(NamedTuple):
    """The state of one environment and its actor, with the episode's return and length so far.

    `return_remainder` is the return's rounding error: see `sums.add`.
    """

    env_state: PyTree
    obs: Observation
    memory: PyTree
    episode_return: Array
    episode_length: Array
    return_remainder: Array


class CollectorState(NamedTuple):
    """The state of a collector's envs between rollouts.

    Attributes:
      lanes: each env's state, observation, actor memory, and episode return and length so far,
        with leaves [B, ...].
      env_params: the env parameters that new episodes start with.
    """

    lanes: Lane
    env_params: PyTree


class Collector(NamedTuple):
    """The pure functions that collect rollouts.

    Attributes:
      init: (key, env params) -> state.
      step: (key, state, policy params) -> (state, rollout, `episode_metrics`).
    """

    init: Callable[[Key, PyTree], CollectorState]
    step: Callable[[Key, CollectorState, PyTree], tuple[CollectorState, Rollout, Metrics]]


def episode_metrics(
    last: Array,
    returns: Array,
    lengths: Array,
    axis_name: str | None = None,
    metrics: Metrics | None = None,
) -> Metrics:
    """Summarises the episodes that ended in a rollout.

    Args:
      last: whether an episode ended at each step, [T, B].
      returns: the episode's return up to and including each step, [T, B].
      lengths: its length at each step, [T, B].
      axis_name: the axis of the replicas whose episodes are all counted, or None.
      metrics: the env's own metrics of the episode at each step, by name, each [T, B].

    Returns:
      The scalars `episodes`, which is how many ended, and their mean `return`, `length` and each
      `metric.NAME`. The means are NaN if none ended: that is missing data, not a return of zero.
    """
    named = {"return": returns, "length": lengths}
    named |= {METRIC + name: x for name, x in (metrics or {}).items()}
    totals = jnp.stack([jnp.where(last, x, 0.0).sum() for x in named.values()])
    episodes, totals = replicas.total((last.sum(), totals), axis_name)
    means = {name: total / episodes for name, total in zip(named, totals, strict=True)}
    return {"episodes": episodes} | means


def check_metric(name: str, value: Any) -> None:
    """Raises `InputError` unless the value of an episode metric is one number."""
    what = f"a {type(value).__name__}"
    is_number = isinstance(value, numbers.Real)
    if hasattr(value, "dtype"):
        what = f"{value.dtype}{[*value.shape]}"
        is_number = value.size == 1 and getattr(value.dtype, "kind", "O") in "biuf"
    if not is_number:
        raise InputError(f"The episode metric {name!r} must be one number, but it is {what}.")


def reported_metrics(env: Env, state: PyTree) -> Metrics:
    """Returns an episode's metrics so far, as float32 scalars, or raises `InputError`."""
    metrics = env.metrics(state) if env.metrics else {}
    if not (isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)):
        raise InputError(f"The env's metrics must be a dict of numbers by name, not {metrics!r}.")
    for name, value in metrics.items():
        check_metric(name, value)
    return {name: jnp.asarray(value, jnp.float32).reshape(()) for name, value in metrics.items()}


def metric_names(env: Env | HostEnv) -> list[str]:
    """Returns the names of an env's episode metrics, in order."""
    if isinstance(env, HostEnv):
        return sorted(env.metrics)

    def at_the_start() -> Metrics:
        return reported_metrics(env, env.init(jax.random.key(0), env.params)[0])

    return sorted(jax.eval_shape(at_the_start)) if env.metrics else []


def _is_copy_number(node: Any) -> bool:
    return isinstance(node, CopyNumber)


def has_copy_number(env_params: PyTree) -> bool:
    """Returns whether an env's parameters differ between a run's copies."""
    return any(map(_is_copy_number, jax.tree.leaves(env_params, is_leaf=_is_copy_number)))


def _for_copy(env_params: PyTree, number: Array) -> PyTree:
    return jax.tree.map(
        lambda x: CopyNumber(number) if _is_copy_number(x) else x,
        env_params,
        is_leaf=_is_copy_number,
    )


def reported_reward(env: Env, state: PyTree, timestep: TimeStep) -> Array:
    """Returns what the step that led to a state and its time step adds to reported returns."""
    return env.score(state) if env.score else timestep.reward


def training_env(env: Env, config: object) -> Env:
    """Selects the env that an agent learns in. It is evaluated in `env` either way.

    Args:
      env: an environment written in JAX.
      config: the agent's `Config`, which may have the setting `self_play`.

    Returns:
      `env.self_play` if the env has two players and that setting is true, and otherwise `env`.
    """
    if env.spec.num_players == 1 or not getattr(config, "self_play", False):
        return env
    if env.self_play is None:
        raise InputError(
            "Wrappers do not apply in self-play. Leave them out, or set self_play=false to train "
            "against the env's own opponent."
        )
    if getattr(config, "memory", "none") != "none":
        raise InputError(
            "In self-play both players would share one memory. Set memory=none or self_play=false."
        )
    return env.self_play._replace(params=env.params)


def step_keys(key: Key, unroll_length: int, num_envs: int) -> Key:
    """Splits a key into those of every step of a rollout.

    Args:
      key: the rollout's key.
      unroll_length: T, the steps of each env.
      num_envs: B, the number of envs.

    Returns:
      Keys [T, B, 3]: for the actor, for the env's step, and for any reset.
    """
    return jax.random.split(key, (unroll_length, num_envs, 3))


def _reset_by_select(lanes: Lane, ended: Array, start: Callable[[Any], Lane]) -> Lane:
    """Computes a reset for every env, and keeps those of the envs whose episodes ended."""

    def reset() -> Lane:
        return jax.vmap(trees.select)(ended, start(slice(None)), lanes)

    # An accelerator would have to wait for its host to take the branch.
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(ended.any(), reset, lambda: lanes), default=reset
    )


def _reset_by_loop(lanes: Lane, ended: Array, start: Callable[[Any], Lane]) -> Lane:
    """Resets only the envs whose episodes ended, in batches.

    If none ended the loop does nothing, even under vmap, where `lax.cond` runs both branches.
    """

    def reset(batch_size: int) -> Lane:
        def reset_batch(carry: tuple[Lane, Array]) -> tuple[Lane, Array]:
            _, waiting = carry
            (rows,) = jnp.nonzero(waiting, size=batch_size, fill_value=len(waiting))
            new = start(jnp.minimum(rows, len(waiting) - 1)), jnp.zeros(batch_size, bool)
            return jax.tree.map(lambda old, x: old.at[rows].set(x, mode="drop"), carry, new)

        most = math.ceil(len(ended) / batch_size)
        return rematerialization.while_loop(
            lambda carry: carry[1].any(), reset_batch, (lanes, ended), most
        )[0]

    # An accelerator resets many envs in the time of one.
    return jax.lax.platform_dependent(
        cpu=lambda: reset(math.ceil(len(ended) / 8)), default=lambda: reset(len(ended))
    )


def collector(
    env: Env, actor: Actor, num_envs: int, unroll_length: int, axis_name: str | None = None
) -> Collector:
    """Builds the functions that collect rollouts. An env is reset whenever its episode ends.

    Args:
      env: an environment written in JAX.
      actor: chooses the actions.
      num_envs: B, the number of copies of the env.
      unroll_length: T, the steps of each copy in a rollout.
      axis_name: the axis of the replicas that the envs are split over, or None. Each replica then
        needs its own keys.

    Returns:
      A `Collector` whose rollouts have leaves [T, B, ...].
    """

    def start(key: Key, number: Array, env_params: PyTree, memory: PyTree) -> Lane:
        env_state, timestep = env.init(key, _for_copy(env_params, number))
        return trees.as_arrays(
            Lane(
                env_state, timestep.observation, memory, jnp.zeros(()), jnp.int32(0), jnp.zeros(())
            )
        )

    def advance(keys: Key, lane: Lane, params: PyTree) -> tuple[Lane, Transition]:
        act_key, step_key, _ = keys
        first = lane.episode_length == 0
        memory, action, extras = actor.step(
            act_key, params, lane.memory, ActorInput(lane.obs, first, lane.env_state)
        )
        env_state, timestep = env.step(step_key, lane.env_state, action)
        reward, last, next_obs = timestep.reward, timestep.last(), timestep.observation
        transition = Transition(
            lane.obs, first, action, reward, timestep.discount, last, next_obs, extras
        )
        score = reported_reward(env, env_state, timestep)
        total, remainder = sums.add(lane.episode_return, lane.return_remainder, score)
        lane = Lane(env_state, next_obs, memory, total, lane.episode_length + 1, remainder)
        return trees.as_arrays(lane), transition

    def reset(keys: Key, lanes: Lane, ended: Array, env_params: PyTree) -> Lane:
        def start_rows(rows: Any) -> Lane:
            return jax.vmap(start, (0, 0, None, 0))(
                keys[rows],
                replicas.positions(len(keys), axis_name)[rows],
                env_params,
                trees.take(lanes.memory, rows),
            )

        return (_reset_by_loop if env.costly_reset else _reset_by_select)(lanes, ended, start_rows)

    def init(key: Key, env_params: PyTree) -> CollectorState:
        keys = jax.random.split(key, replicas.share("num_envs", num_envs, axis_name))
        lanes = jax.vmap(lambda key, number: start(key, number, env_params, actor.init()))(
            keys, replicas.positions(len(keys), axis_name)
        )
        return CollectorState(lanes, trees.as_arrays(env_params))

    def step(
        key: Key, state: CollectorState, params: PyTree
    ) -> tuple[CollectorState, Rollout, Metrics]:
        def step_envs(lanes: Lane, keys: Key) -> tuple[Lane, PyTree]:
            lanes, steps = jax.vmap(advance, (0, 0, None))(keys, lanes, params)
            if platforms.is_accelerator() and unroll_length == 1:
                # Outside a loop, a step fused with its reset copies each leaf that it updates.
                lanes = jax.lax.optimization_barrier(lanes)
            next_lanes = reset(keys[:, 2], lanes, steps.last, state.env_params)
            own = env.metrics and jax.vmap(lambda lane: reported_metrics(env, lane.env_state))(
                lanes
            )
            return next_lanes, (steps, lanes.episode_return, lanes.episode_length, own)

        keys = step_keys(key, unroll_length, len(state.lanes.episode_length))
        lanes, (steps, returns, lengths, own) = control_flow.scan(step_envs, state.lanes, keys)
        rollout = Rollout(steps, state.lanes.memory)
        metrics = episode_metrics(steps.last, returns, lengths, axis_name, own)
        return state._replace(lanes=lanes), rollout, metrics

    return Collector(init, step)
