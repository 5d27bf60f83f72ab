"""Installs Shoal as a user would, into a clean environment outside the checkout, and uses it.

Usage: python .ci/install.py [--git] [EXTRA ...], with the Python to install for. It installs a
wheel that it builds and checks, or with --git the last commit. PIP_CONSTRAINT may pin the versions.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAIN_JOB = (
    "shoal-train --agent=ppo --env=gymnax:Acrobot-v1 --steps=100_000 --seeds=2 "
    "--sweep=entropy_cost=0,0.01 --out=first",
    "shoal-report first --resamples=100 --out=report",
    "shoal-evaluate first --eval_episodes=0 --export=best.safetensors",
    "shoal-study --version",
)
EXTRAS = {
    "brax": "shoal-train --agent=a2c --env=brax:inverted_pendulum --steps=512 --eval_episodes=0",
    "envpool": "shoal-train --agent=a2c --env=envpool:CartPole-v1 --steps=512 --eval_episodes=2",
    "craftax": "shoal-train --agent=a2c --env=craftax:Craftax-Classic-Symbolic-v1 --steps=512 "
    "--eval_episodes=0",
    "navix": "shoal-train --agent=a2c --env=navix:Navix-Empty-5x5-v0 --steps=512",
    "pgx": "shoal-train --agent=a2c --env=pgx:tic_tac_toe --steps=512",
    "playground": "shoal-train --agent=a2c --env=playground:CartpoleBalance --steps=512 "
    "--eval_episodes=0",
    "xminigrid": "shoal-train --agent=a2c --env=xminigrid:MiniGrid-Empty-5x5 --steps=512",
    "onnx": "shoal-evaluate first --eval_episodes=0 --export=best.onnx",
    "optuna": "shoal-search --agent=a2c --env=toy:match --steps=512 --method=tpe --trials=2 "
    "--finalists=1 --retest_seeds=2",
    "tensorboard": "shoal-train --agent=a2c --env=toy:match --steps=512 --tensorboard",
    "video": "shoal-evaluate first --eval_episodes=0 --video=best.mp4",
}
# Python puts the current directory first, so this sees the user's own agents/ and envs/.
PROGRAM = """
import agents, envs
from shoal.agents import experiment
assert agents.MINE and envs.MINE and "site-packages" in experiment.__file__
assert experiment.load_policy("best.safetensors")([1.0, 0, 1, 0, 0, 0]) in (0, 1, 2)
"""


def check_wheel(wheel: Path, source: Path) -> None:
    """Exits unless the wheel holds exactly the source folders' files, under `shoal/`."""
    paths = (path for name in ("blocks", "envs", "agents") for path in (source / name).rglob("*"))
    expected = {f"shoal/{path.relative_to(source).as_posix()}" for path in paths if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info" not in name}
    if packed != expected:
        missing, extra = sorted(expected - packed), sorted(packed - expected)
        sys.exit(f"The wheel is wrong. Missing: {missing}. Extra: {extra}.")


def install(folder: Path, git: bool, extras: list[str]) -> Path:
    """Creates the environment, and returns the folder of its commands."""
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    commands = folder / "venv" / "bin"
    pip = [commands / "python", "-m", "pip", "--quiet"]
    # The pip that comes with Python 3.11 and 3.12 refuses a git URL that has no host.
    source = ROOT.as_uri().replace("file://", "git+file://localhost")
    if not git:
        # Building in the checkout could pick up stale files from its build/ folder.
        unwanted = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
        shutil.copytree(ROOT, folder / "source", ignore=unwanted)
        subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, folder / "source"], check=True)
        (wheel,) = folder.glob("*.whl")
        check_wheel(wheel, folder / "source")
        source = wheel.as_uri()
    # Most modules of the dependencies are never imported, so compiling them all is wasted time.
    requirement = f"shoal-rl[{','.join(extras)}] @ {source}"
    subprocess.run([*pip, "install", "--no-compile", requirement], check=True)
    return commands


def use(commands: Path, project: Path, extras: list[str]) -> None:
    """Runs the main job and one for each extra, in a project with its own agents/ and envs/."""
    for name in ("agents", "envs"):
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text("MINE = True\n")
    for line in (*MAIN_JOB, *(EXTRAS[name] for name in extras if name in EXTRAS)):
        binary, *flags = line.split()
        subprocess.run([commands / binary, *flags], check=True, cwd=project)
    subprocess.run([commands / "python", "-c", PROGRAM], check=True, cwd=project)
    if not json.loads((project / "first" / "manifest.json").read_text())["tuned"]:
        sys.exit("The presets were not installed.")
    with (project / "first" / "runs.csv").open(encoding="utf-8") as file:
        # A policy that has learned nothing returns -500.
        if max(float(row["eval_return"]) for row in csv.DictReader(file)) < -200:
            sys.exit("No run learned.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*")
    parser.add_argument("--git", action="store_true")
    options = parser.parse_args()
    # Each command then reuses the bytecode that the one before compiled.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as name:
        installed = install(Path(name), options.git, options.extras)
        use(installed, Path(name, "project"), options.extras)
    print("Shoal installs and runs.")
