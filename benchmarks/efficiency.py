"""Compares the steps that sac and its variants need, for the tables in docs/agents.md.

Usage: python benchmarks/efficiency.py [PART[:AGENT,...] ...], of pendulum, mujoco and papers.
"""

import tempfile
from typing import Any

import launch
from scipy import stats

from shoal.agents import experiment

BUDGETS = {"sac": 5000} | dict.fromkeys(("droq", "crossq", "simba"), 1600)
SOLVED = -200
# crossq's preset was changed after seeds 0 to 15 had been seen.
FIRST_SEEDS = {"crossq": 16}
MORE_UPDATES = {"crossq": {"num_envs": 2, "num_updates": 40}}
# sac's own update for every two steps, with fewer calls from the host.
EQUAL_UPDATES = {"num_envs": 8, "unroll_length": 25, "num_updates": 100}
CHEETAH, SWINGUP = "envpool:HalfCheetah-v4", "playground:CartpoleSwingup"
# By name: (agent, preset, a task of its paper's, as many steps as take a few minutes).
PAPERS = {
    "redq": ("redq", "paper", CHEETAH, 5400),
    "droq": ("droq", "paper", CHEETAH, 7000),
    "tqc": ("tqc", "paper", CHEETAH, 2000),
    "crossq": ("crossq", "paper", CHEETAH, 5400),
    "simba": ("simba", "paper", "envpool:CartpoleSwingup-v1", 5600),
    "fasttd3": ("fasttd3", "paper", SWINGUP, 30 * 1024),
    "reppo": ("reppo", "paper", SWINGUP, 2 * 1024 * 128),
    "ppo": ("ppo", "paper", SWINGUP, 4 * 64 * 480),
    "gtrxl": ("ppo", "gtrxl", "craftax:Craftax-Classic-Symbolic-v1", 8 * 32 * 128),
}
# One iteration of these would take too long, or too much memory, with all of their envs.
FEWER_ENVS = {"ppo": {"num_envs": 64}, "gtrxl": {"num_envs": 32}}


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
        options = {"steps": BUDGETS[agent], "seeds": 8, "first_seed": FIRST_SEEDS.get(agent, 0)}
        settings = MORE_UPDATES.get(agent, {})
        scores = curve(agent, "gymnax:Pendulum-v1", settings=settings, eval_every=200, **options)
        iqm = _iqm(scores)
        first = f"{(iqm >= SOLVED).idxmax():,}" if iqm.max() >= SOLVED else "not reached"
        print(
            f"| {agent} | {first} | {BUDGETS[agent]:,} | {iqm.iloc[-1]:.0f} |",
            f"{scores.iloc[-1].min():.0f} |",
            flush=True,
        )


def mujoco(*only: str) -> None:
    print("| agent | 25k | 50k | 75k | 100k | range at 100k |\n|---|--:|--:|--:|--:|--:|")
    for agent in only or ("sac", "crossq", "simba"):
        options = {"steps": 100_000, "seeds": 4, "eval_every": 25_000, "eval_episodes": 8}
        scores = curve(agent, CHEETAH, settings=EQUAL_UPDATES, **options)
        cells, last = " | ".join(f"{x:,.0f}" for x in _iqm(scores).iloc[1:]), scores.iloc[-1]
        print(f"| {agent} | {cells} | {last.min():,.0f} to {last.max():,.0f} |", flush=True)


def papers(*only: str) -> None:
    print("| agent | preset | env | return (step) |\n|---|---|---|---|")
    for name in only or PAPERS:
        (agent, preset, env, steps), settings = PAPERS[name], FEWER_ENVS.get(name, {})
        options = {"steps": steps, "eval_every": -(-steps // 4), "eval_episodes": 16}
        options |= {"preset": preset, "settings": settings, "checkpoint_every": 0}
        scores = curve(agent, env, **options)[0]
        cells = "; ".join(f"{score:.4g} ({step:,})" for step, score in scores.items())
        print(f"| {agent} | {preset} | {env} | {cells} |", flush=True)


if __name__ == "__main__":
    experiment.use_devices()
    launch.parts(__doc__, pendulum, mujoco, papers)
