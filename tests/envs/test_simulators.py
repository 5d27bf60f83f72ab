"""The adapters of simulators that step on the host."""

import contextlib
import functools
import random
import sys
import threading
import unittest
from typing import ClassVar

import envpool
import gymnasium
import jax
import numpy as np
import pytest
from dm_env import specs, test_utils
from gymnasium import spaces as gym_spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from own_simulators import Count, DmCount, Gambler, Keys, Picky

from shoal import envs
from shoal.blocks import networks, spaces
from shoal.blocks.errors import InputError
from shoal.envs import catalog, native
from shoal.envs.host import pools
from shoal.envs.suites.gym_spaces import make_spec as spaces_to_spec

TWO = gym_spaces.Discrete(2)


@functools.cache
def keys(count, seed=0):
    return np.asarray(jax.random.key_data(jax.random.split(jax.random.key(seed), count)))


def play(env, actions, live=None):
    """Returns the first observations, and the steps with each field stacked as [time, env, ...]."""
    size = len(actions[0])
    with contextlib.closing(env.open(keys(size), 2)) as pool:
        first, step_keys = np.array(pool.obs.features), np.zeros((size, 2, 2), np.uint32)
        steps = [jax.tree.map(np.array, pool.step(step_keys, now, live)) for now in actions]
    return first, jax.tree.map(lambda *rows: np.stack(rows), *steps)


def vector(mode, terminates, num_envs=2):
    return SyncVectorEnv([lambda: Count(terminates=terminates)] * num_envs, autoreset_mode=mode)


def unshared():
    return AsyncVectorEnv([Count], shared_memory=False, context="spawn")


def fixed_size_factory(terminates):
    return lambda: vector(AutoresetMode.NEXT_STEP, terminates)


SOURCES = {
    "object": lambda terminates: Count(terminates=terminates),
    "factory": lambda terminates: lambda: Count(terminates=terminates),
    "dm_env": lambda terminates: functools.partial(DmCount, terminates=terminates),
    "fixed size": fixed_size_factory,
} | {
    mode.name: lambda terminates, mode=mode: functools.partial(vector, mode, terminates)
    for mode in AutoresetMode
}


@pytest.mark.parametrize("terminates", [True, False])
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_no_step_is_a_reset_and_the_final_observation_is_kept(source, terminates):
    first, steps = play(envs.adapt(source(terminates)), np.arange(15.0).reshape(5, 3, 1))
    acted_on = np.concatenate([first[None], steps.obs.features[:-1]])
    assert acted_on[..., 0].T.tolist() == [[0, 1, 0, 1, 0]] * 3
    assert steps.next_obs.features[..., 0].T.tolist() == [[1, 2, 1, 2, 1]] * 3
    assert steps.reward.tolist() == steps.score.tolist() == np.arange(15).reshape(5, 3).tolist()
    assert steps.last.T.tolist() == steps.over.T.tolist() == [[0, 1, 0, 1, 0]] * 3
    assert steps.discount.T.tolist() == [[1, not terminates, 1, not terminates, 1]] * 3
    assert len(set(acted_on[::2, :, 1].ravel())) == 9
    np.testing.assert_array_equal(acted_on[..., 1], steps.next_obs.features[..., 1])


@pytest.mark.parametrize("suite", ["envpool", "gymnasium"])
def test_a_real_simulators_time_limit_is_not_a_termination(suite):
    env = envs.make(f"{suite}:CartPole-v1", max_episode_steps=2)
    first, steps = play(env, np.ones((4, 3), np.int32))
    assert (env.spec.time_limit, steps.last[:, 0].tolist()) == (2, [False, True] * 2)
    assert steps.discount.all() and (steps.reward == 1).all()
    # A push adds about 0.195 to the cart's speed, which starts within 0.05 of 0.
    np.testing.assert_allclose(
        steps.next_obs.features[:, :, 1].T, [[0.195, 0.39] * 2] * 3, atol=0.06
    )
    assert abs(steps.obs.features[1::2]).max() <= 0.05
    assert len({*first[:, 0], *steps.obs.features[1::2, :, 0].ravel()}) == 9


def test_envpools_steps_match_its_own_without_the_reset_steps():
    actions = np.random.default_rng(0).integers(2, size=(60, 4)).astype(np.int32)
    _, steps = play(envs.make("envpool:CartPole-v1"), actions)
    assert 0 < steps.last.sum(axis=1).max() < 4
    for i, seed in enumerate(pools.seeds(keys(4))):
        alone = envpool.make_gymnasium("CartPole-v1", seed=seed)
        alone.reset()
        for t, action in enumerate(actions[:, i : i + 1]):
            obs, _, terminated, *_ = alone.step(action)
            np.testing.assert_array_equal(steps.next_obs.features[t, i], obs[0])
            assert steps.discount[t, i] != terminated[0]
            obs = alone.step(action)[0] if terminated[0] else obs
            np.testing.assert_array_equal(steps.obs.features[t, i], obs[0])


def test_envs_that_are_not_live_change_nothing_for_the_others():
    env, actions = envs.make("envpool:CartPole-v1"), np.tile(np.int32([0, 1, 0, 1]), (30, 1))
    live = np.array([False, True, False, True])
    whole, some = (play(env, actions, flags)[1] for flags in (None, live))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[:, live], b[:, live]), whole, some)


def test_atari_learns_from_lives_and_clipped_rewards_and_reports_whole_games():
    env = envs.make("envpool:SpaceInvaders-v5")
    assert spaces.is_pixels(env.spec.observation.features)
    first, steps = play(env, np.ones((800, 1), np.int32))
    assert (first.shape, first.dtype) == ((1, 84, 84, 4), np.uint8)
    end = steps.over[:, 0].argmax()
    assert steps.last[: end + 1].sum() == 3
    assert not steps.discount[steps.last].any()
    np.testing.assert_array_equal(steps.reward, np.sign(steps.score))
    # The same game by EnvPool alone, which spends a step on each lost life.
    alone = envpool.make_gymnasium(
        "SpaceInvaders-v5", seed=pools.seeds(keys(1)), episodic_life=True
    )
    np.testing.assert_array_equal(alone.reset()[0].transpose(0, 2, 3, 1), first)
    rewards = [alone.step(np.ones(1, np.int32))[1] for _ in range(end + 3)]
    assert steps.score[: end + 1].sum() == np.sum(rewards) > steps.reward[: end + 1].sum() > 0


def test_ataris_preprocessing_can_be_changed():
    options = {"episodic_life": False, "reward_clip": False, "img_height": 40, "stack_num": 2}
    actions = np.random.default_rng(0).integers(6, size=(100, 1)).astype(np.int32)
    factory = catalog.factory("envpool:Asterix-v5")
    first, plain = play(factory.make(**options), actions)
    assert first.shape == (1, 40, 84, 2)
    assert (plain.last == plain.over).all() and plain.reward.max() >= 5
    sticky = factory.make(**options, repeat_action_probability=0.25)
    assert (play(sticky, actions)[1].obs.features != plain.obs.features).any()


@pytest.mark.parametrize("name", ["HalfCheetah-v4", "CheetahRun-v1", "Pendulum-v1"])
def test_continuous_tasks_take_float32_actions(name):
    env = envs.make(f"envpool:{name}")
    with contextlib.closing(env.open(keys(2), 1)) as pool:
        step = pool.step(None, np.ones((2, *env.spec.action.shape), np.float32), None)
    shapes = jax.tree.map(lambda leaf: (2, *leaf.shape), env.spec.observation)
    assert jax.tree.map(np.shape, step.next_obs) == shapes
    assert np.isfinite(step.reward).all()


def make_spec(observation_space, action_space=TWO, mask=None):
    return spaces_to_spec(observation_space, action_space, None, mask)


def test_spaces_become_specs():
    seen = gym_spaces.Dict(
        action_mask=gym_spaces.MultiBinary(3),
        parts=gym_spaces.Tuple((gym_spaces.Discrete(5), gym_spaces.Box(0, 255, (2,), np.uint8))),
    )
    spec = make_spec(seen, gym_spaces.Discrete(3, start=-1))
    label, pixels = spec.observation.features["parts"]
    assert (label.num_values, spaces.is_pixels(pixels)) == (5, True)
    assert spec.observation.action_mask.shape == (3,)
    assert native.to_env_action(spec, np.array([0, 2])).tolist() == [-1, 1]
    spec = make_spec(TWO, gym_spaces.MultiDiscrete([[2, 3], [4, 5]]))
    assert spaces.num_values(spec) == (2, 3, 4, 5)
    assert native.to_env_action(spec, np.ones((7, 4))).shape == (7, 2, 2)


@pytest.mark.parametrize(
    ("space", "value", "one_hot"),
    [
        (gym_spaces.Discrete(3, start=-1), -1, [1, 0, 0]),
        (gym_spaces.MultiDiscrete([2, 3]), [1, 2], [[0, 1, 0], [0, 0, 1]]),
        (gym_spaces.MultiDiscrete([2, 2], start=[4, 5]), [4, 6], [[1, 0, 0], [0, 0, 1]]),
    ],
)
def test_discrete_observations_are_seen_one_hot(space, value, one_hot):
    assert networks.encode(make_spec(space), np.array(value)).tolist() == one_hot


@pytest.mark.parametrize(
    "mask",
    [
        [[0, 1, 0], [1, 0, 1]],
        [0, 1, 1, 0, 1],
        (np.array([0, 1]), np.array([1, 0, 1])),
        [[False, True], [True, False, True]],
    ],
)
def test_a_mask_in_any_form_gets_a_row_for_each_choice(mask):
    spec = make_spec(TWO, gym_spaces.MultiDiscrete([2, 3]), mask)
    assert native.to_agent_mask(spec, mask).tolist() == [[False, True, False], [True, False, True]]


@pytest.mark.parametrize("mask", [np.ones(4), (np.ones(3), np.ones(2))])
def test_a_mask_that_does_not_fit_is_refused(mask):
    with pytest.raises(InputError, match=r"actions with \(2, 3\) choices"):
        make_spec(TWO, gym_spaces.MultiDiscrete([2, 3]), mask)


def test_stacked_frames_get_their_channels_last_and_codes_are_not_pixels():
    spec = make_spec(gym_spaces.Dict(screen=gym_spaces.Box(0, 255, (2, 5, 6), np.uint8)))
    batch = {"screen": np.arange(180, dtype=np.uint8).reshape(3, 2, 5, 6)}
    assert spec.observation.features["screen"].shape == (5, 6, 2)
    assert native.features_converter(spec)(batch)["screen"][1, 2, 3].tolist() == [75, 105]
    codes = envs.make("envpool:MiniGrid-Empty-5x5-v0").spec.observation.features
    assert not spaces.is_pixels(codes["image"])
    assert spaces.is_categorical(codes["direction"])


@pytest.mark.parametrize(
    ("name", "settings", "limit"),
    [
        ("Highway-v0", {}, 40),
        ("Highway-v0", {"duration": 60, "policy_frequency": 2}, 120),
        ("Parking-v0", {"duration": 200}, 1000),
        ("Game2048-v1", {}, None),
        ("BabyAI-GoToObj-v0", {}, None),
    ],
)
def test_envpools_time_limit_is_the_one_that_the_task_obeys(name, settings, limit):
    assert envs.make(f"envpool:{name}", **settings).spec.time_limit == limit


@pytest.mark.parametrize("name", ["Parking-v0", "LaneKeeping-v0", "SlidingTilePuzzle-v0"])
def test_a_lower_limit_holds_where_envpool_ignores_it(name):
    env = envs.make(f"envpool:{name}", max_episode_steps=2)
    _, steps = play(env, np.zeros((4, 1, *env.spec.action.shape), env.spec.action.dtype))
    assert (steps.last[:, 0].tolist(), steps.discount.all()) == ([False, True] * 2, True)


def test_solving_envpools_maze_on_its_last_step_is_a_termination():
    env = envs.make("envpool:Maze-v0", maze_walls="0", maze_target_position="0,1")
    # Up, into the border, does nothing. Right arrives.
    _, steps = play(env, np.int32([[0, 0]] * 99 + [[0, 1]]))
    assert (steps.last.sum(), steps.discount[-1].tolist()) == (2, [1, 0])


def samples(source, chosen):
    with contextlib.closing(envs.adapt(source).open(keys(3)[chosen], 1)) as pool:
        steps = [pool.step(None, np.zeros(len(chosen), int), None) for _ in range(4)]
    return np.stack([step.next_obs.features for step in steps], axis=1)


@pytest.mark.parametrize(("is_object", "reseeds"), [(False, False), (True, False), (False, True)])
def test_an_env_that_ignores_its_seed_is_repeatable_and_independent(is_object, reseeds):
    source = Gambler() if is_object else functools.partial(Gambler, reseeds)
    np.random.seed(1)
    random.seed(1)
    together, alone = samples(source, [0, 1, 2]), samples(source, [1])
    np.testing.assert_array_equal(together[1], alone[0])
    assert len(np.unique(together[..., :8])) == 3 * 4 * 8
    assert len(np.unique(together[..., 8])) == (1 if is_object else 3)
    if is_object:  # The env was built beforehand, so the user's generators are untouched.
        assert np.random.random() == np.random.RandomState(1).random()
        assert random.random() == random.Random(1).random()


def test_the_users_env_and_its_class_are_left_as_they_were():
    class UserEnv(Count):
        metadata: ClassVar = {}

    env = UserEnv()
    play(envs.adapt(env), np.zeros((3, 2, 1)))
    assert (UserEnv.metadata, env.steps) == ({}, 0)


def test_a_module_registers_its_gymnasium_id(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "counting_envs.py").write_text(
        "import gymnasium\ngymnasium.register('own/Count-v0', 'own_simulators:Count')\n"
    )
    env = envs.make("gymnasium:counting_envs:own/Count-v0", max_episode_steps=1)
    assert play(env, np.zeros((2, 1, 1)))[1].last.all()


def test_a_registered_function_may_add_noise_to_one_of_gymnasiums_envs():
    gymnasium.register("own/Noisy-v0", "own_simulators:noisy")
    env, actions = envs.make("gymnasium:own/Noisy-v0"), np.zeros((1, 1, 1))
    assert play(env, actions)[0].tolist() == play(env, actions)[0].tolist()


def test_as_a_dm_env_a_simulator_takes_its_own_actions():
    env = envs.as_dm_env(envs.adapt(Keys()))
    assert env.action_spec().minimum.tolist() == [5, -1]
    mask = env.reset().observation["action_mask"]
    assert env.step(mask.argmax(axis=1) + np.array([5, -1])).reward == 1


def test_actions_stay_within_the_simulators_own_bounds():
    def act(space, actions):
        return native.to_env_action(make_spec(TWO, space), actions)

    assert act(gym_spaces.Box(-0.1, 0.1, (1,), np.float64), np.float32([[0.1]])).tolist() == [[0.1]]
    assert act(gym_spaces.Box(-1, 1, (2,), np.int32), np.array([[0, 2]])).tolist() == [[-1, 1]]

    class Bounded(DmCount):
        def action_spec(self):
            return specs.BoundedArray((1,), np.float64, -0.1, 0.1)

    assert play(envs.adapt(Bounded), np.float32([[[0.1]]]))[1].reward.tolist() == [[0.1]]


SHARED_ENV = Count()


def locked():
    env = Count()
    env.lock = threading.Lock()
    return env


class LateMask(Count):
    action_space = TWO

    def step(self, action):
        *outcome, _ = super().step([0.0])
        return *outcome, {"action_mask": [1, 0]} if self.steps > 1 else {}


@functools.cache
def pong_factory():
    return catalog.factory("envpool:Pong-v5")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: envs.make("envpool:Pong-v4"), "Did you mean 'envpool:Pong-v5'"),
        (lambda: envs.make("Pong-v5"), "needs its suite"),
        (lambda: pong_factory().make(stack_num=0), "env.stack_num = 0 must be at least"),
        (lambda: pong_factory().make(seed=3), "Unknown setting 'seed'"),
        (lambda: pong_factory().make(mode=7), "envpool:Pong-v5 cannot be made"),
        (lambda: envs.adapt(unshared), "autoreset_mode=AutoresetMode.DISABLED"),
        (lambda: envs.adapt(DmCount()), "Give a function that makes one"),
        (lambda: envs.adapt(envpool.make_gymnasium("CartPole-v1")), "Name the task as envpool:ID"),
        (lambda: envs.adapt(lambda: gymnasium.make_vec("CartPole-v1", 2)), "argument `num_envs`"),
        (lambda: envs.adapt(locked()), "cannot be copied: .*lock"),
        (lambda: envs.adapt(lambda env=SHARED_ENV: env).open(keys(2), 1), "the same Count twice"),
        (lambda: play(envs.adapt(LateMask), np.zeros((2, 1), int)), "gave none when it started"),
        (lambda: envs.make("envpool:Highway-v0", max_episode_steps=41), "Raise env.duration"),
        (lambda: envs.make("gymnasium:no_such_module:Id-v0"), "no module 'no_such_module'"),
        (lambda: envs.make("import:own_simulators.DmCount", seed=1), "env.seed cannot be set"),
    ],
)
def test_a_mistake_is_explained(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_dm_env_whose_factory_takes_no_seed_is_still_seeded():
    first, again = (play(envs.adapt(lambda: DmCount(None)), np.zeros((1, 3, 1)))[0] for _ in "ab")
    assert first.tolist() == again.tolist()
    assert len(set(first[:, 1])) == 3


def test_an_env_needs_no_mask_after_its_last_step():
    class Short(Count):
        action_space = TWO

        def action_masks(self):
            return [[True, False], [False, True]][int(self.obs[0])]

        def step(self, action):
            return super().step([0.0])

    _, steps = play(envs.adapt(Short), np.zeros((2, 1), int))
    assert steps.next_obs.action_mask[:, 0].tolist() == [[False, True], [True, True]]


def test_a_missing_extra_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)  # Importing it now fails.
    with pytest.raises(InputError, match=r'pip install "shoal-rl\[envpool\]"'):
        envs.make("envpool:Pong-v5")


@functools.cache
def host_env(name):
    return envs.on_host(envs.make(name))


class TestAToyAsADmEnv(test_utils.EnvironmentTestMixin, unittest.TestCase):
    name = "toy:counter"

    def make_object_under_test(self):
        return envs.as_dm_env(host_env(self.name))


class TestAMaskedEnvAsADmEnv(TestAToyAsADmEnv):
    name = "toy:masked"


class TestASimulatorAsADmEnv(TestAToyAsADmEnv):
    name = "envpool:CartPole-v1"


def test_as_a_dm_env_a_mask_joins_the_entries_of_a_dict_observation():
    env = envs.as_dm_env(envs.adapt(Picky()))
    obs = env.reset().observation
    assert obs.keys() == env.observation_spec().keys() == {"action_mask", "legal"}
    assert np.flatnonzero(obs["action_mask"]).tolist() == [obs["legal"]]


def test_as_a_dm_env_a_time_limit_keeps_its_discount_and_every_episode_is_new():
    env = envs.as_dm_env(envs.make("toy:counter", length=2), seed=1)
    steps = [env.step(0) for _ in range(4)] + [env.reset()]
    assert [int(step.step_type) for step in steps] == [0, 1, 2, 0, 0]
    assert [step.observation["time"] for step in steps] == [0, 1, 2, 0, 0]
    assert steps[2].discount == 1
    assert len({float(step.observation["draw"]) for step in steps}) == 3
