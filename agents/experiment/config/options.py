"""Declaring options once, so that flags, help, signatures and stored files follow from them."""

import dataclasses
import enum
import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from shoal.agents.experiment.common import parsing
from shoal.blocks.errors import InputError, did_you_mean

Function = TypeVar("Function", bound=Callable[..., Any])
UNSET: Any = inspect.Parameter.empty


class Effect(enum.Enum):
    """What an option changes. Reports pool only runs that agree in the first two."""

    LEARNING = "what is learned"
    SCORING = "what a return measures"
    TASK = "the task"
    SAMPLING = "which random numbers are used, or how many"
    OUTPUT = "what is written or shown"
    RESOURCES = "the memory and devices that are used"


AFFECT_RESULTS = (Effect.LEARNING, Effect.SCORING, Effect.TASK, Effect.SAMPLING)


@dataclasses.dataclass(frozen=True)
class Option:
    """The declaration of one option.

    Attributes:
      help: what it means, for `--help`, the manual and docstrings.
      metavar: the form of its flag's value, such as `N`. It is None if it has no flag.
      effect: what it changes.
      default: its default, or `inspect.Parameter.empty` if it is required.
      parse: (name, value or text) -> the checked value. It raises `InputError`.
      resumable: whether it may change when an experiment is resumed.
      stored: whether the manifest holds it under its name.
      evaluation: whether evaluating saved policies takes it too.
      repeated_flag: for a mapping, the flag that is given once for each NAME=VALUE.
      former: for a new option, the value that experiments stored without it were trained with.
    """

    help: str
    metavar: str | None
    effect: Effect
    default: Any = UNSET
    _: dataclasses.KW_ONLY
    parse: Callable[[str, Any], Any] = lambda name, raw: raw
    resumable: bool = False
    stored: bool = True
    evaluation: bool = False
    repeated_flag: str | None = None
    former: Any = UNSET


def option(
    help: str, metavar: str | None, effect: Effect, default: Any = UNSET, **more: Any
) -> Any:
    """Declares a field of an `Options` class. The arguments are `Option`'s."""
    declared = {"option": Option(help, metavar, effect, default, **more)}
    if default is UNSET:
        return dataclasses.field(metadata=declared)
    return dataclasses.field(default=default, metadata=declared)


def count(
    help: str, effect: Effect, default: Any, low: int = 0, high: int | None = None, **more: Any
) -> Any:
    """Declares a whole number from `low` to `high`."""
    parse = functools.partial(parsing.count, at_least=low, at_most=high)
    return option(help, "N", effect, default, parse=parse, **more)


def choice(help: str, effect: Effect, *choices: str, **more: Any) -> Any:
    """Declares one of some words. The first is the default."""

    def parse(name: str, raw: Any) -> str:
        parsing.check_choice(name, raw, choices)
        return raw

    return option(help, "|".join(choices), effect, choices[0], parse=parse, **more)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """A set of declared options. Values may be given as text, and None means the default."""

    def __post_init__(self) -> None:
        for name, declared in self.describe().items():
            raw = getattr(self, name)
            value = declared.default if raw is None else declared.parse(name, raw)
            object.__setattr__(self, name, value)

    @classmethod
    def describe(cls) -> dict[str, Option]:
        """Lists the options.

        Returns:
          Each declaration by name, in order.
        """
        return {field.name: field.metadata["option"] for field in dataclasses.fields(cls)}

    @classmethod
    def names(cls, *effects: Effect, **attributes: Any) -> list[str]:
        """Selects options by their declarations.

        Args:
          *effects: the effects to keep. By default, all.
          **attributes: attributes of `Option` that must match, such as `stored=True`.

        Returns:
          The names, in order.
        """
        return [
            name
            for name, declared in cls.describe().items()
            if declared.effect in (effects or Effect)
            and attributes.items() <= vars(declared).items()
        ]

    @classmethod
    def select(cls, values: Mapping[str, Any]) -> Self:
        """Parses this class's options from a mapping, and ignores its other keys.

        Args:
          values: values or texts by name.

        Returns:
          The checked options.
        """
        return cls(**{name: values[name] for name in cls.describe() if name in values})


def given_options(
    function: Callable[..., Any], options: Mapping[str, Any], with_defaults: bool = False
) -> dict[str, Any]:
    """Returns the options that are not None. Raises `InputError` if `function` lacks one.

    `with_defaults` adds the defaults of the others, so that resuming compares those too. One that
    is passed as None then has its stored value.
    """
    known = inspect.signature(function).parameters
    for name in options.keys() - known.keys():
        hint = did_you_mean(name, known, f"See help({function.__name__}).")
        raise InputError(f"{function.__name__} has no option {name!r}. {hint}")
    defaults = {name: p.default for name, p in known.items() if with_defaults}
    pairs = (defaults | dict(options)).items()
    return {name: value for name, value in pairs if value is not None and value is not UNSET}


def missing_flags(declared: Mapping[str, Option], given: Mapping[str, Any]) -> str:
    """Lists the flags of the required options that were not given."""
    return ", ".join(f"--{n}" for n, d in declared.items() if d.default is UNSET and n not in given)


def accepts(
    declared: Mapping[str, Option], defaults: bool = True
) -> Callable[[Function], Function]:
    """Lists options in a function's signature and docstring, in place of its `**options`."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        added = {name: d for name, d in declared.items() if name not in signature.parameters}
        keywords = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=d.default if defaults else None
            )
            for name, d in added.items()
        ]
        function.__signature__ = signature.replace(parameters=[*named, *keywords])
        wrapper = textwrap.TextWrapper(92, "  ", "    ")
        listed = "\n".join(wrapper.fill(f"{name}: {d.help}") for name, d in added.items())
        function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\nKeyword Args:\n{listed}"
        return function

    return decorate
