import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal import envs
from shoal.agents import alphazero, experiment
from shoal.blocks import loops
from shoal.blocks.distributions import Categorical
from shoal.blocks.errors import InputError
from shoal.blocks.types import ActorInput
from shoal.envs import toy


def test_the_loss_is_the_divergence_from_the_search_and_ignores_illegal_actions():
    def loss(logits):
        prior = Categorical(logits, jnp.array([True, True, False]))
        search = jnp.array([0.5, 0.5, 0.0])
        return alphazero.loss(prior, jnp.array(1.0), search, jnp.array(3.0), alphazero.Hypers())[
            "loss"
        ]

    got, gradient = jax.value_and_grad(loss)(jnp.array([0, np.log(3), 5]))
    # (ln(0.5 / 0.25) + ln(0.5 / 0.75)) / 2, and 2^2 / 2.
    np.testing.assert_allclose(got, 0.1438 + 2, atol=1e-4)
    np.testing.assert_allclose(gradient, [-0.25, 0.25, 0], atol=1e-6)


def test_a_prior_temperature_flattens_the_searchs_prior_and_not_the_prediction():
    env, hypers, key = toy.constant(), alphazero.Hypers(), jax.random.key(0)
    agent = alphazero.make(
        env.spec,
        alphazero.Config(prior_temperature=2.0, num_simulations=3),
        env_step=env.step,
        network=lambda obs, _: (
            jnp.log(jnp.array([1.0, 4, 25])),
            hk.get_parameter("v", (), init=jnp.zeros),
        ),
    )
    params = agent.policy(agent.init(key, hypers), hypers, None)
    state, timestep = env.init(key, env.params)
    inputs = ActorInput(timestep.observation, jnp.array(True), state)
    _, _, (probs, _) = jax.jit(agent.actor.step)(key, params, (), inputs)  # All actions pay alike.
    np.testing.assert_allclose(probs, np.array([1, 2, 5]) / 8, atol=1e-5)
    np.testing.assert_allclose(
        agent.predict(params, (), inputs)["probabilities"], np.array([1, 4, 25]) / 30, atol=1e-5
    )


@pytest.mark.slow
def test_evaluation_searches_then_and_later_and_a_policy_is_the_prior():
    small = {"num_envs": 4, "unroll_length": 4, "num_simulations": 4, "hidden_sizes": 8}
    runs = experiment.train(
        "alphazero",
        "toy:match",
        steps=3200,
        seeds=2,
        settings=small,
        sweep={"learning_rate": [0, 0.01]},
        verbose=False,
    )
    # A search finds the best action however little the network has learned.
    assert set(runs.evaluations["return"]) == set(runs.evaluate()["return"]) == {1}
    sides = [runs.policy()(jnp.array([side])).tolist() for side in (-1.0, 1.0)]
    chosen = list(zip(*sides, strict=True))
    assert chosen[2:] == [(0, 2)] * 2 != chosen[:2]


def test_it_needs_an_env_that_it_can_step():
    env, config = toy.match(), alphazero.Config()
    with pytest.raises(InputError, match="Use an env in JAX"):
        experiment.train("alphazero", envs.on_host(env), steps=1e4)
    agent = alphazero.make(env.spec, config, env_step=None)
    with pytest.raises(InputError, match="it needs env_step"):
        jax.eval_shape(
            loops.whole_run(agent, env, config, 2048), jax.random.key(0), alphazero.Hypers()
        )
