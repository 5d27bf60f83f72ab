"""Trains each agent with its presets, and prints the table of returns in docs/agents.md.

Usage: python benchmarks/returns.py [TEXT ...], for only the rows that contain one of the texts.
"""

import functools
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from shoal import envs
from shoal.agents import experiment
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.runners import sources
from shoal.agents.experiment.runners.evaluators import Snapshot
from shoal.blocks import distributions
from shoal.blocks.types import Actor, ActorInput, Agent, Array, EnvSpec, Key, Observation

Heuristic = Callable[[Observation], Array]


class Row(NamedTuple):
    agent: str
    env: str
    steps: int
    seeds: int = 8
    episodes: int = 128
    variant: str = ""
    eval_actions: str = "greedy"
    first_seed: int = 0

    @property
    def label(self) -> str:
        return f"{self.agent}, {self.variant}" if self.variant else self.agent


# The settings that a row adds to its preset.
VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "kl": {"objective": "kl"},
    "dpo": {"objective": "dpo"},
    "simba_v2": {"network": "simba_v2", "hidden_sizes": 32},
    "small": {"conv_scale": 0.5, "hidden_sizes": 256, "learning_rate": 1e-3}
    | {"num_epochs": 3, "num_minibatches": 8},
}


CARTPOLE, PENDULUM = "gymnax:CartPole-v1", "gymnax:Pendulum-v1"
ROWS = (
    *(Row("ppo", CARTPOLE, 200_000, variant=name) for name in ("kl", "dpo")),
    Row("td3", PENDULUM, 10_000, variant="simba_v2"),
    Row("pqn", "gymnax:Asterix-MinAtar", 2_000_000, seeds=2),
    Row("pqn", "gymnax:Breakout-MinAtar", 10_000_000),
    Row("pqn", "gymnax:Freeway-MinAtar", 4_000_000, seeds=2),
    Row("pqn", "gymnax:SpaceInvaders-MinAtar", 5_000_000, seeds=2),
    Row("ppo", "brax:halfcheetah", 500_000, episodes=32),
    Row("sac", "brax:halfcheetah", 120_000, episodes=32),
    Row("ppo", "playground:CartpoleBalance", 500_000, seeds=4, episodes=16),
    Row("sac", "playground:CartpoleSwingup", 300_000, seeds=4, episodes=16),
    Row("ppo", "xminigrid:MiniGrid-DoorKey-5x5", 200_000, seeds=4),
    Row("ppo", "navix:Navix-DoorKey-5x5-v0", 200_000, seeds=4),
    Row("ppo", "craftax:Craftax-Classic-Symbolic-v1", 300_000, 2, 64, eval_actions="sampled"),
    Row("ppo", "envpool:CartPole-v1", 200_000, seeds=4),
    Row("ppo", "envpool:HalfCheetah-v4", 1_000_000, seeds=4, episodes=32),
    Row("crossq", "envpool:HalfCheetah-v4", 150_000, seeds=4, episodes=32, first_seed=2000),
    Row("ppo", "envpool:Breakout-v5", 400_000, 1, 32, "small", eval_actions="sampled"),
)
# Their sources are in docs/agents.md.
PUBLISHED = {
    CARTPOLE: "500 at 150k",
    PENDULUM: "-130 at 1M",
    "gymnax:Asterix-MinAtar": "15 at 10M",
    "gymnax:Breakout-MinAtar": "28 at 10M",
    "gymnax:Freeway-MinAtar": "58 at 10M",
    "gymnax:SpaceInvaders-MinAtar": "131 at 10M",
    "brax:halfcheetah": "2,713 at 10M",
    "envpool:CartPole-v1": "490 at 500k",
    "envpool:HalfCheetah-v4": "1,443 at 1M",
    "envpool:Breakout-v5": "430 at 10M",
}


def actor(spec: EnvSpec, heuristic: Heuristic | None = None) -> Actor:
    """Returns an actor that follows a heuristic, or else takes random legal actions."""

    def act(key: Key, params: Any, memory: Any, inputs: ActorInput) -> Any:
        if heuristic:
            return memory, heuristic(inputs.obs), ()
        return memory, distributions.uniform_action(key, spec, inputs.obs.action_mask), ()

    return Actor(tuple, act)


@functools.cache
def baseline(name: str, episodes: int, heuristic: Heuristic | None = None) -> float:
    """Evaluates such an actor on the same episodes as the agents, and returns its mean return."""
    env = envs.make(name)
    agent = Agent(*[None] * 3, *[actor(env.spec, heuristic)] * 2)
    entry, protocol = (
        Snapshot(0, 0, (), env),
        RunOptions(
            agent="random", env=env, steps=1, eval_episodes=episodes, eval_actions="sampled"
        ),
    )
    ((_, played),) = sources.evaluator(agent, entry, 1, protocol, jax.devices()).evaluate([entry])
    return float(played.returns.mean())


def measure(row: Row) -> str:
    """Trains a row's agent, and returns its line of the table."""
    with tempfile.TemporaryDirectory() as out:
        runs = experiment.train(
            row.agent,
            row.env,
            steps=row.steps,
            seeds=row.seeds,
            first_seed=row.first_seed,
            settings=VARIANTS[row.variant],
            eval_actions=row.eval_actions,
            eval_episodes=row.episodes,
            out=out,
            verbose=False,
        )
        iqm = experiment.report(runs, intervals="percentile").summary.set_index("metric").loc["iqm"]
        scores = runs.table["eval_return"].round(2).tolist()
        print(f"{row.label} on {row.env}: {scores}; {runs.manifest['timing']}", file=sys.stderr)
    steps = f"{row.steps // 1000}k" if row.steps < 10**6 else f"{row.steps / 10**6:g}M"
    digits = 2 if abs(iqm.estimate) < 2 else 1
    interval = f"{iqm.low:.{digits}f} to {iqm.high:.{digits}f}" if row.seeds > 1 else ""
    return (
        f"| {row.label} | {row.env} | {steps} | {row.seeds} | {iqm.estimate:.{digits}f} | "
        f"{interval} | {baseline(row.env, row.episodes):.{digits}f} | "
        f"{PUBLISHED.get(row.env, '')} |"
    )


if __name__ == "__main__":
    print("| agent | env | steps | seeds | IQM | bootstrap interval | random | published |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for row in ROWS:
        if not sys.argv[1:] or any(text in f"{row.label} {row.env}" for text in sys.argv[1:]):
            print(measure(row), flush=True)
