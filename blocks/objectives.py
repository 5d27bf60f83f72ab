"""Whole training runs as scores, for search methods that stay on the device.

A higher score is better. A run that diverged, or that has no return, scores minus infinity, which
ranks last under `argmax` and `argsort`. NaN would rank first.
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
    """The mean height of a learning curve, from the mean return of each iteration, [T].

    An iteration in which no episode ended, and whose return is NaN, keeps the height before it.
    Those before the first episode's end do not count. Weighing by time, and not by episodes, keeps
    short episodes from being favoured. It takes a NumPy array too, and then compiles nothing.
    """
    chex.assert_rank(returns, 1)
    xp = returns.__array_namespace__()
    latest = xp.maximum.accumulate(xp.where(xp.isnan(returns), -1, xp.arange(len(returns))))
    count = xp.sum(latest >= 0)
    total = xp.sum(xp.where(latest >= 0, returns[latest], 0))
    return xp.where(count > 0, total / xp.maximum(count, 1), xp.nan)


def or_last(scores: Any, finite: Any = True) -> Any:
    """Scores, with minus infinity for each that is not finite or whose run is not `finite`."""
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
    """Training and scoring as one pure function, for your own jit, vmap and scan.

    Args:
      agent: the learning rule.
      env: the environment.
      config: the agent's `Config`.
      steps: each run's budget, which is rounded down to whole iterations.
      measure: `final` is the greedy policy's mean return at the end. `area` is that of `area`, over
        the episodes of training.
      eval_episodes: how many episodes `final` plays.
      eval_seed: sets those episodes, which are the same for all runs.

    Returns:
      A function (keys [S], `Hypers` whose leaves are [N] or scalars) -> scores [N, S]. Each of the
      N configurations is trained with each key. If every leaf is a scalar, the scores are [S].
    """
    Setting("measure", "", choices=MEASURES).check(measure)
    Setting("eval_episodes", 1, at_least=1).check(eval_episodes)
    train = loops.whole_run(agent, env, config, steps)
    max_steps = env.spec.time_limit or evaluation.FALLBACK_MAX_STEPS

    def one(run: tuple[Key, Any]) -> Array:
        _, params, metrics = train(*run)
        if measure == "area":
            return or_last(area(metrics["return"]), metrics["finite"].all())
        keys = evaluation.episode_keys(eval_seed, jnp.arange(eval_episodes))
        played = evaluation.evaluate(keys, env, agent.eval_actor, params, env.params, max_steps)
        return or_last(played.returns.mean(), metrics["finite"].all())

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
        return parallel.in_slices(one, runs).reshape(grid)

    return scores


def _is_list(node: Any) -> bool:
    return isinstance(node, list)
