"""A study's design, from a TOML file or from Python: its keys, and where each mistake is."""

import contextlib
import dataclasses
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shoal.agents.experiment.common import files, parsing, tables
from shoal.agents.experiment.config.options import UNSET, Effect, Options, count, option
from shoal.agents.experiment.config.run_options import MAX_RUNS, MAX_SEED, RunOptions
from shoal.blocks.errors import InputError, did_you_mean

FIRST_TUNING_SEED = 1_000_000


# fmt: off
@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyOptions(Options):
    """The keys of a study that `RunOptions` lacks, checked and typed. `describe()` lists them."""

    agents: Sequence[Any] = option(
        "The agents: each is a name, or a table with an agent.", None, Effect.LEARNING, UNSET)
    envs: Sequence[Any] = option(
        "The tasks: each is an env's name, or a table with an env.", None, Effect.TASK, UNSET)
    seeds: int = count("How many seeds the final runs have.", Effect.SAMPLING, 10, 1, MAX_RUNS // 3)
    first_seed: int = count(
        "The first of those seeds.", Effect.SAMPLING, 0, high=FIRST_TUNING_SEED - MAX_RUNS)
    trials: int = count(
        "How many candidates each agent gets. With 0, only the presets are trained.",
        Effect.SAMPLING, 16, 0, 1000)
    tuning_seeds: int = count(
        "How many seeds each candidate has on each task.", Effect.SAMPLING, 3, 1, 100)
    search_seed: int = count("The seed of the candidates.", Effect.SAMPLING, 0, high=MAX_SEED)
    measure: str = option(
        "A run's score: final, the mean return of its last evaluation; or an episode metric, as "
        "metric.NAME, or -metric.NAME if less is better.", None, Effect.SCORING, "final")
    reference: Any = option(
        "A table with the columns task, low and high, which normalise scores to 0 and 1; or atari.",
        None, Effect.OUTPUT, None)
    slurm: Mapping[str, Any] | None = option(
        "What each of SLURM's jobs asks for, by submitit's names.", None, Effect.RESOURCES, None)
# fmt: on


# The options of runs that a study takes. No agent can have its own budget or its own evaluation.
_MACHINE = ("devices", "learner_devices", "actor_devices", "memory_limit")
OF_AGENTS = ("preset", "network", "optimizer", "loop", "replay", "split")
_OF_ENVS = ("steps", "dataset", "eval_every", "log_every", *RunOptions.names(evaluation=True))
_OF_ALL = ("checkpoint_every", "eval_when", "metrics", "tensorboard", "wandb", *_MACHINE)
RUN_KEYS = (*_OF_ENVS, *OF_AGENTS, *_OF_ALL)
KEYS = {
    "agent": ("agent", "name", "settings", "space", "version", *OF_AGENTS),
    "env": ("env", "name", "settings", "held_out", "low", "high", "version", *_OF_ENVS),
}
_OF_STUDY = (*StudyOptions.describe(), *RUN_KEYS)
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("agents", "envs"), (list | tuple, "a list, in square brackets")),
    **dict.fromkeys(("settings", "space", "slurm"), (Mapping, "a table, as in {NAME = VALUE}")),
    **dict.fromkeys(("held_out", "tensorboard"), (bool, "true or false, with no quotes")),
    **dict.fromkeys(("name", "measure"), (str, "text, in quotes")),
    "version": (str | int, "text or a whole number"),
}


class Entry(NamedTuple):
    """One of the agents or the envs: its place, for messages, and its checked keys."""

    where: str
    values: dict[str, Any]

    def run_options(self) -> dict[str, Any]:
        return {n: v for n, v in self.values.items() if n in (*RUN_KEYS, "agent", "env")}


class Design(NamedTuple):
    """What the user asked for. Only the form has been checked, and nothing has been imported."""

    source: str  # The file, for messages.
    options: StudyOptions
    shared: dict[str, Any]  # The `RunOptions` of all jobs.
    agents: list[Entry]
    envs: list[Entry]


class Mistakes:
    """Collects the mistakes in a study, so that all are shown at once."""

    def __init__(self, source: str) -> None:
        self._source, self._found = source, dict[str, str]()

    @contextlib.contextmanager
    def at(self, where: str) -> Iterator[None]:
        """Ends a block at its first `InputError`, and keeps that. A repeat is kept once."""
        try:
            yield
        except InputError as error:
            self._found.setdefault(str(error), ", ".join(filter(None, (self._source, where))))

    def check(self) -> None:
        """Raises `InputError` if there have been any."""
        lines = [f"{where}: {text}" if where else text for text, where in self._found.items()]
        if len(lines) > 1:
            raise InputError("\n  ".join([f"The study has {len(lines)} mistakes.", *lines]))
        if lines:
            raise InputError(lines[0])


def _unknown(key: str, known: Collection[str]) -> InputError:
    places = [f"in an entry of {kind}s" for kind, keys in KEYS.items() if key in keys]
    places += ["at the top of the file, before any [table]"] * (key in _OF_STUDY)
    if places and not (known is _OF_STUDY and key in KEYS):
        return InputError(f"{key} cannot be here. Put it {', or '.join(places)}.")
    setting = f"A setting goes in settings = {{{key} = ...}}. " * ("settings" in known)
    hint = did_you_mean(str(key), known, f"{setting}The keys here are: {', '.join(known)}.")
    return InputError(f"Unknown key {key!r}. {hint}")


def _checked(key: str, value: Any, known: Collection[str]) -> Any:
    if key not in known:
        raise _unknown(key, known)
    kind, form = _TYPES.get(key, (object, ""))
    if not isinstance(value, kind):
        raise InputError(f"{key} must be {form}, and it is {value!r}.")
    for name in value.keys() & {*_OF_STUDY} if key == "slurm" else ():
        raise InputError(f"slurm: {_unknown(name, ())}")
    if key in ("low", "high"):
        return parsing.number(key, value)
    if key in ("name", "agents", "envs") and not (value.strip() if key == "name" else value):
        raise InputError(f"{key} is empty.")
    declared = (RunOptions.describe() | StudyOptions.describe()).get(key)
    if declared:
        declared.parse(key, value)
    return value


def _entry(kind: str, number: int, raw: Any, mistakes: Mistakes) -> Entry:
    given = raw if isinstance(raw, Mapping) else {kind: raw}
    name = given.get("name", given.get(kind))
    entry = Entry(f"{kind} {number}" + f" ({name})" * isinstance(name, str), {})
    for key, value in given.items():
        with mistakes.at(entry.where):
            entry.values[key] = _checked(key, value, KEYS[kind])
    with mistakes.at(entry.where):
        if isinstance(given.get(kind), int | float | list | Mapping | None):
            raise InputError(f'It needs the name of an {kind}, as in {kind} = "NAME".')
        if ("low" in given) != ("high" in given):
            raise InputError("low and high normalise scores together. Give both, or neither.")
        if entry.values.get("low", 0) >= entry.values.get("high", float("inf")):
            raise InputError("low must be below high.")
    return entry


def read(file: files.PathLike | None, given: Mapping[str, Any]) -> Design:
    """Reads any file, and overrides its top-level keys with those that are `given`."""
    source, values = "" if file is None else str(file), dict[str, Any]()
    try:
        raw = ({} if file is None else tomllib.loads(tables.read_text(file))) | dict(given)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{file} is not TOML: {error}. In TOML, text is in straight quotes, true and false are "
            "in lower case, a number has no commas, braces stay on one line, and no key repeats."
        ) from None
    mistakes = Mistakes(source)
    for key, value in raw.items():
        with mistakes.at(""):
            values[key] = _checked(key, value, _OF_STUDY)
    agents, envs = (
        [_entry(kind, *item, mistakes) for item in enumerate(values.get(f"{kind}s", ()), start=1)]
        for kind in KEYS
    )
    mistakes.check()
    with mistakes.at(""):
        if missing := [key for key in ("agents", "envs") if key not in values]:
            raise InputError(
                f'A study needs {" and ".join(missing)}, as in {missing[0]} = ["NAME"].'
            )
        for entry in (e for e in envs if "steps" not in values | e.values):
            raise InputError(f"Give steps = N at the top, or for {entry.where} in its entry.")
    mistakes.check()
    shared = {key: value for key, value in values.items() if key in RUN_KEYS}
    of_agents = {key: value for key, value in shared.items() if key in OF_AGENTS}
    agents = [entry._replace(values=of_agents | entry.values) for entry in agents]
    return Design(source, StudyOptions.select(values), shared, agents, envs)
