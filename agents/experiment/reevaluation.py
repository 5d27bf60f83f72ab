"""Evaluating saved policies again, perhaps in an env with other parameters."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shoal.agents.experiment import configurations, planning, runtime
from shoal.agents.experiment.evaluator import Entry, Evaluator
from shoal.agents.experiment.protocol import Protocol
from shoal.agents.experiment.storage import serialization
from shoal.agents.experiment.storage.stored import Stored
from shoal.blocks import spaces, trees
from shoal.blocks.errors import InputError
from shoal.blocks.evaluation import Episodes
from shoal.blocks.types import Agent, Env, EnvSpec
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


def _envs(stored: Stored, runs: Sequence[int], settings: Mapping[str, Any]) -> list[Env]:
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


def batches(
    stored: Stored, runs: Sequence[int], step: Any, settings: Mapping[str, Any]
) -> Iterator[tuple[Agent, int, Iterator[Entry]]]:
    """For each set of runs that share a program: the agent, how many entries, and the entries."""
    members: dict[Any, list[tuple[int, Env]]] = {}
    for run, env in zip(runs, _envs(stored, runs, settings), strict=True):
        members.setdefault((stored.slots[run][0], planning.program(env)), []).append((run, env))

    def entries(group: int, template: Any, due: dict[int, list[Any]]) -> Iterator[Entry]:
        for at, alive in due.items():
            params = stored.params(group, at, template)
            for run, env in alive:
                yield Entry(run, at, trees.take(params, stored.slots[run][1]), env)

    for (group, _), batch in members.items():
        first, env = batch[0]
        steps = stored.snapshot_steps(group)
        if steps and step != "all":
            steps = [stored.find_step(first, step)]
        if steps and step is None:
            stored.warn_if_unfinished([run for run, _ in batch], steps[0])
            # A diverged run's last sound snapshot is no final policy.
            batch = [(run, env) for run, env in batch if stored.table["status"][run] != "diverged"]
        due = {at: [(r, e) for r, e in batch if not stored.diverged_by(r, at)] for at in steps}
        if count := sum(map(len, due.values())):
            blueprint = stored.blueprint(first, env.spec.observation)
            yield blueprint.agent, count, entries(group, blueprint.template, due)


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
        runtime.use_cache()
        first = next(entries)
        evaluator = Evaluator(agent, first, count, chosen, devices)
        yield from evaluator.play(itertools.chain([first], entries))
