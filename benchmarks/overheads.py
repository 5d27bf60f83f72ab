"""Measures the overheads of starting up, of compiling, and of having many runs.

Usage: python benchmarks/overheads.py [PART ...]. Use an idle machine.
"""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import launch
import speed

TRAIN = (sys.executable, "-m", "shoal.agents.bin.train")


def _seconds(*command: Any, cache: Path | None = None, status: int = 0) -> float:
    """Times a process from start to exit, with a compilation cache or without."""
    environment = launch.ENVIRONMENT | {"JAX_ENABLE_COMPILATION_CACHE": str(bool(cache))}
    environment |= {"XDG_CACHE_HOME": str(cache)} if cache else {}
    start = time.perf_counter()
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=environment)
    if done.returncode != status:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def _in_turns(sides: dict[str, Callable[[], float]], repeats: int) -> None:
    rounds = [[side() for side in sides.values()] for _ in range(repeats)]
    times = dict(zip(sides, zip(*rounds, strict=True), strict=True))
    first = statistics.median(next(iter(times.values())))
    print("| | seconds | range | ratio |\n|---|--:|--:|--:|")
    for name, seconds in times.items():
        median, spread = statistics.median(seconds), f"{min(seconds):.1f} to {max(seconds):.1f}"
        print(f"| {name} | {median:.1f} | {spread} | {median / first:.2f} |", flush=True)


def startup() -> None:
    mistake = "--agent=ppo", "--env=gymnax:CartPole-v1", "--steps=1e5", "--set=learnig_rate=1"
    sides = {
        "Importing jax, haiku and rlax": lambda: _seconds(
            sys.executable, "-c", "import jax, haiku, rlax"
        ),
        "`--help`": lambda: _seconds(*TRAIN, "--help"),
        "Refusing a mistyped setting": lambda: _seconds(*TRAIN, *mistake, status=2),
    }
    _in_turns(sides, 5)


def single_run() -> None:
    """Times one run of ppo-cartpole and its evaluation. Shoal also logs, saves and plots."""
    peer = (
        launch.install_rejax(),
        launch.HERE / "peer.py",
        "single_run",
        1,
        f'{{"steps": {speed.STEPS}}}',
    )
    with tempfile.TemporaryDirectory() as folder:

        def shoal(cache: str) -> float:
            flags = (
                *speed.CARTPOLE,
                f"--steps={speed.STEPS}",
                f"--out={tempfile.mkdtemp(dir=folder)}",
            )
            return _seconds(*TRAIN, *flags, cache=Path(folder, cache))

        def cold() -> float:
            caches.append(tempfile.mkdtemp(dir=folder))
            return shoal(caches[-1])

        caches: list[str] = []
        sides = {"Rejax": lambda: _seconds(*peer), "Shoal, with an empty cache": cold}
        _in_turns(sides | {"Shoal, with a warm one": lambda: shoal(caches[-1])}, 5)


def population(*sizes: str) -> None:
    """Times ppo-cartpole with more and more runs, each of 16,384 steps."""
    sides = {
        f"{runs:,} runs": lambda runs=runs: speed.shoal(runs, "--steps=16_384")
        for runs in map(int, sizes or (16, 160, 1600))
    }
    speed.compare(sides, 3)


if __name__ == "__main__":
    # As pip does when it installs. Under PYTHONDONTWRITEBYTECODE a checkout would have none.
    for package in ("blocks", "envs", "agents"):
        compileall.compile_dir(launch.HERE.parent / package, quiet=1)
    launch.parts(__doc__, startup, single_run, population)
