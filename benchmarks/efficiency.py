"""Compares the steps that sac and its variants need, for the tables in docs/agents.md.

Usage: python benchmarks/efficiency.py [pendulum[:AGENT,...]] [mujoco[:AGENT,...]]
"""

import tempfile
from typing import Any

import launch
from scipy import stats

from shoal.agents import experiment

BUDGETS = {"sac": 5000} | dict.fromkeys(("droq", "crossq", "simba"), 1600)
SOLVED = -200
# sac's own update for every two steps, with fewer calls from the host.
EQUAL_UPDATES = {"num_envs": 8, "unroll_length": 25, "num_updates": 100}


def curve(agent: str, env: str, **options: Any) -> Any:
    """Trains an agent with its preset. Returns each seed's mean return, by step."""
    with tempfile.TemporaryDirectory() as out:
        runs = experiment.train(agent, env, out=out, verbose=False, **options)
        return runs.evaluations.groupby(["step", "run"])["return"].mean().unstack()


def _iqm(scores: Any) -> Any:
    return scores.apply(stats.trim_mean, axis=1, args=(0.25,))


def pendulum(*only: str) -> None:
    print(f"| agent | steps to {SOLVED} | budget | final IQM | worst seed |\n|---|--:|--:|--:|--:|")
    for agent in only or BUDGETS:
        scores = curve(agent, "gymnax:Pendulum-v1", steps=BUDGETS[agent], seeds=8, eval_every=200)
        iqm = _iqm(scores)
        first = f"{(iqm >= SOLVED).idxmax():,}" if iqm.max() >= SOLVED else "not reached"
        print(
            f"| {agent} | {first} | {BUDGETS[agent]:,} | {iqm.iloc[-1]:.0f} |",
            f"{scores.iloc[-1].min():.0f} |",
            flush=True,
        )


def mujoco(*only: str) -> None:
    print("| agent | 25k | 50k | 75k | 100k | range at 100k |\n|---|--:|--:|--:|--:|--:|")
    for agent in only or ("sac", "simba"):
        options = {"steps": 100_000, "seeds": 4, "eval_every": 25_000, "eval_episodes": 8}
        scores = curve(agent, "envpool:HalfCheetah-v4", settings=EQUAL_UPDATES, **options)
        cells, last = " | ".join(f"{x:,.0f}" for x in _iqm(scores).iloc[1:]), scores.iloc[-1]
        print(f"| {agent} | {cells} | {last.min():,.0f} to {last.max():,.0f} |", flush=True)


if __name__ == "__main__":
    experiment.use_devices()
    launch.parts(__doc__, pendulum, mujoco)
