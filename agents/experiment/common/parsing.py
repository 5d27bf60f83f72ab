"""Parsing and formatting counts, sizes and the values of settings."""

import decimal
import numbers
import re
import shlex
from collections.abc import Iterable
from typing import Any

import numpy as np

from shoal.blocks.errors import InputError
from shoal.blocks.settings import Setting

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SIZE = re.compile(r"(.*?)\s*(?:([kmgt])(ib|b)?|b)?", re.IGNORECASE | re.DOTALL)


def _whole(raw: Any) -> int | None:
    """Returns the integer that `raw` stands for exactly, if there is one."""
    try:
        number = decimal.Decimal(str(raw))
    except decimal.InvalidOperation:
        return None
    # Expanding 1e999999999 would take minutes.
    if not number.is_finite() or number.adjusted() > 30 or number != number.to_integral_value():
        return None
    return int(number)


def count(name: str, raw: Any, at_least: int = 0, at_most: int | None = None) -> int:
    """Parses a whole number, written as 200000, 200_000 or 2e5."""
    number = _whole(raw)
    if number is None:
        raise InputError(f"{name} = {raw!r} is not a whole number such as 200_000 or 2e5.")
    if number < at_least or (at_most is not None and number > at_most):
        ceiling = "" if at_most is None else f" and at most {at_most:,}"
        raise InputError(f"{name} = {number:,} must be at least {at_least}{ceiling}.")
    return number


def size(name: str, raw: Any) -> int:
    """Parses a number of bytes, such as 4GiB, 1.5G or 500MB. G alone is GiB, as it is to SLURM."""
    digits, prefix, suffix = _SIZE.fullmatch(str(raw).strip()).groups("")  # type: ignore[union-attr]
    unit = (1000 if suffix.casefold() == "b" else 1024) ** " kmgt".index(prefix.casefold() or " ")
    number = _convert(float, digits)
    if number is None or not 1 <= number * unit < 2**63:
        raise InputError(f"{name} = {raw!r} is not a size such as 4GiB or 500MB.")
    return int(number * unit)


def check_choice(name: str, raw: Any, valid: tuple[str, ...]) -> None:
    """Raises `InputError` unless `raw` is one of the valid words."""
    Setting(name, valid[0], choices=valid).check(raw)


def _convert(kind: type, raw: Any) -> Any:
    """Returns `raw` as a value of that kind, or None if it is not one."""
    word = raw.strip() if isinstance(raw, str) else raw
    if kind is bool:
        return _FLAGS.get(str(word).casefold())
    if kind is int:
        return _whole(word)
    if kind is float:
        try:
            return None if isinstance(word, bool) else float(word)
        except (TypeError, ValueError):
            return None
    if kind is tuple:
        if isinstance(word, str):
            word = [] if word.casefold() == "none" else word.casefold().split("x")
        sizes = tuple(map(_whole, word if isinstance(word, Iterable) else [word]))
        return None if None in sizes else sizes
    if kind is type(None) and isinstance(word, str):
        if word.casefold() in ("true", "false"):
            return _convert(bool, word)
        guesses = (_convert(int, word), _convert(float, word), word)
        return next(guess for guess in guesses if guess is not None)
    return word


def value(setting: Setting, raw: Any) -> Any:
    """Parses and checks a value of a setting, from text or from a Python, NumPy or JAX value."""
    if hasattr(raw, "tolist"):
        raw = raw.tolist()
    if raw is None and setting.default is None:
        return None
    converted = _convert(setting.kind, raw)
    if converted is None:
        raise InputError(f"{setting.name} cannot be {raw!r}. It must be {setting.valid}.")
    setting.check(converted)
    return converted


def text(value: Any) -> str:
    """Formats a value as it would be typed. `value` reads it back exactly."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, tuple | list):
        return "x".join(map(str, value)) or "none"
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return repr(float(value)).removesuffix(".0")
    return str(value)


def quoted(word: str) -> str:
    """Quotes any text as one word of one line, which a flagfile reads back exactly."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + word.encode("unicode_escape").decode().replace("'", r"\'") + "'"


def label(values: dict[str, Any]) -> str:
    """Formats some settings in one line."""
    return ", ".join(f"{name}={text(value)}" for name, value in values.items())
