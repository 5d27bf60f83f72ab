"""Whatever has happened to the files or the disk, the message is clear and nothing more is lost."""

import contextlib
import json
import random
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from commands import LINEAR, LINEAR_FLAGS, contents, resume_linear, run, stop_at, train_linear

from shoal.agents import experiment
from shoal.agents.experiment import InputError

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")

SNAPSHOT = "policies/group-0/step-16.rows-0-1.safetensors"


def cut(data):
    return data[: len(data) // 2]


def flip(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def newer(data):
    return data.replace(b'version": 2', b'version": 3').replace(b'version\\": 2', b'version\\": 3')


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Two finished experiments whose files have the same names and shapes."""
    root = tmp_path_factory.mktemp("originals")
    for name, weight in (("ours", 2), ("theirs", 3)):
        runs = train_linear(seeds=2, settings={"weight": weight}, eval_every=8, out=root / name)
    runs[0].policy().save(root / "policy")
    return root


@pytest.fixture
def out(originals):
    return Path(shutil.copytree(originals / "ours", "out"))


def assert_refused(message, capsys, *flags):
    before = contents("out")
    assert run("train", *LINEAR_FLAGS, "--out=out", "--resume", "--steps=32", *flags) == 2
    assert message in capsys.readouterr().err
    assert contents("out") == before


@pytest.mark.slow
@pytest.mark.parametrize("damage", [cut, flip, None])
def test_damage_to_any_file_of_a_checkpoint_is_found(out, damage, capsys):
    paths = sorted(path for path in out.glob("checkpoint/**/*") if path.is_file())
    for path in (paths[0], max(paths, key=lambda path: path.stat().st_size), paths[-1]):
        intact = path.read_bytes()
        path.write_bytes(damage(intact)) if damage else path.unlink()
        assert_refused("group-0.step-16.rows-0-1 is damaged", capsys)
        path.write_bytes(intact)


def test_another_experiments_checkpoint_and_policies_are_not_taken_for_ours(out, originals, capsys):
    for name in ("checkpoint", "policies"):
        shutil.rmtree(out / name)
        shutil.copytree(originals / "theirs" / name, out / name)
    assert_refused("belongs to another experiment", capsys)
    with pytest.raises(InputError, match="belongs to another experiment"):
        experiment.load(out, **LINEAR).policy()
    next(out.glob("checkpoint/*")).rename(out / "checkpoint/group-0.step-8.rows-0-1")
    assert_refused("has group-0.step-8.rows-0-1, which belongs to another experiment", capsys)


def test_a_manifest_may_be_reformatted_but_with_other_settings_only_its_tables_open(out, capsys):
    path = out / "manifest.json"
    text = json.dumps(json.loads(path.read_text()), sort_keys=True).replace(
        'ight": 2.0', 'ight": 2'
    )
    path.write_text(text, encoding="utf-8-sig")
    assert experiment.load(out, **LINEAR).policy()([1.0]).tolist() == [[2], [2]]
    path.write_text(path.read_text().replace('"growth": 1.0', '"growth": 2.0'))
    assert_refused("manifest.json is damaged or has been edited", capsys)
    runs = experiment.load(out, **LINEAR)
    assert runs.best().eval_return == 32
    with pytest.raises(InputError, match="has been edited"):
        runs.policy()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("manifest.json", cut, "manifest.json is damaged"),
        ("manifest.json", lambda data: b"[" * 10**5, "manifest.json is damaged"),
        ("manifest.json", lambda data: b'{"name": "an app"}', "not a manifest of Shoal's"),
        ("manifest.json", newer, "format version 3, and this Shoal reads up to 2"),
        ("manifest.json", lambda data: data.replace(b'"group-0.', b'"../group-0.'), "impossible"),
        ("runs.csv", lambda data: data[: data.rindex(b"\n1,")], "it needs 2 runs"),
        ("runs.csv", lambda data: data[:-12], "a cell under configuration is missing"),
        (SNAPSHOT, cut, "safetensors is damaged"),
        (SNAPSHOT, flip, "its numbers are not those that were saved"),
        (SNAPSHOT, newer, "Upgrade Shoal"),
        (SNAPSHOT, None, "the final policy of run 0 is missing"),
    ],
)
def test_a_damaged_file_of_a_directory_is_named(out, name, damage, message):
    path = out / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(InputError, match=message):
        experiment.load(out, **LINEAR).policy()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut, "is damaged, or is not a safetensors file"),
        (flip, "its numbers are not those that were saved"),
        (newer, "Upgrade Shoal"),
        (lambda data: data.replace(b"float32", b"float16"), "damaged or has been edited"),
        (lambda data: safetensors.numpy.save({"w": np.ones(2)}), "not a saved policy of Shoal's"),
        (lambda data: b"cos\nmkdir\n(S'ran'\ntR.", "is not a safetensors file"),
    ],
)
def test_a_damaged_or_foreign_policy_file_is_named(originals, damage, message):
    Path("policy").write_bytes(damage((originals / "policy").read_bytes()))
    with pytest.raises(InputError, match=message):
        experiment.load_policy("policy", agent=LINEAR["agent"])
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_log_that_was_cut_short_is_said_to_be(out):
    lines = (out / "eval.csv").read_text().splitlines(keepends=True)
    (out / "eval.csv").write_text("".join(lines[:-1]))
    with pytest.warns(UserWarning, match="eval.csv has 5 of the 6 rows"):
        assert len(experiment.load(out).evaluations) == 5
    with pytest.warns(UserWarning, match="eval.csv has . of the . rows"):
        resume_linear(out, steps=24)
    with pytest.warns(UserWarning, match="eval.csv has 7 of the 8 rows"):
        assert len(experiment.load(out).evaluations) == 7


def places(node, path=()):
    children = node.items() if type(node) is dict else enumerate(node) if type(node) is list else ()
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


@pytest.mark.slow
def test_a_manifest_with_any_part_wrong_opens_or_is_refused(out):
    text, rng, opened = (out / "manifest.json").read_text(), random.Random(0), 0
    for *path, last in rng.choices(list(places(json.loads(text))), k=150):
        node = manifest = json.loads(text)
        for key in path:
            node = node[key]
        node[last] = rng.choice([None, -1, 7, 0.5, True, "x", [], {}, [[]], ...])
        if node[last] is ...:
            del node[last]
        (out / "manifest.json").write_text(json.dumps(manifest))
        with contextlib.suppress(InputError):
            policy = experiment.load(out, **LINEAR).policy()
            assert policy.params["weight"].tolist() == [2, 2]
            assert jax.eval_shape(policy, np.ones(1)).shape == (2, 1)
            opened += 1
    assert 20 < opened < 130


@contextlib.contextmanager
def files_of_at_most(size):
    """A full disk, as far as an ordinary user can make one: the system refuses a longer write."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"steps": 4000, "checkpoint_every": 2000}, "train.csv"),
        ({"eval_episodes": 1000}, "eval.csv"),
        ({"settings": {"num_envs": 4000, "env.noise": 1}, "steps": 64_000}, "checkpoint"),
    ],
)
def test_a_full_disk_is_named_and_the_run_resumes_when_there_is_room(options, name, caplog):
    options = {"log_every": 4, "checkpoint_every": 4, "sweep": {"counts": [True]}} | options
    options["settings"] = options.get("settings", {}) | {"env.length": 7}
    with pytest.raises(KeyboardInterrupt):
        train_linear(**options, out="out", callback=stop_at(4))
    with files_of_at_most(8000) as fill, pytest.raises(OSError, match=f"too large: .*{name}"):
        resume_linear("out", callback=lambda _: fill())
    assert (list(Path("out").rglob("*.partial")), caplog.records) == ([], [])
    resume_linear("out")
    whole = train_linear(**options)
    for table in ("runs.csv", "train.csv", "eval.csv"):
        assert contents("out")[table] == contents(whole.path)[table]


@pytest.mark.slow
def test_a_report_that_meets_a_full_disk_leaves_nothing_in_the_way(out):
    report = experiment.report(out, resamples=10)
    with files_of_at_most(60_000) as fill, pytest.raises(OSError, match="too large"):
        fill()
        report.write("report")
    assert not contents("report")


@pytest.mark.slow
def test_a_read_only_directory_is_read_and_is_not_written(originals, monkeypatch):
    # Root may write anywhere. The child keeps its right to read Python's files, and only that.
    program = """if True:
        import os, sys
        from shoal.agents.bin import train
        if os.geteuid() == 0:
            os.setresuid(65534, 0, 0)
        for flags in ("out --resume", "out --resume --steps=32", "out/new --steps=8"):
            print("status", train.main([*sys.argv[1:], "--out", *flags.split()]))"""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3] / "support"))
    with tempfile.TemporaryDirectory() as folder:
        out = shutil.copytree(originals / "ours", Path(folder, "out"))
        for path in (Path(folder), out, *out.rglob("*")):
            path.chmod(0o555)
        command = [sys.executable, "-c", program, *LINEAR_FLAGS]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert contents(out) == contents(originals / "ours")
    assert [line for line in done.stdout.splitlines() if line.startswith("status")] == [
        f"status {status}" for status in (0, 2, 2)
    ], done.stderr
    assert done.stderr.count("out is read-only") == 2
