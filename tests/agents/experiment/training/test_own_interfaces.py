"""A trained policy, loaded or exported, takes the env's own observations and gives its actions."""

import functools
from pathlib import Path

import gymnasium
import gymnax
import jax
import numpy as np
import pytest
from gymnasium import spaces
from own_simulators import Keys

from shoal.agents import experiment
from shoal.agents.experiment import InputError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Evaluation may take")]

TINY = {"num_envs": 4, "unroll_length": 8, "hidden_sizes": 8}


def train(env, steps=32, **settings):
    options = {"eval_episodes": 8, "checkpoint_every": 0, "devices": 1, "verbose": False}
    return experiment.train("a2c", env, steps=steps, settings=TINY | settings, **options)


def saved_and_exported(policy):
    policy.save("policy.safetensors")
    policy.export("policy.jax")
    artifact = jax.export.deserialize(bytearray(Path("policy.jax").read_bytes()))

    def exported(obs):
        return artifact.call(jax.tree.map(lambda x: x[None], obs))[0]

    return experiment.load_policy("policy.safetensors"), exported


class Signal(gymnasium.Env):
    """Lights one of three channels, which come first, and pays 1 for the action of that one."""

    observation_space = spaces.Box(0, 255, (3, 8, 9), np.uint8)

    def __init__(self, action_space, answers):
        self.action_space, self.answers = action_space, answers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lit = self.np_random.integers(3)
        return 255 * np.tile(np.eye(3, dtype=np.uint8)[self.lit][:, None, None], (8, 9)), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(np.array_equal(action, self.answers[self.lit]))
        return self.reset()[0], reward, True, False, {}


@pytest.mark.parametrize(
    ("space", "answers"),
    [
        (spaces.Discrete(3, start=-1), [1, 0, -1]),
        (spaces.Box(5, 8, (1, 1), np.int16), [[[8]], [[5]], [[7]]]),
    ],
    ids=["Discrete", "Box"],
)
def test_a_policy_takes_channels_first_and_gives_the_envs_own_choices(space, answers):
    env = Signal(space, answers)
    runs = train(env, 6400, learning_rate=0.003, entropy_cost=0.1, network="mlp")
    policy = runs[0].policy()
    loaded, exported = saved_and_exported(policy)
    for seed in range(6):
        obs, _ = env.reset(seed=seed)
        wanted = answers[env.lit]
        for act in (policy, loaded, exported, jax.jit(lambda obs: policy(obs))):
            assert act(obs).tolist() == wanted
        assert policy(np.moveaxis(obs, 0, -1)).tolist() == wanted
        assert runs.policy()(obs).tolist() == [wanted]
        assert env.step(policy(obs))[1] == 1


@pytest.mark.parametrize("form", ["method", "info", "observation"])
def test_training_evaluation_and_the_policy_keep_to_the_mask(form):
    runs, env = train(functools.partial(Keys, form)), Keys(form)
    for rows in (runs.training.dropna(), runs.evaluations):
        assert len(rows) and (rows["return"] == rows["length"]).all()
    loaded, exported = saved_and_exported(runs[0].policy())
    for seed in range(6):
        obs, _ = env.reset(seed=seed)
        legal = (env.legal + env.action_space.start).tolist()
        if form == "observation":
            assert loaded(obs).tolist() == exported(obs).tolist() == legal
            continue
        mask = env.joined() if form == "method" else env.parts()
        assert loaded(obs, action_mask=mask, key=jax.random.key(seed)).tolist() == legal
        arrays = np.array(mask) if form == "method" else mask
        assert exported({"features": obs, "action_mask": arrays}).tolist() == legal
        with pytest.raises(InputError, match=r"Pass it as action_mask="):
            loaded(obs)


def test_an_export_takes_minatars_own_floats():
    env, params = gymnax.make("Breakout-MinAtar")
    policy = train("gymnax:Breakout-MinAtar", network="mlp")[0].policy()
    obs, _ = env.reset(jax.random.key(0), params)
    assert saved_and_exported(policy)[1](obs) == policy(obs)
