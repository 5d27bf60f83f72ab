"""The offline agents, and datasets in training."""

import math
from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import quick_for
from commands import run, stop_at

from shoal import envs
from shoal.agents import awr, bc, dqn, experiment, iql, muzero, r2d2, td3, td3_bc
from shoal.agents.experiment.config import registry
from shoal.agents.experiment.training import trainer
from shoal.blocks import (
    distributions,
    evaluation,
    loops,
    networks,
    normalization,
    offline,
    replay,
    spaces,
)
from shoal.blocks.errors import InputError
from shoal.envs import toy

KEY = jax.random.key(0)
SMALL = {"hidden_sizes": (16,), "batch_size": 64, "learning_rate": 0.01}


def step(reward=1.0, discount=1.0, last=False):
    blank = spaces.zeros(spaces.transition(toy.constant().spec))
    return blank._replace(reward=reward, discount=discount, last=last)


def test_cloning_minimises_the_negative_log_likelihood():
    policy = distributions.Categorical(jnp.log(jnp.array([0.25, 0.75])))
    assert bc.loss(policy, jnp.array(0))["loss"] == pytest.approx(math.log(4))


@pytest.mark.parametrize(
    ("value", "value_slope", "weight"),
    [(1.0, -0.7, math.exp(2)), (3.0, 0.3, math.exp(-2)), (-8.0, -7, 100)],
)
def test_iql_fits_an_expectile_of_the_lower_target_and_clones_by_advantage(
    value, value_slope, weight
):
    outputs = iql.Outputs(jnp.array([0.0, 7.0]), jnp.array([5.0, 2.0]), value, 8.0, -1.0)
    hypers = iql.Hypers(discount=0.5, inverse_temperature=2.0)
    slopes = jax.grad(lambda outputs: iql.loss(outputs, step(), hypers)["loss"])(outputs)
    # The critics' target is 1 + 0.5 * 8.
    expected = [-5, 2, 0, 0, value_slope, 0, -weight]
    np.testing.assert_allclose(np.hstack(slopes), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("transition", "target"),
    [(step(), 1 + 0.5 * (4 - 2)), (step(last=True), 1 + 0.5 * 4), (step(1.0, 0.0, True), 1)],
)
def test_rebracs_target_has_no_penalty_for_an_action_of_the_next_episode(transition, target):
    hypers = td3_bc.Hypers(discount=0.5, critic_cloning_cost=0.25)
    metrics = td3_bc.loss(jnp.zeros(2), jnp.array([6.0, 4.0]), 8.0, transition, hypers)
    assert metrics["critic_loss"] == target**2


@pytest.mark.parametrize(
    ("penalty", "loss", "slopes"),
    [
        ("td3_bc", 2.5 - 2.5, [[-0.625, 0], [-0.625, 0]]),  # The first critic's mean |Q| is 2.
        ("rebrac", 0.5 * 5 + 0.5, [[-0.25, 0], [0, -0.25]]),  # The lower values are 1 and -3.
    ],
)
def test_the_actors_values_are_normalised_by_a_constant(penalty, loss, slopes):
    q, errors = jnp.array([[1.0, 9.0], [3.0, -3.0]]), jnp.array([[1.0, 3.0], [0.0, 0.0]])
    hypers = td3_bc.Hypers(actor_cloning_cost=0.5)
    found = jax.value_and_grad(td3_bc.actor_loss)(q, errors, hypers, penalty)
    assert found[0] == pytest.approx(loss, abs=1e-6)
    np.testing.assert_allclose(found[1], slopes, atol=1e-6)


def matching(actions, size=600):
    """Uniformly random actions in `toy.match`."""
    rng = np.random.default_rng(0)
    side = rng.choice([-1.0, 1.0], size)
    action = rng.uniform(0, 2, size) if actions == "continuous" else rng.integers(3, size=size)
    arrays = {"observations": side, "next_observations": side, "terminated": np.ones(size, bool)}
    return arrays | {"actions": action, "rewards": 1 - abs(action - 1 - side)}


def normalized(obs, action):
    x = hk.BatchNorm(True, True, 0.9)(obs.features, networks.is_training())
    return networks.dropout(networks.mlp((x, action), (32,), "relu"), 0.01)


def trained(name, env, arrays, network=None, **settings):
    rule = registry.rule(name)
    config, hypers = rule.split(SMALL | settings)
    agent = rule.build(env.spec, config, network=network)

    @jax.jit
    def train(dataset):
        _, params, metrics = loops.whole_run(agent, dataset, config, 1500)(KEY, hypers)
        keys = evaluation.episode_keys(0, jnp.arange(64))
        return metrics, evaluation.evaluate(keys, env, agent.eval_actor, params, env.params, 9)

    metrics, episodes = train(experiment.load_dataset(arrays, env.spec))
    return metrics, episodes.returns.mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "actions", "network"),
    quick_for(
        ["iql-discrete", "rebrac-continuous"],
        [
            "iql-discrete",
            "iql-continuous",
            "td3_bc-continuous",
            "rebrac-continuous",
            "iql-continuous-own",
            "rebrac-continuous-own",
        ],
        lambda case: (*case.split("-")[:2], normalized if case.endswith("own") else None),
    ),
)
def test_it_does_better_than_the_random_policy_that_made_its_data(name, actions, network):
    # Random actions return 0. IQL's weighted mean of continuous ones returns about 1 - 1 / beta.
    assert trained(name, toy.match(actions), matching(actions), network)[1] > 0.6


@pytest.mark.exhaustive
@pytest.mark.parametrize("network", [None, normalized])
def test_cloning_takes_the_mean_action_whatever_it_pays(network):
    arrays = matching("continuous")
    arrays["actions"] = 1 - arrays["observations"] * np.resize([0.25, 0.75], 600)
    assert trained("bc", toy.match("continuous"), arrays, network)[1] == pytest.approx(
        -0.5, abs=0.05
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["iql", "td3_bc", "rebrac"])
@pytest.mark.parametrize(("terminated", "value"), [(False, 4), (True, 2)])
def test_values_bootstrap_through_a_time_limit_and_not_through_a_termination(
    name, terminated, value
):
    arrays = matching("continuous") | {"rewards": np.full(600, 2), "truncated": np.ones(600)}
    arrays["terminated"] = np.full(600, terminated)
    metrics, _ = trained(name, toy.match("continuous"), arrays, discount=0.5, polyak_rate=0.05)
    assert metrics["value"][-1] == pytest.approx(value, abs=0.1)


@pytest.mark.slow
def test_a_sweep_on_a_dataset_resumes_exactly_from_the_same_data_wherever_it_is(capsys):
    np.savez("data.npz", **matching("discrete"))
    options = {"agent": "iql", "env": "toy:match", "dataset": "data.npz", "steps": 600, "seeds": 2}
    options |= {"settings": SMALL, "sweep": {"inverse_temperature": [0, 3]}, "eval_every": 300}
    whole = experiment.train(**options, eval_episodes=16)
    assert "600 transitions" in " ".join(capsys.readouterr().out.split())
    assert whole.table["eval_return"].tolist()[2:] == [1, 1]
    with pytest.raises(KeyboardInterrupt):
        experiment.train(**options, eval_episodes=16, out="out", callback=stop_at(200))
    Path("data.npz").rename("moved.npz")
    np.savez("data.npz", **matching("discrete", 599))
    assert run("train", "--out=out", "--resume") == 2
    assert "began with other data" in capsys.readouterr().err
    assert run("train", "--out=out", "--resume", "--dataset=moved.npz") == 0
    for log in ("training", "evaluations"):
        pd.testing.assert_frame_equal(getattr(experiment.load("out"), log), getattr(whole, log))


def test_one_copy_of_the_data_serves_all_runs():
    def peak(size, seeds):
        given = {"agent": "bc", "env": "toy:match", "steps": 1, "seeds": seeds, "devices": 1}
        job = trainer.prepare(given | {"dataset": matching("discrete", size)}, None, False)
        return job.layouts[0].peak, job.layouts[0].footprint

    (small, footprint), (large, same) = peak(1000, 50), peak(11_000, 50)
    # A step has two observations, two actions, a reward and a discount of 4 bytes, and two flags.
    assert (large - small, same) == (10_000 * 26, footprint)


@pytest.mark.exhaustive
def test_offline_runs_can_be_searched_split_over_devices_and_fine_tuned_online():
    env = envs.on_host(toy.match("continuous"))
    common = {"env": env, "dataset": matching("continuous"), "eval_episodes": 8}
    settings = {"hidden_sizes": (16,), "batch_size": 64}
    found = experiment.search(
        "td3_bc",
        **common,
        steps=600,
        settings=settings,
        space={"learning_rate": [0, 0.01]},
        trials=2,
        retest_seeds=2,
        split="data",
    )
    assert found.settings["learning_rate"] == 0.01
    parent = experiment.load(found.path / "retest")[0]
    tuned = experiment.train(
        "td3", **common, steps=2000, settings=settings, init_from=parent, eval_every=2000
    )
    assert tuned.manifest["groups"][0]["inputs"]["parents"]["0"]["takes"] == "agent"
    assert tuned.evaluations.query("step == 0")["return"].mean() > 0.6


def test_a_dataset_fills_replay_with_each_envs_steps_in_order():
    arrays = {"observations": np.arange(9.0), "next_observations": np.arange(1.0, 10)}
    arrays |= {"actions": np.zeros(9), "rewards": np.arange(9), "terminated": np.zeros(9)}
    spec = toy.match().spec
    dataset, sizes = experiment.load_dataset(arrays, spec), {"num_envs": 2, "replay_capacity": 16}
    for module, more in ((dqn, {}), (r2d2, {"sequence_length": 2, "burn_in": 0})):
        agent = module.make(spec, module.Config(**sizes, **more))
        fill = jax.jit(
            lambda a=agent, m=module: offline.fill_replay(
                a, a.init(KEY, h := m.Hypers()), dataset, h
            )
        )
        buffer = fill().buffer
        assert buffer.size == 8
        assert buffer.contents.arrays.reward[:4].T.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert buffer.contents.arrays.last[:4].T.tolist() == [[0, 0, 0, 1]] * 2


@pytest.mark.parametrize(
    ("module", "settings", "read", "expected"),
    [  # The discounted sums of each env's rewards, 4 and 6, are 4 and 8 at a discount of 0.5.
        (dqn, {"head": "categorical"}, lambda s: s.return_stats.online, 16),
        (dqn, {}, lambda s: normalization.reward_scale(s.reward_stats), 26**0.5),
        (td3, {"critic_atoms": 3}, lambda s: s.return_stats.online, 16),
        (awr, {"n_step": 1}, lambda s: normalization.return_scale(s.return_stats), 40**0.5),
        (
            muzero,
            {},
            lambda s: [*map(normalization.return_scale, s.return_stats)],
            (40**0.5, 26**0.5),
        ),
    ],
)
def test_a_datasets_rewards_set_the_scale_of_values(module, settings, read, expected):
    spec = toy.match(actions="continuous" if module is td3 else "discrete").spec
    steps = jax.tree.map(lambda x: np.stack([x] * 4), spaces.zeros(spaces.transition(spec)))
    dataset = steps._replace(reward=np.float32([4, 6, 4, 6]), discount=np.ones(4, np.float32))
    agent = module.make(spec, module.Config(num_envs=2, replay_capacity=32, **settings))
    h = module.Hypers(discount=0.5)
    scale = jax.jit(lambda: read(offline.fill_replay(agent, agent.init(KEY, h), dataset, h)))
    np.testing.assert_allclose(scale(), expected, rtol=1e-5)


@pytest.mark.slow
def test_an_online_agent_learns_from_the_dataset_what_it_would_never_try():
    """In the env every action pays 1. Only the dataset says that action 2 pays more."""
    arrays = matching("discrete") | dict.fromkeys(
        ("observations", "next_observations"), np.ones(600)
    )
    arrays["rewards"] = 1 + 4 * (arrays["actions"] == 2)
    settings = SMALL | {
        "num_envs": 1,
        "warmup_steps": 0,
        "num_updates": 50,
        "epsilon_start": 0,
        "epsilon_end": 0,
    }
    settings |= {"env.terminates": True, "env.length": 1}
    runs = experiment.train(
        "dqn", "toy:constant", steps=8, dataset=arrays, settings=settings, eval_episodes=0
    )
    np.testing.assert_allclose(
        runs[0].policy().predict(np.ones(1))["q_values"], [1, 1, 5], atol=0.4
    )


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        ("bc", {"dataset": None}, "needs a dataset"),
        ("ppo", {}, "for an offline agent, or for one with replay"),
        ("dqn", {"settings": {"replay_capacity": 512}}, "600 transitions.* replay_capacity = 512"),
        ("rebrac", {}, "Try bc or iql"),
        ("bc", {"memory_limit": "10KB"}, "The dataset takes"),
    ],
)
def test_an_agent_and_a_dataset_that_do_not_go_together_are_refused(agent, options, message):
    given = {"agent": agent, "env": "toy:match", "steps": 4096, "dataset": matching("discrete")}
    with pytest.raises(InputError, match=message):
        experiment.describe_training(**given | options)


@pytest.mark.exhaustive
def test_recorded_atari_has_clipped_rewards_and_fills_a_replay_that_stores_frames_once(
    each_platform,
):
    name, options = "envpool:MsPacman-v5", {"eval_episodes": 2, "eval_max_steps": 120}
    played = experiment.evaluate("random", name, trajectories="data.npz", **options)
    spec = envs.make(name).spec
    dataset = experiment.load_dataset("data.npz", spec)
    assert 10 * dataset.reward.sum() == played["return"].sum() > 0  # A pellet scores 10.
    config = dqn.Config(num_envs=3, replay_capacity=1200, prioritized=True, hidden_sizes=(4,))
    agent = dqn.make(spec, config)
    h = dqn.Hypers()
    state = jax.jit(lambda data: offline.fill_replay(agent, agent.init(KEY, h), data, h))(dataset)
    buffer = replay.n_step(spaces.transition(spec), 1200, 3, n=1, prioritized=True, frame_stack=4)
    items, slots, _ = buffer.sample(KEY, state.buffer, 200, 1.0)
    rows = slots % 3 * 80 + slots // 3
    assert state.buffer.size == 240
    for got, wanted in ((items.obs, dataset.obs), (items.next_obs, dataset.next_obs)):
        np.testing.assert_array_equal(got.features, wanted.features[rows])
