"""Specs as JSON, and pytrees as safetensors files. Reading either runs no code from it."""

import collections
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
import safetensors
import safetensors.numpy
from dm_env import specs

from shoal.agents.experiment.storage import files, schema
from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, Observation, PyTree

Arrays: TypeAlias = dict[str, np.ndarray]

# About the most that is saved or loaded at once. Doing so takes a few copies of it.
PIECE_BYTES = 32 * 2**20

_METADATA_KEY = "shoal"


def name_of(path: Any) -> str:
    """A path in a pytree as text."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: PyTree) -> dict[str, Any]:
    """A tree's leaves, in order, under their paths, such as `weights/policy/w`."""
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _describe(tree: PyTree) -> Any:
    if tree is None:
        return None
    if isinstance(tree, specs.Array):
        leaf = {"shape": list(tree.shape), "dtype": str(tree.dtype)}
        if isinstance(tree, spaces.Feature):
            labels = tree.labels and [tree.labels.start, tree.labels.stop]
            places = {"points_to": [*tree.points_to], "route": tree.route}
            return leaf | {"axes": [*tree.axes], "labels": labels} | places
        if isinstance(tree, specs.DiscreteArray):
            return leaf | {"num_values": int(tree.num_values)}
        if isinstance(tree, specs.BoundedArray):
            return leaf | {"minimum": tree.minimum.tolist(), "maximum": tree.maximum.tolist()}
        return leaf
    if type(tree) in (tuple, list):
        return {"tuple": [_describe(item) for item in tree]}
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    if isinstance(tree, Mapping):
        return {"dict": {name_of(path): _describe(child) for path, child in children}}
    return {"record": {name_of(path): _describe(child) for path, child in children}}


def _rebuild(node: Any) -> PyTree:
    if node is None:
        return None
    if "tuple" in node:
        return tuple(map(_rebuild, node["tuple"]))
    if "dict" in node:
        return {name: _rebuild(child) for name, child in node["dict"].items()}
    if "record" in node:
        record = collections.namedtuple("Record", list(node["record"]), rename=True)  # type: ignore[misc]
        return record(*map(_rebuild, node["record"].values()))
    shape, dtype = tuple(node["shape"]), np.dtype(node["dtype"])
    if "axes" in node:
        labels = node["labels"] and range(*node["labels"])
        return spaces.Feature(shape, dtype, node["axes"], labels, node["points_to"], node["route"])
    if "num_values" in node:
        return specs.DiscreteArray(node["num_values"], dtype)
    if "minimum" in node:
        low, high = (np.asarray(node[end], dtype) for end in ("minimum", "maximum"))
        return specs.BoundedArray(shape, dtype, low, high)
    return specs.Array(shape, dtype)


def spec_to_json(spec: EnvSpec) -> dict[str, Any]:
    """An env's spec as plain data."""
    own = spec.native_observation
    optional = {
        "action_axes": list(spec.action_axes),
        "image_layouts": [] if spec.image_layouts == () else list(spaces.image_layouts(spec)),
        "native_observation": _describe(
            own and {name: x for name, x in own._asdict().items() if x is not None}
        ),
        "native_action": _describe(spec.native_action),
    }
    return {
        "features": _describe(spec.observation.features),
        "action_mask": _describe(spec.observation.action_mask),
        "action": _describe(spec.action),
        "joint_mask": bool(spec.joint_mask),
    } | {name: value for name, value in optional.items() if value}


def spec_from_json(data: Mapping[str, Any]) -> EnvSpec:
    """The inverse of `spec_to_json`. Features of a user's own class come back as named tuples."""
    own = _rebuild(data.get("native_observation"))
    return EnvSpec(
        Observation(_rebuild(data["features"]), _rebuild(data["action_mask"])),
        _rebuild(data["action"]),
        data["joint_mask"],
        action_axes=tuple(data.get("action_axes", ())),
        image_layouts=tuple(data.get("image_layouts", ())),
        native_observation=own and Observation(**own),
        native_action=_rebuild(data.get("native_action")),
    )


def size(tree: PyTree) -> int:
    """The bytes in a tree of arrays, or of their shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def stretches(start: int, runs: Iterable[Arrays]) -> Iterator[tuple[range, Arrays]]:
    """The arrays of the rows from `start` on, stacked a piece, or one large run, at a time."""
    remaining = iter(runs)
    for first in remaining:
        more = list(itertools.islice(remaining, max(PIECE_BYTES // (size(first) or 1) - 1, 0)))
        stacked = {
            name: np.stack([x, *(run[name] for run in more)]) if more else x[None]
            for name, x in first.items()
        }
        yield range(start, start + 1 + len(more)), stacked
        start += 1 + len(more)


def _digest(arrays: Arrays) -> str:
    total = hashlib.sha256()
    for name in sorted(arrays):
        total.update(arrays[name].reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def to_bytes(tree: PyTree, description: Mapping[str, Any]) -> bytes:
    """A safetensors file with an entry for each leaf, and a description in its metadata."""
    # safetensors would silently scramble an array that is not in C order.
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in by_name(tree).items()}
    whole = {"format_version": schema.FORMAT_VERSION, **description, "sha256": _digest(arrays)}
    return safetensors.numpy.save(arrays, {_METADATA_KEY: files.as_json(whole, None).decode()})


def read(path: Path, form: dict[str, Any], kind: str) -> tuple[dict[str, Any], Arrays]:
    """The description and the arrays of such a file, if it is whole and is of this kind."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text, names = (file.metadata() or {}).get(_METADATA_KEY, "null"), file.keys()
            description = schema.read(text, form | {"sha256": str}, path, kind)
            arrays = {name: file.get_tensor(name) for name in names}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged, or is not a safetensors file: {error}") from None
    if _digest(arrays) != description["sha256"]:
        raise InputError(f"{path} is damaged: its numbers are not those that were saved.")
    return description, arrays


def check_fit(
    saved: Mapping[str, Any], like: Mapping[str, Any], leading: tuple[int, ...], source: Path
) -> None:
    """Raises `InputError` unless each saved (shape, dtype) is `like`'s, behind `leading` axes."""
    wanted = {name: f"{x.dtype}{[*leading, *x.shape]}" for name, x in like.items()}
    found = {name: f"{dtype}{list(shape)}" for name, (shape, dtype) in saved.items()}
    for name in sorted(wanted.keys() | found.keys()):
        if wanted.get(name) != found.get(name):
            raise InputError(
                f"{source} does not fit this agent and network: {name} is "
                f"{found.get(name, 'absent')} in the file, and {wanted.get(name, 'absent')} here."
            )


def fill(template: PyTree, arrays: Arrays, leading: tuple[int, ...], source: Path) -> PyTree:
    """The template's structure around saved arrays that have `leading` axes before its own."""
    like = by_name(template)
    check_fit({name: (x.shape, x.dtype) for name, x in arrays.items()}, like, leading, source)
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in like])
