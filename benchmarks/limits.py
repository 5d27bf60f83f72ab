"""Measures the memory plan, and how memory and time grow with steps and with runs.

python benchmarks/limits.py [estimate] [thousand] [steps] [runs]
"""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import launch

GIB = 2**30
CARTPOLE = "--env=gymnax:CartPole-v1"
DQN = f"--agent=dqn {CARTPOLE} --set=replay_capacity=100_000"
# The flags of a tiny run, whose peak is the process's overhead, and those that make it large.
ESTIMATES = {
    "300 dqn runs on CartPole": (
        f"{DQN} --steps=2000 --set=replay_capacity=1000",
        "--seeds=300 --set=replay_capacity=100_000",
    ),
    "2 dqn runs on Breakout, with 8M slots": (
        "--agent=dqn --env=gymnax:Breakout-MinAtar --preset=none --steps=2000 --seeds=2 "
        "--set=replay_capacity=1000",
        "--set=replay_capacity=8e6",
    ),
    "200 sac runs on Pendulum, 512x512": (
        "--agent=sac --env=gymnax:Pendulum-v1 --preset=none --steps=64 --set=warmup_steps=48 "
        "--set=replay_capacity=1000",
        "--seeds=200 --set=hidden_sizes=512x512",
    ),
    "2 ppo runs on CartPole, with 32,768 envs": (
        f"--agent=ppo {CARTPOLE} --preset=none --steps=2_097_152 --seeds=2 --set=num_epochs=1",
        "--set=num_envs=32768",
    ),
}


def measure(flags: str) -> dict[str, Any]:
    """Trains, and returns the manifest with the `peak` memory and the `seconds` to exit.

    A flag overrides any earlier one of its name.
    """
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        last = {flag.rpartition("=")[0]: flag for flag in ("--eval_episodes=8", *flags.split())}
        peak = launch.shoal_train(Path(folder), *last.values())
        seconds = time.perf_counter() - start
        manifest = json.loads(Path(folder, "manifest.json").read_text())
    return manifest | {"peak": peak, "seconds": seconds}


def estimate() -> None:
    print("| workload | estimated growth, GiB | measured, GiB | error |\n|---|--:|--:|--:|")
    for name, (flags, large) in ESTIMATES.items():
        small, big = measure(flags), measure(f"{flags} {large}")
        planned, grown = big["memory"]["estimate"], big["peak"] - small["peak"]
        row = f"| {name} | {planned / GIB:.2f} | {grown / GIB:.2f} | {planned / grown - 1:+.0%} |"
        print(row, flush=True)


def thousand() -> None:
    run = measure(f"{DQN} --seeds=1000 --steps=20_000 --memory_limit=2GiB --eval_episodes=128")
    print(
        f"Estimated {run['memory']['estimate'] / GIB:.2f} GiB; peak {run['peak'] / GIB:.2f} GiB; "
        f"{run['seconds']:.0f} s, with {run['timing']['checkpoint_seconds']:.0f} s on checkpoints."
    )


def steps() -> None:
    print(
        "| agent | steps | peak, GiB | with ten times the steps | change |\n|---|--:|--:|--:|--:|"
    )
    for agent, count in (("ppo", 100_000), ("dqn", 30_000)):
        flags = f"--agent={agent} {CARTPOLE} --seeds=16"
        # The compiler's own peak varies by a tenth from one process to the next.
        peaks = [measure(f"{flags} --steps={n}")["peak"] / GIB for n in (count, 10 * count) * 3]
        few, many = statistics.median(peaks[::2]), statistics.median(peaks[1::2])
        print(
            f"| {agent} | {count:,} | {few:.2f} | {many:.2f} | {many / few - 1:+.1%} |", flush=True
        )


def runs() -> None:
    print("| agent | 20 runs, s | 200 runs, s | ratio |\n|---|--:|--:|--:|")
    for agent, count in (("ppo", 32_768), ("dqn", 20_000)):
        seconds: dict[int, list[float]] = {20: [], 200: []}
        for seeds in (20, 200) * 3:
            timing = measure(f"--agent={agent} {CARTPOLE} --steps={count} --seeds={seeds}")[
                "timing"
            ]
            seconds[seeds].append(timing["train_seconds"] + timing["checkpoint_seconds"])
        few, many = map(statistics.median, seconds.values())
        print(f"| {agent} | {few:.1f} | {many:.1f} | {many / few:.1f} |", flush=True)


if __name__ == "__main__":
    launch.parts(__doc__, estimate, thousand, steps, runs)
