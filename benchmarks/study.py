"""Measures a study of 3 agents x 3 tasks x 16 trials: beside Rejax and Optuna, and under SIGKILL.

python benchmarks/study.py [speed[:once,each]] [kills[:small]]
"""

import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import launch
from workloads import WORKLOADS

ENVS = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")
SIZES = {"steps": 61_440, "trials": 16, "tuning_seeds": 3, "seeds": 10}
SMALL = {"steps": 8192, "trials": 2, "tuning_seeds": 2, "seeds": 3, "eval_episodes": 8}
KILLS, TIMEOUT_SECONDS = 10, 900

_SHARED = {"learning_rate": "log:1e-5:1e-2", "discount": "uniform:0.95:0.999"}
SPACES = {
    "ppo": _SHARED | {"gae_lambda": "uniform:0.8:1", "entropy_cost": "log:1e-4:0.1"},
    "dqn": _SHARED | {"epsilon_end": "log:0.005:0.2"},
    "pqn": _SHARED | {"q_lambda": "uniform:0:1", "epsilon_end": "log:0.005:0.2"},
}
SETTINGS = {
    "ppo": WORKLOADS["ppo-cartpole"].settings,
    "dqn": WORKLOADS["dqn-cartpole"].settings,
    "pqn": {"learning_rate_schedule": "constant", "normalize_observations": False}
    | {"epsilon_fraction": 0.1, "q_lambda": 0.9, "activation": "relu", "max_repeat": 1}
    | {"normalize_rewards": False},
}


def _toml(values: dict[str, Any]) -> list[str]:
    return [f"{name} = {json.dumps(x).replace('Infinity', 'inf')}" for name, x in values.items()]


def write_file(folder: Path, **keys: Any) -> Path:
    lines = _toml({"envs": [f"gymnax:{env}" for env in ENVS], "preset": "none"} | keys)
    for agent, space in SPACES.items():
        lines += ["[[agents]]", *_toml({"agent": agent, "name": agent})]
        lines += ["[agents.settings]", *_toml(SETTINGS[agent]), "[agents.space]", *_toml(space)]
    (folder / "study.toml").write_text("\n".join(lines))
    return folder / "study.toml"


def speed(*peers: str) -> None:
    """Seconds are from a process's start to its exit. Only Shoal writes logs and a report."""

    def shoal() -> tuple[float, int]:
        with tempfile.TemporaryDirectory() as name:
            file, start = write_file(Path(name), **SIZES), time.time()
            launch.shoal_train(Path(name, "out"), str(file), binary="study")
            tables = Path(name).glob("out/jobs/*/*/runs.csv")
            return time.time() - start, sum(len(t.read_text().splitlines()) - 1 for t in tables)

    launch.install_rejax()
    ours, rows = [shoal()], {}
    for peer in peers or ("once", "each"):
        start, once = time.time(), peer == "once"
        found = launch.rejax("whole_study", 1, envs=ENVS, spaces=SPACES, once=once, **SIZES)
        rows[f"Rejax, compiling {'once' if once else 'each trial'}"] = (
            time.time() - start,
            found["runs"],
        )
        ours.append(shoal())
    rows["Shoal"] = statistics.median(seconds for seconds, _ in ours), ours[0][1]
    print("| | seconds | times Shoal's | runs |\n|---|--:|--:|--:|")
    for name, (seconds, runs) in rows.items():
        print(f"| {name} | {seconds:.0f} | {seconds / rows['Shoal'][0]:.1f} | {runs} |")
    print(f"\nShoal: {min(ours)[0]:.0f} to {max(ours)[0]:.0f} s.")


def _logged(out: Path) -> int:
    """Returns the bytes of all train.csv, which grow with a study's progress."""
    total = 0
    for path in out.glob("jobs/*/*/train.csv"):
        with contextlib.suppress(OSError):
            total += path.stat().st_size
    return total


def _kill(command: list[str], out: Path, logged: float, delay: float) -> None:
    """Starts the study, and kills it soon after its logs have both grown and reached a size."""
    before, deadline = _logged(out), time.monotonic() + TIMEOUT_SECONDS
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while (now := _logged(out)) < logged or now == before:
            if process.poll() is not None or time.monotonic() > deadline:
                break
            time.sleep(0.01)
        time.sleep(delay)
        process.kill()
    if process.returncode >= 0:
        sys.exit("The study ended before it was killed.")


def _numbers(report: Path) -> dict[str, bytes]:
    """Returns the report's tables and figures, except those with wall times or paths in them."""
    timed = ("wall_time", "methods", "report", ".made-from")  # The last is a digest of timings.
    paths = (path for path in report.rglob("*.*") if path.stem not in timed)
    return {str(path.relative_to(report)): path.read_bytes() for path in paths}


def kills(size: str = "") -> None:
    """Kills the study at nine random points of its training, and once as it makes its report."""
    rng, sizes = random.Random(0), SMALL if size == "small" else SIZES
    with tempfile.TemporaryDirectory() as name:
        normal, killed = Path(name, "normal"), Path(name, "killed")
        file = write_file(Path(name), **sizes, checkpoint_every=sizes["steps"] // 3)
        command = [sys.executable, "-m", "shoal.agents.bin.study", str(file)]
        subprocess.run([*command, f"--out={normal}"], check=True, capture_output=True)
        command.append(f"--out={killed}")
        for share in sorted(rng.uniform(0, 0.95) for _ in range(KILLS - 1)):
            _kill(command, killed, share * _logged(normal), rng.uniform(0, 0.2))
        _kill(command, killed, _logged(normal), rng.uniform(1, 4))
        subprocess.run(command, check=True, capture_output=True)
        expected, found = _numbers(normal / "report"), _numbers(killed / "report")
        resumed = sum(
            '"earlier": []' not in p.read_text() for p in killed.glob("jobs/*/*/manifest.json")
        )
    differ = sorted(name for name in expected | found if expected.get(name) != found.get(name))
    print(f"{KILLS} kills, after which {resumed} run directories were resumed.")
    print(f"{len(expected) - len(differ)} of {len(expected)} files of the report are equal.")
    if differ or not expected:
        sys.exit(f"These differ: {', '.join(differ)}")


if __name__ == "__main__":
    launch.parts(__doc__, speed, kills)
