import collections

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from shoal.agents.experiment import InputError, RunOptions
from shoal.agents.experiment.config import planning, registry, sweeps
from shoal.agents.experiment.tuning import spaces
from shoal.agents.experiment.tuning.trainer import TrialTrainer
from shoal.envs import catalog as env_catalog

SCHEMA = sweeps.SettingsSchema(registry.rule("ppo"), env_catalog.factory("toy:constant"))
SCRAPS = [*"0123456789,.:-e x", "1e-3", "0.5", "inf", "nan", "tanh", "true"]
PART = st.lists(st.sampled_from(SCRAPS), max_size=3).map("".join) | st.text(max_size=3)


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("learning_rate", "log:1e-4:1", [1e-4, 1e-2, 1]),
        ("discount", " Uniform: 0.5 :1", [0.5, 0.75, 1]),
        ("num_envs", "int:2:6", [2, 4, 6]),
        ("hidden_sizes", "choice:8,4x4,none", [(8,), (4, 4), ()]),
        ("activation", ["relu", "tanh"], ["relu", "tanh", "tanh"]),
    ],
)
def test_the_ends_and_the_middle(name, text, values):
    got = [spaces.parse(SCHEMA, name, text).at(share) for share in (0, 0.5, 1)]
    assert got == (pytest.approx(values) if name == "learning_rate" else values)


def test_every_integer_is_as_likely_as_any_other():
    dimension = spaces.parse(SCHEMA, "num_envs", "int:1:3")
    assert collections.Counter(map(dimension.at, (np.arange(30) + 0.5) / 30)) == {
        1: 10,
        2: 10,
        3: 10,
    }


def test_any_text_is_refused_or_has_valid_values_and_reads_back():
    numbers = st.sampled_from(["0", "1e-3", "0.25", ".5", "1", "2", "8"])
    ends = st.lists(numbers, min_size=2, max_size=2, unique=True).map(
        lambda x: sorted(x, key=float)
    )
    accepted = []

    @hypothesis.settings(max_examples=300)
    @hypothesis.given(
        st.sampled_from(["learning_rate", "max_grad_norm", "num_epochs"])
        | st.sampled_from(sorted(SCHEMA.settings)),
        st.sampled_from(["log", "uniform", "int", "choice", ""]),
        ends | ends.map(lambda x: [",".join(x)]) | st.lists(PART, min_size=1, max_size=3),
        st.floats(0, 1),
    )
    def check(name, kind, parts, share):
        try:
            dimension = spaces.parse(SCHEMA, name, ":".join([kind, *parts]))
        except InputError as error:
            assert str(error).startswith(f"The space {name}=")
            return
        accepted.append(dimension.kind)
        assert SCHEMA.value(name, dimension.at(share)) == dimension.at(share)
        assert spaces.parse(SCHEMA, name, str(dimension)) == dimension

    check()
    assert len(accepted) >= 20
    assert set(accepted) == {"log", "uniform", "int", "choice"}


@pytest.mark.parametrize("agent", registry.AGENTS)
def test_every_agent_has_a_default_space_of_settings_that_it_uses(agent):
    is_discrete = registry.AGENTS[agent].module in ("dqn", "pqn", "r2d2")
    env = "toy:match" if is_discrete else "gymnax:Pendulum-v1"
    options = RunOptions(
        agent=agent, env=env, steps=10**5, settings={} if agent == "bc" else {"discount": 0.9}
    )
    trainer = TrialTrainer(planning.Planner(options), "final")
    space = spaces.default(trainer.plan([{}]))
    assert "learning_rate" in space and "discount" not in space
    corners = [spaces.point(space, [share] * len(space)) for share in (0, 1)]
    assert len(trainer.plan(corners).groups) == 1
