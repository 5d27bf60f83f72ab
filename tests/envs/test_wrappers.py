"""Wrappers of envs in JAX, alone and as settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import run
from dm_env import specs

from shoal import envs
from shoal.agents import experiment
from shoal.blocks import evaluation, rollout, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Actor, Env, EnvSpec, Observation, Video
from shoal.envs import catalog, timesteps, wrappers

KEY = jax.random.key(0)
IDLE = Actor(tuple, lambda key, params, memory, inputs: (memory, 1, ()))


def tally(masked=False):
    """Shows the sum of its actions, pays each, and terminates at `goal`. It may forbid 2 at 4."""

    def observe(total):
        return Observation(total[None], jnp.array([1, 1, total != 4], bool) if masked else None)

    def init(key, params):
        return (jnp.float32(0), params), timesteps.restart(observe(jnp.float32(0)))

    def step(key, state, action):
        total = state[0] + action
        timestep = timesteps.transition(action, observe(total), total >= state[1]["goal"])
        return (total, state[1]), timestep

    mask = specs.Array((3,), bool) if masked else None
    spec = EnvSpec(Observation(specs.Array((1,), np.float32), mask), specs.DiscreteArray(3))
    env = Env(spec, {"goal": 7.0, "wind": np.zeros(2)}, init, step)
    return envs.adapt(env._replace(render=lambda states: Video([s[0] for s in states], 0.5)))


def play(env, actions, key=KEY):
    """Returns the states and the time steps, stacked, from the first on."""
    steps = [env.init(key, env.params)]
    for i, action in enumerate(actions):
        steps.append(env.step(jax.random.fold_in(key, i), steps[-1][0], action))
    return jax.tree.map(lambda *xs: jnp.stack(xs), *steps)


def returns(env):
    return evaluation.evaluate(jax.random.split(KEY, 1), env, IDLE, (), env.params, 99).returns


def test_returns_stay_the_tasks_own_in_training_in_evaluation_and_on_the_host():
    env = wrappers.map_reward(tally(), lambda reward: -10 * reward)
    env = wrappers.frame_stack(wrappers.action_repeat(env, 4), 2)
    collector = rollout.collector(env, IDLE, 1, 2)
    _, experience, metrics = jax.jit(collector.step)(KEY, collector.init(KEY, env.params), ())
    assert experience.steps.reward[:, 0].tolist() == [-40, -30]
    assert (metrics["return"], metrics["length"], returns(env)) == (7, 2, 7)
    assert returns(env._replace(score=None)) == -70
    pool = envs.on_host(env).open(np.zeros((1, 2), np.uint32), 1)
    steps = [pool.step(np.zeros((1, 2, 2), np.uint32), np.ones(1, int), None) for _ in range(2)]
    assert [(step.reward[0], step.score[0]) for step in steps] == [(-40, 4), (-30, 3)]


def test_a_repeated_action_stops_at_the_end_and_where_it_becomes_illegal():
    _, steps = play(wrappers.action_repeat(tally(), 3), [2, 2])
    assert steps.observation.features[:, 0].tolist() == [0, 6, 8]
    assert (steps.reward.tolist(), steps.discount.tolist()) == ([0, 6, 2], [1, 1, 0])
    _, steps = play(wrappers.action_repeat(tally(masked=True), 3), [2, 1])
    assert steps.observation.features[:, 0].tolist() == [0, 4, 7]
    assert envs.make("toy:counter", length=7, action_repeat=3).spec.time_limit == 3


def test_a_sticky_action_is_the_one_last_taken_and_is_never_first_or_illegal():
    env = wrappers.sticky_actions(tally(masked=True), 1)
    assert play(env, [2, 0, 1, 0])[1].reward.tolist() == [0, 2, 2, 1, 1]
    env = envs.with_params(env, sticky_actions=0.25)
    rewards = jax.vmap(lambda key: play(env, [1, 0, 0], key)[1].reward)(jax.random.split(KEY, 4000))
    np.testing.assert_allclose(rewards.mean(0), [0, 1, 1 / 4, 1 / 16], atol=0.02)


@pytest.mark.parametrize(("actions", "action"), [("multi_discrete", [2, 0]), ("joint", [2, 2])])
def test_masks_of_several_choices_stop_a_repeat(actions, action):
    env = wrappers.wrap(
        envs.make("toy:masked", actions=actions),
        after=lambda key, params, memory, step: (memory, step._replace(step_type=1, reward=1.0)),
    )
    env, keys = wrappers.action_repeat(env, 3), jax.random.split(KEY, 16)
    steps = jax.vmap(lambda key: play(env, [jnp.array(action)], key)[1])(keys)
    is_legal = steps.observation.action_mask[:, 1, 0, 2] & (actions != "joint")
    assert steps.reward[:, 1].tolist() == np.where(is_legal, 3, 1).tolist()


def test_a_time_limit_truncates_and_leaves_a_termination():
    env = wrappers.time_limit(tally(), 2)
    _, steps = play(env, [1, 1])
    assert (steps.last().tolist(), steps.discount.tolist()) == ([False, False, True], [1, 1, 1])
    assert play(envs.with_params(env, goal=2.0), [1, 1])[1].discount.tolist() == [1, 1, 0]
    limits = [envs.make("toy:counter", length=5, time_limit=n).spec.time_limit for n in (0, 2, 9)]
    assert limits == [5, 2, 5]


def test_stacks_are_oldest_first_and_the_previous_step_is_the_agents():
    env = wrappers.previous_step(wrappers.frame_stack(tally(), 3))
    features = play(env, [1, 2])[1].observation.features
    assert features["features"][..., 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 3]]
    assert features["previous_action"].tolist() == [-1, 1, 2]
    assert features["previous_reward"].tolist() == [0, 1, 2]
    assert env.spec.observation.features["previous_action"].labels == range(-1, 3)


def test_stacked_features_keep_their_structure():
    declared = {
        "grid": spaces.Feature((4, 4), np.int32, spaces.GRID, range(9)),
        "label": specs.DiscreteArray(9),
        "items": spaces.Feature((5, 3), np.float32, spaces.SET),
        "pixels": specs.BoundedArray((8, 8, 2), np.uint8, 0, 255),
    }

    def draw(total):
        return {n: jnp.full(x.shape, total[0], x.dtype) for n, x in declared.items()}

    env = wrappers.frame_stack(wrappers.map_observation(tally(), draw, declared), 2)
    grid, items, label, pixels = env.spec.observation.features.values()
    assert (grid.shape, grid.axes, grid.labels) == ((4, 4, 2), spaces.GRID, range(9))
    assert (items.shape, items.axes) == ((5, 6), spaces.SET)
    assert (label.shape, label.labels) == ((2,), range(9)) and spaces.is_pixels(pixels)
    assert spaces.image_layouts(env.spec) == ("", "", "", "HWC") and not env.spec.frame_stack
    assert play(env, [2])[1].observation.features["pixels"][1, 0, 0].tolist() == [0, 0, 2, 2]

    def pick(features):
        return {"kept": features["pixels"], "new": features["label"] + 1}

    inner = wrappers.map_observation(wrappers.map_observation(tally(), draw, declared), pick)
    kept, new = inner.spec.observation.features.values()
    assert spaces.is_pixels(kept) and not spaces.is_categorical(new)
    assert wrappers.frame_stack(inner, 4).spec.frame_stack == 4


def test_a_changed_spec_survives_a_change_of_parameters():
    env = envs.make("gymnax:Pendulum-v1")
    choices = wrappers.map_action(env, lambda i: 2.0 * (i[None] - 1), specs.DiscreteArray(3))
    by_hand = env._replace(spec=env.spec._replace(action=specs.DiscreteArray(3)))
    for changed in (choices, by_hand):
        spec = envs.with_params(changed, max_steps_in_episode=9).spec
        assert (spec.action.num_values, spec.time_limit) == (3, 9)
    np.testing.assert_allclose(
        play(choices, [0, 2])[1].reward, play(env, np.array([[-2.0], [2.0]]))[1].reward
    )


def test_each_wrapper_has_its_own_keys_and_videos_see_the_inner_states():
    def noisy(sign):
        def after(key, params, memory, step):
            return memory, step._replace(reward=step.reward + sign * jax.random.normal(key))

        return after

    env = wrappers.wrap(wrappers.wrap(tally(), after=noisy(1)), after=noisy(-1))
    assert np.abs(play(env, [0, 0])[1].reward[1:]).min() > 1e-3
    env = wrappers.action_repeat(env, 2)
    state, _ = env.init(KEY, env.params)
    assert env.render([state, env.step(KEY, state, 1)[0]]) == ([0, 2], 1.0)


def test_randomised_parameters_cover_their_ranges_and_the_derived_ones_follow():
    keys, ranges = jax.random.split(KEY, 500), {"length": (0.25, 1), "max_steps_in_episode": (3, 5)}
    env = envs.with_params(wrappers.randomize(envs.make("CartPole-v1"), ranges), length_high=2.0)
    params = jax.vmap(env.init, (0, None))(keys, env.params)[0].inner.params
    np.testing.assert_allclose([params.length.min(), params.length.max()], [0.25, 2], atol=0.03)
    np.testing.assert_allclose(params.polemass_length, 0.1 * params.length, rtol=1e-6)
    assert set(params.max_steps_in_episode.tolist()) == {3, 4, 5} and env.spec.time_limit == 5
    assert env.params.length_low == 0.25 and not hasattr(env.params, "length")
    ranges = {"wind": ([0, 10], [1, 11]), "goal": lambda key: 5.0 * jax.random.bernoulli(key)}
    env = wrappers.randomize(tally(), ranges)
    params = jax.vmap(env.init, (0, None))(keys, env.params)[0].inner[1]
    np.testing.assert_allclose(params["wind"].mean(0), [0.5, 10.5], atol=0.05)
    assert set(params["goal"].tolist()) == {0, 5}


def halve(key, params, memory, step):
    return memory, step._replace(observation=Observation(step.observation.features / 2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wrappers.frame_stack(envs.on_host(tally()), 2), "its own suite's wrappers"),
        (lambda: envs.make("toy:match", frame_stack=0), "frame_stack = 0 must be a whole"),
        (lambda: envs.make("toy:match", sticky_actions=1.5), "must be from 0 to 1"),
        (lambda: wrappers.wrap(tally(), params={"goal": 1}), "'goal', which the env already has"),
        (lambda: wrappers.wrap(envs.make("Breakout-MinAtar"), after=halve), "same change"),
        (lambda: wrappers.map_action(tally(True), abs, specs.DiscreteArray(2)), "action mask"),
        (lambda: wrappers.randomize(tally(), {"gaol": (1, 2)}), "Did you mean 'goal'"),
        (lambda: wrappers.randomize(tally(), {"goal": (2, 1)}), "goal_low = 2.0 is above"),
        (lambda: wrappers.randomize(tally(), {"goal": 2}), r"needs \(low, high\)"),
        (lambda: wrappers.randomize(envs.make("toy:counter"), {"length": (1, 2.5)}), "whole"),
        (lambda: wrappers.randomize(envs.make("Pendulum-v1"), {"max_torque": (1, 2)}), "bounds"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_values_of_a_traced_setting_share_their_code_and_an_envs_own_setting_comes_first():
    factory = catalog.factory("toy:counter")
    a, b = (factory.make(sticky_actions=p, time_limit=n) for p, n in ((0.1, 1), (0.2, 2)))
    assert a.init is b.init and (b.params.sticky_actions, b.spec.time_limit) == (0.2, 2)
    assert factory.make(frame_stack=1).init is factory.make().init
    own = catalog.factory(lambda frame_stack=3: tally()).make(frame_stack=2)
    assert own.spec.observation.features.shape == (1,)


@pytest.mark.slow
def test_wrappers_are_swept_resumed_evaluated_and_reported():
    options = {"steps": 2048, "eval_episodes": 2, "verbose": False}
    fixed = {"env.length": 8, "env.frame_stack": 2, "env.previous_step": True}
    sweep = {"env.time_limit": [2, 5]}
    runs = experiment.train("a2c", "toy:counter", settings=fixed, sweep=sweep, out="a", **options)
    assert runs.table["eval_return"].tolist() == [2, 5] and len(runs.manifest["groups"]) == 1
    assert "env.action_repeat" not in runs[0].settings
    runs = experiment.resume("a", steps=4096, verbose=False)
    again = runs.evaluate(settings={"env.action_repeat": 3})
    assert again.groupby("run")["return"].mean().tolist() == [6, 8]
    flags = "--agent=a2c", "--env=toy:counter", "--steps=2048", "--eval_episodes=2"
    assert run("train", *flags, "--out=b") == 0
    assert run("train", *flags, "--out=c", "--first_seed=1", "--set=env.frame_stack=1") == 0
    scores = experiment.report("b", "c", resamples=100).scores
    assert scores[["algorithm", "task"]].values.tolist() == [["a2c", "toy:counter"]] * 2


def test_each_copy_keeps_its_own_parameters_through_resets_and_across_replicas():
    env = wrappers.per_copy(envs.make("toy:constant"), {"reward": [1, 2, 3], "length": [1, 2, 4]})
    collector = rollout.collector(env, IDLE, 4, 4, "data")

    def collect(key):
        return collector.step(key, collector.init(key, env.params), ())[1].steps

    steps = jax.jit(jax.vmap(collect, axis_name="data", out_axes=1))(jax.random.split(KEY))
    assert steps.reward.reshape(4, 4).tolist() == [[1, 2, 3, 1]] * 4
    assert steps.last.sum(axis=0).ravel().tolist() == [4, 2, 1, 4]
    assert env.spec.time_limit == 4
    played = evaluation.evaluate(jax.random.split(KEY, 30), env, IDLE, (), env.params, 9)
    assert set(played.returns.tolist()) == {1, 4, 12}


@pytest.mark.parametrize(
    ("settings", "returns"),
    [
        ({"randomize": "length:2:3+reward:1e+1:1e+1"}, {20, 30}),
        ({"per_copy": "reward:-1:4", "length": 2}, {-2, 8}),
    ],
)
def test_parameters_can_be_varied_by_a_setting(settings, returns):
    env = envs.make("toy:constant", **settings)
    played = evaluation.evaluate(jax.random.split(KEY, 30), env, IDLE, (), env.params, 9)
    assert set(played.returns.tolist()) == returns


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"randomize": "reward"}, "Write NAME:LOW:HIGH"),
        ({"randomize": "reward:1:2:3"}, r"needs \(low, high\)"),
        ({"per_copy": "reward:1:2+length:1"}, "as long as the other"),
        ({"per_copy": "length:1.5"}, "whole number"),
        ({"randomize": "reward:1:2", "reward": 3.0}, "env.randomize=none"),
        ({"critic_only": "time"}, "no named entries"),
    ],
)
def test_a_wrong_setting_of_a_wrapper_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        envs.make("toy:constant", **settings)


def test_a_simulator_shows_the_previous_step_as_an_env_in_jax_does():
    env = envs.make("toy:constant", reward=3.0, length=2)
    simulator, device = wrappers.previous_step(envs.on_host(env)), wrappers.previous_step(env)
    assert simulator.spec.observation == device.spec.observation
    assert simulator.spec.memory_inputs == ("previous_action", "previous_reward")
    pool, seen = simulator.open(np.zeros((1, 2), np.uint32), 1), []
    for action in (2, 1):
        step = pool.step(np.zeros((1, 2, 2), np.uint32), np.array([action]), None)
        seen += [step.next_obs.features, step.obs.features]
    shown = [(x["previous_action"][0], x["previous_reward"][0]) for x in (pool.obs.features, *seen)]
    assert shown == [(-1, 0), (2, 3), (2, 3), (1, 3), (-1, 0)]


@pytest.mark.exhaustive
def test_r2d2_is_given_the_previous_step_on_atari_and_its_policy_takes_it():
    settings = {"env.previous_step": True, "num_envs": 2, "warmup_steps": 64, "batch_size": 2}
    settings |= {"replay_capacity": 256, "hidden_sizes": "8", "memory_size": 8}
    options = {"steps": 96, "preset": "none", "eval_episodes": 1, "eval_max_steps": 8}
    policy = experiment.train("r2d2", "envpool:Pong-v5", settings=settings, **options)[0].policy()
    # The torso's 8 outputs, Pong's 6 actions or none, the reward, and the core's own 8.
    assert policy.params.weights["memory0/linear"]["w"].shape == (8 + 7 + 1 + 8, 32)
    obs = {"features": np.zeros((4, 84, 84), np.uint8), "previous_action": -1, "previous_reward": 0}
    assert policy.step(policy.init(), obs)[1] in range(6)
