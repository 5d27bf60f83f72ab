"""Dataclass fields that know their meaning and their valid range."""

import dataclasses
import functools
import math
import numbers
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import jax
import numpy as np

from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import EnvSpec, PyTree

T = TypeVar("T")

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_INT32_MAX = int(np.iinfo(np.int32).max)
_UNBOUNDED = (None, -math.inf, math.inf)


class Only(NamedTuple):
    """The condition under which a setting has an effect.

    Attributes:
      when: the condition in words, for help and error messages, such as "network=cnn".
      test: a function of a `Config` and the env's spec that says whether the condition holds.
      names: the settings that `test` reads.
    """

    when: str
    test: Callable[[Any, EnvSpec], bool]
    names: tuple[str, ...] = ()


def holds_arrays(value: Any) -> bool:
    """Returns whether a value is an array with an axis, or a container of nothing but arrays."""
    leaves = jax.tree.leaves(value)
    are_arrays = all(isinstance(leaf, np.ndarray | jax.Array) for leaf in leaves)
    return bool(leaves) and are_arrays and not (leaves[0] is value and value.ndim == 0)


def when(name: str, *values: bool | str) -> Only:
    """Creates the condition that another setting has one of some values.

    Args:
      name: a field of the `Config`.
      *values: the values of that field under which the condition holds.

    Returns:
      The condition, for the `only` argument of `setting` or `shared`.
    """
    words = " or ".join(str(value).lower() for value in values)
    return Only(f"{name}={words}", lambda config, _: getattr(config, name) in values, (name,))


@dataclasses.dataclass(frozen=True)
class Setting:
    """The declaration of one setting. Its fields are its name and the arguments of `setting`."""

    name: str
    default: Any
    help: str = ""
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    choices: tuple[str, ...] = ()
    only: Only | None = None
    # For a setting that is an array or a pytree of them: an example. Its values are then stored,
    # compared and typed as the tuple of all their numbers, as `default` is.
    like: PyTree = dataclasses.field(default=None, compare=False)

    def with_default(self, default: Any) -> "Setting":
        """Returns this setting with another default.

        Args:
          default: a plain value, or a pytree of arrays, which becomes `like`.

        Returns:
          The setting.
        """
        if not holds_arrays(default):
            return dataclasses.replace(self, default=default)
        arrays = dataclasses.replace(self, like=jax.tree.map(np.asarray, default))
        return dataclasses.replace(arrays, default=arrays.flatten(default))

    def flatten(self, value: PyTree) -> tuple[Any, ...]:
        """Lists the numbers of a value that has the structure and the shapes of `like`.

        Args:
          value: the array or pytree. Nested lists may stand for an array.

        Returns:
          The numbers of each leaf in turn.
        """
        shapes = jax.tree.map(np.shape, self.like)
        try:
            arrays = jax.tree.map(lambda _, x: np.asarray(x, float), self.like, value)
        except (TypeError, ValueError):
            arrays = None
        if arrays is None or jax.tree.map(np.shape, arrays) != shapes:
            raise InputError(f"{self.name} must be arrays of numbers, with the shapes {shapes}.")
        pairs = zip(jax.tree.leaves(self.like), jax.tree.leaves(arrays), strict=True)
        return tuple(
            int(x) if like.dtype.kind != "f" and x.is_integer() else x
            for like, array in pairs
            for x in array.ravel().tolist()
        )

    def unflatten(self, numbers: Sequence[Any]) -> PyTree:
        """The inverse of `flatten`.

        Args:
          numbers: the numbers of each leaf in turn.

        Returns:
          A pytree with the shapes and dtypes of `like`.
        """
        leaves, structure = jax.tree.flatten(self.like)
        parts = np.split(np.asarray(numbers), np.cumsum([leaf.size for leaf in leaves])[:-1])
        pairs = zip(parts, leaves, strict=True)
        return jax.tree.unflatten(structure, [x.reshape(y.shape).astype(y.dtype) for x, y in pairs])

    @property
    def kind(self) -> type:
        """The type of its values, which is the type of its default."""
        return type(self.default)

    @property
    def item_kind(self) -> type:
        """For a tuple, the type of its entries: float if its default has one, and otherwise int."""
        return float if float in map(type, self.default) else int

    @property
    def valid(self) -> str:
        """The valid values, in words."""
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        bounds = {"at least": self.at_least, "above": self.above, "at most": self.at_most}
        limits = " and ".join(f"{k} {v}" for k, v in bounds.items() if v not in _UNBOUNDED)
        noun = {
            bool: "true or false",
            int: "a whole number",
            float: "a number",
            tuple: "sizes such as 64x64",
        }.get(self.kind, "text")
        noun = "numbers such as 0.5x2" if self.kind is tuple and self.item_kind is float else noun
        if self.like is not None:
            whole = "whole " * (self.item_kind is int)
            noun = f"{len(self.default):,} {whole}numbers, written as in 1x2"
        return f"{noun}, {limits}" if limits else noun

    @property
    def meaning(self) -> str:
        """Its help text, its valid values and its condition, as sentences."""
        needs = f" Needs {self.only.when}." if self.only else ""
        return f"{self.help} {self.valid[0].upper()}{self.valid[1:]}.{needs}".strip()

    def check(self, value: Any) -> None:
        """Raises `InputError` unless a value is valid for this setting.

        Args:
          value: the value to check. The bounds apply to each entry of a tuple.
        """
        if self.choices and value not in self.choices:
            hint = did_you_mean(str(value), self.choices)
            raise InputError(f"{self.name} cannot be {value!r}. {hint}")
        if self.like is not None and len(value) != len(self.default):
            raise InputError(f"{self.name} has {len(value):,} numbers. It must be {self.valid}.")
        if self.kind is tuple:
            fits = isinstance(value, tuple) and all(self._fits(x, self.item_kind) for x in value)
        elif self.kind in (int, float):
            fits = self._fits(value, self.kind)
        else:
            fits = self.default is None or isinstance(value, self.kind)
        if not fits:
            huge = isinstance(value, int | float) and _INT32_MAX < abs(value) < math.inf
            rule = f"{self.valid}, and fit in 32 bits" if huge else self.valid
            raise InputError(f"{self.name} = {value!r} is out of range. It must be {rule}.")

    def _fits(self, value: Any, kind: type) -> bool:
        family = numbers.Integral if kind is int else numbers.Real
        if isinstance(value, bool) or not isinstance(value, family):
            return False
        number: Any = value
        # Values reach the device in 32 bits, where a larger one would silently overflow.
        largest = _INT32_MAX if kind is int else _FLOAT32_MAX
        return (
            (abs(number) <= largest or number in (self.at_least, self.at_most))
            and (self.at_least is None or number >= self.at_least)
            and (self.above is None or number > self.above)
            and (self.at_most is None or number <= self.at_most)
        )


def setting(
    default: T,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    choices: tuple[str, ...] = (),
    only: Only | None = None,
) -> T:
    """Declares a field of a `Config` or `Hypers`.

    Args:
      default: a bool, int, float, str or tuple of ints; or in `Hypers`, an array or a pytree of
        arrays. It fixes the setting's type and shapes.
      help: what the setting means, in a sentence.
      at_least: an inclusive lower bound. Pass `-math.inf` to allow that value.
      above: an exclusive lower bound.
      at_most: an inclusive upper bound. Numbers must be finite unless this is `math.inf`.
      choices: the valid values of a text setting.
      only: the condition under which the setting has an effect. Setting it otherwise is an error.

    Returns:
      A dataclass field.

    Examples:
      >>> @hypers
      ... class Hypers:
      ...     temperature: float = setting(1.0, "The softmax temperature.", above=0)
      >>> describe(Hypers)["temperature"].meaning
      'The softmax temperature. A number, above 0.'
    """
    declared = Setting("", default, help, at_least, above, at_most, choices, only)
    if holds_arrays(default):  # Dataclasses refuse a default that is mutable.
        return dataclasses.field(default_factory=lambda: default, metadata={"setting": declared})
    return dataclasses.field(default=default, metadata={"setting": declared})


@dataclass_transform(frozen_default=True, kw_only_default=True)
def hypers(cls: type[T]) -> type[T]:
    """Decorates a class of traced hyperparameters.

    Args:
      cls: a class with annotated fields.

    Returns:
      The class as a frozen, keyword-only dataclass, registered as a pytree of all its fields.
    """
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=True)(cls))


def describe(cls: Any) -> dict[str, Setting]:
    """Lists the settings that a `Config` or `Hypers` declares.

    Args:
      cls: the dataclass, or an instance of it.

    Returns:
      Each field's declaration, by name. A plain field has no help text and no bounds.
    """
    return dict(_described(cls if isinstance(cls, type) else type(cls)))


def _annotation(field: dataclasses.Field) -> Any:
    """Returns a field's type, even under `from __future__ import annotations`, or None."""
    # Field by field, because another field's type may be imported only for type checkers.
    annotated = types.SimpleNamespace(__annotations__={field.name: field.type})
    try:
        return typing.get_type_hints(annotated)[field.name]
    except NameError:
        return None


@functools.lru_cache  # A large sweep asks several times for each configuration.
def _described(cls: Any) -> dict[str, Setting]:
    described = {}
    for field in dataclasses.fields(cls):
        make_default: Any = field.default_factory
        default: Any = field.default if make_default is dataclasses.MISSING else make_default()
        if default is dataclasses.MISSING:
            raise InputError(f"The setting {field.name!r} needs a default.")
        if isinstance(default, numbers.Real) and _annotation(field) is float:
            default = float(default)
        declared = field.metadata.get("setting", Setting("", default))
        described[field.name] = dataclasses.replace(declared, name=field.name).with_default(default)
    return described


def check(values: Any) -> None:
    """Raises `InputError` unless every setting has a valid value.

    Args:
      values: an instance of a `Config`, or of `Hypers` that are not traced.
    """
    for name, declared in describe(type(values)).items():
        value = getattr(values, name)
        declared.check(value if declared.like is None else declared.flatten(value))
