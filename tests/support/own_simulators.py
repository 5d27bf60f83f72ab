"""Simulators on the host, as users write them."""

import os
import time
from pathlib import Path

import dm_env
import gymnasium
import numpy as np
from dm_env import specs


class Count(gymnasium.Env):
    """Shows the step count and a number drawn for the episode, and pays its action.

    At its step `breaks_at` in all, it raises, or else hangs.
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
        elif self.steps == self.breaks_at and os.environ.get("SOUND") is None:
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
