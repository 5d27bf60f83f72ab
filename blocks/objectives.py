"""Scores of whole training runs, for hyperparameter searches that stay on the device.

A higher score is better. A run that diverged, or that has no return, scores minus infinity, which
ranks last under `argmax` and `argsort`. NaN would rank first.

Examples:
  >>> import numpy as np
  >>> from shoal.blocks import objectives
  >>> print(objectives.area(np.array([np.nan, 2.0, np.nan, 8.0])))  # (2 + 2 + 8) / 3
  4.0
  >>> print(objectives.or_last(np.array([1.0, np.nan])))
  [  1. -inf]
"""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from shoal.blocks import evaluation, loops, parallel, trees
from shoal.blocks.errors import InputError
from shoal.blocks.settings import Setting
from shoal.blocks.types import Agent, Array, Env, Key, RolloutShape

__all__ = ["area", "objective", "or_last"]

MEASURES = ("final", "area")


def area(returns: Any) -> Any:
    """Computes the area under a learning curve, divided by the curve's length.

    An iteration in which no episode ended repeats the return before it. Iterations before the first
    episode ended do not count. Weighting by time, and not by episodes, avoids favouring short
    episodes.

    Args:
      returns: each iteration's mean return, or NaN where no episode ended, [T]. With a NumPy array,
        nothing is compiled.

    Returns:
      The curve's mean height, a scalar. It is NaN if no episode ended at all.
    """
    chex.assert_rank(returns, 1)
    xp = returns.__array_namespace__()
    latest = xp.maximum.accumulate(xp.where(xp.isnan(returns), -1, xp.arange(len(returns))))
    count = xp.sum(latest >= 0)
    total = xp.sum(xp.where(latest >= 0, returns[latest], 0))
    return xp.where(count > 0, total / xp.maximum(count, 1), xp.nan)


def or_last(scores: Any, finite: Any = True) -> Any:
    """Replaces the scores of failed runs with minus infinity, so that they rank last.

    Args:
      scores: a JAX or NumPy array of any shape. A score that is NaN or infinite has failed.
      finite: False where a run diverged, whatever its score; broadcast against `scores`.

    Returns:
      The scores, in the same shape.
    """
    xp = scores.__array_namespace__()
    return xp.where(xp.isfinite(scores) & finite, scores, -xp.inf)


def objective(
    agent: Agent,
    env: Env,
    config: RolloutShape,
    steps: int,
    *,
    measure: str = "final",
    eval_episodes: int = 128,
    eval_seed: int = 0,
) -> Callable[[Key, Any], Array]:
    """Builds one pure function that trains and scores runs, for your own jit, vmap and scan.

    Args:
      agent: the learning rule.
      env: an environment written in JAX.
      config: the agent's `Config`, or any object with its `num_envs` and `unroll_length`.
      steps: each run's budget, which is rounded down to whole iterations.
      measure: "final" for the greedy policy's mean return after training, or "area" for the `area`
        under the training returns.
      eval_episodes: how many episodes "final" plays.
      eval_seed: the seed of those episodes, which are the same for all runs.

    Returns:
      A function from (keys [S], `Hypers` whose leaves are [N] or scalars) to scores [N, S]. Each of
      the N configurations is trained with each key. If every leaf is a scalar, the scores are [S].
    """
    Setting("measure", "", choices=MEASURES).check(measure)
    Setting("eval_episodes", 1, at_least=1).check(eval_episodes)
    train = loops.whole_run(agent, env, config, steps)
    max_steps = env.spec.time_limit or evaluation.FALLBACK_MAX_STEPS

    def score(run: tuple[Key, Any]) -> Array:
        _, params, metrics = train(*run)
        if measure == "area":
            return or_last(area(metrics["return"]), metrics["finite"].all())
        keys = evaluation.episode_keys(eval_seed, jnp.arange(eval_episodes))
        episodes = evaluation.evaluate(keys, env, agent.eval_actor, params, env.params, max_steps)
        return or_last(episodes.returns.mean(), metrics["finite"].all())

    def scores(keys: Key, hypers: Any) -> Array:
        keys = trees.as_key(keys)
        hypers = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), hypers, is_leaf=_is_list)
        shapes = {leaf.shape for leaf in jax.tree.leaves(hypers)} - {()}
        if keys.ndim != 1 or len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
            raise InputError(
                "An objective takes keys [S], and hypers whose leaves are all [N] or scalars. "
                f"These keys are {list(keys.shape)}, and the leaves {sorted(map(list, shapes))}."
            )
        grid = (*next(iter(shapes), ()), len(keys))
        runs = jax.tree.map(
            lambda x: jnp.broadcast_to(x, grid).reshape(-1),
            (keys, jax.tree.map(lambda x: x[..., None], hypers)),
        )
        return parallel.in_slices(score, runs).reshape(grid)

    return scores


def _is_list(node: Any) -> bool:
    return isinstance(node, list)
