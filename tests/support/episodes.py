"""Quick ways to step an env in JAX."""

import jax


def quick_jit(function):
    """`jax.jit` without optimisation, which a few steps on small arrays would never repay."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def play_episode(env, choose_action, max_steps=600):
    """Returns the states and the time steps of one episode, the first time step included."""
    key, step = jax.random.key(0), quick_jit(env.step)
    state, timestep = quick_jit(env.init)(key, env.params)
    states, timesteps = [state], [jax.device_get(timestep)]
    while not timesteps[-1].last() and len(states) <= max_steps:
        state, timestep = step(key, state, choose_action(timesteps[-1].observation))
        states.append(state)
        timesteps.append(jax.device_get(timestep))
    return states, timesteps
