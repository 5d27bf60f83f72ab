"""Specs as JSON, and pytrees as safetensors files. Reading either runs no code from it."""

import collections
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from dm_env import specs

from shoal.agents.experiment.common import pytrees
from shoal.blocks import spaces
from shoal.blocks.types import Env, EnvSpec, HostEnv, Observation, Pool, PoolStep, PyTree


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
        return {"dict": {pytrees.path_name(path): _describe(child) for path, child in children}}
    return {"record": {pytrees.path_name(path): _describe(child) for path, child in children}}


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


class _WithoutMasks:
    """A `HostEnv`'s `open`, for pools that show no mask. It equals any other of the same env."""

    def __init__(self, env: HostEnv) -> None:
        self._open = env.open

    def __call__(self, keys: np.ndarray, threads: int) -> Pool:
        pool = self._open(keys, threads)

        def step(*arguments: Any) -> PoolStep:
            one = pool.step(*arguments)
            obs, next_obs = Observation(one.obs.features), Observation(one.next_obs.features)
            return one._replace(obs=obs, next_obs=next_obs)

        return Pool(Observation(pool.obs.features), step, pool.close)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _WithoutMasks) and other._open == self._open

    def __hash__(self) -> int:
        return hash(self._open)


def _arrays(spec: EnvSpec) -> dict[str, Any]:
    leaves = pytrees.by_name(spec.observation.features)
    return {name: (leaf.shape, leaf.dtype) for name, leaf in leaves.items()}


def as_trained(env: Env | HostEnv, saved: Mapping[str, Any]) -> Env | HostEnv:
    """Returns an env whose features are read as a saved spec of version 1 read them.

    With a later spec, or one that has other arrays, the env is returned as it is.
    """
    trained = spec_from_json(saved)
    if "image_layouts" in saved or _arrays(trained) != _arrays(env.spec):
        return env
    features, mask = env.spec.observation
    leaves = jax.tree.leaves(trained.observation.features)
    spec = env.spec._replace(
        observation=Observation(jax.tree.unflatten(jax.tree.structure(features), leaves), mask),
        image_layouts=(),
        native_observation=None,
        native_action=None,
    )
    return env._replace(spec=spec)


def missed_mask(env: Env | HostEnv, saved: Mapping[str, Any]) -> bool:
    """Whether a simulator has a mask that a saved spec of version 1 lacks."""
    was_missed = "image_layouts" not in saved and saved["action_mask"] is None
    return was_missed and isinstance(env, HostEnv) and env.spec.observation.action_mask is not None


def to_resume(env: Env | HostEnv, saved: Mapping[str, Any]) -> Env | HostEnv:
    """As `as_trained`, and without a mask for which a checkpoint has no place."""
    env = as_trained(env, saved)
    if not missed_mask(env, saved):
        return env
    assert isinstance(env, HostEnv)
    warnings.warn(
        "These runs began without the env's action mask, and continue so. New runs would use it.",
        stacklevel=2,
    )
    spec = env.spec._replace(observation=Observation(env.spec.observation[0]), joint_mask=False)
    return env._replace(spec=spec, open=_WithoutMasks(env))
