"""The budget of a run, and values that change over it."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Clock, RolloutShape, Scalar

__all__ = ["DECAYS", "Budget", "budget", "constant", "cosine", "crosses", "linear"]


class Budget(NamedTuple):
    """How long a run trains. Steps are counted here, in Python integers, which cannot overflow."""

    iterations: int
    steps_per_iteration: int

    @property
    def steps(self) -> int:
        """The environment steps that the run takes."""
        return self.iterations * self.steps_per_iteration

    def clock(self, iteration: int | np.ndarray) -> Clock:
        """The clock at one iteration, or the clocks at an array of them."""
        # float32 would round the last iterations of a long run up to 1, and their step size to 0.
        below_one = np.nextafter(np.float32(1), np.float32(0))
        share = np.asarray(np.asarray(iteration) / self.iterations, np.float32)
        progress = np.where(iteration < self.iterations, np.minimum(share, below_one), share)
        return Clock(np.asarray(iteration, np.int32), progress)

    def next_due(self, done: int, period: int) -> int:
        """The count of iterations, after `done`, that next crosses a multiple of `period` steps.

        The end of the run is always due. With a period of 0, nothing else is.
        """
        if not period:
            return self.iterations
        step = (done * self.steps_per_iteration // period + 1) * period
        return min(-(-step // self.steps_per_iteration), self.iterations)


def warmup_iterations(config: RolloutShape) -> int:
    """How many iterations start within a `Config`'s `warmup_steps`, if it has that setting."""
    return -(-getattr(config, "warmup_steps", 0) // (config.num_envs * config.unroll_length))


def budget(steps: int, config: RolloutShape) -> Budget:
    """The whole iterations that fit in `steps`, which is never exceeded, and outlast a warm-up."""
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
    if iterations <= warmup_iterations(config):
        raise InputError(
            f"steps = {steps:,} would all go on the warm-up, and nothing would be learned. Lower "
            f"warmup_steps, or raise steps to {(warmup_iterations(config) + 1) * per_iteration:,} "
            "or more."
        )
    return Budget(iterations, per_iteration)


def crosses(clock: Clock, config: RolloutShape, period: int) -> Array:
    """Whether this iteration reaches or passes a multiple of `period` steps."""
    per_iteration, modulus = config.num_envs * config.unroll_length, jnp.uint32(period)
    iterations = (jnp.asarray(clock.iteration, jnp.uint32) + 1) % modulus
    # The steps so far, modulo the period, by long multiplication: the product overflows 32 bits.
    steps = jnp.uint32(0)
    for bit in f"{per_iteration % period:b}":
        steps = (2 * steps % modulus + int(bit) * iterations) % modulus
    return steps < min(per_iteration, period)


def constant(progress: Scalar, start: Scalar, end: Scalar = 0.0) -> Array:
    """`start` throughout."""
    del end
    return jnp.full_like(progress, start, dtype=float)


def linear(progress: Scalar, start: Scalar, end: Scalar = 0.0) -> Array:
    """A straight line from `start` at progress 0 to `end` at 1, and level after that."""
    return end + (start - end) * (1 - jnp.clip(progress, 0, 1))


def cosine(progress: Scalar, start: Scalar, end: Scalar = 0.0) -> Array:
    """Half a cosine wave from `start` at progress 0 to `end` at 1, and level after that."""
    return end + (start - end) * jnp.sin(jnp.pi / 2 * (1 - jnp.clip(progress, 0, 1))) ** 2


DECAYS: dict[str, Callable[[Scalar, Scalar], Array]] = {
    "constant": constant,
    "linear": linear,
    "cosine": cosine,
}
