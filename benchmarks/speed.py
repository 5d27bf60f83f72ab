"""Measures Shoal against Rejax, in turns, for docs/performance.md.

Usage: python benchmarks/speed.py [WORKLOAD ...] [--repeats N] [--runs N]. Use an idle machine.
"""

import argparse
import functools
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import launch
import numpy as np
import products
import safetensors.numpy
from workloads import WORKLOADS

from shoal.agents import experiment
from shoal.agents.experiment.common import system

Result = dict[str, float]

CARTPOLE = (*WORKLOADS["ppo-cartpole"].flags, "--eval_actions=sampled")
STEPS = 65_536


class Sizes(NamedTuple):
    """How often each side is measured, and how many runs it trains at once."""

    repeats: int
    runs: int


def shoal(
    runs: int,
    *flags: str,
    timed: tuple[str, ...] = ("train_seconds",),
    work: tuple[str, ...] = CARTPOLE,
) -> Result:
    """Runs a workload through `shoal-train`, and returns the times in its manifest."""
    with tempfile.TemporaryDirectory() as folder:
        launch.shoal_train(Path(folder), *work, f"--seeds={runs}", "--checkpoint_every=0", *flags)
        results = experiment.load(folder)
        timing, evaluating = results.manifest["timing"], timed == ("eval_seconds",)
        steps = results.evaluations["length"] if evaluating else results.table["steps"]
        return {
            "compile_seconds": timing["compile_seconds"],
            "log_seconds": timing["log_seconds"],
            "seconds": sum(timing[name] for name in timed),
            "steps": steps.sum(),
            "return": results.table["eval_return"].mean(),
        }


def _short(speed: float) -> str:
    return f"{speed / 1e3:,.0f}k" if speed >= 5000 else f"{speed:,.0f}"


def compare(sides: dict[str, Callable[[], Result]], repeats: int, flop: int = 0) -> None:
    """Runs the sides in turns. Speeds are medians, and ratios are to the first side.

    With the `flop` of a step, it also compares the last side's FLOP/s with XLA's best.
    """
    rounds = [{name: side() for name, side in sides.items()} for _ in range(repeats)]
    speeds = {name: [r[name]["steps"] / r[name]["seconds"] for r in rounds] for name in sides}
    first = statistics.median(next(iter(speeds.values())))
    print("| | steps/s | range | ratio | compile, s | return |\n|---|--:|--:|--:|--:|--:|")
    for name, speed in speeds.items():
        median = statistics.median(speed)
        compiling = statistics.median(r[name]["compile_seconds"] for r in rounds)
        print(
            f"| {name} | {_short(median)} | {_short(min(speed))} to "
            f"{_short(max(speed))} | {median / first:.2f} | {compiling:.1f} | "
            f"{rounds[0][name]['return']:.{0 if abs(rounds[0][name]['return']) > 20 else 1}f} |"
        )
    if flop:
        flops = products.flops()
        print(
            f"\nA step needs {flop / 1e3:,.0f} kFLOP, and products reach {flops / 1e9:,.0f} "
            f"GFLOP/s. Shoal has {median * flop / flops:.0%} of that limit."
        )


def peers(task: str, runs: int, **arguments: object) -> dict[str, Callable[[], Result]]:
    sides = {"Rejax as documented": lambda: launch.rejax(task, 1, runs=runs, **arguments)}
    # Splitting by hand needs a count of devices that divides the runs.
    split = max(n for n in range(1, system.cores() + 1) if runs % n == 0)
    if split > 1 and experiment.use_devices()[0].platform == "cpu":
        sides["Rejax split by hand"] = lambda: launch.rejax(task, split, runs=runs, **arguments)
    return sides


def ppo_cartpole(sizes: Sizes) -> None:
    ours = {"Shoal": lambda: shoal(sizes.runs, f"--steps={STEPS}")}
    compare(peers("train", sizes.runs, steps=STEPS) | ours, sizes.repeats, products.PPO)


def dqn_cartpole(sizes: Sizes) -> None:
    ours = {
        "Shoal": lambda: shoal(sizes.runs, "--steps=32_768", work=WORKLOADS["dqn-cartpole"].flags)
    }
    compare(
        peers("train", sizes.runs, steps=32_768, agent="dqn") | ours, sizes.repeats, products.DQN
    )


def sac_pendulum(sizes: Sizes) -> None:
    work = (*WORKLOADS["sac-pendulum"].flags, "--eval_actions=sampled")
    ours = {"Shoal": lambda: shoal(sizes.runs, "--steps=4096", work=work)}
    compare(peers("train", sizes.runs, steps=4096, agent="sac") | ours, sizes.repeats, products.SAC)


def pqn_minatar(sizes: Sizes) -> None:
    runs, pqn = math.ceil(sizes.runs / 2), WORKLOADS["pqn-minatar"]
    sides = {
        "`hk.Conv2D` under `jit(vmap)`": lambda: launch.plain_pqn(runs, 32_768, pqn.settings),
        "Shoal": lambda: shoal(runs, "--steps=32_768", work=pqn.flags),
    }
    compare(sides, sizes.repeats, products.PQN)


def logging(sizes: Sizes) -> None:
    fractions: dict[str, list[float]] = {"One row in all": [], "A row every iteration": []}

    def side(name: str, period: int) -> Result:
        result = shoal(sizes.runs, f"--steps={STEPS}", f"--log_every={period}")
        fractions[name].append(result["log_seconds"] / result["seconds"])
        return result

    compare(
        {name: functools.partial(side, name, i) for i, name in enumerate(fractions)}, sizes.repeats
    )
    for name, fraction in fractions.items():
        print(f"\n{name}: {statistics.median(fraction):.2%} of the training time went on logging.")


def evaluation(sizes: Sizes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        pilot, weights = Path(folder, "pilot"), Path(folder, "weights.npz")
        launch.shoal_train(
            pilot, *CARTPOLE, f"--seeds={sizes.runs}", f"--steps={STEPS}", "--eval_every=2048"
        )
        lengths = experiment.load(pilot).evaluations.groupby("step")["length"].mean()
        # The learning rate is constant, so a run of this many steps ends with these weights.
        step = (lengths - 250).abs().idxmin()
        (snapshot,) = pilot.rglob(f"step-{step}.*.safetensors")
        saved = safetensors.numpy.load_file(snapshot)
        actor = sorted(name for name in saved if name.startswith("weights/policy"))
        np.savez(weights, *(saved[name] for name in actor))
        ours = {"Shoal": lambda: shoal(sizes.runs, f"--steps={step}", timed=("eval_seconds",))}
        compare(peers("evaluate", sizes.runs, path=str(weights)) | ours, sizes.repeats)


def frequency(sizes: Sizes) -> None:
    steps = 100 * 2048
    print("| evaluations | Rejax as documented, s | Shoal, s |\n|--:|--:|--:|")
    for count in (1, 10, 100):
        peer = launch.rejax("train", 1, runs=sizes.runs, steps=steps, eval_every=steps // count)
        flags = (f"--steps={steps}", f"--eval_every={steps // count}")
        ours = shoal(sizes.runs, *flags, timed=("train_seconds", "eval_seconds"))
        print(f"| {count} | {peer['seconds']:.1f} | {ours['seconds']:.1f} |", flush=True)


def memory(_: Sizes) -> None:
    print("| snapshots | each, MB | evaluated | peak memory, MB |\n|--:|--:|---|--:|")
    for when in ("during", "after"):
        for count in (100, 1000):
            with tempfile.TemporaryDirectory() as folder:
                peak = launch.shoal_train(
                    Path(folder),
                    *("--agent=ppo", "--env=gymnax:CartPole-v1", "--preset=none", "--steps=32_000"),
                    *("--set=num_envs=4", "--set=unroll_length=8", "--set=num_epochs=1"),
                    *("--set=num_minibatches=1", "--set=hidden_sizes=512x512", "--eval_episodes=4"),
                    *(f"--eval_every={32_000 // count}", f"--eval_when={when}"),
                )
                sizes = [path.stat().st_size for path in Path(folder).rglob("*.safetensors")]
            print(
                f"| {len(sizes):,} | {sizes[0] / 1e6:.1f} | {when} | {peak / 1e6:.0f} |", flush=True
            )


def demo(sizes: Sizes) -> None:
    for _ in range(sizes.repeats):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            launch.shoal_train(
                Path(folder),
                *("--agent=ppo", "--env=gymnax:CartPole-v1", "--steps=200_000", "--seeds=4"),
                *("--sweep=learning_rate=3e-4,1e-3", "--sweep=entropy_cost=0,0.01"),
            )
            print(f"{time.perf_counter() - start:.1f} s from start to exit, with no cache")


PARTS = {
    workload.__name__.replace("_", "-"): workload
    for workload in (
        ppo_cartpole,
        dqn_cartpole,
        sac_pendulum,
        pqn_minatar,
        logging,
        evaluation,
        frequency,
        memory,
        demo,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(PARTS)}; default all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--runs", type=int, default=16)
    options = parser.parse_args()
    for unknown in set(options.workloads) - PARTS.keys():
        parser.error(f"unknown workload {unknown!r}; choose from {', '.join(PARTS)}")
    for chosen in options.workloads or PARTS:
        print(f"\n{chosen}\n", flush=True)
        PARTS[chosen](Sizes(options.repeats, options.runs))
