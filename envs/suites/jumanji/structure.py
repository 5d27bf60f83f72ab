"""Which features of Jumanji's own envs are sets, graphs, grids, labels and positions."""

from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.blocks import spaces
from shoal.blocks.spaces import GRAPH, GRID, SET
from shoal.blocks.types import EnvSpec
from shoal.envs import native


class Kind(NamedTuple):
    """The arguments of a `spaces.Feature`. The range of any labels is the env's to say."""

    axes: tuple[str, ...] = ()
    labels: bool = False
    points_to: tuple[str, ...] = ()
    route: bool = False


ITEMS, EDGES, CELLS = Kind(SET), Kind(GRAPH), Kind(GRID)
LABELS, ITEM_LABELS, CELL_LABELS = Kind((), True), Kind(SET, True), Kind(GRID, True)
AN_ITEM, A_CELL = Kind(points_to=SET), Kind(points_to=GRID)
_PLACE = {"row": Kind(points_to=GRID[:1]), "col": Kind(points_to=GRID[1:])}


def _items(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, ITEMS)


_ROUTE = {"position": AN_ITEM, "trajectory": Kind(points_to=SET, route=True)}
# For each class: the kinds of its fields, where one stands for all below it; and `action_axes`.
_KNOWN: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "BinPack": (_items("items", "items_mask", "items_placed"), ("", "item")),
    "CVRP": (_items("coordinates", "demands", "unvisited_nodes") | _ROUTE, SET),
    "Cleaner": ({"grid": CELL_LABELS, "agents_locations": A_CELL}, ()),
    "Connector": ({"grid": CELL_LABELS}, ()),
    "Game2048": ({"board": CELL_LABELS}, ()),
    "GraphColoring": (
        {"adj_matrix": EDGES, "colors": ITEM_LABELS, "current_node_index": AN_ITEM},
        (),
    ),
    "Knapsack": (_items("weights", "values", "packed_items"), SET),
    "LevelBasedForaging": (_items("agents_view"), ("item", "")),
    "MMST": ({"adj_matrix": EDGES, "node_types": ITEM_LABELS, "positions": AN_ITEM}, ("", "item")),
    "Maze": ({"walls": CELLS, "agent_position": _PLACE, "target_position": _PLACE}, ()),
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


def _labels(declared: Any) -> range:
    if not hasattr(declared, "maximum"):
        # Game2048 declares no bounds. Its cells hold exponents, which reach their count plus 1.
        return range(np.prod(declared.shape) + 2)
    return range(int(np.min(declared.minimum)), int(np.max(declared.maximum)) + 1)


def _declare(leaf: Any, declared: Any, kind: Any) -> Any:
    if isinstance(leaf, dict):
        each = kind if isinstance(kind, dict) else dict.fromkeys(leaf, kind)
        return {n: _declare(x, getattr(declared, n), each.get(n)) for n, x in leaf.items()}
    if kind is None:
        return leaf
    labels = _labels(declared) if kind.labels else None
    return spaces.Feature(leaf.shape, leaf.dtype, kind.axes, labels, kind.points_to, kind.route)


def _with_labels(leaf: Any, declared: Any) -> Any:
    """The features of a user's env, with labels where its own spec has discrete arrays."""
    if isinstance(leaf, dict):
        return {n: _with_labels(x, getattr(declared, n, None)) for n, x in leaf.items()}
    is_discrete = type(declared).__name__ in ("DiscreteArray", "MultiDiscreteArray")
    if is_discrete and (declared.shape, declared.dtype) == (leaf.shape, leaf.dtype):
        return spaces.labelled(leaf.shape, leaf.dtype, declared.minimum, declared.maximum)
    return leaf


def declared(env: Any, spec: EnvSpec) -> EnvSpec:
    """The spec with its structure, if the env is Jumanji's own and still has its usual shapes."""
    inner = env.unwrapped
    own = (cls for cls in type(inner).__mro__ if cls.__module__.startswith("jumanji.environments"))
    cls = next(own, type(None))
    if cls is type(None):
        features = _with_labels(spec.observation.features, env.observation_spec)
        return spec._replace(observation=spec.observation._replace(features=features))
    if cls.__name__ not in _KNOWN:
        return spec

    def shapes(tree: Any) -> Any:
        return jax.tree.map(lambda x: (x.shape, x.dtype), tree)

    usual = native.to_observation(jax.eval_shape(inner.observation_spec.generate_value))
    if shapes(usual) != shapes(spec.observation):
        return spec
    kinds, action_axes = _KNOWN[cls.__name__]
    features = _declare(spec.observation.features, inner.observation_spec, kinds)
    return spec._replace(
        observation=spec.observation._replace(features=features), action_axes=action_axes
    )
