"""Episode metrics: reading their names, finding them in a step's `info`, and reducing them."""

import fnmatch
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from shoal.blocks import rollout
from shoal.blocks.errors import InputError, did_you_mean

REDUCTIONS = ("last", "sum", "mean", "max", "min")


def split(metric: str) -> tuple[str, str]:
    """Returns the entry of `info` that a metric such as cost:sum is of, and its reduction."""
    entry, _, reduction = metric.rpartition(":")
    return (entry, reduction) if entry else (metric, "last")


def parse(raw: Any) -> list[str]:
    """Returns the metrics in `NAME,NAME:sum`, in a list of those, or in a dict of reductions.

    A metric's name includes its reduction, so that two of one entry are never taken for the same.
    """
    if isinstance(raw, Mapping):
        raw = [f"{name}:{reduction}" for name, reduction in raw.items()]
    words = raw.split(",") if isinstance(raw, str) else raw
    if not (isinstance(words, Collection) and all(isinstance(word, str) for word in words)):
        raise InputError(f"Episode metrics are names, as in success,cost:sum, and not {raw!r}.")
    for word in words:
        if not word.strip() or "," in word:
            raise InputError(f"Each episode metric needs a name, with no comma in it: {raw!r}")
        if split(word.strip())[1] not in REDUCTIONS:
            raise InputError(f"In {word!r}, the colon needs one of {', '.join(REDUCTIONS)}.")
    return [*dict.fromkeys(_join(*split(word.strip())) for word in words)]


def _join(entry: str, reduction: str) -> str:
    return entry if reduction == "last" and ":" not in entry else f"{entry}:{reduction}"


def entries(info: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the entries of an `info`. Those of a dict inside it are named OUTER/INNER."""
    for name, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, Mapping):
            yield from entries(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def resolve(wanted: Sequence[str], info: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """Returns each metric's entry and reduction, with wildcards expanded.

    Raises `InputError` unless each is of a number in `info`.
    """
    found = {}
    for pattern, reduction in map(split, wanted):
        names = [pattern] if pattern in info else fnmatch.filter(info, pattern)
        if not names:
            hint = did_you_mean(pattern, info) if info else "It reports none."
            raise InputError(f"The env reports no episode metric {pattern!r}. {hint}")
        for name in names:
            rollout.check_metric(name, info[name])
            found[_join(name, reduction)] = name, reduction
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
