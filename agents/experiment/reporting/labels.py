"""The labels in users' tables that name no run, task or algorithm."""

import re
from collections.abc import Sequence

from shoal.agents.experiment.common.tables import fold

_STATISTICS = (
    "mean|average|avg|median|iqm|geomean|std|stdev|stddev|stderr|deviation|overall|total"
    "|optimality|superhuman|games|tasks"
)
# A task or an algorithm may well be called Sum, Count or SE, but no seed is.
_OF_SEEDS = "min|max|sum|count|var|variance|sd|se|sem|ci|best|worst|error|all"
_QUALIFIERS = (
    "standard|dev|err|error|gap|hns|human|normali[sz]ed|scores?|returns?|atari|all|of|over"
    "|across|and|n|seeds|runs"
)
_SPREAD = re.compile(r"(.*_)?\(?(std(_?(dev|err(or)?))?|stdev)\W*|notes?|remarks?|comments?")
_MEASURE = re.compile(
    r"(.*[_/])?(returns?|rewards?|scores?|length|len|time|loss|rate|episodes?|epochs?|iterations?)"
    r"|(time|env|global|total|num|training)?_?(steps?|frames?)|(seed|run|trial)s?_?\d*|s\d+"
    r"|(wall|run)_?(time|clock)|min|max|best|diff|n|sd|se|sem|ci|var|value|success|fps|lr|id|index"
)
_SUFFIX = re.compile(r"_\(?(mean|avg|median|min|max|n|count|var|err|error|sd|se|sem|ci\d*)\)?$")


def is_summary(label: str, of_seeds: bool = False) -> bool:
    """Whether a label is like "std" or "Median HNS", and unlike "Median Filter"."""
    names = f"{_STATISTICS}|{_OF_SEEDS}" if of_seeds else _STATISTICS
    words = re.findall(r"[^\W\d_]+", label.casefold())
    if not any(re.fullmatch(names, word) for word in words):
        return of_seeds and bool(re.fullmatch(r"\d\d%", label))
    return all(re.fullmatch(f"{names}|{_QUALIFIERS}", word) for word in words)


def is_remark(title: str) -> bool:
    """Whether a wide table's column is one like "Mean", "DQN std" or "Notes"."""
    return is_summary(title) or bool(_SPREAD.fullmatch(fold(title)))


def doubtful(titles: Sequence[str]) -> list[str]:
    """The titles that may be no algorithms: "return", "seed0", or "DQN max" beside "DQN"."""
    stems = [_SUFFIX.sub("", fold(title)) for title in titles]
    return [
        title
        for title, stem in zip(titles, stems, strict=True)
        if _MEASURE.fullmatch(stem) or (stem != fold(title) and stems.count(stem) > 1)
    ]
