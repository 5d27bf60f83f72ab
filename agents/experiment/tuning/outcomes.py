"""What a search found: its trials, and the re-test of the best of them."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.agents.experiment.common import console
from shoal.agents.experiment.results import policies, runs
from shoal.agents.experiment.tuning import records
from shoal.agents.experiment.tuning.analysis import importances, learning_curves
from shoal.agents.experiment.tuning.methods import BASELINE

if TYPE_CHECKING:
    import pandas as pd


def _table(path: Path) -> "pd.DataFrame":
    import pandas as pd

    return pd.read_csv(path)


def _name(trial: int) -> str:
    return "the baseline" if trial == BASELINE else f"trial {trial}"


def _retest(row: dict[str, Any]) -> str:
    if math.isnan(row["low"]):
        return f"{row['retest']:.5g} (no interval)"
    return f"{row['retest']:.5g} (95% interval {row['low']:.5g} to {row['high']:.5g})"


@dataclasses.dataclass(frozen=True, eq=False)
class Search:
    """A finished search.

    Attributes:
      path: its directory.
      settings: those of best.flags: the winner's, with those that were set for all trials. For
        `pbt` they are the last of its `schedule`, or the baseline's if those did better.
      train_arguments: best.flags for Python, as in `train(**found.train_arguments, seeds=8)`. It
        has seeds and evaluation episodes that played no part in the search.
    """

    path: Path
    settings: dict[str, Any]
    train_arguments: dict[str, Any] = dataclasses.field(repr=False)
    _configuration: int = dataclasses.field(repr=False)
    _trial_of_settings: int = dataclasses.field(repr=False)

    @property
    def trials(self) -> "pd.DataFrame":
        """trials.csv."""
        return _table(self.path / records.TRIALS)

    @property
    def finalists(self) -> "pd.DataFrame":
        """finalists.csv, with the winner first. Trial -1 is the baseline: your own settings."""
        return _table(self.path / records.FINALISTS)

    @property
    def importances(self) -> "pd.DataFrame":
        """Each searched `setting`'s `importance`, highest first, if there are 8 trials or more."""
        return importances.of_search(records.read(self.path))

    @property
    def curves(self) -> "pd.DataFrame":
        """Each `trial`'s training `return` at each `step`, as a mean over its seeds."""
        return learning_curves.of_search(self.path, records.read(self.path))

    @property
    def schedule(self) -> "pd.DataFrame | None":
        """schedule.csv, which only `pbt` has."""
        path = self.path / records.SCHEDULE
        return _table(path) if path.exists() else None

    def policy(self) -> policies.Policy:
        """Loads the policy that the search found.

        Returns:
          The winner's policies from the re-test, as a batch; or for `pbt`, the best policy.
        """
        code = {name: self.train_arguments.get(name) for name in ("agent", "network")}
        if self.schedule is not None:
            return policies.load_policy(self.path / records.POLICY, **code)
        retest = runs.load(self.path / records.RETEST, env=self.train_arguments["env"], **code)
        return retest[retest.table["configuration"] == self._configuration].policy()

    def _verdict(self, rows: list[dict[str, Any]]) -> Iterator[str]:
        best, *others = rows
        is_pbt = "policy" in best
        if best["trial"] == BASELINE:
            yield f"No trial beats the baseline, which has {_retest(best)}. Keep your settings."
            return
        if is_pbt:
            yield (
                f"Trial {best['trial']} wins: its policy scores {best['policy']:.5g} on new "
                f"episodes, and with new seeds its schedule scores {_retest(best)}."
            )
        else:
            yield f"Trial {best['trial']} wins, with {_retest(best)}."
        by = "policy" if is_pbt else "retest"
        if tied := [_name(row["trial"]) for row in others if row[by] == best[by]]:
            yield f"It ties with {', '.join(tied)}."
        yield f"Its score in the search, {best['score']:.5g}, is optimistic."
        yield from (f"The baseline has {_retest(r)}." for r in others if r["trial"] == BASELINE)

    def _files(self, rows: list[dict[str, Any]]) -> str:
        if "policy" not in rows[0]:
            return (
                f"The winner's flags for shoal-train are in {records.BEST}, and its policies in "
                f"{records.RETEST}/, in {self.path}."
            )
        owner, winner = max(rows, key=lambda row: row["policy"])["trial"], rows[0]["trial"]
        flags, schedule = "the schedule's last values", "the winner's schedule"
        if winner == BASELINE:
            flags, schedule = "the baseline", "the baseline's constant values"
        if self._trial_of_settings != winner:
            flags = f"the baseline, which {flags} do not beat as fixed settings"
        return (
            f"In {self.path}, {records.POLICY} has the best policy, that of {_name(owner)}, and "
            f"{records.SCHEDULE} {schedule}. {records.BEST} has {flags}."
        )

    def __str__(self) -> str:
        rows, counts = self.finalists.to_dict("records"), self.trials["status"].value_counts()
        cells = [
            [*(row | {"trial": "baseline"} if row["trial"] == BASELINE else row).values()]
            for row in rows
        ]
        shares = ", ".join(f"{name} {x:.2f}" for name, x in self.importances.to_numpy())
        has_baseline = any(row["trial"] == BASELINE for row in rows)
        which = "The best, and your own settings as the baseline" if has_baseline else "The best"
        return "\n".join(
            [
                f"Trials: {', '.join(f'{count:,} {status}' for status, count in counts.items())}.",
                f"{which}, trained on new seeds and evaluated on new episodes:",
                console.format_table([*rows[0]], cells),
                "",
                " ".join(self._verdict(rows)),
                *([f"Importances: {shares}."] if shares else []),
                self._files(rows),
            ]
        )
