"""What each format version stored still opens. The files under tests/saved are never made again."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from commands import run
from own_simulators import Console

from shoal.agents import experiment, presets
from shoal.agents.experiment.storage import manifests, migrations, schema

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take", "ignore:The version of")

SAVED = Path(__file__).parents[3] / "saved"
VERSIONS = range(1, schema.FORMAT_VERSION + 1)
CONSOLE = "import:own_simulators.Console"


def test_every_version_has_its_example():
    assert {path.name for path in SAVED.iterdir()} == {f"version-{n}" for n in VERSIONS}


@pytest.mark.parametrize("version", VERSIONS)
def test_a_policy_acts_as_its_weights_say(version):
    saved = safetensors.numpy.load_file(SAVED / f"version-{version}/policy.safetensors")
    obs = np.random.default_rng(0).normal(0, 0.1, (64, 4)).astype(np.float32)
    x = np.clip((obs - saved["obs_stats/mean"]) / np.sqrt(saved["obs_stats/variance"]), -10, 10)
    x = np.maximum(x @ saved["weights/actions_hidden0/w"] + saved["weights/actions_hidden0/b"], 0)
    best = (x @ saved["weights/actions/w"] + saved["weights/actions/b"]).argmax(axis=1)
    assert set(best) == {0, 1}
    from_file = experiment.load_policy(SAVED / f"version-{version}/policy.safetensors")
    for policy in (from_file, experiment.load(SAVED / f"version-{version}/run")[0].policy()):
        np.testing.assert_array_equal(jax.vmap(policy)(obs), best)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_directory_is_read_evaluated_resumed_and_extended(version):
    """Two groups of two DQN runs. The first has finished, and the second stopped half-way."""
    runs = experiment.load(shutil.copytree(SAVED / f"version-{version}/run", "run"))
    assert runs.table[["status", "steps", "hidden_sizes"]].to_numpy().tolist() == [
        *[["ok", 128, "4"]] * 2,
        *[["running", 64, "3"]] * 2,
    ]
    assert (runs[0].snapshots, runs[2].snapshots, len(runs.training)) == ([64, 128], [64], 12)
    pd.testing.assert_frame_equal(runs.evaluate(step="all"), runs.evaluations)
    before = Path("run/train.csv").read_text()
    longer = experiment.resume("run", steps=160, verbose=False)
    assert Path("run/train.csv").read_text().startswith(before)
    written = json.loads(Path("run/manifest.json").read_text())
    assert written["format_version"] == VERSIONS[-1]
    assert written.get("migrated", {"from_version": VERSIONS[-1]})["from_version"] == version
    assert longer.training["step"].tolist() == [32, 64, 96, 128, 160] * 4
    # The normaliser has counted every step, so it came from the checkpoints.
    assert [float(one.policy().params.obs_stats.count) for one in longer] == [160] * 4


def test_a_migration_adds_settings_and_still_notices_an_edit(monkeypatch):
    monkeypatch.setitem(migrations._VERSION_1_DEFAULTS, "dqn", {"new": 3, "hidden_sizes": [9]})
    path = shutil.copytree(SAVED / "version-1/run", Path("run"))
    runs = experiment.load(path)
    assert (runs[0].settings["new"], runs[0].settings["hidden_sizes"]) == (3, (4,))
    manifests.check_unchanged(runs.manifest, path)
    text = (path / "manifest.json").read_text()
    assert text == (SAVED / "version-1/run/manifest.json").read_text()
    (path / "manifest.json").write_text(text.replace('"n_step": 1', '"n_step": 2'))
    with pytest.raises(experiment.InputError, match="has been edited"):
        experiment.resume(path)


@pytest.mark.slow
def test_a_search_of_version_1_is_reported_and_resumed_with_its_own_preset(monkeypatch):
    """Successive halving of three PPO trials, stopped after its first rung."""
    path = shutil.copytree(SAVED / "version-1/search", Path("search"))
    before = (path / "search.json").read_bytes()
    assert experiment.report_searches(path).trials["score"].tolist() == [100, 9, 9]
    assert (path / "search.json").read_bytes() == before
    stored, lookup = json.loads(before)["arguments"], presets.lookup
    monkeypatch.setattr(presets, "lookup", lambda *names: lookup(*names) | {"discount": 0.5})
    assert run("search", f"--out={path}", "--resume") == 0
    saved = json.loads((path / "search.json").read_text())
    assert (saved["format_version"], saved["arguments"]["tuned"]) == (2, stored["tuned"])
    # These are the scores that version 1 itself went on to.
    assert [batch["trials"][0]["scores"] for batch in saved["batches"]] == [[100], [14.5], [9]]
    retest = experiment.load(path / "retest")
    assert [one.settings["discount"] for one in retest] == [0.99] * 4
    assert retest.table["eval_return"][:2].mean() == 11.75
    assert "--set=discount=0.99\n" in (path / "best.flags").read_text()


def test_a_simulators_run_of_version_1_keeps_its_network_and_plays_legally():
    """It read Console's dials as numbers and its screen as a vector, and knew of no mask."""
    runs = experiment.load(shutil.copytree(SAVED / "version-1/simulator", "run"), env=CONSOLE)
    saved = safetensors.numpy.load_file(next(Path("run/policies").rglob("*.safetensors")))
    weights = {name.removeprefix("weights/actions"): x[0] for name, x in saved.items()}
    env, policy, best = Console(), runs[0].policy(), []
    for obs, _ in (env.reset(seed=seed) for seed in range(64)):
        x = np.concatenate([obs["dials"], obs["screen"].ravel() / 255])
        x = np.maximum(x @ weights["_hidden0/w"] + weights["_hidden0/b"], 0)
        best.append((x @ weights["/w"] + weights["/b"]).argmax())
        assert policy(obs) == best[-1]
    assert len(set(best)) > 1
    before, now = runs.evaluations["return"], runs.evaluate()["return"]
    assert (before.max(), now.max()) == (100, 1)
    assert now[before < 100].tolist() == before[before < 100].tolist()
    with pytest.warns(UserWarning, match="began without the env's action mask"):
        longer = experiment.resume("run", steps=40, env=CONSOLE, verbose=False)
    assert longer[0].snapshots == [32, 40]


@pytest.mark.slow
def test_a_search_of_version_2_is_reported_and_resumed():
    """The same search as version 1's, stopped at the same place."""
    path = shutil.copytree(SAVED / "version-2/search", Path("search"))
    assert experiment.report_searches(path).trials["score"].tolist() == [100, 9, 9]
    assert run("search", f"--out={path}", "--resume") == 0
    saved = json.loads((path / "search.json").read_text())
    assert [batch["trials"][0]["scores"] for batch in saved["batches"]] == [[100], [14.5], [9]]


def test_a_study_is_read_and_needs_only_the_runs_that_are_new():
    """ppo on toy:match, with two trials of one seed, and one final seed."""
    study = experiment.load_study(shutil.copytree(SAVED / "version-2/study", "study"))
    assert [*study.jobs["status"]] == ["done"]
    assert study.report(resamples=10).trials["trial"].tolist() == [0, 1]
    plan = experiment.describe_study("study/study.toml", out="study", seeds=2)
    assert "0 tuning and 2 final runs are left" in plan
