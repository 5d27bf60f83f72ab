import json
import subprocess
import sys

import gymnax
import haiku as hk
import jax
import jax.numpy as jnp
import linear_agent
import numpy as np
import own_envs
import pytest
import safetensors
from commands import LINEAR, SAVED, contents, train_linear

from shoal import envs
from shoal.agents import experiment
from shoal.agents.experiment import InputError
from shoal.agents.experiment.results import policy_specs
from shoal.agents.experiment.storage import env_specs, policy_files

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")

KEY, TWO = jax.random.key(0), jnp.array([2.0])
TINY = {"num_envs": 4, "unroll_length": 2, "num_minibatches": 1, "num_epochs": 1}


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    """Three policies that end with weights 1, 2 and 3, and have half of those at step 4."""
    out = tmp_path_factory.mktemp("linear")
    sweep = {"weight": [0.25, 0.5, 0.75]}
    train_linear(steps=8, sweep=sweep, settings={"growth": 2}, eval_every=4, out=out)
    return experiment.load(out, **LINEAR)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Runs of two groups, interleaved: weights 1, 1, 2, 2, of which the odd ones count steps."""
    sweep = {"weight": [1, 2], "counts": [False, True]}
    return train_linear(sweep=sweep, out=tmp_path_factory.mktemp("mixed"))


def train_ppo(env, out, **options):
    common = {"steps": 8, "eval_episodes": 2, "settings": TINY, "preset": "none", "verbose": False}
    return experiment.train("ppo", env, out=out, **common | options)


@pytest.fixture(scope="module")
def snake(tmp_path_factory):
    """An untrained PPO policy for Snake, which has a mask and features of its own class."""
    spec = env_specs.spec_to_json(envs.make(own_envs.small_snake).spec)
    description = {"agent": "ppo", "env": "jumanji:Snake-v1", "own_parts": [], "jax_modes": {}}
    description |= {"settings": {"hidden_sizes": [4]}, "spec": spec}
    template = policy_specs.rebuild(description, None, None).template
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), template)
    path = tmp_path_factory.mktemp("snake") / "policy"
    path.write_bytes(policy_files.encode_policy(description, params))
    return experiment.load_policy(path)


def test_a_batch_takes_one_observation_for_all_or_one_for_each(linear):
    policy = linear.policy()
    assert policy(TWO).ravel().tolist() == [2, 4, 6]
    assert policy(np.array([[1], [10], [100]])).ravel().tolist() == [1, 20, 300]
    assert linear[1].policy()(TWO).tolist() == policy[1]([2]).tolist() == [4]


def test_subsets_the_best_and_snapshots(linear):
    for policy, expected in [
        (linear[[2, 0]].policy(), [[6], [2]]),
        (linear.policy()[::-2], [[6], [2]]),
        (linear[linear.table["weight"] < 0.6].policy(), [[2], [4]]),
        (linear.best().policy(), [6]),
        (linear.best_configuration().policy(), [[6]]),
        (linear.policy(step=4), [[1], [2], [3]]),
    ]:
        assert policy(TWO).tolist() == expected
    with pytest.raises(InputError, match="nearest are at 0, 4, 8"):
        linear.policy(step=5)


def test_a_policy_is_a_pytree_for_jit_and_vmap(linear):
    over_envs = jax.jit(lambda policy, obs: jax.vmap(policy)(obs))
    assert over_envs(linear.policy(), jnp.array([[1], [2]]))[..., 0].tolist() == [
        [1, 2, 3],
        [2, 4, 6],
    ]
    assert linear[2].policy().params["weight"] == 3


def test_a_batch_is_mapped_and_indexed_like_any_stacked_pytree(linear):
    batch, obs = linear.policy(), jnp.array([[1.0], [10], [100]])
    assert jax.vmap(lambda policy, x: policy(x))(batch, obs).tolist() == [[1], [20], [300]]
    assert jax.lax.map(lambda policy: policy(TWO), batch).tolist() == [[2], [4], [6]]
    assert jax.tree.map(lambda x: x[2], batch)(TWO).tolist() == [6]
    assert jax.tree.map(lambda x: x[1:], batch)(TWO).tolist() == [[4], [6]]
    assert jax.tree.map(lambda x: x.mean(0), batch)(TWO).tolist() == [4]
    assert jax.jit(lambda i: batch[i](TWO))(1).tolist() == [4]
    assert jax.jit(lambda i: batch[i](TWO))(jnp.array([2, 0])).tolist() == [[6], [2]]
    assert jax.grad(lambda policy: policy(TWO)[0])(batch[0]).params["weight"] == 2
    restacked = jax.tree.map(lambda *xs: jnp.stack(xs), batch[2], batch[0])
    assert (len(restacked), restacked(TWO).tolist()) == (2, [[6], [2]])


def test_memory_is_mapped_with_its_policies_and_mixed_networks_are_refused(mixed):
    counting = mixed.policy()[1::2]
    step = jax.vmap(lambda policy, memory: policy.step(memory, TWO))
    assert step(counting, step(counting, counting.init())[0])[1].tolist() == [[4], [6]]
    for attempt in (jax.vmap(lambda policy: policy(TWO)), lambda p: jax.jit(p.__getitem__)(0)):
        with pytest.raises(InputError, match="different networks"):
            attempt(mixed.policy())


def test_an_agent_with_no_predictions_says_so(linear):
    with pytest.raises(InputError, match=r"gives only actions"):
        linear.policy().predict(TWO)


def test_a_key_samples_with_noise_of_its_own_for_each_run(linear):
    policy, keys = linear.policy(), jax.random.split(KEY, 3)
    assert len(np.unique(policy(jnp.zeros(1), key=jax.random.PRNGKey(0)))) == 3
    assert policy(TWO, key=keys)[1] == policy[1](TWO, key=keys[1])


def test_a_wrong_shape_gets_the_expected_one(linear):
    with pytest.raises(InputError, match=r"shape \(1,\) for all .* \(3, 1\) .* got \(2, 1\)"):
        linear.policy()(jnp.zeros((2, 1)))
    with pytest.raises(InputError, match=r"shape \(1,\), but got \(3, 1\)"):
        jax.jit(linear[0].policy())(jnp.zeros((3, 1)))


def test_a_batch_spans_groups_and_carries_memory(mixed):
    policy = mixed.policy()
    memory, actions = policy.init(), []
    for first in (True, False, jnp.array([False, True, False, False])):
        memory, action = policy.step(memory, TWO, first=first)
        actions.append(action.ravel().tolist())
    assert actions == [[2, 3, 4, 5], [2, 4, 4, 6], [2, 3, 4, 7]]
    with pytest.raises(InputError, match="has memory"):
        policy(TWO)


def test_a_saved_policy_has_its_normaliser_and_does_not_update_it():
    runs = train_linear(steps=4, settings={"normalize_observations": True})
    runs[0].policy().save("policy.safetensors")
    policy = experiment.load_policy("policy.safetensors", agent=linear_agent)
    np.testing.assert_allclose([policy([9]), policy([9])], 2.2361, atol=1e-4)


def test_a_saved_policy_describes_its_own_run_however_it_was_reached(linear):
    linear.policy(step=4)[1:][1].save("from_batch")
    described = json.loads(safetensors.safe_open("from_batch", "numpy").metadata()["shoal"])
    assert (described["run"], described["step"], described["settings"]["weight"]) == (2, 4, 0.75)


@pytest.mark.slow
def test_raw_gymnax_in_a_while_loop_and_a_new_process_with_no_config():
    """The saved directory has two groups of DQN runs, whose networks differ."""
    path = SAVED / "version-2/run"
    runs = experiment.load(path)[[0, 2]]
    policy, (env, params) = runs.policy(step=64), gymnax.make("CartPole-v1")

    def advance(carry):
        obs, state, done, lengths = carry
        obs, state, _, ended, cut, _ = jax.vmap(env.step, (None, 0, 0))(KEY, state, policy(obs))
        return obs, state, done | ended | cut, lengths + ~done

    start = *jax.vmap(env.reset)(jnp.stack([KEY] * 2)), jnp.zeros(2, bool), jnp.zeros(2, int)
    *_, lengths = jax.lax.while_loop(lambda carry: ~carry[2].all(), advance, start)
    for single, length in zip(policy, lengths, strict=True):
        (obs, state), done, steps = env.reset(KEY, params), False, 0
        while not done:
            obs, state, _, ended, cut, _ = env.step(KEY, state, single(obs), params)
            done, steps = ended | cut, steps + 1
        assert steps == length

    runs[0].policy().save("policy.safetensors")
    probes = np.random.default_rng(0).normal(0, 0.1, (64, 4)).tolist()
    program = f"""if True:
        from shoal.agents import experiment
        saved = experiment.load_policy("policy.safetensors")
        for policy in experiment.load({str(path)!r})[0].policy(), saved:
            print([int(policy(obs)) for obs in {probes}])"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    expected = jax.vmap(runs[0].policy())(np.array(probes)).tolist()
    assert set(expected) == {0, 1}
    assert printed.splitlines() == [str(expected)] * 2


def test_raw_jumanji_observations_bring_their_mask(snake):
    _, timestep = jax.jit(own_envs.small_snake().reset)(jax.random.PRNGKey(0))
    batch = jax.tree.map(lambda x: jnp.stack([x, x]), snake)
    for legal in range(4):
        obs = timestep.observation._replace(action_mask=jnp.arange(4) == legal)
        assert snake(obs) == legal
        assert batch(obs).tolist() == [legal] * 2
    with pytest.raises(InputError, match="trained with an action mask"):
        snake(timestep.observation.grid)


def test_artifacts_run_without_shoal(snake, linear, mixed):
    snake.export("snake.jax")
    linear[1].policy().export("sampled.jax", sampled=True)
    mixed[1].policy().export("memory.jax")
    program = """if True:
        import json, sys
        sys.modules["shoal"] = sys.modules["haiku"] = None
        import jax, numpy as np
        snake, sampled, counting = (
            jax.export.deserialize(bytearray(open(f"{name}.jax", "rb").read()))
            for name in ("snake", "sampled", "memory")
        )
        obs = {"grid": np.zeros((4, 5, 5, 5), "f4"), "step_count": np.zeros(4, "i4")}
        twos, first = np.float32([[2]] * 2), np.array([False, True])
        memory, actions = counting.call(twos, memory=[np.float32([7, 7])], first=first)
        print(json.dumps([
            snake.call(obs | {"action_mask": np.eye(4, dtype=bool)}).tolist(),
            sampled.call(np.full((999, 1), 2, "f4"), key=jax.random.PRNGKey(0)).tolist(),
            [memory[0].tolist(), actions.tolist()],
        ]))"""
    masked, sampled, counted = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert (masked, counted) == ([0, 1, 2, 3], [[8, 1], [[10], [3]]])
    assert (np.mean(sampled), np.std(sampled)) == pytest.approx((4, 1), abs=0.1)


def test_your_own_network_and_classes_of_features_are_passed_in_again():
    def network(obs, num_outputs):
        return hk.Linear(num_outputs)(obs.features.zeta), hk.Linear(1)(obs.features.alpha)

    runs = train_ppo(own_envs.named(), "out", network=network)
    runs[0].policy().save("policy.safetensors")
    view = own_envs.View(TWO, jnp.zeros(2))
    loaded = experiment.load_policy("policy.safetensors", network=network)
    assert loaded(view) == runs[0].policy()(view)
    assert runs.evaluate().equals(runs.evaluations)
    with pytest.raises(InputError, match="your own network"):
        experiment.load("out").policy()
    with pytest.raises(InputError, match="does not fit this agent and network"):
        experiment.load_policy(
            "policy.safetensors", network=lambda _, n: (jnp.zeros(n), jnp.zeros(1))
        )


def test_code_that_a_directory_names_is_imported_only_if_it_is_given_again(linear):
    runs = experiment.load(linear.path)
    assert runs.best().eval_return == 48
    with pytest.raises(InputError, match="Give it again: --agent=import:linear_agent"):
        runs.policy()
    both = r"Give it again: --agent=import:linear_agent --env=import:own_envs\.odd"
    with pytest.raises(InputError, match=both):
        runs.evaluate()


def test_saving_takes_one_policy_and_overwrites_nothing(linear, tmp_path):
    (tmp_path / "mine").write_text("kept")
    with pytest.raises(InputError, match="already exists"):
        linear[0].policy().save("mine")
    with pytest.raises(InputError, match="batch of 3"):
        linear.policy().export("other")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_files_that_are_written_together_appear_at_the_end_or_not_at_all(linear, tmp_path):
    with pytest.raises(InputError, match="batch of 3"), experiment.write_together("a", "b"):
        linear[0].policy().save("a")
        linear.policy().save("b")
    with experiment.write_together("a", "new/b", "unused"):
        linear[0].policy().save("a")
        linear[1].policy().save("new/b")
        assert not list(tmp_path.iterdir())
    assert contents(".").keys() == {"a", "new/b"}
    assert experiment.load_policy("new/b", agent=linear_agent).params["weight"] == 2


def test_an_unknown_option_of_an_evaluation_gets_a_suggestion(linear):
    with pytest.raises(InputError, match=r"no option 'eval_sed'\. Did you mean 'eval_seed'"):
        linear.evaluate(eval_sed=1)
    with pytest.raises(InputError, match="save_video has no option 'seeds'"):
        linear[0].save_video("a.gif", seeds=2)


def test_transposed_scalar_and_bfloat16_arrays_are_saved_right(tmp_path):
    tree = {
        "t": np.arange(6).reshape(2, 3).T,
        "s": np.float32(2),
        "h": jnp.full(2, 1.5, jnp.bfloat16),
    }
    (tmp_path / "file").write_bytes(policy_files.to_bytes(tree, {}))
    _, arrays = policy_files.read_arrays(tmp_path / "file", dict, "")
    got = {name: array.tolist() for name, array in arrays.items()}
    assert got == {"t": [[0, 3], [1, 4], [2, 5]], "s": 2, "h": [1.5, 1.5]}
