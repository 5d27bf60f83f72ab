"""Warm starts: which arrays of a new run's state come from a saved run or policy, its parent."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from shoal.agents.experiment.common import files, parsing, pytrees
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.config.planning import Group, Plan
from shoal.agents.experiment.storage import checkpoints, env_specs, manifests, policy_files
from shoal.agents.experiment.storage.reader import Reader
from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.loops import RunState
from shoal.blocks.settings.common import NETWORK_SETTINGS
from shoal.blocks.types import EnvSpec

# The fields of an agent's state that start afresh: replay, the optimiser, and sums over episodes.
_FRESH = {"buffer", "opt_state", "running"}
# Under other values of these, weights of the same shapes would mean something else.
_MEANING = (
    *NETWORK_SETTINGS,
    *("memory", "memory_size", "memory_layers", "memory_window"),
    *("normalize_observations", "normalize_rewards", "squash_actions", "rescale_values"),
    *("head", "dueling", "noisy", "num_atoms", "num_quantiles", "min_value", "max_value"),
    *("critic_quantiles", "critic_atoms"),
)


class Parent(NamedTuple):
    """A saved policy's description, and its params and any of its agent's state by name.

    Each is read once, so that later waves start alike whatever has become of the files.
    """

    description: Mapping[str, Any]
    policy: Arrays
    state: Arrays


def _of_run(reader: Reader, run: int, checked: set[str]) -> Parent:
    if reader.statuses[run] == "diverged":
        raise InputError(f"Run {run} of {reader.path} diverged, so no run can start from it.")
    step, row = reader.find_step(run, None), reader.row(run)
    reader.warn_if_unfinished([run], step)
    (part,) = manifests.within(
        manifests.progress(reader.manifest, reader.group(run)), range(row, row + 1)
    )

    def state() -> Arrays:
        if part.step != step or part.checkpoint not in checkpoints.present(reader.path):
            return {}
        folder = reader.path / checkpoints.FOLDER / str(part.checkpoint)
        if folder.name not in checked:
            checkpoints.check_digest(folder, str(part.sha256), "Put back an intact copy.")
            checked.add(folder.name)
        (saved,) = checkpoints.read(folder, range(row, row + 1))
        kept = {name: np.array(x) for name, x in saved.items() if _is_inherited(name)}
        return {name: x[0] for name, x in kept.items()} if reader.manifest["replicas"] > 1 else kept

    return Parent(reader.describe(run, step), next(reader.params([run], step, None)), state())


def _finder(text: str) -> Callable[[int], Parent]:
    """Returns a function from a new run's seed to its parent."""
    path, numbers = Path(text), ""
    if path.is_file():
        _, description, arrays = policy_files.read_policy(path)
        return lambda seed: Parent(description, arrays, {})
    if not path.exists() and "#" in path.name:
        folder, _, numbers = text.rpartition("#")
        path = Path(folder)
    reader = Reader(path)
    last = len(reader.table) - 1
    chosen = [parsing.count("init_from's run", n, 0, last) for n in numbers.split(",") if numbers]
    table = reader.table.iloc[chosen] if chosen else reader.table
    if table["seed"].duplicated().any():
        raise InputError(
            f"{text} has several configurations, so a seed does not say which run to start from. "
            f"Name one run, or the runs of one configuration, as in {path}#0,1."
        )
    by_seed, checked = dict(zip(table["seed"], table["run"], strict=True)), set[str]()
    of_run = functools.cache(lambda run: _of_run(reader, run, checked))

    def find(seed: int) -> Parent:
        if len(by_seed) > 1 and seed not in by_seed:
            raise InputError(
                f"Each run starts from the one with its seed, and {text} has no seed {seed}. Use "
                f"its seeds, {min(by_seed)} to {max(by_seed)}, or name one parent for all, as in "
                f"{path}#{table['run'].min()}."
            )
        return of_run(int(by_seed.get(seed, table["run"].min())))

    return find


def _is_inherited(name: str) -> bool:
    return name.startswith("agent/") and not _FRESH & {*name.split("/")}


def _shapes(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(x.shape) for name, x in arrays.items()}


def _spaces(spec: EnvSpec) -> dict[str, Any]:
    shapes = _shapes(pytrees.by_name(spec.observation))
    if not spaces.is_continuous(spec):
        return shapes | {"choices": spaces.num_values(spec)}
    return shapes | {"actions": [np.float32(x).tolist() for x in spaces.bounds(spec)[:2]]}


class Parents:
    """The parents of one group's runs."""

    def __init__(self, plan: Plan, group: Group, state: RunState) -> None:
        """`state` has the shapes of one run's."""
        self._source, self._plan, self._group = str(plan.options.init_from), plan, group
        self._state, self._find = state, _finder(self._source)

    @functools.cached_property
    def _places(self) -> dict[str, list[str]]:
        """Where each of the policy's params is in the state: itself, and the copies made by `init`.

        Those that the agent computes, such as an exploration rate, are nowhere.
        """
        agent, state, scaling = self._group.agent, self._state, self._plan.scaling
        axes = [(scaling.axis_name, len(scaling.replicas))] if scaling.replicas else []
        init, made = jax.make_jaxpr(agent.init, axis_env=axes, return_shape=True)(
            state.key, state.hypers
        )
        copy = core.primitives.copy_p
        originals = {id(e.outvars[0]): id(e.invars[0]) for e in init.eqns if e.primitive is copy}
        outputs = dict(zip(pytrees.by_name({"agent": made}), init.jaxpr.outvars, strict=True))
        # Two constants, or an optimiser's zeros, may be one value without being copies.
        roots = {
            name: originals.get(id(var), id(var))
            if isinstance(var, core.Var) and _is_inherited(name)
            else name
            for name, var in outputs.items()
        }
        policy, params = jax.make_jaxpr(agent.policy, return_shape=True)(
            made, state.hypers, self._group.budget.clock(0)
        )
        sources = dict(zip(map(id, policy.jaxpr.invars), roots.values(), strict=False))
        return {
            param: [n for n, root in roots.items() if root == sources.get(id(var))]
            for param, var in zip(pytrees.by_name(params), policy.jaxpr.outvars, strict=True)
        }

    def _check(self, parent: Parent) -> None:
        saved, now = env_specs.spec_from_json(parent.description["spec"]), self._group.env.spec
        if _spaces(saved) != _spaces(now):
            raise InputError(
                f"{self._source} was trained on {_spaces(saved)}; this env has {_spaces(now)}."
            )
        theirs = parent.description["settings"]
        ours = self._plan.configuration(self._group.runs[0]).values
        is_own = "network" in (*parent.description["own_parts"], *self._plan.own_parts)
        names = [
            n
            for n in _MEANING
            if n in theirs and n in ours and not (is_own and n in NETWORK_SETTINGS)
        ]
        in_use = (
            n for n in names if self._plan.uses(self._group.runs[0] // self._plan.options.seeds, n)
        )
        if changed := [n for n in in_use if files.plain(ours[n]) != files.plain(theirs[n])]:
            flags = (f"--set={n}={parsing.text(files.from_plain(theirs[n]))}" for n in changed)
            raise InputError(
                f"{self._source} has another network than these runs would. Give {' '.join(flags)}."
            )

    def inherited(self, seed: int) -> tuple[Arrays, dict[str, Any]]:
        """Returns the arrays that a run starts with, by name, and its entry in the manifest."""
        self._check(parent := self._find(seed))
        policy, like = parent.policy, pytrees.by_name(self._state)
        wanted = {param: like[places[0]] for param, places in self._places.items() if places}
        if "value_scale" not in policy:  # Format version 1 did not save it.
            wanted.pop("value_scale", None)
        # Another agent's policy may have other scalars beside its weights.
        spare = {param for param in policy if param in self._places or "/" not in param}
        found = {param: x for param, x in policy.items() if param in wanted or param not in spare}
        pytrees.check_shapes(found, wanted, (), Path(self._source))
        arrays, takes = parent.state, "agent"
        if _shapes(arrays) != {n: shape for n, shape in _shapes(like).items() if _is_inherited(n)}:
            arrays = {place: found[param] for param in wanted for place in self._places[param]}
            takes = "policy"
            for param in (
                p for p, x in policy.items() if p not in wanted and (x.ndim or not wanted)
            ):
                raise InputError(
                    f"This agent computes its policy's {param} from its state, so it can only "
                    "start from a run of its own that has kept its last checkpoint."
                )
        origin = {name: parent.description.get(name) for name in ("run", "seed", "step")}
        arrays = {name: x.astype(like[name].dtype) for name, x in arrays.items()}
        return arrays, origin | {"takes": takes, "sha256": pytrees.digest(arrays)}
