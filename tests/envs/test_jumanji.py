import chex
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pytest
from cases import quick_for
from commands import run

from shoal import envs
from shoal.agents import experiment
from shoal.blocks import distributions, networks, spaces
from shoal.blocks.errors import InputError
from shoal.envs.suites.jumanji import adapter as jumanji_adapter

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Sokoban-v0 plays two toy levels"),
]

KEY = jax.random.key(0)
# A set whose last mask is empty, a grid with a joint mask, and a team.
QUICK = ("TSP-v1", "Minesweeper-v0", "LevelBasedForaging-v0")


@pytest.mark.parametrize("name", quick_for(QUICK, sorted(jumanji.registered_environments())))
def test_it_trains_and_evaluates_with_ppo(name):
    small = "--set=num_envs=4 --set=unroll_length=64 --set=num_epochs=1 --set=num_minibatches=2"
    flags = f"--agent=ppo --env=jumanji:{name} --steps=512 --eval_episodes=2 --out=run {small}"
    assert not run("train", *flags.split(), *["--set=env.levels=toy"] * (name == "Sokoban-v0"))
    runs = experiment.load("run")
    assert runs.table["status"].tolist() == ["ok"]
    assert np.isfinite(runs.evaluations["return"]).sum() == 2
    assert np.isfinite(runs.training[["loss", "entropy", "approx_kl"]]).all(axis=None)


def test_a_saved_policy_takes_jumanjis_own_observation():
    settings = {"env.num_cities": 5, "num_envs": 4, "unroll_length": 8, "embedding_size": 8}
    runs = experiment.train("pqn", "TSP-v1", steps=64, settings=settings, verbose=False)
    runs[0].policy().save("policy.safetensors")
    policy = experiment.load_policy("policy.safetensors")
    generator = jumanji.environments.routing.tsp.generator.UniformGenerator(5)
    env, tour = jumanji.make("TSP-v1", generator=generator), []
    state, timestep = env.reset(KEY)
    while not timestep.last():
        tour.append(int(policy(timestep.observation)))
        assert tour[-1] == runs[0].policy()(timestep.observation)
        state, timestep = jax.jit(env.step)(state, tour[-1])
    assert sorted(tour) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("name", "settings", "feature", "shape"),
    [
        ("Knapsack-v1", {"num_items": 7}, "weights", (7,)),
        ("Maze-v0", {"num_rows": 5}, "walls", (5, 10)),
        ("Minesweeper-v0", {"num_cols": 4, "num_mines": 3}, "board", (10, 4)),
        ("Game2048-v1", {"board_size": 3}, "board", (3, 3)),
        ("Connector-v3", {"grid_size": 6, "num_agents": 2}, "grid", (6, 6)),
        ("RubiksCube-partly-scrambled-v0", {"cube_size": 2}, "cube", (6, 2, 2)),
        ("MMST-v0", {"num_nodes": 30, "time_limit": 9}, "node_types", (30,)),
    ],
)
def test_a_generators_sizes_are_settings(name, settings, feature, shape):
    assert envs.make(name, **settings).spec.observation.features[feature].shape == shape


@pytest.mark.parametrize("name", ["Knapsack-v1", "RobotWarehouse-v0", "Connector-v3"])
def test_settings_at_their_defaults_give_the_registered_env(name):
    recipe = jumanji_adapter.factory(name)
    given = {name: x for name, x in recipe.defaults().items() if x is not None}
    ours, theirs = recipe.make(**given), envs.adapt(jumanji.make(name))
    chex.assert_trees_all_equal(*(jax.jit(env.init)(KEY, ())[1] for env in (ours, theirs)))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Knapsack-v1", {"num_items": 0}, "env.num_items = 0 must be at least 1"),
        ("Maze-v0", {"time_limit": 0}, "env.time_limit = 0 must be at least 1"),
        ("SearchAndRescue-v0", {"env_size": 0.0}, "must be above 0"),
        ("Cleaner-v0", {"num_rows": 5}, "env.num_cols = 10 must be equal"),
        ("BinPack-v2", {"max_num_ems": 20}, "env.obs_num_ems = 40 must be at most"),
        ("MMST-v0", {"num_nodes": 18}, "env.num_edges = 72 must be at most 45"),
    ],
)
def test_sizes_that_cannot_work_are_refused(name, settings, message):
    with pytest.raises(InputError, match=message):
        envs.make(name, **settings)


def test_a_team_is_paid_the_sum_of_its_rewards():
    raw, env = jumanji.make("Connector-v3"), envs.make("Connector-v3")
    state, _ = jax.jit(env.init)(KEY, ())
    action = jnp.zeros(10, jnp.int32)
    own, team = jax.jit(raw.step)(state, action)[1], jax.jit(env.step)(KEY, state, action)[1]
    assert own.reward.shape == (10,)
    assert team.reward == pytest.approx(sum(own.reward.tolist())) != 0


@pytest.mark.parametrize("name", ["Connector-v3", "LevelBasedForaging-v0", "SearchAndRescue-v0"])
def test_a_teams_time_limit_is_no_termination(name):
    env = envs.make(name, time_limit=2)
    (state, _), step, ends = jax.jit(env.init)(KEY, ()), jax.jit(env.step), []
    for _ in range(2):
        state, timestep = step(KEY, state, spaces.zeros(env.spec.action))
        ends.append((timestep.last(), timestep.discount))
    assert ends == [(False, 1), (True, 1)]


def test_finding_every_target_is_a_termination():
    env = envs.make("SearchAndRescue-v0", time_limit=1)
    state, _ = env.init(KEY, ())
    state = state.replace(targets=state.targets.replace(found=~state.targets.found))
    assert jax.jit(env.step)(KEY, state, jnp.zeros((2, 2)))[1].discount == 0


@pytest.mark.parametrize(
    "name", ["Game2048-v1", "Minesweeper-v0", "GraphColoring-v1", "Cleaner-v0"]
)
def test_every_label_that_turns_up_has_an_embedding(name):
    env = envs.make(name)

    def advance(carry, key):
        state, timestep = carry
        action = distributions.uniform_action(key, env.spec, timestep.observation.action_mask)
        return env.step(key, state, action), networks.encode(
            env.spec, timestep.observation.features
        )

    _, seen = jax.lax.scan(advance, env.init(KEY, ()), jax.random.split(KEY, 12))
    features = env.spec.observation.features
    (labels,) = (seen[name] for name, leaf in features.items() if spaces.as_feature(leaf).labels)
    assert (labels.sum(axis=-1) == 1).all()
