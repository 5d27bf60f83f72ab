import chex
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import own_envs
import pytest
from cases import quick_for
from commands import run
from episodes import play_episode, quick_jit

from shoal import envs
from shoal.agents import experiment
from shoal.blocks import distributions, networks, spaces
from shoal.blocks.errors import InputError
from shoal.envs.suites.jumanji import adapter as jumanji_adapter

pytestmark = pytest.mark.filterwarnings("ignore:Sokoban-v0 plays two toy levels")

KEY = jax.random.key(0)
# A set whose last mask is empty, a grid with a joint mask, and a team.
QUICK = ("TSP-v1", "Minesweeper-v0")


def first_legal(obs):
    return np.argmax(obs.action_mask)


@pytest.mark.slow
@pytest.mark.parametrize("name", quick_for(QUICK, sorted(jumanji.registered_environments())))
def test_it_trains_and_evaluates_with_ppo(name):
    small = "--set=num_envs=4 --set=unroll_length=64 --set=num_epochs=1 --set=num_minibatches=2"
    flags = f"--agent=ppo --env=jumanji:{name} --steps=512 --eval_episodes=2 --out=run {small}"
    assert not run("train", *flags.split(), *["--set=env.levels=toy"] * (name == "Sokoban-v0"))
    runs = experiment.load("run")
    assert runs.table["status"].tolist() == ["ok"]
    assert np.isfinite(runs.evaluations["return"]).sum() == 2
    assert np.isfinite(runs.training[["loss", "entropy", "approx_kl"]]).all(axis=None)


@pytest.mark.slow
def test_a_saved_policy_takes_jumanjis_own_observation():
    settings = {"env.num_cities": 5, "num_envs": 4, "unroll_length": 8, "embedding_size": 8}
    runs = experiment.train(
        "pqn", "TSP-v1", steps=64, settings=settings, eval_episodes=0, verbose=False
    )
    runs[0].policy().save("policy.safetensors")
    policy = experiment.load_policy("policy.safetensors")
    generator = jumanji.environments.routing.tsp.generator.UniformGenerator(5)
    env, tour = jumanji.make("TSP-v1", generator=generator), []
    (state, timestep), step = quick_jit(env.reset)(KEY), quick_jit(env.step)
    while not timestep.last():
        tour.append(int(policy(timestep.observation)))
        assert tour[-1] == runs[0].policy()(timestep.observation)
        state, timestep = step(state, tour[-1])
    assert sorted(tour) == [0, 1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "feature", "shape"),
    [
        ("Knapsack-v1", {"num_items": 7}, "weights", (7,)),
        ("Maze-v0", {"num_rows": 5}, "walls", (5, 10)),
        ("Minesweeper-v0", {"num_cols": 4, "num_mines": 3}, "board", (10, 4)),
        ("Game2048-v1", {"board_size": 3}, "board", (3, 3)),
        ("RubiksCube-partly-scrambled-v0", {"cube_size": 2}, "cube", (6, 2, 2)),
    ],
)
def test_a_generators_sizes_are_settings(name, settings, feature, shape):
    assert envs.make(name, **settings).spec.observation.features[feature].shape == shape


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Knapsack-v1", "RobotWarehouse-v0", "Connector-v3"])
def test_settings_at_their_defaults_make_the_registered_env(name):
    factory = jumanji_adapter.factory(name)
    defaults = {name: x for name, x in factory.defaults().items() if x is not None}
    ours, theirs = (
        jax.make_jaxpr(env.init)(KEY, ())
        for env in (factory.make(**defaults), envs.adapt(jumanji.make(name)))
    )
    assert str(ours) == str(theirs)
    chex.assert_trees_all_equal(ours.consts, theirs.consts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Knapsack-v1", {"num_items": 0}, "env.num_items = 0 must be at least 1"),
        ("Maze-v0", {"time_limit": 0}, "env.time_limit = 0 must be at least 1"),
        ("SearchAndRescue-v0", {"env_size": 0.0}, "must be above 0"),
        ("Cleaner-v0", {"num_rows": 5}, "env.num_cols = 10 must be equal"),
        ("BinPack-v2", {"max_num_ems": 20}, "env.obs_num_ems = 40 must be at most"),
    ],
)
def test_sizes_that_cannot_work_are_refused(name, settings, message):
    with pytest.raises(InputError, match=message):
        envs.make(name, **settings)


@pytest.mark.slow
def test_mmst_has_its_sizes_checked_and_set_and_is_not_rendered_blank():
    factory = jumanji_adapter.factory("MMST-v0")
    with pytest.raises(InputError, match=r"env.num_edges = 72 must be at most 45"):
        factory.make(num_nodes=18)
    env = factory.make(num_nodes=30, time_limit=9)
    assert env.spec.observation.features["node_types"].shape == (30,)
    state = jax.device_get(quick_jit(env.init)(KEY, ())[0])
    assert env.render([state, state]).frames[0].std() > 10


@pytest.mark.slow
def test_connectors_agents_share_the_sum_of_their_rewards_and_a_time_limit():
    env = envs.make("Connector-v3", grid_size=6, num_agents=2, time_limit=2)
    assert env.spec.observation.features["grid"].shape == (6, 6)
    action = np.zeros(2, np.int32)
    states, timesteps = play_episode(env, lambda _: action)
    assert (len(timesteps) - 1, timesteps[-1].discount) == (2, 1)
    generator = type(jumanji.make("Connector-v3")._generator)(grid_size=6, num_agents=2)
    raw = jumanji.make("Connector-v3", generator=generator)
    rewards = quick_jit(raw.step)(states[0], action)[1].reward
    assert rewards.shape == (2,)
    assert timesteps[1].reward == pytest.approx(sum(rewards.tolist())) != 0


@pytest.mark.parametrize(
    ("name", "choose_action"),
    [
        ("Snake-v1", first_legal),
        ("RubiksCube-v0", lambda _: np.zeros(3, int)),
        pytest.param("LevelBasedForaging-v0", lambda _: np.zeros(2, int), marks=pytest.mark.slow),
    ],
)
def test_a_time_limit_is_not_a_termination(name, choose_action):
    env = envs.make(f"jumanji:{name}", time_limit=3)
    _, timesteps = play_episode(env, choose_action)
    assert (len(timesteps) - 1, env.spec.time_limit, timesteps[-1].discount) == (3, 3, 1)


def test_a_termination_at_the_time_limit_is_still_a_termination():
    env = envs.adapt(jumanji.make("Snake-v1", num_rows=2, num_cols=2, time_limit=1))
    _, (_, last) = play_episode(env, lambda obs: np.argmin(obs.action_mask))
    assert last.discount == 0


@pytest.mark.slow
def test_search_and_rescue_terminates_at_its_time_limit_only_if_every_target_is_found():
    env = envs.adapt(jumanji.make("SearchAndRescue-v0", time_limit=2))
    assert (spaces.is_continuous(env.spec), env.spec.time_limit) == (True, 2)
    step, action = quick_jit(env.step), np.zeros((2, 2), np.float32)
    state, first = step(KEY, quick_jit(env.init)(KEY, ())[0], action)
    all_found = state.replace(targets=state.targets.replace(found=state.targets.found | True))
    timesteps = first, step(KEY, state, action)[1], step(KEY, all_found, action)[1]
    assert [(t.last(), t.discount) for t in timesteps] == [(False, 1), (True, 1), (True, 0)]


def test_a_step_samples_from_the_key_that_it_is_given():
    env = envs.make("jumanji:Game2048-v1")
    state, timestep = quick_jit(env.init)(KEY, ())
    step, action = quick_jit(env.step), first_legal(timestep.observation)
    after = [step(jax.random.key(seed), state, action)[1].observation for seed in range(16)]
    assert len(np.unique([obs.features["board"] for obs in after], axis=0)) > 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "joint", "choices", "mask_shape"),
    [
        ("Tetris-v0", True, (4, 10), (4, 10)),
        ("Cleaner-v0", False, (4, 4, 4), (3, 4)),
        ("MultiCVRP-v0", False, (21, 21), (2, 21)),
    ],
)
def test_joint_and_per_row_masks_are_told_apart(name, joint, choices, mask_shape):
    spec = envs.make(name).spec
    got = spec.joint_mask, spaces.num_values(spec), spec.observation.action_mask.shape
    assert got == (joint, choices, mask_shape)


def test_a_wrapper_that_expects_a_batch_is_refused():
    batched = jumanji.wrappers.VmapWrapper(own_envs.small_snake())
    with pytest.raises(InputError, match="without AutoResetWrapper and VmapWrapper"):
        envs.adapt(jumanji.wrappers.MultiToSingleWrapper(batched))


def test_a_users_env_has_its_discrete_arrays_seen_as_labels():
    class Dial(jumanji.Environment):
        observation_spec = jumanji.specs.DiscreteArray(5)
        action_spec = jumanji.specs.DiscreteArray(2)

        def reset(self, key):
            return (), jumanji.types.restart(jnp.int32(0))

        def step(self, state, action):
            return (), jumanji.types.termination(jnp.float32(1), jnp.int32(4))

    assert envs.adapt(Dial()).spec.observation.features.labels == range(5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Game2048-v1", "Minesweeper-v0", "GraphColoring-v1", "Cleaner-v0"]
)
def test_every_label_that_occurs_has_an_embedding(name):
    env = envs.make(name)

    def advance(carry, key):
        state, timestep = carry
        action = distributions.uniform_action(key, env.spec, timestep.observation.action_mask)
        encoded = networks.encode(env.spec, timestep.observation.features)
        return env.step(key, state, action), encoded

    def play():
        return jax.lax.scan(advance, env.init(KEY, ()), jax.random.split(KEY, 12))[1]

    seen, features = jax.device_get(quick_jit(play)()), env.spec.observation.features
    (labels,) = (seen[name] for name, leaf in features.items() if spaces.as_feature(leaf).labels)
    assert (labels.sum(axis=-1) == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Maze-v0", "Knapsack-v1"])
def test_an_episodes_frames_differ(name):
    env = envs.make(name)
    states, _ = play_episode(env, first_legal, max_steps=1)
    (first, *_, last), _ = env.render(states)
    assert (first.dtype, first.shape[-1]) == (np.uint8, 3)
    assert (first != last).any()
