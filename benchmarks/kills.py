"""Kills training with SIGKILL at random moments, resumes it, and compares it with a normal run.

python benchmarks/kills.py --kills=20
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from shoal.agents import experiment

COMMON = (
    "--seeds=3 --eval_every=3000 --eval_episodes=4 --checkpoint_every=1700 --set=hidden_sizes=32"
)
WORKLOADS = {
    "ppo": "--env=gymnax:CartPole-v1 --steps=30_000 --set=num_envs=4 --set=unroll_length=32 "
    "--set=normalize_observations=true --sweep=learning_rate=1e-3,3e-3",
    "dqn": "--env=gymnax:CartPole-v1 --steps=30_000 --set=prioritized=true "
    "--set=replay_capacity=20_000 --memory_limit=15MiB",
    "sac": "--env=gymnax:Pendulum-v1 --steps=30_000 --set=replay_capacity=5000 --set=num_updates=1",
}
TRAIN = [sys.executable, "-m", "shoal.agents.bin.train"]
TIMEOUT_SECONDS = 300


def _train(*flags: str) -> None:
    done = subprocess.run([*TRAIN, *flags], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def _wait(process: subprocess.Popen[bytes], condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            sys.exit("The moment for a kill never came.")
        time.sleep(0.001)


def _is_saving(out: Path) -> bool:
    return any(out.glob("checkpoint/.*.partial"))


def _kill(out: Path, flags: list[str], log_bytes: int, in_a_save: bool, delay: float) -> bool:
    """Kills training soon after its log reaches a size. Returns whether it was saving."""
    log = out / "train.csv"
    before = log.stat().st_mtime_ns if log.exists() else 0

    def has_grown() -> bool:
        return log.exists() and log.stat().st_mtime_ns != before and log.stat().st_size >= log_bytes

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*TRAIN, *flags], **quiet) as process:
        try:
            _wait(process, has_grown)
            if in_a_save:
                _wait(process, lambda: not _is_saving(out))
                _wait(process, lambda: _is_saving(out))
            time.sleep(delay)
        finally:
            process.kill()
    if process.returncode >= 0:
        sys.exit("Training ended before it was killed.")
    return _is_saving(out)


def _are_equal(first: Path, second: Path) -> bool:
    import jax

    tables = ("runs.csv", "train.csv", "eval.csv")
    if any((first / name).read_bytes() != (second / name).read_bytes() for name in tables):
        return False
    expected, actual = experiment.load(first), experiment.load(second)
    return expected.snapshots == actual.snapshots and all(
        np.array_equal(*pair)
        for step in expected.snapshots
        for pair in zip(
            *(jax.tree.leaves(runs.policy(step).params) for runs in (expected, actual)), strict=True
        )
    )


def kill_and_compare(folder: Path, agent: str, kills: int, rng: random.Random) -> tuple[int, bool]:
    """Returns how many kills interrupted a save, and whether the results are equal."""
    flags = [f"--agent={agent}", *COMMON.split(), *WORKLOADS[agent].split()]
    normal, killed = folder / f"{agent}-normal", folder / f"{agent}-killed"
    _train(*flags, f"--out={normal}")
    size, during_saves = (normal / "train.csv").stat().st_size, 0
    fractions = sorted(rng.uniform(0, 0.8) for _ in range(kills))
    if kills > 2:
        fractions[0] = 0  # Before there is any checkpoint.
    flags += [f"--out={killed}", "--resume"]
    for kill, fraction in enumerate(fractions):
        in_a_save = (kills - kill) % 2 == 1 and fraction > 0
        delay = rng.uniform(0, 0.02 if in_a_save else 0.15)
        during_saves += _kill(killed, flags, int(fraction * size), in_a_save, delay)
    _train(f"--out={killed}", "--resume")
    return during_saves, _are_equal(normal, killed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--kills", type=int, default=20, help="in all, shared among the agents")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, agents, failures = random.Random(options.seed), options.agents, 0
    print("| agent | kills | during a save | policies and rows |\n|---|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        for i, agent in enumerate(agents):
            kills = len(range(i, options.kills, len(agents)))
            during_saves, same = kill_and_compare(Path(folder), agent, kills, rng)
            print(
                f"| {agent} | {kills} | {during_saves} | {'equal' if same else 'DIFFER'} |",
                flush=True,
            )
            failures += not same
    return failures


if __name__ == "__main__":
    sys.exit(main())
