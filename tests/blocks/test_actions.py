import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from dm_env import specs

from shoal.blocks import actions, spaces
from shoal.blocks.errors import ActionSpaceError
from shoal.blocks.types import EnvSpec, Observation


def make_spec(action):
    return EnvSpec(Observation(specs.Array((1,), np.float32)), action)


def test_each_combination_of_choices_has_its_own_index():
    choices = actions.Choices(make_spec(spaces.multi_discrete((2, 3))))
    assert choices.size == 6
    for number, action in enumerate(itertools.product(range(2), range(3))):
        assert choices.encode(jnp.array(action)) == number
        assert tuple(choices.decode(jnp.int32(number))) == action


@pytest.mark.parametrize(
    ("rows", "expected"),
    [([[0, 1, 1], [1, 0, 1]], [0, 0, 0, 1, 0, 1]), ([[0, 0, 1], [1, 0, 0]], [1, 0, 0, 1, 0, 0])],
    ids=["padding is ignored", "an empty row rules nothing out"],
)
def test_a_combination_is_legal_if_each_of_its_choices_is(rows, expected):
    choices = actions.Choices(make_spec(spaces.multi_discrete((2, 3))))
    assert choices.mask(jnp.array(rows, bool)).tolist() == expected


def test_a_box_of_any_shape_maps_to_a_unit_vector_and_back():
    box = actions.UnitBox(
        make_spec(specs.BoundedArray((3, 1), np.float64, [[0], [-3], [7]], [[4], [-1], [7]]))
    )
    assert box.encode(jnp.array([[3.0], [-3], [7]])).tolist() == [0.5, -1, 0]
    assert box.decode(jnp.array([0.5, 9, 1])).tolist() == [[3], [-1], [7]]


@pytest.mark.parametrize(
    ("form", "action", "message"),
    [
        (
            actions.UnitBox,
            specs.DiscreteArray(2),
            "needs continuous actions, but the env has 2 dis",
        ),
        (
            actions.UnitBox,
            specs.BoundedArray((1,), np.float32, 0, np.inf),
            "finite bounds.*unbound",
        ),
        (actions.Choices, specs.BoundedArray((1,), np.float32, 0, 1), "needs discrete actions"),
        (actions.Choices, spaces.multi_discrete((30, 30, 30)), "10,000 combinations.*30 x 30 x 30"),
    ],
)
def test_other_actions_are_rejected(form, action, message):
    with pytest.raises(ActionSpaceError, match=message):
        form(make_spec(action))
