"""An adapted env behaves as it does through its suite's own interface.

Each case has an input for `envs.adapt`, and a reference player of the same env that uses none of
Shoal's code. Both take the same seeds and actions, and must record the same `Step`s.
"""

import contextlib
import functools
import inspect
import random
from typing import Any, NamedTuple

import ale_py
import brax.envs
import chex
import dm_env
import envpool
import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import own_gymnax
import pytest
from brax.envs.wrappers import dm_env as brax_dm_env
from brax.envs.wrappers import training as brax_wrappers
from episodes import quick_jit
from gymnasium import vector
from gymnasium import wrappers as gw
from gymnax.wrappers import brax as gymnax_brax
from jumanji import wrappers as jw
from jumanji.environments import Maze
from jumanji.environments.routing.maze.generator import ToyGenerator
from own_simulators import DmCount, Keys, noisy

from shoal import envs
from shoal.blocks import spaces
from shoal.blocks.types import HostEnv
from shoal.envs.host import pools

gymnasium.register_envs(ale_py)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Step(NamedTuple):
    """What followed an action, or a reset. The observation is from before any further reset."""

    obs: Any
    reward: float = 0.0
    terminated: bool = False
    last: bool = False
    mask: Any = None


class Case(NamedTuple):
    """`player` is seed -> (reset: key -> step, act: (key, action) -> step)."""

    source: Any
    player: Any
    length: int = 14
    endings: frozenset = frozenset({"truncated"})


BOTH, TERMINATED, NONE = ({"terminated", "truncated"}, {"terminated"}, set())
POOL_KEYS = np.asarray(jax.random.key_data(jax.random.split(jax.random.key(7), 2)))


@functools.cache
def step_key(time):
    return jax.random.key(time)


def shoal_on_device(env):
    init, step, state = quick_jit(env.init), quick_jit(env.step), None

    def record(outcome):
        nonlocal state
        state, timestep = outcome[0], jax.device_get(outcome[1])
        _, reward, discount, (features, mask) = timestep
        return Step(features, reward, discount == 0, timestep.last(), mask)

    return lambda key: record(init(key, env.params)), lambda k, a: record(step(k, state, a))


def shoal_on_host(pool):
    """Plays the second env of a pool. The first takes the same actions."""
    obs = pool.obs

    def act(key, action):
        nonlocal obs
        step = pool.step(None, np.stack([action] * 2), None)
        obs, step = step.obs, jax.tree.map(lambda x: x[1], step)
        features, mask = step.next_obs
        return Step(features, step.reward, step.discount == 0, step.last, mask)

    return lambda key: jax.tree.map(lambda x: x[1], obs), act


def play(players, spec, length):
    """Returns each player's steps under the same random actions, which obey any mask."""
    rng, records = np.random.default_rng(0), [[] for _ in players]
    for key in map(step_key, range(length)):
        if not records[0] or records[0][-1].last:
            for (reset, _), record in zip(players, records, strict=True):
                start = reset(key)
                record.append(start if isinstance(start, Step) else Step(start[0], mask=start[1]))
        if spaces.is_continuous(spec):
            action = rng.uniform(-1, 1, spec.action.shape).astype(np.float32)
            action = action.clip(spec.action.minimum, spec.action.maximum)
        else:
            mask, choices = records[0][-1].mask, np.array(spaces.num_values(spec))
            scores = (1 + rng.random(spaces.logits_shape(spec))) * (1 if mask is None else mask)
            if spec.joint_mask:
                action = np.int32(np.unravel_index(scores.argmax(), scores.shape))
            else:
                action = np.int32(np.minimum(scores.argmax(-1), choices - 1))
            action = action.reshape(spec.action.shape)
        for (_, act), record in zip(players, records, strict=True):
            record.append(act(key, action))
    return records


# gymnax


def gymnax_player(env, params=None, final=None, terminated=None, bare=False):
    """`final` and `terminated` compute those where the env's own `step` does not report them."""
    params, state = env.default_params if params is None else params, None
    init, step = quick_jit(env.reset), quick_jit(env.step_env if bare else env.step)

    def reset(key):
        nonlocal state
        obs, state = jax.device_get(init(key, params))
        return Step(obs)

    def act(key, action):
        nonlocal state
        before = state
        obs, state, reward, *flags, info = jax.device_get(step(key, state, action, params))
        flags += [state.time >= params.max_steps_in_episode] if bare else []
        if any(flags):
            obs = final(key, before, action) if final else info.get("final_observation", obs)
        return Step(obs, reward, terminated(obs) if terminated else flags[0], any(flags))

    return reset, act


def gymnax_case(env, params=None, source=None, length=30, endings=BOTH, **how):
    # A bare env's key goes to `step_env`, where gymnax's `step` would first split it.
    player = functools.partial(gymnax_player, env, params, **how)
    return Case(source or (env, params), lambda _: player(), length, endings)


def drifted(key, state, action, scale=1):
    """The random walk's next observation, from its equation."""
    noise = 0.1 * jax.random.normal(jax.random.split(key)[0])
    return scale * np.array([[state.position + action + noise], [state.time + 1]])


def past_edge(obs, scale=1):
    return obs[0, 0] > scale * 2.5


def builtin(name, limit):
    env, params = gymnax.make(name)
    return env, params.replace(max_steps_in_episode=limit)


def converted(wrapper):
    return gymnax_case(own_gymnax.Drift(), source=wrapper(own_gymnax.Drift()), bare=True)


def old_doubling(inner, reference=None):
    twice = {"final": functools.partial(drifted, scale=2)}
    twice["terminated"] = functools.partial(past_edge, scale=2)
    return gymnax_case(
        own_gymnax.OldDoubling(reference or inner), source=own_gymnax.OldDoubling(inner), **twice
    )


xw = gymnax.wrappers
GYMNAX = {
    "CartPole": lambda: gymnax_case(*builtin("CartPole-v1", 14), length=90, bare=True),
    "MinAtar": lambda: gymnax_case(*builtin("Breakout-MinAtar", 8), bare=True),
    "changed parameters": lambda: gymnax_case(
        own_gymnax.Drift(), own_gymnax.Params(2, 1.5), bare=True
    ),
    "FlattenObservationWrapper": lambda: gymnax_case(
        xw.FlattenObservationWrapper(own_gymnax.Drift())
    ),
    "StickyActionWrapper": lambda: gymnax_case(
        xw.StickyActionWrapper(own_gymnax.Drift(), 0.5), own_gymnax.Params(4, 1.5)
    ),
    "LogWrapper": lambda: gymnax_case(own_gymnax.Fined(xw.LogWrapper(own_gymnax.Drift()))),
    "LogWrapper outermost": lambda: converted(xw.LogWrapper),
    "LegacyStepAPIWrapper": lambda: gymnax_case(
        xw.LegacyStepAPIWrapper(own_gymnax.Drift()), terminated=past_edge
    ),
    "GymnaxToDmEnvWrapper": lambda: converted(xw.GymnaxToDmEnvWrapper),
    "GymnaxToGymWrapper": lambda: converted(xw.GymnaxToGymWrapper),
    "GymnaxToVectorGymWrapper": lambda: converted(xw.GymnaxToVectorGymWrapper),
    "GymnaxToBraxWrapper": lambda: converted(gymnax_brax.GymnaxToBraxWrapper),
    "rewards": lambda: gymnax_case(
        own_gymnax.Fined(gymnax.make("CartPole-v1")[0]), builtin("CartPole-v1", 14)[1], length=90
    ),
    "stacked frames": lambda: gymnax_case(
        xw.FlattenObservationWrapper(own_gymnax.Stacked(own_gymnax.Drift()))
    ),
    "repeated actions": lambda: gymnax_case(own_gymnax.Repeated(own_gymnax.Drift())),
    "a limit of its own": lambda: gymnax_case(
        own_gymnax.Shortened(own_gymnax.Drift()), own_gymnax.Params(4, 1.5)
    ),
    "joined episodes": lambda: gymnax_case(
        own_gymnax.Trials(own_gymnax.Drift()), endings=TERMINATED
    ),
    "five values": lambda: old_doubling(xw.LegacyStepAPIWrapper(own_gymnax.Drift())),
    "five values from six": lambda: old_doubling(
        own_gymnax.Drift(), xw.LegacyStepAPIWrapper(own_gymnax.Drift())
    ),
    "overridden step": lambda: gymnax_case(
        own_gymnax.Doubled(), final=functools.partial(drifted, scale=2)
    ),
    "0.0.x": lambda: gymnax_case(own_gymnax.OldDrift(), terminated=past_edge, bare=True),
    "0.0.x, wrapped": lambda: gymnax_case(
        own_gymnax.Fined(own_gymnax.OldDrift()), terminated=past_edge
    ),
    "0.0.x, limit on the env": lambda: gymnax_case(
        own_gymnax.SelfTimed(), terminated=past_edge, bare=True
    ),
    "nested parameters": lambda: gymnax_case(
        own_gymnax.Nested(own_gymnax.OldDrift()), terminated=past_edge
    ),
    "limit in a wrapper's state": lambda: gymnax_case(
        own_gymnax.Carried(own_gymnax.OldDrift()), terminated=past_edge
    ),
    "own class": lambda: gymnax_case(own_gymnax.OwnClass(), final=drifted, terminated=past_edge),
    "own class, wrapped": lambda: old_doubling(own_gymnax.OwnClass()),
    # With no `step_env`, the final observation is known only at a time limit, where it matters.
    "only step": lambda: gymnax_case(
        own_gymnax.Opaque(),
        own_gymnax.OwnParams(4, 9.0),
        endings={"truncated"},
        final=drifted,
        terminated=lambda _: False,
    ),
}


# Jumanji


@functools.cache
def compiled(env):
    """An env's reset and step, compiled once for all the cases that compare against it."""
    return quick_jit(env.reset), quick_jit(env.step)


def jumanji_player(env):
    (reset, step), state = compiled(env), None

    def record(outcome):
        nonlocal state
        state, timestep = jax.device_get(outcome)
        fields = timestep.observation._asdict()
        mask = fields.pop("action_mask")
        fields = {name: x._asdict() if hasattr(x, "_asdict") else x for name, x in fields.items()}
        # Jumanji's discount is 0 at the time limit too. In these mazes, only arriving terminates.
        arrived = timestep.last() and state.agent_position == state.target_position
        return Step(fields, timestep.reward, arrived, timestep.last(), mask)

    return lambda key: record(reset(key)), lambda _, action: record(step(state, action))


class Near(ToyGenerator):
    """The target is beside the agent."""

    def __call__(self, key):
        state = super().__call__(key)
        return state.replace(target_position=state.agent_position._replace(row=jnp.int32(2)))


class Tipped(jw.Wrapper):
    def step(self, state, action):
        state, timestep = self._env.step(state, action)
        return state, timestep.replace(reward=timestep.reward + 5 * timestep.last())


class TippedMaze(Maze):
    def step(self, state, action):
        state, timestep = super().step(state, action)
        return state, timestep.replace(reward=timestep.reward + 5 * timestep.last())


@functools.cache
def maze(cls, limit):
    env = cls(Near(), time_limit=4)
    env.time_limit = limit
    return env


def jumanji_case(wrap=lambda env: env, reference=lambda env: env, cls=Maze, limit=4):
    """Shoal is given `wrap(env)`, and must behave as `reference(env)` does."""
    env = maze(cls, limit)
    return Case(wrap(env), lambda _: jumanji_player(reference(env)), 40, BOTH)


JUMANJI = {
    "Maze": jumanji_case,
    "changed limit": lambda: jumanji_case(limit=2),
    "own wrapper": lambda: jumanji_case(Tipped, Tipped),
    "own wrapper over AutoResetWrapper": lambda: jumanji_case(
        lambda env: Tipped(jw.AutoResetWrapper(env)), Tipped
    ),
    "subclass": lambda: jumanji_case(cls=TippedMaze),
} | {
    name: functools.partial(jumanji_case, getattr(jw, name))
    for name in (
        *("AutoResetWrapper", "JumanjiToDMEnvWrapper", "JumanjiToGymWrapper"),
        *("MultiToSingleWrapper", "VmapAutoResetWrapper", "VmapWrapper", "Wrapper"),
    )
}


# Brax


class Slide(brax.envs.Env):
    """A point that is pushed along, and is done beyond 1."""

    observation_size, action_size, backend = 1, 1, "none"

    def __init__(self):
        self.gain, self.action_spec = 0.5, lambda: None

    def reset(self, rng):
        return brax.envs.State(None, jax.random.uniform(rng, (1,)), jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        obs = state.obs + self.gain * action
        return state.replace(obs=obs, reward=obs[0], done=jnp.float32(obs[0] > 1))


class Halved(brax.envs.Wrapper):
    def step(self, state, action):
        return self.env.step(state, action / 2)


def brax_player(env):
    (reset, step), state = compiled(env), None

    def record(outcome):
        nonlocal state
        state = jax.device_get(outcome)
        return Step(state.obs, state.reward, state.done > state.info["truncation"], state.done > 0)

    return lambda key: record(reset(key)), lambda _, action: record(step(state, action))


def brax_case(wrap=lambda env: env, reference=lambda env: env, repeat=1):
    inner = Slide()
    inner.gain = 0.7
    timed = brax_wrappers.EpisodeWrapper(inner, 5, repeat)
    return Case(wrap(timed), lambda _: brax_player(reference(timed)), 40, BOTH)


def bare_brax():
    timed = brax_wrappers.EpisodeWrapper(Slide(), 3, 1)
    shoal = envs.with_params(envs.adapt(Slide()), episode_length=3)
    return Case(shoal, lambda _: brax_player(timed), 40, BOTH)


BRAX = {
    "bare": bare_brax,
    "EpisodeWrapper": lambda: brax_case(repeat=2),
    "own wrapper": lambda: brax_case(
        lambda env: Halved(brax_wrappers.AutoResetWrapper(env)), Halved
    ),
    "wrap": lambda: brax_case(lambda env: brax_wrappers.wrap(env.env, 5)),
    "DmEnvWrapper": lambda: brax_case(brax_dm_env.DmEnvWrapper),
} | {
    name: functools.partial(brax_case, getattr(brax_wrappers, name))
    for name in ("AutoResetWrapper", "EvalWrapper", "VmapWrapper")
}


# Gymnasium


def gymnasium_player(make, seed, mask=lambda env, obs, info: None, seen=lambda obs: obs, start=0):
    env, seeds = make(), iter([seed])
    np.random.seed(seed)
    random.seed(seed)

    def record(obs, *outcome, info):
        return Step(jax.tree.map(np.array, seen(obs)), *outcome, mask=mask(env, obs, info))

    def reset(key):
        obs, info = env.reset(seed=next(seeds, None))
        return record(obs, info=info)

    def act(key, action):
        space = env.action_space
        action = np.asarray(action + start, space.dtype).reshape(space.shape)[()]
        obs, reward, terminated, truncated, info = env.step(action)
        return record(obs, reward, terminated, terminated or truncated, info=info)

    return reset, act


def gymnasium_case(make, source=None, length=14, endings=frozenset({"truncated"}), **how):
    """By default Shoal is given an env object, which it must copy."""
    return Case(source or make(), lambda seed: gymnasium_player(make, seed, **how), length, endings)


def pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=5)


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=14)


class Painted(gymnasium.Wrapper):
    """Renders the pendulum's angle as a shade of grey, with no need for a screen."""

    render_mode = "rgb_array"

    def render(self):
        return np.full((6, 6, 3), int(20 * self.unwrapped.state[0]) % 256, np.uint8)


def picture():
    return gw.AddRenderObservation(Painted(pendulum()))


def breakout(**options):
    env = gymnasium.make("ALE/Breakout-v5", **{"max_episode_steps": 6} | options)
    env.unwrapped.ale.setFloat("repeat_action_probability", 0.9)
    return env


def cheetah():
    env = gymnasium.make("HalfCheetah-v5", max_episode_steps=5)
    env.unwrapped.model.opt.gravity[2] *= -1
    env.unwrapped._ctrl_cost_weight = 3.0
    return env


def walker():
    env = gymnasium.make("BipedalWalker-v3", max_episode_steps=12)
    env.unwrapped.world.gravity = (0, -20)
    env.unwrapped.fd_edge.friction = 0
    return env


def lander():
    env = gymnasium.make("LunarLander-v3", max_episode_steps=5)
    env.reset(seed=0)
    env.unwrapped.gravity = -1.0
    return env


def shaped():
    env = pendulum()
    return gw.TransformReward(env, lambda reward: reward + env.unwrapped.state[1])


def lengthened():
    env = pendulum()
    assert env.spec.max_episode_steps == 5
    env._max_episode_steps = 7
    return env


class Joined(gymnasium.Wrapper):
    """Joins every two episodes of the env into one."""

    def reset(self, **options):
        self.left = 2
        return self.env.reset(**options)

    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        self.left -= truncated
        obs = self.env.reset()[0] if truncated and self.left else obs
        return obs, reward, False, not self.left, info


def fewer_actions():
    taxi = gymnasium.make("Taxi-v4", max_episode_steps=5)
    return gw.TransformAction(taxi, lambda action: 3 - action, gymnasium.spaces.Discrete(4))


def keys_case(form, source=None):
    def rows(env, obs, info):
        first, second = env.parts()
        return np.outer(first, second) if form == "joint" else np.stack([first, [*second, 0]])

    def seen(obs):
        return {"lights": obs["lights"]} if form == "observation" else obs

    make = functools.partial(Keys, form)
    return gymnasium_case(make, source, mask=rows, seen=seen, start=np.array([5, -1]))


def over_gymnax():
    """gymnax's converter resets by itself, and keeps the final observation in `info`."""

    class Final(gymnasium.Wrapper):
        def step(self, action):
            _, *outcome, info = self.env.step(action)
            return info["final_observation"], *outcome, info

    def make(fix=lambda env: env):
        return gw.TransformReward(fix(xw.GymnaxToGymWrapper(own_gymnax.Drift())), abs)

    return gymnasium_case(lambda: make(Final), make(), 30, BOTH)


def over_jumanji():
    def make():
        return gw.TransformReward(jw.JumanjiToGymWrapper(Maze(Near(), time_limit=3)), abs)

    def player(seed):
        def seen(obs):
            return {name: x for name, x in obs.items() if name != "action_mask"}

        reset, act = gymnasium_player(make, seed, lambda _, obs, __: obs["action_mask"], seen)
        return reset, lambda *both: (step := act(*both))._replace(terminated=step.reward > 0)

    return Case(make(), player, 30, BOTH)


WRAPPED = {
    "AddRenderObservation": picture,
    "AddWhiteNoise": lambda: gw.AddRenderObservation(gw.AddWhiteNoise(Painted(pendulum()), 0.3)),
    "ObstructView": lambda: gw.AddRenderObservation(gw.ObstructView(Painted(pendulum()), 0.3, 2)),
    "AtariPreprocessing": lambda: gw.AtariPreprocessing(
        breakout(frameskip=1, max_episode_steps=24), noop_max=0
    ),
    "Autoreset": lambda: gw.Autoreset(pendulum()),
    "ClipAction": lambda: gw.ClipAction(pendulum()),
    "ClipReward": lambda: gw.ClipReward(pendulum(), -1, 0),
    "DelayObservation": lambda: gw.DelayObservation(pendulum(), 2),
    "DiscretizeAction": lambda: gw.DiscretizeAction(pendulum(), 5),
    "DiscretizeObservation": lambda: gw.DiscretizeObservation(pendulum(), 4, multidiscrete=True),
    "DtypeObservation": lambda: gw.DtypeObservation(pendulum(), np.float64),
    "FilterObservation": lambda: gw.FilterObservation(
        gw.TimeAwareObservation(pendulum(), flatten=False), ["time"]
    ),
    "FlattenObservation": lambda: gw.FlattenObservation(picture()),
    "FrameStackObservation": lambda: gw.FrameStackObservation(pendulum(), 3),
    "GrayscaleObservation": lambda: gw.GrayscaleObservation(picture()),
    "MaxAndSkipObservation": lambda: gw.MaxAndSkipObservation(pendulum(), 2),
    "NormalizeObservation": lambda: gw.NormalizeObservation(pendulum()),
    "NormalizeReward": lambda: gw.NormalizeReward(pendulum()),
    "OrderEnforcing": lambda: gw.OrderEnforcing(pendulum()),
    "PassiveEnvChecker": lambda: gw.PassiveEnvChecker(pendulum()),
    "RecordEpisodeStatistics": lambda: gw.RecordEpisodeStatistics(pendulum()),
    "RenderCollection": lambda: gw.RenderCollection(Painted(pendulum())),
    "RepeatAction": lambda: gw.RepeatAction(pendulum(), 2),
    "RescaleAction": lambda: gw.RescaleAction(pendulum(), np.float32(0), np.float32(1)),
    "RescaleObservation": lambda: gw.RescaleObservation(pendulum(), np.float32(0), np.float32(1)),
    "ReshapeObservation": lambda: gw.ReshapeObservation(pendulum(), (3, 1)),
    "ResizeObservation": lambda: gw.ResizeObservation(picture(), (4, 4)),
    "StickyAction": lambda: gw.StickyAction(pendulum(), 0.5),
    "TimeAwareObservation": lambda: gw.TimeAwareObservation(pendulum()),
    "TimeLimit": lambda: gw.TimeLimit(pendulum().unwrapped, 3),
    "TransformAction": lambda: gw.TransformAction(pendulum(), np.negative, None),
    "TransformObservation": noisy,
    "TransformReward": shaped,
    "MuJoCo, changed": cheetah,
    "Box2D world, changed": walker,
    "Box2D, changed after a reset": lander,
    "ALE, changed": breakout,
    "changed limit": lengthened,
    "joined episodes": lambda: Joined(pendulum()),
}
# These show or record pictures, or convert between array libraries, and change no values.
WITHOUT_A_CASE = {"HumanRendering", "RecordVideo", "ArrayConversion", "JaxToNumpy", "vector"}
WITHOUT_A_CASE |= {"JaxToTorch", "NumpyToTorch"}


def vector_of(make, kind=vector.SyncVectorEnv, wrap=lambda envs: envs, **options):
    return lambda num_envs=1: wrap(kind([make] * num_envs, **options))


def in_processes(make, mode):
    return vector_of(make, vector.AsyncVectorEnv, autoreset_mode=mode, context="spawn")


def negated(envs):
    return gw.vector.DictInfoToList(gw.vector.TransformReward(envs, np.negative))


MODES = vector.AutoresetMode
GYMNASIUM = {name: functools.partial(gymnasium_case, make) for name, make in WRAPPED.items()} | {
    "CartPole": lambda: gymnasium_case(
        cartpole, envs.make("gymnasium:CartPole-v1", max_episode_steps=14), 90, BOTH
    ),
    "Taxi": lambda: gymnasium_case(
        lambda: gymnasium.make("Taxi-v4", max_episode_steps=5),
        mask=lambda env, obs, info: info["action_mask"],
    ),
    "mask through an action wrapper": lambda: gymnasium_case(
        fewer_actions, mask=lambda env, obs, info: info["action_mask"][3::-1]
    ),
    "channels first": lambda: gymnasium_case(
        lambda: gw.FrameStackObservation(gw.GrayscaleObservation(picture()), 2),
        seen=lambda obs: np.moveaxis(obs, 0, -1),
    ),
    **{f"mask in {form}": functools.partial(keys_case, form) for form in ("method", "info")},
    "mask in observation": lambda: keys_case("observation"),
    "joint mask": lambda: keys_case("joint"),
    "over GymnaxToGymWrapper": over_gymnax,
    "over JumanjiToGymWrapper": over_jumanji,
    "SyncVectorEnv": lambda: gymnasium_case(noisy, vector_of(noisy)),
    "AsyncVectorEnv": lambda: gymnasium_case(noisy, in_processes(noisy, MODES.NEXT_STEP)),
    "AsyncVectorEnv, masks": lambda: keys_case("method", in_processes(Keys, MODES.DISABLED)),
    "AsyncVectorEnv, SAME_STEP": lambda: keys_case(
        "info", in_processes(functools.partial(Keys, "info"), MODES.SAME_STEP)
    ),
    "vector wrappers": lambda: gymnasium_case(
        lambda: gw.TransformReward(noisy(), np.negative), vector_of(noisy, wrap=negated)
    ),
}


# dm_env


class DmDial(DmCount):
    """Its actions are the integers -2 to 2."""

    def action_spec(self):
        return dm_env.specs.BoundedArray((1,), np.int32, -2, 2)


def dm_env_case(kind, terminates, start=0):
    def player(seed):
        env = kind(seed, terminates)

        def act(key, action):
            step = env.step(action + start)
            return Step(step.observation, step.reward, step.discount == 0, step.last())

        return lambda key: Step(env.reset().observation), act

    source = functools.partial(kind, terminates=terminates)
    return Case(source, player, endings=TERMINATED if terminates else {"truncated"})


DM_ENV = {
    "terminated": lambda: dm_env_case(DmCount, True),
    "truncated, with actions from -2": lambda: dm_env_case(DmDial, False, start=-2),
}


# EnvPool


def envpool_player(name, seed, terminates, **options):
    pool = envpool.make_gymnasium(name, seed=seed, **options)

    def record(obs, info, *outcome):
        obs = jax.tree.map(lambda x: x[0], obs)
        mask = obs.pop("action_mask", None) if isinstance(obs, dict) else None
        mask = info["legal_action_mask"][0] if "legal_action_mask" in info else mask
        return Step(obs, *outcome, mask=mask)

    def act(key, action):
        obs, reward, terminated, truncated, info = pool.step(action[None])
        last = terminated[0] or truncated[0]
        terminated = last and terminates(obs, reward[0]) if terminates else terminated[0]
        return record(obs, info, reward[0], terminated, last)

    return lambda key: record(*pool.reset()), act


def envpool_case(name, length, endings, terminates=None, **options):
    """`terminates` detects a real termination, where EnvPool reports its time limit as one too."""
    player = functools.partial(envpool_player, name, terminates=terminates, **options)
    return Case(envs.make(f"envpool:{name}", **options), player, length, endings)


def paid_or_stuck(obs, reward):
    return reward > 0 or not np.any(obs.get("action_mask", True))


ENVPOOL = {
    "CartPole": lambda: envpool_case("CartPole-v1", 90, BOTH, max_episode_steps=14),
    "Maze": lambda: envpool_case("Maze-v0", 600, BOTH, paid_or_stuck, maze_target_position="3,3"),
    "RubiksCube": lambda: envpool_case(
        "RubiksCube-partly-scrambled-v0", 45, {"truncated"}, paid_or_stuck
    ),
    "SlidingTilePuzzle": lambda: envpool_case(
        "SlidingTilePuzzle-v0", 510, {"truncated"}, lambda *_: False
    ),
    "Tetris": lambda: envpool_case("Tetris-v0", 90, TERMINATED),
    "TSP": lambda: envpool_case("TSP-v1", 45, TERMINATED),
    "Play2048": lambda: envpool_case("Play2048-v1", 300, TERMINATED),
    "Parking": lambda: envpool_case("Parking-v0", 30, {"truncated"}, duration=2),
    "Parking, slower": lambda: envpool_case(
        "Parking-v0", 30, {"truncated"}, duration=2, policy_frequency=2
    ),
}

# Suites that are extras. Each is imported only by its own cases.


def stateful(init, step, record, source, length, endings):
    """A case whose reference has `init(key) -> state` and `step(key, state, action) -> state`."""
    init, step, state = quick_jit(init), quick_jit(step), None

    def reset(key):
        nonlocal state
        state = init(key)
        return record(jax.device_get(state))._replace(reward=0.0)

    def act(key, action):
        nonlocal state
        state = step(key, state, action)
        return record(jax.device_get(state))

    return Case(source, lambda _: (reset, act), length, endings)


def playground_case(name, wrap=lambda env: env, limit=5):
    from mujoco_playground import registry

    env = registry.load(name, config_overrides={"impl": "jax", "episode_length": limit})
    return stateful(
        lambda key: (env.reset(key), 0),
        lambda key, state, action: (env.step(state[0], action), state[1] + 1),
        lambda s: Step(s[0].obs, s[0].reward, s[0].done > 0, s[1] >= 5),
        wrap(env),
        12,
        {"truncated"},
    )


def for_brax_training(env):
    from mujoco_playground import wrapper

    return wrapper.wrap_for_brax_training(env, episode_length=5)


PLAYGROUND = {
    "CartpoleSwingup": lambda: playground_case("CartpoleSwingup"),
    "wrap_for_brax_training": lambda: playground_case("PendulumSwingup", for_brax_training, 1000),
    "PointMass": lambda: playground_case("PointMass"),
}


def craftax_case(name, limit, length, endings, auto_reset=False):
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(name, auto_reset=False)
    params = env.default_params.replace(max_timesteps=limit)
    return stateful(
        lambda key: (*env.reset(key, params), 0.0, False),
        lambda key, state, action: env.step(key, state[1], action, params)[:4],
        lambda s: Step(
            s[0], s[2], s[3] and (s[1].timestep < limit or s[1].player_health <= 0), s[3]
        ),
        (make_craftax_env_from_name(name, auto_reset), params),
        length,
        endings,
    )


CRAFTAX = {
    "Classic": lambda: craftax_case(
        "Craftax-Classic-Symbolic-v1", 140, 1200, BOTH, auto_reset=True
    ),
    "Craftax": lambda: craftax_case("Craftax-Symbolic-v1", 8, 20, {"truncated"}),
    "pixels": lambda: craftax_case("Craftax-Classic-Pixels-v1", 8, 20, {"truncated"}),
}


def xminigrid_case(inner=None, outer=None):
    """The reference has only the inner wrapper."""
    import xminigrid
    from xminigrid import wrappers

    env, params = xminigrid.make("MiniGrid-EmptyRandom-5x5", max_steps=12)
    env = getattr(wrappers, inner)(env) if inner else env
    return stateful(
        lambda key: env.reset(params, key),
        lambda key, timestep, action: env.step(params, timestep, action),
        lambda t: Step(t.observation, t.reward, t.reward > 0, t.last()),
        (getattr(wrappers, outer)(env) if outer else env, params),
        200,
        BOTH,
    )


XMINIGRID = {
    "GymAutoResetWrapper": lambda: xminigrid_case(outer="GymAutoResetWrapper"),
    "DirectionObservationWrapper": lambda: xminigrid_case(
        "DirectionObservationWrapper", "DmEnvAutoResetWrapper"
    ),
    "RulesAndGoalsObservationWrapper": lambda: xminigrid_case("RulesAndGoalsObservationWrapper"),
}


def navix_case(name, view):
    import navix

    env = navix.make(name, max_steps=12, observation_fn=getattr(navix.observations, view))
    return stateful(
        env.reset,
        lambda key, t, action: env.step(t.replace(state=t.state.replace(key=key)), action),
        lambda t: Step(t.observation, t.reward, t.step_type == 2, t.step_type > 0),
        env,
        300,
        BOTH,
    )


NAVIX = {
    "Empty": lambda: navix_case("Navix-Empty-Random-5x5-v0", "symbolic_first_person"),
    "obstacles": lambda: navix_case("Navix-Dynamic-Obstacles-6x6-v0", "rgb"),
}


def pgx_case(name, length):
    """A game of two players is compared in self-play, where the mover gets the reward."""
    import pgx

    env = pgx.make(name)
    return stateful(
        lambda key: (env.init(key), 0),
        lambda key, state, action: (env.step(state[0], action, key), state[0].current_player),
        lambda s: Step(
            s[0].observation,
            s[0].rewards[s[1]],
            s[0].terminated,
            s[0].terminated,
            s[0].legal_action_mask,
        ),
        envs.adapt(env).self_play or env,
        length,
        TERMINATED,
    )


PGX = {
    "connect_four": lambda: pgx_case("connect_four", 90),
    "minatar-breakout": lambda: pgx_case("minatar-breakout", 60),
    "backgammon": lambda: pgx_case("backgammon", 1500),
    "leduc_holdem": lambda: pgx_case("leduc_holdem", 40),
    "2048": lambda: pgx_case("2048", 400),
}
EXTRAS = {
    "playground": PLAYGROUND,
    "craftax": CRAFTAX,
    "xminigrid": XMINIGRID,
    "navix": NAVIX,
    "pgx": PGX,
}

SUITES = EXTRAS | {
    "gymnax": GYMNAX,
    "jumanji": JUMANJI,
    "brax": BRAX,
    "gymnasium": GYMNASIUM,
    "dm_env": DM_ENV,
    "envpool": ENVPOOL,
}
CASES = {f"{suite}: {name}": x for suite, cases in SUITES.items() for name, x in cases.items()}


def marks(name):
    """CI runs the first case of each extra."""
    suite, _, case = name.partition(": ")
    if suite in EXTRAS:
        return pytest.mark.slow if case == next(iter(EXTRAS[suite])) else pytest.mark.exhaustive
    return [pytest.mark.slow] * ("Async" in name)


@pytest.mark.parametrize(
    "build", [pytest.param(x, id=name, marks=marks(name)) for name, x in CASES.items()]
)
def test_an_adapted_env_behaves_as_its_own_interface_does(build):
    case = build()
    env = envs.adapt(case.source)
    with contextlib.ExitStack() as stack:
        if isinstance(env, HostEnv):
            adapted = shoal_on_host(stack.enter_context(contextlib.closing(env.open(POOL_KEYS, 1))))
        else:
            adapted = shoal_on_device(env)
        got, expected = play(
            [adapted, case.player(pools.seeds(POOL_KEYS)[1])], env.spec, case.length
        )

    assert jax.tree.structure(got) == jax.tree.structure(expected)
    got_arrays, expected_arrays = (
        jax.tree.map(lambda *values: np.array(values, float), *steps) for steps in (got, expected)
    )
    chex.assert_trees_all_equal_shapes(got_arrays, expected_arrays)
    chex.assert_trees_all_close(got_arrays, expected_arrays, rtol=1e-5, atol=1e-6)
    # Each episode has a record for its reset, and then one for each step.
    ends = [-1, *np.flatnonzero(expected_arrays.last), len(expected) - 1]
    lengths = np.diff(ends) - 1
    endings = {"terminated" if step.terminated else "truncated" for step in expected if step.last}
    assert endings == case.endings
    assert max(lengths) <= (env.spec.time_limit or np.inf)


def test_every_wrapper_that_a_suite_ships_has_a_case():
    def classes(module):
        found = inspect.getmembers(module, inspect.isclass)
        return {name for name, x in found if x.__module__ == module.__name__ and "Wrapper" in name}

    assert set(xw.__all__) <= GYMNAX.keys()
    assert classes(jw) <= JUMANJI.keys()
    assert classes(brax_wrappers) - BRAX.keys() == {"DomainRandomizationVmapWrapper"}
    assert set(gw.__all__) - GYMNASIUM.keys() == WITHOUT_A_CASE
