"""Writes settings.md and options.md from the declarations in the code.

Usage: python docs/reference.py. A test fails if either page is out of date.
"""

import collections
import dataclasses
import inspect
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from shoal.agents import experiment
from shoal.agents.experiment import Option, RunOptions, SearchOptions, StudyOptions
from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config import registry
from shoal.blocks.settings import Setting

_GENERATED = "<!-- Written by `python docs/reference.py`. Edit the declarations, not this page. -->"

_SETTINGS = """\
# Settings

A setting is a hyperparameter of an [agent](agents.md). Pass it with `--set`, `--sweep` or
`--space`. Those marked * are traced, so a sweep of them compiles once.
[Presets](../agents/presets) override the defaults on some envs. `shoal-train --help
--agent=NAME --env=NAME` lists one agent's settings and its preset.

Shared settings come first, with their most common default. Each agent's section has only what
differs."""

_OPTIONS = """\
# Options

Each flag is also a keyword argument of `experiment.train` or `experiment.search`. The
repeatable ones take a dict there, and `--set` is `settings`. Counts may be written `200000`,
`200_000` or `2e5`. Options marked * may change when you [resume](long-runs.md#resuming).

[Training](training.md#flags) has the flags that control the command itself, such as `--out`.
The flags of `shoal-evaluate` and `shoal-report` are in [Evaluation and policies](policies.md)
and [Reports](reports.md)."""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _setting_row(rule: registry.Rule, setting: Setting) -> list[str]:
    mark = " *" if setting.name in rule.Hypers.__dataclass_fields__ else ""
    return [f"`{setting.name}`{mark}", parsing.text(setting.default), setting.meaning]


def _identity(setting: Setting) -> Setting:
    """Returns what two agents must agree on to share a setting."""
    return dataclasses.replace(setting, default=None, only=None)


def _most_common(declarations: Sequence[Setting]) -> Setting:
    """Returns a shared setting with its usual default, and its condition if all agents have it."""
    ((default, _),) = collections.Counter(s.default for s in declarations).most_common(1)
    conditions = {s.only and s.only.when for s in declarations}
    only = declarations[0].only if len(conditions) == 1 else None
    return dataclasses.replace(declarations[0], default=default, only=only)


def _defaults(settings: Iterable[Setting]) -> str:
    return ", ".join(f"`{s.name}={parsing.text(s.default)}`" for s in settings)


def _agent_section(rule: registry.Rule, shared: Mapping[Setting, Setting]) -> list[str]:
    settings = rule.settings
    pairs = [(s, shared.get(_identity(s))) for s in settings.values()]
    rows = [_setting_row(rule, s) for s, usual in pairs if not usual]
    notes = []
    if changed := _defaults(s for s, usual in pairs if usual and s.default != usual.default):
        notes.append(f"Other defaults: {changed}.")
    conditions = collections.defaultdict(list)
    for setting, usual in pairs:
        if usual and setting.only and not usual.only:
            conditions[setting.only.when].append(f"`{setting.name}`")
    notes += [f"Only with {when}: {', '.join(names)}." for when, names in conditions.items()]
    for name, built_in in registry.AGENTS.items():
        if built_in.module == rule.name != name:
            variant = registry.rule(name).settings.values()
            changes = _defaults(s for s in variant if s.default != settings[s.name].default)
            notes.append(f"**{name}** is {rule.name} with {changes}.")
    table = _table(["Setting", "Default", "Meaning"], rows) if rows else ""
    return [f"## {rule.name}", table, "\n".join(f"- {note}" for note in notes)]


def settings_page() -> list[str]:
    """Returns the paragraphs of settings.md."""
    rules = [registry.rule(name) for name, agent in registry.AGENTS.items() if agent.module == name]
    users = collections.defaultdict(list)
    for rule in rules:
        for setting in rule.settings.values():
            users[_identity(setting)].append(rule)
    shared, of_all, of_several = {}, [], []
    for identity, its_rules in sorted(users.items(), key=lambda item: -len(item[1])):
        if len(its_rules) > 1:
            shared[identity] = _most_common([rule.settings[identity.name] for rule in its_rules])
            row = _setting_row(its_rules[0], shared[identity])
            if len(its_rules) == len(rules):
                of_all.append(row)
            else:
                of_several.append([*row, ", ".join(rule.name for rule in its_rules)])
    return [
        _SETTINGS,
        "## All agents",
        _table(["Setting", "Default", "Meaning"], of_all),
        "## Several agents",
        _table(["Setting", "Default", "Meaning", "Agents"], of_several),
        *(paragraph for rule in rules for paragraph in _agent_section(rule, shared)),
    ]


def _default(option: Option) -> str:
    if option.default is inspect.Parameter.empty:
        return "required"
    return "" if option.default is None else parsing.text(option.default)


def _option_row(name: str, option: Option) -> list[str]:
    flag, note = f"--{option.repeated_flag or name}", " Repeatable." if option.repeated_flag else ""
    if option.metavar is None:
        flag, note = name, " Python only."
    elif "|" in option.metavar:  # A bar would end the table's cell.
        note = f" One of {option.metavar.replace('|', ', ')}."
    elif option.metavar:
        flag += f"={option.metavar}"
    return [f"`{flag}`{' *' if option.resumable else ''}", _default(option), option.help + note]


def _option_table(options: Mapping[str, Option]) -> str:
    return _table(["Flag", "Default", "Meaning"], map(_option_row, options, options.values()))


def options_page() -> list[str]:
    """Returns the paragraphs of options.md."""
    run_options, of_search = RunOptions.describe(), inspect.signature(experiment.search).parameters
    *others, last = (f"`--{name}`" for name in run_options if name not in of_search)
    lacking = f"{', '.join(others)} and {last}"
    return [
        _OPTIONS,
        "## shoal-train",
        _option_table(run_options),
        "## shoal-search",
        f"A [search](search.md) takes the flags above, except {lacking}, and adds these.",
        _option_table(SearchOptions.describe()),
        "## shoal-study",
        "The keys of a [study's file](studies.md#the-file), besides the options of training.",
        _table(
            ["Key", "Default", "Meaning"],
            ([f"`{name}`", _default(o), o.help] for name, o in StudyOptions.describe().items()),
        ),
    ]


def pages() -> dict[Path, str]:
    """Returns the text that each page should have."""
    paragraphs = {"settings.md": settings_page(), "options.md": options_page()}
    return {
        Path(__file__).with_name(name): "\n\n".join(filter(None, [*page, _GENERATED])) + "\n"
        for name, page in paragraphs.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
