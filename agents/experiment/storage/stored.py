"""Reading a run directory."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.agents.experiment import blueprints, parsing
from shoal.agents.experiment.blueprints import Blueprint
from shoal.agents.experiment.storage import directory, files, serialization
from shoal.blocks.errors import InputError
from shoal.blocks.types import Observation, PyTree

if TYPE_CHECKING:
    import pandas as pd

_NEEDED = {"agent", "env", "seeds", "settings", "varying", "configurations", "groups"}


def _restore(value: Any) -> Any:
    """A setting's value from its form in strict JSON."""
    if isinstance(value, list):
        return tuple(value)
    return float(value) if value in ("inf", "-inf", "nan") else value


def mean_returns(episodes: "pd.DataFrame") -> "pd.Series":
    """The mean return by run and step, which is NaN if any episode's is."""
    returns = episodes.astype({"return": float}).groupby(["run", "step"])["return"]
    return returns.mean().where(returns.count() == returns.size())


class Stored:
    """The files of a run directory, and the user's own code that goes with them."""

    def __init__(
        self,
        path: files.PathLike,
        agent: Any,
        env: Any,
        network: Any,
        evaluations: files.PathLike | None,
    ) -> None:
        self.path = Path(path).expanduser()
        # The user may change directory before a policy is asked for.
        self._root = self.path.absolute()
        self.agent, self.env, self.network = agent, env, network
        self.other_evaluations = evaluations
        self._blueprints: dict[int, Blueprint] = {}
        source = self.path / directory.MANIFEST
        if not source.is_file():
            what = f"has no {directory.MANIFEST}" if self.path.exists() else "does not exist"
            raise InputError(f"{self.path} is not a run directory: it {what}.")
        self.manifest = serialization.read_description(
            source.read_bytes(), _NEEDED, source, "a manifest"
        )

    def _read(self, name: files.PathLike, columns: tuple[str, ...]) -> "pd.DataFrame":
        import pandas as pd

        # Before 3.1, pandas read floats exactly only when asked. Since then, asking is deprecated.
        old = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
        exact = {"float_precision": "round_trip"} if old else {}
        try:
            table = pd.read_csv(self._root / name, **exact)
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path / name} cannot be read: {error}") from None
        if missing := [column for column in columns if column not in table]:
            raise InputError(f"{self.path / name} is damaged: it lacks {', '.join(missing)}.")
        return table

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        """runs.csv."""
        table = self._read(directory.RUNS, ("run", "seed", "status", "steps", "eval_return"))
        expected = len(self.manifest["configurations"]) * self.manifest["seeds"]
        if sorted(table["run"]) != list(range(expected)):
            raise InputError(f"{self.path / directory.RUNS} is damaged: it needs {expected} runs.")
        table = table.sort_values("run", ignore_index=True)
        # CSV cannot tell the sizes 64 from the number, or the text "NA" from a gap.
        settings = [self.settings(run) for run in range(expected)]
        for name in self.manifest["varying"]:
            values = (one[name] for one in settings)
            table[name] = [parsing.text(v) if isinstance(v, tuple) else v for v in values]
        if self.other_evaluations:
            means = mean_returns(self.evaluations)
            ends = zip(table["run"], table["steps"], strict=True)
            table["eval_return"] = [means.get(end, math.nan) for end in ends]
        return table

    @functools.cached_property
    def training(self) -> "pd.DataFrame":
        """train.csv."""
        return self._read(directory.TRAIN, directory.TRAIN_COLUMNS).sort_values(["run", "step"])

    @functools.cached_property
    def evaluations(self) -> "pd.DataFrame":
        """eval.csv."""
        table = self._read(self.other_evaluations or directory.EVAL, directory.EVAL_COLUMNS)
        return table.sort_values(["run", "step", "episode"])

    def _configuration(self, run: int) -> dict[str, Any]:
        return self.manifest["configurations"][run // self.manifest["seeds"]]

    def settings(self, run: int) -> dict[str, Any]:
        """Every setting of a run."""
        saved = self.manifest["settings"] | self._configuration(run)["settings"]
        return {name: _restore(value) for name, value in saved.items()}

    @functools.cached_property
    def slots(self) -> list[tuple[int, int]]:
        """For each run, its group, and its row in that group's snapshots."""
        filled, slots = [0] * len(self.manifest["groups"]), []
        for run in range(len(self.table)):
            group = self._configuration(run)["group"]
            slots.append((group, filled[group]))
            filled[group] += 1
        return slots

    def describe(self, run: int, step: int | None = None) -> dict[str, Any]:
        """The plain data from which a run's agent can be rebuilt, and which run and step it is."""
        names = {name: self.manifest[name] for name in ("agent", "env", "own_parts")}
        spec = self.manifest["groups"][self.slots[run][0]]["spec"]
        origin = {"run": run, "seed": int(self.table["seed"][run]), "step": step}
        return names | origin | {"settings": self.settings(run), "spec": spec}

    def blueprint(self, run: int, observation: Observation | None = None) -> Blueprint:
        """The agent of a run's group."""
        if observation is not None:
            return blueprints.rebuild(self.describe(run), self.agent, self.network, observation)
        group = self.slots[run][0]
        if group not in self._blueprints:
            built = blueprints.rebuild(self.describe(run), self.agent, self.network)
            self._blueprints[group] = dataclasses.replace(
                built, describe=lambda run, i: self.describe(run, self.snapshot_steps(group)[i])
            )
        return self._blueprints[group]

    def snapshot_steps(self, group: int) -> list[int]:
        """The steps at which a group's policies were saved."""
        return directory.snapshot_steps(self._root, group)

    def find_step(self, run: int, step: Any) -> int:
        """The step of a run's snapshot: the given one if there is such, or by default the last."""
        saved = self.snapshot_steps(self.slots[run][0])
        if not saved:
            status = self.table["status"][run]
            raise InputError(f"Run {run} of {self.path} has no saved policy. Its status: {status}.")
        wanted = saved[-1] if step is None else parsing.count("step", step)
        if wanted not in saved:
            nearest = sorted(sorted(saved, key=lambda known: abs(known - wanted))[:4])
            raise InputError(
                f"Run {run} has no snapshot at step {wanted}. The nearest are at "
                f"{', '.join(map(str, nearest))}."
            )
        return wanted

    def warn_if_unfinished(self, runs: Sequence[int], step: int) -> None:
        """Warns that the last snapshot of runs that were stopped is not a final policy."""
        if stopped := [run for run in runs if self.table["status"][run] == "running"]:
            warnings.warn(
                f"Runs {stopped} did not finish. Their last snapshot is from step {step:,}.",
                stacklevel=3,
            )

    def diverged_by(self, run: int, step: int) -> bool:
        """Whether a run's weights had gone non-finite by a step."""
        return self.table["status"][run] == "diverged" and self.table["steps"][run] <= step

    def params(self, group: int, step: int, template: PyTree) -> PyTree:
        """The policy params of all of a group's runs."""
        return directory.read_snapshot(self._root, group, step, template)
