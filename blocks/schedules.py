"""A run's budget of steps, and schedules for values that change as it is spent.

Examples:
  >>> from shoal.blocks import schedules
  >>> budget = schedules.Budget(iterations=4, steps_per_iteration=100)
  >>> clock = budget.clock(1)
  >>> print(budget.steps, clock.progress, schedules.linear(clock.progress, start=8.0))
  400 0.25 6.0
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
import numpy as np

from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Clock, RolloutShape, Scalar

__all__ = ["DECAYS", "Budget", "WarmupShape", "budget", "constant", "cosine", "crosses", "linear"]


@runtime_checkable
class WarmupShape(RolloutShape, Protocol):
    """The settings of an agent that only collects data at first, such as one with replay."""

    @property
    def warmup_steps(self) -> int:
        """The environment steps before learning starts."""


class Budget(NamedTuple):
    """How long a run trains. Steps are counted here, in Python integers, which cannot overflow.

    Attributes:
      iterations: the number of iterations, each of one rollout and the learning that follows it.
      steps_per_iteration: the environment steps in one rollout.
    """

    iterations: int
    steps_per_iteration: int

    @property
    def steps(self) -> int:
        """The environment steps in the whole run."""
        return self.iterations * self.steps_per_iteration

    def clock(self, iteration: int | np.ndarray) -> Clock:
        """Makes the clock of an iteration.

        Args:
          iteration: the number of iterations before it, or a NumPy array of such numbers.

        Returns:
          A `Clock` whose leaves are NumPy arrays in the shape of `iteration`.
        """
        # float32 would round the last iterations of a long run up to 1, and their step size to 0.
        below_one = np.nextafter(np.float32(1), np.float32(0))
        share = np.asarray(np.asarray(iteration) / self.iterations, np.float32)
        progress = np.where(iteration < self.iterations, np.minimum(share, below_one), share)
        return Clock(np.asarray(iteration, np.int32), progress)

    def next_due(self, done: int, period: int) -> int:
        """Finds when something periodic, such as logging, is next due.

        Args:
          done: the number of iterations so far.
          period: the environment steps between one time and the next, or 0 for only at the end.

        Returns:
          The first number of iterations, above `done`, that reaches or passes another multiple of
          `period` steps. The end of the run is always due.
        """
        if not period:
            return self.iterations
        step = (done * self.steps_per_iteration // period + 1) * period
        # A fraction, because a float cannot hold every count of steps exactly.
        return min(math.ceil(Fraction(step) / self.steps_per_iteration), self.iterations)


def warmup_iterations(config: WarmupShape) -> int:
    """Returns how many iterations start within the first `warmup_steps` environment steps."""
    return math.ceil(Fraction(config.warmup_steps) / (config.num_envs * config.unroll_length))


def budget(steps: int, config: RolloutShape) -> Budget:
    """Rounds a number of environment steps down to whole iterations.

    Args:
      steps: the most steps that the run may take.
      config: has `num_envs` and `unroll_length`, as an agent's `Config` does. If it is also a
        `WarmupShape`, the budget must be longer than the warm-up.

    Returns:
      The budget.

    Raises:
      InputError: if the run would have no iteration, or none after the warm-up, or if its
        iterations or the steps in one would not fit in 32 bits.
    """
    per_iteration = config.num_envs * config.unroll_length
    iterations = int(steps) // per_iteration
    if iterations < 1:
        raise InputError(
            f"steps = {steps:,} is less than one iteration of num_envs * unroll_length = "
            f"{per_iteration:,}. Raise steps, or lower one of those."
        )
    if per_iteration > np.iinfo(np.int32).max:
        raise InputError(
            f"num_envs * unroll_length makes {per_iteration:,} steps in one iteration, and the "
            "limit is 2^31 - 1. Lower one of those."
        )
    if iterations > np.iinfo(np.int32).max:
        raise InputError(
            f"steps = {steps:,} makes {iterations:,} iterations, and the limit is 2^31 - 1. "
            "Lower steps, or raise num_envs or unroll_length."
        )
    warmup = warmup_iterations(config) if isinstance(config, WarmupShape) else 0
    if iterations <= warmup:
        raise InputError(
            f"steps = {steps:,} would all go on the warm-up, and nothing would be learned. Lower "
            f"warmup_steps, or raise steps to {(warmup + 1) * per_iteration:,} or more."
        )
    return Budget(iterations, per_iteration)


def crosses(clock: Clock, config: RolloutShape, period: int) -> Array:
    """Tells whether something periodic, such as a target update, is due in this iteration.

    Args:
      clock: the iteration's clock; may be traced.
      config: has `num_envs` and `unroll_length`, as an agent's `Config` does.
      period: the environment steps between one time and the next.

    Returns:
      Whether the iteration reaches or passes a multiple of `period` steps, in the clock's shape.
    """
    per_iteration, modulus = config.num_envs * config.unroll_length, jnp.uint32(period)
    iterations = (jnp.asarray(clock.iteration, jnp.uint32) + 1) % modulus
    # The steps so far, modulo the period, by long multiplication: the product overflows 32 bits.
    steps = jnp.uint32(0)
    for bit in f"{per_iteration % period:b}":
        steps = (2 * steps % modulus + int(bit) * iterations) % modulus
    return steps < min(per_iteration, period)


def constant(progress: Scalar, start: Scalar, end: Scalar = 0.0) -> Array:
    """Keeps a value at `start`.

    Args:
      progress: the share of the budget that is spent.
      start: the value; may be traced.
      end: ignored. It is here so that all schedules take the same arguments.

    Returns:
      `start`, in the shape of `progress`.
    """
    del end
    return jnp.full_like(progress, start, dtype=float)


def linear(progress: Scalar, start: Scalar, end: Scalar = 0.0) -> Array:
    """Moves a value from `start` to `end` in a straight line.

    Args:
      progress: the share of the budget that is spent.
      start: the value at progress 0; may be traced.
      end: the value at progress 1 and after; may be traced.

    Returns:
      The value, in the shape of `progress`.
    """
    return end + (start - end) * (1 - jnp.clip(progress, 0, 1))


def cosine(progress: Scalar, start: Scalar, end: Scalar = 0.0) -> Array:
    """Moves a value from `start` to `end` along half a cosine wave.

    See "SGDR: Stochastic Gradient Descent with Warm Restarts" (Loshchilov and Hutter, 2017),
    equation 5.

    Args:
      progress: the share of the budget that is spent.
      start: the value at progress 0; may be traced.
      end: the value at progress 1 and after; may be traced.

    Returns:
      The value, in the shape of `progress`.
    """
    return end + (start - end) * jnp.sin(jnp.pi / 2 * (1 - jnp.clip(progress, 0, 1))) ** 2


DECAYS: dict[str, Callable[[Scalar, Scalar], Array]] = {
    "constant": constant,
    "linear": linear,
    "cosine": cosine,
}
"""The schedules, by the names that `learning_rate_schedule` takes."""
