"""Training a study: what is chosen, what is trained again, and what a failure stops."""

import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import linear_agent
import pytest
from cases import quick_for
from commands import contents, run
from studies import WEIGHTS, keys, returns, study, task

from shoal.agents import experiment, presets
from shoal.agents.experiment.common import files
from shoal.agents.experiment.studies import jobs, outline
from shoal.agents.experiment.training import trainer

pytestmark = pytest.mark.usefixtures("no_page")

FRAGILE = """
import os
import linear_agent
from linear_agent import Config, Hypers

def make(spec, config):
    agent = linear_agent.make(spec, config)
    def step(*arguments):
        if os.environ.get("BROKEN_AT") == str(spec.time_limit):
            raise ZeroDivisionError("a bug")
        return agent.step(*arguments)
    return agent._replace(step=step)
"""


@pytest.fixture
def trained(monkeypatch):
    """Each part that trains, as its stage, its weights and its seeds."""
    seen, original = [], trainer.run

    def spy(job, path, *others):
        weights = sorted(c.values["weight"] for c in job.plan.configurations)
        seeds = [job.plan.seed(run) for run in range(job.plan.options.seeds)]
        seen.append((path.name, weights, seeds))
        original(job, path, *others)

    monkeypatch.setattr(trainer, "run", spy)
    return seen


@pytest.fixture
def fragile(monkeypatch):
    Path("fragile.py").write_text(FRAGILE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield WEIGHTS | {"agent": "import:fragile", "name": "fragile"}
    sys.modules.pop("fragile", None)


def test_a_study_that_grows_trains_only_what_is_new(trained):
    tuning = [1_000_000, 1_000_001]
    found = study(envs=[task("down", -1)])
    assert trained == [("tuning-1", [-1, 2, 3], tuning), ("final-1", [-1, 1], [0, 1])]
    before = contents("out/jobs")
    assert not any("checkpoint" in name for name in before)
    study(envs=[task("renamed", -1)], agents=[WEIGHTS | {"name": "other"}])
    assert contents("out/jobs") == before

    # Two tasks of three now prefer 3, so the first needs that too.
    trained.clear()
    envs = [task("down", -1), task("up", 1), task("steep", 2), task("new", -2, held_out=True)]
    study(envs=envs)
    new = [("tuning-1", [-1, 2, 3], tuning)] * 2 + [("final-1", [1, 3], [0, 1])] * 3
    assert trained == [*new, ("final-2", [3], [0, 1])]
    assert before.items() - contents("out/jobs").items() == {
        item for item in before.items() if item[0].endswith("parts.json")
    }
    answers = {a: returns(found, "linear", "down", a) for a in ("untuned", "tuned", "shared")}
    assert answers == {"untuned": [-16, -16], "tuned": [16, 16], "shared": [-48, -48]}
    assert returns(found, "linear", "new") == [-96, -96]  # Its own best would have been -1.
    with pytest.raises(experiment.InputError, match="answer cannot be 'tuned'"):
        found.runs("linear", "new", "tuned")

    trained.clear()
    study(envs=envs[:1], seeds=3, tuning_seeds=3)
    assert trained == [("tuning-2", [-1, 2, 3], [1_000_002]), ("final-3", [-1, 1], [2])]
    assert returns(found, "linear", "down") == [16] * 3

    trained.clear()
    study(envs=envs[:1], eval_every=4)
    assert trained == [("final-4", [-1, 1], [0, 1])]
    assert found.runs("linear", "down")[0].snapshots == [0, 4, 8, 12, 16]


def test_more_trials_keep_the_first_and_old_defaults_and_presets_stay(trained, monkeypatch):
    agents = [WEIGHTS | {"space": {"weight": "uniform:2:3"}}]
    monkeypatch.setattr(presets, "tables", lambda _: {"import:own_envs.odd": {"weight": 0.5}})
    study(agents=agents, trials=2)
    monkeypatch.setattr(presets, "tables", lambda _: {"import:own_envs.odd": {"weight": 7.0}})
    monkeypatch.setattr(linear_agent.Hypers.__dataclass_fields__["growth"], "default", 2.0)
    found = study(agents=agents, trials=3, seeds=3)
    first, later = (weights for name, weights, _ in trained if name.startswith("tuning"))
    assert (len(first), len(later)) == (2, 1)
    assert returns(found, "linear", "up", "untuned") == [8] * 3
    assert returns(found, "linear", "up") == pytest.approx([16 * max(first + later)] * 3)


def test_agents_share_evaluation_episodes_that_tuning_never_saw():
    noisy = [{"env": "import:own_envs.odd", "name": "noise", "settings": {"scale": 0, "noise": 1}}]
    counting = WEIGHTS | {"name": "counting", "settings": {"counts": True}}
    found = study(envs=noisy, agents=[WEIGHTS, counting], trials=1)
    final = {x for name in ("linear", "counting") for x in returns(found, name, "noise")}
    tuning = experiment.load(Path(found.jobs["folder"][0], "tuning-1")).table["eval_return"]
    assert len(final) == tuning.nunique() == 1
    assert tuning[0] not in final


def test_a_failed_job_is_named_stops_no_other_and_can_be_tried_again(
    fragile, trained, monkeypatch, capsys
):
    envs = [
        task("up", 1),
        {"env": "import:own_envs.odd", "name": "short", "settings": {"length": 2}},
    ]
    monkeypatch.setenv("BROKEN_AT", "2")
    with pytest.raises(experiment.StudyError, match=r"fragile on short: failed. ZeroDivisionError"):
        study(agents=[fragile, WEIGHTS], envs=envs)
    found = experiment.load_study("out")
    assert [*found.jobs["status"]] == ["waiting", "failed", "done", "done"]
    assert "a bug" in Path(found.jobs["folder"][1], "tuning-error.txt").read_text()
    assert returns(found, "fragile", "up") == [48, 48]
    assert run("study", "--out=out", "--status") == 1
    assert "Jobs: 1 waiting, 1 failed, 2 done." in capsys.readouterr().out
    report = found.report(resamples=10)
    # Its result on the other task would make an aggregate over fewer tasks than linear's.
    assert "fragile is left out of: untuned, tuned, shared." in report.notes
    assert {*report.summary["algorithm"]} == {*report.gains["algorithm"]} == {"linear"}
    assert "have not finished: fragile on up, fragile on short" in report.methods
    assert [*report.sensitivity["algorithm"]] == ["linear"]

    monkeypatch.delenv("BROKEN_AT")
    trained.clear()
    study(agents=[fragile, WEIGHTS], envs=envs)
    assert [name for name, *_ in trained] == ["tuning-1", "final-1"]
    assert returns(found, "fragile", "short", "shared") == [12, 12]


def test_the_binary_fails_if_a_job_does(fragile, monkeypatch, capsys):
    Path("s.toml").write_text(
        'agents = ["import:fragile"]\nenvs = ["import:own_envs.odd"]\nsteps = 8\ntrials = 0'
    )
    monkeypatch.setenv("BROKEN_AT", "4")
    assert run("study", "s.toml", "--out=out") == 1
    assert "import:fragile on import:own_envs.odd: failed" in capsys.readouterr().err


def test_runs_of_code_that_was_edited_are_kept_only_if_the_user_says_so(fragile, trained):
    study(agents=[fragile], trials=0)
    Path("fragile.py").write_text(FRAGILE + "# An edit.\n")
    del sys.modules["fragile"]
    with pytest.raises(experiment.InputError, match="import:fragile has been edited"):
        study(agents=[fragile], trials=0)
    study(agents=[fragile], trials=0, keep_runs=True)
    study(agents=[fragile], trials=0)
    assert len(trained) == 1
    study(agents=[fragile | {"version": 2}], trials=0)
    assert len(trained) == 2


def test_an_edit_to_your_own_defaults_applies_to_a_new_job(fragile):
    study(agents=[fragile], trials=0)
    heavier = (
        "@linear_agent.settings.hypers\nclass Hypers:\n weight: float = 5.0\n growth: float = 1.0"
    )
    Path("fragile.py").write_text(FRAGILE + heavier)
    del sys.modules["fragile"]
    assert returns(study(agents=[fragile], trials=0, steps=8), "fragile", "up") == [80, 80]


@pytest.mark.slow
def test_it_resumes_from_a_kill_after_any_write(monkeypatch):
    replace, copies = files.replace, []

    def replace_and_copy(*arguments, **options):
        replace(*arguments, **options)
        copies.append(shutil.copytree("out", f"copy{len(copies)}"))

    with monkeypatch.context() as patch:
        patch.setattr(files, "replace", replace_and_copy)
        study(eval_every=0)
    assert len(copies) > 15
    for copy in copies:
        assert "failed" not in {*experiment.load_study(copy).jobs["status"]}
    for copy in copies[2::4]:
        assert returns(study(copy, eval_every=0), "linear", "up") == [48, 48]


def test_runs_that_are_no_longer_wanted_are_not_finished(trained, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "run", lambda *_: signal.raise_signal(signal.SIGINT))
        study(trials=0, seeds=200)
    study(trials=0, seeds=2)
    assert trained == [("final-2", [1], [0, 1])]


@pytest.mark.parametrize(
    "name",
    quick_for(
        ["parts.json"], ["parts.json", "tuning-1/eval.csv", "final-1/runs.csv", "final-1/time.csv"]
    ),
)
def test_a_damaged_job_stops_no_other_and_deleting_it_trains_it_again(name):
    folder = Path(study().jobs["folder"][0])
    (folder / name).unlink()
    agents = [WEIGHTS, WEIGHTS | {"name": "new", "version": 2}]
    with pytest.raises(experiment.StudyError, match="linear on up: failed") as raised:
        study(agents=agents)
    answers = experiment.load_study("out").report(resamples=10).summary.groupby("algorithm")
    left = {agent: {*rows["answer"]} for agent, rows in answers}
    # The untuned runs do not depend on the tuning.
    assert left.pop("new") >= {"untuned", "tuned"}
    assert left == ({"linear": {"untuned"}} if name.startswith("tuning") else {})
    shutil.rmtree(re.search(r"delete (\S+) to train it again", str(raised.value))[1])
    assert returns(study(agents=agents), "linear", "up") == [48, 48]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR2])
def test_a_signal_saves_a_checkpoint_and_the_status_follows(number, monkeypatch):
    add, seen = trainer._WaveStore.add_training, []

    def interrupt(store, *arguments):
        add(store, *arguments)
        if not seen:
            seen.extend(experiment.load_study("out").jobs["status"])
            signal.raise_signal(number)

    monkeypatch.setattr(trainer._WaveStore, "add_training", interrupt)
    growing = [WEIGHTS | {"settings": {"growth": 2}}]
    given = {"agents": growing, "envs": [task("up", 1), task("down", -1)], "trials": 0}
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            study(**given)
    finally:
        signal.signal(number, before)
    jobs_now = experiment.load_study("out").jobs
    assert (seen, [*jobs_now["status"]]) == (["running", "queued"], ["stopped", "stopped"])
    assert [*jobs_now["final"]] == [0.25, 0]
    assert returns(study(**given), "linear", "up") == [256, 256]


def test_the_next_job_compiles_while_this_one_trains_and_final_runs_compile_nothing(
    compilations, monkeypatch
):
    original, compile_parts, compiled = trainer.run, jobs.JobTrainer.compile, threading.Event()
    counts = []

    def compile_and_tell(self, parts):
        compile_parts(self, parts)
        if self.spec.options["task"] == "second":
            compiled.set()

    def train(job, path, *others):
        assert compiled.wait(120)  # The first job has begun, and cannot end until then.
        counts.append(len(compilations))
        original(job, path, *others)
        counts.append(len(compilations))

    monkeypatch.setattr(jobs.JobTrainer, "compile", compile_and_tell)
    monkeypatch.setattr(trainer, "run", train)
    study(envs=[task("first", 1), task("second", -1)])
    assert len(counts) == 8
    assert len({*counts[1:]}) == 1


def test_a_dry_run_counts_what_is_left_and_writes_nothing(monkeypatch):
    monkeypatch.setattr(outline, "format_size", str)
    given = keys(envs=[task("up", 1), task("new", 2, held_out=True)], eval_episodes=200)
    text = experiment.describe_study(out="out", **given)
    assert "6 tuning and at most 10 final runs" in text
    name, runs, steps, _, disk, _ = text.splitlines()[-1].split()
    assert (name, runs, steps) == ("all", "16", "256")
    assert not Path("out").exists()
    experiment.study(out="out", verbose=False, **given)
    assert 0.5 < int(disk) / sum(map(len, contents("out/jobs").values())) < 2
    assert experiment.describe_study(out="out", **given).splitlines()[-1].split()[1] == "0"
    with pytest.raises(experiment.InputError, match="linear on up: One run needs"):
        experiment.describe_study(out="other", **given, memory_limit=10)


@pytest.mark.exhaustive
def test_simulators_datasets_metrics_and_objects_work_in_a_study():
    experiment.evaluate("random", "gymnasium:CartPole-v1", trajectories="data.npz", eval_episodes=4)
    sizes = {"steps": 2048, "seeds": 2, "trials": 2, "tuning_seeds": 1, "eval_episodes": 2}
    envs = [{"env": "gymnasium:CartPole-v1", "dataset": "data.npz"}]
    agents = [{"agent": "bc", "space": {"hidden_sizes": [8, [4, 4]]}}, "dqn"]
    found = experiment.study(agents=agents, envs=envs, out="host", **sizes)
    assert {*found.report().summary["algorithm"]} == {"bc", "dqn"}
    own = [{"agent": linear_agent, "name": "own", "space": WEIGHTS["space"]}]
    (runs,) = study(agents=own).runs("own", "up", agent=linear_agent)
    assert runs.policy()([2.0]).tolist() == [[6], [6]]


@pytest.mark.exhaustive
def test_ten_real_kills_change_no_number_in_the_report():
    script = Path(__file__).parents[4] / "benchmarks" / "study.py"
    done = subprocess.run([sys.executable, script, "kills:small"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
