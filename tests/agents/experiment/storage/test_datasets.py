"""Reading datasets. Two episodes: 10, 11, 12 reaches a time limit at 13, and 20, 21 terminates."""

from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from dm_env import specs
from minari.data_collector import EpisodeBuffer

from shoal import envs
from shoal.agents import experiment
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, Observation

SPEC = EnvSpec(
    Observation(specs.Array((1,), np.float32)), specs.BoundedArray((1,), np.float32, -9, 9)
)
STEPS = {
    "observations": np.array([10.0, 11, 12, 20, 21])[:, None],
    "actions": np.arange(5.0)[:, None],
    "rewards": [1, 2, 3, 4, 5],
    "terminated": [0, 0, 0, 0, 1],
}
TRUNCATED = {"truncated": [False, False, True, False, False]}
NEXT = {"next_observations": [11.0, 12, 13, 21, 22]}
# Observation, action, reward, discount, first, last, next observation.
ROWS = [
    [10, 0, 1, 1, 1, 0, 11],
    [11, 1, 2, 1, 0, 0, 12],
    [12, 2, 3, 1, 0, 1, 13],
    [20, 3, 4, 1, 1, 0, 21],
    [21, 4, 5, 0, 0, 1, 22],
]


def rows(dataset):
    s = experiment.load_dataset(dataset, SPEC)
    np.testing.assert_array_equal(s.extras[~s.last], s.action[~s.last] + 1)
    fields = s.obs.features, s.action, s.reward, s.discount, s.first, s.last, s.next_obs.features
    return np.column_stack(fields).tolist()


@pytest.mark.parametrize(
    "more", [TRUNCATED | NEXT, NEXT, TRUNCATED | {"final_observations": [[13], [22]]}]
)
def test_a_time_limit_is_no_termination_and_no_step_joins_two_episodes(more):
    np.savez("a, b.npz", **STEPS | more)
    assert rows(STEPS | more) == rows("a, b.npz") == ROWS


def test_without_its_next_observation_the_step_at_a_time_limit_is_left_out():
    d4rl = STEPS | {"timeouts": TRUNCATED["truncated"], "infos": {"goal": np.zeros((7, 2))}}
    d4rl["terminals"] = d4rl.pop("terminated")
    assert rows(d4rl) == [ROWS[0], [11, 1, 2, 1, 0, 1, 12], ROWS[3], [21, 4, 5, 0, 0, 1, 21]]


def test_several_files_are_joined_and_one_that_changed_is_read_again():
    np.savez("a.npz", **STEPS | NEXT)
    np.savez("b.npz", **{name: x[:2] for name, x in (STEPS | NEXT).items()})
    assert rows("b.npz,a.npz") == [ROWS[0], [11, 1, 2, 1, 0, 1, 12], *ROWS]
    np.savez("b.npz", **STEPS | NEXT)
    assert rows("b.npz,a.npz") == ROWS * 2


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minaris_episodes_are_read_from_this_machine_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def episode(obs, actions, terminates):
        ends = [False] * (len(actions) - 1)
        return EpisodeBuffer(
            observations=np.float32(obs)[:, None],
            actions=np.float32(actions)[:, None],
            rewards=[action + 1.0 for action in actions],
            terminations=[*ends, terminates],
            truncations=[*ends, not terminates],
        )

    box = gymnasium.spaces.Box(-99, 99, (1,))
    episodes = [episode([10, 11, 12, 13], [0, 1, 2], False), episode([20, 21, 22], [3, 4], True)]
    minari.create_dataset_from_buffers(
        "own/two-v0", episodes, action_space=box, observation_space=box
    )
    assert rows("minari:own/two-v0") == ROWS
    with pytest.raises(InputError, match="minari download own/other-v0"):
        rows("minari:own/other-v0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"actions": np.zeros((4, 1))},
            r"ragged: actions has the shape \(4, 1\), and needs 5 rows",
        ),
        ({"observations": [[1], [2], [3, 4], [5], [6]]}, "ragged: the rows of observations"),
        ({"observations": np.zeros((5, 2))}, r"rows of shape \(2,\), and this env's are \(1,\)"),
        ({"rewards": [1, 2, np.nan, 4, 5]}, "row 2 of rewards has nan"),
        ({"rewards": [1, 2, 3, 1e39, 5]}, "row 3 of rewards has 1e"),
        ({"terminated": [0, 0, 0, 0.5, 1]}, "0.5, which is no bool"),
        ({"actions": [0, 0, 0, 9.5, 0]}, "row 3 of actions is"),
        ({"actions": list("abcde")}, "must be numbers"),
        ({"terminals": [0] * 5}, "both terminated and terminals"),
        ({"next_observations": None}, "also truncated or next_observations"),
        ({"terminated": None, "dones": [0] * 5}, "needs terminated"),
        ({"actions": None}, "lacks actions"),
        ({"rewards": []}, "no steps"),
    ],
)
def test_a_dataset_that_is_wrong_is_refused_with_the_place(change, message):
    with pytest.raises(InputError, match=message):
        rows(STEPS | NEXT | change)


def test_a_file_that_is_no_archive_of_numbers_is_refused_before_anything_is_written():
    np.save("plain.npy", np.zeros(3))
    np.savez("ragged.npz", **STEPS | {"actions": np.array([[1], [2, 3]], object)})
    Path("cut.npz").write_bytes(Path("ragged.npz").read_bytes()[:300])
    for name in ("plain.npy", "ragged.npz", "cut.npz", "absent.npz"):
        with pytest.raises(InputError, match=f"{name} cannot be used"):
            experiment.train("bc", "toy:match", dataset=name, steps=1, out="out")
    assert not Path("out").exists()


class Native(gymnasium.Env):
    """Its pixels have their channels first, its actions start at 5, and it forbids 6."""

    observation_space = gymnasium.spaces.Dict(
        screen=gymnasium.spaces.Box(0, 255, (1, 8, 9), np.uint8)
    )
    action_space = gymnasium.spaces.Discrete(3, start=5)

    def observe(self):
        return {"screen": np.arange(self.time, self.time + 72, dtype=np.uint8).reshape(1, 8, 9)}

    def action_masks(self):
        return [1, 0, 1]

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), float(action), False, self.time == 3, {}


def test_recorded_episodes_come_back_as_the_agent_would_have_seen_them():
    experiment.evaluate("random", Native, eval_episodes=4, trajectories="data.npz")
    steps = experiment.load_dataset("data.npz", envs.adapt(Native).spec)
    screen = steps.next_obs.features["screen"]
    assert (screen.shape, screen[:, 1, 2, 0].tolist()) == ((12, 8, 9, 1), [12, 13, 14] * 4)
    assert (steps.action + 5).tolist() == steps.reward.tolist()
    assert steps.obs.action_mask.tolist() == [[True, False, True]] * 12
    assert (steps.last.tolist(), steps.discount.min()) == ([False, False, True] * 4, 1)
