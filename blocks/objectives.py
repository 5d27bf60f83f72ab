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

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp

from shoal.blocks import evaluation, loops, parallel, rollout, trees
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


def check_measure(measure: str, metrics: Sequence[str]) -> None:
    """Raises `InputError` unless runs in an env with these episode metrics have such a score."""
    named = (f"{sign}{rollout.METRIC}{name}" for name in metrics for sign in ("", "-"))
    Setting("measure", "", choices=(*MEASURES, *named)).check(measure)


def column(measure: str) -> tuple[str, int]:
    """Returns the column of an evaluation that a measure is the mean of, and its sign."""
    if measure in MEASURES:
        return "return", 1
    return measure.removeprefix("-"), -1 if measure.startswith("-") else 1


def measured(measure: str, episodes: evaluation.Episodes) -> Array:
    """Returns each evaluation episode's score, [E]."""
    name, sign = column(measure)
    metric = name.removeprefix(rollout.METRIC)
    return episodes.returns if name == "return" else sign * episodes.metrics[metric]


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
        under the training returns. "metric.NAME" is the mean of one of the env's episode metrics
        after training, and "-metric.NAME" is minus that.
      eval_episodes: how many episodes "final" plays.
      eval_seed: the seed of those episodes, which are the same for all runs.

    Returns:
      A function from (keys [S], `Hypers` whose leaves are [N] or scalars) to scores [N, S]. Each of
      the N configurations is trained with each key. If every leaf is a scalar, the scores are [S].
      A leaf whose default is an array has that array's axes last.
    """
    check_measure(measure, rollout.metric_names(env))
    Setting("eval_episodes", 1, at_least=1).check(eval_episodes)
    train = loops.whole_run(agent, env, config, steps)
    max_steps = env.spec.time_limit or evaluation.FALLBACK_MAX_STEPS

    def score(run: tuple[Key, Any]) -> Array:
        _, params, metrics = train(*run)
        if measure == "area":
            return or_last(area(metrics["return"]), metrics["finite"].all())
        keys = evaluation.episode_keys(eval_seed, jnp.arange(eval_episodes))
        episodes = evaluation.evaluate(keys, env, agent.eval_actor, params, env.params, max_steps)
        return or_last(measured(measure, episodes).mean(), metrics["finite"].all())

    def scores(keys: Key, hypers: Any) -> Array:
        keys = trees.as_key(keys)
        hypers = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), hypers, is_leaf=_is_numbers)
        ranks = _ranks(hypers)
        shapes = {*map(_leading_shape, jax.tree.leaves(hypers), jax.tree.leaves(ranks))} - {()}
        if keys.ndim != 1 or len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
            raise InputError(
                "An objective takes keys [S], and hypers whose leaves are all [N] or scalars, "
                f"before any axes of their own. These keys are {list(keys.shape)}, and the leaves "
                f"{sorted(map(list, shapes))}."
            )
        grid = (*next(iter(shapes), ()), len(keys))

        def for_each_run(x: Array, rank: int) -> Array:
            own = x.shape[x.ndim - rank :]
            return jnp.broadcast_to(jnp.expand_dims(x, -1 - rank), grid + own).reshape(-1, *own)

        runs = jnp.broadcast_to(keys, grid).reshape(-1), jax.tree.map(for_each_run, hypers, ranks)
        return parallel.in_slices(score, runs).reshape(grid)

    return scores


def _is_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(jnp.ndim(x) == 0 for x in jax.tree.leaves(node))


def _ranks(hypers: Any) -> Any:
    """Returns the number of axes that each leaf has in a single run, as its default shows."""
    ranks = jax.tree.map(lambda _: 0, hypers)
    fields: Any = dataclasses.fields(hypers) if dataclasses.is_dataclass(hypers) else ()
    for field in (f for f in fields if f.default_factory is not dataclasses.MISSING):
        default, value = field.default_factory(), getattr(hypers, field.name)
        pairs = zip(jax.tree.leaves(default), jax.tree.leaves(value), strict=True)
        structure: object = jax.tree.structure(default)
        if structure != jax.tree.structure(value) or not all(
            (*_leading_shape(x, jnp.ndim(like)), *jnp.shape(like)) == x.shape for like, x in pairs
        ):
            raise InputError(
                f"{field.name} must have the shapes {jax.tree.map(jnp.shape, default)}, after any "
                f"axis over configurations. It has {jax.tree.map(jnp.shape, value)}."
            )
        ranks = dataclasses.replace(ranks, **{field.name: jax.tree.map(jnp.ndim, default)})
    return ranks


def _leading_shape(x: Array, rank: int) -> tuple[int, ...]:
    return x.shape[: x.ndim - rank]
