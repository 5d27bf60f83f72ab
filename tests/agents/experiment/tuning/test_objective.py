import math

import jax
import pytest
from commands import LINEAR

from shoal import envs
from shoal.agents import experiment, ppo
from shoal.agents.experiment import InputError, Objective
from shoal.blocks import objectives

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Evaluation may take")]


def linear(**options):
    return Objective(**LINEAR | {"steps": 16, "seeds": 2, "eval_episodes": 1} | options)


@pytest.fixture(scope="module")
def objective():
    return linear(settings={"env.scale": 2})


def test_any_settings_mix_and_repeat_and_a_diverged_trial_ranks_last(objective):
    trials = objective([{"weight": "2"}, {"counts": True}, {"growth": 1e30}, {"weight": 2}, {}])
    # An episode pays twice 16 times the weight, and the count adds 1 + 2 + 3 + 4 to its actions.
    assert [trial.score for trial in trials] == [64, 52, -math.inf, 64, 32]
    assert [trial.status for trial in trials] == ["ok", "ok", "diverged", "ok", "ok"]
    assert (trials[0].settings, trials[0].scores, trials[0].steps) == ({"weight": 2}, (64, 64), 16)


def test_trials_go_on_from_where_each_stopped_and_nothing_more_is_compiled(compilations):
    objective = linear()
    early, lost = objective([{"growth": 2}, {"growth": 1e38, "weight": 9}], steps=7)
    assert compilations
    (later,) = objective([early], steps=12)
    compilations.clear()
    assert [(t.status, t.steps, t.score) for t in (early, later)] == [
        ("paused", 4, 32),
        ("paused", 12, 128),
    ]
    trials = objective([later, early.with_settings({"growth": 3}), {"growth": 2}, lost, early])
    assert [trial.score for trial in trials] == [256, 16 * 2 * 27, 256, -math.inf, 256]
    (slow,) = objective([{"growth": 0.5}], steps=4)
    assert objective([slow.with_agent_of(early), lost.with_agent_of(early)], 8)[0].score == 64
    assert objective([trials[0], later], steps=8) == [trials[0], later]
    assert not compilations


def test_both_objectives_score_the_runs_that_train_gives():
    settings = {"num_envs": 4, "unroll_length": 16, "hidden_sizes": (8,)}
    common = {"steps": 640, "seeds": 3, "settings": settings, "preset": "none", "eval_episodes": 4}
    runs = experiment.train("ppo", "CartPole-v1", **common, log_every=1, verbose=False)
    curves = runs.training.pivot(index="step", columns="run", values="return")
    env, config = envs.make("CartPole-v1"), ppo.Config(**settings)
    keys = jax.vmap(jax.random.key)(jax.numpy.arange(3))
    for measure, expected in (
        ("final", runs.table["eval_return"]),
        ("area", curves.ffill().mean()),
    ):
        on_host = Objective("ppo", "CartPole-v1", **common, measure=measure)
        (trial,) = on_host(on_host([{}], steps=200))
        assert trial.scores == pytest.approx(expected.tolist(), rel=1e-6)
    pure = objectives.objective(ppo.make(env.spec, config), env, config, 640, measure="area")
    assert pure(keys, ppo.Hypers()).tolist() == pytest.approx(trial.scores, rel=1e-3)


def test_trials_that_do_not_fit_together_train_in_waves():
    objective = linear(seeds=3, memory_limit="70KiB", settings={"growth": 2})
    trials = objective(objective([{"weight": weight} for weight in (1, 2, 3)], steps=8))
    assert [trial.scores for trial in trials] == [(256,) * 3, (512,) * 3, (768,) * 3]
    with pytest.raises(InputError, match="One run needs about"):
        linear(memory_limit=100)([{}])


@pytest.mark.parametrize(
    ("change", "steps", "message"),
    [
        ({"wieght": 1}, None, "Did you mean 'weight'"),
        ({"env.scale": 1}, None, "env.scale is both set and"),
        ({"counts": True}, None, "counts cannot change while a trial trains"),
        ({"env.length": 9}, None, "env.length cannot change"),
        ({}, 17, "at most 16"),
        ({}, 3, "less than one iteration"),
    ],
)
def test_a_mistake_is_refused_by_name(objective, change, steps, message):
    (trial,) = objective([{}], steps=4)
    with pytest.raises(InputError, match=message):
        objective([trial.with_settings(change)], steps)


def test_a_trial_goes_on_only_in_its_own_objective(objective):
    with pytest.raises(InputError, match="another objective"):
        linear(first_seed=5)(objective([{}], steps=4))
