"""Compares returns in float32 and in bfloat16, and prints the table in docs/networks.md.

Usage: python benchmarks/precision.py [TEXT ...], for only the rows that contain one of the texts.
"""

import sys
import tempfile

from shoal.agents import experiment
from shoal.agents.experiment.results import ranking
from shoal.agents.experiment.tuning import retests

ROWS = (
    ("ppo", "gymnax:CartPole-v1", 200_000),
    ("dqn", "gymnax:CartPole-v1", 100_000),
    ("pqn", "gymnax:CartPole-v1", 300_000),
    ("ppo", "gymnax:Pendulum-v1", 500_000),
    ("sac", "gymnax:Pendulum-v1", 20_000),
    ("td3", "gymnax:Pendulum-v1", 20_000),
)
# No preset was tuned on these seeds.
SEEDS = {"seeds": 16, "first_seed": 1000}


def measure(agent: str, env: str, steps: int, precision: str) -> str:
    """Returns the IQM of the final returns with its 95% interval, and the lowest of them."""
    with tempfile.TemporaryDirectory() as out:
        settings = {"precision": precision}
        preset = "none" if agent == "sac" else "auto"
        runs = experiment.train(
            agent,
            env,
            preset=preset,
            steps=steps,
            settings=settings,
            out=out,
            verbose=False,
            **SEEDS,
        )
        scores = ranking.scores(runs.table, "eval_return").to_numpy()
    iqm, low, high = retests.interval(scores).values()
    return f"{iqm:.0f}{f' ({low:.0f} to {high:.0f})' * (low < high)} | {scores.min():.0f}"


if __name__ == "__main__":
    print("| Agent | Env | Steps | float32 | Worst seed | bfloat16 | Worst seed |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for row in ROWS:
        if not sys.argv[1:] or any(text in f"{row[0]} {row[1]}" for text in sys.argv[1:]):
            cells = " | ".join(measure(*row, name) for name in ("float32", "bfloat16"))
            print(f"| {row[0]} | {row[1]} | {row[2] // 1000}k | {cells} |", flush=True)
