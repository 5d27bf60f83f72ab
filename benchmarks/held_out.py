"""Compares ppo's defaults with Stable-Baselines3's, on Gymnasium tasks that did not tune them.

Usage: python benchmarks/held_out.py [ID ...], for only those tasks. It prints a table for
docs/defaults.md.
"""

import sys
import tempfile
from collections.abc import Sequence

import launch
from scipy import stats

from shoal.agents import experiment

TASKS = "LunarLander-v3", "BipedalWalker-v3", "Hopper-v5", "InvertedDoublePendulum-v5", "Reacher-v5"
STEPS, SEEDS, EPISODES = 102_400, range(2000, 2004), 32


def shoal(task: str) -> list[float]:
    options = {"seeds": len(SEEDS), "first_seed": SEEDS[0], "eval_episodes": EPISODES}
    with tempfile.TemporaryDirectory() as out:
        runs = experiment.train(
            "ppo", f"gymnasium:{task}", steps=STEPS, out=out, verbose=False, **options
        )
        return runs.table["eval_return"].tolist()


def sb3(task: str) -> list[float]:
    work = {"env_id": task, "steps": STEPS, "episodes": EPISODES}
    return [launch.sb3("defaults", seed=seed, **work)["return"] for seed in SEEDS]


def cell(scores: Sequence[float]) -> str:
    return f"{stats.trim_mean(scores, 0.25):,.0f} ({min(scores):,.0f} to {max(scores):,.0f})"


if __name__ == "__main__":
    print("| env | Shoal | Stable-Baselines3 |\n|---|--:|--:|")
    for task in sys.argv[1:] or TASKS:
        print(f"| {task} | {cell(shoal(task))} | {cell(sb3(task))} |", flush=True)
