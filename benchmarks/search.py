"""Measures search: its speed beside a sweep's, and what each method finds.

python benchmarks/search.py [throughput] [finds] [halving]
"""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import launch
import speed

from shoal.agents import experiment

METHODS = ("random", "sobol", "tpe", "halving", "pbt")


def _search(env: str, **options: Any) -> tuple[dict[str, float], int]:
    """The winner's row of finalists.csv, and the steps that one seed of every trial took."""
    with tempfile.TemporaryDirectory() as folder:
        found = experiment.search("ppo", env, out=folder, verbose=False, **options)
        return found.finalists.iloc[0].to_dict(), found.trials["steps"].sum()


def throughput() -> None:
    """64 learning rates x 2 seeds of ppo-cartpole. Times include compiling and evaluating."""
    work = [
        flag for flag in speed.CARTPOLE if "seeds=" not in flag and "learning_rate=" not in flag
    ]
    work += ["--seeds=2", f"--steps={speed.STEPS}"]
    rates = ",".join(str(1e-4 * 1.06**n) for n in range(64))
    search = "--trials=64 --space=learning_rate=log:1e-4:4e-3 --finalists=1 --retest_seeds=2"
    seconds: dict[str, list[float]] = {"sweep": [], "search": []}
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            launch.shoal_train(Path(folder), *work, f"--sweep=learning_rate={rates}")
            timing = json.loads(Path(folder, "manifest.json").read_text())["timing"]
            seconds["sweep"].append(
                sum(timing[f"{n}_seconds"] for n in ("compile", "train", "eval"))
            )
        with tempfile.TemporaryDirectory() as folder:
            launch.shoal_train(Path(folder), *work, *search.split(), binary="search")
            batches = json.loads(Path(folder, "search.json").read_text())["batches"]
            seconds["search"].append(sum(batch["seconds"] for batch in batches))
    print("| | seconds | range |\n|---|--:|--:|")
    for name, each in seconds.items():
        print(f"| {name} | {statistics.median(each):.1f} | {min(each):.1f} to {max(each):.1f} |")


def finds() -> None:
    print("| method | learning_rate | search | re-test | policy |\n|---|--:|--:|--:|--:|")
    for method in METHODS:
        options = {"steps": 200_000, "trials": 18, "trials_at_once": 6, "finalists": 2}
        space = {"learning_rate": "log:1e-6:1e-1"}
        best, _ = _search("gymnax:CartPole-v1", method=method, space=space, **options)
        again = f"{best['retest']:.0f} ({best['low']:.0f} to {best['high']:.0f})"
        policy = f"{best['policy']:.0f}" if "policy" in best else ""
        row = (
            f"| {method} | {best['learning_rate']:.2g} | {best['score']:.0f} | {again} | {policy} |"
        )
        print(row, flush=True)


def halving() -> None:
    print("| method | re-test of each winner | median | steps |\n|---|---|--:|--:|")
    for method in ("random", "halving"):
        options = {"method": method, "steps": 150_000, "trials": 27, "finalists": 1}
        found = [_search("gymnax:Acrobot-v1", search_seed=n, **options) for n in range(5)]
        scores, steps = [best["retest"] for best, _ in found], [taken for _, taken in found]
        each = ", ".join(f"{score:.1f}" for score in scores)
        score, taken = statistics.median(scores), statistics.median(steps)
        print(f"| {method} | {each} | {score:.1f} | {taken:,} |", flush=True)


if __name__ == "__main__":
    launch.parts(__doc__, throughput, finds, halving)
