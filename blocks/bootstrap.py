"""The values of a rollout's next observations, with as few passes of the network as possible."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from shoal.blocks import platforms
from shoal.blocks.types import Array, PyTree, Transition

__all__ = ["next_values"]


def next_values(
    value_fn: Callable[..., Array], steps: Transition, values: Array, *inputs: PyTree
) -> Array:
    """Computes V(next_obs) from the values of the observations that were acted on.

    A step's next observation is the following step's observation, unless the episode or the rollout
    ended. After a termination no value is needed. So a CPU calls the network only for the last
    step, and for steps at which a time limit cut an episode. An accelerator, which would have to
    wait for each of those branches, calls it once for all steps.

    Args:
      value_fn: (one next observation, that step's `inputs`) -> a scalar value.
      steps: consecutive transitions, [T, B].
      values: the value of each step's `obs`, [T, B].
      *inputs: anything else that `value_fn` needs, such as the memory after each step, [T, B].

    Returns:
      The values, [T, B]. Where an episode terminated, the value is that of another observation, and
      the step's discount of 0 removes it.
    """
    missing = (steps.last & (steps.discount != 0)).at[-1].set(True)

    def fill_in(time_step: PyTree) -> Array:
        missing, known, *arguments = time_step
        computed = jax.lax.cond(missing.any(), jax.vmap(value_fn), lambda *_: known, *arguments)
        return jnp.where(missing, computed, known)

    known = jnp.roll(values, -1, axis=0)
    if platforms.is_accelerator():
        return jnp.where(missing, jax.vmap(jax.vmap(value_fn))(steps.next_obs, *inputs), known)
    return jax.lax.map(fill_in, (missing, known, steps.next_obs, *inputs))
