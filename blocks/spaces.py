"""Functions that build, inspect and check the specs of an env's observations and actions.

Examples:
  >>> from shoal.blocks import spaces
  >>> from shoal.blocks.types import EnvSpec, Observation
  >>> spec = EnvSpec(Observation(features=()), action=spaces.multi_discrete([2, 3]))
  >>> spaces.is_continuous(spec), spaces.num_values(spec)
  (False, (2, 3))
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from dm_env import specs

from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, PyTree, Transition

__all__ = [
    "Feature",
    "bounds",
    "check",
    "image_layouts",
    "is_bounded_box",
    "is_categorical",
    "is_continuous",
    "is_pixels",
    "multi_discrete",
    "num_outputs",
    "num_values",
    "transition",
    "zeros",
]


GRID, SET, GRAPH = ("row", "column"), ("item",), ("item", "item")
IMAGE_LAYOUTS = ("HW", "HWC", "CHW", "THWC", "TCHW")
# The shortest side of an image. A matrix that is not pixels is more often a table, so needs more.
MIN_IMAGE_SIDE, _MIN_MATRIX_SIDE, _MIN_INTEGER_SIDE = 8, 28, 64


class Feature(specs.Array):
    """The spec of a feature with a structure that a network can use, such as a set or a grid.

    Args:
      shape: the feature's shape.
      dtype: its dtype.
      axes: what its first axes run over: ("item",) for a set, ("item", "item") for a graph's
        edges, or ("row", "column") for a grid.
      labels: the range of its values, if they are integers with no order.
      points_to: if its values are positions, the axes that they index: ("item",), ("row",),
        ("column",), or ("row", "column") for pairs. A value off the axis, such as -1, means none.
      route: whether those positions are the places visited so far. A network then sees where the
        route began and which places are on it, but not their order.

    Raises:
      InputError: if these do not fit together.
    """

    __slots__ = ("axes", "labels", "points_to", "route")

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        axes: Sequence[str] = (),
        labels: range | None = None,
        points_to: Sequence[str] = (),
        route: bool = False,
    ) -> None:
        super().__init__(shape, dtype)
        self.axes, self.labels, self.points_to = tuple(axes), labels, tuple(points_to)
        self.route = route
        if self.axes not in ((), SET, GRAPH, GRID) or len(self.axes) > len(self.shape):
            raise InputError(
                f"A feature's axes must be {SET}, {GRAPH} or {GRID}, and its shape must have as "
                f"many. This has axes={axes!r} and the shape {self.shape}."
            )
        if self.points_to not in ((), SET, GRID, GRID[:1], GRID[1:]) or (
            self.points_to == GRID and self.shape[-1:] != (2,)
        ):
            raise InputError(
                f"A feature points to {SET}, {GRID[:1]} or {GRID[1:]}, or to {GRID} if its last "
                f"size is 2. This has points_to={points_to!r} and the shape {self.shape}."
            )
        if self.points_to and (self.axes or labels):
            raise InputError("A feature that has points_to can have neither axes nor labels.")
        if route and not self.points_to:
            raise InputError("A route is a list of positions, so it needs points_to.")
        if labels is not None and not (isinstance(labels, range) and labels and labels.step == 1):
            raise InputError(f"A feature's labels must be a range(low, high), not {labels!r}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Feature, (self.shape, self.dtype, self.axes, self.labels, self.points_to, self.route)

    def __repr__(self) -> str:
        return f"Feature{self.__reduce__()[1]}"


def multi_discrete(num_values: Sequence[int]) -> specs.BoundedArray:
    """Makes the spec of a multi-discrete action, which is a vector of choices.

    Args:
      num_values: the number of choices in each of D dimensions.

    Returns:
      The spec of an int32 vector [D] whose entry i lies in range(num_values[i]).
    """
    return specs.BoundedArray((len(num_values),), np.int32, 0, np.asarray(num_values) - 1)


def labelled(shape: Sequence[int], dtype: Any, low: Any, high: Any) -> Feature:
    """Returns the spec of labels from `low` to `high` inclusive. The bounds may be arrays."""
    return Feature(shape, dtype, labels=range(int(np.min(low)), int(np.max(high)) + 1))


def is_continuous(spec: EnvSpec) -> bool:
    """Tells whether an env's actions are continuous.

    Args:
      spec: the env's spec.

    Returns:
      True if the actions are floats.
    """
    return bool(np.issubdtype(spec.action.dtype, np.floating))


def as_feature(leaf: specs.Array) -> Feature:
    """Converts any feature's spec to a `Feature`. A `DiscreteArray` has labels."""
    if isinstance(leaf, Feature):
        return leaf
    labels = range(leaf.num_values) if isinstance(leaf, specs.DiscreteArray) else None
    return Feature(leaf.shape, leaf.dtype, labels=labels)


def is_categorical(leaf: specs.Array) -> bool:
    """Tells whether a feature holds labels or positions, which a network should see one-hot.

    Args:
      leaf: the feature's spec.

    Returns:
      True for a `DiscreteArray`, and for a `Feature` with `labels` or `points_to`.
    """
    return bool(as_feature(leaf).labels or as_feature(leaf).points_to)


def axis_sizes(spec: EnvSpec) -> dict[str, int]:
    """Returns the size of each axis ("item", "row" or "column") that the features declare."""
    sizes: dict[str, int] = {}
    for leaf in map(as_feature, jax.tree.leaves(spec.observation.features)):
        for axis, size in zip(leaf.axes, leaf.shape, strict=False):
            if sizes.setdefault(axis, size) != size:
                raise InputError(f"The features have both {sizes[axis]} and {size} {axis}s.")
    return sizes


def is_pixels(leaf: specs.Array) -> bool:
    """Tells whether a feature holds pixels.

    Args:
      leaf: the feature's spec.

    Returns:
      True if it is uint8 with a declared maximum of 255.
    """
    return leaf.dtype == np.uint8 and bool(np.all(getattr(leaf, "maximum", 0) == 255))


def _image_layout(leaf: specs.Array) -> str:
    shape = leaf.shape
    if is_categorical(leaf) or as_feature(leaf).axes or len(shape) not in (2, 3, 4):
        return ""
    if len(shape) == 2:
        is_integer = np.issubdtype(leaf.dtype, np.integer)
        side = (
            MIN_IMAGE_SIDE
            if is_pixels(leaf)
            else _MIN_INTEGER_SIDE
            if is_integer
            else _MIN_MATRIX_SIDE
        )
        return "HW" if min(shape) >= max(side, max(shape) / 4) else ""
    stacked, (first, middle, last) = "T" * (len(shape) - 3), shape[-3:]
    sides = min(middle, last)
    is_square = first != middle == last
    if sides >= MIN_IMAGE_SIDE and (is_square or first < MIN_IMAGE_SIDE or 2 * first < sides):
        return stacked + "CHW"
    return stacked + "HWC" if min(first, middle) >= MIN_IMAGE_SIDE else ""


def image_layouts(spec: EnvSpec) -> tuple[str, ...]:
    """Finds which features are images, and the order of their axes.

    Unless `spec.image_layouts` says otherwise, the shapes decide:

    - A feature with three or four axes is an image if its sides are 8 or more. Its channels come
      first if they are fewer than 8 or than half of a side, or if only its last two axes are equal.
    - A matrix is an image if no side is over four times the other, and its sides are at least 8 for
      pixels, 28 for floats or flags, and 64 for other integers.

    Args:
      spec: the env's spec.

    Returns:
      A layout such as "HWC" for each feature, in the order of the leaves, or "" for one that is not
      an image. The letters are height, width, channels, and T for stacked frames.
    """
    leaves = jax.tree.leaves(spec.observation.features)
    if spec.image_layouts is None:
        return tuple(map(_image_layout, leaves))
    return spec.image_layouts or ("",) * len(leaves)


def num_values(spec: EnvSpec) -> tuple[int, ...]:
    """Counts the choices of a discrete or multi-discrete action.

    Args:
      spec: the env's spec.

    Returns:
      The number of choices in each dimension. A discrete action has one dimension.
    """
    return tuple(int(n) + 1 for n in np.broadcast_to(spec.action.maximum, spec.action.shape).flat)


def logits_shape(spec: EnvSpec) -> tuple[int, ...]:
    """Returns the shape of a discrete policy's logits, which is also that of its mask."""
    choices = num_values(spec)
    return choices if spec.joint_mask or not spec.action.shape else (len(choices), max(choices))


def outputs_shape(spec: EnvSpec) -> tuple[int, ...]:
    """Returns the shape of a policy network's outputs: logits, or continuous actions' means."""
    return spec.action.shape if is_continuous(spec) else logits_shape(spec)


def num_outputs(spec: EnvSpec) -> int:
    """Counts the outputs that a policy network needs.

    Args:
      spec: the env's spec.

    Returns:
      The number of logits, or for continuous actions the number of means.
    """
    return math.prod(outputs_shape(spec))


def bounds(spec: EnvSpec) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Finds the bounds of an env's actions.

    Args:
      spec: the env's spec.

    Returns:
      The lowest action, the highest, and whether both are finite, each in the action's shape.
    """
    action = spec.action
    low, high = (np.broadcast_to(x, action.shape) for x in (action.minimum, action.maximum))
    # Some suites spell "unbounded" as the largest float.
    return low, high, (np.abs(low) < 1e30) & (np.abs(high) < 1e30)


def is_bounded_box(spec: EnvSpec) -> bool:
    """Tells whether the actions are continuous, with finite bounds in every dimension.

    Args:
      spec: the env's spec.

    Returns:
      Whether they are.
    """
    return is_continuous(spec) and bool(bounds(spec)[2].all())


def describe_actions(spec: EnvSpec) -> str:
    """Returns words that can follow "This agent needs other actions, but the env has"."""
    if is_continuous(spec):
        return "continuous ones" + ("" if bounds(spec)[2].all() else " that are unbounded")
    return f"{' x '.join(map(str, num_values(spec)))} discrete ones"


def dtype(leaf: specs.Array) -> Any:
    """Returns the dtype that JAX uses for a spec's arrays: 32 bits at most, unless x64 is on."""
    return jax.dtypes.canonicalize_dtype(leaf.dtype)


def transition(spec: EnvSpec) -> Transition:
    """Makes the specs of one transition, as the example that a replay buffer needs.

    Args:
      spec: the env's spec.

    Returns:
      A `Transition` of specs, with no extras.
    """
    flag, number = specs.Array((), np.bool_), specs.Array((), np.float32)
    obs = spec.observation
    return Transition(obs, flag, spec.action, number, number, flag, obs, extras=())


def zeros(tree: PyTree) -> PyTree:
    """Makes arrays of zeros from specs.

    Args:
      tree: a pytree of specs.

    Returns:
      The pytree with an array of each spec's shape and dtype.
    """
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, dtype(leaf)), tree)


def _check_axes(spec: EnvSpec) -> None:
    sizes, shape = axis_sizes(spec), outputs_shape(spec)
    for leaf in map(as_feature, jax.tree.leaves(spec.observation.features)):
        for axis in set(leaf.points_to) - sizes.keys():
            raise InputError(f"A feature points to {axis}s, but none has {axis!r} among its axes.")
    named = [(axis, size) for axis, size in zip(spec.action_axes, shape, strict=False) if axis]
    if spec.action_axes and (
        len(spec.action_axes) != len(shape)
        or tuple(axis for axis, _ in named) not in (SET, GRID, GRID[:1], GRID[1:])
        or not set(named) <= sizes.items()
    ):
        raise InputError(
            f'action_axes={spec.action_axes!r} must have a name, or "", for each axis of the '
            f"policy's outputs, {shape}, and its names must be those of the features: {sizes}."
        )


def _check_layouts(spec: EnvSpec) -> None:
    layouts = image_layouts(spec)
    ranks = [len(leaf.shape) for leaf in jax.tree.leaves(spec.observation.features)]
    if len(layouts) != len(ranks) or not all(
        not layout or (layout in IMAGE_LAYOUTS and len(layout) == rank)
        for layout, rank in zip(layouts, ranks, strict=True)
    ):
        raise InputError(
            f'image_layouts={spec.image_layouts!r} must have "" or one of {IMAGE_LAYOUTS} for each '
            f"feature, with a letter for each of its axes. The features have {ranks} axes."
        )


def _check_critic_only(spec: EnvSpec) -> None:
    features, hidden = spec.observation.features, spec.critic_only
    names = [*features] if isinstance(features, dict) else []
    if hidden and not (isinstance(hidden, tuple) and {*hidden} < {*names}):
        has = f"the entries {', '.join(names)}" if names else "no named entries"
        raise InputError(
            f"critic_only={hidden!r} must be a tuple with some names of a dict of features, and "
            f"not all of them. These features have {has}."
        )


def check(spec: EnvSpec) -> None:
    """Checks that an env's action, action mask, axes and image layouts have forms that Shoal knows.

    Args:
      spec: the env's spec.

    Raises:
      InputError: if one does not, with the reason.
    """
    action, mask = spec.action, spec.observation.action_mask
    if not isinstance(action, specs.BoundedArray):
        raise InputError(
            f"The action spec must be a dm_env DiscreteArray or BoundedArray, not {action!r}."
        )
    if is_continuous(spec):
        if mask is not None:
            raise InputError("Continuous actions cannot have an action mask.")
    elif len(action.shape) > 1 or np.any(action.minimum != 0):
        raise InputError(
            f"Discrete actions must be a scalar or a vector that counts from 0, not {action!r}."
        )
    elif mask is not None and mask.shape != logits_shape(spec):
        raise InputError(
            f"The action mask has shape {mask.shape}, but actions with {num_values(spec)} choices "
            f"and joint_mask={spec.joint_mask} need {logits_shape(spec)}."
        )
    _check_axes(spec)
    _check_layouts(spec)
    _check_critic_only(spec)
