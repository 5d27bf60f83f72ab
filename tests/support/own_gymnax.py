"""Envs and wrappers with gymnax's interface, as users write them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper

jit = functools.partial(jax.jit, static_argnums=0)


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 4
    edge: float = 2.5


@struct.dataclass
class State(environment.EnvState):
    position: float


class Drift(environment.Environment):
    """A random walk, which terminates beyond an edge. The reward is its position."""

    default_params = Params()

    def reset_env(self, key, params):
        state = State(0, jax.random.uniform(key))
        return self.get_obs(state), state

    def move(self, key, state, action):
        return State(state.time + 1, state.position + action + 0.1 * jax.random.normal(key))

    def step_env(self, key, state, action, params):
        state = self.move(key, state, action)
        return self.get_obs(state), state, state.position, self.is_terminal(state, params), {}

    def is_terminal(self, state, params):
        return state.position > params.edge

    def get_obs(self, state, params=None, key=None):
        return jnp.array([[state.position], [state.time]])

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(-10, 10, (2, 1))


class OldDrift(Drift):
    """As for gymnax 0.0.x, the time limit is a part of `done`."""

    def is_terminal(self, state, params):
        return super().is_terminal(state, params) | (state.time >= params.max_steps_in_episode)


class Doubled(Drift):
    """Overrides `reset` and `step`, to double the observations."""

    def reset(self, key, params=None):
        obs, state = super().reset(key, params)
        return 2 * obs, state

    def step(self, key, state, action, params=None):
        obs, *rest = super().step(key, state, action, params)
        return 2 * obs, *rest


class OwnParams(NamedTuple):
    max_timesteps: int = 4
    edge: float = 2.5


class Opaque:
    """The same walk without gymnax's base class, with only gymnax 0.0.x's `reset` and `step`."""

    default_params = OwnParams()
    action_space, observation_space = Drift.action_space, Drift.observation_space

    def start(self, key, params):
        return Drift().reset_env(key, params)

    def advance(self, key, state, action, params):
        obs, state, reward, done, info = Drift().step_env(key, state, action, params)
        return obs, state, reward, done | (state.time >= params.max_timesteps), info

    @jit
    def reset(self, key, params):
        return self.start(key, params)

    @jit
    def step(self, key, state, action, params):
        step_key, reset_key = jax.random.split(key)
        obs, state, reward, done, info = self.advance(step_key, state, action, params)
        select = functools.partial(jnp.where, done)
        return (
            *jax.tree.map(select, self.start(reset_key, params), (obs, state)),
            reward,
            done,
            info,
        )


class OwnClass(Opaque):
    """With `reset_env` and `step_env` as well, as Craftax has."""

    reset_env, step_env = Opaque.start, Opaque.advance

    def start(self, key, params):
        return self.reset_env(key, params)

    def advance(self, key, state, action, params):
        return self.step_env(key, state, action, params)


class Timeless(environment.Environment):
    """Its state is a bare count, and it never ends by itself."""

    def __init__(self, params=None):
        self.params = params or environment.EnvParams()

    default_params = property(lambda self: self.params)
    action_space = Drift.action_space

    def reset_env(self, key, params):
        return {"parity": jnp.int32(0), "screen": jnp.zeros((64, 64), jnp.uint8)}, 0

    def step_env(self, key, state, action, params):
        obs = self.reset_env(key, params)[0] | {"parity": (state + 1) % 2}
        return obs, state + 1, 1.0, False, {}

    def observation_space(self, params):
        screen = spaces.Box(0, 255, (64, 64), jnp.uint8)
        return spaces.Dict({"parity": spaces.Discrete(2), "screen": screen})


class Fined(GymnaxWrapper):
    """Negates rewards, and subtracts 10 when an episode ends."""

    def step(self, key, state, action, params=None):
        obs, state, reward, terminated, truncated, info = self._env.step(key, state, action, params)
        return obs, state, -reward - 10 * (terminated | truncated), terminated, truncated, info


class OldDoubling:
    """Doubles observations. It has no base class, five results, and no final observation."""

    def __init__(self, env):
        self.inner = env

    def __getattr__(self, name):
        return getattr(self.inner, name)

    @jit
    def reset(self, key, params=None):
        obs, state = self.inner.reset(key, params)
        return 2 * obs, state

    @jit
    def step(self, key, state, action, params=None):
        obs, state, reward, done, _ = self.inner.step(key, state, action, params)
        return 2 * obs, state, reward, done, {}


class Stacked(GymnaxWrapper):
    """Stacks the last two observations, and clears the stack when an episode ends."""

    @jit
    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return jnp.stack([obs, obs]), (obs, state)

    @jit
    def step(self, key, state, action, params=None):
        before, state = state
        obs, state, reward, terminated, truncated, info = self._env.step(key, state, action, params)
        info["final_observation"] = jnp.stack([before, info["final_observation"]])
        stack = jnp.stack([jnp.where(terminated | truncated, obs, before), obs])
        return stack, (obs, state), reward, terminated, truncated, info


class Repeated(GymnaxWrapper):
    """Takes each action three times, or until the episode ends."""

    def step(self, key, state, action, params=None):
        def again(latest, key):
            _, state, total, terminated, truncated, _ = latest
            obs, state, reward, *rest = self._env.step(key, state, action, params)
            select = functools.partial(jnp.where, terminated | truncated)
            return jax.tree.map(select, latest, (obs, state, total + reward, *rest)), None

        keys = jax.random.split(key, 3)
        return jax.lax.scan(again, self._env.step(keys[0], state, action, params), keys[1:])[0]


class Shortened(GymnaxWrapper):
    """Adds a time limit of two steps, at which it resets the env itself."""

    @jit
    def step(self, key, state, action, params=None):
        obs, state, reward, terminated, truncated, info = self._env.step(key, state, action, params)
        late = state.time >= 2
        obs, state = jax.lax.cond(late, lambda: self._env.reset(key, params), lambda: (obs, state))
        return obs, state, reward, terminated, truncated | late, info


class Trials(GymnaxWrapper):
    """One episode of six steps, over as many of the env's as fit in it."""

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return obs, (0, state)

    def step(self, key, state, action, params=None):
        obs, inner, reward, *_, info = self._env.step(key, state[1], action, params)
        return obs, (state[0] + 1, inner), reward, state[0] == 5, False, info


class Batched(GymnaxWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.step = jax.vmap(env.step, (0, 0, 0, None))


class SelfTimed(Drift):
    """Keeps its time limit in an attribute, and jits its own step."""

    def __init__(self):
        self.episode_length, self.step = 3, jax.jit(self.step)

    def is_terminal(self, state, params):
        return super().is_terminal(state, params) | (state.time >= self.episode_length)


class NestedParams(NamedTuple):
    inner: Params = Params()
    bonus: float = 1.0


class Nested(GymnaxWrapper):
    """Nests the env's parameters inside its own."""

    default_params = NestedParams()

    def reset(self, key, params):
        return self._env.reset(key, params.inner)

    def step(self, key, state, action, params):
        obs, state, reward, *rest = self._env.step(key, state, action, params.inner)
        return obs, state, reward + params.bonus, *rest


class Carried(GymnaxWrapper):
    """Keeps an episode's parameters in its state, as domain randomisation does."""

    def reset(self, key, params):
        obs, state = self._env.reset(key, params)
        return obs, (state, params)

    def step(self, key, state, action, params):
        obs, inner, *rest = self._env.step(key, state[0], action, state[1])
        return obs, (inner, state[1]), *rest
