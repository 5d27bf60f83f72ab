"""Stopping early, and what unfinished runs are good for. A weight w earns 16 w in `odd`."""

import itertools
import signal
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from commands import LINEAR, LINEAR_FLAGS, resume_linear, run, stop_at, train_linear

from shoal.agents import experiment
from shoal.agents.experiment import InputError, Stop
from shoal.agents.experiment.runners import advance
from shoal.agents.experiment.training import curves
from shoal.blocks import stopping

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take", "ignore:Runs .* did not fin")

# Each iteration of four steps doubles, keeps or halves the weight.
GROWING = {"sweep": {"growth": [2, 1, 0.5]}, "steps": 32, "log_every": 4}


def policy_files(path):
    return sorted(file.name for file in Path(path).glob("policies/*/*"))


@pytest.mark.parametrize(
    ("rule", "steps", "returns"),
    [
        ({"stop_return": 100}, [12, 32, 32], [128, 16, 16 / 256]),
        ({"patience": 2}, [32, 12, 12], [16 * 256, 16, 2]),
        ({"stop_return": 16, "patience": 1}, [4, 4, 8], [32, 16, 4]),
    ],
)
def test_each_run_stops_by_its_own_evaluations(rule, steps, returns):
    runs = train_linear(**GROWING, **rule, eval_every=4)
    assert runs.table[["status", "steps", "eval_return"]].to_numpy().tolist() == [
        ["ok", *pair] for pair in zip(steps, returns, strict=True)
    ]
    for log in (runs.training, runs.evaluations, runs.times):
        assert log.groupby("run")["step"].max().tolist() == steps
    assert [one.snapshots[-1] for one in runs] == steps
    assert (16 * runs.policy()([1.0])).ravel().tolist() == returns
    assert runs.evaluate()["return"].tolist() == returns
    assert experiment.report(runs, resamples=2).scores["raw"].tolist() == returns


@pytest.mark.parametrize("evaluation", [False, True])
def test_a_stopped_run_stays_stopped_through_a_resume(evaluation):
    options = GROWING | {"patience": 2, "eval_every": 4}
    whole = train_linear(**options)
    with pytest.raises(KeyboardInterrupt):
        train_linear(**options, out="out", callback=stop_at(16, evaluation=evaluation))
    assert experiment.load("out", **LINEAR).so_far().table["steps"].tolist() == [16, 12, 12]
    resumed = resume_linear("out")
    for name in ("table", "training", "evaluations"):
        pd.testing.assert_frame_equal(getattr(resumed, name), getattr(whole, name))


def test_a_run_that_has_stopped_cannot_diverge_later():
    runs = train_linear(sweep={"growth": [1e10, 1]}, steps=32, eval_every=4, stop_return=1000)
    assert runs.table[["status", "steps"]].to_numpy().tolist() == [["ok", 4], ["ok", 32]]


def test_a_stopped_run_keeps_its_policy_while_the_others_train():
    options = GROWING | {"sweep": {"growth": [1e6, 1]}, "stop_return": 60, "eval_every": 4}
    runs = train_linear(**options, callback=stop_at(16, run=1, how=Stop))
    assert runs.policy()([1.0]).ravel().tolist() == [1e6, 1]
    assert runs.best_steps()[0] == 4
    again = runs.evaluate(eval_seed=1, out=runs.path / "again.csv")
    assert again[["step", "return"]].to_numpy().tolist() == [[4, 16e6], [16, 16]]
    scores = experiment.report(runs, evaluations="again.csv", resamples=2).scores
    assert scores["raw"].tolist() == [16e6, 16]
    assert scores["algorithm"][1].endswith("unfinished_at=16)")


def test_a_wave_ends_once_each_run_has_stopped_or_diverged():
    runs = train_linear(
        settings={"weight": 2}, sweep={"growth": [3e38, 8]}, steps=400, eval_every=4, stop_return=60
    )
    assert runs.table[["status", "steps"]].to_numpy().tolist() == [["diverged", 4], ["ok", 4]]
    assert len(policy_files(runs.path)) == 3


def test_a_plateau_is_still_one_after_a_resume_with_64_bits():
    options = {"settings": {"growth": 1, "weight": 0.7}, "patience": 4, "eval_every": 4}
    with jax.enable_x64():
        train_linear(**options, steps=64, out="out", callback=stop_at(12, how=Stop))
        assert resume_linear("out").table["steps"].tolist() == [20]
    assert stopping.last_step({1: 0.3, 2: 0.1 + 0.2}, patience=1) == 2


@pytest.mark.slow
def test_in_curves_a_run_that_stopped_keeps_its_last_return():
    options = {"steps": 4096, "seeds": 3, "eval_every": 128, "eval_episodes": 32, "verbose": False}
    runs = experiment.train("a2c", "toy:match", stop_return=0.99, **options)
    table, result = runs.table, experiment.report(runs, resamples=2)
    assert table["steps"].nunique() > 1
    # The IQM of three is their mean.
    end = pytest.approx([table["steps"].max(), table["eval_return"].mean()])
    assert experiment.plot_curves(runs).axes[1].lines[0].get_xydata()[-1].tolist() == end
    assert result.curves.iloc[-1][["step", "estimate"]].tolist() == end
    assert result.scores["step"].tolist() == table["steps"].tolist()


def test_a_latest_snapshot_that_was_read_outlasts_its_file():
    train_linear(**GROWING, out="out", callback=stop_at(4, how=Stop))
    read, unread = (experiment.load("out", **LINEAR) for _ in range(2))
    assert read.so_far().best().number == 0 and unread.snapshots == [4]
    resume_linear("out")
    assert read[0].policy()([1.0]) == 2
    with pytest.raises(InputError, match="Load the runs again"):
        unread.policy()


@pytest.mark.parametrize("options", [{}, {"eval_every": 4, "eval_when": "after"}])
def test_rules_that_would_never_apply_are_refused(options):
    with pytest.raises(InputError, match="patience needs evaluations during training"):
        train_linear(patience=3, **options)


def test_a_callback_stops_with_a_snapshot_that_evaluates_exports_and_reports(capsys):
    runs = train_linear(**GROWING, out="out", callback=stop_at(4, how=Stop), verbose=True)
    assert "3 of 3 runs did not finish. Those that had begun are scored at step 4 of 32" in (
        capsys.readouterr().out
    )
    assert (runs.table["status"].tolist(), runs.snapshots) == (["running"] * 3, [4])
    with pytest.raises(InputError, match=r"runs\.so_far"):
        runs.best()
    assert runs.so_far().table["eval_return"].tolist() == [32, 16, 8]
    result = experiment.report(runs, resamples=2)
    assert result.shown[0] == "import:linear_agent (growth=2, unfinished_at=4)"
    assert run("evaluate", "out", *LINEAR_FLAGS, "--export=p.safetensors") == 0
    assert "run 0 at step 4 of 32" in capsys.readouterr().out
    assert experiment.load_policy("p.safetensors", agent=LINEAR["agent"])([1.0]) == 2

    whole, resumed = train_linear(**GROWING), resume_linear("out")
    assert policy_files("out") == policy_files(whole.path) == ["step-32.rows-0-2.safetensors"]
    pd.testing.assert_frame_equal(resumed.evaluations, whole.evaluations)
    times = resumed[[0]].times
    assert times["step"].tolist() == [*range(4, 33, 4)]
    assert times["wall_time"].is_monotonic_increasing


def test_a_signal_leaves_a_snapshot_and_curves():
    with pytest.raises(KeyboardInterrupt):
        train_linear(**GROWING, out="out", callback=lambda _: signal.raise_signal(signal.SIGINT))
    assert experiment.load("out", **LINEAR).policy()([1.0]).ravel().tolist() == [2, 1, 0.5]
    assert Path("out/curves.png").exists()


def test_max_time_stops_each_command_and_is_not_inherited():
    runs = train_linear(**GROWING, out="out", max_time="1e-9s")
    assert runs.snapshots == [4]
    assert run("train", "--out=out", "--resume", *LINEAR_FLAGS, "--max-time=1e-9m") == 0
    assert experiment.load("out").table["steps"].tolist() == [8] * 3
    assert resume_linear("out").table["eval_return"].tolist() == [16 * 256, 16, 16 / 256]
    with pytest.raises(InputError, match="not a time such as 90s"):
        train_linear(max_time="1:30")


def test_a_running_experiment_has_snapshots_curves_and_a_report(monkeypatch):
    monkeypatch.setattr(advance, "SECONDS_BETWEEN_LATEST", 0)
    monkeypatch.setattr(advance, "_CHUNK_SECONDS", 0)
    monkeypatch.setattr(advance, "_SECONDS_PER_BATCH", 0)
    monkeypatch.setattr(curves, "SECONDS_BETWEEN_DRAWINGS", 0)
    seen = []

    def look(records):
        if records[0].step == 8 and not seen:
            runs = experiment.load("out", **LINEAR)
            scores = experiment.report(runs, resamples=2).scores
            seen.extend([runs.snapshots, scores["raw"].tolist(), Path("out/curves.png").exists()])

    train_linear(**GROWING, out="out", callback=look, checkpoint_every=0)
    assert seen == [[4], [32, 16, 8], True]


def test_only_the_last_two_latest_snapshots_are_kept():
    seen = []

    def look(records):
        seen.append([name.partition(".")[0] for name in policy_files("out")])

    train_linear(**GROWING, out="out", callback=look, checkpoint_every=4)
    assert seen[5] == ["latest-16", "latest-20"]


def test_unfinished_seeds_are_not_pooled_with_finished_ones():
    train_linear(
        **GROWING | {"sweep": {"tag": ["a", "b"]}}, out="out", callback=stop_at(4, 1, how=Stop)
    )
    names = experiment.report(experiment.load("out", **LINEAR), resamples=2).scores["algorithm"]
    assert [name.partition(" ")[2] for name in names] == ["(tag=a)", "(tag=b, unfinished_at=4)"]
    without_code = experiment.report("out", resamples=2)
    assert len(without_code.scores) == 1
    assert any("could not be evaluated" in note for note in without_code.notes)


@pytest.mark.parametrize(("step", "evaluation"), [(0, True), (4, False), (8, True)])
def test_the_untrained_policy_is_evaluated_once_however_the_run_is_stopped(step, evaluation):
    options = {"settings": {"growth": 2}, "eval_every": 8, "out": "out"}
    with pytest.raises(KeyboardInterrupt):
        train_linear(**options, callback=stop_at(step, evaluation=evaluation))
    rows = resume_linear("out").evaluations[["step", "return"]]
    assert rows.to_numpy().tolist() == [[0, 16], [8, 64], [16, 256]]


@pytest.mark.parametrize("episodes", [0, 3])
def test_the_best_snapshot_is_chosen_on_some_episodes_and_scored_on_others(episodes):
    settings = {"env.noise": 0.01}
    runs = train_linear(
        **GROWING | {"sweep": {"growth": [2, -2, 0.5]}},
        settings=settings,
        eval_every=4,
        eval_episodes=episodes,
    )
    runs = resume_linear(runs.path, steps=36)  # The second run's weight ends at -512.
    assert runs.best_steps() == {0: 36, 1: 32, 2: 0}
    assert runs.policy(step="best")([1.0]).ravel().tolist() == [512, 256, 1]
    best = runs.evaluate(step="best", eval_episodes=3, out=runs.path / "best.csv")
    assert best["step"].unique().tolist() == [36, 32, 0]
    fresh, same = (runs[[2]].evaluate(step=0, eval_episodes=3, eval_seed=seed) for seed in (1, 0))
    assert best["return"].tolist()[6:] == fresh["return"].tolist() != same["return"].tolist()
    scores = experiment.report(runs, evaluations="best.csv", resamples=2).scores
    np.testing.assert_allclose(scores["raw"], [16 * 512, 16 * 256, 16], atol=0.1)
    with pytest.raises(InputError, match="would be optimistic"):
        runs.evaluate(step="best", eval_seed=0)


def test_the_progress_line_has_the_latest_evaluation(capsys):
    train_linear(settings={"growth": 2}, eval_every=8, verbose=True)
    assert capsys.readouterr().err.splitlines()[-1].endswith(", evaluation 64")


def test_an_empty_panel_says_why_and_counts_whole_steps():
    runs = train_linear(settings={"env.length": 100})
    (axes,) = experiment.plot_curves(runs).axes
    assert [text.get_text() for text in axes.texts] == ["No training episode has ended."]
    assert axes.get_xlim() == (0, 16)
    assert all(tick % 1 == 0 for tick in axes.get_xticks())


def test_curves_draw_every_configuration_with_short_labels():
    runs = train_linear(sweep={"weight": [1 / n for n in range(1, 12)]})
    figure = experiment.plot_curves(runs)
    texts = [text.get_text().strip() for text in figure.legends[0].get_texts()]
    assert len(figure.axes[0].lines) == 11
    assert [*itertools.islice(texts, 2, None, 6)] == ["weight=0.333", "3 others"]
