"""Dropout and batch normalisation, in Haiku and in Flax, and features that only critics see."""

import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import pytest
from cases import quick_for
from dm_env import specs
from flax import linen, nnx

from shoal.agents import experiment
from shoal.agents.experiment.config import registry
from shoal.blocks import loops, networks, schedules, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import ActorInput, EnvSpec, Observation
from shoal.envs import toy, wrappers

KEY = jax.random.key(0)
SPEC = EnvSpec(Observation(specs.Array((1,), np.float32)), specs.DiscreteArray(2))
SMALL = {"num_envs": 16, "unroll_length": 4, "num_minibatches": 2, "warmup_steps": 64}
SMALL |= {"replay_capacity": 1024, "batch_size": 32, "num_updates": 4, "sequence_length": 2}
SMALL |= {"burn_in": 1, "memory_size": 4, "num_simulations": 2, "learning_rate": 0.01}
SMALL |= {"normalize_observations": False, "target_period": 64, "action_noise": 0.5}
RULES = ["ppo", "impala", "pqn", "alphazero", "dqn", "r2d2", "sac", "td3"]


def in_haiku(obs, is_training, rate=0.0):
    return networks.dropout(hk.BatchNorm(True, True, 0.5)(obs.features, is_training), rate)


class InLinen(linen.Module):
    rate: float = 0.0

    @linen.compact
    def __call__(self, obs, train):
        x = linen.BatchNorm(momentum=0.5)(obs.features, not train)
        return linen.Dropout(self.rate)(x)


class InNnx(nnx.Module):
    def __init__(self, obs, *, rngs, rate=0.0):
        self.norm = nnx.BatchNorm(obs.features.size, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, obs, deterministic=True):
        return self.dropout(self.norm(obs.features, use_running_average=deterministic))


FORMS = {
    "haiku": lambda rate: functools.partial(in_haiku, rate=rate),
    "linen": InLinen,
    "nnx": lambda rate: functools.partial(InNnx, rate=rate),
}


def model_of(network):
    return networks.model(SPEC, networks.embedder(networks.Torso(SPEC), network, "obs"))


def outputs(model, weights, values):
    apply = jax.vmap(lambda x: model.apply(weights, None, Observation(x)), axis_name=networks.BATCH)
    return apply(jnp.array(values)[:, None])[:, 0]


@pytest.mark.parametrize("form", FORMS)
def test_batch_normalisation_learns_from_the_batch_and_acts_on_running_statistics(form):
    model, batch = model_of(FORMS[form](0.0)), [1.0, 7.0]  # The mean is 4, and the variance 9.
    weights = model.init(KEY, None)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4)
    close(outputs(model, weights, batch), batch)
    close(outputs(model, networks.training(weights, KEY), batch), [-1, 1])
    close(outputs(model, networks.training(weights, KEY, batch_statistics=False), batch), batch)
    weights = model.update_state(KEY, weights, None, Observation(jnp.array(batch)[:, None]))
    # Haiku's averages are debiased. Flax's move half of the way from 0 and 1.
    mean, variance = (4, 9) if form == "haiku" else (2, 5)
    close(model.apply(weights, None, Observation(jnp.array([10.0]))), (10 - mean) / variance**0.5)


@pytest.mark.parametrize("form", FORMS)
def test_dropout_differs_between_examples_keys_and_members_and_is_off_in_acting(form):
    ensemble = networks.ensemble(model_of(FORMS[form](0.5)), 2)
    weights = ensemble.init(KEY, None)

    @jax.jit
    def kept(weights):
        def apply(_):
            return ensemble.apply(weights, None, Observation(jnp.ones(1)))[:, 0]

        return jax.vmap(apply, axis_name=networks.BATCH)(jnp.arange(400))

    np.testing.assert_allclose(kept(weights), 1, rtol=1e-4)
    first, second = (
        kept(networks.training(weights, key, batch_statistics=False)).round()
        for key in jax.random.split(KEY)
    )
    assert set(first.ravel().tolist()) == {0, 2}
    for one, other in ((first[:, 0], first[:, 1]), (first, second), (first[::2], first[1::2])):
        assert np.mean(one == other) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda: InLinen, "and not its class"),
        (lambda: InNnx(Observation(jnp.ones(1)), rngs=nnx.Rngs(0)), "every seed would start"),
        (lambda: Policy(), r"function \(obs\)"),
    ],
)
def test_a_flax_module_in_the_wrong_form_is_refused(network, message):
    with pytest.raises(InputError, match=message):
        model_of(network())


class Projected(nnx.Module):
    def __init__(self, obs, *, rngs):
        self.projection = jax.random.normal(rngs(), (1, 4))
        self.order = jax.random.permutation(rngs(), 4)

    def __call__(self, obs):
        return (obs.features @ self.projection)[self.order]


class Constrained(linen.Module):
    @linen.compact
    def __call__(self, obs, train):
        x = linen.WeightNorm(linen.Dense(1))(obs.features)
        return linen.SpectralNorm(linen.Dense(1))(x, update_stats=train)


def test_flax_modules_keep_their_constants_and_variables_of_any_name():
    model = model_of(Projected)
    weights, other = (model.init(key, None) for key in jax.random.split(KEY))
    acting = outputs(model, weights, [1.0, 1.0])
    updated = model.update_state(KEY, weights, None, Observation(jnp.ones((3, 1))))
    np.testing.assert_array_equal(
        outputs(model, networks.training(updated, KEY), [1.0, 1.0]), acting
    )
    assert acting[0] != outputs(model, other, [1.0])[0]
    model = model_of(Constrained())
    weights = model.update_state(KEY, model.init(KEY, None), None, Observation(jnp.ones((3, 1))))
    assert abs(outputs(model, weights, [3.0])[0]) == pytest.approx(3, rel=1e-3)  # Both have norm 1.


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", quick_for(["dqn"], ["dqn", "r2d2", "sac", "td3"], lambda name: [name])
)
def test_no_target_uses_the_batch_statistics_of_the_next_observations(name):
    """The observation is the time, and each episode has one step. So only next ones show 1."""
    times = []

    def watching(obs, action=None):
        if networks.uses_batch_statistics():
            jax.debug.callback(lambda time: times.append(float(time)), obs.features["time"])
        return networks.mlp((obs.features, action), (2,))

    env = toy.counter("discrete" if name in ("dqn", "r2d2") else "continuous", length=1)
    agent, config, hypers = build(name, env, {"batch_size": 2, "num_updates": 2}, network=watching)
    jax.block_until_ready(jax.jit(loops.whole_run(agent, env, config, 128))(KEY, hypers))
    jax.effects_barrier()
    assert set(times) == {0}


def offset_match(name):
    """Its observations are near 50, so a policy only works with the right statistics."""
    env = toy.match("continuous" if name in ("sac", "td3") else "discrete")
    return wrappers.map_observation(env, lambda x: x + 50)


def torso(obs, action=None, remember=lambda x: x):
    x = hk.BatchNorm(True, True, 0.9)(obs.features, networks.is_training())
    return remember(networks.dropout(networks.mlp((x, action), (32,), "relu"), 0.05))


def policy_and_value(obs, num_outputs, remember=lambda x: x):
    x = torso(obs, None, remember)
    return networks.dense(x, num_outputs, 0.01), networks.dense(x, 1, 1.0)


def build(name, env, settings=(), **parts):
    rule = registry.rule(name)
    config, hypers = rule.split(SMALL | dict(settings))
    return rule.build(env.spec, config, env, **parts), config, hypers


@pytest.mark.slow
@pytest.mark.parametrize("name", quick_for(["sac"], [*RULES, "ppo-gru"], lambda name: [name]))
def test_every_agent_learns_with_both_and_weight_decay_spares_the_statistics(name):
    name, _, memory = name.partition("-")
    env, is_on_policy = offset_match(name), name in ("ppo", "impala", "alphazero")
    agent, config, hypers = build(
        name,
        env,
        {"memory": memory} if memory else {},
        network=policy_and_value if is_on_policy else torso,
        optimizer=lambda rate: optax.adamw(rate, weight_decay=0.1),
    )
    trained = jax.jit(loops.whole_run(agent, env, config, 20_000))(KEY, hypers)
    assert trained.metrics["return"][-20:].mean() > 0.6
    named = {jax.tree_util.keystr(p): x for p, x in jax.tree.leaves_with_path(trained.state.agent)}
    means = [x for n, x in named.items() if "mean_ema']['average" in n and "opt_state" not in n]
    assert means
    np.testing.assert_allclose(np.concatenate(means, axis=None), 50, atol=0.3)


class Policy(linen.Module):
    @linen.compact
    def __call__(self, obs, num_outputs):
        x = linen.Dense(16)(linen.BatchNorm(momentum=0.8)(obs.features))
        x = linen.Dropout(0.1)(linen.relu(x))
        return linen.Dense(num_outputs)(x), linen.Dense(1)(x)


@pytest.mark.slow
def test_statistics_are_saved_and_exported_with_the_policy():
    settings = {"num_envs": 16, "unroll_length": 4, "learning_rate": 0.01}
    settings |= {"normalize_observations": False, "num_minibatches": 1}
    runs = experiment.train(
        "ppo", offset_match("ppo"), steps=6000, network=Policy(), settings=settings, eval_episodes=8
    )
    assert runs[0].eval_return == 1
    runs[0].policy().save("policy.safetensors")
    policy = experiment.load_policy("policy.safetensors", network=Policy())
    policy.export("policy.onnx")
    obs = np.float32([[49], [51]])
    (exported,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"obs": obs})
    assert sorted(exported) == [0, 2]
    assert exported.tolist() == [policy(x) for x in obs]


def with_secret(name):
    """Its feature `secret` would be enough to solve it."""
    env = toy.match("continuous" if name in ("sac", "td3") else "discrete")
    env = wrappers.map_observation(env, lambda x: {"noise": x * 0 + 1, "secret": x})
    return wrappers.critic_only(env, "secret")


@pytest.mark.parametrize("name", quick_for(["ppo-gru"], [*RULES, "ppo-gru"], lambda name: [name]))
def test_no_policy_depends_on_a_feature_that_is_for_the_critic(name):
    name, _, memory = name.partition("-")
    env = with_secret(name)
    agent, _, hypers = build(name, env, {"memory": memory} if memory else {})

    @jax.jit
    def act(secret):
        params = agent.policy(agent.init(KEY, hypers), hypers, schedules.Budget(9, 64).clock(8))
        obs = Observation({"noise": jnp.ones(1), "secret": jnp.full(1, secret)})
        given = params, agent.eval_actor.init(), ActorInput(obs, jnp.array(True))
        return agent.eval_actor.step(KEY, *given)[1], agent.predict(*given) if agent.predict else {}

    (action, predicted), (other_action, other) = act(1.0), act(-1.0)
    assert action == other_action
    for quantity, value in predicted.items():
        is_critics = quantity == "value" and "q_values" not in predicted
        assert np.array_equal(value, other[quantity]) != is_critics


@pytest.mark.slow
def test_a_critic_learns_from_its_own_features_and_the_policy_needs_none_of_them():
    def paying_the_secret():
        def after(key, params, secret, timestep):
            return secret, timestep._replace(reward=secret)

        def start(key, params, timestep):
            return timestep.observation.features["secret"][0], timestep

        return wrappers.wrap(with_secret("ppo"), start=start, after=after)

    settings = {"num_envs": 16, "unroll_length": 4, "learning_rate": 0.01, "hidden_sizes": "8"}
    runs = experiment.train(
        "ppo", paying_the_secret, steps=4000, settings=settings, eval_episodes=4
    )
    policy, seen = runs[0].policy(), {"noise": np.ones(1, np.float32)}
    values = [policy.predict(seen | {"secret": np.full(1, x)})["value"] for x in (-1.0, 1.0)]
    np.testing.assert_allclose(values, [-1, 1], atol=0.1)
    assert policy.predict(seen).keys() == {"probabilities"}
    policy.export("policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    assert [x.name for x in session.get_outputs()] == ["action", "probabilities"]
    assert session.run(["action"], {"obs/noise": seen["noise"][None]})[0] == policy(seen)


def test_memory_is_given_the_previous_action_and_reward_whatever_the_torso_does():
    spec = wrappers.previous_step(toy.match()).spec
    model = networks.recurrent(
        spec, lambda obs, remember: remember(jnp.zeros(1)), networks.core("gru", 2)
    )
    features = spaces.zeros(spec.observation.features) | {"previous_reward": jnp.float32(5)}
    obs = Observation(features | {"previous_action": jnp.int32(1)})
    _, given = model.step(model.init(KEY, None), None, model.blank(), obs, True)
    assert given[:-2].tolist() == [0, 0, 0, 1, 0, 5]  # The torso, the actions from -1, the reward.
