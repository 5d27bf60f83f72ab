"""The losses of AWR, REPPO and MuZero, and of the variants of ppo, dqn and td3, by hand."""

import dataclasses
import math
import types
from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

from shoal.agents import awr, dqn, experiment, muzero, ppo, reppo, td3
from shoal.blocks import actions, loops, networks, optimizers, replay, schedules, targets
from shoal.blocks.action_values import Means
from shoal.blocks.distributions import Categorical
from shoal.blocks.latent_model import Outcome
from shoal.blocks.types import ActorInput, Observation, Transition
from shoal.envs import toy

KEY, OBS = jax.random.key(0), Observation(jnp.zeros(1))


def test_reinforce_sums_a_whole_episodes_rewards_whatever_lambda_is():
    env = toy.constant(length=4, terminates=True)
    config = dataclasses.replace(ppo.REINFORCE, unroll_length=4, normalize_returns=False)
    agent = ppo.make(
        env.spec,
        config,
        loss=lambda policy, value, sample, _: {"loss": value, "target": sample.target},
    )
    trained = jax.jit(loops.whole_run(agent, env, config, 64))(
        KEY, ppo.Hypers(discount=0.5, gae_lambda=0.0)
    )
    assert trained.metrics["target"][0] == pytest.approx((1.875 + 1.75 + 1.5 + 1) / 4)


def test_dqn_reg_adds_a_tenth_of_the_value_taken_to_the_squared_error():
    def loss(q):
        step, choices = replay.NStep(OBS, 1, 1.0, 0.5, OBS), actions.Choices(toy.match().spec)
        networks = (lambda *_: Means(q)), (lambda *_: Means(jnp.array([2.0, 0, 6])))
        return (
            2
            * dqn.loss(jax.random.split(KEY), *networks, step, choices, dqn.DQN_REG, dqn.Hypers())[
                "loss"
            ]
        )

    got, gradient = jax.jit(jax.value_and_grad(loss))(jnp.array([9.0, 3, 0]))
    np.testing.assert_allclose([got, *gradient], [0.3 + (4 - 3) ** 2, 0, 0.1 - 2, 0], 1e-6)


def test_categorical_critics_learn_the_whole_distribution_that_has_the_lower_mean():
    # The means are 1.2 and 0.9. The lowest probability of each atom would be (0.1, 0.1, 0.3).
    logits_t, support = jnp.log(jnp.array([[0.1, 0.6, 0.3], [0.5, 0.1, 0.4]])), jnp.arange(3.0)

    def loss(logits):
        return td3.categorical_loss(logits, logits_t, replay.NStep((), (), 1.0, 0.5, ()), support)[
            "critic_loss"
        ]

    # The atoms move to 1, 1.5 and 2.
    np.testing.assert_allclose(
        1 / 3 - jax.jit(jax.grad(loss))(jnp.zeros((2, 3))), [[0, 0.55, 0.45]] * 2, atol=1e-6
    )


def test_fasttd3_keeps_an_episodes_scale_of_noise_and_acts_greedily_without_memory():
    env, hypers = toy.match("continuous"), td3.FASTTD3_HYPERS
    agent = td3.make(env.spec, dataclasses.replace(td3.FASTTD3, warmup_steps=0))
    params = agent.policy(jax.jit(agent.init)(KEY, hypers), hypers, schedules.Budget(1, 1).clock(0))
    act, keys = (
        jax.jit(jax.vmap(agent.actor.step, (0, None, None, None))),
        jax.random.split(KEY, 4000),
    )
    shares, _, _ = act(keys, params, jnp.float32(0.25), ActorInput(OBS, jnp.array(True)))
    assert scipy.stats.kstest(shares, "uniform").pvalue > 0.01
    shares, taken, _ = act(keys, params, jnp.float32(0.25), ActorInput(OBS, jnp.array(False)))
    assert set(shares.tolist()) == {0.25} and taken.std() == pytest.approx(0.25 * 0.4, rel=0.05)
    assert agent.eval_actor.init() == ()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "agent", ["fasttd3", "reppo", "mpo", "vmpo", "awr", "muzero", "spo", "crossq"]
)
def test_a_saved_policy_acts_exports_and_starts_another_run(agent):
    common = {"steps": 4096, "settings": {"env.actions": "continuous"}, "verbose": False}
    policy = experiment.train(agent, "toy:match", out="parent", **common)[0].policy()
    policy.export("policy.jax")
    exported = jax.export.deserialize(bytearray(Path("policy.jax").read_bytes()))
    obs = np.float32([[1.0]])
    np.testing.assert_allclose(exported.call(obs)[0], policy(obs[0]), atol=1e-4)
    child = experiment.train(agent, "toy:match", init_from="parent", eval_every=4096, **common)
    np.testing.assert_allclose(child[0].policy(step=0)(obs[0]), policy(obs[0]), atol=1e-4)


def test_simba_v2_keeps_its_features_and_after_a_step_its_weights_on_the_unit_sphere():
    torso = hk.without_apply_rng(hk.transform(lambda x: networks.simba_v2(x, 4, 2)))
    weights = jax.jit(jax.vmap(torso.init, (0, None)))(jax.random.split(KEY), jnp.ones(2))
    embed = jax.jit(jax.vmap(torso.apply, (0, None)))
    short, long = embed(weights, jnp.ones(2)), embed(weights, jnp.full(2, 5.0))
    np.testing.assert_allclose(jnp.square(short).mean(axis=1), 1, 1e-5)
    assert abs(short - long).max() > 0.1  # An input's length is not lost.
    sgd = optax.sgd(1.0)
    stepped, _ = optimizers.apply_gradients(
        sgd, jax.tree.map(jnp.ones_like, weights), weights, sgd.init(weights)
    )
    for name, layer in stepped.items():
        ((kind, x),) = layer.items()
        moved = np.asarray(weights[name][kind]) - 1
        expected = moved / np.linalg.norm(moved, axis=1, keepdims=True) if x.ndim == 3 else moved
        np.testing.assert_allclose(x, expected, atol=1e-6)


@pytest.mark.parametrize(("advantage", "weight"), [(2 * math.log(3), 3), (1e3, 20)])
def test_awr_clones_with_a_clipped_weight_that_gets_no_gradient(advantage, weight):
    def loss(logits, value, advantage):
        return awr.loss(
            Categorical(logits), value, 0, 3.0, advantage, awr.Hypers(advantage_temperature=2.0)
        )["loss"]

    grads = jax.jit(jax.grad(loss, (0, 1, 2)))(jnp.zeros(2), 1.0, advantage)
    np.testing.assert_allclose(np.hstack(grads), [-weight / 2, weight / 2, -2, 0], 1e-5)


def test_beyond_its_bound_reppos_actor_lowers_only_the_kl():
    grad = jax.grad(reppo.actor_loss, (0, 1, 2))
    assert grad(5.0, 1.0, 0.05, 0.5, 3.0, 0.1) == (-1, 0.5, 0)
    assert grad(5.0, 1.0, 0.2, 0.5, 3.0, 0.1) == (0, 0, 3)


def test_hl_gauss_is_a_gaussians_histogram_and_clips_its_target():
    support = jnp.linspace(-10.0, 10.0, 11)
    expected = np.diff(scipy.stats.norm(0.6, 1.5).cdf(np.linspace(-11, 11, 12)))
    np.testing.assert_allclose(targets.hl_gauss(0.6, support), expected, atol=1e-6)
    np.testing.assert_allclose(targets.hl_gauss(1e6, support), targets.hl_gauss(10.0, support))


@pytest.mark.parametrize(
    ("last", "discount", "values", "rewards", "policies"),
    [(False, 1, (6, 12, 18), (1, 2), 3), (True, 1, (6, 10), (1,), 1), (True, 0, (1,), (1,), 1)],
    ids=["no end", "a time limit", "a termination"],
)
def test_muzero_unrolls_to_an_episodes_end_and_values_the_state_after_a_time_limit(
    last, discount, values, rewards, policies
):
    """The model predicts zeros, so each loss shows its targets."""
    model = types.SimpleNamespace(
        represent=lambda *_: OBS,
        unroll=lambda *_: Outcome(Observation(jnp.zeros((2, 1))), jnp.zeros(2), jnp.zeros(2)),
        predict=lambda *_: (Categorical(jnp.zeros(2)), jnp.zeros(())),
    )
    ends, searches = jnp.array([last, False, False]), (jnp.array([[1.0, 0]] * 3), None)
    obs, discounts = Observation(jnp.zeros((3, 1))), jnp.array([discount, 1.0, 1.0])
    steps = Transition(
        obs, ends, jnp.zeros(3, int), jnp.arange(1.0, 4), discounts, ends, obs, searches
    )
    params, config = (
        muzero.PolicyParams((), None, 2.0, 1.0, 0.5, 0.1),
        muzero.Config(model_steps=2, n_step=1),
    )
    found = muzero.loss(
        model, params, steps, jnp.array([10.0, 20, 30]), config, muzero.Hypers(discount=0.5)
    )
    expected = {
        "value_loss": sum((x / 2) ** 2 / 2 for x in values),
        "reward_loss": sum(x**2 / 2 for x in rewards),
        "termination_loss": len(rewards) * math.log(2),
        "policy_loss": policies * math.log(2),
    }
    assert {name: 3 * float(found[name]) for name in expected} == pytest.approx(expected)
