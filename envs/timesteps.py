"""Time steps for envs written in JAX. dm_env's own helpers cannot take traced flags."""

import dm_env
import jax.numpy as jnp

from shoal.blocks.types import Array, Observation, Scalar

__all__ = ["restart", "transition"]


def restart(obs: Observation) -> dm_env.TimeStep:
    """The first time step of an episode."""
    return dm_env.TimeStep(jnp.int8(dm_env.StepType.FIRST), jnp.float32(0), jnp.float32(1), obs)


def transition(
    reward: Scalar, obs: Observation, terminated: Array | bool, truncated: Array | bool = False
) -> dm_env.TimeStep:
    """A later time step. If both flags are set the episode terminated, and nothing follows it."""
    last = jnp.logical_or(terminated, truncated).reshape(())
    return dm_env.TimeStep(
        jnp.where(last, jnp.int8(dm_env.StepType.LAST), jnp.int8(dm_env.StepType.MID)),
        jnp.asarray(reward, jnp.float32).reshape(()),
        jnp.logical_not(terminated).astype(jnp.float32).reshape(()),
        obs,
    )
