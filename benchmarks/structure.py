"""Measures structured networks, memory, planning, self-play and resets, for the tables in docs/.

Usage: python benchmarks/structure.py [PART ...]. Only `resets` needs an idle machine. For some
rows only, pass `tasks:Maze-v0,TSP-v1` or `memory:impala`.
"""

import statistics
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp
import launch
import returns
from scipy import stats

from shoal import envs
from shoal.agents import experiment
from shoal.blocks import rollout
from shoal.blocks.types import Array, Observation

# The first seed of tasks whose settings changed after those from 0 had been seen.
MOVED_ON = {f"jumanji:{name}": 2000 for name in ("Knapsack-v1", "TSP-v1", "Maze-v0")}


def train(agent: str, env: str, steps: int, seeds: int, episodes: int, **settings: Any) -> Any:
    """Returns each seed's mean return, and the minutes that all of them took."""
    options = {"seeds": seeds, "first_seed": MOVED_ON.get(env, 0), "eval_episodes": episodes}
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        runs = experiment.train(
            agent, env, steps=steps, settings=settings, out=out, verbose=False, **options
        )
        return runs.table["eval_return"], (time.perf_counter() - start) / 60


def _spread(scores: Any, digits: int) -> str:
    low, mean, high = (f"{x:,.{digits}f}" for x in (scores.min(), scores.mean(), scores.max()))
    return f"{mean} | {low} to {high}"


def value_for_weight(obs: Observation) -> Array:
    ratios = obs.features["values"] / obs.features["weights"]
    return jnp.argmax(jnp.where(obs.action_mask, ratios, -1))


def nearest_neighbour(obs: Observation) -> Array:
    places = obs.features["coordinates"]
    distances = jnp.linalg.norm(places - places[obs.features["position"]][None], axis=1)
    return jnp.argmin(jnp.where(obs.action_mask, distances, jnp.inf))


# For each id: steps, seeds, episodes, decimals, and any heuristic to compare with.
TASKS: dict[str, tuple[int, int, int, int, returns.Heuristic | None]] = {
    "Knapsack-v1": (4_000_000, 4, 10_000, 3, value_for_weight),
    "TSP-v1": (5_000_000, 2, 10_000, 3, nearest_neighbour),
    "Snake-v1": (500_000, 4, 128, 1, None),
    "Game2048-v1": (1_000_000, 4, 128, 0, None),
    "Maze-v0": (300_000, 6, 1000, 2, None),
    "Tetris-v0": (300_000, 2, 128, 0, None),
    "Minesweeper-v0": (150_000, 2, 256, 1, None),
}


def tasks(*only: str) -> None:
    print("| env | steps | seeds | episodes | ppo | range | random | heuristic | minutes |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name in only or TASKS:
        env, (steps, seeds, episodes, digits, heuristic) = f"jumanji:{name}", TASKS[name]
        scores, minutes = train("ppo", env, steps, seeds, episodes)
        to_beat = f"{returns.baseline(env, episodes, heuristic):.{digits}f}" if heuristic else ""
        print(
            f"| {name} | {steps / 1e6:g}M | {seeds} | {episodes:,} | {_spread(scores, digits)} | "
            f"{returns.baseline(env, episodes):,.{digits}f} | {to_beat} | {minutes:.1f} |",
            flush=True,
        )


def memory(*only: str) -> None:
    print("| agent | none | range | gru | range | lstm | range |\n|---|--:|--:|--:|--:|--:|--:|")
    for agent in only or ("ppo", "a2c", "impala", "pqn", "r2d2"):
        chain, length = "gymnax:MemoryChain-bsuite", {"env.memory_length": 10}
        steps = 300_000 if agent in ("a2c", "impala") else 100_000
        cores = ("none", "gru", "lstm")
        by_core = (train(agent, chain, steps, 4, 1000, memory=core, **length)[0] for core in cores)
        print(f"| {agent} | {' | '.join(_spread(scores, 2) for scores in by_core)} |", flush=True)


LONG_CHAIN = {"env.memory_length": 100, "unroll_length": 101, "num_envs": 32, "num_minibatches": 4}
LONG_CHAIN |= {"num_epochs": 2, "gae_lambda": 1.0, "hidden_sizes": 32, "shared_torso": True}
LONG_CORES: dict[str, dict[str, Any]] = {
    "none": {"learning_rate": 1e-2},
    "gtrxl": {"memory_size": 32, "memory_layers": 1, "memory_window": 100, "learning_rate": 3e-3},
    "s5": {"memory_size": 32, "memory_layers": 1, "learning_rate": 1e-2},
}


def long_memory(*only: str) -> None:
    print("| memory | steps | IQM | range | minutes |\n|---|--:|--:|--:|--:|")
    for core in only or LONG_CORES:
        steps = 400_000 if core == "gtrxl" else 1_500_000
        settings = LONG_CHAIN | LONG_CORES[core] | {"memory": core}
        scores, minutes = train("ppo", "gymnax:MemoryChain-bsuite", steps, 4, 256, **settings)
        spread = _spread(scores, 2).partition(" | ")[2]
        print(
            f"| {core} | {steps:,} | {stats.trim_mean(scores, 0.25):.2f} |",
            f"{spread} | {minutes:.1f} |",
            flush=True,
        )


# For each agent and game: the steps of self-play, the opponent in evaluation, and the games.
GAMES = {
    ("ppo", "connect_four"): (2_000_000, "random", 1000),
    ("alphazero", "connect_four"): (300_000, "random", 256),
    ("ppo", "tic_tac_toe"): (1_000_000, "perfect", 1000),
    ("alphazero", "tic_tac_toe"): (200_000, "perfect", 1000),
}


def self_play(*only: str) -> None:
    print("| agent | game | steps | opponent | games | won, IQM | games lost, by seed |")
    print("|---|---|--:|---|--:|--:|--:|")
    for (agent, game), (steps, opponent, episodes) in GAMES.items():
        if {*only} <= {agent, game}:
            with tempfile.TemporaryDirectory() as out:
                options = {"seeds": 4, "eval_episodes": episodes, "out": out, "verbose": False}
                options["first_seed"] = 4 if agent == "alphazero" else 0
                runs = experiment.train(
                    agent,
                    f"pgx:{game}",
                    steps=steps,
                    settings={"env.opponent": opponent},
                    **options,
                )
                by_run = runs.evaluations.groupby("run")
            won = stats.trim_mean(by_run["metric.won"].mean(), 0.25)
            lost = ", ".join(f"{x:.0f}" for x in by_run["metric.lost"].sum())
            print(
                f"| {agent} | {game} | {steps:,} | {opponent} | {episodes:,} |",
                f"{won:.1%} | {lost} |",
                flush=True,
            )


def planning() -> None:
    print("| agent | simulations | return | range | minutes |\n|---|--:|--:|--:|--:|")
    for agent, simulations in (("ppo", 0), ("alphazero", 4), ("alphazero", 8)):
        settings = {"num_simulations": simulations} if simulations else {}
        scores, minutes = train(agent, "jumanji:Game2048-v1", 102_400, 2, 32, **settings)
        cells = agent, simulations or "", _spread(scores, 0), f"{minutes:.1f}"
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def resets() -> None:
    """Random legal actions in 32 envs. Under vmap, a `lax.cond` computes a reset on every step."""
    print(
        "| env | on every step, steps/s | only where needed, steps/s | ratio |\n|---|--:|--:|--:|"
    )
    for name in ("MMST-v0", "RubiksCube-v0", "Maze-v0"):
        env, keys, sides = envs.make(name), jax.random.split(jax.random.key(0), (6, 1)), []
        for costly in (False, True):
            changed = env._replace(costly_reset=costly)
            init, step = rollout.collector(changed, returns.actor(env.spec), 32, 200)
            state = jax.jit(jax.vmap(init, (0, None)))(keys[0], ())
            sides.append([jax.jit(jax.vmap(step, (0, 0, None))), state, []])
        for key in keys[1:]:
            for side in sides:
                start = time.perf_counter()
                side[1] = jax.block_until_ready(side[0](key, side[1], ()))[0]
                side[2].append(32 * 200 / (time.perf_counter() - start))
        always, needed = (statistics.median(speeds[2:]) for *_, speeds in sides)
        print(f"| {name} | {always:,.0f} | {needed:,.0f} | {needed / always:.1f} |", flush=True)


if __name__ == "__main__":
    experiment.use_devices()
    launch.parts(__doc__, tasks, memory, long_memory, self_play, planning, resets)
