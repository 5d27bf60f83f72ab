"""Training in a GPU's forms, with its kernels interpreted, and its counts on an H100."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from commands import contents, resume_linear, stop_at, train_linear

from shoal import envs
from shoal.agents import experiment
from shoal.agents.experiment.common import system
from shoal.agents.experiment.config import registry
from shoal.blocks import loops, platforms
from shoal.blocks.networks import primitives

ROOT = Path(__file__).parents[2]
ROLLOUTS = {"num_envs": 4, "unroll_length": 8, "hidden_sizes": (12,)}
EPOCHS = ROLLOUTS | {"num_epochs": 1, "num_minibatches": 2}
REPLAY = ROLLOUTS | {"warmup_steps": 32, "batch_size": 8, "num_updates": 3, "replay_capacity": 256}
CARTPOLE, PENDULUM = "gymnax:CartPole-v1", "gymnax:Pendulum-v1"


def case(agent, env, settings, mark=pytest.mark.exhaustive):
    return pytest.param(agent, env, settings, marks=mark, id=agent)


@pytest.mark.parametrize(
    ("agent", "env", "settings"),
    [
        case("ppo", CARTPOLE, EPOCHS, pytest.mark.slow),
        case("dqn", CARTPOLE, REPLAY | {"prioritized": True, "dueling": True}, pytest.mark.slow),
        case("impala", PENDULUM, ROLLOUTS | {"memory": "lstm", "memory_size": 4}),
        case("pqn", "gymnax:Breakout-MinAtar", EPOCHS | {"conv_channels": (3, 5)}),
        case("iqn", CARTPOLE, REPLAY),
        case("rainbow", CARTPOLE, REPLAY),
        case("r2d2", CARTPOLE, REPLAY | {"burn_in": 2, "sequence_length": 4, "memory_size": 4}),
        case("sac", PENDULUM, REPLAY | {"layer_norm": True}),
        case("td3", PENDULUM, REPLAY),
        case("a2c", "jumanji:TSP-v1", EPOCHS | {"embedding_size": 8}),
        case("alphazero", CARTPOLE, EPOCHS | {"num_simulations": 2}),
    ],
)
def test_a_gpus_forms_train_as_a_cpus_do(agent, env, settings, monkeypatch):
    monkeypatch.setattr(primitives, "_kernels_work", lambda *_: True)
    env, rule = envs.make(env), registry.rule(agent)
    config, hypers = rule.split(settings | {"learning_rate": 0.05})

    def train(platform):
        with platforms.assume(platform), jax.default_matmul_precision("highest"):
            made = rule.build(env.spec, config, env, optimizer=optax.sgd)
            run = loops.whole_run(made, env, config, steps=96)
            runs = jax.jit(jax.vmap(lambda seed: run(jax.random.key(seed), hypers)[1:]))
            traced = runs.trace(np.arange(2))
            return traced.lower().compile()(np.arange(2)), "fused_mlp_backward" in str(traced.jaxpr)

    (expected, _), (got, is_fused) = train("cpu"), train("gpu")
    assert is_fused == (agent not in ("rainbow", "r2d2", "impala"))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 2e-3, 2e-4), got, expected)


LONG = {"steps": 4000, "seeds": 3, "log_every": 4, "settings": {"growth": 1.001}}


def logs(runs):
    return [contents(runs.path)[name] for name in ("runs.csv", "train.csv", "eval.csv")]


@pytest.mark.filterwarnings("ignore:Evaluation may take")
@pytest.mark.parametrize("stop", ["error", "signal"])
def test_a_stop_while_the_next_chunk_trains_loses_no_record(stop):
    seen, fail = [], stop_at(100)

    def callback(records):
        is_first = not any(record.step >= 100 for record in seen)
        seen.extend(records)
        if stop == "error":
            fail(records)
        elif is_first and records[-1].step >= 100:
            signal.raise_signal(signal.SIGINT)

    with platforms.assume("gpu"):
        whole = train_linear(**LONG)
        with pytest.raises(KeyboardInterrupt):
            train_linear(**LONG, out="out", callback=callback)
        assert 100 < experiment.load("out")[0].steps == seen[-1].step < 4000
        resumed = resume_linear("out", callback=seen.extend)
    assert logs(resumed) == logs(whole)
    steps = [record.step for record in seen if record.run == 2 and "loss" in record.metrics]
    assert steps == [*range(4, 4001, 4)]
    assert whole.training["loss"].iloc[-1] == pytest.approx(1.001**1000, rel=1e-3)


def test_a_card_that_jax_does_not_use_is_noticed_unless_that_was_asked_for(tmp_path, monkeypatch):
    (tmp_path / "cards/0000:3b:00.0").mkdir(parents=True)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": None})
    assert system.has_unused_gpu(tmp_path / "cards")
    assert not system.has_unused_gpu(tmp_path / "none")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not system.has_unused_gpu(tmp_path / "cards")


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error:The fused MLP")
@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_it_learns_cartpole_through_the_kernels(agent):
    with platforms.assume("gpu"):
        runs = experiment.train(agent, CARTPOLE, steps=100_000, seeds=4, verbose=False)
    assert runs.ranking["iqm"].item() > 400


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("row", "limits"),
    [
        ("ppo-cartpole:2048", {"kB a step": 8}),
        ("ppo-cartpole:1", {"kernels": 1400}),
        ("dqn-cartpole:1024", {"kernels": 65, "kB a step": 30}),
        # A chunk counts 17 iterations, and two waits for each of its two loops.
        ("dqn-cartpole:1024 --chunk", {"kernels": 17 * 65, "kB a step": 17 * 30, "waits": 4}),
        ("sac-pendulum:512", {"kB a step": 180}),
        ("td3-pendulum:512", {"kB a step": 180}),
        ("ppo-minatar:256", {"kB a step": 55}),
        ("pqn-minatar:64", {"kB a step": 310}),
    ],
)
def test_an_iteration_compiled_for_an_h100_stays_within_its_counts(row, limits):
    path = os.environ.get("CUDA_COMPILER")
    assert path, "Run this with make test-exhaustive, which installs the compiler."
    command = [sys.executable, ROOT / "benchmarks/h100.py", "--json", *row.split()]
    counts = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))
    assert counts["kernels"] > 20
    for name, limit in ({"waits": 0} | limits).items():
        assert counts[name] <= limit, name
