"""Results as text for a terminal."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shoal.agents.experiment.common import console, parsing
from shoal.agents.experiment.results.runs import Runs
from shoal.agents.experiment.storage import reader, writer

if TYPE_CHECKING:
    import pandas as pd

_MAX_ROWS = 20


def format_results(runs: Runs) -> str:
    """The configurations, ranked; then what went wrong, the speed, and where the files are."""
    ranked, table, manifest = runs.ranking, runs.table, runs.manifest
    varying, measures = manifest["varying"], ["iqm", "mean", "std", "min", "max"]
    shown = ranked.nsmallest(_MAX_ROWS, "rank").sort_index()
    rows = [
        [row["rank"] if row["seeds"] else "-"]
        + [parsing.text(row[name]) for name in varying]
        + [row[name] if row["seeds"] else "-" for name in measures]
        + [f"{row['seeds']} of {manifest['seeds']}"]
        for row in shown.to_dict("records")
    ]
    title = "Evaluation return"
    if runs.measure != "eval_return":
        title = "Training return in the last tenth of the steps (evaluation was off)"
    header = ["rank", *varying, "IQM", *measures[1:], "seeds"]
    lines = [f"{title}, over seeds:", console.format_table(header, rows)]
    if len(ranked) > _MAX_ROWS:
        lines.append(f"and {len(ranked) - _MAX_ROWS:,} more in {writer.RUNS}.")
    lines.append("")

    if len(tasks := runs.by_task()) > 1:
        lines.append(f"The env's settings make {len(tasks):,} tasks, and each is ranked alone.")
    diverged = table[table["status"] == "diverged"]
    if len(diverged):
        some = [f"run {r.run} at step {r.steps:,}" for r in diverged.head(8).itertuples()]
        lines.append(
            f"{len(diverged):,} of {console.counted(len(table), 'run')} diverged, with a "
            f"non-finite loss or weights: {', '.join(some)}{', ...' * (len(diverged) > 8)}."
        )
    if broken := ranked["diverged"].sum() - len(diverged):
        lines.append(f"{console.counted(broken, 'run')} ended with a non-finite {runs.measure}.")
    if ranked["diverged"].any():
        lines.append(
            "Each of those counts as the lowest return seen on its task. A configuration that "
            "lost over a quarter of its seeds ranks below any that lost fewer."
        )
    if unscored := len(table) - ranked["diverged"].sum() - ranked["seeds"].sum():
        lines.append(
            f"{console.counted(unscored, 'run')} had no {runs.measure}, and went unranked."
        )
    lines += reader.describe_cuts(runs.evaluations)
    timing = manifest["timing"]
    seconds = timing["train_seconds"]
    in_all = ", before and after resuming" if manifest["earlier"] else ""
    lines += [
        f"Compiled in {timing['compile_seconds']:.1f} s, trained in {seconds:.1f} s "
        f"({table['steps'].sum() / seconds:,.0f} steps/s) and evaluated in "
        f"{timing['eval_seconds']:.1f} s{in_all}.",
        f"The runs are in {runs.path}, and their learning curves in {writer.CURVES} there.",
    ]
    return "\n".join(lines)


def format_evaluation(runs: Runs, episodes: "pd.DataFrame", conditions: Mapping[str, Any]) -> str:
    """The mean return of each run in a new evaluation, with its standard error over episodes."""
    about = runs.table.set_index("run")[["seed", *runs.manifest["varying"]]]
    about = about.rename(columns=lambda name: f"trained {name}" if name in conditions else name)
    means = episodes.groupby(["run", "step"], as_index=False).agg(
        episodes=("return", "size"),
        mean=("return", lambda returns: returns.mean(skipna=False)),
        error=("return", "sem"),
        length=("length", "mean"),
    )
    if "diverged" in episodes:
        lost = episodes.groupby(["run", "step"])["diverged"].max().to_numpy(bool)
        means.loc[lost, ["error", "length"]] = math.nan
        means["diverged"] = ["yes" if one else "no" for one in lost]
    table = about.join(means.set_index("run"), how="inner").reset_index()
    header = [{"mean": "return", "error": "std error"}.get(name, name) for name in table]
    lines = [
        f"Evaluated with {parsing.label(dict(conditions))}:",
        console.format_table(header, [[*row.values()] for row in table.to_dict("records")]),
    ]
    if "diverged" in episodes:
        lines.append("A diverged run counts as the lowest return seen on its task.")
    if absent := sorted(set(about.index) - set(means["run"])):
        lines.append(f"Left out, having saved no policy: run {', '.join(map(str, absent))}.")
    return "\n".join(lines + reader.describe_cuts(episodes))
