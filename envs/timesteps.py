"""Builds time steps for envs written in JAX. dm_env's own helpers cannot take traced bools."""

import dm_env
import jax.numpy as jnp

from shoal.blocks.types import Array, Observation, Scalar

__all__ = ["restart", "transition"]


def restart(obs: Observation) -> dm_env.TimeStep:
    """Builds the first time step of an episode.

    Args:
      obs: the first observation.

    Returns:
      A time step of type FIRST, with reward 0 and discount 1.
    """
    return dm_env.TimeStep(jnp.int8(dm_env.StepType.FIRST), jnp.float32(0), jnp.float32(1), obs)


def transition(
    reward: Scalar, obs: Observation, terminated: Array | bool, truncated: Array | bool = False
) -> dm_env.TimeStep:
    """Builds the time step that follows an action.

    Args:
      reward: the reward for the action, a scalar.
      obs: the next observation, from before any reset.
      terminated: whether the episode reached a terminal state, a scalar.
      truncated: whether a time limit ended the episode, a scalar. If both are true, the episode
        counts as terminated.

    Returns:
      A time step of type LAST if the episode ended, and otherwise MID. Its discount is 0 if the
      episode terminated, and otherwise 1.

    Examples:
      >>> import jax.numpy as jnp
      >>> from shoal.blocks.types import Observation
      >>> from shoal.envs import timesteps
      >>> obs = Observation(jnp.zeros(1))
      >>> timestep = timesteps.transition(1.0, obs, terminated=False, truncated=True)
      >>> bool(timestep.last()), float(timestep.discount)
      (True, 1.0)
    """
    last = jnp.logical_or(terminated, truncated).reshape(())
    return dm_env.TimeStep(
        jnp.where(last, jnp.int8(dm_env.StepType.LAST), jnp.int8(dm_env.StepType.MID)),
        jnp.asarray(reward, jnp.float32).reshape(()),
        jnp.logical_not(terminated).astype(jnp.float32).reshape(()),
        obs,
    )
