"""What a search has through the training loop: logs, callbacks, checkpoints and scaling."""

import json
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
from commands import LINEAR, contents
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shoal.agents import experiment
from shoal.agents.experiment import InputError, Proposal
from shoal.agents.experiment.storage import schema
from shoal.agents.experiment.tuning import records, setups

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")

# Each iteration has 4 steps and doubles the weight, which is the loss. An episode pays 16 times it.
COMMON = LINEAR | {"steps": 36, "seeds": 2, "eval_episodes": 1, "log_every": 4, "verbose": False}
COMMON |= {"settings": {"growth": 2}, "space": {"weight": "uniform:1:2"}, "retest_seeds": 2}
HALVING = COMMON | {"method": "halving", "trials": 3, "finalists": 1, "tensorboard": True}
RESULTS = ("trials.csv", "finalists.csv", "best.flags", "train.csv", "eval.csv")


def results(folder):
    files = contents(folder)
    board = EventAccumulator(
        str(next(Path(folder).glob(f"tensorboard/run-{2 * survivor(folder)},*")))
    ).Reload()
    events = {
        tag: [(e.step, e.value) for e in board.Scalars(tag)] for tag in board.Tags()["scalars"]
    }
    return {name: sorted(files[name].splitlines()) for name in RESULTS}, events


def survivor(folder):
    return pd.read_csv(Path(folder, "trials.csv")).query("status == 'ok'")["trial"].item()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A search with checkpoints, its records, and what a kill would leave at each callback."""
    root, seen, copies = tmp_path_factory.mktemp("whole"), [], []

    def callback(new):
        seen.extend(new)
        copies.append(shutil.copytree(root / "out", root / f"copy-{len(copies)}"))

    found = experiment.search(**HALVING, out=root / "out", checkpoint_every=16, callback=callback)
    return found, seen, copies


def test_each_trials_runs_are_logged_across_its_pauses(whole):
    found, seen, _ = whole
    run, weight = 2 * survivor(found.path) + 1, found.trials["weight"][survivor(found.path)]
    rows = pd.read_csv(found.path / "train.csv")
    assert sorted(rows.groupby("run").size()) == [1, 1, 1, 1, 9, 9]
    losses = [weight * 2**i for i in range(1, 10)]
    assert rows[rows["run"] == run]["loss"].tolist() == pytest.approx(losses)
    evaluations = pd.read_csv(found.path / "eval.csv").query("run == @run")
    assert evaluations["step"].tolist() == [4, 12, 36]
    assert evaluations["return"].tolist() == pytest.approx([16 * weight * x for x in (2, 8, 512)])
    training = [r for r in seen if r.run == run and "loss" in r.metrics]
    assert [r.metrics["loss"] for r in training] == pytest.approx(losses)
    assert (training[0].seed, training[0].settings["weight"]) == (1, pytest.approx(weight))
    assert [value for _, value in results(found.path)[1]["loss"]] == pytest.approx(losses)


@pytest.mark.slow
def test_whatever_a_kill_leaves_within_a_batch_resumes_to_the_same_files(whole):
    found, _, copies = whole
    pending = [json.loads((copy / "search.json").read_text()).get("pending") for copy in copies]
    steps = [max(run[1] for run in entry["runs"]) if entry else None for entry in pending]
    assert {None, 4, 12, 16, 32} <= set(steps)
    for step in (None, 4, 12, 16, 32):
        copy = shutil.copytree(copies[steps.index(step)], f"copy of {step}")
        for log in (*Path(copy).glob("*[nl].csv"), *Path(copy).rglob("events.*")):
            log.write_bytes(log.read_bytes() + b"0,4,1")
        experiment.search(**HALVING, out=copy, resume=True)
        assert results(copy) == results(found.path)
        assert "pending" not in records.read(Path(copy))
        assert not list(Path(copy).glob("checkpoint/*"))


def test_a_signal_saves_the_batch_and_no_step_is_trained_twice(whole):
    seen = []

    def stop_in_the_last_rung(new):
        seen.extend(new)
        if any(record.step == 16 for record in new):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        experiment.search(**HALVING, out="out", checkpoint_every=0, callback=stop_in_the_last_rung)
    # A wave's first chunk is one iteration, and the last rung starts at step 12.
    assert {run[1] for run in records.read(Path("out"))["pending"]["runs"]} == {16}
    Path("out/checkpoint").rename("elsewhere")
    with pytest.raises(InputError, match=r"checkpoint/paused-\w+ is missing"):
        experiment.search(**HALVING, out="out", resume=True)
    Path("elsewhere").rename("out/checkpoint")
    experiment.search(**HALVING, out="out", resume=True, callback=seen.extend)
    assert sorted(record[:3] for record in seen) == sorted(record[:3] for record in whole[1])
    assert results("out") == results(whole[0].path)


def test_a_method_that_proposes_something_else_after_a_stop_does_not_inherit_the_old_run():
    def method(weight):
        class Method:
            def __init__(self, problem):
                self.waiting = [Proposal(0, {"weight": weight})]

            def ask(self, count):
                return self.waiting

            def tell(self, results):
                self.waiting = []

        return Method

    def interrupt(records):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        experiment.search(**COMMON, method=method(1), out="out", callback=interrupt)
    found = experiment.search(**COMMON, method=method(2), out="out", resume=True)
    assert found.trials["score"].tolist() == [16 * 2 * 512]
    assert pd.read_csv("out/train.csv").query("run == 0")["loss"].tolist()[:2] == [4, 8]


def test_a_stored_studys_digest_does_not_depend_on_newer_options():
    arguments = records.read(Path(__file__).parents[3] / "saved/version-2/search")["arguments"]
    in_version_1 = "agent env own_parts steps seeds first_seed settings preset measure space tuned"
    in_version_1 += " eval_episodes eval_seed eval_actions eval_max_steps"
    before = schema.fingerprint({name: arguments[name] for name in in_version_1.split()})
    assert schema.fingerprint(setups.scoring_arguments(arguments)) == before
    assert setups.scoring_arguments(arguments | {"loop": "pipelined"})["loop"] == "pipelined"


@pytest.mark.slow
@pytest.mark.parametrize(
    "scaling",
    [
        {"env": "toy:counter", "split": "data"},
        {"env": "import:own_simulators.count", "loop": "pipelined", "actor_devices": [0]},
    ],
    ids=["data", "pipelined"],
)
def test_under_the_scaling_options_a_trials_runs_are_those_of_train(scaling):
    settings = {"num_envs": 4, "unroll_length": 8, "hidden_sizes": 8}
    common = {"agent": "a2c", "steps": 96, "log_every": 32, "eval_episodes": 2, "verbose": False}
    space = {"learning_rate": [0.125]}
    found = experiment.search(
        **common | scaling, settings=settings, space=space, trials=1, retest_seeds=2, out="out"
    )
    runs = experiment.train(**common | scaling, settings=settings | {"learning_rate": 0.125})
    for name in ("train.csv", "eval.csv"):
        assert contents("out")[name] == contents(runs.path)[name]
    name = "split" if "split" in scaling else "loop"
    assert (
        experiment.load("out/retest").manifest[name] == found.train_arguments[name] == scaling[name]
    )


def test_labels_reach_best_flags_and_reports_and_can_be_given_to_a_finished_search():
    found = experiment.search(**COMMON, trials=1, finalists=1, algorithm="ours", out="out")
    assert "--algorithm=ours" in Path("out/best.flags").read_text().splitlines()
    assert found.train_arguments["algorithm"] == "ours"
    experiment.search(**COMMON, trials=1, finalists=1, task="doubling", out="out", resume=True)
    assert experiment.report_searches("out").winners["task"].tolist() == ["doubling"]
    assert not Path("out/checkpoint").exists()
