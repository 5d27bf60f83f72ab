import json
import math
import types

import jax
import linear_agent
import numpy as np
import pandas as pd
import pytest
from commands import train_linear
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from shoal.agents import experiment
from shoal.agents.experiment.runners import evaluators
from shoal.agents.experiment.runners.metrics_log import MetricsLog
from shoal.blocks.schedules import Budget

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")

SMALL_PPO = {"num_envs": 4, "unroll_length": 8, "num_minibatches": 2, "hidden_sizes": [8]}


def train_ppo(**options):
    common = {"steps": 200, "seeds": 3, "settings": SMALL_PPO, "eval_episodes": 5, "verbose": False}
    return experiment.train("ppo", "gymnax:CartPole-v1", **common | options)


def test_a_run_directory_holds_what_happened(tmp_path):
    runs = train_linear(seeds=2, first_seed=5, sweep={"weight": [0.1, 3]}, settings={"growth": 2})
    assert runs.path.parent.resolve() == tmp_path / "runs"
    table = pd.read_csv(runs.path / "runs.csv")
    assert list(table)[:6] == ["run", "seed", "status", "steps", "weight", "eval_return"]
    assert table.iloc[:, :5].to_numpy().tolist() == [
        [0, 5, "ok", 16, 0.1],
        [1, 6, "ok", 16, 0.1],
        [2, 5, "ok", 16, 3],
        [3, 6, "ok", 16, 3],
    ]
    # Four doublings, and an episode pays 16 times the weight.
    np.testing.assert_allclose(table["eval_return"], [25.6, 25.6, 768, 768], rtol=1e-6)
    rows = pd.read_csv(runs.path / "train.csv").query("run == 2")
    assert list(rows) == ["run", "step", "episodes", "return", "length", "loss", "progress"]
    assert rows[["step", "loss"]].to_numpy().tolist() == [[4, 6], [8, 12], [12, 24], [16, 48]]
    assert (runs.path / "eval.csv").read_text().splitlines()[::3] == [
        "run,step,episode,return,length,cut",
        "2,16,0,768.0,4,0",
    ]
    manifest = json.loads((runs.path / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["packages"]["jax"]) == (2, jax.__version__)
    assert manifest["settings"].items() >= {"growth": 2, "num_envs": 1, "env.length": 4}.items()
    assert min(manifest["timing"].values()) > 0
    assert Image.open(runs.path / "curves.png").width > 500


@pytest.mark.slow
def test_logging_and_evaluation_change_no_bit_of_training():
    plain = train_ppo(log_every=0)
    during = train_ppo(log_every=1, eval_every=50, eval_actions="sampled")
    after = train_ppo(log_every=70, eval_every=50, eval_actions="sampled", eval_when="after")
    final = "policies/group-0/step-192.rows-0-2.safetensors"
    for runs in (during, after):
        assert (runs.path / final).read_bytes() == (plain.path / final).read_bytes()
        assert runs.table["steps"].tolist() == [192] * 3
        assert runs.table["train_return"].equals(plain.table["train_return"])
    assert [sorted(set(r.training["step"])) for r in (plain, after)] == [[192], [96, 160, 192]]
    assert during.snapshots == [0, 64, 128, 160, 192]
    assert (during.path / "eval.csv").read_bytes() == (after.path / "eval.csv").read_bytes()
    assert during.evaluate(step="all").equals(during.evaluations)
    assert plain.evaluate().equals(plain.evaluations)


@pytest.mark.slow
def test_a_run_depends_on_its_seed_alone():
    many = train_ppo(sweep={"learning_rate": [2e-3, 1e30]})
    alone = train_ppo(seeds=1, first_seed=2, devices=1)
    assert many.table["status"].tolist() == ["ok"] * 3 + ["diverged"] * 3
    pd.testing.assert_frame_equal(*(r.training.drop(columns="run") for r in (many[[2]], alone)))
    assert many[[1]].training["loss"].tolist() != alone.training["loss"].tolist()


@pytest.mark.parametrize("cadence", [{}, {"log_every": 7, "eval_every": 9}])
def test_the_budget_is_rounded_down_at_any_cadence(cadence):
    runs = train_linear(steps=100, settings={"num_envs": 4, "unroll_length": 8}, **cadence)
    assert runs[0].steps == runs.training["step"].max() == runs.evaluations["step"].max() == 96


def test_kinds_of_setting_mix_in_one_sweep_and_traced_ones_share_a_trace():
    traces = []

    def make(spec, config):
        agent = linear_agent.make(spec, config)
        return agent._replace(
            step=lambda *given: traces.append(config.counts) or agent.step(*given)
        )

    agent = types.SimpleNamespace(Config=linear_agent.Config, Hypers=linear_agent.Hypers, make=make)
    sweep = {"env.scale": [1, 5], "counts": [False, True]}
    runs = train_linear(agent=agent, sweep=sweep, configs=[{"weight": 1}, {"weight": 2}])
    # The count adds 1 + 2 + 3 + 4 to an episode's actions.
    assert runs.table["eval_return"].tolist() == [16, 26, 80, 130, 32, 42, 160, 210]
    assert traces == [False, True]


def test_a_diverged_run_is_marked_and_never_best():
    configs = [{"weight": 3 / 16}, {"growth": 1e15}, {"weight": 5 / 16}]
    runs = train_linear(configs=configs, eval_every=4)
    assert runs.table["status"].tolist() == ["ok", "diverged", "ok"]
    assert runs.table["steps"].tolist() == [16, 12, 16]
    np.testing.assert_array_equal(runs.table["eval_return"], [3, math.nan, 5])
    assert runs.best().number == 2
    assert runs.ranking["configuration"].tolist() == [2, 0, 1]
    assert runs[[1]].evaluations["step"].tolist() == [0, 4, 8]
    with pytest.warns(UserWarning, match=r"Runs \[1\] diverged"):
        runs.policy()


def test_with_evaluation_off_runs_are_ranked_by_training_and_can_be_evaluated_later():
    runs = train_linear(sweep={"weight": [100, -100]}, eval_episodes=0)
    assert (runs.measure, runs.best().number, len(runs.evaluations)) == ("train_return", 0, 0)
    assert runs.evaluate().groupby("run")["return"].agg(["size", "mean"]).to_numpy().tolist() == [
        [128, 1600],
        [128, -1600],
    ]


def test_all_runs_face_the_episodes_of_the_evaluation_seed(monkeypatch):
    runs = train_linear(seeds=3, settings={"env.noise": 1}, eval_episodes=5, eval_seed=3)
    returns = runs.evaluations["return"].to_numpy().reshape(3, 5)
    assert len(set(returns[0])) == 5
    np.testing.assert_array_equal(returns, returns[[0, 0, 0]])
    assert not set(runs.evaluate(eval_seed=4)["return"]) & set(returns[0])
    monkeypatch.setattr(evaluators, "_EPISODES_PER_POLICY", 2)
    monkeypatch.setattr(evaluators, "_BATCH_BYTES", 1)
    pd.testing.assert_frame_equal(runs.evaluate(), runs.evaluations, atol=1e-5)


def test_episodes_keep_the_tasks_length_unless_they_are_cut_on_purpose(capsys):
    runs = train_linear(sweep={"env.length": [2, 3000]})
    assert runs.evaluations[["length", "cut"]].to_numpy().tolist() == [[2, 0], [3000, 0]]
    cut = train_linear(sweep={"env.length": [2, 3000]}, eval_max_steps=3, verbose=True)
    assert cut.evaluations[["return", "cut"]].to_numpy().tolist() == [[4, 0], [9, 1]]
    assert cut.manifest["eval_max_steps"] == 3
    assert "1 of 2 evaluation episodes were cut at 3 steps" in capsys.readouterr().out


def test_a_callback_and_tensorboard_get_each_runs_own_metrics():
    seen = []
    runs = train_linear(
        sweep={"weight": [1, 2]},
        settings={"env.length": 8, "growth": 2},
        callback=seen.extend,
        tensorboard=True,
    )
    second = [record for record in seen if record.run == 1]
    assert [record.step for record in second] == [4, 8, 12, 16, 16]
    times = runs[[1]].times.iloc[0][["wall_time", "steps_per_second"]].to_dict()
    assert second[0].metrics == {"episodes": 0, "loss": 4, "progress": 0} | times
    assert second[-1].metrics == {"eval_return": 32 * 64, "eval_length": 8}
    assert second[0].settings["weight"] == 2
    board = EventAccumulator(str(runs.path / "tensorboard" / "run-1,weight=2,seed=0")).Reload()
    (content,) = board.PluginTagToContent("hparams").values()
    hparams = HParamsPluginData.FromString(content).session_start_info.hparams
    assert (hparams["weight"].number_value, hparams["tag"].string_value) == (2, "plain")
    assert [(e.step, e.value) for e in board.Scalars("loss")] == [
        (4, 4),
        (8, 8),
        (12, 16),
        (16, 32),
    ]
    assert [e.step for e in board.Scalars("return")] == [8, 16]


def test_an_interrupted_run_keeps_its_logs_and_is_not_a_result():
    def interrupt(records):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_linear(callback=interrupt, out="out")
    runs = experiment.load("out")
    assert (runs[0].status, runs[0].steps, len(runs.training)) == ("running", 4, 1)
    with pytest.raises(experiment.InputError, match="none is best"):
        runs.best()


def test_an_agent_that_fails_to_trace_leaves_nothing_behind(tmp_path):
    def make(spec, config):
        return linear_agent.make(spec, config)._replace(step=lambda *_: 1 / 0)

    agent = types.SimpleNamespace(Config=linear_agent.Config, Hypers=linear_agent.Hypers, make=make)
    with pytest.raises(ZeroDivisionError):
        train_linear(agent=agent, out="out")
    assert not (tmp_path / "out").exists()


def metrics(episodes, returns):
    one = np.ones((1, len(episodes)))
    return {"episodes": episodes * one, "return": returns * one, "length": one, "finite": one > 0}


def test_a_row_weighs_iterations_by_their_episodes_and_has_a_gap_where_none_ended():
    log = MetricsLog([0], Budget(5, 10), 30)
    rows = log.add(metrics([1, 0], [10, math.nan])) + log.add(
        metrics([3, 0, 0], [2] + [math.nan] * 2)
    )
    assert [(row["step"], row["episodes"]) for row in rows] == [(30, 4), (50, 0)]
    np.testing.assert_array_equal([row["return"] for row in rows], [4, math.nan])


def test_logged_steps_do_not_overflow():
    rows = MetricsLog([0], Budget(3, 2**30), 1).add(metrics([1, 1, 1], [0, 0, 0]))
    assert rows[-1]["step"] == 3_221_225_472
