"""What every online agent must do. An agent joins by a line in `SUBJECTS`."""

import dataclasses
import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import quick_for
from jax.flatten_util import ravel_pytree

from shoal.agents.experiment.config import registry
from shoal.agents.experiment.runners.device import DeviceWave
from shoal.agents.experiment.storage import checkpoints
from shoal.agents.experiment.training import trainer
from shoal.blocks import evaluation, loops, parallel, rollout, schedules, settings, spaces, trees
from shoal.blocks.types import ActorInput, Env
from shoal.envs import toy

pytestmark = pytest.mark.slow


class Subject(NamedTuple):
    """An agent, settings that suit the toy envs, and the kinds of action to try it on.

    Its `value` metric must be its estimate, in the env's units, of the steps in its batch.
    """

    agent: str
    settings: dict
    actions: tuple = ("discrete",)
    steps: int = 20_000


DISCRETE, CONTINUOUS = toy.ACTION_KINDS[:3], toy.ACTION_KINDS[3:]
SMALL = {"num_envs": 16, "unroll_length": 8, "hidden_sizes": (16,), "learning_rate": 0.01}
EPOCHS = SMALL | {"num_minibatches": 2}
REPLAY = SMALL | {"warmup_steps": 128, "replay_capacity": 1024, "batch_size": 32, "num_updates": 8}
REPLAY |= {"max_grad_norm": 0.5, "polyak_rate": 0.05, "target_period": 256}
ATOMS = REPLAY | {"num_atoms": 15}
EXTRAS = {"munchausen": True, "target_update": "polyak", "prioritized": True, "dueling": True}
SEQUENCES = REPLAY | {"sequence_length": 3, "burn_in": 1, "memory_size": 8, "batch_size": 16}
OFTEN, CRITICS = REPLAY | {"policy_delay": 2}, {"critic_hidden_sizes": (16,)}
SAMPLED = {"num_simulations": 4, "num_candidates": 4}
LATENT = REPLAY | SAMPLED | {"model_steps": 2, "n_step": 1, "latent_size": 8, "value_weight": 0.03}
SUBJECTS = {
    "ppo": Subject("ppo", EPOCHS, toy.ACTION_KINDS),
    "ppo-squashed-dpo": Subject(
        "ppo", EPOCHS | {"squash_actions": True, "objective": "dpo"}, CONTINUOUS
    ),
    "ppo-kl": Subject("ppo", EPOCHS | {"objective": "kl"}),
    "a2c": Subject("a2c", SMALL | {"learning_rate": 0.03}, ("discrete", "continuous")),
    "reinforce": Subject("reinforce", SMALL | {"learning_rate": 0.03}, ("discrete", "continuous")),
    "vmpo": Subject("vmpo", EPOCHS, toy.ACTION_KINDS),
    "impala": Subject("impala", SMALL | {"learning_rate": 0.03}, ("discrete", "continuous")),
    "dqn": Subject("dqn", REPLAY | {"huber_delta": 1.0}, DISCRETE),
    "dqn-extras": Subject("dqn", REPLAY | EXTRAS | {"huber_delta": 1.0}),
    "dqn_reg": Subject("dqn_reg", REPLAY | {"huber_delta": 1.0, "value_penalty": 0.02}),
    "c51": Subject("c51", ATOMS | {"min_value": -2.0, "max_value": 12.0}),
    "qrdqn": Subject("qrdqn", REPLAY | {"num_quantiles": 4}),
    "iqn": Subject("iqn", REPLAY | {"num_quantiles": 4, "hidden_sizes": (16, 16)}),
    "rainbow": Subject("rainbow", ATOMS),
    "pqn": Subject("pqn", EPOCHS | {"max_grad_norm": 0.5}, DISCRETE),
    "r2d2": Subject("r2d2", SEQUENCES, DISCRETE[::2]),
    "alphazero": Subject("alphazero", EPOCHS | {"num_simulations": 4}, DISCRETE[:2], steps=8000),
    "alphazero-sampled": Subject("alphazero", EPOCHS | SAMPLED, CONTINUOUS, steps=8000),
    "muzero": Subject("muzero", LATENT, ("discrete", "continuous")),
    "spo": Subject("spo", EPOCHS | {"num_particles": 8}, ("discrete", "continuous")),
    "sac": Subject("sac", REPLAY, CONTINUOUS),
    "sac-discrete": Subject("sac", REPLAY | {"target_entropy_fraction": 0.2}, DISCRETE),
    "redq": Subject("redq", OFTEN | {"num_critics": 3}, ("continuous", "discrete")),
    "droq": Subject("droq", OFTEN, ("continuous", "discrete")),
    "tqc": Subject("tqc", REPLAY | {"critic_quantiles": 5, "dropped_quantiles": 1}, CONTINUOUS),
    "crossq": Subject("crossq", REPLAY | CRITICS, CONTINUOUS),
    "simba": Subject(
        "simba", REPLAY | CRITICS | {"target_entropy": -1.0}, ("continuous", "discrete")
    ),
    "td3": Subject("td3", REPLAY | {"action_noise": 0.5}, CONTINUOUS),
    "ddpg": Subject("ddpg", REPLAY | {"action_noise": 0.5}, CONTINUOUS),
    "td3-simba_v2": Subject(
        "td3", REPLAY | {"action_noise": 0.5, "network": "simba_v2"}, CONTINUOUS
    ),
    "d4pg": Subject("d4pg", REPLAY | {"action_noise": 0.5, "critic_atoms": 15}, CONTINUOUS),
    "fasttd3": Subject(
        "fasttd3",
        REPLAY | {"action_noise": 1.0, "target_noise": 0.2, "critic_atoms": 15},
        CONTINUOUS,
    ),
    "reppo": Subject("reppo", EPOCHS | {"num_bins": 31, "target_entropy": -2.0}, CONTINUOUS),
    "mpo": Subject("mpo", REPLAY | {"target_period": 128}, ("continuous", "discrete")),
    "awr": Subject("awr", REPLAY | {"n_step": 2}, ("discrete", "continuous")),
}

RULES = ("ppo", "impala", "dqn", "pqn", "r2d2", "alphazero", "sac", "td3")
# CI trains these on one task.
MORE_RULES = ("vmpo", "mpo", "awr", "reppo", "muzero", "spo")


def for_each_subject(*quick):
    return pytest.mark.parametrize("subject", quick_for(quick, SUBJECTS, lambda n: [SUBJECTS[n]]))


def for_each_action_kind(*quick, skip=None):
    """CI runs the `quick` subjects on their first kind of action, and ppo on every kind."""
    cases, chosen = {}, []
    for name, subject in SUBJECTS.items():
        for kind in (kind for kind in subject.actions if kind != skip):
            cases[f"{name}-{kind}"] = subject, kind
            if name in quick and (kind == subject.actions[0] or name == "ppo"):
                chosen.append(f"{name}-{kind}")
    return pytest.mark.parametrize(("subject", "kind"), quick_for(chosen, cases, cases.get))


@pytest.fixture(autouse=True)
def _no_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        yield


def build(subject, env, **changes):
    rule = registry.rule(subject.agent)
    config, hypers = rule.split(subject.settings | changes)
    return rule.build(env.spec, config, env), config, hypers


def all_tasks(kind):
    """Returns the toy tasks' names, and one env whose parameter is the index of a task.

    An agent is then compiled once for all of them.
    """
    tasks = {
        "time limit": toy.constant(kind, reward=2.0),
        "termination": toy.constant(kind, reward=2.0, terminates=True),
        "patience": toy.patience(kind),
        "match": toy.match(kind),
    }
    if kind != "continuous":
        tasks["masked"] = toy.masked(kind)
    envs = list(tasks.values())
    spec = envs[-1].spec

    def with_mask(timestep):
        obs, mask = timestep.observation, spec.observation.action_mask
        if mask is not None and obs.action_mask is None:
            obs = obs._replace(action_mask=jnp.ones(mask.shape, bool))
        return timestep._replace(observation=obs)

    def select(task, results):
        states, timesteps = zip(*results, strict=True)
        timestep = jax.tree.map(lambda *x: jnp.stack(x)[task], *map(with_mask, timesteps))
        return (task, states), timestep

    def init(key, task):
        return select(task, [env.init(key, env.params) for env in envs])

    def step(key, state, action):
        task, states = state
        return select(task, [e.step(key, s, action) for e, s in zip(envs, states, strict=True)])

    return list(tasks), Env(spec, np.int32(0), init, step)


@functools.cache
def compile_training(name, kind, config, steps):
    names, env = all_tasks(kind)
    agent = registry.rule(name).build(env.spec, config, env)

    @jax.jit
    def run(hypers, task):
        trained = loops.whole_run(agent, env, config, steps)(jax.random.key(0), hypers, task)
        keys = evaluation.episode_keys(0, jnp.arange(256))
        played = evaluation.evaluate(keys, env, agent.eval_actor, trained.policy, task, 10)
        return trained.metrics, played.returns

    return lambda hypers, task: jax.device_get(run(hypers, np.int32(names.index(task))))


def train_and_play(subject, task, kind=None, **changes):
    """Returns the metrics of training on a task, and the returns of the greedy policy."""
    config, hypers = registry.rule(subject.agent).split(subject.settings | changes)
    run = compile_training(subject.agent, kind or subject.actions[0], config, subject.steps)
    return run(hypers, task)


def test_every_online_agent_is_a_subject():
    assert {name for name in registry.AGENTS if not registry.rule(name).is_offline} <= set(SUBJECTS)


@for_each_subject(*RULES)
def test_values_bootstrap_through_a_time_limit_and_not_through_a_termination(subject):
    no_entropy_bonus = {"learn_temperature": False, "temperature": 0.01}
    # Nothing trains the value of a memory from beyond the time limit, so it need not be exact.
    changes = {"discount": 0.5, "memory": "none", **no_entropy_bonus}
    for task, value in (("time limit", 4), ("termination", 2)):
        metrics, _ = train_and_play(subject, task, **changes)
        assert metrics["value"][-1] == pytest.approx(value, abs=0.1)


@for_each_subject("ppo", "r2d2", "alphazero")
def test_it_waits_where_only_a_time_limit_ends_the_wait(subject):
    _, returns = train_and_play(subject, "patience", discount=0.9)
    assert set(returns) == {1}


@for_each_action_kind(*RULES, *MORE_RULES)
def test_it_learns_to_act_on_what_it_sees(subject, kind):
    _, returns = train_and_play(subject, "match", kind)
    assert returns.mean() > 0.9


@for_each_action_kind(*RULES, skip="continuous")
def test_it_learns_the_best_legal_action_and_never_tries_another(subject, kind):
    metrics, returns = train_and_play(subject, "masked", kind)
    # One illegal action pays 100, which lifts its iteration's mean over 2.
    assert metrics["return"].max() < 1.75
    assert set(returns) == ({1.5} if kind == "joint" else {1, 2})


@for_each_action_kind(*SUBJECTS)
def test_the_state_keeps_its_shapes_and_dtypes(subject, kind):
    env = toy.counter(kind)
    agent, config, hypers = build(subject, env)
    loop = loops.on_device(agent, env, config)
    before = jax.eval_shape(loop.init, jax.random.key(0), hypers)
    after, _ = jax.eval_shape(loop.step, before, schedules.budget(10**4, config).clock(0))
    assert before == after


@for_each_subject("ppo", "r2d2", "alphazero")
def test_new_hypers_and_clocks_need_no_new_trace_and_each_hyper_has_an_effect(subject):
    moved = set()
    # In the first env actions matter, and in the second the steps that follow do.
    for env in (toy.match(subject.actions[0]), toy.counter(subject.actions[0])):
        agent, config, hypers = build(subject, env)
        loop, budget = loops.on_device(agent, env, config), schedules.budget(subject.steps, config)
        chex.clear_trace_counter()
        step = jax.jit(chex.assert_max_traces(loop.step, 1))

        def advance(state, start, step=step, budget=budget):
            for iteration in range(start, start + 4):
                state, _ = step(state, budget.clock(iteration))
            return state

        def outcome(state, agent=agent, budget=budget):
            return jax.tree.leaves(
                (state.agent, agent.policy(state.agent, state.hypers, budget.clock(8)))
            )

        midway = advance(jax.jit(loop.init)(jax.random.key(0), hypers), 0)
        usual = outcome(advance(midway, 4))
        for name, value in vars(midway.hypers).items():
            changed = dataclasses.replace(midway.hypers, **{name: value / 20})
            got = outcome(advance(midway._replace(hypers=changed), 4))
            if not all(map(np.array_equal, got, usual)):
                moved.add(name)
    declared = settings.describe(type(hypers)).values()
    assert moved >= {s.name for s in declared if not s.only or s.only.test(config, env.spec)}


@pytest.mark.parametrize(
    ("name", "width"),
    quick_for(
        ["ppo-2"],
        ["ppo-1", "ppo-2", "rainbow-1", "rainbow-2", "pqn-2", "sac-2", "td3-2"],
        lambda case: (case[:-2], int(case[-1])),
    ),
)
def test_a_run_in_a_population_starts_as_it_does_alone(name, width):
    subject = SUBJECTS[name]
    env = toy.match(subject.actions[0])
    agent, config, hypers = build(subject, env)
    loop, clocks = loops.on_device(agent, env, config), schedules.Budget(4, 1).clock(np.arange(4))
    keys, placement = jax.vmap(jax.random.key)(jnp.array([7, 1, 7])), parallel.place(3, width=width)
    init, step = parallel.population(loop, placement)
    state, _ = step(init((placement.split(keys),), (hypers,)), (clocks, 2))
    together = placement.merge(state.agent)
    alone, _ = jax.jit(lambda: loops.chunk(loop, loop.init(keys[0], hypers), clocks, 2))()
    for run in (0, 2):
        chex.assert_trees_all_close(trees.take(together, run), alone.agent, atol=1e-4)
    with pytest.raises(AssertionError):
        chex.assert_trees_all_close(trees.take(together, 1), alone.agent, atol=1e-4)


@for_each_subject("r2d2")
def test_it_resumes_from_a_checkpoint_as_if_it_had_never_stopped(subject, tmp_path):
    """Four iterations, against two, a save, a load, and two more."""
    env, known = toy.counter(subject.actions[0]), registry.rule(subject.agent).settings
    config, _ = registry.rule(subject.agent).split(subject.settings)
    in_use = {n for n, s in known.items() if not s.only or s.only.test(config, env.spec)}
    chosen = {name: value for name, value in subject.settings.items() if name in in_use}
    request = {"agent": subject.agent, "env": env, "steps": 512, "seeds": 2, "settings": chosen}
    (layout,) = trainer.prepare(request, None, resume=False).layouts
    compiled = layout.program.compile(layout.placement)
    unbroken = DeviceWave(compiled, (0, 1), None)
    unbroken.advance(0, 2)
    checkpoints.write(tmp_path / "saved", 0, unbroken.states())
    resumed = DeviceWave(compiled, (0, 1), checkpoints.read(tmp_path / "saved", range(2)))
    np.testing.assert_equal(resumed.advance(2, 4), unbroken.advance(2, 4))
    np.testing.assert_equal(list(resumed.states()), list(unbroken.states()))


@pytest.mark.parametrize(
    "name",
    quick_for(
        ["ppo", "r2d2"],
        [
            "ppo",
            "impala",
            "pqn",
            "r2d2",
            "alphazero",
            "rainbow",
            "sac",
            "sac-discrete",
            "td3",
            "redq",
            "crossq",
            *("vmpo", "mpo", "awr", "reppo", "muzero", "spo", "fasttd3"),
        ],
    ),
)
def test_split_over_devices_it_learns_from_different_data_and_replicas_stay_identical(name):
    subject = SUBJECTS[name]
    env, rule = toy.match(subject.actions[0]), registry.rule(subject.agent)
    config, hypers = rule.split(subject.settings | {"normalize_observations": True})
    agent = rule.build(env.spec, config, env, axis_name="data")
    train = loops.whole_run(agent, env, config, subject.steps, "data")
    trained = jax.pmap(lambda _: train(jax.random.key(0), hypers), "data")(jnp.arange(2))
    per_device = ("buffer", "return_stats")
    learned = {k: v for k, v in trained.state.agent._asdict().items() if k not in per_device}
    for first, second in jax.tree.leaves(jax.device_get((learned, trained.metrics))):
        np.testing.assert_array_equal(first, second)
    samples = trained.state.collector.lanes.env_state.draw
    assert len(np.unique(samples)) == samples.size == config.num_envs
    assert (trained.metrics["episodes"] == config.num_envs * config.unroll_length).all()
    assert trained.metrics["return"][0, -10:].mean() > 0.7


@pytest.mark.parametrize("name", quick_for(["dqn"], ["dqn", "sac", "td3"]))
def test_with_replay_a_split_update_is_the_mean_of_those_on_each_share(name):
    subject = SUBJECTS[name]
    env, rule, key = (
        toy.counter(subject.actions[0]),
        registry.rule(subject.agent),
        jax.random.key(0),
    )
    plain = {"warmup_steps": 0, "num_updates": 1, "max_grad_norm": np.inf}
    config, hypers = rule.split(subject.settings | plain | {"normalize_observations": False})
    half = dataclasses.replace(config, num_envs=8, batch_size=16, replay_capacity=512)
    clock = schedules.Budget(1, 1).clock(0)

    def change(agent, device_key):
        state, collector = agent.init(key, hypers), rollout.collector(env, agent.actor, 8, 8)
        params = agent.policy(state, hypers, clock)
        _, steps, _ = collector.step(device_key, collector.init(device_key, env.params), params)
        after, _ = agent.step(device_key, state, steps, hypers, clock)
        return ravel_pytree(after.learner)[0] - ravel_pytree(state.learner)[0]

    alone = rule.build(env.spec, half, optimizer=optax.sgd)
    split = rule.build(env.spec, config, optimizer=optax.sgd, axis_name="data")
    keys = jax.random.split(key)
    separate = jax.jit(jax.vmap(lambda device_key: change(alone, device_key)))(keys)
    together = jax.pmap(lambda device_key: change(split, device_key), "data")(keys)
    assert abs(separate[0] - separate[1]).max() > 1e-4
    np.testing.assert_allclose(together, [separate.mean(axis=0)] * 2, atol=1e-6)


@for_each_subject("ppo")
def test_the_whole_run_works_under_a_users_own_pmap_and_vmap(subject):
    env = toy.match(subject.actions[0])
    agent, config, hypers = build(subject, env)
    train = loops.whole_run(agent, env, config, subject.steps)
    rates = jnp.array([[0, hypers.learning_rate]] * 2)

    def outcome(key, rate):
        metrics = train(key, dataclasses.replace(hypers, learning_rate=rate)).metrics
        return metrics["return"][-10:].mean(), metrics["value"][-10:].mean()

    keys = jax.random.split(jax.random.key(0), (2, 2))
    returns, values = jax.pmap(jax.vmap(outcome))(keys, rates)
    assert (returns[:, 1] > 0.7).all()
    # Weights that never move may act well by luck, but they do not also know it.
    assert ((returns < 0.7) | (abs(values - 1) > 0.5))[:, 0].all()


@for_each_action_kind("ppo", "r2d2", "alphazero", "sac")
def test_actions_fit_their_spec(subject, kind):
    env = toy.counter(kind)
    agent, _, hypers = build(subject, env)
    params = agent.policy(
        jax.jit(agent.init)(jax.random.key(0), hypers), hypers, schedules.Budget(1, 1).clock(0)
    )
    inputs = ActorInput(spaces.zeros(env.spec.observation), jnp.array(True))
    for actor in (agent.actor, agent.eval_actor):
        act = jax.jit(jax.vmap(actor.step, (0, None, None, None)))
        _, actions, _ = act(jax.random.split(jax.random.key(1), 64), params, actor.init(), inputs)
        for action in np.asarray(actions):
            env.spec.action.validate(action)
        assert (len(np.unique(actions, axis=0)) == 1) == (actor is agent.eval_actor)
