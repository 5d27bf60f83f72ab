"""manifest.json: what an experiment is, and how far it has got."""

import itertools
import platform
import typing
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax

from shoal.agents.experiment.common import files, jax_modes
from shoal.agents.experiment.config import user_code
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.storage import checkpoints, env_specs, migrations, schema
from shoal.blocks.errors import InputError
from shoal.envs.catalog import SUITES

NAME = "manifest.json"

_TIMERS = [f"{part}_seconds" for part in ("compile", "train", "log", "eval", "checkpoint")]
_PACKAGES = "shoal-rl jax jaxlib numpy dm-haiku optax rlax mctx gymnax jumanji"


class RowRange(NamedTuple):
    """Some of a group's runs, which are committed equally far. A row is a position in the group."""

    start: int  # The first row.
    stop: int  # The row after the last.
    # The steps that they have trained for. Their logs and snapshots are complete up to here.
    step: int = 0
    evaluated: int = 0  # The step of their last snapshot whose evaluation is complete.
    # The name of the folder that holds their state at `step`, if it was kept.
    checkpoint: str | None = None
    sha256: str | None = None  # The digest of that folder.

    @property
    def rows(self) -> range:
        return range(self.start, self.stop)


_TYPES = typing.get_type_hints(RunOptions) | {"agent": str, "env": str}
_OPTIONS = schema.keys(**{name: _TYPES[name] for name in RunOptions.names(stored=True)})
_PROGRESS = schema.list_of(**RowRange.__annotations__)
_SCHEMA = schema.keys(
    **dict.fromkeys(("settings", "tuned", "packages"), dict),
    **dict.fromkeys(("own_parts", "given", "varying", "devices"), list[str]),
    replicas=int,
    fingerprint=str,
    configurations=schema.list_of(group=int, settings=dict, empty=list[str]),
    groups=schema.list_of(steps=int, iterations=int, log_every=int, spec=dict, progress=_PROGRESS),
    rows=schema.keys(**{"train.csv": int, "eval.csv": int}),
    earlier=schema.list_of(steps=int),
    timing=schema.keys(**dict.fromkeys(_TIMERS, float)),
)
_SINCE_VERSION_2 = schema.keys(jax_modes=dict, sources=dict, earlier=schema.list_of(sources=dict))


def stored_options(plan: Plan) -> dict[str, Any]:
    """Returns the options that files hold, with full names for the agent, the env and own parts."""
    stored = {name: getattr(plan.options, name) for name in RunOptions.names(stored=True)}
    replicas = len(plan.scaling.replicas) or 1
    return stored | plan.names | {"own_parts": [*plan.own_parts], "replicas": replicas}


def _identity(manifest: Mapping[str, Any]) -> Any:
    """Which runs an experiment has. Its length, evaluation and code's names play no part."""
    keys = ("seeds", "first_seed", "own_parts", "settings", "configurations")
    return [manifest[key] for key in keys], [group["spec"] for group in manifest["groups"]]


def check_unchanged(manifest: Mapping[str, Any], root: Path) -> None:
    """Raises `InputError` unless agents that are made from a manifest are those that trained."""
    saved = manifest.get("migrated", manifest)["fingerprint"]
    schema.check_fingerprint(_identity(manifest), saved, root / NAME)


def new(plan: Plan) -> dict[str, Any]:
    """Returns the manifest of an experiment that has not begun."""
    choices, first = plan.choices, plan.configurations[0].values
    group_of = {run: group.number for group in plan.groups for run in group.runs}
    same = [n for n in first if all(c.values[n] == first[n] for c in plan.configurations)]
    shared = {name: first[name] for name in same if name not in choices.varying}
    suite = (SUITES.keys() - {"toy"}) & {plan.names["env"].partition(":")[0]}
    manifest = {
        "format_version": schema.FORMAT_VERSION,
        **stored_options(plan),
        "settings": shared,
        "tuned": plan.preset,
        "given": [*choices.fixed],
        "varying": choices.varying,
        "configurations": [
            {
                "group": group_of[index * plan.options.seeds],
                "settings": {k: v for k, v in configuration.values.items() if k not in shared},
                "empty": [name for name in choices.varying if name not in choices.rows[index]],
            }
            for index, configuration in enumerate(plan.configurations)
        ],
        "groups": [
            {
                "steps": group.budget.steps,
                "iterations": group.budget.iterations,
                "log_every": group.log_every,
                "spec": env_specs.spec_to_json(group.env.spec),
                "progress": [RowRange(0, len(group.runs))._asdict()],
            }
            for group in plan.groups
        ],
        "rows": {"train.csv": 0, "eval.csv": 0},
        "packages": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in (*_PACKAGES.split(), *suite)},
        "jax_modes": jax_modes.current(),
        "sources": user_code.digests(plan.names.values()),
        "devices": [f"{device.platform}: {device.device_kind}" for device in plan.devices]
        * jax.process_count(),
        "earlier": [],
        "timing": dict.fromkeys(_TIMERS, 0.0),
    }
    return files.plain(manifest | {"fingerprint": schema.fingerprint(_identity(manifest))})


def settings(manifest: Mapping[str, Any], configuration: int) -> dict[str, Any]:
    """Returns every setting of a configuration, from its form in strict JSON."""
    saved = manifest["settings"] | manifest["configurations"][configuration]["settings"]
    return {name: files.from_plain(value) for name, value in saved.items()}


def is_finished(manifest: Mapping[str, Any]) -> bool:
    """Whether every run has been trained and evaluated to its end."""
    groups = manifest["groups"]
    return all(rows["evaluated"] == g["steps"] for g in groups for rows in g["progress"])


def progress(manifest: Mapping[str, Any], group: int) -> list[RowRange]:
    """Returns how far a group's runs are committed, as ranges that cover its rows in order."""
    saved = manifest["groups"][group]["progress"]
    return [RowRange(*(rows[name] for name in RowRange._fields)) for rows in saved]


def within(ranges: Sequence[RowRange], rows: range) -> list[RowRange]:
    """Cuts ranges down to some rows."""
    cut = (r._replace(start=max(r.start, rows.start), stop=min(r.stop, rows.stop)) for r in ranges)
    return [part for part in cut if part.rows]


def update(ranges: Sequence[RowRange], rows: range, **changes: Any) -> list[RowRange]:
    """Returns the ranges after a change to some rows. Neighbours that then agree are joined."""
    changed = [part._replace(**changes) for part in within(ranges, rows)]
    before, after = range(rows.start), range(rows.stop, ranges[-1].stop)
    every = [*within(ranges, before), *changed, *within(ranges, after)]
    alike = ([*same] for _, same in itertools.groupby(every, lambda part: part[2:]))
    return [same[0]._replace(stop=same[-1].stop) for same in alike]


def waves(ranges: Sequence[RowRange], last_step: int, size: int) -> list[range]:
    """Returns the unfinished rows, at most `size` at a time, and equally far within each."""
    found = []
    for (_, evaluated), same in itertools.groupby(ranges, lambda r: (r.step, r.evaluated)):
        parts = list(same)
        rows = range(parts[0].start, parts[-1].stop if evaluated < last_step else 0)
        found += [rows[i : i + size] for i in range(0, len(rows), size)]
    return found


def _contradiction(manifest: Mapping[str, Any]) -> str | None:
    sizes = [0] * len(manifest["groups"])
    chosen = {*manifest["given"], *manifest["varying"]} - manifest["settings"].keys()
    for entry in manifest["configurations"]:
        if not 0 <= entry["group"] < len(sizes) or not chosen <= entry["settings"].keys():
            return "a configuration lacks its group or a setting"
        sizes[entry["group"]] += manifest["seeds"]
    for group, size in enumerate(sizes):
        ranges, steps = progress(manifest, group), manifest["groups"][group]["steps"]
        if size < 1 or [0, *(r.stop for r in ranges)] != [*(r.start for r in ranges), size]:
            return f"group {group} does not have the runs that the seeds and configurations make"
        for part in ranges:
            is_named = part.checkpoint is None or checkpoints.NAME.fullmatch(part.checkpoint)
            if not (is_named and part.rows and 0 <= part.evaluated <= part.step <= steps):
                return f"the progress of group {group} is impossible"
    return None if sizes else "it has no groups"


def read(root: Path) -> dict[str, Any]:
    """Reads a run directory's manifest, in today's format. Raises `InputError` if it is damaged."""
    source, kind = root / NAME, "a manifest"
    if not source.is_file():
        what = f"has no {NAME}" if root.exists() else "does not exist"
        if (root / "retest" / NAME).is_file():
            what = f"is a search, whose finalists' runs are in {root / 'retest'}"
        raise InputError(f"{root} is not a run directory: it {what}.")
    manifest = migrations.add_options(schema.read(source.read_bytes(), _SCHEMA, source, kind))
    schema.validate(manifest, _OPTIONS, source, kind)
    if contradiction := _contradiction(manifest):
        raise InputError(f"{source} is damaged: {contradiction}.")
    manifest = migrations.manifest(manifest, _identity)
    schema.validate(manifest, _SINCE_VERSION_2, source, kind)
    return manifest
