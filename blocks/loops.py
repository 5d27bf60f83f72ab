"""Loops that join an agent to an environment, for one run. `parallel` batches them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import rollout, schedules, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Agent, Array, Clock, Env, Key, Loop, Metrics, PyTree, RolloutShape

__all__ = ["RunState", "Trained", "chunk", "on_device", "whole_run"]


class RunState(NamedTuple):
    """All that one run needs to go on. Replace `hypers` to change them in mid-run."""

    key: Key
    agent: PyTree
    collector: rollout.CollectorState
    hypers: Any


class Trained(NamedTuple):
    """The end of a run: its state, its policy params, and its metrics by iteration."""

    state: RunState
    policy: PyTree
    metrics: Metrics


def on_device(agent: Agent, env: Env, config: RolloutShape) -> Loop:
    """A loop whose every step collects a rollout and learns from it (the Anakin architecture).

    Its metrics are the agent's, those of `rollout.episode_metrics`, and `finite`: whether the new
    policy params, and every metric whose name ends in "loss", are free of NaN and infinity. An
    agent that reports 0 `updates`, as in a warm-up, has no losses to check.
    """
    collector = rollout.collector(env, agent.actor, config.num_envs, config.unroll_length)

    def init(key: Key, hypers: Any, env_params: PyTree = env.params) -> RunState:
        key, agent_key, env_key = jax.random.split(key, 3)
        hypers = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), hypers)
        learner = trees.as_arrays(agent.init(agent_key, hypers))
        return RunState(key, learner, collector.init(env_key, env_params), hypers)

    def step(state: RunState, clock: Clock) -> tuple[RunState, Metrics]:
        key, act_key, learn_key = jax.random.split(state.key, 3)
        params = agent.policy(state.agent, state.hypers, clock)
        envs, experience, episodes = collector.step(act_key, state.collector, params)
        learner, metrics = agent.step(learn_key, state.agent, experience, state.hypers, clock)
        for name, value in metrics.items():
            if name in (*episodes, "finite", "run", "step") or jnp.shape(value):
                raise InputError(
                    f"The agent's metric {name!r} must be a scalar, with a name other than run, "
                    "step, episodes, return, length and finite."
                )
        losses = [value for name, value in metrics.items() if name.endswith("loss")]
        finite = trees.all_finite(losses) | (metrics.get("updates", 1) == 0)
        finite &= trees.all_finite(agent.policy(learner, state.hypers, clock))
        return RunState(key, learner, envs, state.hypers), {**episodes, **metrics, "finite": finite}

    return Loop(init, step)


def whole_run(agent: Agent, env: Env, config: RolloutShape, steps: int) -> Callable[..., Trained]:
    """Training from initialisation on, as one pure function for your own jit, vmap and pmap.

    Args:
      agent: the learning rule.
      env: the environment.
      config: the agent's `Config`.
      steps: the budget, which is rounded down to whole iterations.

    Returns:
      A function (key, hypers, env params = the env's own) -> `Trained`.
    """
    loop, budget = on_device(agent, env, config), schedules.budget(steps, config)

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
