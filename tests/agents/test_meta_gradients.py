"""Derivatives of whole runs by their hyperparameters, against finite differences."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest
from dm_env import specs

from shoal import envs
from shoal.agents.experiment.config import registry
from shoal.blocks import loops, objectives, rollout, schedules
from shoal.envs import toy

KEY = jax.random.key(0)
SMALL = {"num_envs": 4, "unroll_length": 4, "hidden_sizes": (4,), "num_minibatches": 2}
SMALL |= {"num_epochs": 1, "warmup_steps": 16, "replay_capacity": 64, "batch_size": 8}
SMALL |= {"num_updates": 2, "target_period": 16, "polyak_rate": 0.5, "n_step": 2}
SMALL |= {"sequence_length": 2, "burn_in": 1, "memory_size": 4, "num_simulations": 2}
SMALL |= {"activation": "tanh", "learning_rate": 0.02, "discount": 0.8, "max_grad_norm": jnp.inf}


def build(name, env, optimizer=None, **settings):
    rule = registry.rule(name)
    config, hypers = rule.split(SMALL | settings)
    return rule.build(env.spec, config, env, optimizer=optimizer), config, hypers


def check(score, hypers, names, derivative, size=2e-3):
    def shifted(shifts):
        moved = {name: getattr(hypers, name) + x for name, x in zip(names, shifts, strict=True)}
        return (score(dataclasses.replace(hypers, **moved)),) * 2

    both = jax.jit(derivative(shifted, has_aux=True))
    for slope, step in zip(both(jnp.zeros(len(names)))[0], size * jnp.eye(len(names)), strict=True):
        expected = float(both(step)[1] - both(-step)[1]) / (2 * size)
        assert abs(expected) > 1e-3
        assert slope == pytest.approx(expected, rel=0.02, abs=1e-4)


def whole_run(name, env, **settings):
    agent, config, hypers = build(name, env, **settings)
    train = loops.whole_run(agent, env, config, 96)
    return lambda hypers: train(KEY, hypers).metrics["value"][-1], hypers


@pytest.mark.slow
def test_ppos_gradient_passes_through_its_targets_and_through_the_env():
    score, hypers = whole_run("ppo", envs.make("gymnax:Pendulum-v1"))
    check(score, hypers, ["discount", "gae_lambda"], jax.grad)


@pytest.mark.exhaustive
def test_reverse_mode_passes_costly_resets_prioritised_replay_and_evaluation(each_platform):
    env = envs.make("gymnax:Pendulum-v1", max_steps_in_episode=3)._replace(costly_reset=True)
    agent, config, hypers = build("sac", env, optimizer=optax.sgd, learning_rate=3e-3)
    score = objectives.objective(agent, env, config, 96, eval_episodes=2)
    check(lambda hypers: score(KEY[None], hypers)[0], hypers, ["learning_rate"], jax.grad)
    score, hypers = whole_run("dqn", toy.counter(), optimizer=optax.sgd, prioritized=True)
    assert abs(jax.jit(jax.grad(score))(hypers).discount) > 1e-3


@pytest.mark.exhaustive
def test_an_agents_step_is_differentiable_in_a_users_own_loop():
    env = toy.counter()
    agent, _, hypers = build("ppo", env)
    collector, clock = rollout.collector(env, agent.actor, 4, 4), schedules.Budget(9, 16).clock(0)
    start = agent.init(KEY, hypers)
    _, steps, _ = collector.step(KEY, collector.init(KEY, env.params), start.params)

    def score(hypers):
        def step(state, _):
            return agent.step(KEY, state, steps, hypers, clock)

        return jax.lax.scan(step, start, length=6)[1]["value_loss"][-1]

    check(score, hypers, ["discount", "gae_lambda"], jax.grad)


# Reverse mode cannot pass the loops of a tree search.
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "actions", "settings", "names", "derivative"),
    [
        ("impala", "discrete", {"vtrace_lambda": 0.5}, ["discount", "vtrace_lambda"], jax.grad),
        ("pqn", "discrete", {}, ["discount", "q_lambda"], jax.grad),
        ("alphazero", "discrete", {}, ["discount", "td_lambda"], jax.jacfwd),
        (
            "dqn",
            "discrete",
            {"munchausen": True, "munchausen_temperature": 0.5, "epsilon_end": 1.0},
            ["discount", "munchausen_scale"],
            jax.grad,
        ),
        ("c51", "one", {"num_atoms": 5}, ["discount"], jax.grad),
        ("qrdqn", "one", {"quantile_delta": 5.0}, ["discount"], jax.grad),
        ("r2d2", "one", {"prioritized": False}, ["discount"], jax.grad),
        ("sac", "continuous", {}, ["discount", "temperature"], jax.grad),
        ("td3", "continuous", {}, ["discount", "polyak_rate"], jax.jacfwd),
    ],
)
def test_every_rule_has_the_derivatives_of_its_results(name, actions, settings, names, derivative):
    env = toy.counter("discrete" if actions == "one" else actions)
    if actions == "one":  # A greedy choice between near ties would make the results jump.
        env = env._replace(spec=env.spec._replace(action=specs.DiscreteArray(1)))
    # Undoing r2d2's value rescaling loses digits in float32, which swamps a small difference.
    size = 0.03 if name == "r2d2" else 2e-3
    # Adam would nearly hide the size of the targets.
    check(*whole_run(name, env, optimizer=optax.sgd, **settings), names, derivative, size)
