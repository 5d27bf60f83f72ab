"""The summary that is printed when training ends."""

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.common.console import counted, format_table
from shoal.agents.experiment.results.runs import Runs, stopped_early, unfinished_steps
from shoal.agents.experiment.storage import reader, writer

_MAX_ROWS = 20


def format_results(runs: Runs) -> str:
    """Ranks the configurations, and says what went wrong, how long it took and where it is."""
    unfinished = (runs.table["status"] == "running").sum()
    trained, runs = runs.table["steps"].sum(), runs.so_far()
    ranked, table, manifest = runs.ranking, runs.table, runs.manifest
    varying, statistics = manifest["varying"], ["iqm", "mean", "std", "min", "max"]
    shown = ranked.nsmallest(_MAX_ROWS, "rank").sort_index()
    texts = {name: parsing.shortened(map(parsing.text, ranked[name])) for name in varying}
    rows = [
        [row["rank"] if row["seeds"] else "-"]
        + [texts[name][parsing.text(row[name])] for name in varying]
        + [row[name] if row["seeds"] else "-" for name in statistics]
        + [f"{row['seeds']} of {manifest['seeds']}"]
        for row in shown.to_dict("records")
    ]
    title = "Evaluation return"
    if runs.measure != "eval_return":
        title = "Training return in the last tenth of the steps (evaluation was off)"
    header = ["rank", *varying, "IQM", *statistics[1:], "seeds"]
    lines = [f"{title}, over seeds:", format_table(header, rows)]
    if len(ranked) > _MAX_ROWS:
        lines.append(f"and {len(ranked) - _MAX_ROWS:,} more in {writer.RUNS}.")
    lines.append("")

    scored_at = unfinished_steps(runs)
    is_unfinished = table["run"].isin(scored_at)
    if ends := sorted({*scored_at.values()}):
        steps = " to ".join(f"{step:,}" for step in dict.fromkeys((ends[0], ends[-1])))
        lines.append(
            f"{unfinished:,} of {counted(len(table), 'run')} did not finish. Those that had begun "
            f"are scored at step {steps} of {manifest['steps']:,}."
        )
        if table[runs.measure][is_unfinished].isna().any():
            lines.append(
                f"Some have no return that recent. To score them: shoal-evaluate {runs.path}"
            )
    early = table[table["run"].isin(stopped_early(runs))]
    if len(early):
        lines.append(
            f"{len(early):,} of {counted(len(table), 'run')} stopped early, after a median of "
            f"{early['steps'].median():,.0f} steps. The episodes that stopped a run bias its "
            "score, so evaluate again with another eval_seed."
        )
    if len(tasks := runs.by_task()) > 1:
        lines.append(f"The env's settings make {len(tasks):,} tasks, and each is ranked alone.")
    diverged = table[table["status"] == "diverged"]
    if len(diverged):
        some = [f"run {r.run} at step {r.steps:,}" for r in diverged.head(8).itertuples()]
        lines.append(
            f"{len(diverged):,} of {counted(len(table), 'run')} diverged, with a "
            f"non-finite loss or weights: {', '.join(some)}{', ...' * (len(diverged) > 8)}."
        )
    if non_finite := ranked["diverged"].sum() - len(diverged):
        lines.append(f"{counted(non_finite, 'run')} ended with a non-finite {runs.measure}.")
    if ranked["diverged"].any():
        lines.append(
            "Each of those counts as the lowest return seen on its task. A configuration that "
            "lost over a quarter of its seeds ranks below any that lost fewer."
        )
    if unscored := len(table) - ranked["diverged"].sum() - ranked["seeds"].sum():
        lines.append(f"{counted(unscored, 'run')} had no {runs.measure}, and went unranked.")
    lines += reader.describe_cuts(runs.evaluations)
    timing = manifest["timing"]
    seconds = timing["train_seconds"]
    in_all = ", before and after resuming" if manifest["earlier"] else ""
    lines += [
        f"Compiled in {timing['compile_seconds']:.1f} s, trained in {seconds:.1f} s "
        f"({trained / max(seconds, 1e-9):,.0f} steps/s) and evaluated in "
        f"{timing['eval_seconds']:.1f} s{in_all}.",
        f"The runs are in {runs.path}, and their learning curves in {writer.CURVES} there.",
    ]
    return "\n".join(lines)
