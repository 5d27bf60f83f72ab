"""Measures the host loop: pipelining, speed against Stable-Baselines3, and what devices exchange.

python benchmarks/simulators.py [pipelining] [cartpole] [pong] [exchange]. Use an idle machine.
"""

import math
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import launch
import numpy as np
import speed

from shoal import envs
from shoal.agents import experiment
from shoal.agents.experiment.common import system
from shoal.agents.experiment.training import trainer
from shoal.blocks.types import HostEnv, Pool, PoolStep

PARTS = ("simulator", "inference", "learning", "waiting")
VARIANTS = {"synchronous": [], "split=data": ["--split=data"], "pipelined": ["--loop=pipelined"]}


def _slowed(seconds: float) -> HostEnv:
    """Returns EnvPool's CartPole, with a delay in each step of the pool."""
    inner = envs.make("envpool:CartPole-v1")

    def open_pool(keys: np.ndarray, threads: int) -> Pool:
        pool = inner.open(keys, threads)

        def step(*arguments: Any) -> PoolStep:
            time.sleep(seconds)
            return pool.step(*arguments)

        return pool._replace(step=step)

    return HostEnv(inner.spec, open_pool)


def pipelining() -> None:
    """Times both loops on a simulator that is slowed until a rollout takes as long as an update."""
    iterations, length = 30, 32
    settings = {"num_envs": 64, "unroll_length": length, "hidden_sizes": "512x512"}

    def timing(wait: float, **options: Any) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as out:
            options |= {"steps": iterations * length * 64, "eval_episodes": 0, "verbose": False}
            runs = experiment.train("ppo", _slowed(wait), settings=settings, out=out, **options)
            return runs.manifest["timing"]

    print(f"| runs | loop | seconds | ratio | {' | '.join(PARTS)} |\n|--:|---{'|--:' * 6}|")
    for seeds in (1, 2):
        wait = timing(0, seeds=seeds)["learning_seconds"] / iterations / length
        loops = ("synchronous", "pipelined")
        rounds = [[timing(wait, seeds=seeds, loop=loop) for loop in loops] for _ in range(3)]
        medians = [
            sorted(repeats, key=lambda times: times["train_seconds"])[1]
            for repeats in zip(*rounds, strict=True)
        ]
        for loop, times in zip(loops, medians, strict=True):
            ratio = medians[0]["train_seconds"] / times["train_seconds"]
            parts = " | ".join(f"{times[f'{part}_seconds']:.1f}" for part in PARTS)
            print(f"| {seeds} | {loop} | {times['train_seconds']:.1f} | {ratio:.2f} | {parts} |")


def _against_sb3(env_id: str, steps: int, peer: dict[str, Any], work: list[str]) -> None:
    def ours(*flags: str) -> speed.Result:
        with tempfile.TemporaryDirectory() as folder:
            common = ("--agent=ppo", f"--env=envpool:{env_id}", f"--steps={steps}")
            launch.shoal_train(Path(folder), *common, "--eval_episodes=0", *work, *flags)
            runs = experiment.load(folder)
            timing, rows = runs.manifest["timing"], runs.training.dropna(subset="return")
            found = {"steps": runs.table["steps"].sum(), "return": rows["return"].iloc[-1]}
            return timing | found | {"seconds": timing["train_seconds"]}

    sides: dict[str, Callable[[], speed.Result]] = {
        f"Stable-Baselines3, threads={n}": lambda n=n: launch.sb3(
            "speed", env_id=env_id, steps=steps, threads=n, **peer
        )
        for n in peer.pop("threads")
    }
    sides |= {
        f"Shoal, {name}": lambda flags=flags: ours(*flags) for name, flags in VARIANTS.items()
    }
    speed.compare(sides, repeats=3)


def cartpole() -> None:
    """One run of ppo-cartpole's settings in each library."""
    peer = {"num_envs": 32, "n_steps": 64, "n_epochs": 4, "batch_size": 512, "learning_rate": 1e-3}
    peer |= {"ent_coef": 0.01, "threads": (system.cores(), 1)}
    work = [flag for flag in speed.CARTPOLE if flag.startswith(("--set", "--preset"))]
    _against_sb3("CartPole-v1", 204_800, peer, work)


def pong() -> None:
    """One run of the Atari preset in each library."""
    peer = {"num_envs": 8, "n_steps": 128, "n_epochs": 4, "batch_size": 256, "clip_range": 0.1}
    peer |= {"learning_rate": 2.5e-4, "ent_coef": 0.01, "threads": (system.cores(),)}
    _against_sb3("Pong-v5", 8192, peer, [])


def exchange() -> None:
    """Reads the size of each all-reduce from the compiled step of a run with split=data."""
    print("| agent | env | gradient, bytes | other sums, bytes |\n|---|---|--:|--:|")
    for agent, env in (
        ("ppo", "gymnax:CartPole-v1"),
        ("ppo", "envpool:Pong-v5"),
        ("impala", "envpool:Pong-v5"),
    ):
        request = {"agent": agent, "env": env, "steps": 10**6, "split": "data", "devices": 2}
        (layout,) = trainer.prepare(request, None, resume=False).layouts
        text = layout.program.compile(layout.placement).step.as_text()
        results = re.findall(r"= (.*?) all-reduce(?:-start)?\(", text)
        shapes = [shape for text in results for shape in re.findall(r"32\[([\d,]*)\]", text)]
        sizes = [4 * math.prod(int(n) for n in shape.split(",") if n) for shape in shapes]
        print(f"| {agent} | {env} | {max(sizes):,} | {sum(sizes) - max(sizes):,} |", flush=True)


if __name__ == "__main__":
    system.split_cpu(system.cores() + 1)  # As shoal-train does for the pipelined loop.
    launch.parts(__doc__, pipelining, cartpole, pong, exchange)
