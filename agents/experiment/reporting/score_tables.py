"""Reading users' tables of scores and references, from files or DataFrames."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from shoal.agents.experiment.common import parsing, tables
from shoal.agents.experiment.common.tables import Part, Row, fold
from shoal.agents.experiment.reporting import labels
from shoal.blocks.errors import InputError, did_you_mean

RUN = ["algorithm", "task", "seed"]
BLANK_SCORES = ("refuse", "skip", "diverged")
_NAMES = (*RUN, "step", "score", "low", "high")
_BLANKS = {"", "na", "n/a", "#n/a", "none", "null", "-", "--", "\u2013", "\u2014"}
# These mean something only in `columns`, and not as a table's own titles.
_OPTIONAL = ("domain", "algorithms")
_WIDE = (
    " With no column named algorithm or score, every other column is taken for an algorithm. Say "
    "which are, with --columns=algorithms=TITLE,TITLE; or what the others are, as in "
    "--columns=algorithm=TITLE,score=TITLE,step=TITLE."
)
_OF_TASKS = re.compile(r"(domain|suite|benchmark|env|environment|game|level|map|scenario)(_.*)?")


def listed(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a sentence."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def _cell(row: Row, name: str) -> str:
    if name not in row.cells:
        raise InputError(f"{row.where} has no {name}.")
    return row.cells[name]


def _number(row: Row, name: str, advice: str = "") -> float:
    text = _cell(row, name)
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{row.where}: {name} = {text!r} is not a number.{advice}") from None


def _task(row: Row) -> str:
    task = _cell(row, "task")
    return f"{row.cells['domain']}:{task}" if "domain" in row.cells else task


def low_and_high(rows: list[Row]) -> tuple[float, float]:
    """The bounds in a reference's rows for one task."""
    row, (low, high) = rows[0], (_number(rows[0], end) for end in ("low", "high"))
    if not (math.isfinite(high - low) and low != high):
        raise InputError(f"{row.where}: low and high must be finite, and must differ.")
    if low > high:
        raise InputError(
            f"{row.where}: low = {low:g} is above high = {high:g}, which would put the worst on "
            f"{_task(row)} first. Swap them. If the scores are costs, negate both them and the "
            "reference."
        )
    for other in rows[1:]:
        if (_number(other, "low"), _number(other, "high")) != (low, high):
            raise InputError(f"{other.where} gives {_task(row)} a second, different low and high.")
    return low, high


def _of_frame(table: Any, name: str) -> Part:
    """A DataFrame as text. NaN is blank, except in the score column, where it is a divergence."""
    try:
        frame = pd.DataFrame(table)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is neither a file nor a table: {error}.") from None
    if frame.empty:
        raise InputError(f"{name} has no rows.")
    if any(level and level not in frame for level in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    elif frame.index.name is None and frame.index.inferred_type == "string":
        frame = frame.reset_index(names="", allow_duplicates=True)
    records: Any = [
        (
            f"{name}, row {i}",
            ["" if v is None or v is pd.NA else parsing.text(v).strip() for v in row],
        )
        for i, row in enumerate(frame.itertuples(index=False))
    ]
    return Part(name, [str(title) for title in frame], records)


def _check_seeds(scores: pd.DataFrame) -> None:
    """Raises `InputError` for a word among numbered seeds, which is likely a summary row."""
    runs = scores.drop_duplicates(RUN)
    numbered = runs["seed"].str.fullmatch(r"(?i)(seed|run|s)?[-_ ]?\d+")
    among = numbered.groupby([runs["algorithm"], runs["task"]]).transform("mean") >= 0.5
    for run in runs[among & ~numbered].itertuples():
        raise InputError(
            f"{run.where} has the seed {run.seed!r} among numbered ones. If it is a summary of the "
            "others, delete it. If it is a run, give it a number."
        )


class Reader:
    """Reads the tables of one report."""

    def __init__(self, columns: Mapping[str, Any], blank_scores: str, notes: list[str]) -> None:
        """The arguments are those of `report`. `notes` gets a sentence for what is skipped."""
        parsing.check_choice("blank_scores", blank_scores, BLANK_SCORES)
        choices = (*_NAMES, *_OPTIONAL)
        for name in (name for name in columns if name not in choices):
            hint = did_you_mean(name, choices, f"Choose from: {', '.join(choices)}.")
            raise InputError(f"columns takes NAME=YOUR_TITLE, and {name!r} is no NAME. {hint}")
        chosen = columns.get("algorithms", ())
        self._algorithms = [*map(str, chosen.split(",") if isinstance(chosen, str) else chosen)]
        self._titles = {name: str(title) for name, title in columns.items() if name != "algorithms"}
        self._mapped = {fold(title): name for name, title in self._titles.items()}
        if len(self._mapped) < len(self._titles):
            raise InputError("columns gives one title to two names.")
        self._known = {name: name for name in _NAMES} | {"game": "task"} | self._mapped
        self._blank_scores, self._notes = blank_scores, notes
        self._seen: set[str] = set()
        self._summaries: dict[str, str] = {}

    def has_task(self, titles: Iterable[Any]) -> bool:
        """Whether one of these titles is that of the task column."""
        return any(self._known.get(fold(str(title))) == "task" for title in titles)

    def check_columns(self) -> None:
        """Raises `InputError` if `columns` names a title that none of the tables read had."""
        for name, title in (*self._titles.items(), *(("algorithms", t) for t in self._algorithms)):
            if fold(title) not in self._seen:
                hint = did_you_mean(fold(title), self._seen, "")
                raise InputError(f"No table has the column {title!r}, for {name}. {hint}".strip())

    def _parts(self, table: Any, name: str) -> Iterator[tuple[Part, list[str | None]]]:
        """Each part of a table, with our name for each of its columns that has one."""
        is_file = isinstance(table, str | os.PathLike)
        for part in (
            tables.parts(table, self._known, self.has_task) if is_file else [_of_frame(table, name)]
        ):
            folded = [fold(title) for title in part.titles]
            self._seen.update(folded)
            # A title that the user mapped comes before our own name, and that before "game".
            best = {"task": "game"} | {
                n: n for n in _NAMES if n in folded and n not in self._mapped
            }
            best |= {name: title for title, name in self._mapped.items() if title in folded}
            names = {title: name for name, title in best.items()}
            header = [names.get(title) for title in folded]
            # pandas gives an index no title, and this one when it reads it again.
            is_index = folded[0] in ("", "unnamed:_0") and not {"task", "algorithm"} & {*header}
            if is_index and not any(record[0].isdigit() for _, record in part.records):
                header[0] = "task"
            yield part, header

    def _require(self, part: Part, header: list[str | None], needed: list[str]) -> None:
        for name in (name for name in needed if name not in header):
            raise InputError(
                f"{part.where} has no column {name!r}. It needs {', '.join(needed)}, and it has "
                f"{listed(filter(None, part.titles), 20)}. For a column with another title, give "
                f"--columns={name}=TITLE."
            )

    def is_summary(self, where: str, cells: Mapping[str, str]) -> bool:
        """Whether a row with these labels is a summary of others. If so, it is noted."""
        for name in (name for name in (*RUN, "step") if name in cells):
            if labels.is_summary(cells[name], name in ("seed", "step") or "task" not in cells):
                self._summaries.setdefault(repr(cells[name]), where)
                return True
        return False

    def note_summaries(self) -> None:
        """Says which rows were skipped."""
        if self._summaries:
            self._notes.append(
                f"Rows called {listed(self._summaries)} are summaries and not runs, and are "
                f"skipped. The first is {next(iter(self._summaries.values()))}."
            )

    def _score_columns(self, part: Part, header: list[str | None]) -> dict[str, str | None]:
        """The columns that hold scores; for a wide table, each with its algorithm."""
        others = [t for t, name in zip(part.titles, header, strict=True) if t and not name]
        others = [title for title in others if not title.startswith("Unnamed: ")]
        if {"algorithm", "score"} & {*header} or "task" not in header or not others:
            self._require(part, header, ["algorithm", "task", "score"])
            return {"score": None}
        chosen = [title for title in others if fold(title) in map(fold, self._algorithms)]
        if not chosen:
            chosen = [title for title in others if not labels.is_remark(title)]
            if doubtful := labels.doubtful(chosen) or ([] if chosen else others):
                raise InputError(
                    f"{part.where}: the columns {listed(doubtful)} may be no algorithms.{_WIDE}"
                )
        ignored = listed(title for title in others if title not in chosen)
        self._notes.append(
            f"{part.where} is read as a wide table of the algorithms {listed(chosen, 20)}."
            + (f" Ignored: {ignored}." if ignored else "")
        )
        return {title: title for title in chosen}

    def _records(self, part: Part, header: list[str | None], is_file: bool) -> Iterator[tuple]:
        """For each score: its place, run, step and value, whether it is blank, and other cells."""
        columns = self._score_columns(part, header)
        is_wide = "score" not in columns
        if is_wide:
            header = [t if t in columns else n for t, n in zip(part.titles, header, strict=True)]
        ignored = {t: i for i, t in enumerate(part.titles) if t and not header[i]}
        header = [None if name in ("low", "high") else name for name in header]
        rows = tables.rows_of(part, header, {*columns, "step"}, whole=["step"])
        for row in () if is_file else rows:
            for name in [n for n, text in row.cells.items() if text == "nan" and n != "score"]:
                del row.cells[name]
        for row, (_, record) in zip(rows, part.records, strict=True):
            if self.is_summary(*row):
                continue
            others = {title: record[i] for title, i in ignored.items()}
            # A spreadsheet may have turned the seed 3 into 3.0.
            seed = re.sub(r"^(\d+)[.,]0+$", r"\1", _cell(row, "seed")) if "seed" in header else "0"
            step = row.cells.get("step", math.nan)
            step = parsing.count(f"{row.where}: step", step) if "step" in row.cells else step
            for column, algorithm in columns.items():
                blank = row.cells.get(column, "").casefold() in _BLANKS
                # In a paper's table, a gap is a task that the algorithm was not run on.
                if not (blank and is_wide and "seed" not in header):
                    run = (algorithm or _cell(row, "algorithm"), _task(row), seed)
                    value = math.nan if blank else _number(row, column, _WIDE * is_wide)
                    yield row.where, *run, step, value, blank, others

    def _check_ignored(self, scores: pd.DataFrame) -> None:
        """Refuses or notes an ignored column of text that splits an algorithm's runs on a task."""
        for title, cells in pd.DataFrame(scores["others"].tolist(), scores.index).items():
            text = cells[pd.to_numeric(cells, errors="coerce").isna()].dropna()
            rows = scores.assign(text=text[text.str.contains(r"[^\W\d]") & (text != "nan")])
            is_task = _OF_TASKS.fullmatch(fold(str(title)))
            rows = (rows if is_task else rows.drop_duplicates(RUN)).dropna(subset="text")
            for (algorithm, task), own in rows.groupby(RUN[:2])["text"]:
                split = f"The runs of {algorithm} on {task} differ in the column {title}"
                if is_task and own.nunique() > 1:
                    raise InputError(
                        f"{split}: {listed(own.unique())}. To make those tasks of their own, give "
                        f"--columns=domain={title}. If they are one task, delete the column."
                    )
                # A column with another value for each run only names them.
                if 1 < own.nunique() < max(len(own), 3):
                    self._notes.append(f"{split} ({listed(own.unique())}), and are pooled.")
                    break

    def without_blanks(self, scores: pd.DataFrame) -> pd.DataFrame:
        """A blank score is none. But a run's last may also be a NaN, which pandas writes blank.

        Each row that is kept gets its run's last step, blank or not, as `end`.
        """
        ordered = scores.sort_values("step", kind="stable")
        last = ordered.drop_duplicates(RUN, keep="last")
        written = ordered[~ordered["blank"]].drop_duplicates(RUN, keep="last")
        lost = written[~written["score"].map(math.isfinite).astype(bool)].set_index(RUN).index
        unclear = last[last["blank"] & ~last.set_index(RUN).index.isin(lost)]
        if self._blank_scores == "refuse" and len(unclear):
            run = unclear.iloc[0]
            raise InputError(
                f"{run['where']}: the last score of {run['algorithm']} on {run['task']} with seed "
                f"{run['seed']} is blank. Write nan if the run diverged, or delete the row if it "
                "was not scored. To settle all such, give --blank_scores=diverged or skip."
            )
        as_nan = scores.index.isin(unclear.index) & (self._blank_scores == "diverged")
        scores = scores.assign(end=scores.groupby(RUN)["step"].transform("max"))
        numbers = dict.fromkeys(["step", "score", "end"], float)
        return scores.loc[~scores["blank"] | as_nan, [*RUN, *numbers]].astype(numbers)

    def scores(self, table: Any) -> pd.DataFrame:
        """A long or a wide table, as `algorithm`, `task`, `seed`, `step`, `score` and `end`."""
        is_file = isinstance(table, str | os.PathLike)
        records = [
            r for part in self._parts(table, "scores") for r in self._records(*part, is_file)
        ]
        scores = pd.DataFrame(records, columns=["where", *RUN, "step", "score", "blank", "others"])
        if len(scores):
            stepped = scores["step"].notna().groupby(scores["algorithm"]).transform("any")
            for row in scores[stepped & scores["step"].isna()].itertuples():
                raise InputError(f"{row.where} has no step, and others of {row.algorithm} do.")
            _check_seeds(scores)
            self._check_ignored(scores)
            # Loggers write a row for each metric, so a blank one may share a step with a score.
            scores = scores.sort_values("blank", kind="stable")
            scores = scores[~(scores["blank"] & scores.duplicated([*RUN, "step"]))].sort_index()
            for row in scores[scores.duplicated([*RUN, "step"])].itertuples():
                raise InputError(
                    f"{row.where} repeats {row.algorithm} on {row.task} with seed {row.seed}. Tell "
                    "runs apart by a column named seed, and a run's scores by one named step. For "
                    "other titles, give --columns=seed=TITLE,step=TITLE."
                )
            scores = self.without_blanks(scores)
        if scores.empty:
            raise InputError(f"{table if is_file else 'scores'} has no scores.")
        return scores

    def reference(self, table: Any) -> dict[str, list[Row]]:
        """The rows of each task that a table has, for `low_and_high`."""
        given: dict[str, list[Row]] = {}
        for part, header in self._parts(table, "reference"):
            needed = ["task", "low", "high"]
            self._require(part, header, needed)
            header = [name if name in (*needed, "domain") else None for name in header]
            for row in tables.rows_of(part, header, ["low", "high"]):
                given.setdefault(_task(row), []).append(row)
        return given
