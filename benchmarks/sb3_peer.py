"""Stable-Baselines3's PPO. It runs in an environment of its own, and prints JSON.

Usage: sb3_peer.py speed|defaults JSON_ARGUMENTS.
"""

import json
import sys
import time
from typing import Any

import envpool
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecMonitor


class Pooled(VecEnv):
    """A pool that resets within the step that ends an episode, as Shoal's adapter does."""

    def __init__(self, pool: Any) -> None:
        self.pool = pool
        super().__init__(len(pool), pool.observation_space, pool.action_space)

    def reset(self) -> np.ndarray:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, _ = self.pool.step(self.actions)
        infos: list[dict[str, Any]] = [{} for _ in obs]
        ended = np.flatnonzero(terminated | truncated)
        for i in ended:
            infos[i] = {"terminal_observation": obs[i].copy(), "TimeLimit.truncated": truncated[i]}
        if len(ended):
            obs[ended] = self.pool.step(self.actions[ended], ended)[0]
        return obs, reward, terminated | truncated, infos

    def get_attr(self, *_: Any) -> list[None]:
        return [None] * self.num_envs

    def close(self, *_: Any) -> None:
        """There is nothing to close, set or call."""

    set_attr = env_method = env_is_wrapped = close


def speed(env_id: str, steps: int, threads: int, num_envs: int, **arguments: Any) -> dict[str, Any]:
    """Times training on EnvPool, with these arguments of PPO."""
    torch.set_num_threads(threads)
    is_atari = env_id.endswith("-v5")
    options = {"episodic_life": True, "reward_clip": True} if is_atari else {}
    pool = envpool.make_gymnasium(env_id, num_envs=num_envs, num_threads=threads, **options)
    envs = Pooled(pool)
    envs.env_is_wrapped = lambda *_: [False] * num_envs
    model = PPO("CnnPolicy" if is_atari else "MlpPolicy", VecMonitor(envs), seed=0, **arguments)
    start = time.perf_counter()
    model.learn(steps)
    seconds = time.perf_counter() - start
    returns = [episode["r"] for episode in model.ep_info_buffer]
    timing = {"seconds": seconds, "compile_seconds": 0.0, "steps": model.num_timesteps}
    return timing | {"return": float(np.mean(returns))}


def defaults(env_id: str, steps: int, seed: int, episodes: int) -> dict[str, Any]:
    """Trains on Gymnasium's env with every default, and evaluates greedy actions."""
    torch.set_num_threads(1)
    model = PPO("MlpPolicy", env_id, seed=seed).learn(steps)
    return {"return": float(evaluate_policy(model, make_vec_env(env_id, episodes, 0), episodes)[0])}


if __name__ == "__main__":
    task, given = sys.argv[1:]
    print(json.dumps({"speed": speed, "defaults": defaults}[task](**json.loads(given))))
