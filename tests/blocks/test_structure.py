import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dm_env import specs
from weights import random_weights

from shoal.agents.experiment.storage import env_specs
from shoal.blocks import networks, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.networks import sets, structured
from shoal.blocks.spaces import Feature
from shoal.blocks.types import EnvSpec, Observation

ITEM, GRID = ("item",), ("row", "column")
GRAPH = EnvSpec(
    Observation(
        {
            "place": Feature((6, 2), np.float32, ITEM),
            "colour": Feature((6,), np.int32, ITEM, range(-1, 2)),
            "edges": Feature((6, 6), bool, ITEM * 2),
            "at": Feature((), np.int32, points_to=ITEM),
            "route": Feature((6,), np.int32, points_to=ITEM, route=True),
            "fuel": specs.Array((), np.float32),
        },
        specs.Array((2, 6), bool),
    ),
    spaces.multi_discrete((6, 6)),
    action_axes=("", "item"),
)
OBS = Observation(
    {
        "place": np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32),
        "colour": np.array([-1, 0, 1, 1, 0, 0]),
        "edges": np.random.default_rng(1).random((6, 6)) < 0.4,
        "at": np.int32(2),
        "route": np.array([4, 2, -1, -1, -1, -1]),
        "fuel": np.float32(0.5),
    },
    np.random.default_rng(2).random((2, 6)) < 0.7,
)


def board(shape, action_axes):
    features = {"cells": Feature((9, 7), np.int32, GRID, range(3))}
    action = spaces.multi_discrete(shape)
    return EnvSpec(Observation(features), action, True, action_axes=action_axes)


def outputs(spec, **settings):
    """Returns a function from an observation to a random network's policy outputs and value."""
    body = networks.actor_critic(networks.Torso(spec, embedding_size=8, **settings), shared=True)
    model = networks.model(spec, lambda obs: body(obs, spaces.num_outputs(spec)))
    weights = random_weights(model.init, None)

    @jax.jit
    def apply(obs):
        with jax.numpy_rank_promotion("raise"):
            scores, value = model.apply(weights, None, obs)
        return scores.reshape(spaces.outputs_shape(spec)), value

    return apply


def test_labels_count_from_their_lowest_and_positions_become_marks():
    got = networks.encode(GRAPH, OBS.features)
    assert got["colour"].argmax(axis=1).tolist() == [0, 1, 2, 2, 1, 1]
    assert got["at"].T.tolist() == [[0, 0, 1, 0, 0, 0]]
    assert got["route"].T.tolist() == [[0, 0, 0, 0, 1, 0], [0, 0, 1, 0, 1, 0]]


def test_each_of_many_positions_has_its_own_mark():
    features = Feature((5,), float, ITEM), Feature((5,), int, points_to=ITEM)
    spec, places = EnvSpec(Observation(features), specs.DiscreteArray(2)), [3, 0, 4, 1, 2]
    _, marks = networks.encode(spec, (np.zeros(5), np.array(places)))
    assert marks.argmax(axis=0).tolist() == places


def test_a_pair_marks_its_cell():
    features = Feature((2, 3), bool, GRID), Feature((2,), np.int32, points_to=GRID)
    spec = EnvSpec(Observation(features), specs.DiscreteArray(2))
    _, marks = networks.encode(spec, (np.zeros((2, 3)), np.array([1, 2])))
    assert marks[..., 0].tolist() == [[0, 0, 0], [0, 0, 1]]


def test_a_row_and_a_column_pick_out_the_cell_where_they_cross():
    features = {
        "walls": Feature((3, 4), bool, GRID),
        "row": Feature((), np.int32, points_to=GRID[:1]),
        "column": Feature((), np.int32, points_to=GRID[1:]),
    }
    spec = EnvSpec(Observation(features), specs.DiscreteArray(2))
    read = networks.model(spec, lambda obs: structured.read_grid(spec, obs, jnp.tanh, 8, 0))
    obs = Observation({"walls": np.zeros((3, 4), bool), "row": np.int32(2), "column": np.int32(1)})
    cells, (marked, _), positional = jax.jit(read.apply)(random_weights(read.init, None), None, obs)
    assert positional
    np.testing.assert_array_equal(marked, cells[2, 1][None])
    # With no walls and no convolutions, only their offsets can tell these two apart.
    assert abs(cells[0, 2] - cells[0, 3]).max() > 0.01


def test_offsets_are_vectors_and_distances_from_the_marked_item():
    got = sets.offsets(jnp.array([[1.0, 1.0], [4.0, 5.0]]), jnp.array([[1.0], [0.0]]))
    np.testing.assert_allclose(got, [[0, 0, 0], [3, 4, 5]], atol=1e-5)


@pytest.mark.parametrize("num_heads", [0, 2])
def test_reordering_items_reorders_their_scores_and_keeps_the_value(num_heads):
    order, apply, old = np.array([3, 0, 5, 2, 4, 1]), outputs(GRAPH, num_heads=num_heads), OBS[0]
    moved_to = np.append(np.argsort(order), -1)
    features = old | {name: old[name][order] for name in ("place", "colour")}
    features |= {name: moved_to[old[name]] for name in ("at", "route")}
    features["edges"] = old["edges"][order][:, order]
    scores, value = apply(OBS)
    new_scores, new_value = apply(Observation(features, OBS.action_mask[:, order]))
    assert np.ptp(scores, axis=1).min() > 0.1
    np.testing.assert_allclose(new_scores, scores[:, order], atol=1e-4)
    np.testing.assert_allclose(new_value, value, atol=1e-4)


def test_every_feature_of_a_set_and_its_mask_reach_the_scores():
    apply = outputs(GRAPH)
    changes = {name: np.roll(x, 1, axis=0) for name, x in OBS.features.items() if x.ndim}
    changes |= {"at": np.int32(3), "fuel": np.float32(1)}
    others = [OBS._replace(features=OBS.features | {name: x}) for name, x in changes.items()]
    for other in (*others, OBS._replace(action_mask=~OBS.action_mask)):
        assert abs(apply(other)[0] - apply(OBS)[0]).max() > 0.01


@pytest.mark.parametrize(
    ("shape", "axes", "odd_ones"),
    [
        ((9, 7), GRID, np.s_[2, 5]),
        ((9, 7, 2), (*GRID, ""), np.s_[2, 5, :]),
        ((3, 7), ("", "column"), np.s_[:, 5]),
        ((9, 3), ("row", ""), np.s_[2, :]),
    ],
)
def test_a_cell_changes_the_scores_of_its_own_cell_row_or_column(shape, axes, odd_ones):
    cells = np.zeros((9, 7), np.int32)
    cells[2, 5] = 1
    scores, _ = outputs(board(shape, axes), num_blocks=0)(Observation({"cells": cells}))
    named = tuple(i for i, axis in enumerate(axes) if axis)
    expected = np.zeros(shape, bool)
    expected[odd_ones] = True
    usual = np.median(scores, axis=named, keepdims=True)
    np.testing.assert_array_equal(abs(scores - usual) > 1e-4, expected)


def test_a_torso_for_any_head_keeps_the_order_of_items_that_are_chosen_among():
    torso = networks.Torso(GRAPH, embedding_size=8, hidden_sizes=())
    # 6 items and 3 marks of 8 numbers each, and the fuel.
    model = networks.model(GRAPH, torso)
    embedding = jax.eval_shape(model.apply, random_weights(model.init, None), None, OBS)
    assert embedding.shape == (6 * 8 + 3 * 8 + 1,)


def test_the_spec_chooses_the_torso_and_any_image_can_be_a_grid():
    image = EnvSpec(Observation(specs.Array((5, 4, 3), bool)), specs.DiscreteArray(2))
    kinds = [networks.Torso(spec).kind for spec in (GRAPH, board((9, 7), GRID), image)]
    assert kinds == ["set", "grid", "mlp"]
    assert outputs(image, network="grid")(Observation(np.ones((5, 4, 3), bool)))[0].shape == (2,)


@pytest.mark.parametrize(
    "again",
    [copy.deepcopy, lambda spec: env_specs.spec_from_json(env_specs.spec_to_json(spec))],
)
def test_structure_survives_being_copied_and_saved(again):
    spec = again(GRAPH)
    features = spec.observation.features
    assert (features["colour"].axes, features["colour"].labels) == (ITEM, range(-1, 2))
    assert (features["at"].points_to, spec.action_axes) == (ITEM, ("", "item"))
    assert (features["at"].route, features["route"].route) == (False, True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Feature((3,), int, ("items",)), "axes must be"),
        (lambda: Feature((3,), int, GRID), "axes must be"),
        (lambda: Feature((3,), int, points_to=GRID), "last size is 2"),
        (lambda: Feature((3,), int, ITEM, points_to=ITEM), "neither axes nor labels"),
        (lambda: Feature((3,), int, route=True), "needs points_to"),
        (lambda: Feature((3,), int, labels=3), r"range\(low, high\)"),
        (lambda: spaces.check(GRAPH._replace(action_axes=("item", ""))), "action_axes"),
        (lambda: spaces.check(board((9, 7), ("row",))), "action_axes"),
        (lambda: networks.Torso(board((9, 7), GRID), "set"), "network=set needs"),
        (lambda: networks.Torso(GRAPH, "grid"), "network=grid needs"),
        (lambda: outputs(board((9, 7), GRID), network="shortest_paths"), "and a position"),
        (lambda: networks.Torso(GRAPH, num_heads=5), "does not divide into num_heads"),
    ],
)
def test_a_structure_that_makes_no_sense_is_rejected(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (Feature((4,), int, ITEM), "both 3 and 4 items"),
        (Feature((), int, points_to=("row",)), "none has 'row'"),
    ],
)
def test_features_must_agree_on_their_axes(second, message):
    with pytest.raises(InputError, match=message):
        spaces.check(
            EnvSpec(Observation((Feature((3,), int, ITEM), second)), specs.DiscreteArray(2))
        )
