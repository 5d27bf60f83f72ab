"""ONNX models, and what policies predict. onnxruntime and hand arithmetic are the references."""

import io
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import own_envs
import pytest
from cases import quick_for
from commands import SAVED, stop_at
from dm_env import specs

from shoal import envs
from shoal.agents import experiment
from shoal.agents.experiment import InputError, Stop
from shoal.agents.experiment.common import files, pytrees
from shoal.agents.experiment.config import registry
from shoal.agents.experiment.results import policy_specs
from shoal.agents.experiment.results.exports import onnx_rules
from shoal.agents.experiment.storage import env_specs, policy_files
from shoal.blocks import spaces
from shoal.blocks.types import EnvSpec, Observation
from shoal.envs import native

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take", "ignore:Runs .* did not fin")

VECTOR = specs.Array((3,), np.float32)
BOX = specs.BoundedArray((2,), np.float32, -2, 3)


def pixels(*shape):
    return specs.BoundedArray(shape, np.uint8, 0, 255)


def masked(features, action, *shape, **more):
    return EnvSpec(Observation(features, specs.Array(shape, bool)), action, **more)


def simulator(features, action):
    return native.make_spec(Observation(features), action, None)


SPECS = {
    "vector": lambda: EnvSpec(Observation(VECTOR), specs.DiscreteArray(4)),
    "masked": lambda: masked(VECTOR, specs.DiscreteArray(4), 4),
    "rows": lambda: masked(VECTOR, spaces.multi_discrete((2, 3)), 2, 3),
    "joint": lambda: masked(VECTOR, spaces.multi_discrete((2, 3)), 2, 3, joint_mask=True),
    "box": lambda: EnvSpec(Observation({"a": VECTOR, "b": specs.DiscreteArray(5)}), BOX),
    "atari": lambda: simulator(pixels(4, 84, 84), specs.BoundedArray((), np.int64, -1, 4)),
    "small image": lambda: EnvSpec(Observation(pixels(10, 10, 4)), specs.DiscreteArray(3)),
    "snake": lambda: envs.make(own_envs.small_snake).spec,
}
NORMALIZED = {"normalize_observations": True}
CASES = {
    "ppo with an lstm and a mask": ("ppo", "masked", {"memory": "lstm"} | NORMALIZED),
    "rainbow on atari": ("rainbow", "atari", {"network": "data_efficient"}),
    "sac": ("sac", "box", {"layer_norm": True, "activation": "gelu"}),
    "pqn with a transformer": ("pqn", "masked", {"memory": "gtrxl", "memory_window": 3}),
    "impala with s5": ("impala", "masked", {"memory": "s5", "memory_size": 6}),
    "ppo on rows": ("ppo", "rows", {"memory": "gru", "activation": "swish"}),
    "ppo on a joint mask": ("ppo", "joint", {"activation": "elu"}),
    "ppo squashed": ("ppo", "box", {"squash_actions": True}),
    "impala resnet": ("impala", "small image", {"network": "resnet"}),
    "dqn nature": ("dqn", "atari", {}),
    "dqn on rows": ("dqn", "rows", {"dueling": True}),
    "c51": ("c51", "masked", {}),
    "qrdqn": ("qrdqn", "vector", {}),
    "iqn": ("iqn", "vector", {}),
    "pqn cnn": ("pqn", "small image", {}),
    "r2d2": ("r2d2", "masked", {}),
    "alphazero": ("alphazero", "snake", {}),
    "sac discrete": ("sac", "masked", {}),
    "td3": ("td3", "box", {}),
    "planner": ("ppo", "jumanji:Maze-v0", {"network": "shortest_paths"}),
    "attention": ("ppo", "jumanji:TSP-v1", {"num_heads": 2}),
    **{
        name: ("ppo", f"jumanji:{name}", {})
        for name in (
            "Knapsack-v1",
            "Maze-v0",
            "Game2048-v1",
            "CVRP-v1",
            "Sudoku-v0",
            "Tetris-v0",
            "BinPack-v2",
            "Connector-v3",
        )
    },
}


def random_policy(agent, spec, settings, fill=None):
    """A policy with random weights, or with each array from `fill(name, shape)`."""
    description = {"agent": agent, "env": "toy:none", "own_parts": [], "jax_modes": {}}
    defaults = {name: files.plain(s.default) for name, s in registry.rule(agent).settings.items()}
    description |= {"settings": defaults | settings, "spec": env_specs.spec_to_json(spec)}
    template, rng = policy_specs.rebuild(description, None, None).template, np.random.default_rng(0)

    def random(name, shape):
        if "weights" not in name:
            return rng.uniform(0.5, 1.5, shape)
        return rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)

    shapes = pytrees.by_name(template)
    params = {n: np.asarray((fill or random)(n, x.shape), x.dtype) for n, x in shapes.items()}
    with open("policy.safetensors", "wb") as file:  # noqa: PTH123
        file.write(policy_files.encode_policy(description, params))
    return experiment.load_policy("policy.safetensors")


def random_observations(spec, count, rng):
    def leaf(like):
        shape = (count, *like.shape)
        if like.dtype.kind == "f":
            return rng.normal(size=shape).astype(np.float32)
        labels = getattr(like, "labels", None) or range(
            int(np.max(getattr(like, "maximum", 1))) + 1
        )
        return rng.integers(labels.start, labels.stop, shape).astype(spaces.dtype(like))

    return jax.tree.map(leaf, spec.native_observation or spec.observation)


@pytest.mark.parametrize("case", quick_for([*CASES][:3], CASES))
def test_both_exports_act_as_the_policy_does_on_any_batch(case):
    agent, name, settings = CASES[case]
    spec = SPECS[name]() if name in SPECS else envs.make(name).spec
    policy, rng = random_policy(agent, spec, settings), np.random.default_rng(1)
    policy.export("policy.onnx")
    policy.export("policy.jax")
    session, count = onnxruntime.InferenceSession("policy.onnx"), 33
    with open("policy.jax", "rb") as file:  # noqa: PTH123
        artifact = jax.export.deserialize(bytearray(file.read()))

    def act(memory, obs, first):
        predicted = {} if agent == "td3" else policy.predict(obs, memory=memory, first=first)
        return *policy.step(memory, obs, first=first), predicted

    memory, act = jax.vmap(policy.init, axis_size=count)(), jax.jit(jax.vmap(act))
    for _ in range(2):
        obs, first = random_observations(spec, count, rng), rng.random(count) < 0.3
        features, before = native.to_dicts(obs.features), jax.tree.leaves(memory)
        memory, action, predicted = act(memory, obs, first)
        keywords = {"memory": before, "first": first} if before else {}
        feed = pytrees.by_name({"obs": features, "action_mask": obs.action_mask} | keywords)
        wanted = pytrees.by_name(
            {"action": action, **predicted, "next_memory": jax.tree.leaves(memory)}
        )
        assert {output.name for output in session.get_outputs()} == wanted.keys()
        for size in (1, count):
            got = session.run([*wanted], {n: np.asarray(x)[:size] for n, x in feed.items()})
            for (output, expected), actual in zip(wanted.items(), got, strict=True):
                np.testing.assert_allclose(actual, expected[:size], 2e-3, 2e-4, err_msg=output)
        if obs.action_mask is not None:
            fields = features if isinstance(features, dict) else {"features": features}
            features = fields | {"action_mask": obs.action_mask}
        result = artifact.call(features, **keywords)
        np.testing.assert_allclose(result[1] if before else result, action, 1e-4, 1e-5)


TABLE = np.arange(12.0).reshape(4, 3)
FUNCTIONS = {
    "embedding": lambda x, i: jnp.asarray(TABLE)[i],
    "take with a fill": lambda x, i: jnp.take(x, i + 1, axis=1, fill_value=-7.0),
    "along an axis": lambda x, i: jnp.take_along_axis(x, i[:2, None], axis=1),
    "a window": lambda x, i: jax.lax.dynamic_slice(x, (i[0], i[1]), (1, 2)),
    "padding": lambda x, i: jax.lax.pad(x[::-1], x[0, 0], [(1, 0, 1), (-1, 2, 0)]),
    "pooling": lambda x, i: jax.lax.reduce_window(x, -np.inf, jax.lax.max, (2, 2), (1, 2), "SAME"),
    "integers": lambda x, i: jnp.stack(
        [(i - 2) // 3, (i - 2) % 3, i & 1, (i * 90).astype(np.uint8)]
    ),
    "a branch": lambda x, i: jax.lax.cond(x[0, 0] > 0, lambda: x**-2, lambda: jnp.cumsum(x, 1)),
    "products": lambda x, i: jnp.einsum("ab,ac->cb", x, jnp.tanh(x)) @ TABLE,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operations_that_users_networks_may_have(name):
    rng = np.random.default_rng(0)
    x, i = rng.normal(size=(9, 2, 4)).astype(np.float32), rng.integers(0, 4, (9, 3), np.int32)
    model = onnx_rules.to_model(jax.make_jaxpr(FUNCTIONS[name])(x[0], i[0]), ["x", "i"], ["y"])
    (got,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x, "i": i})
    np.testing.assert_allclose(got, jax.vmap(FUNCTIONS[name])(x, i), 1e-4, 1e-5)


def test_what_onnx_cannot_hold_is_refused_by_name():
    with pytest.raises(InputError, match="operation sort"):
        onnx_rules.to_model(jax.make_jaxpr(jax.lax.sort)(jnp.zeros(3)), ["x"], ["y"])
    with pytest.raises(InputError, match="takes the greedy action"):
        random_policy("dqn", SPECS["vector"](), {}).export("p.onnx", sampled=True)


def only_biases(biases, scale=1.0):
    """Every weight is 0, so a head returns its bias."""

    def fill(name, shape):
        chosen = [x for head, x in biases.items() if name == f"weights/{head}/b"]
        return np.broadcast_to(chosen[0] if chosen else 0 if "weights" in name else scale, shape)

    return fill


def test_a_policy_gives_its_probabilities_and_its_value_in_the_envs_units():
    fill = only_biases({"policy": np.log([1, 2, 3, 4]), "value": 0.5}, scale=6)
    policy = random_policy("ppo", SPECS["masked"](), {"normalize_returns": True}, fill)
    got = policy.predict(np.zeros(3), action_mask=[True, False, True, True])
    np.testing.assert_allclose(got["probabilities"], [1 / 8, 0, 3 / 8, 4 / 8], 1e-6)
    assert got["value"] == 3
    pair = jax.tree.map(lambda x: jnp.stack([x, x]), policy)
    assert pair.predict(np.zeros(3), action_mask=np.ones(4))["probabilities"].shape == (2, 4)


def test_q_values_are_returns_whatever_the_network_predicts():
    spec, mask = SPECS["masked"](), [True, True, False, True]
    plain = random_policy("dqn", spec, {}, only_biases({"actions": [1, 2, 9, 3]}))
    got = plain.predict(np.zeros(3), action_mask=mask)
    assert (got["q_values"].tolist(), got["value"]) == ([1, 2, -np.inf, 3], 3)
    # R2D2 predicts sqrt(1 + q) - 1 + q / 1000, which for q = 8 is 2.008.
    settings = {"dueling": False, "memory": "none"}
    rescaled = random_policy("r2d2", spec, settings, only_biases({"actions": 2.008}))
    assert rescaled.predict(np.zeros(3), action_mask=mask)["value"] == pytest.approx(8, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("ppo", {"num_envs": 8, "unroll_length": 8}),
        ("c51", {"warmup_steps": 64, "target_period": 64}),
    ],
)
def test_trained_values_are_the_envs_returns(agent, settings):
    """Each episode is one step with a reward of 40. Both agents learn it on another scale."""
    settings |= {"env.reward": 40.0, "env.terminates": True, "learning_rate": 0.01}
    runs = experiment.train(
        agent, "toy:constant", steps=8000, settings=settings, eval_episodes=0, verbose=False
    )
    env = envs.make("toy:constant")
    obs = env.init(jax.random.key(0), env.params)[1].observation
    assert runs[0].policy().predict(obs)["value"] == pytest.approx(40, rel=0.05)


def test_version_1_did_not_save_the_scale_of_values_so_they_are_nan():
    policy = random_policy("ppo", SPECS["vector"](), {"normalize_returns": True})
    source, description, arrays = policy_files.read_policy("policy.safetensors")
    del arrays["value_scale"], description["sha256"]
    source.write_bytes(policy_files.encode_policy(description, arrays))
    old = experiment.load_policy(source)
    assert old(np.ones(3)) == policy(np.ones(3))
    assert np.isnan(old.predict(np.ones(3))["value"])
    assert experiment.load_policy(SAVED / "version-1/policy.safetensors").predict(np.ones(4))


@pytest.mark.slow
def test_a_stopped_run_acts_alike_in_a_process_that_cannot_import_jax():
    settings = {"normalize_observations": True, "num_envs": 8, "unroll_length": 16}
    runs = experiment.train(
        "ppo", "gymnax:CartPole-v1", steps=100_000, settings=settings, log_every=128,
        callback=stop_at(3000, how=Stop), verbose=False,
    )  # fmt: skip
    policy = runs[0].policy()
    policy.export("policy.onnx")
    obs = np.random.default_rng(0).normal(0, 0.2, (1000, 4)).astype(np.float32)
    np.save(sent := io.BytesIO(), obs)
    program = """if True:
        import io, json, sys
        sys.modules["jax"] = sys.modules["shoal"] = None
        import numpy, onnxruntime
        session = onnxruntime.InferenceSession("policy.onnx")
        obs = numpy.load(io.BytesIO(sys.stdin.buffer.read()))
        (actions,) = session.run(["action"], {"obs": obs})
        about = json.loads(session.get_modelmeta().custom_metadata_map["shoal"])
        print(json.dumps([actions.tolist(), about["step"]]))"""
    printed = subprocess.check_output([sys.executable, "-c", program], input=sent.getvalue())
    actions, step = json.loads(printed)
    assert actions == jax.vmap(policy)(obs).tolist()
    assert set(actions) == {0, 1}
    assert step == runs[0].steps < 100_000
