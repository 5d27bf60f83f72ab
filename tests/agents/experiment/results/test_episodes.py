"""Baselines, trajectories and videos, on the episodes of an evaluation."""

import os
import subprocess
import sys
from pathlib import Path

import av
import gymnasium
import numpy as np
import pandas as pd
import pytest
from commands import LINEAR, LINEAR_FLAGS, SAVED, run, train_linear
from own_simulators import Picky
from PIL import Image

from shoal.agents import experiment
from shoal.agents.experiment import InputError

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take", "ignore:The video shows")


class Dial(gymnasium.Env):
    """Rewards the action, which is -1, 0 or 1, for three steps. 0 is never legal."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(0, 255, (1, 8, 8), np.uint8)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def action_masks(self):
        return np.array([True, False, True])

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros((1, 8, 8), np.uint8), {}

    def step(self, action):
        self.time += 1
        return np.full((1, 8, 8), self.time, np.uint8), float(action), self.time == 3, False, {}

    def render(self):
        return np.full((9, 11, 3), 100 * self.time, np.uint8) if self.render_mode else None


def test_a_function_faces_the_episodes_of_the_runs():
    options = {"settings": {"env.noise": 1, "env.scale": 2}, "eval_episodes": 5, "eval_seed": 9}
    runs = train_linear(sweep={"weight": [3]}, **options)

    def branching(obs):
        return [3 * float(obs[0])] if obs[0] > 0 else None

    own = experiment.evaluate(branching, like=runs)
    assert own["return"].tolist() == runs.evaluations["return"].tolist()
    assert own["return"].nunique() == 5


def test_a_policy_file_knows_its_env_and_its_settings(capsys):
    runs = train_linear(settings={"env.noise": 1, "env.length": 2}, eval_episodes=4)
    runs[0].policy().save("p.safetensors")
    assert run("evaluate", "p.safetensors", *LINEAR_FLAGS, "--eval_episodes=4", "--out=a.csv") == 0
    np.testing.assert_allclose(pd.read_csv("a.csv")["return"], runs.evaluations["return"])
    assert "env.length=2, env.noise=1" in capsys.readouterr().out
    assert run("evaluate", "p.safetensors", LINEAR_FLAGS[0]) == 2
    assert "Give it again: --env=import:own_envs.odd" in capsys.readouterr().err


def test_a_random_policy_takes_only_legal_actions_and_epsilon_mixes_them_in():
    random = experiment.evaluate("random", Dial, eval_episodes=128)["return"]
    assert set(random) == {-3, -1, 1, 3}
    # An action is -1 with a chance of 0.4 / 2, so a step's mean is 0.6.
    noisy = experiment.evaluate(lambda obs: 1, Dial, eval_episodes=512, eval_epsilon=0.4)
    assert noisy["return"].mean() == pytest.approx(1.8, abs=0.2)
    with pytest.raises(InputError, match="finite bounds"):
        experiment.evaluate("random", LINEAR["env"])


def test_a_function_sees_the_envs_own_forms_and_its_steps_are_saved():
    def policy(obs, action_mask, rng):
        assert obs.shape == (1, 8, 8) and action_mask.tolist() == [True, False, True]
        return -1 if obs.max() < 2 and rng.random() < 2 else 1

    table = experiment.evaluate(policy, Dial, eval_episodes=2, trajectories="steps.npz")
    assert table["return"].tolist() == [-1, -1]
    saved = np.load("steps.npz")
    assert saved["observations"].shape == (6, 1, 8, 8)
    assert saved["observations"][:, 0, 0, 0].tolist() == [0, 1, 2] * 2
    assert saved["actions"].tolist() == saved["rewards"].tolist() == [-1, -1, 1] * 2
    assert saved["terminated"].tolist() == [False, False, True] * 2
    assert saved["final_observations"][:, 0, 0, 0].tolist() == saved["lengths"].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        (lambda obs: 2, InputError, "returned 2, and actions are whole numbers from -1 to 1"),
        (lambda obs: [1, 1], InputError, r"for an action of shape \(\)"),
        (lambda obs: {}["missing"], KeyError, "missing"),
        (3, InputError, "A policy is random"),
    ],
)
def test_a_functions_mistake_is_raised_and_nothing_is_written(policy, error, message, tmp_path):
    with pytest.raises(error, match=message):
        experiment.evaluate(policy, Dial, eval_episodes=1, out="a.csv", video="a.gif")
    assert not list(tmp_path.iterdir())


def test_a_functions_mistake_is_not_hidden_by_an_env_that_refuses_illegal_actions():
    with pytest.raises(KeyError, match="missing"):
        experiment.evaluate(lambda obs: obs["missing"], Picky, eval_episodes=8)


def test_trajectories_of_runs_add_up_to_their_evaluation():
    runs = train_linear(sweep={"weight": [1, 2]}, settings={"env.noise": 1}, eval_episodes=3)
    flags = "--trajectories=steps.npz", "--eval_max_steps=3", "--out=a.csv"
    assert run("evaluate", runs.path, *LINEAR_FLAGS, *flags) == 0
    saved, table = np.load("steps.npz"), pd.read_csv("a.csv")
    np.testing.assert_allclose(saved["rewards"].reshape(6, 3).sum(axis=1), table["return"], 1e-6)
    assert saved["actions"].ravel().tolist() == [1, 3, 5] * 3 + [2, 6, 10] * 3
    assert [saved[name].tolist() for name in ("run", "episode")] == [
        [0, 0, 0, 1, 1, 1],
        [0, 1, 2] * 2,
    ]
    assert saved["truncated"].tolist() == [False, False, True] * 6
    assert not saved["terminated"].any()


def test_an_export_takes_the_winning_configuration_and_not_the_luckiest_run(capsys):
    path = train_linear(sweep={"weight": [1, 2]}, seeds=2).path
    table = pd.read_csv(path / "runs.csv")
    table.assign(eval_return=[100, 0, 60, 70]).to_csv(path / "runs.csv", index=False)
    assert run("evaluate", path, *LINEAR_FLAGS, "--export=p.safetensors", "--eval_episodes=0") == 0
    said = capsys.readouterr().out
    assert "Took run 3, seed 1: the best of 2 seeds of weight=2.0, which is the best of 2" in said
    assert experiment.load_policy("p.safetensors", agent=LINEAR["agent"])([1.0]) == 2


def test_a_simulators_video_has_a_frame_for_each_step_at_its_own_speed():
    for name in ("a.gif", "a.mp4"):
        experiment.evaluate("random", Dial, eval_episodes=0, video=name)
    with Image.open("a.gif") as gif:
        assert (gif.n_frames, gif.size, gif.info["duration"]) == (3, (11, 9), 200)
    with av.open("a.mp4") as mp4:
        assert mp4.streams.video[0].average_rate == 5
        shades = [frame.to_ndarray(format="rgb24").mean() for frame in mp4.decode(video=0)]
    assert shades == pytest.approx([0, 100, 200], abs=3)
    with pytest.raises(InputError, match="Only Brax's envs and Pgx's"):
        experiment.evaluate("random", Dial, video="a.html")


def test_a_saved_policy_is_exported_with_no_run_directory():
    flags = "--export=p.onnx", "--eval_episodes=0"
    assert run("evaluate", SAVED / "version-1/policy.safetensors", *flags) == 0
    assert Path("p.onnx").stat().st_size


def moving_frames(path):
    with av.open(path) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert np.abs(frames[0].astype(int) - frames[-1]).max() > 50
    return frames


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "shape"), [("gymnasium:CartPole-v1", (400, 600)), ("envpool:Breakout-v5", (210, 160))]
)
def test_videos_of_gymnasium_and_atari(env, shape):
    experiment.evaluate("random", env, eval_episodes=0, eval_max_steps=20, video="a.mp4")
    assert moving_frames("a.mp4")[0].shape == (*shape, 3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("env", ["gymnasium:Hopper-v5", "envpool:Hopper-v4", "brax:hopper"])
def test_videos_of_mujoco_with_no_screen(env):
    """It needs OSMesa and Mesa's EGL, which on Debian are libosmesa6 and libegl1."""
    flags = f"--policy=random --env={env} --eval_episodes=0 --eval_max_steps=20 --video=a.mp4"
    command = [sys.executable, "-m", "shoal.agents.bin.evaluate", *flags.split()]
    subprocess.run(command, env=os.environ | {"MUJOCO_GL": "osmesa"}, check=True)
    moving_frames("a.mp4")


@pytest.mark.exhaustive
def test_braxs_viewer():
    experiment.evaluate("random", "brax:reacher", eval_episodes=0, eval_max_steps=5, video="a.html")
    assert "Viewer" in Path("a.html").read_text()
