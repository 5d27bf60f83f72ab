import haiku as hk
import jax
import jax.numpy as jnp
import pytest

from shoal import envs
from shoal.agents import dqn, experiment, pqn, sac, td3
from shoal.blocks.errors import InputError
from shoal.envs import toy


def weight_shapes(module, env, network):
    state = jax.eval_shape(
        module.make(env.spec, module.Config(), network=network).init,
        jax.random.key(0),
        module.Hypers(),
    )
    return {leaf.shape for leaf in jax.tree.leaves(state)}


@pytest.mark.parametrize("module", [dqn, pqn, sac])
def test_a_users_convolution_gets_minatars_flags_as_floats_and_is_flattened(module):
    def network(obs, action=None):
        return hk.Conv2D(2, 3)(obs.features)

    assert (10 * 10 * 2, 3) in weight_shapes(module, envs.make("Breakout-MinAtar"), network)


@pytest.mark.parametrize(
    ("module", "network", "message"),
    [
        (td3, lambda obs: obs.features, r"function \(obs, action\) -> one array"),
        (dqn, lambda obs, size: obs.features, r"function \(obs\) -> one array: missing"),
        (pqn, lambda obs: (obs.features, 0), "it gave a tuple"),
    ],
)
def test_a_network_of_another_form_is_refused(module, network, message):
    with pytest.raises(InputError, match=message):
        weight_shapes(module, toy.match("continuous" if module is td3 else "discrete"), network)


@pytest.mark.parametrize("agent", ["ppo", "impala", "alphazero"])
@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda obs: obs.features, r"function \(obs, num_outputs\) -> \(outputs, value\)"),
        (lambda obs, size: (hk.Linear(size + 1)(obs.features), obs.features[0]), "gave"),
        (lambda obs, size: (hk.Linear(size)(obs.features), jnp.zeros(2)), r"gave .*\(2,\)\)"),
        (lambda obs, size: hk.Linear(size)(obs.features), r"and \(\), but it gave"),
    ],
)
def test_a_policy_and_value_of_another_form_is_refused(agent, network, message):
    with pytest.raises(InputError, match=message):
        experiment.train(agent, "toy:match", steps=1e4, network=network)


def test_a_config_is_not_taken_for_an_agent():
    with pytest.raises(InputError, match="That is a Config"):
        experiment.train(dqn.C51, "toy:match", steps=1e4)
