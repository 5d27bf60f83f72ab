"""Going on with a stored experiment: what may change, and where each run goes on from."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shoal.agents.experiment.common import files, parsing, system
from shoal.agents.experiment.config import planning, scaling, sweeps, user_code
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.storage import checkpoints, manifests
from shoal.blocks.errors import InputError

_RULE = "Only steps, devices, memory_limit, checkpoint_every and tensorboard can change."
_PUT_BACK = "Put back an intact copy, or train again into another directory."
_DEVICES = ("devices", "learner_devices", "actor_devices")
_OF_PROCESS = ("packages", "devices", "sources")


def _changed(path: Path, name: str, before: Any, after: Any) -> InputError:
    was, now = ("the default" if v is None else parsing.text(v) for v in (before, after))
    return InputError(f"{path} was trained with {name} = {was}, and this has {now}. {_RULE}")


def check_own_code(path: Path, saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Raises `InputError` unless the same parts are the user's own as before."""
    parts = ("agent", "env", "network", "optimizer")
    user_code.require(path, saved, {part: given.get(part) for part in parts})
    for name in {"network", "optimizer"} & given.keys() - {*saved["own_parts"]}:
        raise _changed(path, name, None, "your own")


def _check_names(path: Path, saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Another agent or env is refused before its settings can be found not to suit."""
    agent, env = (given.get(name, saved[name]) for name in ("agent", "env"))
    rule, recipe = planning.resolve(agent, env, given.get("devices"))
    for name, now in (("agent", rule.name), ("env", recipe.name)):
        if now != saved[name]:
            raise _changed(path, name, saved[name], now)


def _check_choices(path: Path, plan: Plan, given: Mapping[str, Any]) -> None:
    """Settings, sweeps and tables may be given again, but must say what they said before."""
    menu, stored = plan.menu, [one.values for one in plan.configurations]
    sweep, configs = given.get("sweep", {}), given.get("configs")
    again = sweeps.choose(menu, given.get("settings", {}), sweep, configs, 1)
    if again.varying:
        for name in (*again.varying, *plan.choices.varying):
            before = [*dict.fromkeys(parsing.text(values[name]) for values in stored)]
            after = [*dict.fromkeys(parsing.text(row[name]) for row in again.rows if name in row)]
            if name not in again.varying or (name in sweep and before != after):
                raise _changed(path, name, ",".join(before), ",".join(after) or "no sweep of it")
        if len(again.rows) != len(stored):
            raise _changed(path, "configurations", len(stored), len(again.rows))
    for index, values in enumerate(stored):
        for name, value in (again.fixed | again.rows[index if again.varying else 0]).items():
            if value != values[name]:
                raise _changed(path, name, values[name], value)


def _differences(saved: Any, fresh: Any) -> Iterator[tuple[str, Any, Any]]:
    yield from ((name, saved[name], fresh[name]) for name in manifests.FIXED)
    for index, old in enumerate(saved["configurations"]):
        before, after = manifests.settings(saved, index), manifests.settings(fresh, index)
        yield from ((name, value, after.get(name)) for name, value in before.items())
        yield "group", old["group"], fresh["configurations"][index]["group"]


def plan(path: Path, saved: Mapping[str, Any], given: Mapping[str, Any]) -> Plan:
    """The plan of a stored experiment. Raises `InputError` if `given` would change its results."""
    manifests.check_unchanged(saved, path)
    check_own_code(path, saved, given)
    each = [saved["settings"] | one["settings"] for one in saved["configurations"]]
    table = [
        {name: values[name] for name in saved["varying"] if name not in one["empty"]}
        for values, one in zip(each, saved["configurations"], strict=True)
    ]
    request = {name: saved[name] for name in (*manifests.FIXED, *manifests.OPEN)}
    request |= dict.fromkeys(("network", "optimizer", *_DEVICES))
    request |= {name: value for name, value in given.items() if name in request}
    if saved["split"] == "data" and not given.keys() & {*_DEVICES}:
        request["devices"] = max(saved["replicas"] // system.processes(), 1)
    scaling.choose(*(request[name] for name in ("split", "loop", *_DEVICES)))
    _check_names(path, saved, given)
    found = planning.plan(
        **request,
        settings={name: each[0][name] for name in saved["given"]},
        sweep=None,
        configs=table,
        earlier=saved,
    )
    fresh = manifests.describe(found)
    for name, before, after in _differences(saved, fresh):
        if files.plain(before) != files.plain(after):
            raise _changed(path, name, before, after)
    if saved["replicas"] != fresh["replicas"]:
        raise InputError(
            f"{path} has each run's data split over {saved['replicas']} devices in all, and this "
            f"has {fresh['replicas']}. With split=data their number cannot change."
        )
    _check_choices(path, found, given)
    # An extension can be taken back, as far as no run has used it.
    first = (saved["earlier"] or [saved])[0]["steps"]
    for old, new in zip(saved["groups"], fresh["groups"], strict=True):
        if old["spec"] != new["spec"]:
            raise InputError(f"{saved['env']} has other observations or actions than {path} had.")
        reached = max(first, *(span["step"] for span in old["progress"]))
        if old["steps"] > new["steps"] <= reached:
            raise InputError(
                f"{path} was trained with steps = {saved['steps']:,}, and this has "
                f"{found.steps:,}. steps can only be raised above {reached:,}."
            )
    return found


def _check_checkpoints(path: Path, saved: Any, number: int, end: int) -> None:
    """Raises `InputError` if a group's unfinished runs have lost their checkpoint.

    Training them again from step 0 would delete their logs and snapshots.
    """
    present = checkpoints.present(path)
    for span in manifests.spans(saved, number):
        if not span.step or span.checkpoint in present or span.evaluated == end:
            continue
        named = {one["checkpoint"] for group in saved["groups"] for one in group["progress"]}
        if span.checkpoint and (others := present - named):
            raise InputError(
                f"{path / checkpoints.FOLDER} lacks {span.checkpoint}, and has {min(others)}, "
                "which belongs to another experiment or another time. Nothing was changed."
            )
        if span.evaluated == saved["groups"][number]["steps"]:
            why = "was deleted" if span.checkpoint else "was not kept (checkpoint_every = 0)"
            raise InputError(f"{path} cannot be extended: its last checkpoint {why}.")
        raise InputError(
            f"{path} cannot be resumed: {checkpoints.FOLDER}/{span.checkpoint} is missing. Nothing "
            f"was changed, and its logs and snapshots can still be read. {_PUT_BACK}"
        )


def manifest(path: Path, saved: Mapping[str, Any], resumed: Plan) -> dict[str, Any]:
    """The manifest to go on under."""
    fresh, updated = manifests.describe(resumed), copy.deepcopy(dict(saved))
    updated["earlier"].append({name: saved[name] for name in ("steps", *_OF_PROCESS)})
    updated |= {name: fresh[name] for name in (*manifests.OPEN, *_OF_PROCESS, "jax_modes")}
    for number, (group, new) in enumerate(zip(updated["groups"], fresh["groups"], strict=True)):
        _check_checkpoints(path, saved, number, new["steps"])
        group |= {"steps": new["steps"], "iterations": new["iterations"]}
    moved = [name for name, v in fresh["packages"].items() if saved["packages"].get(name) != v]
    causes = [f"The version of {', '.join(moved)}"] if moved else []
    sources = saved["sources"].items()
    causes += [f"The code of {n}" for n, old in sources if fresh["sources"].get(n) != old]
    for cause in () if manifests.is_finished(updated) else causes:
        warnings.warn(
            f"{cause} has changed since {path} was last trained, so its numbers may differ from "
            "those of a run that was never stopped.",
            stacklevel=2,
        )
    return updated


def verify(path: Path, saved: Any, going_on: Any, group: int, like: Mapping[str, Any]) -> None:
    """Raises `InputError` unless each checkpoint that a group is to go on from is sound."""
    old_end, end = (one["groups"][group]["steps"] for one in (saved, going_on))
    unfinished = (span for span in manifests.spans(going_on, group) if span.evaluated < end)
    for name, span in {span.checkpoint: span for span in unfinished if span.checkpoint}.items():
        remedy = _PUT_BACK
        if span.evaluated == old_end:
            remedy = "Its runs' results are whole, but only a sound copy can extend them."
        checkpoints.verify(path / checkpoints.FOLDER / name, span.sha256, like, remedy)
