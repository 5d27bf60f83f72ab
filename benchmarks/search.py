"""Measures search: its speed against a sweep and against Optuna, and what each method finds.

python benchmarks/search.py [throughput] [sequential] [learning_rate] [halving] [methods]
"""

import json
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import launch
import numpy as np
import scipy.stats
import speed

from shoal.agents import experiment

METHODS = ("random", "sobol", "tpe", "halving", "pbt")
# A trial of ppo-cartpole, with two seeds.
TRIAL = (
    *(flag for flag in speed.CARTPOLE if "learning_rate=" not in flag),
    *("--seeds=2", f"--steps={speed.STEPS}"),
)


def _search(env: str, **options: Any) -> tuple[dict[str, float], int]:
    """Returns the best trial's row of finalists.csv, and the steps of one seed of all trials."""
    with tempfile.TemporaryDirectory() as folder:
        found = experiment.search("ppo", env, out=folder, verbose=False, **options)
        return found.finalists.query("trial >= 0").iloc[0].to_dict(), found.trials["steps"].sum()


def throughput() -> None:
    """64 learning rates x 2 seeds of ppo-cartpole. Times include compiling and evaluating."""
    rates = ",".join(str(1e-4 * 1.06**n) for n in range(64))
    search = "--trials=64 --space=learning_rate=log:1e-4:4e-3 --finalists=1 --retest_seeds=2"
    seconds: dict[str, list[float]] = {"sweep": [], "search": []}
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            launch.shoal_train(Path(folder), *TRIAL, f"--sweep=learning_rate={rates}")
            timing = json.loads(Path(folder, "manifest.json").read_text())["timing"]
            seconds["sweep"].append(
                sum(timing[f"{n}_seconds"] for n in ("compile", "train", "eval"))
            )
        with tempfile.TemporaryDirectory() as folder:
            launch.shoal_train(Path(folder), *TRIAL, *search.split(), binary="search")
            batches = json.loads(Path(folder, "search.json").read_text())["batches"]
            seconds["search"].append(sum(batch["seconds"] for batch in batches))
    print("| | seconds | range |\n|---|--:|--:|")
    for name, times in seconds.items():
        print(f"| {name} | {statistics.median(times):.1f} | {min(times):.1f} to {max(times):.1f} |")


def sequential() -> None:
    """64 trials of TPE. Seconds are from a process's start to the end of its last trial."""
    space = {
        "learning_rate": "log:1e-5:1e-2",
        "gae_lambda": "uniform:0.8:1",
        "clip_epsilon": "uniform:0.1:0.4",
        "entropy_cost": "log:1e-4:0.1",
    }
    flags = [*TRIAL, "--method=tpe", "--trials=64", "--trials_at_once=16"]
    flags += [f"--space={name}={text}" for name, text in space.items()]

    def shoal() -> tuple[float, float, float]:
        with tempfile.TemporaryDirectory() as folder:
            start, trials = time.time(), Path(folder, "trials.csv")
            launch.shoal_train(Path(folder), *flags, binary="search")
            best = np.genfromtxt(trials, delimiter=",", names=True)["score"].max()
            return trials.stat().st_mtime - start, best, time.time() - start

    def rejax(once: bool) -> tuple[float, float]:
        start = time.time()
        found = launch.rejax("study", 1, steps=speed.STEPS, trials=64, space=space, once=once)
        return found["finished_at"] - start, found["score"]

    launch.install_rejax()
    in_turns = shoal(), rejax(False), shoal(), rejax(True), shoal()
    batched = sorted(in_turns[::2])
    rows = {
        "Rejax, compiling each trial": in_turns[1],
        "Rejax, compiling once": in_turns[3],
        "Shoal": batched[1],
    }
    print("| | seconds | times Shoal's | best score |\n|---|--:|--:|--:|")
    for name, (seconds, score, *_) in rows.items():
        print(f"| {name} | {seconds:.0f} | {seconds / batched[1][0]:.1f} | {score:.0f} |")
    print(f"\nShoal: {batched[0][0]:.0f} to {batched[2][0]:.0f} s; {batched[1][2]:.0f} s to exit.")


def learning_rate() -> None:
    """Searches for the learning rate once with each method."""
    print("| method | learning_rate | search | re-test | policy |\n|---|--:|--:|--:|--:|")
    for method in METHODS:
        options = {"steps": 200_000, "trials": 18, "trials_at_once": 6, "finalists": 2}
        space = {"learning_rate": "log:1e-6:1e-1"}
        best, _ = _search("gymnax:CartPole-v1", method=method, space=space, **options)
        retest = f"{best['retest']:.0f} ({best['low']:.0f} to {best['high']:.0f})"
        policy = f"{best['policy']:.0f}" if "policy" in best else ""
        cells = method, f"{best['learning_rate']:.2g}", f"{best['score']:.0f}", retest, policy
        print(f"| {' | '.join(cells)} |", flush=True)


def halving() -> None:
    print("| method | re-test of each winner | median | steps |\n|---|---|--:|--:|")
    for method in ("random", "halving"):
        options = {"method": method, "steps": 150_000, "trials": 27, "finalists": 1}
        found = [_search("gymnax:Acrobot-v1", search_seed=n, **options) for n in range(5)]
        scores, steps = [best["mean"] for best, _ in found], [taken for _, taken in found]
        listed = ", ".join(f"{score:.1f}" for score in scores)
        score, taken = statistics.median(scores), statistics.median(steps)
        print(f"| {method} | {listed} | {score:.1f} | {taken:,} |", flush=True)


def methods() -> None:
    """Compares the winners' re-tests, over eight searches with the steps of 21 whole trials."""
    sides: dict[str, dict[str, Any]] = {method: {"method": method} for method in METHODS}
    sides["halving"] |= {"trials": 81, "trials_at_once": 27}
    sides["tpe, one at a time"] = {"method": "tpe", "trials_at_once": 1}
    print("| task | method | steps | re-test | 95% interval | score in the search |")
    print("|---|---|--:|--:|--:|--:|")
    for task, steps in {"CartPole-v1": 18_432, "Acrobot-v1": 36_864}.items():
        for name, changes in sides.items():
            options = {"trials": 21, "trials_at_once": 7, "finalists": 1, "pbt_rounds": 9}
            options |= changes
            found = [
                _search(f"gymnax:{task}", steps=steps, search_seed=n, first_seed=9 * n, **options)
                for n in range(8)
            ]
            cells = [task, name, f"{max(taken for _, taken in found):,}"]
            for column in ("mean", "policy") if name == "pbt" else ("mean",):
                scores = np.array([best[column] for best, _ in found])
                mean, error = scores.mean(), scipy.stats.sem(scores)
                low, high = scipy.stats.t.interval(0.95, len(scores) - 1, mean, error)
                score = statistics.mean(best["score"] for best, _ in found)
                row = [*cells, f"{mean:.0f}", f"{low:.0f} to {high:.0f}", f"{score:.0f}"]
                print(f"| {' | '.join(row)} |", flush=True)
                cells[1] = "pbt's policy"


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Evaluation may take")
    launch.parts(__doc__, throughput, sequential, learning_rate, halving, methods)
