from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dm_env import specs

from shoal import envs
from shoal.agents import experiment, impala, ppo
from shoal.agents.experiment.config import registry
from shoal.blocks import evaluation, loops, networks, rollout, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Actor, Observation
from shoal.envs import toy

KEY, CHAIN = jax.random.key(0), "gymnax:MemoryChain-bsuite"
SMALL = {"num_envs": 16, "hidden_sizes": (16,), "memory_size": 16, "learning_rate": 0.01}


class Counter(hk.RNNCore):
    def initial_state(self, batch_size):
        return jnp.zeros(1)

    def __call__(self, inputs, state):
        return state + 1, state + 1


def short_first_episode(terminates):
    """Returns an env, and a way to start a collector whose first episode ends at step 1."""
    env = toy.counter(length=2, terminates=terminates)

    def start(collector):
        state = collector.init(KEY, env.params)
        return state._replace(env_params=trees.as_arrays(env.params._replace(length=9)))

    return env, start


@pytest.mark.parametrize("terminates", [False, True])
def test_memory_resets_at_the_same_step_in_acting_and_in_learning(terminates):
    env, start = short_first_episode(terminates)
    model = networks.recurrent(env.spec, lambda obs, remember: remember(jnp.zeros(0))[0], Counter)

    def act(key, weights, memory, inputs):
        memory, count = model.step(weights, None, memory, inputs.obs, inputs.first)
        return memory, jnp.int32(0), count

    collector = rollout.collector(env, Actor(model.blank, act), 1, 5)
    _, (steps, memory), _ = jax.jit(lambda: collector.step(KEY, start(collector), {}))()
    memories, counts = model.unroll({}, None, memory, steps.obs, steps.first)
    assert steps.extras.ravel().tolist() == counts.ravel().tolist() == [1, 2, 1, 2, 3]
    # The last observation of an episode is the third that this episode's memory sees.
    assert model.following({}, None, memories, steps.next_obs).ravel().tolist() == [2, 3, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "memory"),
    [(ppo, "gru"), (ppo, "lstm"), (ppo, "gtrxl"), (ppo, "s5"), (impala, "gru")],
)
def test_the_first_ratio_is_one_also_in_a_rollout_that_starts_mid_episode(module, memory):
    @hk.to_module
    def body(features, remember):
        return remember(networks.mlp(features, [8]))

    def network(obs, num_outputs, remember):
        x = body()(obs.features, remember)
        return networks.dense(x, num_outputs, 5.0), networks.dense(x, 1)

    env = toy.counter(length=3)
    once = {"num_epochs": 1, "num_minibatches": 1} if module is ppo else {}
    config = module.Config(num_envs=4, unroll_length=5, memory=memory, memory_size=8, **once)
    agent = module.make(env.spec, config, network=network)
    train = jax.jit(loops.whole_run(agent, env, config, 60))
    for terminates in (False, True):
        metrics = train(KEY, module.Hypers(), env.params._replace(terminates=terminates)).metrics
        np.testing.assert_allclose(metrics["approx_kl"], 0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "memory", "settings"),
    [
        # The test of saved policies, below, trains ppo with an LSTM.
        ("a2c", "gru", {}),
        ("impala", "lstm", {}),
        ("pqn", "gru", {"unroll_length": 16, "num_minibatches": 2}),
        ("r2d2", "lstm", {"sequence_length": 6, "burn_in": 2, "target_period": 256}),
        *(
            pytest.param(name, memory, {"memory_window": 4} | more, marks=pytest.mark.exhaustive)
            for memory in ("gtrxl", "s5")
            for name, more in {
                "ppo": {"unroll_length": 16, "learning_rate": 3e-3},
                "impala": {},
                "pqn": {"unroll_length": 16, "num_minibatches": 2},
                "r2d2": {"sequence_length": 6, "burn_in": 2, "target_period": 256},
            }.items()
        ),
        ("r2d2", "none", {"sequence_length": 6, "burn_in": 0, "target_period": 256}),
    ],
)
def test_it_recalls_the_first_observation_only_if_it_has_memory(name, memory, settings):
    env, rule = envs.make(CHAIN, memory_length=3), registry.rule(name)
    config, hypers = rule.split(SMALL | settings | {"memory": memory})
    agent = rule.build(env.spec, config)

    @jax.jit
    def score():
        with jax.numpy_rank_promotion("raise"):
            policy = loops.whole_run(agent, env, config, 30_000)(KEY, hypers).policy
        keys = evaluation.episode_keys(0, jnp.arange(512))
        return evaluation.evaluate(
            keys, env, agent.eval_actor, policy, env.params, 9
        ).returns.mean()

    assert score() == pytest.approx(0 if memory == "none" else 1, abs=0.15)


@pytest.mark.slow
def test_saved_and_exported_policies_carry_their_memory():
    settings = SMALL | {"memory": "lstm", "unroll_length": 16, "env.memory_length": 3}
    runs = experiment.train("ppo", CHAIN, steps=20_000, settings=settings, verbose=False)
    assert runs.table["eval_return"].tolist() == [1] == [runs.evaluate()["return"].mean()]
    runs[0].policy().save("policy.safetensors")
    policy = experiment.load_policy("policy.safetensors")
    policy.export("policy.jax")
    exported = jax.export.deserialize(bytearray(Path("policy.jax").read_bytes()))
    env = envs.make(CHAIN, memory_length=3)
    step, memory, plain = jax.jit(env.step), policy.init(), [jnp.zeros((1, 16))] * 4
    for key in jax.random.split(KEY, 8):
        (state, timestep), first = env.init(key, env.params), np.True_
        while not timestep.last():
            obs = timestep.observation.features
            memory, action = policy.step(memory, obs, first=first)
            plain, (same,) = exported.call(obs[None], memory=plain, first=first[None])
            assert action == same
            (state, timestep), first = step(key, state, action), np.False_
        assert timestep.reward == 1


@pytest.mark.parametrize(
    ("config", "network", "message"),
    [
        (
            {"num_envs": 4},
            None,
            "With memory, whole envs are sampled. num_envs = 4 does not divide",
        ),
        ({}, lambda obs, size: None, r"\(obs, num_outputs, remember\)"),
        ({}, lambda obs, size, remember: (jnp.zeros(size), jnp.zeros(())), "once, not 0 times"),
    ],
)
def test_what_cannot_have_memory_is_rejected(config, network, message):
    with pytest.raises(InputError, match=message):
        ppo.make(toy.match().spec, ppo.Config(memory="gru", **config), network=network).actor.init()


@pytest.mark.parametrize(("normalized", "dtype"), [(True, jnp.float32), (False, jnp.int32)])
def test_making_a_blank_memory_shows_a_network_the_features_that_training_will(normalized, dtype):
    def network(obs, num_outputs, remember):
        assert obs.features.dtype == dtype
        x = remember(jnp.float32(obs.features))
        return networks.dense(x, num_outputs), networks.dense(x, 1)

    spec = toy.match().spec._replace(observation=Observation(specs.Array((3,), np.int32)))
    config = ppo.Config(memory="gru", memory_size=2, normalize_observations=normalized)
    (blank,) = ppo.make(spec, config, network=network).actor.init()
    assert blank.tolist() == [0, 0]
