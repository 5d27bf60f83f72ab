"""Converts between an env's native observations and actions and those that agents use.

Agents see pixels with their channels last and a mask in the shape of their logits, and their
discrete actions count from 0. The adapters convert with NumPy, and trained policies with
`jax.numpy`.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, Observation, PyTree
from shoal.envs import parameters


def to_dicts(tree: PyTree) -> PyTree:
    """Replaces a pytree's named tuples and dataclasses with dicts, which need no class to read."""
    if isinstance(tree, Mapping) or hasattr(tree, "_asdict") or dataclasses.is_dataclass(tree):
        return {name: to_dicts(value) for name, value in parameters.fields(tree).items()}
    return tuple(map(to_dicts, tree)) if isinstance(tree, tuple | list) else tree


def to_observation(raw: PyTree) -> Observation:
    """Returns a native observation as an `Observation`. A field `action_mask` becomes the mask."""
    features = to_dicts(raw)
    mask = features.pop("action_mask", None) if isinstance(features, dict) else None
    return Observation(features, mask)


def observation_specs(obs: Observation) -> Observation:
    """Returns the specs of an example observation. The specs that suites declare may be wrong."""
    features, mask = jax.tree.map(lambda x: specs.Array(x.shape, x.dtype), tuple(obs))
    return Observation(features, None if mask is None else specs.Array(mask.shape, bool))


def _has_channels_at(axis: int, leaf: specs.Array) -> bool:
    """Whether a feature is pixels in which this axis is under half as long as both others.

    This decides what adapters transpose, and so the shapes that saved policies expect. The rule in
    `spaces.image_layouts` decides what networks convolve, and differs on small or square shapes.
    """
    is_image = spaces.is_pixels(leaf) and len(leaf.shape) == 3
    return is_image and bool(2 * leaf.shape[axis] < np.delete(leaf.shape, axis).min())


def may_be_transposed(leaf: specs.Array) -> bool:
    """Returns whether a simulator may produce these channels-last pixels with channels first."""
    return _has_channels_at(-1, leaf)


def _to_channels_last(leaf: specs.Array) -> specs.Array:
    transposed = (*leaf.shape[1:], *leaf.shape[:1])
    return leaf.replace(shape=transposed) if _has_channels_at(0, leaf) else leaf


def _agent_action_spec(action: specs.BoundedArray) -> specs.BoundedArray:
    if np.issubdtype(action.dtype, np.floating):
        return specs.BoundedArray(action.shape, np.float32, action.minimum, action.maximum)
    counts = np.broadcast_to(action.maximum.astype(int) - action.minimum + 1, action.shape)
    if not action.shape:
        return specs.DiscreteArray(int(counts))
    return spaces.multi_discrete(counts.ravel().tolist())


def make_spec(
    observation: Observation, action: specs.BoundedArray, time_limit: int | None
) -> EnvSpec:
    """Builds a simulator's `EnvSpec` from its native specs.

    Args:
      observation: the specs of its features, and of its mask in any form that `to_agent_mask`
        takes.
      action: the spec of its actions.
      time_limit: the most steps in an episode, or None if that is unknown.

    Returns:
      The spec as agents see it. It also keeps the native specs.
    """
    features, native_mask = observation
    spec = EnvSpec(
        Observation(jax.tree.map(_to_channels_last, features)),
        _agent_action_spec(action),
        time_limit=time_limit,
        native_observation=observation,
        native_action=action,
    )
    if native_mask is not None:
        if spaces.is_continuous(spec):
            raise InputError("Continuous actions cannot have an action mask.")
        # A shape that fits both forms, as 2 x 2 does, means a row for each choice, as in Gymnasium.
        shape = getattr(native_mask, "shape", None)
        is_joint = shape == spaces.num_values(spec) != spaces.logits_shape(spec) and len(shape) > 1
        spec = spec._replace(joint_mask=is_joint)
        example = to_agent_mask(spec, jax.tree.map(lambda leaf: np.ones(leaf.shape), native_mask))
        spec = spec._replace(
            observation=spec.observation._replace(action_mask=specs.Array(example.shape, bool))
        )
    spaces.check(spec)
    return spec


def with_frame_stack(spec: EnvSpec, size: int) -> EnvSpec:
    """Declares that a simulator stacks frames on a first axis, if replay can share them."""
    assert spec.native_observation
    native_leaves = jax.tree.leaves(spec.native_observation.features)
    pairs = zip(native_leaves, jax.tree.leaves(spec.observation.features), strict=True)
    fits = [
        leaf.shape[0] == size if len(leaf.shape) > 3 else leaf.shape != raw.shape
        for raw, leaf in pairs
        if len(leaf.shape) >= 3
    ]
    return spec._replace(frame_stack=size if fits and all(fits) else 0)


def mask_to_arrays(raw: Any, xp: Any = np) -> Any:
    """Returns a native mask as an array, or as a tuple of arrays if it is a sequence of masks."""
    is_nested = isinstance(raw, tuple | list) and all(
        isinstance(part, tuple | list) or np.ndim(part) for part in raw
    )
    if is_nested:
        return tuple(jax.tree.leaves([mask_to_arrays(part, xp) for part in raw]))
    return xp.asarray(raw)


def to_agent_mask(spec: EnvSpec, raw: Any, leading: tuple[int, ...] = (), xp: Any = np) -> Any:
    """Converts a native action mask to the shape of the policy's logits.

    Args:
      spec: the env's spec.
      raw: the mask, in that shape already or, for multi-discrete actions, as a tuple with a mask
        for each choice (as in Gymnasium) or as those masks concatenated (as in Stable-Baselines3).
      leading: the shape of the batch.
      xp: `numpy` or `jax.numpy`.

    Returns:
      Bools of shape [*leading, *logits_shape]. The padding of a short row is False.
    """
    choices, target_shape = spaces.num_values(spec), (*leading, *spaces.logits_shape(spec))
    mask = mask_to_arrays(raw, xp)
    given_shape = jax.tree.map(lambda part: [*part.shape], mask)
    if isinstance(mask, tuple):
        if given_shape == tuple([*leading, n] for n in choices) and not spec.joint_mask:
            mask = xp.concatenate(mask, axis=-1)
        else:
            is_ragged = len({part.shape for part in mask}) != 1
            mask = None if is_ragged else xp.asarray(raw)
    if mask is not None and mask.shape == target_shape:
        return mask.astype(bool)
    if mask is None or spec.joint_mask or mask.size != math.prod(leading) * sum(choices):
        raise InputError(
            f"The action mask has shape {given_shape}, but actions with {choices} choices need "
            f"{[*target_shape]}."
        )
    # Split the concatenated masks into rows, padded to the longest.
    sizes, columns = np.array(choices)[:, None], np.arange(max(choices))
    positions = np.cumsum(sizes, axis=0) - sizes + np.minimum(columns, sizes - 1)
    rows = mask.astype(bool).reshape(*leading, -1)[..., positions] & (columns < sizes)
    return rows.reshape(target_shape)


def features_converter(spec: EnvSpec) -> Callable[[PyTree], PyTree]:
    """Returns a function that moves the channels last in a batch of a simulator's features."""
    assert spec.native_observation
    channels_first = jax.tree.map(
        lambda leaf: _has_channels_at(0, leaf), spec.native_observation.features
    )

    def convert(transpose: bool, batch: np.ndarray) -> np.ndarray:
        # Stacking the planes is several times faster than copying NumPy's transposed view.
        return np.stack(list(np.moveaxis(batch, -3, 0)), -1) if transpose else batch

    if any(jax.tree.leaves(channels_first)):
        return lambda features: jax.tree.map(convert, channels_first, features)
    return lambda features: features


def to_env_action(spec: EnvSpec, action: Any) -> Any:
    """Returns an agent's action, or a batch of them, in the env's native shape, range and dtype."""
    native_spec = spec.native_action
    if native_spec is None:
        return action
    dtype = native_spec.dtype if isinstance(action, np.ndarray) else spaces.dtype(native_spec)
    batch_shape = action.shape[: action.ndim - len(spec.action.shape)]
    action = action.reshape(batch_shape + native_spec.shape)
    if native_spec.dtype.kind == "f":
        # A bound that was rounded to float32 may lie outside the real one.
        return action.astype(dtype).clip(native_spec.minimum, native_spec.maximum)
    return (action + native_spec.minimum).astype(dtype)


def to_agent_action(spec: EnvSpec, raw: Any) -> np.ndarray:
    """The inverse of `to_env_action`, for one action. Raises `InputError` if the env lacks it."""
    wanted = spec.native_action or spec.action
    try:
        action = np.asarray(raw, float).reshape(wanted.shape)
    except (TypeError, ValueError):
        raise InputError(
            f"The policy returned {raw!r}, for an action of shape {wanted.shape}."
        ) from None
    if spaces.is_continuous(spec):
        return action.clip(wanted.minimum, wanted.maximum).reshape(spec.action.shape)
    if not np.all((action % 1 == 0) & (wanted.minimum <= action) & (action <= wanted.maximum)):
        raise InputError(
            f"The policy returned {raw!r}, and actions are whole numbers from {wanted.minimum} to "
            f"{wanted.maximum}."
        )
    return (action - wanted.minimum).reshape(spec.action.shape)


def to_env_observation(spec: EnvSpec, obs: Observation) -> Observation:
    """Returns an observation, or a batch, with its pixels' channels where the env has them."""
    if spec.native_observation is None:
        return obs
    leaves, structure = jax.tree.flatten(obs.features)
    pairs = zip(leaves, jax.tree.leaves(spec.native_observation.features), strict=True)
    moved = (np.moveaxis(x, -1, -3) if _has_channels_at(0, leaf) else x for x, leaf in pairs)
    return obs._replace(features=jax.tree.unflatten(structure, moved))
