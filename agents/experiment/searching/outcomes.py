"""What a search found: its trials, and the re-test of the best of them."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.agents.experiment import policies, runs, summary
from shoal.agents.experiment.searching import journals

if TYPE_CHECKING:
    import pandas as pd


def _table(path: Path) -> "pd.DataFrame":
    import pandas as pd

    return pd.read_csv(path)


@dataclasses.dataclass(frozen=True, eq=False)
class Search:
    """A finished search.

    Attributes:
      path: its directory.
      settings: the winner's, with those that were set for all trials, for `train`. For `pbt` they
        are only the last of its `schedule`.
    """

    path: Path
    settings: dict[str, Any]
    _configuration: int = dataclasses.field(repr=False)
    _own_code: dict[str, Any] = dataclasses.field(repr=False)

    @property
    def trials(self) -> "pd.DataFrame":
        """trials.csv."""
        return _table(self.path / journals.TRIALS)

    @property
    def finalists(self) -> "pd.DataFrame":
        """finalists.csv, with the winner first."""
        return _table(self.path / journals.FINALISTS)

    @property
    def schedule(self) -> "pd.DataFrame | None":
        """schedule.csv, which only `pbt` has."""
        path = self.path / journals.SCHEDULE
        return _table(path) if path.exists() else None

    def policy(self) -> policies.Policy:
        """The winner's policies from the re-test, as a batch; or the one that `pbt` trained."""
        if self.schedule is not None:
            own = {name: self._own_code[name] for name in ("agent", "network")}
            return policies.load_policy(self.path / journals.POLICY, **own)
        retest = runs.load(self.path / journals.RETEST, **self._own_code)
        return retest[retest.table["configuration"] == self._configuration].policy()

    def __str__(self) -> str:
        rows, counts = self.finalists.to_dict("records"), self.trials["status"].value_counts()
        best = rows[0]
        again = f"{best['retest']:.5g} (95% interval {best['low']:.5g} to {best['high']:.5g})"
        verdict = (
            f"Trial {best['trial']} wins, with {again}.",
            f"Its flags for shoal-train are in {journals.BEST}, and its policies in "
            f"{journals.RETEST}/, in {self.path}.",
        )
        if "policy" in best:
            verdict = (
                f"Trial {best['trial']} wins: its policy returns {best['policy']:.5g} on new "
                f"episodes, and its schedule gives new seeds {again}.",
                f"The result is that policy and that schedule, and no fixed settings: see "
                f"{journals.POLICY} and {journals.SCHEDULE} in {self.path}. {journals.BEST} has "
                "only the schedule's last values.",
            )
        by = "policy" if "policy" in best else "retest"
        tied = ", ".join(str(row["trial"]) for row in rows[1:] if row[by] == best[by])
        tie = f" It ties with trial {tied}." if tied else ""
        return "\n".join(
            [
                f"Trials: {', '.join(f'{count:,} {status}' for status, count in counts.items())}.",
                "The best, trained again on new seeds and evaluated on new episodes:",
                summary.columns([*best], [[*row.values()] for row in rows]),
                "",
                f"{verdict[0]}{tie} Its score in the search, {best['score']:.5g}, is optimistic.",
                verdict[1],
            ]
        )
