"""Evaluating saved policies again, perhaps in an env with other parameters."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shoal.agents.experiment import compiling, configurations, engines, planning, runtime
from shoal.agents.experiment.evaluator import Entry
from shoal.agents.experiment.protocol import Protocol
from shoal.agents.experiment.storage import serialization
from shoal.agents.experiment.storage.stored import Stored
from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.evaluation import Episodes
from shoal.blocks.types import Agent, Env, EnvSpec, HostEnv
from shoal.envs import catalog as env_catalog

_DEFAULT_EPISODES = 128


def protocol(stored: Stored, **given: Any) -> Protocol:
    """The protocol that training used, except where an argument is not None."""
    saved = {name: stored.manifest[name] for name in given}
    saved["eval_episodes"] = saved["eval_episodes"] or _DEFAULT_EPISODES
    chosen = Protocol(**saved | {name: v for name, v in given.items() if v is not None})
    if not chosen.eval_episodes:
        raise InputError("eval_episodes = 0 leaves nothing to evaluate.")
    return chosen


def _shapes(spec: EnvSpec) -> dict[str, Any]:
    shapes = {name: leaf.shape for name, leaf in serialization.by_name(spec.observation).items()}
    kind = "continuous actions" if spaces.is_continuous(spec) else "choices"
    return shapes | {kind: spec.action.shape if kind != "choices" else spaces.num_values(spec)}


def _envs(stored: Stored, runs: Sequence[int], settings: Mapping[str, Any]) -> list[Env | HostEnv]:
    """Each run's env: as it was in training, and then with `settings`."""
    trained_on = stored.manifest["env"]
    own = trained_on.startswith(("import:", "python:"))
    if stored.env is None and own:
        how = f"--env={trained_on}" if trained_on.startswith("import:") else "env=..., from Python"
        raise InputError(f"This was trained on your own env, {trained_on}. Give it again: {how}.")
    recipe = env_catalog.recipe(trained_on if stored.env is None else stored.env)
    for name in settings:
        if not name.startswith(configurations.ENV):
            raise InputError(f"Only env.NAME settings can change after training, not {name!r}.")
    menu = configurations.Menu(None, recipe)
    changes = menu.values(settings)
    same = recipe.name == trained_on
    # Another env takes those of the settings that it has.
    chosen = (*stored.manifest["given"], *stored.manifest["varying"])
    carried = [name for name in chosen if same or name in menu.settings]

    envs = []
    for run in runs:
        values = stored.settings(run)
        env = recipe.make(**configurations.of_env({n: values[n] for n in carried} | changes))
        trained = _shapes(serialization.spec_from_json(stored.describe(run)["spec"]))
        if _shapes(env.spec) != trained:
            raise InputError(
                f"Run {run} was trained on {trained}; this env has {_shapes(env.spec)}."
            )
        envs.append(env)
    return envs


def _steps(stored: Stored, run: int, step: Any) -> list[int]:
    """The snapshots of a run that are to be played."""
    steps, status = stored.snapshot_steps(run), stored.statuses[run]
    # A diverged run's last sound snapshot is no final policy.
    if (step is None and status == "diverged") or (not steps and status != "ok"):
        return []
    steps = steps if step == "all" else [stored.find_step(run, step)]
    return [at for at in steps if not stored.diverged_by(run, at)]


def batches(
    stored: Stored, runs: Sequence[int], step: Any, settings: Mapping[str, Any]
) -> Iterator[tuple[Agent, int, Iterator[Entry]]]:
    """For each set of runs that share a program: the agent, how many entries, and the entries."""
    members: dict[Any, list[tuple[int, Env | HostEnv]]] = {}
    for run, env in zip(runs, _envs(stored, runs, settings), strict=True):
        members.setdefault((stored.slots[run][0], planning.program(env)), []).append((run, env))

    def entries(template: Any, due: dict[int, dict[int, Env | HostEnv]]) -> Iterator[Entry]:
        for at, alive in sorted(due.items()):
            in_order = sorted(alive)
            for run, params in zip(in_order, stored.params(in_order, at, template), strict=True):
                yield Entry(run, at, params, alive[run])

    for batch in members.values():
        due: dict[int, dict[int, Env | HostEnv]] = {}
        for run, env in batch:
            for at in _steps(stored, run, step):
                due.setdefault(at, {})[run] = env
        for at, alive in due.items() if step is None else ():
            stored.warn_if_unfinished(list(alive), at)
        if due:
            first, env = batch[0]
            blueprint = stored.blueprint(first, env)
            yield blueprint.agent, sum(map(len, due.values())), entries(blueprint.template, due)


def play(
    stored: Stored,
    runs: Sequence[int],
    step: Any,
    settings: Mapping[str, Any],
    chosen: Protocol,
    devices: Any,
) -> Iterator[tuple[Entry, Episodes]]:
    """The episodes of each run that had not diverged, at a step, at the last, or at "all"."""
    devices = runtime.use_devices(devices)
    for agent, count, entries in batches(stored, runs, step, settings):
        compiling.use_cache()
        compiling.make_room_for_programs()
        first = next(entries)
        evaluator = engines.evaluator(agent, first, count, chosen, devices)
        yield from evaluator.play(itertools.chain([first], entries))
