"""Making an env keep the contract that loops rely on."""

from typing import Any

import dm_env
import jax
import jax.numpy as jnp

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Env, Key, Observation, PyTree


def conform(env: Env) -> Env:
    """Checks an env against its spec by tracing it, and gives all its outputs fixed dtypes.

    Envs often start a state with Python numbers and step it to arrays of another dtype, which
    `lax.scan` refuses. Here each leaf takes the dtype that holds both.
    """
    if not isinstance(env.spec.observation, Observation):
        raise InputError("The env's spec.observation must be an Observation of dm_env specs.")
    spaces.check(env.spec)

    def probe() -> tuple[PyTree, ...]:
        key = jax.random.key(0)
        start, first = env.init(key, env.params)
        state, later = env.step(key, start, spaces.zeros(env.spec.action))
        return start, state, first.observation, later.observation, later.reward

    start, state, *observations, reward = jax.eval_shape(probe)
    for obs in observations:
        _check_shapes("observation", obs, "its spec", env.spec.observation)
    _check_shapes("state after a step", state, "the first state", start)
    if reward.size != 1:
        raise InputError(f"The env's reward must be one number, but it has shape {reward.shape}.")
    state_dtypes = jax.tree.map(
        lambda a, b: a.dtype if a.dtype == b.dtype else jnp.promote_types(a.dtype, b.dtype),
        start,
        state,
    )
    obs_dtypes = jax.tree.map(spaces.dtype, env.spec.observation)

    def settle(state: PyTree, timestep: dm_env.TimeStep) -> tuple[PyTree, dm_env.TimeStep]:
        # dm_env's `restart` leaves the reward and the discount as None.
        reward = 0.0 if timestep.reward is None else timestep.reward
        discount = 1.0 if timestep.discount is None else timestep.discount
        return jax.tree.map(jnp.asarray, state, state_dtypes), dm_env.TimeStep(
            jnp.asarray(timestep.step_type, jnp.int8).reshape(()),
            jnp.asarray(reward, jnp.float32).reshape(()),
            jnp.asarray(discount, jnp.float32).reshape(()),
            jax.tree.map(jnp.asarray, timestep.observation, obs_dtypes),
        )

    def init(key: Key, params: PyTree) -> tuple[PyTree, dm_env.TimeStep]:
        return settle(*env.init(key, params))

    def step(key: Key, state: PyTree, action: Array) -> tuple[PyTree, dm_env.TimeStep]:
        return settle(*env.step(key, state, jnp.asarray(action, env.spec.action.dtype)))

    return env._replace(init=init, step=step)


def _check_shapes(what: str, got: PyTree, against: str, expected: PyTree) -> None:
    def shapes(tree: PyTree) -> Any:
        return jax.tree.map(lambda x: str(list(x.shape)), tree)

    if jax.tree.flatten(shapes(got)) != jax.tree.flatten(shapes(expected)):
        raise InputError(
            f"The env's {what} has shapes {shapes(got)}, but {against} has {shapes(expected)}."
        )
