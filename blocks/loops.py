"""Loops that join an agent to an environment, for one run. `parallel` batches them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import gradients, replicas, rollout, schedules, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import (
    Agent,
    Array,
    Clock,
    Env,
    Key,
    Loop,
    Metrics,
    PyTree,
    Rollout,
    RolloutShape,
)

__all__ = ["Fed", "RunState", "Trained", "chunk", "fed", "on_device", "whole_run"]

# Envs split their keys, which folds in small numbers. This one keeps clear of those.
_RESTARTS = 2**31 + 2


class RunState(NamedTuple):
    """All that one run needs to go on. Replace `hypers` to change them in mid-run."""

    key: Key
    agent: PyTree
    collector: PyTree
    hypers: Any


class Trained(NamedTuple):
    """The end of a run: its state, its policy params, and its metrics by iteration."""

    state: RunState
    policy: PyTree
    metrics: Metrics


def _begin(
    agent: Agent, key: Key, hypers: Any, start: Callable[[Key], PyTree], axis_name: str | None
) -> RunState:
    key, agent_key, env_key = jax.random.split(key, 3)
    hypers = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), hypers)
    learner = trees.as_arrays(agent.init(agent_key, hypers))
    return RunState(key, learner, start(replicas.own_key(env_key, axis_name)), hypers)


def _keys(key: Key, axis_name: str | None) -> tuple[Key, Key, Key]:
    """The run's next key, which replicas share, and this replica's for acting and for learning."""
    key, act_key, learn_key = jax.random.split(key, 3)
    return key, replicas.own_key(act_key, axis_name), replicas.own_key(learn_key, axis_name)


def _learn(
    agent: Agent,
    key: Key,
    state: RunState,
    experience: Rollout,
    clock: Clock,
    axis_name: str | None,
) -> tuple[PyTree, Metrics]:
    """The agent's step, with `finite` among its metrics."""
    learner, metrics = agent.step(key, state.agent, experience, state.hypers, clock)
    for name, value in metrics.items():
        if name in ("run", "step", "episodes", "return", "length", "finite") or jnp.shape(value):
            raise InputError(
                f"The agent's metric {name!r} must be a scalar, with a name other than run, "
                "step, episodes, return, length and finite."
            )
    metrics = replicas.mean(metrics, axis_name)
    losses = [value for name, value in metrics.items() if name.endswith("loss")]
    finite = trees.all_finite(losses) | (metrics.get("updates", 1) == 0)
    finite &= trees.all_finite(agent.policy(learner, state.hypers, clock))
    return learner, {**metrics, "finite": finite}


def on_device(agent: Agent, env: Env, config: RolloutShape, axis_name: str | None = None) -> Loop:
    """A loop whose every step collects a rollout and learns from it (the Anakin architecture).

    Its metrics are the agent's, those of `rollout.episode_metrics`, and `finite`: whether the new
    policy params, and every metric whose name ends in "loss", are free of NaN and infinity. An
    agent that reports 0 `updates`, as in a warm-up, has no losses to check.

    To split one run's data, give the same `axis_name` to this, to the agent's `make` and to `pmap`,
    and the same key to every replica. The sizes in `config` are those of the whole run.
    """
    if not isinstance(env, Env):
        raise InputError("This loop needs an Env written in JAX. For a simulator, see loops.fed.")
    collector = rollout.collector(
        env, agent.actor, config.num_envs, config.unroll_length, axis_name
    )

    def init(key: Key, hypers: Any, env_params: PyTree = env.params) -> RunState:
        return _begin(agent, key, hypers, lambda key: collector.init(key, env_params), axis_name)

    def step(state: RunState, clock: Clock) -> tuple[RunState, Metrics]:
        key, act_key, learn_key = _keys(state.key, axis_name)
        params = agent.policy(state.agent, state.hypers, clock)
        envs, experience, episodes = collector.step(act_key, state.collector, params)
        learner, metrics = _learn(agent, learn_key, state, experience, clock, axis_name)
        return RunState(key, learner, envs, state.hypers), episodes | metrics

    return Loop(init, gradients.differentiable(step))


class Fed(NamedTuple):
    """The pure parts of a loop whose rollouts are collected elsewhere (the Sebulba architecture).

    Attributes:
      init: (key, hypers) -> state. Its `collector` is a key for each env, to start it with.
      actor_inputs: (state, clock, ahead) -> (policy params, keys) for the next rollout; or,
        if `ahead`, for the one after it, which can then be collected while the next is learned.
      step: (state, clock, rollout, (ended, returns, lengths)) -> (state, metrics). The last three
        are [T, B], for `rollout.episode_metrics`.
    """

    init: Callable[[Key, Any], RunState]
    actor_inputs: Callable[[RunState, Clock, Any], tuple[PyTree, Key]]
    step: Callable[[RunState, Clock, Rollout, Sequence[Array]], tuple[RunState, Metrics]]


def fed(agent: Agent, config: RolloutShape, axis_name: str | None = None) -> Fed:
    """`on_device` for an env on the host. Fed the same steps, it reaches the same state."""

    def start(key: Key) -> Key:
        return jax.random.split(key, replicas.share("num_envs", config.num_envs, axis_name))

    def actor_inputs(state: RunState, clock: Clock, ahead: Any) -> tuple[PyTree, Key]:
        key = jnp.where(ahead, _keys(state.key, axis_name)[0], state.key)
        _, act_key, _ = _keys(key, axis_name)
        keys = rollout.step_keys(act_key, config.unroll_length, len(state.collector))
        return agent.policy(state.agent, state.hypers, clock), keys

    def step(
        state: RunState, clock: Clock, experience: Rollout, episodes: Sequence[Array]
    ) -> tuple[RunState, Metrics]:
        key, _, learn_key = _keys(state.key, axis_name)
        learner, metrics = _learn(agent, learn_key, state, experience, clock, axis_name)
        # Envs that are started again later must not replay the episodes that they began with.
        later = jax.vmap(lambda own: jax.random.fold_in(own, jnp.uint32(_RESTARTS)))
        state = RunState(key, learner, later(state.collector), state.hypers)
        ended, returns, lengths = episodes
        return state, rollout.episode_metrics(ended, returns, lengths, axis_name) | metrics

    return Fed(lambda key, hypers: _begin(agent, key, hypers, start, axis_name), actor_inputs, step)


def whole_run(
    agent: Agent, env: Env, config: RolloutShape, steps: int, axis_name: str | None = None
) -> Callable[..., Trained]:
    """Training from initialisation on, as one pure function for your own jit, vmap and pmap.

    Its derivatives pass through targets and through the env: see `gradients.differentiable`.

    Args:
      agent: the learning rule.
      env: the environment.
      config: the agent's `Config`.
      steps: the budget, which is rounded down to whole iterations.
      axis_name: as for `on_device`.

    Returns:
      A function (key, hypers, env params = the env's own) -> `Trained`.
    """
    loop, budget = on_device(agent, env, config, axis_name), schedules.budget(steps, config)

    def train(key: Key, hypers: Any, env_params: PyTree = env.params) -> Trained:
        clocks = budget.clock(np.arange(budget.iterations))
        state, metrics = jax.lax.scan(loop.step, loop.init(key, hypers, env_params), clocks)
        policy = agent.policy(state.agent, state.hypers, budget.clock(budget.iterations))
        return Trained(state, policy, metrics)

    return train


def chunk(loop: Loop, state: PyTree, clocks: Clock, count: Array) -> tuple[PyTree, Metrics]:
    """Steps a loop through the first `count` of `clocks`.

    `count` is traced, so one compiled program serves chunks of every length, and where a host
    pauses to log or evaluate cannot change a run by a single bit.

    Returns:
      The new state, and metrics with a row for each clock. Rows from `count` on are zero.
    """
    clocks = trees.as_arrays(clocks)
    # Under jit, finding the metrics' shapes and building the loop share one trace.
    step = jax.jit(loop.step)
    _, shapes = step.eval_shape(state, trees.take(clocks, 0))
    blank = jax.tree.map(lambda x: jnp.zeros((len(clocks.iteration), *x.shape), x.dtype), shapes)

    def body(i: Array, carry: tuple[PyTree, Metrics]) -> tuple[PyTree, Metrics]:
        state, rows = carry
        state, metrics = step(state, trees.take(clocks, i))
        return state, jax.tree.map(lambda column, x: column.at[i].set(x), rows, metrics)

    return jax.lax.fori_loop(0, count, body, (state, blank))
