"""Between the observations and actions of an env's own interface and those that agents use.

Agents see pixels with their channels last and a mask in the shape of their logits, and their
choices count from 0. The adapters convert with NumPy, and trained policies with `jax.numpy`.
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


def to_dicts(tree: PyTree) -> PyTree:
    """A pytree with its named tuples and dataclasses as dicts, which need no class to be read."""
    if hasattr(tree, "_asdict"):
        tree = tree._asdict()
    elif dataclasses.is_dataclass(tree):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if isinstance(tree, Mapping):
        return {name: to_dicts(value) for name, value in tree.items()}
    return tuple(map(to_dicts, tree)) if isinstance(tree, tuple | list) else tree


def to_observation(raw: PyTree) -> Observation:
    """A suite's own observation as an `Observation`: a field `action_mask` becomes the mask."""
    features = to_dicts(raw)
    mask = features.pop("action_mask", None) if isinstance(features, dict) else None
    return Observation(features, mask)


def observation_specs(obs: Observation) -> Observation:
    """Specs from the shapes and dtypes that an env really emits; suites misdeclare theirs."""
    features, mask = jax.tree.map(lambda x: specs.Array(x.shape, x.dtype), tuple(obs))
    return Observation(features, None if mask is None else specs.Array(mask.shape, bool))


def _has_channels_first(leaf: specs.Array) -> bool:
    shape = leaf.shape
    return spaces.is_pixels(leaf) and len(shape) == 3 and 2 * shape[0] < min(shape[1:])


def may_be_transposed(leaf: specs.Array) -> bool:
    """Whether a simulator may have had these pixels with their channels first."""
    shape = leaf.shape
    return spaces.is_pixels(leaf) and len(shape) == 3 and 2 * shape[2] < min(shape[:2])


def _with_channels_last(leaf: specs.Array) -> specs.Array:
    moved = (*leaf.shape[1:], *leaf.shape[:1])
    return leaf.replace(shape=moved) if _has_channels_first(leaf) else leaf


def _agent_action(action: specs.BoundedArray) -> specs.BoundedArray:
    if np.issubdtype(action.dtype, np.floating):
        return specs.BoundedArray(action.shape, np.float32, action.minimum, action.maximum)
    counts = np.broadcast_to(action.maximum.astype(int) - action.minimum + 1, action.shape)
    if not action.shape:
        return specs.DiscreteArray(int(counts))
    return spaces.multi_discrete(counts.ravel().tolist())


def make_spec(observation: Observation, action: specs.BoundedArray, limit: int | None) -> EnvSpec:
    """Returns the spec of a simulator.

    Args:
      observation: the specs of its own features, and of its mask in any form that `mask` takes.
      action: the spec of its own actions.
      limit: its time limit, if that is known.
    """
    features, own_mask = observation
    spec = EnvSpec(
        Observation(jax.tree.map(_with_channels_last, features)),
        _agent_action(action),
        time_limit=limit,
        native_observation=observation,
        native_action=action,
    )
    if own_mask is not None and spaces.is_continuous(spec):
        raise InputError("Continuous actions cannot have an action mask.")
    if own_mask is not None:
        # A mask that fits both ways, as 2 x 2 does, has a row for each choice, as in Gymnasium.
        shape = getattr(own_mask, "shape", None)
        is_joint = shape == spaces.num_values(spec) != spaces.logits_shape(spec) and len(shape) > 1
        spec = spec._replace(joint_mask=is_joint)
        example = to_agent_mask(spec, jax.tree.map(lambda leaf: np.ones(leaf.shape), own_mask))
        spec = spec._replace(
            observation=spec.observation._replace(action_mask=specs.Array(example.shape, bool))
        )
    spaces.check(spec)
    return spec


def mask_parts(raw: Any, xp: Any = np) -> Any:
    """Returns a mask as an array, or as a tuple of arrays if it is a sequence of them."""
    is_nested = isinstance(raw, tuple | list) and all(
        isinstance(part, tuple | list) or np.ndim(part) for part in raw
    )
    if is_nested:
        return tuple(jax.tree.leaves([mask_parts(part, xp) for part in raw]))
    return xp.asarray(raw)


def to_agent_mask(spec: EnvSpec, raw: Any, leading: tuple[int, ...] = (), xp: Any = np) -> Any:
    """Returns a mask as flags of shape [*leading, *`spaces.logits_shape`].

    Args:
      spec: the env's spec.
      raw: the mask in that shape. For a vector of choices it may also be a tuple with a mask for
        each choice, as in Gymnasium, or those masks joined end to end, as in Stable-Baselines3.
      leading: the shape of the batch.
      xp: `numpy` or `jax.numpy`.
    """
    choices, wanted = spaces.num_values(spec), (*leading, *spaces.logits_shape(spec))
    flags = mask_parts(raw, xp)
    shapes = jax.tree.map(lambda part: [*part.shape], flags)
    if isinstance(flags, tuple):
        fits = shapes == tuple([*leading, n] for n in choices) and not spec.joint_mask
        is_ragged = len({part.shape for part in flags}) != 1
        flags = xp.concatenate(flags, axis=-1) if fits else None if is_ragged else xp.asarray(raw)
    if flags is not None and flags.shape == wanted:
        return flags.astype(bool)
    joined = math.prod(leading) * sum(choices)
    if flags is None or spec.joint_mask or flags.size != joined:
        raise InputError(
            f"The action mask has shape {shapes}, but actions with {choices} choices need "
            f"{[*wanted]}."
        )
    sizes, columns = np.array(choices)[:, None], np.arange(max(choices))
    positions = np.cumsum(sizes, axis=0) - sizes + np.minimum(columns, sizes - 1)
    rows = flags.astype(bool).reshape(*leading, -1)[..., positions] & (columns < sizes)
    return rows.reshape(wanted)


def features_converter(spec: EnvSpec) -> Callable[[PyTree], PyTree]:
    """Returns a function from a batch of a simulator's own features to those of its spec."""
    assert spec.native_observation
    are_first = jax.tree.map(_has_channels_first, spec.native_observation.features)

    def convert(is_first: bool, batch: np.ndarray) -> np.ndarray:
        # One plane at a time is several times faster than NumPy's own transposition.
        return np.stack(list(np.moveaxis(batch, -3, 0)), -1) if is_first else batch

    if any(jax.tree.leaves(are_first)):
        return lambda features: jax.tree.map(convert, are_first, features)
    return lambda features: features


def to_env_action(spec: EnvSpec, chosen: Any) -> Any:
    """Returns an agent's action, or a batch of them, as the env itself takes it."""
    own = spec.native_action
    if own is None:
        return chosen
    is_numpy = isinstance(chosen, np.ndarray)
    dtype = own.dtype if is_numpy else spaces.dtype(own)
    chosen = chosen.reshape(chosen.shape[: chosen.ndim - len(spec.action.shape)] + own.shape)
    if own.dtype.kind == "f":  # A bound that was rounded to float32 may lie outside the real one.
        return chosen.astype(dtype).clip(own.minimum, own.maximum)
    return (chosen + own.minimum).astype(dtype)
