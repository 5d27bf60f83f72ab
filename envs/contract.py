"""Checks an env in JAX against its spec, and fixes its dtypes so that loops can scan over it."""

from typing import Any

import dm_env
import jax
import jax.numpy as jnp

from shoal.blocks import rollout, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Env, Key, Observation, PyTree


def conform(env: Env) -> Env:
    """Traces an env to check it against its spec, and returns it with fixed output dtypes.

    Envs often start a state with Python numbers and step it to arrays of another dtype, which
    `lax.scan` rejects. Here each leaf of the state is promoted to the dtype that holds both.
    """
    if not isinstance(env.spec.observation, Observation):
        raise InputError("The env's spec.observation must be an Observation of dm_env specs.")
    spaces.check(env.spec)

    def init_and_step() -> tuple[PyTree, ...]:
        key = jax.random.key(0)
        first_state, first = env.init(key, env.params)
        next_state, second = env.step(key, first_state, spaces.zeros(env.spec.action))
        rollout.reported_metrics(env, next_state)
        return first_state, next_state, first.observation, second.observation, second.reward

    first_state, next_state, *observations, reward = jax.eval_shape(init_and_step)
    for obs in observations:
        _check_shapes("observation", obs, "its spec", env.spec.observation)
    _check_shapes("state after a step", next_state, "the first state", first_state)
    if reward.size != 1:
        raise InputError(f"The env's reward must be one number, but it has shape {reward.shape}.")
    state_dtypes = jax.tree.map(
        lambda a, b: a.dtype if a.dtype == b.dtype else jnp.promote_types(a.dtype, b.dtype),
        first_state,
        next_state,
    )
    obs_dtypes = jax.tree.map(spaces.dtype, env.spec.observation)

    def cast(state: PyTree, timestep: dm_env.TimeStep) -> tuple[PyTree, dm_env.TimeStep]:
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
        return cast(*env.init(key, params))

    def step(key: Key, state: PyTree, action: Array) -> tuple[PyTree, dm_env.TimeStep]:
        return cast(*env.step(key, state, jnp.asarray(action, env.spec.action.dtype)))

    return env._replace(init=init, step=step)


def _check_shapes(name: str, actual: PyTree, expected_name: str, expected: PyTree) -> None:
    def shapes(tree: PyTree) -> Any:
        return jax.tree.map(lambda x: str(list(x.shape)), tree)

    if jax.tree.flatten(shapes(actual)) != jax.tree.flatten(shapes(expected)):
        raise InputError(
            f"The env's {name} has shapes {shapes(actual)}, but {expected_name} has "
            f"{shapes(expected)}."
        )
