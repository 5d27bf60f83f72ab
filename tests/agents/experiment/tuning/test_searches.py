import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import linear_agent
import numpy as np
import optuna
import own_envs
import pandas as pd
import pytest
from commands import LINEAR, LINEAR_FLAGS, contents, run

from shoal.agents import experiment, ppo
from shoal.agents.experiment import InputError, Problem, Proposal
from shoal.agents.experiment.tuning import api, methods, records, retests
from shoal.agents.experiment.tuning.methods import pbt, sampling
from shoal.agents.experiment.tuning.trainer import TrialTrainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Evaluation may take")]

# An episode pays 16 times the weight, which 9 iterations of this growth multiply by 512.
COMMON = {"steps": 36, "eval_episodes": 1, "settings": {"growth": 2}, "verbose": False}
COMMON |= {"space": {"weight": "uniform:1:2"}, "retest_seeds": 2, "finalists": 2, "out": "out"}


def search(**options):
    return experiment.search(**LINEAR | COMMON | options)


@pytest.fixture
def trained(monkeypatch):
    """The steps that each call of the objective adds, and a way to act before it."""
    calls, hooks, call = [], [], TrialTrainer.train

    def counting(self, trials, *rest):
        for hook in hooks:
            hook()
        after = call(self, trials, *rest)
        before = sum(getattr(trial, "steps", 0) for trial in trials.values())
        calls.append(sum(trial.steps for trial in after.values()) - before)
        return after

    monkeypatch.setattr(TrialTrainer, "train", counting)
    return calls, hooks


def test_the_command_writes_trials_and_flags_that_train_the_winner(capsys):
    flags = "--steps=8 --trials=8 --eval_episodes=1 --retest_seeds=2 --seeds=2 --set=growth=2"
    space = ["--space=weight=uniform:0:8", "--space=tag=choice:=a b"]
    assert run("search", *LINEAR_FLAGS, *flags.split(), *space, "--out=my search") == 0
    trials = pd.read_csv("my search/trials.csv")
    assert list(trials) == ["trial", "status", "steps", "score", "weight", "tag"]
    assert set(trials["tag"]) == {"'=a b"}
    # Sobol's first eight points have one in each eighth.
    assert sorted(trials["weight"] // 1) == list(range(8))
    np.testing.assert_allclose(trials["score"], 64 * trials["weight"], rtol=1e-6)
    assert f"Trial {trials['score'].idxmax()} wins" in capsys.readouterr().out
    retest = experiment.load("my search/retest")
    assert (retest.table["seed"].tolist(), retest.manifest["eval_seed"]) == ([2, 3] * 4, 1)
    assert run("train", "--flagfile=my search/best.flags", "--seeds=2", "--out=best") == 0
    runs = experiment.load("best")
    assert (runs.table["seed"].tolist(), runs.manifest["eval_seed"]) == ([4, 5], 2)
    assert runs.manifest["eval_episodes"] == 1
    best = runs[0]
    assert (best.eval_return, best.settings["tag"]) == (
        pytest.approx(trials["score"].max()),
        "=a b",
    )


def gamble():
    """`odd`, with each reward multiplied by a random number."""
    inner = own_envs.odd()

    def step(key, state, action):
        state, timestep = inner.step(key, state, action)
        return state, timestep._replace(reward=timestep.reward * jax.random.normal(key))

    return inner._replace(step=step)


def test_the_winner_is_chosen_on_new_episodes_and_then_trained_on_yet_others():
    options = {"agent": LINEAR["agent"], "env": gamble, "steps": 4, "eval_episodes": 1}
    runs = experiment.train(**options, verbose=False)
    luck = [runs.evaluate(eval_seed=seed)["return"].item() for seed in range(8)]
    first = next(seed for seed in range(6) if luck[seed] > 0 > luck[seed + 1])
    space = {"weight": [0.25, 0.5]}
    found = search(**options, space=space, settings=None, trials=4, eval_seed=first)
    assert (found.settings, found.finalists["weight"].tolist()) == (
        {"weight": 0.25},
        [0.25, 0.5, 1],
    )
    expected = np.outer([0.25, 0.5], luck[first : first + 2])
    np.testing.assert_allclose(found.finalists[["score", "retest"]][:2], expected, rtol=1e-5)
    assert found.policy()([1.0]).tolist() == [[0.25], [0.25]]
    (after,) = experiment.train(**found.train_arguments, verbose=False)
    assert (after.seed, after.eval_return) == (3, pytest.approx(0.25 * luck[first + 2], rel=1e-5))


@pytest.mark.parametrize("method", ["random", "halving", "tpe", "pbt"])
def test_the_settings_that_the_user_had_win_unless_a_trial_beats_them(method):
    found = search(method=method, trials=3, space={"weight": "uniform:0:0.9"}, pbt_rounds=2)
    winner, *others = found.finalists.to_dict("records")
    assert (winner["trial"], winner["weight"], winner["retest"]) == (-1, 1, 16 * 512)
    assert 0 < max(row["retest"] for row in others) <= 0.9 * 16 * 512
    assert found.settings == {"growth": 2, "weight": 1}
    assert "--set=weight=1\n" in Path("out/best.flags").read_text()
    assert np.ravel(found.policy()([1.0]))[0] == 512
    assert "No trial beats the baseline" in str(found)
    report = experiment.report_searches(found)
    assert report.winners[["retest", "settings"]].to_numpy().tolist() == [[16 * 512, "weight=1"]]


@pytest.mark.parametrize("method", ["random", "pbt"])
def test_a_value_that_is_set_and_searched_is_the_baselines(method, capsys):
    settings = {"growth": 2, "weight": 3, "tag": "bob's $x #a"}
    found = search(method=method, trials=2, pbt_rounds=2, settings=settings)
    assert found.trials["weight"].between(1, 2).all()
    winner = found.finalists.iloc[0]
    assert (winner["trial"], winner["retest"], found.settings) == (-1, 3 * 16 * 512, settings)
    assert api.prepare(LINEAR, "out", True)[0].baseline() == {"weight": 3}
    with pytest.raises(InputError, match="was searched with settings"):
        api.prepare(LINEAR | {"settings": settings | {"weight": 4}}, "out", True)
    best = ("--flagfile=out/best.flags", "--dry_run")
    assert run("search", *best, "--space=weight=uniform:1:2") == 0
    assert re.search(r"tag=bob's \$x #a\n *baseline:? +weight=3\n", capsys.readouterr().out)
    assert run("train", *best, "--sweep=weight=1,2") == 0


def test_the_baseline_has_the_preset_and_is_not_trained_twice():
    given = {"agent": "ppo", "env": "Acrobot-v1", "steps": 1e5, "finalists": 1}
    space = {"learning_rate": [1e-9, 1], "hidden_sizes": [8]}
    setup, *_ = api.prepare(given | {"space": space}, None, False)
    had = {name: setup.example.preset.get(name, vars(ppo.Config()).get(name)) for name in space}
    assert setup.baseline() == had
    assert had["learning_rate"] != ppo.Hypers().learning_rate
    trials = [had, had | {"learning_rate": 1.0}, had | {"learning_rate": 1e-9}]
    results = [methods.Result(n, one, 1, "ok", -n) for n, one in enumerate(trials)]
    finalists = records.SearchRecord(Path(), setup, None).finalists(results)
    assert [(one.trial, one.score) for one in finalists] == [(1, -1), (-1, 0)]


def test_the_last_values_of_a_schedule_are_not_passed_on_if_the_baseline_beats_them(monkeypatch):
    def scripted(self, count):
        """Two iterations each with a growth of 4 and then 0.5 multiply the weight by 4."""
        rounds = [[Proposal(0, {"growth": 4}, 8)], [Proposal(0, {"growth": 0.5}, 16)], []]
        return rounds[len(self._told)]

    monkeypatch.setattr(pbt.Population, "ask", scripted)
    found = search(method="pbt", trials=1, steps=16, space={"growth": "log:0.5:4"}, settings=None)
    assert found.finalists[["trial", "policy", "retest"]].to_numpy().tolist() == [
        [0, 64, 64],
        [-1, 16, 16],
    ]
    assert (found.schedule["growth"].tolist(), found.settings) == ([4, 0.5], {"growth": 1})
    assert "best.flags has the baseline" in str(found)


def test_an_interval_is_students_for_the_trimmed_mean():
    # The standard error is 1 / sqrt(3), and t with 2 degrees of freedom is 4.3027.
    expected = {"retest": 2, "low": -0.4841, "high": 4.4841}
    assert retests.interval(np.array([1.0, 2, 3])) == pytest.approx(expected, abs=1e-4)
    # Winsorised, these are 1, 1, 2, 3, 3, whose squares sum to 4. The error is sqrt(4 / (3 * 2)).
    expected = {"retest": 2, "low": -1.5131, "high": 5.5131}
    assert retests.interval(np.array([3, -np.inf, 1, 90, 2])) == pytest.approx(expected, abs=1e-4)
    assert math.isnan(retests.interval(np.array([1.0, 5, 5, 5]))["low"])


def test_finalists_rank_by_their_iqm_and_the_baseline_wins_a_tie():
    scores = {0: [1, 1, 1, 900], 1: [2, 2, 2, 2], -1: [0, 2, 2, 3], 2: [-np.inf, 2, 2, 9]}
    assert sorted(scores, key=lambda n: retests.rank(n, scores[n])) == [-1, 1, 2, 0]


def test_halving_goes_on_from_where_survivors_stopped(trained):
    found = search(method="halving", trials=9, trials_at_once=5)
    assert trained[0] == [5 * 4, 4 * 4, 3 * 8, 1 * 24]
    ranked = found.trials.sort_values("weight")
    assert ranked["steps"].tolist() == [4] * 6 + [12, 12, 36]
    assert ranked["status"].tolist() == ["pruned"] * 8 + ["ok"]
    expected = 16 * ranked["weight"] * 2 ** (ranked["steps"] / 4)
    np.testing.assert_allclose(ranked["score"], expected, rtol=1e-6)
    assert not Path("out/checkpoint").exists()


@pytest.mark.parametrize("method", ["halving", "tpe", "pbt"])
def test_whatever_a_kill_leaves_goes_on_to_the_same_end_and_repeats_no_batch(method, trained):
    (calls, hooks), copies = trained, []
    hooks.append(lambda: copies.append(shutil.copytree("out", f"copy {len(copies)}")))
    search(method=method, trials=12, trials_at_once=7)
    hooks.clear()
    whole = list(calls)
    for batch, copy in {1: copies[1], len(copies) - 1: copies[-1]}.items():
        calls.clear()
        assert run("search", *LINEAR_FLAGS, f"--out={copy}", "--resume") == 0
        # The re-test of a schedule, which takes all of pbt's calls after the ninth, starts again.
        assert calls == whole[min(batch, 9) :]
        for name in (records.TRIALS, records.FINALISTS, records.BEST):
            assert contents(copy)[name] == contents("out")[name]
    before = contents("out")
    assert search(method=method, trials=12, resume=True).settings["growth"] == 2
    with pytest.raises(InputError, match="trials = 12, and this has 11"):
        search(method=method, trials=11, resume=True)
    with pytest.raises(InputError, match="Add --resume"):
        search()
    assert contents("out") == before
    Path("out/search.json").write_text(json.dumps(json.loads(before["search.json"]) | {"id": "x"}))
    with pytest.raises(InputError, match=r"search\.json is damaged"):
        search(resume=True)


@pytest.mark.parametrize("method", ["sobol", "halving", "tpe", "pbt"])
def test_nothing_is_compiled_after_the_first_batch(method, compilations, monkeypatch):
    counts, add = [], records.SearchRecord.end_batch

    def counting(*arguments):
        counts.append(len(compilations))
        return add(*arguments)

    monkeypatch.setattr(records.SearchRecord, "end_batch", counting)
    search(method=method, trials=9, trials_at_once=4, settings={"growth": 2, "counts": True})
    assert len(counts) >= 3
    assert counts[0] == counts[-1] > 0


@pytest.mark.exhaustive
def test_a_search_that_is_really_killed_loses_no_finished_trial():
    flags = [*LINEAR_FLAGS, "--steps=36", "--eval_episodes=1", "--space=weight=uniform:0:1"]
    flags += ["--method=halving", "--trials=27", "--trials_at_once=2", "--retest_seeds=2"]
    command = [sys.executable, "-m", "shoal.agents.bin.search", *flags, "--out=killed"]
    support = Path(__file__).parents[3] / "support"
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": str(support)}
    ) as process:
        assert any(line.startswith("6 of 27") for line in process.stderr)
        process.kill()
    before = records.read(Path("killed"))["batches"]
    assert 3 <= len(before) < 21
    assert run("search", *LINEAR_FLAGS, "--out=killed", "--resume") == 0
    assert records.read(Path("killed"))["batches"][: len(before)] == before
    assert run("search", *flags, "--out=whole") == 0
    for name in ("trials.csv", "finalists.csv", "best.flags"):
        assert Path("killed", name).read_text() == Path("whole", name).read_text()


def test_pbt_gives_a_policy_and_the_schedule_that_made_it(capsys):
    options = {"space": {"growth": "log:0.5:2"}, "settings": None, "seeds": 2, "verbose": True}
    found = search(method="pbt", trials=4, steps=64, pbt_rounds=8, **options)
    assert "best.flags has the schedule's last values" in capsys.readouterr().out
    schedule, lineage = found.schedule, pd.read_csv("out/lineage.csv")
    assert schedule["start"].tolist() == list(range(0, 64, 8))
    assert (len(lineage), lineage["parent"].count()) == (32, 7)
    assert schedule["trial"].nunique() > 1
    # Each round has two iterations, and each multiplies the weight by that round's growth.
    weight = (schedule["growth"] ** 2).prod()
    assert found.policy()([1.0]).tolist() == pytest.approx([weight], rel=1e-5)
    winner = found.finalists.loc[0, ["score", "policy", "retest"]]
    assert winner.tolist() == pytest.approx([16 * weight] * 3, rel=1e-5)
    assert found.settings == {"growth": pytest.approx(schedule["growth"].iloc[-1])}
    assert not Path("out/checkpoint").exists()


def test_pbt_replaces_trials_that_diverge():
    found = search(method="pbt", trials=4, space={"growth": [1, 1e38]}, settings={"weight": 9})
    assert pd.read_csv("out/lineage.csv")["score"][:4].tolist().count(-math.inf) == 2
    assert found.trials["score"].tolist() == [144] * 4


def test_diverged_and_invalid_trials_rank_last_and_stop_nothing():
    space = {"growth": [1, 1e30], "num_envs": [1, 100]}
    with pytest.warns(UserWarning, match="is invalid, and ranks last. steps = 36 is less than"):
        found = search(space=space, settings=None, trials=4)
    assert sorted(zip(found.trials["status"], found.trials["score"], strict=True)) == [
        ("diverged", -math.inf),
        *[("invalid", -math.inf)] * 2,
        ("ok", 16),
    ]
    assert found.settings == {"growth": 1, "num_envs": 1}
    with pytest.raises(InputError, match="No trial ended"):
        search(space={"growth": [1e30]}, settings=None, trials=1, out="lost")


def test_tpe_learns_from_its_batches_and_optuna_opens_the_study():
    found = search(method="tpe", trials=32, trials_at_once=8)
    study = optuna.load_study(study_name="shoal", storage="sqlite:///out/optuna.db")
    assert study.best_params == {"weight": found.settings["weight"]}
    assert [trial.value for trial in study.trials] == pytest.approx(found.trials["score"].tolist())
    assert found.trials["weight"][16:].median() > 1.75


def test_a_sampler_or_a_study_of_your_own():
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    study.enqueue_trial({"weight": 2.0})
    assert search(method=study, trials=3).finalists["score"][0] == study.best_value == 32 * 512
    with pytest.raises(InputError, match="trials of another agent, env, budget or space"):
        search(method=study, trials=5, steps=8, out="other")
    with pytest.raises(InputError, match="maximize"):
        search(method=optuna.create_study(), out="minimising")
    assert not Path("minimising").exists()
    grid = optuna.samplers.GridSampler({"weight": [1.25, 1.5]})
    found = search(method=grid, trials=9, trials_at_once=2, out="grid")
    assert sorted(found.trials["weight"]) == [1.25, 1.5]


def test_a_seeded_sampler_repeats_nothing_after_a_kill_in_the_middle_of_asking(trained):
    calls, hooks = trained
    hooks.append(lambda: calls and sys.exit())
    options = {"trials": 6, "trials_at_once": 2, "resume": True}
    with pytest.raises(SystemExit):
        search(method=optuna.samplers.RandomSampler(0), **options)
    hooks.clear()
    optuna.load_study(study_name="shoal", storage="sqlite:///out/optuna.db").ask()
    assert (
        search(method=optuna.samplers.RandomSampler(0), **options).trials["weight"].nunique() == 6
    )


def test_resuming_needs_the_checkpoints_and_takes_the_space_in_any_order(trained, monkeypatch):
    def with_statistics(spec, config, make=linear_agent.make):
        return make(spec, linear_agent.Config(normalize_observations=True))

    (calls, hooks), space = trained, {"weight": "uniform:0:1", "growth": "uniform:1:2"}
    options = {"method": "halving", "trials": 3, "settings": None, "resume": True}
    hooks.append(lambda: calls and sys.exit())
    with pytest.raises(SystemExit):
        search(space=space, **options)
    hooks.clear()
    Path("out/checkpoint").rename("elsewhere")
    before = contents("out")
    with pytest.raises(InputError, match=r"checkpoint/paused-\w+ is missing"):
        search(space=space, **options)
    assert contents("out") == before
    Path("elsewhere").rename("out/checkpoint")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="state does not fit"):
        patch.setattr(linear_agent, "make", with_statistics)
        search(space=space, **options)
    before = pd.read_csv("out/trials.csv")[[*space]]
    assert search(space=dict(reversed(space.items())), **options).trials[[*space]].equals(before)


def test_halving_counts_its_shares_from_the_end_of_a_warm_up():
    assert sampling.METHODS["halving"](Problem({}, 9, 1000, 100, 0)).ask(1)[0].steps == 200


def test_a_trial_that_does_not_fit_in_memory_is_invalid():
    options = {"steps": 800_000, "settings": None, "memory_limit": "2MiB", "trials": 2}
    with pytest.warns(UserWarning, match="is invalid, and ranks last. One run needs"):
        found = search(space={"num_envs": [200_000, 1000]}, **options)
    assert sorted(found.trials["status"]) == ["invalid", "ok"]


@pytest.mark.exhaustive
def test_two_processes_share_the_trials_of_one_storage(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3] / "support"))
    url = "sqlite:///shared.db"
    study = optuna.create_study(storage=url, study_name="shoal", direction="maximize")
    command = [sys.executable, "-m", "shoal.agents.bin.search", *LINEAR_FLAGS, f"--storage={url}"]
    command += [
        "--steps=8",
        "--method=tpe",
        "--trials=12",
        "--trials_at_once=2",
        "--eval_episodes=1",
    ]
    both = [subprocess.Popen([*command, "--space=weight=log:1:9", f"--out={n}"]) for n in "ab"]
    assert [process.wait(300) for process in both] == [0, 0]
    numbers = sorted(n for out in "ab" for n in pd.read_csv(f"{out}/trials.csv")["trial"])
    assert numbers == list(range(len(study.trials)))
    assert 12 <= len(numbers) <= 14
    best = max(pd.read_csv(f"{out}/finalists.csv")["score"].max() for out in "ab")
    assert best == pytest.approx(study.best_value)
    assert url not in Path("a/search.json").read_text()


def test_the_envs_settings_are_not_searched():
    with pytest.raises(InputError, match=r"env\.scale cannot be searched: it changes the task"):
        search(space={"weight": [1, 2], "env.scale": [1, 100]})

    class Sly:
        def __init__(self, problem):
            self.ask = lambda count: [Proposal(0, {"weight": 1, "env.scale": 100})]

    with pytest.raises(InputError, match=r"env\.scale cannot be searched"):
        search(method=Sly)
    assert not Path("out").exists()


def test_a_method_that_repeats_a_finished_trial_is_told_so():
    class Stuck:
        def __init__(self, problem):
            self.ask = lambda count: [Proposal(0, problem.point([0.5]))]
            self.tell = lambda results: None

    with pytest.raises(InputError, match="trial 0 again, which is ok"):
        search(method=Stuck)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--space=discount=uniform:0.5:0.5", "discount=uniform:0.5:0.5 is refused. It is empty"),
        ("--space=discount=uniform:1:0", "It is reversed"),
        ("--space=learning_rate=log:0:1", "A log range must lie above 0"),
        ("--space=discount=uniform:0:2", "discount = 2.0 is out of range"),
        ("--space=discount=choice:", "has no values"),
        ("--space=discount=unifrom:0:1", "Did you mean 'uniform'"),
        ("--space=activation=int:0:1", "activation is not a number"),
        ("--space=discuont=uniform:0:1", "Did you mean 'discount'"),
        ("--space=discount=uniform:0:1 --set=discount=2", "discount = 2.0 is out of range"),
        ("--space=initial_std=log:0.1:1", "would have no effect"),
        ("--space=num_minibatches=choice:3,5", "does not divide"),
        ("--method=pbt --space=num_envs=int:4:8", "num_envs cannot change then"),
        ("--method=halve", "Did you mean 'halving'"),
        ("--storage=sqlite:///x.db", "It needs the method tpe"),
        ("--retest_seeds=1", "at least 2"),
        ("--trials=1e12", "at most 100,000"),
        ("--eval_when=later", "Did you mean 'after'"),
        ("--memory_limit=1KiB", "One run needs about"),
    ],
)
def test_a_mistake_is_refused_by_name_before_anything_is_written(flags, message, capsys, tmp_path):
    assert run("search", "--agent=ppo", "--env=toy:match", "--steps=1e4", *flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
