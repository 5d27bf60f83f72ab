from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dm_env import specs

from shoal import envs
from shoal.agents import experiment, impala, ppo, r2d2
from shoal.agents.experiment.config import registry
from shoal.blocks import actions, evaluation, loops, networks, rollout, schedules, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Actor, Observation, Transition
from shoal.envs import toy

pytestmark = pytest.mark.slow

KEY, CHAIN = jax.random.key(0), "gymnax:MemoryChain-bsuite"
SMALL = {"num_envs": 16, "hidden_sizes": (16,), "memory_size": 16, "learning_rate": 0.01}


class Counter(hk.RNNCore):
    def initial_state(self, batch_size):
        return jnp.zeros(1)

    def __call__(self, inputs, state):
        return state + 1, state + 1


def short_first_episode(terminates):
    """A collector's state in which step 1 ends an episode, and the next one is long."""
    env = toy.counter(length=2, terminates=terminates)

    def start(collector):
        state = collector.init(KEY, env.params)
        return state._replace(env_params=trees.as_arrays(env.params._replace(length=9)))

    return env, start


@pytest.mark.parametrize("terminates", [False, True])
def test_memory_resets_at_the_same_step_in_acting_and_in_learning(terminates):
    env, start = short_first_episode(terminates)
    model = networks.recurrent(env.spec, lambda obs, remember: remember(jnp.zeros(0))[0], Counter)

    def act(key, weights, memory, seen):
        memory, count = model.step(weights, None, memory, seen.obs, seen.first)
        return memory, jnp.int32(0), count

    collector = rollout.collector(env, Actor(model.blank, act), 1, 5)
    _, (steps, memory), _ = collector.step(KEY, start(collector), {})
    memories, counts = model.unroll({}, None, memory, steps.obs, steps.first)
    assert steps.extras.ravel().tolist() == counts.ravel().tolist() == [1, 2, 1, 2, 3]
    # The last observation of an episode is the third that this episode's memory sees.
    assert model.following({}, None, memories, steps.next_obs).ravel().tolist() == [2, 3, 2, 3, 4]


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize(("module", "memory"), [(ppo, "gru"), (ppo, "lstm"), (impala, "gru")])
def test_the_first_ratio_is_one_also_in_a_rollout_that_starts_mid_episode(
    module, memory, terminates
):
    @hk.to_module
    def body(features, remember):
        return remember(networks.mlp(features, [8]))

    def network(obs, num_outputs, remember):
        x = body()(obs.features, remember)
        return networks.dense(x, num_outputs, 5.0), networks.dense(x, 1)

    env = toy.counter(length=3, terminates=terminates)
    once = {"num_epochs": 1, "num_minibatches": 1} if module is ppo else {}
    config = module.Config(num_envs=4, unroll_length=5, memory=memory, memory_size=8, **once)
    agent = module.make(env.spec, config, network=network)
    metrics = jax.jit(loops.whole_run(agent, env, config, 60))(KEY, module.Hypers()).metrics
    np.testing.assert_allclose(metrics["approx_kl"], 0, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "memory", "settings"),
    [
        ("ppo", "lstm", {"unroll_length": 16, "num_minibatches": 2}),
        ("a2c", "gru", {}),
        ("impala", "lstm", {}),
        ("pqn", "gru", {"unroll_length": 16, "num_minibatches": 2}),
        ("r2d2", "lstm", {"sequence_length": 6, "burn_in": 2, "target_period": 256}),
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


def test_saved_and_exported_policies_carry_their_memory():
    settings = SMALL | {"memory": "lstm", "unroll_length": 16, "env.memory_length": 3}
    runs = experiment.train("ppo", CHAIN, steps=20_000, settings=settings, verbose=False)
    assert runs.table["eval_return"].tolist() == [1] == [runs.evaluate()["return"].mean()]
    runs[0].policy().save("policy.safetensors")
    policy = experiment.load_policy("policy.safetensors")
    policy.export("policy.jax")
    exported = jax.export.deserialize(bytearray(Path("policy.jax").read_bytes()))
    env = envs.make(CHAIN, memory_length=3)
    step, memory, plain = jax.jit(env.step), policy.init(), [jnp.zeros(16)] * 4
    for key in jax.random.split(KEY, 8):
        (state, timestep), first = env.init(key, env.params), np.True_
        while not timestep.last():
            obs = timestep.observation.features
            memory, action = policy.step(memory, obs, first=first)
            plain, same = exported.call(obs, memory=plain, first=first)
            assert action == same
            (state, timestep), first = step(key, state, action), np.False_
        assert timestep.reward == 1


@pytest.mark.parametrize(
    ("config", "network", "message"),
    [
        ({"num_envs": 4}, None, "With memory, whole envs are drawn. num_envs = 4 does not divide"),
        ({}, lambda obs, size: None, r"\(obs, num_outputs, remember\)"),
        ({}, lambda obs, size, remember: (jnp.zeros(size), jnp.zeros(())), "once, not 0 times"),
    ],
)
def test_what_cannot_have_memory_is_refused(config, network, message):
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


def sequence(reward, first=(False, False)):
    obs = Observation(jnp.zeros(2), jnp.array([[False, True, True]] * 2))
    going_on = jnp.ones(2), jnp.zeros(2, bool)
    return Transition(
        obs, jnp.array(first), jnp.array([1, 2]), jnp.array(reward), *going_on, obs, ()
    )


def r2d2_loss(online, target, steps, **config):
    choices = actions.Choices(toy.masked().spec)
    return r2d2.loss(
        online, target, steps, choices, r2d2.Config(**config), r2d2.Hypers(discount=0.5)
    )


@pytest.mark.parametrize(
    ("double_q", "first", "errors"),
    [(True, False, [2, 3]), (False, False, [3, 5]), (True, True, [2, 3]), (False, True, [4, 5])],
)
def test_r2d2s_targets_take_the_best_legal_action_and_n_steps(double_q, first, errors):
    # The next values are 4 by the online choice and 8 by the target's own. The rewards are 1 and 2.
    online = r2d2.Values(jnp.ones((2, 3)), jnp.array([[9.0, 3, 1]] * 2))
    target = r2d2.Values(None, jnp.array([[99.0, 4, 8]] * 2))
    steps = sequence([1.0, 2.0], (False, first))
    got = r2d2_loss(online, target, steps, double_q=double_q, rescale_values=False)
    np.testing.assert_allclose(got["loss"], np.square(errors).mean() / 2)
    np.testing.assert_allclose(got["error"], 0.9 * max(errors) + 0.1 * np.mean(errors))


def test_r2d2_rescales_its_targets():
    # h(x) = sqrt(x + 1) - 1 + x / 1000, so h(8) = 2.008, and h(11 + 8 / 2) = 3.015.
    values = r2d2.Values(jnp.zeros((2, 3)), jnp.full((2, 3), 2.008))
    got = r2d2_loss(values, values, sequence([11.0, 11.0]), n_step=1)
    np.testing.assert_allclose(got["error"], 3.015, atol=1e-3)


def test_r2d2_starts_from_the_stored_memory_and_burns_in_without_learning():
    env = toy.counter(length=100)
    sizes = {"num_envs": 1, "unroll_length": 4, "warmup_steps": 4, "replay_capacity": 4}
    config = r2d2.Config(**sizes, sequence_length=2, burn_in=2, memory="gru", batch_size=1)
    agent, hypers, clock = (
        r2d2.make(env.spec, config),
        r2d2.Hypers(),
        schedules.Budget(9, 4).clock(1),
    )
    state, collector = agent.init(KEY, hypers), rollout.collector(env, agent.actor, 1, 4)
    params, envs_state = agent.policy(state, hypers, clock), collector.init(KEY, env.params)
    for _ in range(2):
        envs_state, experience, _ = collector.step(KEY, envs_state, params)
    steps, learn = experience.steps, jax.jit(agent.step)

    def loss(**changes):
        changed = experience._replace(steps=steps._replace(**changes))
        return learn(KEY, state, changed, hypers, clock)[1]["loss"]

    (stored,) = steps.extras
    np.testing.assert_array_equal(stored[0], experience.memory[0])
    assert loss(extras=(stored.at[1:].add(1),)) == loss() != loss(extras=(stored.at[0].add(1),))
    assert loss(reward=steps.reward.at[:2].add(1)) == loss() != loss(reward=steps.reward + 1)


def test_r2d2_needs_a_whole_sequence_before_it_learns():
    with pytest.raises(InputError, match=r"warmup_steps = 100 is too few .* 320 or more"):
        r2d2.Config(warmup_steps=100)
