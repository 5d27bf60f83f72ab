"""Env specs as JSON, and today's envs as the specs of format version 1 described them."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Mapping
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
    kind = "dict" if isinstance(tree, Mapping) else "record"
    return {kind: {pytrees.path_name(path): _describe(child) for path, child in children}}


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
    """Returns an env's spec as plain data."""
    native = spec.native_observation._asdict() if spec.native_observation else {}
    optional = {
        "action_axes": list(spec.action_axes),
        "image_layouts": [] if spec.image_layouts == () else list(spaces.image_layouts(spec)),
        "native_observation": _describe({n: x for n, x in native.items() if x is not None} or None),
        "native_action": _describe(spec.native_action),
        "frame_stack": spec.frame_stack,
        "critic_only": list(spec.critic_only),
        "memory_inputs": list(spec.memory_inputs),
    }
    return {
        "features": _describe(spec.observation.features),
        "action_mask": _describe(spec.observation.action_mask),
        "action": _describe(spec.action),
        "joint_mask": bool(spec.joint_mask),
    } | {name: value for name, value in optional.items() if value}


def spec_from_json(data: Mapping[str, Any]) -> EnvSpec:
    """The inverse of `spec_to_json`. Features of a user's own class come back as named tuples."""
    native = _rebuild(data.get("native_observation"))
    return EnvSpec(
        Observation(_rebuild(data["features"]), _rebuild(data["action_mask"])),
        _rebuild(data["action"]),
        data["joint_mask"],
        action_axes=tuple(data.get("action_axes", ())),
        image_layouts=tuple(data.get("image_layouts", ())),
        native_observation=native and Observation(**native),
        native_action=_rebuild(data.get("native_action")),
        frame_stack=data.get("frame_stack", 0),
        critic_only=tuple(data.get("critic_only", ())),
        memory_inputs=tuple(data.get("memory_inputs", ())),
    )


@dataclasses.dataclass(frozen=True)
class _WithoutMasks:
    """A `HostEnv`'s `open`, for pools that show no mask. Two are equal if their envs are."""

    open: Callable[[np.ndarray, int], Pool]

    def __call__(self, keys: np.ndarray, threads: int) -> Pool:
        pool = self.open(keys, threads)

        def step(*arguments: Any) -> PoolStep:
            result = pool.step(*arguments)
            obs, next_obs = Observation(result.obs.features), Observation(result.next_obs.features)
            return result._replace(obs=obs, next_obs=next_obs)

        return Pool(Observation(pool.obs.features), step, pool.close)


def layout(tree: PyTree) -> dict[str, Any]:
    """Returns the shape and dtype of each array in a tree of specs, by name."""
    return {name: (leaf.shape, leaf.dtype) for name, leaf in pytrees.by_name(tree).items()}


def as_trained(env: Env | HostEnv, saved: Mapping[str, Any]) -> Env | HostEnv:
    """Returns an env whose features are read as a saved spec of version 1 read them.

    With a later spec, or one that has other arrays, the env is returned as it is.
    """
    features, mask = env.spec.observation
    saved_features = spec_from_json(saved).observation.features
    if "image_layouts" in saved or layout(saved_features) != layout(features):
        return env
    features = jax.tree.unflatten(jax.tree.structure(features), jax.tree.leaves(saved_features))
    spec = env.spec._replace(observation=Observation(features, mask), image_layouts=())
    return env._replace(spec=spec._replace(native_observation=None, native_action=None))


def missed_mask(env: Env | HostEnv, saved: Mapping[str, Any]) -> bool:
    """Returns whether a simulator has a mask that a saved spec of version 1 lacks."""
    was_missed = "image_layouts" not in saved and saved["action_mask"] is None
    return was_missed and isinstance(env, HostEnv) and env.spec.observation.action_mask is not None


def to_resume(env: Env | HostEnv, saved: Mapping[str, Any]) -> Env | HostEnv:
    """As `as_trained`, and without any mask, shared frames or inputs that checkpoints lack."""
    env = as_trained(env, saved)
    for name, off in {"frame_stack": 0, "memory_inputs": ()}.items():
        env = env if name in saved else env._replace(spec=env.spec._replace(**{name: off}))  # type: ignore[arg-type]
    if not missed_mask(env, saved):
        return env
    assert isinstance(env, HostEnv)
    warnings.warn(
        "These runs began without the env's action mask, and continue so. New runs would use it.",
        stacklevel=2,
    )
    spec = env.spec._replace(observation=Observation(env.spec.observation[0]), joint_mask=False)
    return env._replace(spec=spec, open=_WithoutMasks(env.open))
