"""A study's report, from the runs that have finished."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from shoal.agents.experiment.common import console, files
from shoal.agents.experiment.reporting import api as reporting
from shoal.agents.experiment.reporting import atari, labels, outside, write
from shoal.agents.experiment.reporting.api import Report
from shoal.agents.experiment.reporting.figures import runs as run_figures
from shoal.agents.experiment.reporting.figures import style
from shoal.agents.experiment.reporting.labels import Series
from shoal.agents.experiment.reporting.options import ReportOptions
from shoal.agents.experiment.reporting.write import Files, tables
from shoal.agents.experiment.results.runs import load, measured
from shoal.agents.experiment.studies.records import SHARED, TUNED, UNTUNED, Record
from shoal.agents.experiment.studies.reports import comparisons, figures, methods, tuning
from shoal.agents.experiment.studies.reports.finished import HELD_OUT, final_runs
from shoal.blocks.errors import InputError

_TITLES = {
    TUNED: "Tuned for each task",
    SHARED: "One setting for all tasks",
    UNTUNED: "Untuned",
    HELD_OUT + SHARED: "Held-out tasks, one setting",
    HELD_OUT + UNTUNED: "Held-out tasks, untuned",
}
_GAINS = (
    (TUNED, UNTUNED),
    (SHARED, UNTUNED),
    (TUNED, SHARED),
    (HELD_OUT + SHARED, HELD_OUT + UNTUNED),
)
OPTIONS = (
    *("out", "reference", "resamples", "bootstrap_seed", "intervals"),
    *("show", "order", "colors", "width", "smooth", "formats"),
)
_TABLES = ("differences", "gains", "settings", "trials", "reference")


@dataclasses.dataclass(frozen=True, eq=False)
class StudyReport:
    """A study's results. Printing it shows each agent's IQM under each answer, and the notes.

    Each `estimate` comes with `low` and `high`, the ends of its 95% interval. An empty `task`
    means all tasks, and then scores are normalised. On one task they are raw.

    Attributes:
      answers: a `Report` for each of `tuned`, `shared` and `untuned`, and for held-out tasks
        `held_out_shared` and `held_out_untuned`, as far as the study has them.
      summary: `answer`, `algorithm`: the IQM of normalised scores, and its `runs` and `diverged`.
      differences: `answer`, `algorithm`, `other`, `task`: the first's IQM minus the other's.
      gains: `algorithm`, `answer`, `other`, `task`: its IQM under one answer minus the other.
      wall_time: `answer`, and its report's `curves` with the `seconds` that a run had trained for.
      sensitivity: `algorithm`: its tuning `score` with the best candidate on each task, and its
        `sensitivity`, which is how much of that the best single candidate loses.
      budgets: `algorithm`, `task`, `trials`: the tuning score to expect from the best of that many.
        The `estimate` is on seeds that did not choose it, and the `optimistic` one on those that
        did.
      settings: `algorithm`, `task`, `answer`: the `trial` that was chosen, and all of the final
        runs' `settings` that are not defaults.
      trials: `algorithm`, `task`, `trial`, `seed`, `score`, `settings`: every tuning run.
      reference: `task`, and the `low` and `high` that normalise it.
      methods: a paragraph with the budgets, seeds, statistics, versions and hardware.
      notes: everything irregular about the study.
    """

    summary: pd.DataFrame
    answers: dict[str, Report] = dataclasses.field(repr=False)
    differences: pd.DataFrame = dataclasses.field(repr=False)
    gains: pd.DataFrame = dataclasses.field(repr=False)
    wall_time: pd.DataFrame = dataclasses.field(repr=False)
    sensitivity: pd.DataFrame = dataclasses.field(repr=False)
    budgets: pd.DataFrame = dataclasses.field(repr=False)
    settings: pd.DataFrame = dataclasses.field(repr=False)
    trials: pd.DataFrame = dataclasses.field(repr=False)
    reference: pd.DataFrame = dataclasses.field(repr=False)
    methods: str = dataclasses.field(repr=False)
    notes: list[str]
    _style: style.Style = dataclasses.field(repr=False)
    _options: ReportOptions = dataclasses.field(repr=False)

    def __str__(self) -> str:
        rows = self._summary_cells()
        cells = [[text.replace("\n", " ") for text in row.values()] for row in rows]
        table = console.format_table(["IQM", *self.answers], cells)
        return write.with_notes(table, self.notes)

    def _summary_cells(self) -> list[dict[str, str]]:
        cells = {
            (row.algorithm, row.answer): write.counted_interval(row)
            for row in self.summary.itertuples()
        }
        return [
            {"": name}
            | {_TITLES[answer]: cells.get((name, answer), "-") for answer in self.answers}
            for name in self.summary["algorithm"].unique()
        ]

    def _draw(self) -> write.Figures:
        chosen = self._style
        rows = self.summary[self.summary["algorithm"].isin(chosen.drawn)]
        if len(rows):
            yield "answers", figures.answers(rows, _TITLES, chosen), rows
        for answer, rows in self.wall_time.groupby("answer", sort=False):
            labelled = reporting.figure_style(self.answers[answer])
            figure = run_figures.curves(rows, labelled, "Normalised score", "seconds")
            yield f"{answer}/wall_time", figure, rows
        for name, draw in (("sensitivity", figures.sensitivity), ("budgets", figures.budgets)):
            if len(rows := getattr(self, name).query("algorithm in @chosen.drawn")):
                yield name, draw(rows, chosen), rows

    def figures(self) -> dict[str, Figure]:
        """Draws the study's own figures. Each of its `answers` has more.

        Returns:
          Each matplotlib figure, under the name that its files have, such as "sensitivity".
        """
        return {name: figure for name, figure, _ in write.draw(self._draw(), self._options.width)}

    def write(self, out: files.PathLike) -> Path:
        """Writes the page, the figures and the tables, with a folder for each answer.

        Args:
          out: the directory. An earlier report in it is not overwritten.

        Returns:
          The page's path.
        """
        return write.publish(out, lambda: render(self))


def _difference_cells(rows: pd.DataFrame, names: Mapping[str, str], *keys: str) -> list[dict]:
    """Formats a row for each task, and a column for each difference."""
    cells: dict[str, dict[str, str]] = {}
    for row in rows.to_dict("records"):
        *start, first, second = (names.get(row[key], row[key]) for key in keys)
        title = ": ".join([*start, f"{first} \N{MINUS SIGN} {second}"])
        task = row["task"] or reporting.ALL_TASKS
        cells.setdefault(task, {})[title] = write.interval(row["estimate"], row["low"], row["high"])
    titles = dict.fromkeys((title for row in cells.values() for title in row), "-")
    return [{"": task} | titles | row for task, row in cells.items()]


def _transposed(cells: list[dict[str, str]]) -> list[dict[str, str]]:
    titles = [title for title in cells[0] if title] if cells else []
    return [{"": title} | {row[""]: row[title] for row in cells} for title in titles]


def render(report: StudyReport) -> Files:
    """Returns all of a report's files."""
    contents = {f"{name}.csv": files.table_as_csv(getattr(report, name)) for name in _TABLES}
    summary, short = report._summary_cells(), {a: a.replace("_", " ") for a in _TITLES}
    contents |= {
        "answers.md": tables.markdown(summary).encode(),
        "answers.tex": tables.latex(summary, has_total=False).encode(),
        "methods.txt": f"{report.methods}\n".encode(),
        "methods.tex": f"{tables.latex_text(report.methods)}\n".encode(),
    }
    by_answer = dict(iter(report.differences.groupby("answer")))
    values = {
        "report": report,
        "titles": _TITLES,
        "summary": summary,
        "tables": {answer: reporting.table_cells(part) for answer, part in report.answers.items()},
        "differences": {
            answer: _transposed(_difference_cells(rows, {}, "algorithm", "other"))
            for answer, rows in by_answer.items()
        },
        "gains": _transposed(
            _difference_cells(report.gains, short, "algorithm", "answer", "other")
        ),
    }
    parts = {answer: reporting.render(part) for answer, part in report.answers.items()}
    drawn = write.draw(report._draw(), report._options.width)
    return write.render(drawn, contents, "study.html", values, report._options.formats, parts)


def _reference(
    record: Record, all_series: list[Series], options: ReportOptions
) -> tuple[pd.DataFrame, str]:
    """Returns each task's `low` and `high`, and a sentence that says where they are from."""
    tasks = [t for t in record.saved["tasks"] if any(s.task == t["name"] for s in all_series)]
    bounds, is_atari = {t["name"]: t["bounds"] for t in tasks}, record.options["is_atari"]
    if options.reference is not None:
        is_atari = options.is_atari
        names = {task["name"]: task["env" if is_atari else "name"] for task in tasks}
        table = outside.Reader(options, []).reference(names.values())
        bounds = {task: table.loc[name].tolist() for task, name in names.items()}
    observed = [task for task, ends in bounds.items() if not ends]
    for task in observed:
        bounds[task] = comparisons.observed_bounds([s for s in all_series if s.task == task])
    origin = "the lowest and the highest evaluation of any final run there"
    if len(observed) < len(bounds):
        given = "random and human scores" if is_atari else "fixed reference scores"
        origin = given + f", or on {labels.listed(observed)} {origin}" * bool(observed)
    sentence = f"Scores are normalised so that 0 and 1 on a task are {origin}."
    table = pd.DataFrame(
        [(task, *ends) for task, ends in bounds.items()], columns=["task", "low", "high"]
    )
    return table, f"{sentence} {atari.CREDIT}" if is_atari else sentence


def _notes(reports: Mapping[str, Report]) -> Iterator[str]:
    """Yields each answer's notes. One that all have comes once."""
    owners = collections.defaultdict(list)
    for answer, part in reports.items():
        for note in part.notes:
            owners[note].append(answer)
    for note, answers in owners.items():
        yield note if len(answers) == len(reports) else f"In {', '.join(answers)}: {note}"


def report(record: Record, given: Mapping[str, Any]) -> StudyReport:
    """As `Study.report`."""
    for name in given.keys() - {*OPTIONS}:
        raise InputError(
            f"A study's report does not take {name}. It takes {', '.join(OPTIONS)}. Agents and "
            "tasks are named in the study's file, and renaming them there trains nothing."
        )
    options, notes = ReportOptions(**given), list[str]()
    write.check_free(options.out)
    by_answer: dict[str, list[Series]] = {answer: [] for answer in _TITLES}
    times: Any = collections.defaultdict(lambda: collections.defaultdict(list))
    for answer, job, runs in final_runs(record, notes):
        scored = measured(runs, record.options["measure"])
        by_answer[answer].append(labels.named(scored, job.agent, job.task))
        times[answer][job.agent, job.task].append(
            comparisons.seconds_per_run(runs, load(runs.path))
        )
    if not (all_series := [series for some in by_answer.values() for series in some]):
        raise InputError(f"Too few final runs in {record.path} have finished to compare any.")
    reference, scale = _reference(record, all_series, options)
    agents = [agent["name"] for agent in record.saved["agents"]]
    chosen = style.choose(agents, agents, [*reference["task"]], options)
    reports, curves, floors = {}, [], comparisons.floors(all_series)
    omissions = " ".join(notes)
    for answer, some in (item for item in by_answer.items() if item[1]):
        present = [name for name in chosen.drawn if any(s.name == name for s in some)]
        colors = {name: chosen.looks[name]["color"] for name in present if name in chosen.looks}
        changes = {"reference": reference, "colors": colors, "show": present * bool(options.show)}
        try:
            reports[answer] = reporting.compare(
                some, dataclasses.replace(options, **changes), [], floors
            )
        except InputError as error:
            notes.append(f"In {answer}: {error}")
            continue
        logged = {job: pd.concat(parts) for job, parts in times[answer].items()}
        rows = reports[answer].curves
        curves.append(comparisons.by_wall_time(rows, logged).assign(answer=answer))
    if not reports:
        raise InputError(" ".join(notes))
    summaries = (
        part.summary.query("metric == 'iqm' and task == ''").assign(answer=answer)
        for answer, part in reports.items()
    )
    summary = pd.concat(summaries, ignore_index=True)
    scores = tuning.normalized_scores(record)
    result = StudyReport(
        summary=summary[["answer", "algorithm", *comparisons.ENDS, "runs", "diverged"]],
        answers=reports,
        differences=comparisons.differences(reports, options),
        gains=comparisons.gains(reports, _GAINS, options),
        wall_time=pd.concat(curves, ignore_index=True),
        sensitivity=tuning.sensitivity(scores),
        budgets=tuning.budgets(scores),
        settings=tuning.settings(record),
        trials=tuning.trials(record),
        reference=reference,
        methods=f"{methods.paragraph(record, scale, options)} {omissions}".strip(),
        notes=[*notes, *_notes(reports)],
        _style=chosen,
        _options=options,
    )
    if options.out is not None:
        result.write(options.out)
    return result
