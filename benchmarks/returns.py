"""Trains each agent with its presets, and prints the table of returns in docs/agents.md.

Usage: python benchmarks/returns.py [TEXT ...], for only the rows that contain one of the texts.
"""

import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp

from shoal import envs
from shoal.agents import experiment
from shoal.blocks import distributions, evaluation
from shoal.blocks.types import Actor, ActorInput, Key

SEEDS, EPISODES = 8, 128
ROWS = (
    ("ppo", "gymnax:CartPole-v1", 200_000),
    ("ppo", "gymnax:Acrobot-v1", 500_000),
    ("ppo", "gymnax:Pendulum-v1", 500_000),
    ("ppo", "jumanji:Knapsack-v1", 500_000),
    ("ppo", "jumanji:Game2048-v1", 500_000),
    ("ppo", "jumanji:Snake-v1", 500_000),
)


def random_return(name: str) -> float:
    """The mean return of uniformly random legal actions, on the episodes that agents face."""
    env = envs.make(name)

    def act(key: Key, params: Any, memory: Any, seen: ActorInput) -> Any:
        return memory, distributions.uniform_action(key, env.spec, seen.obs.action_mask), ()

    keys = evaluation.episode_keys(0, jnp.arange(EPISODES))
    play = jax.jit(lambda: evaluation.evaluate(keys, env, Actor(tuple, act), (), env.params, 10**5))
    return float(play().returns.mean())


if __name__ == "__main__":
    print("| agent | env | steps | IQM | 95% interval | random |\n|---|---|--:|--:|--:|--:|")
    for agent, env, steps in ROWS:
        if sys.argv[1:] and not any(text in f"{agent} {env}" for text in sys.argv[1:]):
            continue
        with tempfile.TemporaryDirectory() as out:
            runs = experiment.train(
                agent, env, steps=steps, seeds=SEEDS, eval_episodes=EPISODES, out=out, verbose=False
            )
            iqm = experiment.report(runs, diverged="lowest").summary.set_index("metric").loc["iqm"]
        print(
            f"| {agent} | {env} | {steps // 1000:,}k | {iqm.estimate:.1f} | {iqm.low:.1f} to "
            f"{iqm.high:.1f} | {random_return(env):.1f} |",
            flush=True,
        )
