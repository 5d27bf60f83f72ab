"""manifest.json: what an experiment is, and how far it has got."""

import itertools
import platform
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from shoal.agents.experiment.common import files, jax_modes
from shoal.agents.experiment.config import user_code
from shoal.agents.experiment.storage import checkpoints, env_specs, migrations, schema
from shoal.blocks.errors import InputError

if TYPE_CHECKING:
    from shoal.agents.experiment.config.planning import Plan

NAME = "manifest.json"
TIMERS = tuple(f"{part}_seconds" for part in ("compile", "train", "log", "eval", "checkpoint"))
# The arguments of `train` that decide the results, and are stored under their own names.
FIXED = {
    "agent": str,
    "env": str,
    "seeds": int,
    "first_seed": int,
    "preset": str,
    "log_every": int | None,
    "eval_every": int,
    "eval_when": str,
    "eval_episodes": int,
    "eval_seed": int,
    "eval_actions": str,
    "eval_max_steps": int,
    "split": str,
    "loop": str,
}
# Those that may change when an experiment is resumed.
OPEN = {
    "steps": int,
    "checkpoint_every": int | None,
    "memory_limit": int | None,
    "tensorboard": bool,
}


class Span(NamedTuple):
    """Rows from `start` up to `stop`, which have all got equally far.

    Attributes:
      start: the first row.
      stop: the row after the last.
      step: the steps that they have trained for. Their logs and snapshots are whole up to here.
      evaluated: the step of their last snapshot whose evaluation is whole.
      checkpoint: the name of the folder that holds their state at `step`, if it was kept.
      sha256: the digest of that folder.
    """

    start: int
    stop: int
    step: int = 0
    evaluated: int = 0
    checkpoint: str | None = None
    sha256: str | None = None

    @property
    def rows(self) -> range:
        return range(self.start, self.stop)


_GROUP = {
    "steps": int,
    "iterations": int,
    "log_every": int,
    "spec": dict,
    "progress": [Span.__annotations__],
}
_FORM = {
    **FIXED,
    **OPEN,
    "replicas": int,
    "own_parts": [str],
    "settings": dict,
    "tuned": dict,
    "given": [str],
    "varying": [str],
    "configurations": [{"group": int, "settings": dict, "empty": [str]}],
    "fingerprint": str,
    "groups": [_GROUP],
    "rows": {"train.csv": int, "eval.csv": int},
    "packages": dict,
    "devices": [str],
    "earlier": [{"steps": int}],
    "timing": dict.fromkeys(TIMERS, int | float),
}
_SINCE_VERSION_2 = {"jax_modes": dict, "sources": dict, "earlier": [{"sources": dict}]}
_PACKAGES = (
    *("shoal-rl", "jax", "jaxlib", "numpy", "dm-haiku", "optax", "rlax", "mctx"),
    *("gymnax", "jumanji"),
)


def _identity(manifest: Mapping[str, Any]) -> Any:
    """Which runs an experiment has. Its length, evaluation and code's names play no part."""
    keys = ("seeds", "first_seed", "own_parts", "settings", "configurations")
    return [manifest[key] for key in keys], [group["spec"] for group in manifest["groups"]]


def check_unchanged(manifest: Mapping[str, Any], root: Path) -> None:
    """Raises `InputError` unless agents that are made from a manifest are those that trained."""
    saved = manifest.get("migrated", manifest)["fingerprint"]
    schema.check_fingerprint(_identity(manifest), saved, root / NAME)


def describe(plan: "Plan") -> dict[str, Any]:
    """The manifest of an experiment that has not begun."""
    choices, num_seeds = plan.choices, len(plan.seeds)
    group_of = {run: group.number for group in plan.groups for run in group.runs}
    first = plan.configurations[0].values
    same = [n for n in first if all(c.values[n] == first[n] for c in plan.configurations)]
    shared = {name: first[name] for name in same if name not in choices.varying}
    simulator = {"envpool", "gymnasium"} & {plan.env_name.partition(":")[0]}
    manifest = {
        "format_version": schema.FORMAT_VERSION,
        "agent": plan.rule.name,
        "env": plan.env_name,
        "steps": plan.steps,
        "seeds": num_seeds,
        "first_seed": plan.seeds.start,
        "preset": plan.preset,
        "split": plan.scaling.split,
        "loop": plan.scaling.loop,
        "replicas": len(plan.scaling.replicas) or 1,
        "own_parts": [*plan.parts],
        "log_every": plan.log_every,
        "eval_every": plan.eval_every,
        "eval_when": plan.eval_when,
        **{n: getattr(plan.protocol, n) for n in plan.protocol.names(evaluation=True)},
        "checkpoint_every": plan.checkpoint_every,
        "memory_limit": plan.memory_limit,
        "tensorboard": plan.tensorboard,
        "settings": shared,
        "tuned": plan.tuned,
        "given": [*choices.fixed],
        "varying": choices.varying,
        "configurations": [
            {
                "group": group_of[index * num_seeds],
                "settings": {k: v for k, v in configuration.values.items() if k not in shared},
                "empty": [name for name in choices.varying if name not in choices.rows[index]],
            }
            for index, configuration in enumerate(plan.configurations)
        ],
        "groups": [
            {
                "steps": group.budget.steps,
                "iterations": group.budget.iterations,
                "log_every": group.log_period,
                "spec": env_specs.spec_to_json(group.env.spec),
                "progress": [Span(0, len(group.runs))._asdict()],
            }
            for group in plan.groups
        ],
        "rows": {"train.csv": 0, "eval.csv": 0},
        "packages": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in (*_PACKAGES, *simulator)},
        "jax_modes": jax_modes.current(),
        "sources": user_code.digests([plan.rule.name, plan.env_name]),
        "devices": [f"{device.platform}: {device.device_kind}" for device in plan.devices]
        * jax.process_count(),
        "earlier": [],
        "timing": dict.fromkeys(TIMERS, 0.0),
    }
    return files.plain(manifest | {"fingerprint": schema.fingerprint(_identity(manifest))})


def spans(manifest: Mapping[str, Any], group: int) -> list[Span]:
    """How far a group's runs have got."""
    saved = manifest["groups"][group]["progress"]
    return [Span(*(span[name] for name in Span._fields)) for span in saved]


def is_finished(manifest: Mapping[str, Any]) -> bool:
    """Whether every run has been trained and evaluated to its end."""
    groups = manifest["groups"]
    return all(span["evaluated"] == one["steps"] for one in groups for span in one["progress"])


def settings(manifest: Mapping[str, Any], configuration: int) -> dict[str, Any]:
    """Every setting of a configuration, from its form in strict JSON."""

    def restore(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(value)
        return float(value) if value in ("inf", "-inf", "nan") else value

    saved = manifest["settings"] | manifest["configurations"][configuration]["settings"]
    return {name: restore(value) for name, value in saved.items()}


def _contradiction(manifest: Mapping[str, Any]) -> str | None:
    sizes = [0] * len(manifest["groups"])
    chosen = {*manifest["given"], *manifest["varying"]} - manifest["settings"].keys()
    for one in manifest["configurations"]:
        if not 0 <= one["group"] < len(sizes) or not chosen <= one["settings"].keys():
            return "a configuration lacks its group or a setting"
        sizes[one["group"]] += manifest["seeds"]
    for group, size in enumerate(sizes):
        own, described = spans(manifest, group), manifest["groups"][group]
        if size < 1 or [0, *(span.stop for span in own)] != [*(span.start for span in own), size]:
            return f"group {group} does not have the runs that the seeds and configurations make"
        for span in own:
            named = span.checkpoint is None or checkpoints.NAME.fullmatch(span.checkpoint)
            if not (named and span.rows and 0 <= span.evaluated <= span.step <= described["steps"]):
                return f"the progress of group {group} is impossible"
    return None if sizes else "it has no groups"


def read(root: Path) -> dict[str, Any]:
    """A run directory's manifest. Raises `InputError` unless it is sound."""
    source = root / NAME
    if not source.is_file():
        what = f"has no {NAME}" if root.exists() else "does not exist"
        if (root / "retest" / NAME).is_file():
            what = f"is a search, whose finalists' runs are in {root / 'retest'}"
        raise InputError(f"{root} is not a run directory: it {what}.")
    manifest = schema.read(source.read_bytes(), dict, source, "a manifest")
    if contradiction := _contradiction(manifest):
        raise InputError(f"{source} is damaged: {contradiction}.")
    manifest = migrations.manifest(manifest, _identity)
    return manifest


def within(spans: Sequence[Span], rows: range) -> list[Span]:
    """The spans, cut down to these rows."""
    common = ((span, checkpoints.overlap(span.rows, rows)) for span in spans)
    return [span._replace(start=part.start, stop=part.stop) for span, part in common if part]


def mark(spans: Sequence[Span], rows: range, **changes: Any) -> list[Span]:
    """The spans after a change to some rows. Neighbours that then agree are joined."""
    changed = [span._replace(**changes) for span in within(spans, rows)]
    before, after = range(rows.start), range(rows.stop, spans[-1].stop)
    joined = []
    every = [*within(spans, before), *changed, *within(spans, after)]
    for _, alike in itertools.groupby(every, lambda span: span[2:]):
        first, *rest = alike
        joined.append(first._replace(stop=rest[-1].stop) if rest else first)
    return joined


def waves(spans: Sequence[Span], last_step: int, size: int) -> list[range]:
    """The unfinished rows, at most `size` at a time. Only rows that are equally far share one."""
    found = []
    for (_, evaluated), alike in itertools.groupby(spans, lambda span: (span.step, span.evaluated)):
        level = list(alike)
        rows = range(level[0].start, level[-1].stop)
        if evaluated < last_step:
            found += [rows[i : i + size] for i in range(0, len(rows), size)]
    return found
