"""What each algorithm is called in a report's figures, how it looks, and which are drawn."""

import dataclasses
import fnmatch
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib import colors

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config import registry
from shoal.agents.experiment.reporting.labels import listed
from shoal.agents.experiment.reporting.options import PAGE_WIDTH, ReportOptions
from shoal.agents.experiment.results import plots
from shoal.blocks.errors import InputError, did_you_mean

# If there are more algorithms than colours, these many of the best and the worst get one.
_BEST, _WORST = 6, 2
# The agents that are most often compared come first, so that their colours differ most.
_FIRST = ("ppo", "dqn", "sac", "pqn", "rainbow", "td3")


@dataclasses.dataclass(frozen=True)
class Style:
    """The choices that all of a report's figures share."""

    drawn: Sequence[str]  # The algorithms in the figures, in order.
    looks: Mapping[str, dict[str, Any]]  # The line of each that has a colour. The others are grey.
    labels: Mapping[str, str]  # What algorithms and tasks are called.
    width: float = PAGE_WIDTH  # In inches.

    def look(self, name: str) -> dict[str, Any]:
        return self.looks.get(name, plots.BACKGROUND)

    def label(self, name: str) -> str:
        return self.labels.get(name, name)

    def with_labels(self, sentence: str) -> str:
        """Replaces each whole name of a configuration, such as `ppo (lr=0.1)`, by its label."""
        names = [n for n in self.labels if n.endswith(")") and n in sentence]
        pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return re.sub(pattern, lambda name: self.label(name[0]), sentence)

    def across(self, panel_width: float) -> int:
        """Returns how many panels fit side by side."""
        return max(int(self.width / panel_width), 1)

    def wrap(self, text: str, share: float) -> str:
        """Wraps text to a share of the figure's width."""
        return plots.wrap(text, int(share * max(13 * self.width, 56)))


def looks(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Gives each name a line that depends on the name alone, unless two would share a colour."""
    agents, taken = [*dict.fromkeys((*_FIRST, *registry.AGENTS))], dict[int, str]()
    for name in sorted(set(names), key=lambda name: (name not in agents, name)):
        wanted = agents.index(name) if name in agents else zlib.crc32(name.encode(errors="replace"))
        first = len(taken) - len(taken) % len(plots.COLORS)  # Further rounds have other dashes.
        places = (first + (wanted + i) % len(plots.COLORS) for i in range(len(plots.COLORS)))
        taken[next(place for place in places if place not in taken)] = name
    return {name: plots.line(place) for place, name in taken.items()}


def _assigned(option: str, given: Any, known: Mapping[str, str]) -> dict[str, str]:
    """Reads a dict, or texts NAME=VALUE, by the names that `known` has for each spelling.

    Names such as `ppo (discount=0.9)` hold equals signs, so a text is split after a known name.
    """
    found = {}
    for item in given.items() if isinstance(given, Mapping) else given:
        if isinstance(item, str):
            name = max((n for n in known if item.startswith(f"{n}=")), key=len, default=None)
            item = (name, item[len(name) + 1 :]) if name else item.rpartition("=")[::2]
        if item[0] not in known:
            hint = did_you_mean(item[0], known, f"Write NAME=VALUE, with one of: {listed(known)}.")
            raise InputError(f"{option} names {item[0] or item[1]!r}, which is not here. {hint}")
        found[known[item[0]]] = item[1]
    return found


def choose(
    ranked: Sequence[str], given: Sequence[str], tasks: Iterable[str], options: ReportOptions
) -> Style:
    """Applies a report's options, given its algorithms both ranked and in their given order."""
    labels = parsing.shortened(given) | parsing.shortened(tasks)
    spellings = {short: name for name, short in labels.items()} | {name: name for name in labels}
    labels |= _assigned("labels", options.labels, spellings)
    known = {text: name for name in given for text in (labels[name], name)}
    known |= {text: name for text, name in spellings.items() if name in given}
    if len({labels[name] for name in given}) < len(given):
        raise InputError("labels gives two algorithms one label. To pool runs, write NAME=DIR.")

    order = {"score": ranked, "name": sorted(ranked, key=labels.__getitem__), "given": given}
    candidates, drawn = [name for name in order[options.order] if name in ranked], []
    for pattern in options.show or ["*"]:
        texts = (
            [pattern] if pattern in known else [t for t in known if fnmatch.fnmatchcase(t, pattern)]
        )
        if not texts:
            hint = did_you_mean(pattern, known, f"Choose from: {listed(known)}.")
            raise InputError(f"show names {pattern!r}, which is no algorithm here. {hint}")
        matches = {known[text] for text in texts}
        drawn += [name for name in candidates if name in matches and name not in drawn]
    by_score = [name for name in ranked if name in drawn]
    is_many = len(drawn) > len(plots.COLORS)
    colored = by_score[:_BEST] + by_score[-_WORST:] if is_many else drawn
    # Colours are given out among all, if possible, so that a subset keeps them.
    lines = looks(given if len(given) <= len(plots.COLORS) else colored)
    for name, color in _assigned("colors", options.colors, known).items():
        if not colors.is_color_like(color):
            raise InputError(f"colors gives {name} {color!r}. Use a colour such as red or #0072B2.")
        lines[name], colored = lines.get(name, plots.line(0)) | {"color": color}, [*colored, name]
    kept = {*plots.spread(by_score, _BEST), *colored}
    drawn = [name for name in drawn if name in kept]
    return Style(
        drawn, {name: lines[name] for name in drawn if name in colored}, labels, options.width
    )
