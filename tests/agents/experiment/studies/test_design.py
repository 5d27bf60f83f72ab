"""Mistakes in a study are refused with their places, before anything is written."""

import re
from functools import partial
from pathlib import Path

import optax
import pytest
from commands import run
from studies import WEIGHTS, keys, task

from shoal.agents import experiment
from shoal.agents.experiment.studies import design, planning

TOY = 'agents = ["ppo"]\nenvs = ["toy:match"]\nsteps = 4096\ntrials = 2\n'


def planned(**given):
    return planning.plan(design.read(None, given), Path("out"), {}, False).record


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("trials", "trails", r"s.toml: Unknown key 'trails'. Did you mean 'trials'\?"),
        ("4096", "4,096", r"s.toml is not TOML: .*line 3.*no commas"),
        ("steps = 4096\n", "", r"Give steps = N at the top, or for env 1 \(toy:match\)"),
        ('["ppo"]', '"ppo"', "agents must be a list"),
        ('["ppo"]', "[]", "agents is empty"),
        ('"ppo"', '"ppo", "pqm"', r"s.toml, agent 2 \(pqm\): Unknown agent 'pqm'. Did you mean"),
        ("match", "matsh", r"s.toml, env 1 \(toy:matsh\): Unknown env .* Did you mean"),
        ('"ppo"', '"ppo", "td3"', r"agent 2 \(td3\) on env 1 .*td3 needs continuous .* Try ppo"),
        ('"ppo"', '"ppo", "ppo"', r"agent 2 \(ppo\): It has the name of agent 1"),
        ('"ppo"', '"ppo", {agent="ppo", name="b"}', "the very runs of ppo on toy:match"),
        ('"ppo"', '{name="a"}', r"agent 1 \(a\): It needs the name of an agent"),
        ('"ppo"', '{agent="ppo", steps=9}', "steps cannot be here. Put it in an entry of envs"),
        ('"ppo"', '{agent="ppo", eval_seed=9}', "eval_seed cannot be here"),
        ('"ppo"', '{agent="ppo", discount=0.9}', r"settings = \{discount = ...\}"),
        ('"ppo"', '{agent="ppo", settings={lr=1}}', "Did you mean 'learning_rate'"),
        ('"ppo"', '{agent="ppo", settings={env.actions="joint"}}', "would change the task"),
        ('"ppo"', '{agent="ppo", settings={initial_std=1}}', "no effect on any task"),
        ('"ppo"', '{agent="ppo", space={discount="log:1:0"}}', "The space discount=.* reversed"),
        ('"ppo"', '{agent="ppo", space={num_minibatches=[4, 7]}}', "has num_minibatches=7, which"),
        ('"ppo"', '"bc"', r"agent 1 \(bc\) on env 1 .*dataset"),
        ('"toy:match"', '{env="toy:match", held_out=true}', "Every task is held out"),
        ('"toy:match"', '{env="toy:match", held_out="no"}', "held_out must be true or false"),
        ('"toy:match"', '{env="toy:match", low=1}', "Give both, or neither"),
        ('"toy:match"', '{env="toy:match", low=1, high=1}', "low must be below high"),
        ('"toy:match"', '{env="toy:match", env_workers=2}', "env_workers is for a simulator"),
        ("trials = 2", "[slurm]\ntrials = 2", "slurm: trials cannot be here.* before any"),
        ("trials = 2", '[slurm]\ntime = "2h"', "time must be a whole number of minutes"),
        ("trials = 2", 'measure = "metric.wins"', "reports no metric.* episode_metrics"),
        ("trials = 2", 'split = "data"', "Give devices = N"),
        ("trials = 2", "eval_episodes = 0", "eval_episodes cannot be 0"),
        ("trials = 2", 'reference = "atari"', "s.toml, reference: .*not 'toy:match'"),
        ("trials = 2", "first_seed = 1_000_000", "first_seed = 1,000,000 must be .* at most"),
    ],
)
def test_a_mistake_is_refused_with_its_place(old, new, message, capsys):
    Path("s.toml").write_text(TOY.replace(old, new))
    assert run("study", "s.toml", "--out=out") == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("out").exists()


def test_all_mistakes_are_shown_at_once():
    with pytest.raises(experiment.InputError, match=r"(?s)3 mistakes.*env 2.*agent 1.*agent 2"):
        experiment.study(agents=["pop", "dqm"], envs=["toy:match", "toy:no"], steps=9, out="out")


def test_a_file_from_notepad_is_read_and_one_in_utf_16_is_refused():
    Path("s.toml").write_bytes(TOY.replace("\n", "\r\n").encode("utf-8-sig"))
    assert design.read("s.toml", {"trials": 5}).options.trials == 5
    Path("s.toml").write_bytes(TOY.encode("utf-16"))
    with pytest.raises(experiment.InputError, match="not UTF-8"):
        design.read("s.toml", {})


def test_a_directory_that_holds_something_else_is_left_alone():
    Path("out/report").mkdir(parents=True)
    with pytest.raises(experiment.InputError, match="already holds report"):
        experiment.study(out="out", **keys())


def test_candidates_are_the_same_on_every_task_and_only_untuned_runs_have_presets():
    ablation = {"agent": "ppo", "settings": {"entropy_cost": 0, "initial_std": 0.25}}
    envs = ["gymnax:Acrobot-v1", "gymnax:Pendulum-v1"]
    record = planned(agents=["ppo", ablation], envs=envs, steps=4096, trials=3)
    acrobot, pendulum, ablated, continuous = record.jobs
    assert acrobot.untuned == {"learning_rate": 3e-3, "entropy_cost": 0.003}
    assert pendulum.untuned == {}  # It has no preset.
    assert acrobot.candidates == pendulum.candidates
    assert len({row["learning_rate"] for row in acrobot.candidates}) == 3
    assert ablated.agent == "ppo (entropy_cost=0, initial_std=0.25)"
    # Discrete actions have no initial_std.
    assert ablated.candidates == [row | {"entropy_cost": 0} for row in acrobot.candidates]
    assert continuous.candidates == [row | {"initial_std": 0.25} for row in ablated.candidates]
    assert not {*record.seeds("tuning")} & {*record.seeds("final")}


def test_a_job_is_named_by_what_decides_its_results():
    def folder(**changes):
        return planned(**keys(**changes)).jobs[0].folder

    renamed = {"agents": [WEIGHTS | {"name": "../b"}], "envs": [task("c", 1.0, low=0, high=1)]}
    assert folder() == folder(**renamed, seeds=5, trials=2, memory_limit="1GiB", eval_when="after")
    others = [
        folder(steps=32),
        folder(envs=[task("up", 2)]),
        folder(eval_actions="sampled"),
        folder(search_seed=1),
        folder(agents=[WEIGHTS | {"settings": {"growth": 2}}]),
        folder(agents=[WEIGHTS | {"version": 2}]),
    ]
    assert len({folder(), *others}) == 7


def test_an_optimiser_for_all_agents_makes_other_jobs_and_its_arguments_are_its_code():
    given = {"agents": ["ppo"], "envs": ["toy:match"], "steps": 4096, "trials": 0}
    plain, slow, fast = (
        planned(**given, **more)
        for more in ({}, *({"optimizer": partial(optax.sgd, momentum=m)} for m in (0.1, 0.9)))
    )
    assert plain.jobs[0].folder != (folder := slow.jobs[0].folder)
    assert slow.saved["known"][folder]["code"] != fast.saved["known"][folder]["code"]


def test_a_variant_that_uses_more_settings_has_the_same_values_of_the_others():
    agents = ["dqn", {"agent": "dqn", "settings": {"prioritized": True}}]
    plain, more = planned(agents=agents, envs=["toy:match"], steps=4096, trials=2).jobs
    for row, longer in zip(plain.candidates, more.candidates, strict=True):
        assert dict(longer.items() - row.items()).keys() == {"prioritized", "priority_exponent"}
