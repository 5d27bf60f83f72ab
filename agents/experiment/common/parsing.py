"""Parsing and formatting counts, sizes and the values of settings."""

import decimal
import hashlib
import math
import numbers
import re
import shlex
from collections.abc import Iterable
from typing import Any

import numpy as np

from shoal.blocks.errors import InputError
from shoal.blocks.settings import Setting

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_FRACTION = re.compile(r"(?:^|(?<==)|(?<==-)|(?<=^-))(\d+)\.\d{3,}(e-?\d+)?(?![\w.])")
_MAX_NUMBERS = 16
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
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


def number(name: str, raw: Any, at_least: float = -math.inf, at_most: float = math.inf) -> float:
    """Parses a finite number within bounds."""
    found = _convert(float, raw)
    if found is None or not (math.isfinite(found) and at_least <= found <= at_most):
        bounds = f" from {at_least:g} to {at_most:g}" if math.isfinite(at_most) else ""
        raise InputError(f"{name} = {raw!r} must be a finite number{bounds}.")
    return found


def seconds(name: str, raw: Any) -> float:
    """Parses a time, such as 90s, 30m, 1.5h or 2d. A plain number is seconds."""
    word = str(raw).strip().casefold()
    unit = _SECONDS.get(word[-1:])
    found = _convert(float, word[:-1] if unit else word)
    if found is None or not 0 < found < math.inf:
        raise InputError(f"{name} = {raw!r} is not a time such as 90s, 30m, 1.5h or 2d.")
    return found * (unit or 1)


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
    if kind is type(None) and isinstance(word, str):
        if word.casefold() in ("true", "false"):
            return _convert(bool, word)
        guesses = (_convert(int, word), _convert(float, word), word)
        return next(guess for guess in guesses if guess is not None)
    return word


def _tuple(kind: type, raw: Any) -> tuple[Any, ...] | None:
    """Parses numbers, written 64x64, (64, 64) or none."""
    if isinstance(raw, str):
        word = raw.strip().casefold()
        is_bracketed = word[:1] + word[-1:] in ("()", "[]")
        raw = [*filter(str.strip, word[1:-1].split(","))] if is_bracketed else word.split("x")
        raw = [] if word == "none" else raw
    items = tuple(_convert(kind, item) for item in (raw if isinstance(raw, Iterable) else [raw]))
    return None if None in items else items


def value(setting: Setting, raw: Any) -> Any:
    """Parses and checks a value of a setting, from text or from a Python, NumPy or JAX value."""
    if setting.like is not None and not isinstance(raw, str):
        is_flat = type(raw) in (tuple, list) and all(isinstance(x, numbers.Real) for x in raw)
        raw = raw if is_flat else setting.flatten(raw)
    if hasattr(raw, "tolist"):
        raw = raw.tolist()
    if setting.default is None and (raw is None or str(raw).strip().casefold() == "none"):
        return None
    is_bracketed = isinstance(raw, list) or str(raw).strip().startswith(("(", "["))
    if setting.kind is tuple:
        converted = _tuple(setting.item_kind, raw)
    elif setting.default is None and is_bracketed:
        converted = _tuple(type(None), raw)
    else:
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
        return "x".join(map(text, value)) or "none"
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return repr(float(value)).removesuffix(".0")
    return str(value)


def brief(value: Any) -> str:
    """As `text`, except that a long array is cut short, with a digest that tells it from others."""
    if not (isinstance(value, tuple | list) and len(value) > _MAX_NUMBERS):
        return text(value)
    return f"{value[0]:.3g}x...#{hashlib.sha256(text(value).encode()).hexdigest()[:8]}"


def quoted(word: str) -> str:
    """Quotes any text as one word of one line, which a flagfile reads back exactly."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + word.encode("unicode_escape").decode().replace("'", r"\'") + "'"


def label(values: dict[str, Any]) -> str:
    """Formats some settings in one line."""
    return ", ".join(f"{name}={brief(value)}" for name, value in values.items())


def shortened(texts: Iterable[str]) -> dict[str, str]:
    """Rounds the fractions in some labels to three digits, or as many more as tell them apart."""
    texts = [*dict.fromkeys(texts)]
    for digits in range(3, 17):

        def rounded(match: re.Match[str], digits: int = digits) -> str:
            return text(float(f"{float(match[0]):.{max(digits, len(match[1]))}g}"))

        if len({*(short := [_FRACTION.sub(rounded, x) for x in texts])}) == len(texts):
            return dict(zip(texts, short, strict=True))
    return dict(zip(texts, texts, strict=True))
