"""Live logs to Weights & Biases, offline. The tests read the files that W&B would upload."""

import collections
import json
import subprocess
import sys
from pathlib import Path

import pytest
from commands import LINEAR_FLAGS

pytestmark = pytest.mark.slow
FLAGS = [*LINEAR_FLAGS, "--log_every=4", "--eval_episodes=1", "--wandb=team/trial"]


@pytest.fixture(autouse=True)
def _private_wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3] / "support"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)


def command(binary, *flags):
    """In a new process, since W&B keeps a service and its settings for as long as one lives."""
    arguments = [sys.executable, "-m", f"shoal.agents.bin.{binary}", *FLAGS, *flags]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=300)


def messages(data):
    """Splits a LevelDB log of one block: 7 bytes, then a checksum, a length and a kind for each."""
    assert len(data) < 32_768
    data = data[7:]
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        yield data[7:end]
        data = data[end:]


def uploads(folder):
    """Returns the last description, and all rows, of each of W&B's runs by its id."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs, rows = {}, collections.defaultdict(list)
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, messages(path.read_bytes())):
            if record.HasField("run"):
                runs[path.stem] = record.run
            if items := record.history.item:
                rows[path.stem].append(
                    {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}
                )
    return runs, rows


def test_each_run_has_its_own_with_its_settings_and_keeps_it_on_resuming():
    for flags in (["--sweep=weight=2,3", "--steps=4"], ["--resume", "--steps=8"]):
        result = command("train", "--out=out", *flags)
        assert result.returncode == 0, result.stderr
    runs, rows = uploads("out")
    assert [run.display_name for run in runs.values()] == [
        "run 0, weight=2, seed=0",
        "run 1, weight=3, seed=0",
    ]
    for (name, run), weight in zip(runs.items(), (2, 3), strict=True):
        assert (run.entity, run.project) == ("team", "trial")
        assert {x.key: x.value_json for x in run.config.update}["weight"] == f"{weight}.0"
        assert [(row["step"], row.get("loss")) for row in rows[name]] == [
            (4, weight),
            (4, None),
            (8, weight),
            (8, None),
        ]
        assert "eval_return" in rows[name][-1]


@pytest.mark.exhaustive
def test_a_search_logs_its_trials_and_its_retest():
    flags = [
        "--space=weight=choice:2,3",
        "--steps=8",
        "--trials=2",
        "--finalists=1",
        "--retest_seeds=2",
    ]
    assert command("search", "--out=out", *flags).returncode == 0
    assert [len(uploads(folder)[0]) for folder in ("out", "out/retest")] == [2, 4]


@pytest.mark.exhaustive
def test_without_a_login_it_is_refused_before_anything_is_written(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    assert "run wandb login" in command("train", "--steps=8", "--out=out").stderr
    assert not Path("out").exists()
