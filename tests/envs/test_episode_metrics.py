"""Episode metrics, from each kind of env to logs, reports and searches."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import quick_for
from commands import resume_linear, run, stop_at, train_linear
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shoal import envs
from shoal.agents import experiment
from shoal.blocks import evaluation, rollout, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Actor
from shoal.envs import toy, wrappers

KEY = jax.random.key(0)
KINDS = "x,x:sum,x:mean,x:max,x:min"
# An episode's steps report 2, -1 and 5.
EXPECTED = {"x": 5, "x:sum": 6, "x:mean": 2, "x:max": 5, "x:min": -1}


def in_jax():
    def values(state, timestep):
        return {"x": jnp.array([0, 2, -1, 5])[state.time]}

    return wrappers.episode_metrics(toy.constant("continuous", length=3), KINDS, values)


class Reporting(gymnasium.Env):
    """Reuses its `info`, and has `won` only at an episode's end."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Box(0, 2, (1,))

    def reset(self, seed=None, options=None):
        self.time, self.info = 0, getattr(self, "info", {})
        self.info.clear()
        return np.ones(1, np.float32), self.info

    def step(self, action):
        self.time += 1
        self.info |= {"x": [0, 2, -1, 5][self.time]} | ({"high": 1} if action[0] > 0.1 else {})
        self.info |= {"place": np.zeros(2), "more": {"action": float(action[0])}, "word": "a"}
        self.info |= {"won": action[0] > 1} if self.time == 3 else {}
        return np.ones(1, np.float32), 1.0, self.time == 3, False, self.info


class WithNewDicts(Reporting):
    """A vector env that resets within a step would lose an `info` that is reused."""

    def step(self, action):
        *results, info = super().step(action)
        return *results, dict(info)


def vector(cls, mode=AutoresetMode.NEXT_STEP):
    return lambda num_envs=1: cls([WithNewDicts] * num_envs, autoreset_mode=mode)


SOURCES = {
    "jax": in_jax,
    "wrapped": lambda: wrappers.frame_stack(in_jax(), 2),
    "on_host": lambda: envs.on_host(in_jax()),
    "gymnasium": Reporting,
    "sync": vector(SyncVectorEnv),
    "async": vector(AsyncVectorEnv),
    "same_step": vector(AsyncVectorEnv, AutoresetMode.SAME_STEP),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("source", quick_for(["wrapped", "gymnasium"], SOURCES))
def test_each_reduction_reaches_both_logs_and_the_callback(source):
    seen = []
    runs = train_linear(
        env=SOURCES[source],
        episode_metrics=KINDS,
        settings={"unroll_length": 2},
        log_every=2,
        callback=seen.extend,
    )
    columns = {f"metric.{name}": value for name, value in EXPECTED.items()}
    ended = runs.training["episodes"] > 0
    assert ended.tolist() == [0, 1, 1, 0, 1, 1, 0, 1]
    assert runs.training[[*columns]][~ended].isna().all(axis=None)
    for table in (runs.training[ended], runs.evaluations, runs.evaluate()):
        assert table[[*columns]].drop_duplicates().to_dict("records") == [columns]
    assert "metric.x:sum" not in seen[0].metrics
    assert (seen[1].metrics["metric.x:sum"], seen[-1].metrics["eval_metric.x:sum"]) == (6, 6)


@pytest.mark.slow
def test_a_row_weighs_episodes_alike_through_a_resume():
    def counting():
        """Each episode has a random metric, and an iteration ends one or two of them."""

        def number(state, timestep):
            return {"draw": state.draw}

        return wrappers.episode_metrics(toy.constant("continuous", length=3), "draw", number)

    common = {"env": counting, "steps": 48, "seeds": 2}
    fine = train_linear(**common, log_every=4).training
    with pytest.raises(KeyboardInterrupt):
        train_linear(**common, log_every=24, out="out", callback=stop_at(24))
    coarse = resume_linear("out", env=counting).training
    assert {*fine["episodes"]} == {1, 2}
    halves = [fine["run"], (fine["step"] - 1) // 24]
    totals = (fine["metric.draw"] * fine["episodes"]).groupby(halves).sum()
    np.testing.assert_allclose(coarse["metric.draw"], totals / 8, rtol=1e-6)


@pytest.mark.slow
def test_a_search_and_a_report_can_go_by_a_metric(capsys):
    common = {"agent": "import:linear_agent", "env": Reporting, "steps": 8, "eval_episodes": 2}
    common |= {"episode_metrics": "won,more/*:sum", "verbose": False}
    found = experiment.search(
        **common,
        space={"weight": [0.25, 0.5, 1.5]},
        measure="-metric.more/action:sum",
        trials=4,
        finalists=1,
        retest_seeds=2,
    )
    assert found.settings == {"weight": 0.25}
    assert found.finalists["retest"].tolist() == [-0.75, -3]
    assert found.train_arguments["episode_metrics"] == "won,more/*:sum"

    runs = train_linear(**common, sweep={"weight": [0.5, 1.5]}, seeds=2, tensorboard=True)
    report = experiment.report(runs, measure="metric.won", resamples=20, out="report")
    assert report.scores["score"].tolist() == [0, 0, 1, 1]
    assert pd.read_csv("report/metrics.csv")["estimate"].tolist() == [1.5, 0, 4.5, 1]
    assert "metric.more/action:sum" in str(report)
    events = EventAccumulator(str(min((runs.path / "tensorboard").iterdir()))).Reload()
    assert events.Scalars("eval_metric.more/action:sum")[0].value == 1.5
    with pytest.raises(InputError, match=r"Did you mean 'metric\.won'"):
        experiment.report(runs, measure="metric.wonn")


@pytest.mark.slow
def test_a_metric_that_some_episodes_lack_is_no_score_and_no_divergence():
    runs = train_linear(env=Reporting, episode_metrics="high,high:sum", sweep={"weight": [0, 1]})
    assert runs.evaluations["metric.high:sum"].tolist() == [0, 3]
    with pytest.raises(InputError, match="1 of 2 episodes have no value"):
        experiment.report(runs, measure="metric.high")
    objective = experiment.Objective(
        "import:linear_agent",
        Reporting,
        steps=4,
        episode_metrics="high",
        measure="metric.high",
        eval_episodes=1,
    )
    with pytest.raises(InputError, match="no value"):
        objective([{"weight": 0}])


def not_a_scalar():
    return toy.constant("continuous")._replace(metrics=lambda state: {"place": jnp.zeros(2)})


@pytest.mark.parametrize(
    ("env", "names", "message"),
    [
        (Reporting, "place", r"'place' must be one number, but it is float64\[2\]"),
        (Reporting, "word", "it is a str"),
        (Reporting, "wonn", "Did you mean 'won'"),
        (Reporting, "won:total", "one of last, sum"),
        (Reporting, "won,,x", "needs a name"),
        (not_a_scalar, None, r"'place' must be one number, but it is float32\[2\]"),
        (in_jax, "y:max", "no episode metric 'y:max', only x, x:max"),
    ],
)
def test_a_bad_metric_is_refused_before_anything_is_written(env, names, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train_linear(env=env, episode_metrics=names, out="out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "metric", "expected"),
    [
        # gymnax's discount is 0 on the step that ends the episode, and otherwise 1.
        ("gymnax:CartPole-v1", "discount:sum", lambda e: e.lengths - 1),
        pytest.param("jumanji:Cleaner-v0", "num_dirty_tiles", None, marks=pytest.mark.exhaustive),
        pytest.param(
            "brax:reacher", "reward_*:sum", lambda e: e.returns, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_suites_own_numbers_are_found(name, metric, expected):
    env = wrappers.episode_metrics(envs.make(name), metric)
    idle = Actor(
        tuple, lambda key, params, memory, inputs: (memory, spaces.zeros(env.spec.action), ())
    )
    start, advance = evaluation.episode(env, idle)
    keys = evaluation.episode_keys(0, jnp.arange(2))
    episodes = jax.jit(functools.partial(evaluation.evaluate, env=env, actor=idle, max_steps=50))(
        keys, params=(), env_params=env.params
    )
    if expected:
        np.testing.assert_allclose(sum(episodes.metrics.values()), expected(episodes), rtol=1e-5)
    else:
        play, _ = advance(start(keys[0], env.params), ())
        dirty = (play.obs.features["grid"] == 0).sum()
        assert rollout.reported_metrics(env, play.env_state) == {metric: dirty}


@pytest.mark.exhaustive
def test_envpools_info_is_found_and_can_be_asked_for_after_training():
    flags = ["--agent=ppo", "--env=envpool:CartPole-v1", "--steps=2048", "--eval_episodes=4"]
    assert run("train", *flags, "--out=out") == 0
    assert run("evaluate", "out", "--episode_metrics=elapsed_step", "--out=new.csv") == 0
    table = pd.read_csv("new.csv")
    assert table["metric.elapsed_step"].tolist() == table["length"].tolist()
