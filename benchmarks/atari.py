"""Atari at the papers' size: the memory of a replay of a million, and data-efficient Rainbow.

python benchmarks/atari.py replay [--replay=host]    # 30 minutes on one core, 15 GB of disk
python benchmarks/atari.py rainbow                   # 35 minutes on one core
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shoal.agents import experiment

# Long rollouts with one update each fill the preset's replay sooner. Its size is unchanged.
_PONG = (
    "--agent=dqn --env=envpool:Pong-v5 --steps=1_200_128 --set=num_envs=16 --set=unroll_length=16 "
    "--checkpoint_every=100_000 --eval_episodes=2"
)
_KILL_AFTER = 1_100_000
_GAME, _EPISODES = "envpool:MsPacman-v5", 100


def _manifest(out: Path) -> dict:
    path = out / "manifest.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _committed(out: Path) -> int:
    return _manifest(out)["groups"][0]["progress"][0]["step"] if _manifest(out) else 0


def replay(out: Path, where: str) -> None:
    """Fills dqn's replay on Pong, kills the process once it has wrapped around, and resumes."""
    command = [sys.executable, "-m", "shoal.agents.bin.train", f"--out={out}"]
    with subprocess.Popen([*command, *_PONG.split(), f"--replay={where}"]) as process:
        while _committed(out) < _KILL_AFTER and process.poll() is None:
            time.sleep(1)
        time.sleep(10)
        process.kill()
    killed_at, began = _committed(out), time.monotonic()
    stalls = _manifest(out)["timing"]["checkpoint_seconds"] / (killed_at // 100_000 - 1)
    subprocess.run([*command, "--resume"], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20  # Linux counts KiB.
    print(
        f"Peak resident memory {peak:.2f} GiB. A checkpoint took {stalls:.1f} s. Killed after step "
        f"{killed_at:,}, and resumed to the end in {time.monotonic() - began:.0f} s."
    )


def rainbow(out: Path) -> None:
    """Trains data-efficient Rainbow with one seed, and plays a random policy on its episodes."""
    options = {"eval_episodes": _EPISODES, "eval_epsilon": 0.001, "checkpoint_every": 0}
    runs = experiment.train("rainbow", _GAME, preset="100k", steps=100_000, out=out, **options)
    scores = {"rainbow": runs.evaluations, "random": experiment.evaluate("random", like=runs)}
    for name, episodes in scores.items():
        print(f"{name}: {episodes['return'].mean():.0f} +- {episodes['return'].sem():.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["replay", "rainbow"])
    parser.add_argument("--replay", choices=["device", "host"], default="device")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        replay(out, arguments.replay) if arguments.what == "replay" else rainbow(out)


if __name__ == "__main__":
    main()
