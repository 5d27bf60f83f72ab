"""Starting from saved runs and policies, and evaluating them over a grid."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from cases import quick_for
from commands import LINEAR, LINEAR_FLAGS, SAVED, resume_linear, run, stop_at, train_linear

from shoal import envs
from shoal.agents import experiment
from shoal.agents.experiment.runners.device import DeviceWave
from shoal.agents.experiment.training import trainer
from shoal.blocks.errors import InputError

TINY = {"num_envs": 2, "unroll_length": 4, "hidden_sizes": "4"}
REPLAY = TINY | {"warmup_steps": 8, "replay_capacity": 64, "batch_size": 4}
AGENTS = {
    "ppo": TINY | {"num_minibatches": 1, "memory": "gru", "memory_size": 2},
    "sac": REPLAY,
    "td3": REPLAY,
    "c51": REPLAY,
    "r2d2": REPLAY | {"sequence_length": 2, "burn_in": 1, "memory_size": 2},
    "pqn": TINY | {"num_minibatches": 1},
    "alphazero": TINY | {"num_minibatches": 1, "num_simulations": 2},
}


def weights(runs, step=None):
    return runs.policy(step).params["weight"].tolist()


@pytest.fixture
def parents():
    """Two configurations of two seeds. Only the normalisers tell the seeds apart."""
    sweep, settings = {"weight": [2, 3]}, {"normalize_observations": True}
    env = "toy:counter"
    return train_linear(env=env, sweep=sweep, settings=settings, seeds=2, out="parents")


def child(init_from, **options):
    settings = {"normalize_observations": True, "growth": 2}
    defaults = {"env": "toy:counter", "steps": 8, "settings": settings, "eval_every": 8}
    return train_linear(init_from=init_from, **defaults | options)


def means(runs, step=None):
    return runs.policy(step).params["stats"]["draw"].mean.tolist()


def test_runs_start_from_their_own_seeds_or_from_one_parent_and_the_manifest_says_so(parents):
    by_seed = child(parents[2:], seeds=2)
    assert (weights(by_seed, 0), weights(by_seed)) == ([3, 3], [12, 12])
    assert means(by_seed, 0) == means(parents[2:]) != means(parents[2:])[::-1]
    recorded = by_seed.manifest["groups"][0]["inputs"]["parents"]
    assert [(x["run"], x["step"], x["takes"]) for x in recorded.values()] == [
        (2, 16, "agent"),
        (3, 16, "agent"),
    ]
    assert by_seed.manifest["init_from"] == f"{Path('parents').absolute()}#2,3"
    parents[1].policy().save("one.safetensors")
    for source in ("one.safetensors", "parents#1"):
        assert means(child(source, seeds=3, first_seed=7), 0) == means(parents[1:2]) * 3


@pytest.mark.slow
def test_a_resumed_run_needs_no_parent_but_one_that_has_not_begun_needs_the_same(parents):
    sweep = {"unroll_length": [2, 4]}
    for name, last in (("begun", 1), ("waiting", 0)):
        with pytest.raises(KeyboardInterrupt):
            child("parents#0", out=name, sweep=sweep, log_every=4, callback=stop_at(4, last))
    shutil.rmtree("parents")
    assert weights(resume_linear("begun", env=None)[1:]) == [8]
    train_linear(env="toy:counter", settings={"normalize_observations": True}, out="parents")
    with pytest.raises(InputError, match="init_from names has changed"):
        resume_linear("waiting", env=None)


@pytest.mark.slow
def test_a_parent_that_does_not_fit_is_refused_before_anything_is_written(parents):
    for source, options, message in (
        ("parents", {}, "several configurations"),
        ("parents#0,1", {"seeds": 3}, "has no seed 2"),
        ("parents#4", {}, "at most 3"),
        ("absent", {}, "does not exist"),
        ("parents#0", {"env": "toy:match"}, "was trained on"),
        ("parents#0", {"settings": {}}, "Give --set=normalize_observations=true"),
        (parents[0].policy(), {}, "save it first"),
    ):
        with pytest.raises(InputError, match=message):
            child(source, out="out", **options)
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_search_starts_every_trial_and_its_retest_from_the_parent():
    train_linear(settings={"weight": 5}, out="parent")
    options = {"steps": 4, "eval_episodes": 1, "trials": 2, "retest_seeds": 2, "verbose": False}
    found = experiment.search(**LINEAR, **options, init_from="parent", space={"growth": [2, 3]})
    assert found.policy().params["weight"].tolist() == [5 * found.settings["growth"]] * 2
    assert f"--init_from={Path('parent').absolute()}" in (found.path / "best.flags").read_text()


@pytest.mark.slow
def test_later_groups_start_alike_though_the_parent_has_gone_meanwhile():
    train_linear(settings={"weight": 5}, out="parent")

    def delete(records):
        shutil.rmtree("parent", ignore_errors=True)

    runs = train_linear(init_from="parent", sweep={"unroll_length": [2, 4]}, callback=delete)
    assert [one.policy().params["weight"] for one in runs] == [5, 5]


@pytest.mark.slow
def test_a_trial_that_does_not_fit_the_parent_is_invalid_and_the_search_goes_on():
    train_linear(out="parent")
    options = {"steps": 4, "eval_episodes": 1, "trials": 2, "retest_seeds": 2, "verbose": False}
    with pytest.warns(UserWarning, match="is invalid"):
        found = experiment.search(
            **LINEAR, **options, init_from="parent", space={"normalize_observations": [True, False]}
        )
    assert sorted(found.trials["status"]) == ["invalid", "ok"]


@pytest.mark.slow
def test_a_point_of_a_grid_may_be_none():
    def capped(cap=None):
        return envs.make("toy:constant", actions="continuous", length=cap or 9)

    runs = train_linear(env=capped, out="out")
    runs.evaluate(sweep={"env.cap": "none,2"}, out="out/grid.csv")
    scores = experiment.report("out", evaluations="grid.csv", resamples=2).scores
    assert dict(scores[["task", "score"]].to_numpy()) == {
        "python:capped (env.cap=None)": 9,
        "python:capped (env.cap=2)": 2,
    }


def first_state(**given):
    (layout,) = trainer.prepare(given, None, resume=False).layouts
    return next(DeviceWave(layout.program.compile(layout.placement), (0,), None).states())


@pytest.mark.slow
@pytest.mark.parametrize("agent", quick_for(["sac"], AGENTS))
def test_a_run_gives_all_its_networks_and_a_policy_gives_its_own_and_their_targets(agent):
    env = {"env": "gymnax:Pendulum-v1" if agent in ("sac", "td3") else "gymnax:CartPole-v1"}
    common = {"agent": agent, "steps": 64, "settings": AGENTS[agent], "preset": "none", **env}
    parent = experiment.train(**common, eval_episodes=4, eval_max_steps=20, out="parent")
    parent[0].policy().save("parent.safetensors")
    tuned = experiment.train(
        **common,
        init_from="parent",
        eval_episodes=4,
        eval_max_steps=20,
        eval_every=64,
        first_seed=1,
    )
    first = tuned.evaluations.query("step == 0")
    assert first["return"].tolist() == parent.evaluations["return"].tolist()

    common["first_seed"] = 1
    fresh, whole = first_state(**common), first_state(**common, init_from="parent")
    part = first_state(**common, init_from="parent.safetensors")
    policy = [x.tobytes() for x in jax.tree.leaves(parent[0].policy().params.weights)]
    for name in (name for name in fresh if name.startswith("agent/")):
        changed = [not np.array_equal(state[name], fresh[name]) for state in (whole, part)]
        if {"buffer", "opt_state"} & {*name.split("/")}:
            assert changed == [False, False], name
        elif name.endswith("/w"):
            is_critics = "critics" in name or (agent == "sac" and "target" in name)
            assert changed == [True, not is_critics], name
            assert is_critics or part[name].tobytes() in policy, name
        elif name.endswith("log_scale"):
            assert changed == [True, False]


@pytest.mark.exhaustive
@pytest.mark.parametrize("change", [{"hidden_sizes": "5"}, {"activation": "relu"}])
def test_a_parent_with_another_network_is_refused_even_if_its_shapes_fit(change):
    common = {"agent": "ppo", "env": "toy:match", "steps": 8, "eval_episodes": 0}
    experiment.train(**common, settings=AGENTS["ppo"], out="parent")
    with pytest.raises(InputError, match=f"Give --set={next(iter(change))}="):
        experiment.describe_training(**common, settings=AGENTS["ppo"] | change, init_from="parent")


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"split": "data"}, {"host": True}])
def test_parents_and_children_may_be_split_over_devices_or_be_on_the_host(options):
    env = envs.make("toy:counter")
    env = envs.on_host(env) if options.pop("host", False) else env
    common = {"agent": "dqn", "env": env, "steps": 32, "settings": REPLAY, "seeds": 2, **options}
    parent = experiment.train(**common, eval_episodes=0)
    tuned = experiment.train(**common, init_from=parent, eval_every=32, eval_episodes=0)
    np.testing.assert_equal(
        *jax.device_get((tuned.policy(0).params.weights, parent.policy().params.weights))
    )


def test_a_run_of_the_first_release_can_be_a_parent():
    path = SAVED / "version-1" / "policy.safetensors"
    saved = experiment.load_policy(path)
    description = saved._parts[0].spec.describe(0, 0)
    names = (
        "hidden_sizes",
        "activation",
        "layer_norm",
        "normalize_observations",
        "normalize_rewards",
    )
    settings = {name: description["settings"][name] for name in names}
    plan = experiment.describe_training(
        agent=description["agent"],
        env=description["env"],
        steps=10_000,
        init_from=path,
        settings=settings,
    )
    assert "only its policy" in " ".join(plan.split())


@pytest.mark.slow
def test_a_grid_is_evaluated_by_one_program_and_each_point_is_a_task_of_a_report(
    compilations, capsys
):
    settings = {"env.actions": "continuous"}
    runs = train_linear(env="toy:constant", settings=settings, seeds=2, out="out")
    compilations.clear()
    flags = [LINEAR_FLAGS[0], "--sweep=env.reward=2,-3", "--sweep=env.length=1,5"]
    assert run("evaluate", "out", *flags, "--out=out/grid.csv") == 0
    assert len(compilations) <= 1
    table = pd.read_csv("out/grid.csv")
    assert table["return"].tolist() == [2, 10, -3, -15] * 2
    assert (table["return"] == table["env.reward"] * table["env.length"]).all()
    assert "env.length" in capsys.readouterr().out
    scores = experiment.report("out", evaluations="grid.csv", resamples=2).scores
    assert scores.groupby("task", sort=False)["score"].mean().tolist() == [2, 10, -3, -15]
    sweep = {"env.action_repeat": [1, 2], "env.reward": [2, 3]}
    for policy in (runs[0].policy(), "random"):
        alone = experiment.evaluate(policy, like=runs, settings={"env.length": 4}, sweep=sweep)
        assert alone[["length", "return"]].to_numpy().tolist() == [[4, 8], [4, 12], [2, 8], [2, 12]]
    for wrong in ("--sweep=weight=1,2", "--sweep=env.reward=1,1"):
        assert run("evaluate", "out", LINEAR_FLAGS[0], wrong) == 2
