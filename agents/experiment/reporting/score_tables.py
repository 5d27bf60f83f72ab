"""Reading users' tables of scores and references, from files or DataFrames."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from shoal.agents.experiment import parsing, tables
from shoal.agents.experiment.tables import Part, Row, fold
from shoal.blocks.errors import InputError, did_you_mean

RUN = ["algorithm", "task", "seed"]
BLANK_SCORES = ("refuse", "skip", "diverged")
_NAMES = (*RUN, "step", "score", "low", "high")
_BLANKS = {"", "na", "n/a", "#n/a", "none", "null", "-", "--", "\u2013", "\u2014"}
_STATISTIC = (
    r"mean|average|avg|median|iqm|std|stdev|stddev|std\W*(dev|err(or)?)|sd|se|sem|ci"
    r"|standard (deviation|error)|optimality gap|superhuman"
)
# A wide table's "DQN mean" holds scores, but "Mean", "DQN std" and "Notes" do not.
_SUMMARY_COLUMN = re.compile(
    rf"({_STATISTIC}|notes?|remarks?|comments?)\.?|.*[\W_](std|stdev|sd|se|sem|ci)\W*",
    re.IGNORECASE,
)
# Labels such as "Mean", "std.", "Median HNS" and "#Superhuman", but not the task "mean-field".
_SUMMARY = re.compile(
    rf"(.*[\s#_])?({_STATISTIC})\.?([\s(\u00b1/:].*)?|min|max|sum|total|count|var(iance)?|\d\d%",
    re.IGNORECASE,
)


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
    numbered = runs["seed"].str.contains(r"\d")
    among = numbered.groupby([runs["algorithm"], runs["task"]]).transform("any")
    for run in runs[among & ~numbered].itertuples():
        raise InputError(
            f"{run.where} has the seed {run.seed!r} among numbered ones. If it is a summary of the "
            "others, delete it. If it is a run, give it a number."
        )


class Reader:
    """Reads the tables of one report."""

    def __init__(self, columns: Mapping[str, str], blank_scores: str, notes: list[str]) -> None:
        """The arguments are those of `report`. `notes` gets a sentence for what is skipped."""
        parsing.check_choice("blank_scores", blank_scores, BLANK_SCORES)
        for name in (name for name in columns if name not in _NAMES):
            hint = did_you_mean(name, _NAMES, f"Choose from: {', '.join(_NAMES)}.")
            raise InputError(f"columns takes NAME=YOUR_TITLE, and {name!r} is no NAME. {hint}")
        self._titles = {name: str(title) for name, title in columns.items()}
        self._mapped = {fold(title): name for name, title in self._titles.items()}
        if len(self._mapped) < len(columns):
            raise InputError("columns gives one title to two names.")
        self._known = {name: name for name in _NAMES} | {"game": "task"} | self._mapped
        self._blank_scores, self._notes = blank_scores, notes
        self._seen: set[str] = set()

    def has_task(self, titles: Iterable[Any]) -> bool:
        """Whether one of these titles is that of the task column."""
        return any(self._known.get(fold(str(title))) == "task" for title in titles)

    def check_columns(self) -> None:
        """Raises `InputError` if `columns` names a title that none of the tables read had."""
        for name, title in self._titles.items():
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
            yield part, [names.get(title) for title in folded]

    def _require(self, part: Part, header: list[str | None], needed: list[str]) -> None:
        for name in (name for name in needed if name not in header):
            raise InputError(
                f"{part.where} has no column {name!r}. It needs {', '.join(needed)}, and it has "
                f"{listed(filter(None, part.titles), 20)}. For a column with another title, give "
                f"--columns={name}=TITLE."
            )

    def _without_summaries(self, rows: list[Row]) -> list[Row]:
        kept = []
        skipped: dict[str, str] = {}
        for row in rows:
            labels = [row.cells.get(name, "") for name in ("seed", "task", "step")]
            if "task" not in row.cells:
                labels.append(row.cells.get("algorithm", ""))
            if label := next(filter(_SUMMARY.fullmatch, labels), None):
                skipped.setdefault(repr(label), row.where)
            else:
                kept.append(row)
        if skipped:
            self._notes.append(
                f"Rows called {listed(skipped)} are summaries and not runs, and are skipped. The "
                f"first is {next(iter(skipped.values()))}."
            )
        return kept

    def _score_columns(self, part: Part, header: list[str | None]) -> dict[str, str | None]:
        """The columns that hold scores; for a wide table, each with its algorithm."""
        others = [t for t, name in zip(part.titles, header, strict=True) if t and not name]
        if {"algorithm", "score"} & {*header} or "task" not in header or not others:
            self._require(part, header, ["algorithm", "task", "score"])
            return {"score": None}
        if summaries := [title for title in others if _SUMMARY_COLUMN.fullmatch(title)]:
            self._notes.append(f"{part.where}: the columns {listed(summaries)} are no algorithms.")
        # pandas gives this title to an index that it wrote and read again.
        return {t: t for t in others if t not in summaries and not t.startswith("Unnamed: ")}

    def _records(self, part: Part, header: list[str | None], is_file: bool) -> Iterator[tuple]:
        """For each score: its place, algorithm, task, seed, step, value and whether it is blank."""
        columns = self._score_columns(part, header)
        is_wide, advice = "score" not in columns, ""
        if is_wide:
            header = [t if t in columns else n for t, n in zip(part.titles, header, strict=True)]
            advice = (
                " With no column named algorithm or score, every other column is taken for an "
                "algorithm. For other titles, give --columns=algorithm=TITLE,score=TITLE."
            )
        header = [None if name in ("low", "high") else name for name in header]
        rows = tables.rows_of(part, header, {*columns, "step"})
        for row in () if is_file else rows:
            for name in [n for n, text in row.cells.items() if text == "nan" and n != "score"]:
                del row.cells[name]
        for row in self._without_summaries(rows):
            # A spreadsheet may have turned the seed 3 into 3.0.
            seed = re.sub(r"^(\d+)[.,]0+$", r"\1", _cell(row, "seed")) if "seed" in header else "0"
            step = row.cells.get("step", math.nan)
            step = parsing.count(f"{row.where}: step", step) if "step" in row.cells else step
            for column, algorithm in columns.items():
                blank = row.cells.get(column, "").casefold() in _BLANKS
                # In a paper's table, a gap is a task that the algorithm was not run on.
                if not (blank and is_wide and "seed" not in header):
                    run = (algorithm or _cell(row, "algorithm"), _cell(row, "task"), seed)
                    value = math.nan if blank else _number(row, column, advice)
                    yield row.where, *run, step, value, blank

    def _without_blanks(self, scores: pd.DataFrame) -> pd.DataFrame:
        """A blank score is none. But a run's last may also be a NaN, which pandas writes blank."""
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
        return scores[~scores["blank"] | as_nan]

    def scores(self, table: Any) -> pd.DataFrame:
        """A long or a wide table, as `algorithm`, `task`, `seed`, `step` and `score`."""
        is_file = isinstance(table, str | os.PathLike)
        records = [
            r for part in self._parts(table, "scores") for r in self._records(*part, is_file)
        ]
        scores = pd.DataFrame(records, columns=["where", *RUN, "step", "score", "blank"])
        if len(scores):
            stepped = scores["step"].notna().groupby(scores["algorithm"]).transform("any")
            for row in scores[stepped & scores["step"].isna()].itertuples():
                raise InputError(f"{row.where} has no step, and others of {row.algorithm} do.")
            _check_seeds(scores)
            # Loggers write a row for each metric, so a blank one may share a step with a score.
            scores = scores.sort_values("blank", kind="stable")
            scores = scores[~(scores["blank"] & scores.duplicated([*RUN, "step"]))].sort_index()
            for row in scores[scores.duplicated([*RUN, "step"])].itertuples():
                raise InputError(
                    f"{row.where} repeats {row.algorithm} on {row.task} with seed {row.seed}. Tell "
                    "runs apart by a column named seed, and a run's scores by one named step. For "
                    "other titles, give --columns=seed=TITLE,step=TITLE."
                )
            scores = self._without_blanks(scores)
        if scores.empty:
            raise InputError(f"{table if is_file else 'scores'} has no scores.")
        return scores[[*RUN, "step", "score"]].astype({"step": float, "score": float})

    def reference(self, table: Any) -> dict[str, tuple[float, float]]:
        """The `low` and `high` of each task that a table has."""
        given: dict[str, tuple[float, float]] = {}
        for part, header in self._parts(table, "reference"):
            needed = ["task", "low", "high"]
            self._require(part, header, needed)
            header = [name if name in needed else None for name in header]
            for row in tables.rows_of(part, header, ["low", "high"]):
                if _SUMMARY.fullmatch(task := _cell(row, "task")):
                    continue
                low, high = _number(row, "low"), _number(row, "high")
                if not (math.isfinite(high - low) and low != high):
                    raise InputError(f"{row.where}: low and high must be finite, and must differ.")
                if low > high:
                    raise InputError(
                        f"{row.where}: low = {low:g} is above high = {high:g}, which would put the "
                        f"worst on {task} first. Swap them. If the scores are costs, negate both "
                        "them and the reference."
                    )
                if given.setdefault(task, (low, high)) != (low, high):
                    raise InputError(f"{row.where} gives {task} a second, different low and high.")
        return given
