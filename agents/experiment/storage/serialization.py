"""Specs as JSON, and pytrees as safetensors files. Reading either runs no code from it."""

import collections
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from dm_env import specs

from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, Observation, PyTree

FORMAT_VERSION = 1


def read_description(
    text: str | bytes, needed: set[str], source: Path, kind: str
) -> dict[str, Any]:
    """The JSON that describes a file, if this version can read it and it has the needed keys."""
    try:
        description: Any = json.loads(text)
    except ValueError as error:
        raise InputError(f"{source} is damaged: {error}.") from None
    version = description.get("format_version") if isinstance(description, dict) else None
    if type(version) is not int:
        raise InputError(f"{source} is not {kind} of Shoal's.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version}, and this Shoal reads up to {FORMAT_VERSION}. "
            "Upgrade Shoal."
        )
    if missing := needed - description.keys():
        raise InputError(f"{source} is damaged: it lacks {', '.join(sorted(missing))}.")
    return description


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: PyTree) -> dict[str, Any]:
    """A tree's leaves, in order, under their paths, such as `weights/policy/w`."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _describe(tree: PyTree) -> Any:
    if tree is None:
        return None
    if isinstance(tree, specs.Array):
        leaf = {"shape": list(tree.shape), "dtype": str(tree.dtype)}
        if isinstance(tree, specs.DiscreteArray):
            return leaf | {"num_values": int(tree.num_values)}
        if isinstance(tree, specs.BoundedArray):
            return leaf | {"minimum": tree.minimum.tolist(), "maximum": tree.maximum.tolist()}
        return leaf
    if type(tree) in (tuple, list):
        return {"tuple": [_describe(item) for item in tree]}
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    if isinstance(tree, Mapping):
        return {"dict": {_name(path): _describe(child) for path, child in children}}
    return {"record": {_name(path): _describe(child) for path, child in children}}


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
    if "num_values" in node:
        return specs.DiscreteArray(node["num_values"], dtype)
    if "minimum" in node:
        low, high = (np.asarray(node[end], dtype) for end in ("minimum", "maximum"))
        return specs.BoundedArray(shape, dtype, low, high)
    return specs.Array(shape, dtype)


def spec_to_json(spec: EnvSpec) -> dict[str, Any]:
    """An env's spec as plain data."""
    return {
        "features": _describe(spec.observation.features),
        "action_mask": _describe(spec.observation.action_mask),
        "action": _describe(spec.action),
        "joint_mask": bool(spec.joint_mask),
    }


def spec_from_json(data: Mapping[str, Any]) -> EnvSpec:
    """The inverse of `spec_to_json`. Features of a user's own class come back as named tuples."""
    observation = Observation(_rebuild(data["features"]), _rebuild(data["action_mask"]))
    return EnvSpec(observation, _rebuild(data["action"]), data["joint_mask"])


def tree_to_bytes(tree: PyTree, metadata: dict[str, str] | None = None) -> bytes:
    """The contents of a safetensors file with an entry for each leaf."""
    # safetensors would silently scramble an array that is not in C order.
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in by_name(tree).items()}
    return safetensors.numpy.save(arrays, metadata)


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays of a safetensors file, and its metadata."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged, or is not a safetensors file: {error}") from None


def fill(template: PyTree, arrays: Mapping[str, np.ndarray], leading: int, source: Path) -> PyTree:
    """The template's structure around saved arrays that have `leading` more axes than it."""
    wanted = {name: leaf.shape for name, leaf in by_name(template).items()}
    saved = {name: array.shape[leading:] for name, array in arrays.items()}
    for name in sorted(wanted.keys() | saved.keys()):
        if wanted.get(name) != saved.get(name):
            raise InputError(
                f"{source} does not fit this agent and network: {name} is "
                f"{saved.get(name, 'absent')} in the file, and {wanted.get(name, 'absent')} here."
            )
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in wanted])
