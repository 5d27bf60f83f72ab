"""Envs as users write them."""

from typing import NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from dm_env import specs

from shoal.blocks.types import Env, EnvSpec, Observation
from shoal.envs import timesteps


class Params(NamedTuple):
    length: int = 4
    scale: float = 1.0
    noise: float = 0.0


def odd(limited: bool = True):
    """Observes 1, 3, 5, 7, and rewards `scale` times the action. So a weight w earns 16 w."""

    def observe(time):
        return Observation(jnp.array([2.0 * time + 1]))

    def init(key, params):
        return (jnp.int32(0), params), timesteps.restart(observe(0))

    def step(key, state, action):
        time, params = state[0] + 1, state[1]
        reward = params.scale * action[0] + params.noise * jax.random.normal(key)
        return (time, params), timesteps.transition(reward, observe(time), time >= params.length)

    action = specs.BoundedArray((1,), np.float32, -np.inf, np.inf)
    spec = EnvSpec(Observation(specs.Array((1,), np.float32)), action)

    def spec_for(params):
        return spec._replace(time_limit=int(params.length) if limited else None)

    return Env(spec_for(Params()), Params(), init, step, spec_for)


def twin():
    return odd()


class View(NamedTuple):
    zeta: jax.Array
    alpha: jax.Array


def named():
    """`odd`, with its features in a user's class."""
    inner = odd()

    def renamed(state, timestep):
        x = timestep.observation.features
        return state, timestep._replace(observation=Observation(View(x, jnp.zeros(2))))

    features = View(specs.Array((1,), np.float32), specs.Array((2,), np.float32))
    return Env(
        inner.spec._replace(observation=Observation(features)),
        inner.params,
        lambda *arguments: renamed(*inner.init(*arguments)),
        lambda *arguments: renamed(*inner.step(*arguments)),
    )


def short_cartpole():
    env, params = gymnax.make("CartPole-v1")
    return env, params.replace(max_steps_in_episode=7)


def small_snake(side: int = 5):
    return jumanji.make("Snake-v1", num_rows=side, num_cols=side, time_limit=20)


MADE_WITH = []


def with_options(goal=None, bounds=(-1.0, np.inf), size=(2, 2)):
    MADE_WITH.append((goal, bounds, size))
    return odd()
