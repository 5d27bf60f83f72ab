"""Dataclass fields that know their meaning and their valid range."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import jax
import numpy as np

from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import EnvSpec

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


def when(name: str, *values: bool | str) -> Only:
    """In use while the `Config`'s field `name` has one of these values."""
    words = " or ".join(str(value).lower() for value in values)
    return Only(f"{name}={words}", lambda config, _: getattr(config, name) in values, (name,))


@dataclasses.dataclass(frozen=True)
class Setting:
    """What is declared about one setting. The bounds of a tuple hold for each of its entries."""

    name: str
    default: Any
    help: str = ""
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    choices: tuple[str, ...] = ()
    only: Only | None = None

    @property
    def kind(self) -> type:
        """The type of its values: that of its default."""
        return type(self.default)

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
        return f"{noun}, {limits}" if limits else noun

    @property
    def meaning(self) -> str:
        """Its help, its valid values and when it is in use, in sentences."""
        needs = f" Needs {self.only.when}." if self.only else ""
        return f"{self.help} {self.valid[0].upper()}{self.valid[1:]}.{needs}".strip()

    def check(self, value: Any) -> None:
        """Raises `InputError` unless `value` is valid."""
        if self.choices and value not in self.choices:
            hint = did_you_mean(str(value), self.choices)
            raise InputError(f"{self.name} cannot be {value!r}. {hint}")
        if self.kind is tuple:
            fits = isinstance(value, tuple) and all(self._fits(size, int) for size in value)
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
    """A field of a `Config` or `Hypers`.

    Args:
      default: a bool, int, float, str or tuple of ints. It fixes the setting's type.
      help: its meaning, in a sentence.
      at_least: an inclusive lower bound. With `-math.inf`, that is a valid value.
      above: an exclusive lower bound.
      at_most: an inclusive upper bound. Numbers must be finite, unless this is `math.inf`.
      choices: the valid values of a text setting.
      only: when it is in use, if not always. Setting it at other times is refused.
    """
    declared = Setting("", default, help, at_least, above, at_most, choices, only)
    return dataclasses.field(default=default, metadata={"setting": declared})


@dataclass_transform(frozen_default=True)
def hypers(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass, and a pytree whose fields are all traced."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def describe(cls: Any) -> dict[str, Setting]:
    """The settings of a `Config` or `Hypers` class, by name. Plain fields have no bounds."""
    return dict(_described(cls if isinstance(cls, type) else type(cls)))


@functools.lru_cache  # A large sweep asks several times for each configuration.
def _described(cls: Any) -> dict[str, Setting]:
    described = {}
    for field in dataclasses.fields(cls):
        if field.default is dataclasses.MISSING:
            raise InputError(f"The setting {field.name!r} needs a default.")
        default: Any = float(field.default) if field.type in (float, "float") else field.default
        declared = field.metadata.get("setting", Setting("", default))
        described[field.name] = dataclasses.replace(declared, name=field.name, default=default)
    return described


def check(values: Any) -> None:
    """Raises `InputError` unless every field of a `Config`, or of untraced `Hypers`, is valid."""
    for name, declared in describe(type(values)).items():
        declared.check(getattr(values, name))
