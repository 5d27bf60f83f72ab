"""Resuming: the plan of a stored experiment, what may change, and the checkpoints that it needs."""

import copy
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoal.agents.experiment.common import files, parsing, system
from shoal.agents.experiment.config import sweeps, user_code
from shoal.agents.experiment.config.planning import Configuration, Plan, Planner
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.config.search_options import SearchOptions
from shoal.agents.experiment.config.sweeps import Choices, SettingsSchema
from shoal.agents.experiment.storage import checkpoints, env_specs, manifests
from shoal.blocks.errors import InputError

_PUT_BACK = "Put back an intact copy, or train again into another directory."
_ABOUT_THE_PROCESS = ("packages", "devices", "sources")


def _changed(path: Path, name: str, before: Any, after: Any, searched: bool = False) -> InputError:
    was, now = ("the default" if v is None else parsing.text(v) for v in (before, after))
    names = [n for n in RunOptions.names(resumable=True) if not (searched and n == "steps")]
    *names, last = names + SearchOptions.names(resumable=True) * searched
    return InputError(
        f"{path} was {'searched' if searched else 'trained'} with {name} = {was}, and this has "
        f"{now}. Only {', '.join(names)} and {last} can change."
    )


def check_same(
    path: Path, saved: Mapping[str, Any], now: Mapping[str, Any], searched: bool = False
) -> None:
    """Raises `InputError` for the first value in `now` that is not the saved one."""
    for name, value in now.items():
        if files.plain(saved[name]) != files.plain(value):
            raise _changed(path, name, saved[name], value, searched)


def check_inputs(path: Path | None, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Raises `InputError` unless the dataset, and the parents still needed, are the same."""
    if saved.get("dataset") != now.get("dataset"):
        raise InputError(f"{path} began with other data than this. Give the dataset that it had.")
    if not now.get("parents", {}).items() <= saved.get("parents", {}).items():
        raise InputError(
            f"What init_from names has changed since {path} began, and some of its runs have yet "
            "to start from it. Put it back as it was."
        )


def planner(
    path: Path,
    saved: Mapping[str, Any],
    given: Mapping[str, Any],
    schema: SettingsSchema | None = None,
    searched: bool = False,
) -> Planner:
    """Resolves the options of a stored experiment or search, with those that were given again.

    Raises `InputError` if one that must stay has changed, or the user's own code is missing.
    """
    user_code.require(path, saved, {part: given.get(part) for part in user_code.PARTS})
    for name in {"network", "optimizer"} & given.keys() - {*saved["own_parts"]}:
        raise _changed(path, name, None, "your own", searched)
    changes = {name: value for name, value in given.items() if name in RunOptions.describe()}
    placing = ("devices", "learner_devices", "actor_devices")
    if saved["split"] == "data" and not any(given.get(name) for name in placing):
        changes["devices"] = max(saved["replicas"] // system.processes(), 1)
    found = Planner(RunOptions.from_manifest(saved, **changes), schema)
    now = vars(found.options) | {"agent": found.schema.rule.name, "env": found.schema.factory.name}
    fixed = RunOptions.names(stored=True, resumable=False) + ["steps"] * searched
    check_same(path, saved, {name: now[name] for name in fixed}, searched)
    if saved["replicas"] != (replicas := len(found.scaling.replicas) or 1):
        raise InputError(
            f"{path} has each run's data split over {saved['replicas']} devices in all, and this "
            f"has {replicas}. With split=data their number cannot change."
        )
    found.preset = saved["tuned"]
    return found


def _check_choices(path: Path, plan: Plan) -> None:
    """Settings, sweeps and tables may be given again, but must say what they said before."""
    options, stored = plan.options, [chosen.values for chosen in plan.configurations]
    given = sweeps.choose(plan.schema, options.settings, options.sweep, options.configs, 1)
    if given.varying:
        for name in (*given.varying, *plan.choices.varying):
            before = [*dict.fromkeys(parsing.text(values[name]) for values in stored)]
            after = [*dict.fromkeys(parsing.text(row[name]) for row in given.rows if name in row)]
            if name not in given.varying or (name in (options.sweep or ()) and before != after):
                raise _changed(path, name, ",".join(before), ",".join(after) or "no sweep of it")
        check_same(path, {"configurations": len(stored)}, {"configurations": len(given.rows)})
    for index, values in enumerate(stored):
        check_same(path, values, given.fixed | given.rows[index if given.varying else 0])


def plan(
    path: Path,
    saved: Mapping[str, Any],
    given: Mapping[str, Any],
    schema: SettingsSchema | None = None,
) -> Plan:
    """Builds the plan from a manifest. Raises `InputError` if `given` would change its results."""
    manifests.check_unchanged(saved, path)
    maker, rows, configurations = planner(path, saved, given, schema), [], list[Configuration]()
    for entry in saved["configurations"]:
        values = saved["settings"] | entry["settings"]
        spec = saved["groups"][entry["group"]]["spec"]
        fixed = maker.schema.values({name: values[name] for name in saved["given"]})
        varying = (name for name in saved["varying"] if name not in entry["empty"])
        rows.append(maker.schema.values({name: values[name] for name in varying}))
        (built,) = maker.configure(Choices(fixed, (), rows[-1:]), maker.changed_defaults(values))
        check_same(path, values, {name: built.values.get(name) for name in values})
        configurations.append(built._replace(env=env_specs.to_resume(built.env, spec)))
    found = maker.plan(Choices(fixed, tuple(saved["varying"]), rows), configurations)
    _check_choices(path, found)
    for group in found.groups:
        for run in group.runs:
            entry = saved["configurations"][run // saved["seeds"]]
            check_same(path, entry, {"group": group.number})
        old = saved["groups"][group.number]
        if files.plain(env_specs.spec_to_json(group.env.spec)) != old["spec"]:
            raise InputError(f"{saved['env']} has other observations or actions than {path} had.")
        found.groups[group.number] = group._replace(log_every=old["log_every"])
        # A larger budget can be taken back, as far as no run has used it.
        first = (saved["earlier"] or [saved])[0]["steps"]
        reached = max(first, *(part["step"] for part in old["progress"]))
        if old["steps"] > group.budget.steps <= reached:
            raise InputError(
                f"{path} was trained with steps = {saved['steps']:,}, and this has "
                f"{found.options.steps:,}. steps can only be raised above {reached:,}."
            )
    return found


def _check_present(path: Path, saved: Mapping[str, Any], group: int, end: int) -> None:
    """Raises `InputError` if a group's unfinished runs have lost their checkpoint.

    Training them again from step 0 would delete their logs and snapshots.
    """
    present = checkpoints.present(path)
    for part in manifests.progress(saved, group):
        if not part.step or part.checkpoint in present or part.evaluated == end:
            continue
        named = {rows["checkpoint"] for entry in saved["groups"] for rows in entry["progress"]}
        if part.checkpoint and (others := present - named):
            raise InputError(
                f"{path / checkpoints.FOLDER} lacks {part.checkpoint}, and has {min(others)}, "
                "which belongs to another experiment or another time. Nothing was changed."
            )
        if part.evaluated == saved["groups"][group]["steps"]:
            why = "was deleted" if part.checkpoint else "was not kept (checkpoint_every = 0)"
            raise InputError(f"{path} cannot be extended: its last checkpoint {why}.")
        raise InputError(
            f"{path} cannot be resumed: {checkpoints.FOLDER}/{part.checkpoint} is missing. Nothing "
            f"was changed, and its logs and snapshots can still be read. {_PUT_BACK}"
        )


def manifest(path: Path, saved: Mapping[str, Any], resumed: Plan) -> dict[str, Any]:
    """Returns the manifest to resume under, and warns if code or versions have changed."""
    fresh, updated = manifests.new(resumed), copy.deepcopy(dict(saved))
    updated["earlier"].append({name: saved[name] for name in ("steps", *_ABOUT_THE_PROCESS)})
    changing = (*RunOptions.names(stored=True, resumable=True), *_ABOUT_THE_PROCESS, "jax_modes")
    updated |= {name: fresh[name] for name in changing}
    for group, entry in zip(resumed.groups, updated["groups"], strict=True):
        _check_present(path, saved, group.number, group.budget.steps)
        entry |= {"steps": group.budget.steps, "iterations": group.budget.iterations}
    packages = [name for name, v in fresh["packages"].items() if saved["packages"].get(name) != v]
    causes = [f"The version of {', '.join(packages)}"] if packages else []
    sources = saved["sources"].items()
    causes += [f"The code of {n}" for n, old in sources if fresh["sources"].get(n) != old]
    for cause in () if manifests.is_finished(updated) else causes:
        warnings.warn(
            f"{cause} has changed since {path} was last trained, so its numbers may differ from "
            "those of a run that was never stopped.",
            stacklevel=2,
        )
    return updated


def verify(path: Path, saved: Any, group: int, end: int, like: Mapping[str, Any]) -> None:
    """Raises `InputError` unless each checkpoint that a group needs to reach `end` is intact."""
    needed = (part for part in manifests.progress(saved, group) if part.evaluated < end)
    for name, part in {part.checkpoint: part for part in needed if part.checkpoint}.items():
        remedy = _PUT_BACK
        if part.evaluated == saved["groups"][group]["steps"]:
            remedy = "Its runs' results are complete, but only an intact copy can extend them."
        checkpoints.verify(path / checkpoints.FOLDER / name, part.sha256, like, remedy)
