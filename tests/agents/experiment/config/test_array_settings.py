"""Settings that are arrays or pytrees: an agent's hyperparameters, and an env's parameters."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import linear_agent
import numpy as np
import pandas as pd
import pytest
from commands import stop_at

from shoal import envs
from shoal.agents import experiment
from shoal.blocks import objectives, pbt, settings
from shoal.blocks.errors import InputError
from shoal.envs import toy, wrappers

START = {"a": np.zeros((2, 9)), "b": np.ones(())}
PLACES = np.arange(18.0).reshape(2, 9)


@settings.hypers
class Hypers(linear_agent.Hypers):
    parts: dict = settings.setting(START, "Their sum, with `a` weighted by place, is the weight.")


def make(spec, config):
    inner = linear_agent.make(spec, config)

    def init(key, hypers):
        weight = (hypers.parts["a"] * PLACES).sum() + hypers.parts["b"]
        return inner.init(key, dataclasses.replace(hypers, weight=weight))

    return inner._replace(init=init)


AGENT = types.SimpleNamespace(Config=linear_agent.Config, Hypers=Hypers, make=make)


def paying_the_action():
    """Its one step pays the action times gains[0, 1], plus the second offset."""

    def after(key, params, action, timestep):
        reward = action[0] * params["gains"][0, 1] + params["offsets"][1]
        return action, timestep._replace(reward=reward)

    env = wrappers.map_observation(toy.constant("continuous", length=1), jnp.ones_like)
    return wrappers.wrap(
        env,
        start=lambda key, params, timestep: (jnp.zeros(1), timestep),
        before=lambda key, params, memory, action: (action, action),
        after=after,
        params={"gains": np.ones((2, 2), np.float32), "offsets": (0.0, 0.0)},
    )._replace(score=None)


def one_at(row, column):
    return {"a": np.float64(PLACES[row, column] == PLACES), "b": 0.5}


COMMON = {"agent": AGENT, "env": paying_the_action, "eval_episodes": 1, "verbose": False}


def test_pytrees_and_vectors_are_swept_in_one_program_and_resumed():
    sweep = {"parts": [one_at(0, 2), one_at(1, 0)], "env.gains": "0x1x0x0,0x-10x0x0"}
    options = COMMON | {"steps": 8, "sweep": sweep, "settings": {"env.offsets": [7, 100]}}
    with pytest.raises(KeyboardInterrupt):
        experiment.train(**options, out="out", log_every=4, callback=stop_at(4))
    runs = experiment.resume("out", agent=AGENT, env=paying_the_action, verbose=False)
    assert len(runs.manifest["groups"]) == 1
    assert runs.table["eval_return"].tolist() == [102.5, 75, 109.5, 5]
    names = pd.read_csv("out/runs.csv")["parts"]
    assert (names.nunique(), names.str.len().max() < 20) == (2, True)
    assert runs[3].policy()(np.ones(1)) == 9.5
    assert runs[:1].evaluate(settings={"env.gains": [[0, 2], [0, 0]]})["return"].tolist() == [105]
    assert len(experiment.report(runs, resamples=2).scores) == 4


@pytest.mark.slow
def test_a_search_chooses_among_pytrees():
    space = {"parts": [one_at(0, 2), one_at(1, 0)]}
    found = experiment.search(**COMMON, steps=4, space=space, trials=2, retest_seeds=2)
    assert found.finalists["retest"].tolist() == [9.5, 2.5, 1]
    assert experiment.train(**found.train_arguments, verbose=False)[0].eval_return == 9.5


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("parts", {"a": np.zeros((9, 2)), "b": 1.0}, r"with the shapes \{'a': \(2, 9\), 'b': \(\)"),
        ("parts", {"a": np.zeros((2, 9))}, "with the shapes"),
        ("env.gains", "1x2", "has 2 numbers. It must be 4 numbers"),
    ],
)
def test_a_value_of_another_shape_is_refused(name, value, message):
    with pytest.raises(InputError, match=message):
        experiment.describe_training(
            agent=AGENT, env=paying_the_action, steps=4, settings={name: value}
        )


@pytest.mark.slow
def test_a_tuple_can_be_randomised_and_an_argument_of_the_same_name_is_always_stored():
    def with_offsets(offsets=(0.0, 1.0)):
        return envs.with_params(paying_the_action(), offsets=offsets)

    runs = experiment.train(**COMMON | {"env": with_offsets}, steps=4)
    assert runs[0].settings["env.offsets"] == (0, 1)
    assert "env.gains" not in runs[0].settings
    assert runs.evaluate(settings={"env.randomize": "offsets:5:5"})["return"].tolist() == [6]


def test_an_objective_tells_a_batch_of_arrays_from_one_array():
    env, config = paying_the_action(), linear_agent.Config()
    score = objectives.objective(make(env.spec, config), env, config, 4, eval_episodes=1)
    keys, both = jax.random.split(jax.random.key(0), 3), [one_at(0, 2), one_at(1, 0)]
    assert score(keys, Hypers(parts=both[0])).tolist() == [2.5] * 3
    stacked = {"a": np.stack([parts["a"] for parts in both]), "b": 0.5}
    assert score(keys, Hypers(parts=stacked)).tolist() == [[2.5] * 3, [9.5] * 3]
    assert score(keys, Hypers(parts=both[0], growth=[1, 2]))[:, 0].tolist() == [2.5, 5]
    for wrong in (np.zeros(9), 0.5):
        with pytest.raises(InputError, match="parts must have the shapes"):
            score(keys, Hypers(parts={"a": wrong, "b": 0.5}))


def test_pbt_moves_each_number_of_a_pytree_on_its_own():
    moved = pbt.perturb(jax.random.key(0), Hypers(), {"parts": pbt.Range(-5, 5)}, 0.1).parts
    assert set(moved["a"].ravel().tolist()) == {-1, 1}
    assert moved["b"] in (0, 2)
