"""Counts the seeds on which each agent solves classic control, for the table in docs/defaults.md.

Usage: python benchmarks/reliability.py [TEXT ...], for only the rows that contain one of the texts.
"""

import sys
import tempfile
from typing import NamedTuple

from shoal.agents import experiment, presets

# No tuning has seen these seeds. A row whose settings or steps change after they were seen moves
# on by 100, and is listed here once for each time.
FIRST_SEED = 2000
MOVED_ON = {
    "CartPole-v1": "reinforce reinforce vmpo sac sac mpo rainbow rainbow dqn_reg iqn muzero",
    "Acrobot-v1": "reinforce vmpo mpo r2d2 dqn muzero",
    "Pendulum-v1": "reinforce reinforce vmpo a2c alphazero spo crossq",
    "LunarLander-v3": "dqn pqn",
}


class Task(NamedTuple):
    """An env, the return that solves it, and each agent's steps there."""

    env: str
    goal: float
    seeds: int
    steps: dict[str, int]


def _steps(**by_agent: int) -> dict[str, int]:
    return {agent: 1000 * thousands for agent, thousands in by_agent.items()}


ANY_ACTIONS = _steps(ppo=500, a2c=500, reinforce=500, impala=500, vmpo=500, awr=100)
ANY_ACTIONS |= _steps(mpo=100, alphazero=100, muzero=100, spo=100)
DISCRETE = ANY_ACTIONS | _steps(pqn=300, dqn=100, dqn_reg=100, c51=100, qrdqn=100, iqn=100)
DISCRETE |= _steps(rainbow=100, r2d2=100, sac=200)
CONTINUOUS = ANY_ACTIONS | _steps(mpo=20, muzero=200, reppo=200, sac=20, tqc=10, td3=20, ddpg=20)
CONTINUOUS |= _steps(d4pg=20, fasttd3=20, redq=5, crossq=20, reinforce=1000)
_LONGER_ON_ACROBOT = _steps(ppo=1000, alphazero=500, muzero=500, r2d2=200)
TASKS = (
    Task("gymnax:CartPole-v1", 475, 32, DISCRETE | _steps(ppo=200, reinforce=1000)),
    Task("gymnax:Acrobot-v1", -100, 32, DISCRETE | _LONGER_ON_ACROBOT),
    Task("gymnax:Pendulum-v1", -200, 32, CONTINUOUS),
    Task("gymnax:MountainCar-v0", -120, 16, _steps(pqn=300)),
    Task("gymnax:MountainCarContinuous-v0", 90, 16, _steps(sac=50, td3=50)),
    Task("envpool:LunarLander-v3", 200, 8, _steps(dqn=200, pqn=500)),
)


def measure(agent: str, task: Task) -> str:
    """Trains an agent as `shoal-train` would, and returns its line of the table."""
    steps, name = task.steps[agent], task.env.partition(":")[2]
    first_seed = FIRST_SEED + 100 * MOVED_ON.get(name, "").split().count(agent)
    seeds = {"seeds": task.seeds, "first_seed": first_seed}
    with tempfile.TemporaryDirectory() as out:
        runs = experiment.train(
            agent, task.env, steps=steps, checkpoint_every=0, out=out, verbose=False, **seeds
        )
        iqm = experiment.report(runs).summary.set_index("metric").loc["iqm"]
        scores = runs.table["eval_return"]
    settings = "preset" if presets.lookup(agent, task.env) else "defaults"
    interval = f"{iqm.low:.1f} to {iqm.high:.1f}" if iqm.low < iqm.high else ""
    return (
        f"| {name} | {agent} | {settings} | {steps // 1000:,}k | "
        f"{iqm.estimate:.1f} | {interval} | {scores.min(skipna=False):.0f} | "
        f"{(scores >= task.goal).sum()} of {task.seeds} |"
    )


if __name__ == "__main__":
    print("| env | agent | settings | steps | IQM | interval | worst | solved |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for task in TASKS:
        for agent in task.steps:
            if not sys.argv[1:] or any(text in f" {agent} {task.env}" for text in sys.argv[1:]):
                print(measure(agent, task), flush=True)
