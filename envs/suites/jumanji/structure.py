"""Declares which features of Jumanji's envs are sets, graphs, grids, labels and positions."""

from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.blocks import spaces
from shoal.blocks.spaces import GRAPH, GRID, SET
from shoal.blocks.types import EnvSpec
from shoal.envs import native


class Kind(NamedTuple):
    """The arguments of a `spaces.Feature`, except the range of labels, which the env declares."""

    axes: tuple[str, ...] = ()
    labels: bool = False
    points_to: tuple[str, ...] = ()
    route: bool = False


ITEMS, EDGES, CELLS = Kind(SET), Kind(GRAPH), Kind(GRID)
LABELS, ITEM_LABELS, CELL_LABELS = Kind((), True), Kind(SET, True), Kind(GRID, True)
ITEM_INDEX, CELL_INDEX = Kind(points_to=SET), Kind(points_to=GRID)
_ROW_AND_COLUMN = {"row": Kind(points_to=GRID[:1]), "col": Kind(points_to=GRID[1:])}


def _items(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, ITEMS)


_ROUTE = {"position": ITEM_INDEX, "trajectory": Kind(points_to=SET, route=True)}
# For each env class: the kind of each field, and the spec's `action_axes`. A kind that is given for
# a nested field applies to everything inside it.
_STRUCTURES: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "BinPack": (_items("items", "items_mask", "items_placed"), ("", "item")),
    "CVRP": (_items("coordinates", "demands", "unvisited_nodes") | _ROUTE, SET),
    "Cleaner": ({"grid": CELL_LABELS, "agents_locations": CELL_INDEX}, ()),
    "Connector": ({"grid": CELL_LABELS}, ()),
    "Game2048": ({"board": CELL_LABELS}, ()),
    "GraphColoring": (
        {"adj_matrix": EDGES, "colors": ITEM_LABELS, "current_node_index": ITEM_INDEX},
        (),
    ),
    "Knapsack": (_items("weights", "values", "packed_items"), SET),
    "LevelBasedForaging": (_items("agents_view"), ("item", "")),
    "MMST": (
        {"adj_matrix": EDGES, "node_types": ITEM_LABELS, "positions": ITEM_INDEX},
        ("", "item"),
    ),
    "Maze": (
        {"walls": CELLS, "agent_position": _ROW_AND_COLUMN, "target_position": _ROW_AND_COLUMN},
        (),
    ),
    "Minesweeper": ({"board": CELL_LABELS}, GRID),
    "MultiCVRP": (_items("nodes", "windows", "coeffs"), ("", "item")),
    "RobotWarehouse": (_items("agents_view"), ("item", "")),
    "RubiksCube": ({"cube": LABELS}, ()),
    "SearchAndRescue": (_items("searcher_views", "positions"), ("item", "")),
    "SlidingTilePuzzle": ({"puzzle": CELL_LABELS}, ()),
    "Snake": ({"grid": CELLS}, ()),
    "Sokoban": ({"grid": CELL_LABELS}, ()),
    "Sudoku": ({"board": CELL_LABELS}, (*GRID, "")),
    "TSP": (_items("coordinates") | _ROUTE, SET),
    "Tetris": ({"grid": CELLS}, ("", "column")),
}


def _label_range(declared: Any) -> range:
    if not hasattr(declared, "maximum"):
        # Game2048 declares no bounds. Its cells hold exponents, up to the number of cells plus 1.
        return range(np.prod(declared.shape) + 2)
    return range(int(np.min(declared.minimum)), int(np.max(declared.maximum)) + 1)


def _apply_kinds(traced: Any, declared: Any, kind: Any) -> Any:
    """Turns traced specs into `spaces.Feature`s of these kinds. `declared` is Jumanji's spec."""
    if isinstance(traced, dict):
        kinds = kind if isinstance(kind, dict) else dict.fromkeys(traced, kind)
        return {
            name: _apply_kinds(part, getattr(declared, name), kinds.get(name))
            for name, part in traced.items()
        }
    if kind is None:
        return traced
    labels = _label_range(declared) if kind.labels else None
    return spaces.Feature(traced.shape, traced.dtype, kind.axes, labels, kind.points_to, kind.route)


def _mark_labels(traced: Any, declared: Any) -> Any:
    """Marks traced specs as labels wherever Jumanji's spec, `declared`, has a discrete array."""
    if isinstance(traced, dict):
        return {
            name: _mark_labels(part, getattr(declared, name, None)) for name, part in traced.items()
        }
    is_discrete = type(declared).__name__ in ("DiscreteArray", "MultiDiscreteArray")
    if is_discrete and (declared.shape, declared.dtype) == (traced.shape, traced.dtype):
        return spaces.labelled(traced.shape, traced.dtype, declared.minimum, declared.maximum)
    return traced


def _shapes_and_dtypes(tree: Any) -> Any:
    return jax.tree.map(lambda x: (x.shape, x.dtype), tree)


def annotate(env: Any, spec: EnvSpec) -> EnvSpec:
    """Returns the spec with the structure of its features declared.

    One of Jumanji's own envs gets its full structure, unless a wrapper or a subclass has changed
    the shapes of its observations. A user's env gets only labels.
    """
    base = env.unwrapped
    built_in_names = [
        cls.__name__
        for cls in type(base).__mro__
        if cls.__module__.startswith("jumanji.environments")
    ]
    if not built_in_names:
        features = _mark_labels(spec.observation.features, env.observation_spec)
        return spec._replace(observation=spec.observation._replace(features=features))
    if built_in_names[0] not in _STRUCTURES:
        return spec
    declared = native.to_observation(jax.eval_shape(base.observation_spec.generate_value))
    if _shapes_and_dtypes(declared) != _shapes_and_dtypes(spec.observation):
        return spec
    kinds, action_axes = _STRUCTURES[built_in_names[0]]
    features = _apply_kinds(spec.observation.features, base.observation_spec, kinds)
    return spec._replace(
        observation=spec.observation._replace(features=features), action_axes=action_axes
    )
