"""From a preset, fixed settings, a table and a sweep, to the settings of each configuration."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from shoal.agents.experiment.common import parsing, tables
from shoal.agents.experiment.config import user_code
from shoal.agents.experiment.config.run_options import MAX_RUNS
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.settings import Setting
from shoal.envs.factories import EnvFactory

ENV = "env."
_UNBOUNDED: dict[str, Any] = {"at_least": -math.inf, "at_most": math.inf}
# What other libraries call some settings.
_ELSEWHERE = {
    "clip_range": "clip_epsilon",
    "buffer_size": "replay_capacity",
    "ent_coef": "entropy_cost",
    "gamma": "discount",
    "learning_starts": "warmup_steps",
    "lr": "learning_rate",
    "n_steps": "unroll_length",
    "num_steps": "unroll_length",
    "tau": "polyak_rate",
    "vf_coef": "value_cost",
}


class Choices(NamedTuple):
    """What the user chose: values for all, the names that vary, and each configuration's row."""

    fixed: dict[str, Any]
    varying: tuple[str, ...]
    rows: list[dict[str, Any]]


def _env_setting(name: str, default: Any) -> Setting:
    setting = Setting(name, None).with_default(default)
    return dataclasses.replace(setting, **_UNBOUNDED) if setting.kind is tuple else setting


class SettingsSchema:
    """The settings of an agent's rule and of an env's factory, and the parsing of their values."""

    def __init__(self, rule: Any, factory: EnvFactory) -> None:
        """With no `registry.Rule`, it has the env's settings only."""
        self.rule, self.factory = rule, factory
        self.settings: dict[str, Setting] = (rule.settings if rule else {}) | {
            ENV + name: _env_setting(ENV + name, default)
            for name, default in factory.defaults().items()
        }
        self.numeric = [name for name, s in self.settings.items() if s.kind in (int, float)]

    def check_name(self, name: str) -> None:
        """Raises `InputError` unless there is such a setting."""
        if name not in self.settings:
            is_env = str(name).startswith(ENV)
            same_kind = [known for known in self.settings if known.startswith(ENV) == is_env]
            otherwise = f"Choose from: {', '.join(same_kind)}." if same_kind else "It has none."
            ours = _ELSEWHERE.get(str(name).casefold())
            meant = ours if ours and ours in self.settings else str(name)
            hint = did_you_mean(meant, same_kind if is_env else self.settings, otherwise)
            owner = self.rule.name if self.rule and not is_env else self.factory.name
            raise InputError(f"Unknown setting {name!r} for {owner}. {hint}")

    def value(self, name: str, raw: Any) -> Any:
        """Parses and checks a value of the named setting."""
        self.check_name(name)
        setting = self.settings[name]
        try:
            return parsing.value(setting, raw)
        except InputError as error:
            if name.startswith(ENV) and setting.kind is int and user_code.is_own(self.factory.name):
                hint = f"To allow fractions, write its default as {float(setting.default)}."
                raise InputError(f"{error} {hint}") from None
            raise

    def values(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        """Parses and checks the values of several settings."""
        return {name: self.value(name, item) for name, item in raw.items()}


def env_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `env.NAME` entries of a mapping, under their bare names."""
    return {name.removeprefix(ENV): v for name, v in values.items() if name.startswith(ENV)}


def flag_text(name: str, value: Any) -> str:
    """Formats a setting's value for `--set` or `--sweep`."""
    # An env's argument whose default is None is read as a tuple only in brackets.
    return str(value) if name.startswith(ENV) and type(value) is tuple else parsing.text(value)


def _table(schema: SettingsSchema, configs: Any) -> list[dict[str, Any]]:
    if isinstance(configs, str | os.PathLike):
        rows = tables.read(configs, schema.settings, numeric=schema.numeric, max_rows=MAX_RUNS)
    else:
        records = configs.to_dict("records") if hasattr(configs, "to_dict") else configs
        some = itertools.islice(records, MAX_RUNS + 1)
        rows = [tables.Row(f"configs[{i}]", cells) for i, cells in enumerate(some)]
        if not rows or not all(isinstance(row.cells, Mapping) for row in rows):
            raise InputError("configs must be a file, a DataFrame, or a list of dicts of settings.")
    parsed = []
    for row in rows:
        try:
            parsed.append(schema.values(row.cells))
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
    return parsed


def axis(schema: SettingsSchema, name: str, raw: Any) -> list[Any]:
    """Parses the values of one setting, from a list or from text with commas."""
    # No value is written 01 or 000, and 0,01 or 1,000 would silently become two values.
    if isinstance(raw, str) and re.search(r"\d,0\d|\d;", raw) and name in schema.numeric:
        raise InputError(
            f"The sweep {name}={raw} seems to have decimal commas, thousands separators or "
            "semicolons. Write numbers as 0.01 and 1000, with commas between them."
        )
    items = re.split(r",(?![^(]*\))", raw) if isinstance(raw, str) else raw
    if not isinstance(items, Iterable):
        raise InputError(f"The sweep of {name} needs a list of values, not {raw!r}.")
    values = [schema.value(name, item) for item in itertools.islice(items, MAX_RUNS + 1)]
    if not values:
        raise InputError(f"The sweep of {name} has no values.")
    return values


def choose(schema: SettingsSchema, settings: Any, sweep: Any, configs: Any, seeds: int) -> Choices:
    """Crosses the rows of `configs` with the grid of `sweep`, whose last name varies fastest."""
    fixed = schema.values(settings or {})
    table = [{}] if configs is None else _table(schema, configs)
    columns = tuple(dict.fromkeys(name for row in table for name in row))
    axes = {name: axis(schema, name, raw) for name, raw in (sweep or {}).items()}
    sources = {"set": fixed, "swept": axes, "a column of configs": columns}
    for (first, names), (other, more) in itertools.combinations(sources.items(), 2):
        for name in set(names) & set(more):
            raise InputError(f"{name} is both {first} and {other}. Give it in one place.")

    total = seeds * len(table) * math.prod(map(len, axes.values()))
    if total > MAX_RUNS:
        raise InputError(f"That makes {total:,} runs, and the limit is {MAX_RUNS:,}.")
    grid = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    return Choices(fixed, (*columns, *axes), [row | point for row in table for point in grid])
