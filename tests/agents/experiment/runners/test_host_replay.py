"""Replay on the host, and simulators in worker processes."""

import os

import gymnasium
import jax
import numpy as np
import pandas as pd
import pytest
from commands import stop_at, train_linear

from shoal import envs
from shoal.agents import experiment
from shoal.agents.experiment import InputError
from shoal.agents.experiment.common import pytrees
from shoal.agents.experiment.storage import checkpoints
from shoal.agents.experiment.storage.checkpoints import segments
from shoal.envs.host import workers

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")

KEYS = np.arange(10, dtype=np.uint32).reshape(5, 2) * 7
SMALL = {"num_envs": 4, "warmup_steps": 64, "batch_size": 16, "replay_capacity": 256}


class Cue(gymnasium.Env):
    """An episode is one step, whose frame shows the action that earns 1. Cues alternate."""

    observation_space = gymnasium.spaces.Box(0, 255, (8, 8), np.uint8)
    action_space, cue = gymnasium.spaces.Discrete(2), 0

    def reset(self, seed=None, options=None):
        self.cue = 1 - self.cue
        return np.full((8, 8), 255 * self.cue, np.uint8), {}

    def step(self, action):
        return np.full((8, 8), 9, np.uint8), float(action == self.cue), True, False, {}


def stacked_cue():
    return gymnasium.wrappers.FrameStackObservation(Cue(), 2)


def train(agent="dqn", settings=(), **options):
    settings = (
        SMALL
        | {"network": "mlp", "hidden_sizes": [8], "learning_rate": 0.003, "activation": "tanh"}
        | dict(settings)
    )
    common = {"steps": 800, "replay": "host", "eval_episodes": 2, "verbose": False, "log_every": 40}
    return experiment.train(agent, stacked_cue, settings=settings, **common | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "settings", "options"),
    [
        ("dqn", {"prioritized": True, "n_step": 2}, {"seeds": 3}),
        pytest.param(
            "r2d2",
            {"sequence_length": 3, "burn_in": 1, "unroll_length": 1},
            {"split": "data"},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_it_learns_and_resumes_exactly_with_large_arrays_in_segments(
    agent, settings, options, monkeypatch
):
    monkeypatch.setattr(segments, "MIN_BYTES", 4096)
    monkeypatch.setattr(pytrees, "PIECE_BYTES", 3000 if agent == "dqn" else 5000)
    whole = train(agent, settings, **options)
    cues = np.stack([np.full((2, 8, 8), value, np.uint8) for value in (0, 255)])
    assert all(
        [policy.step(policy.init(), cue)[1] for cue in cues] == [0, 1] for policy in whole.policy()
    )
    with pytest.raises(KeyboardInterrupt):
        train(
            agent,
            settings,
            **options,
            out="out",
            checkpoint_every=400,
            callback=stop_at(400, how=KeyboardInterrupt),
        )
    (folder,) = (whole.path / "checkpoint").iterdir()
    assert "replay/contents/frames/0/pixels" in next(checkpoints.read(folder, range(1)))
    step = int(experiment.load("out").table["steps"][0])
    resumed = experiment.resume("out", env=stacked_cue, verbose=False)
    # Episodes start again on resuming. After an even number of steps, that changes no cue.
    assert step // 4 % 2 == 0
    pd.testing.assert_frame_equal(resumed.training, whole.training)
    jax.tree.map(np.testing.assert_array_equal, resumed.policy().params, whole.policy().params)


def test_options_that_would_do_nothing_are_refused():
    with pytest.raises(InputError, match="replay=host is for agents with replay, and ppo has none"):
        experiment.describe_training(agent="ppo", env=stacked_cue, steps=10_000, replay="host")
    for option in ({"replay": "host"}, {"env_workers": 2}):
        with pytest.raises(InputError, match="is for a simulator on the host"):
            train_linear(**option)


@pytest.mark.slow
def test_workers_give_the_results_of_one_process():
    env, rng = envs.make("gymnasium:CartPole-v1"), np.random.default_rng(0)
    here, there = env.open(KEYS, 1), workers.in_workers(env, 2).open(KEYS, 1)
    np.testing.assert_equal(there.obs, here.obs)
    for i in range(60):
        live = None if i < 50 else np.arange(5) > 2
        arguments = np.zeros((5, 2, 2), np.uint32), rng.integers(2, size=5), live
        np.testing.assert_equal(there.step(*arguments), here.step(*arguments))
    there.close()


@pytest.mark.slow
def test_training_steps_in_workers_and_their_failures_are_raised():
    class Reporting(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 1, (1,))
        action_space = gymnasium.spaces.Box(-9, 9, (1,))
        parent = os.getpid()

        def reset(self, seed=None, options=None):
            return np.ones(1, np.float32), {}

        def step(self, action):
            print("This must not reach the parent's pipe.")
            if action[0] > 5:
                raise ZeroDivisionError("too far")
            return np.ones(1, np.float32), float(os.getpid() != self.parent), True, False, {}

    runs = train_linear(env=Reporting, env_workers=1)
    assert (runs.training["return"].min(), runs[0].eval_return) == (1, 1)
    with pytest.raises(RuntimeError, match="ZeroDivisionError: too far"):
        train_linear(env=Reporting, env_workers=1, settings={"weight": 9})
