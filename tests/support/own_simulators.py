"""Simulators on the host, as users write them."""

import copy
import os
import random
import time
from pathlib import Path

import dm_env
import gymnasium
import numpy as np
from dm_env import specs


class Count(gymnasium.Env):
    """Observes the step count and a number sampled for the episode. The reward is the action.

    At step `breaks_at`, counted over all episodes, it hangs or raises. Setting the environment
    variable REPAIRED stops it from raising.
    """

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def __init__(self, length=2, terminates=True, breaks_at=0, hangs=False):
        self.length, self.terminates, self.breaks_at = length, terminates, breaks_at
        self.hangs, self.steps, self.obs = hangs, 0, np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 0, self.np_random.random()
        return self.obs.copy(), {}

    def step(self, action):
        assert np.isfinite(action).all()
        self.steps += 1
        if self.steps == self.breaks_at and self.hangs:
            Path("stuck").touch()
            time.sleep(120)
        elif self.steps == self.breaks_at and os.environ.get("REPAIRED") is None:
            raise ZeroDivisionError("the gearbox broke")
        self.obs[0] += 1
        last = self.obs[0] == self.length
        ends = last and self.terminates, last and not self.terminates
        return self.obs.copy(), float(action[0]), *ends, {}


def count(length: int = 2, terminates: bool = True, breaks_at: int = 0, hangs: bool = False):
    return Count(length, terminates, breaks_at, hangs)


class Picky(gymnasium.Env):
    """One random action of three is legal, and an episode ends by chance."""

    action_space = gymnasium.spaces.Discrete(3)
    observation_space = gymnasium.spaces.Dict(
        action_mask=gymnasium.spaces.MultiBinary(3), legal=action_space
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.legal = self.np_random.integers(3)
        return {"action_mask": np.eye(3, dtype=np.int8)[self.legal], "legal": self.legal}, {}

    def step(self, action):
        assert action == self.legal
        return self.reset()[0], 1.0, self.np_random.random() < 0.3, False, {}


class DmCount(dm_env.Environment):
    def __init__(self, seed=0, terminates=True):
        self.inner, self.seed = Count(terminates=terminates), seed

    def reset(self):
        (obs, _), self.seed = self.inner.reset(seed=self.seed), None
        return dm_env.restart(obs)

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.inner.step(action)
        if terminated:
            return dm_env.termination(reward, obs)
        return (dm_env.truncation if truncated else dm_env.transition)(reward, obs)

    def observation_spec(self):
        return specs.Array((2,), np.float64)

    def action_spec(self):
        return specs.Array((1,), np.float64)


class Gambler(gymnasium.Env):
    """Samples from every kind of generator, and ignores the seed that `reset` is given."""

    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Box(0, 1, (9,), np.float64)
    dice = gymnasium.spaces.Box(0, 1, (), np.float64)

    def __init__(self, reseeds=False):
        self.table, self.dice, self.reseeds = np.random.random(), copy.deepcopy(self.dice), reseeds
        local = [np.random.default_rng(), np.random.RandomState(42), random.Random()]
        self.sources = {"draws": [np.random.random, *(generator.random for generator in local)]}

    def reset(self, *, seed=None, options=None):
        if self.reseeds:
            random.seed(seed)
        return self.draw(), {}

    def draw(self):
        draws = [draw() for draw in self.sources["draws"]]
        draws += [random.random(), np.random.random(), self.np_random.random(), self.dice.sample()]
        return np.array([*draws, self.table])

    def step(self, action):
        return self.draw(), np.random.random(), random.random() < 0.5, False, {}


class Keys(gymnasium.Env):
    """Two choices, of 5 to 7 and of -1 to 0, each with one legal value that it does not show.

    `form` says where the mask is, and how it is laid out.
    """

    action_space = gymnasium.spaces.MultiDiscrete([3, 2], start=[5, -1])

    def __init__(self, form="method"):
        self.form, self.observation_space = form, gymnasium.spaces.MultiDiscrete([2, 4])
        if form == "method":
            self.action_masks = self.joined
        if form == "observation":
            parts = gymnasium.spaces.Tuple([gymnasium.spaces.MultiBinary(n) for n in (3, 2)])
            self.observation_space = gymnasium.spaces.Dict(
                lights=self.observation_space, action_mask=parts
            )

    def parts(self):
        return np.eye(3, dtype=np.int8)[self.legal[0]], np.eye(2, dtype=np.int8)[self.legal[1]]

    def joined(self):
        return np.concatenate(self.parts()).astype(bool).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.legal, obs = self.np_random.integers([3, 2]), self.np_random.integers([2, 4])
        if self.form == "observation":
            return {"lights": obs, "action_mask": self.parts()}, {}
        masks = {"info": self.parts(), "joint": np.outer(*self.parts())}
        return obs, {"action_mask": masks[self.form]} if self.form in masks else {}

    def step(self, action):
        assert self.action_space.contains(action)
        is_legal = (action == self.legal + self.action_space.start).all()
        obs, info = self.reset()
        return obs, 1.0 if is_legal else 100.0, False, self.np_random.random() < 0.4, info


def noisy():
    def blur(obs):
        return obs + np.float32(np.random.random() + random.random())

    pendulum = gymnasium.make("Pendulum-v1", max_episode_steps=5)
    return gymnasium.wrappers.TransformObservation(pendulum, blur, None)


class Console(gymnasium.Env):
    """Dials and a small screen. Action 2 is illegal, and its reward is 100."""

    action_space = gymnasium.spaces.Discrete(3)
    observation_space = gymnasium.spaces.Dict(
        dials=gymnasium.spaces.MultiDiscrete([3, 3]),
        screen=gymnasium.spaces.Box(0, 255, (8, 8), np.uint8),
    )

    def action_masks(self):
        return [True, True, False]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        screen = self.np_random.integers(256, size=(8, 8), dtype=np.uint8)
        return {"dials": self.np_random.integers(3, size=2), "screen": screen}, {}

    def step(self, action):
        return self.reset()[0], [0.0, 1.0, 100.0][action], True, False, {}
