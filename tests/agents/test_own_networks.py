import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from dm_env import specs

from shoal.agents import alphazero, dqn, experiment, impala, ppo, pqn, sac, td3
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, Observation
from shoal.envs import toy


def weight_shapes(module, spec, network):
    planning = {"env_step": None} if module is alphazero else {}
    agent = module.make(spec, module.Config(), network=network, **planning)
    state = jax.eval_shape(agent.init, jax.random.key(0), module.Hypers())
    return {leaf.shape for leaf in jax.tree.leaves(state)}


@pytest.mark.parametrize("module", [dqn, pqn, sac])
def test_a_users_convolution_gets_booleans_as_floats_and_is_flattened(module):
    def network(obs, action=None):
        return hk.Conv2D(2, 3)(obs.features)

    spec = EnvSpec(Observation(specs.Array((10, 10, 4), bool)), specs.DiscreteArray(3))
    assert (10 * 10 * 2, 3) in weight_shapes(module, spec, network)


@pytest.mark.parametrize(
    ("module", "network", "message"),
    [
        (td3, lambda obs: obs.features, r"function \(obs, action\) -> one array"),
        (dqn, lambda obs, size: obs.features, r"function \(obs\) -> one array: missing"),
        (pqn, lambda obs: (obs.features, 0), "it returned a tuple"),
    ],
)
def test_a_network_of_another_form_is_rejected(module, network, message):
    spec = toy.match("continuous" if module is td3 else "discrete").spec
    with pytest.raises(InputError, match=message):
        weight_shapes(module, spec, network)


@pytest.mark.parametrize("module", [ppo, impala, alphazero])
@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda obs: obs.features, r"function \(obs, num_outputs\) -> \(outputs, value\)"),
        (lambda obs, size: (hk.Linear(size + 1)(obs.features), obs.features[0]), "returned"),
        (lambda obs, size: (hk.Linear(size)(obs.features), jnp.zeros(2)), r"returned .*\(2,\)\)"),
        (lambda obs, size: hk.Linear(size)(obs.features), r"and \(\), but it returned"),
    ],
)
def test_a_policy_and_value_of_another_form_is_rejected(module, network, message):
    with pytest.raises(InputError, match=message):
        weight_shapes(module, toy.match().spec, network)


def test_training_passes_the_network_to_the_agent():
    with pytest.raises(InputError, match="num_outputs"):
        experiment.train("ppo", "toy:match", steps=1e4, network=lambda obs: obs.features)


def test_a_config_is_not_taken_for_an_agent():
    with pytest.raises(InputError, match="That is a Config"):
        experiment.train(dqn.C51, "toy:match", steps=1e4)
