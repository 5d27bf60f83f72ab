"""Episode metrics: reading their names, finding them in a step's `info`, and reducing them."""

import fnmatch
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from shoal.blocks import rollout
from shoal.blocks.errors import InputError, did_you_mean

REDUCTIONS = ("last", "sum", "mean", "max", "min")


def parse(raw: Any) -> dict[str, str]:
    """Returns each name's reduction, from `NAME,NAME:sum`, from a list of those, or from a dict."""
    if isinstance(raw, Mapping):
        raw = [f"{name}:{reduction}" for name, reduction in raw.items()]
    words = raw.split(",") if isinstance(raw, str) else raw
    if not (isinstance(words, Collection) and all(isinstance(word, str) for word in words)):
        raise InputError(f"Episode metrics are names, as in success,cost:sum, and not {raw!r}.")
    wanted: dict[str, str] = {}
    for word in map(str.strip, words):
        name, _, reduction = word.rpartition(":") if ":" in word else (word, "", "last")
        if reduction not in REDUCTIONS:
            raise InputError(f"In {word!r}, the colon needs one of {', '.join(REDUCTIONS)}.")
        if not name or "," in name or name in wanted:
            raise InputError(f"Each episode metric needs a name of its own, with no comma: {raw!r}")
        wanted[name] = reduction
    return wanted


def entries(info: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the entries of an `info`. Those of a dict inside it are named OUTER/INNER."""
    for name, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, Mapping):
            yield from entries(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def resolve(wanted: Mapping[str, str], info: Mapping[str, Any]) -> dict[str, str]:
    """Expands wildcards. Raises `InputError` unless each name is that of a number in `info`."""
    found: dict[str, str] = {}
    for pattern, reduction in wanted.items():
        names = [pattern] if pattern in info else fnmatch.filter(info, pattern)
        if not names:
            hint = did_you_mean(pattern, info) if info else "It reports none."
            raise InputError(f"The env reports no episode metric {pattern!r}. {hint}")
        for name in names:
            rollout.check_metric(name, info[name])
        found |= dict.fromkeys(names, reduction)
    return found


def add(xp: Any, reduction: str, total: Any, count: Any, value: Any) -> Any:
    """Returns the reduction of an episode's `count` earlier values, `total`, and one more."""
    if reduction == "sum":
        return total + value
    if reduction == "mean":
        return total + (value - total) / (count + 1)
    if reduction == "last":
        return value
    extreme = xp.maximum if reduction == "max" else xp.minimum
    return xp.where(count > 0, extreme(total, value), value)
