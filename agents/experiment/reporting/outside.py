"""Reading outside scores and references: long and wide tables, and rliable's arrays."""

import collections
import json
import math
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shoal.agents.experiment.common import parsing, tables
from shoal.agents.experiment.common.tables import Part, Row, fold
from shoal.agents.experiment.reporting import atari
from shoal.agents.experiment.reporting.labels import RUN, find_task, listed
from shoal.agents.experiment.reporting.options import ReportOptions
from shoal.blocks.errors import InputError, did_you_mean

# An array's column that has no name gets this one, and its number.
UNNAMED = "column "
_COLUMNS = (*RUN, "step", "score", "low", "high")
_RECORD = ["where", *RUN, "step", "score", "blank", "ignored"]
_BLANKS = {"", "na", "n/a", "#n/a", "none", "null", "-", "--", "\u2013", "\u2014"}
_WIDE_ADVICE = (
    " With no column named algorithm or score, every other column is taken for an algorithm. Say "
    "which are, with --columns=algorithms=TITLE,TITLE; or what the others are, as in "
    "--columns=algorithm=TITLE,score=TITLE,step=TITLE."
)
# Patterns of the labels that name no run, task or algorithm.
_STATISTIC = (
    "mean|average|avg|median|iqm|geomean|std|stdev|stddev|stderr|deviation|overall|total"
    "|optimality|superhuman|games|tasks"
)
# A task or an algorithm may well be called Sum, Count or SE, but no seed is.
_SEED_STATISTIC = f"{_STATISTIC}|min|max|sum|count|var|variance|sd|se|sem|ci|best|worst|error|all"
_QUALIFIER = (
    "standard|dev|err|error|gap|hns|human|normali[sz]ed|scores?|returns?|atari|all|of|over"
    "|across|and|n|seeds|runs"
)
_REMARK = r"(.*_)?\(?(std(_?(dev|err(or)?))?|stdev)\W*|notes?|remarks?|comments?"
_MEASURE = (
    r"(.*[_/])?(returns?|rewards?|scores?|length|len|time|loss|rate|episodes?|epochs?|iterations?)"
    r"|(time|env|global|total|num|training)?_?(steps?|frames?)|(seed|run|trial)s?_?\d*|s\d+"
    r"|(wall|run)_?(time|clock)|min|max|best|diff|n|sd|se|sem|ci|var|value|success|fps|lr|id|index"
)
_SUFFIX = r"_\(?(mean|avg|median|min|max|n|count|var|err|error|sd|se|sem|ci\d*)\)?$"
_DOMAIN = r"(domain|suite|benchmark|env|environment|game|level|map|scenario)(_.*)?"

Header = list[str | None]


def _is_summary(label: str, among_seeds: bool = False) -> bool:
    """Whether a label is like "std" or "Median HNS", and unlike "Median Filter"."""
    statistic = _SEED_STATISTIC if among_seeds else _STATISTIC
    words = re.findall(r"[^\W\d_]+", label.casefold())
    if not any(re.fullmatch(statistic, word) for word in words):
        return among_seeds and bool(re.fullmatch(r"\d\d%", label))
    return all(re.fullmatch(f"{statistic}|{_QUALIFIER}", word) for word in words)


def _guess_algorithms(titles: list[str], where: str) -> list[str]:
    """Drops titles like "DQN std" and "Notes". Refuses "return", or "DQN max" beside "DQN"."""
    kept = [t for t in titles if not (_is_summary(t) or re.fullmatch(_REMARK, fold(t)))]
    stems = [re.sub(_SUFFIX, "", fold(title)) for title in kept]
    doubtful = [
        title
        for title, stem in zip(kept, stems, strict=True)
        if re.fullmatch(_MEASURE, stem) or (stem != fold(title) and stems.count(stem) > 1)
    ]
    if doubtful or not kept:
        named = listed(doubtful or titles)
        raise InputError(f"{where}: the columns {named} may be no algorithms.{_WIDE_ADVICE}")
    return kept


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
    return ":".join(filter(None, (row.cells.get("domain"), _cell(row, "task"))))


def _require(part: Part, header: Header, needed: list[str]) -> None:
    for name in (name for name in needed if name not in header):
        raise InputError(
            f"{part.where} has no column {name!r}. It needs {', '.join(needed)}, and it has "
            f"{listed(filter(None, part.titles), 20)}. For a column with another title, give "
            f"--columns={name}=TITLE."
        )


def _low_and_high(row: Row, *repeats: Row) -> tuple[float, float]:
    low, high = _number(row, "low"), _number(row, "high")
    if not (math.isfinite(high - low) and low != high):
        raise InputError(f"{row.where}: low and high must be finite, and must differ.")
    if low > high:
        raise InputError(
            f"{row.where}: low = {low:g} is above high = {high:g}, which would put the worst on "
            f"{_task(row)} first. Swap them. If the scores are costs, negate both them and the "
            "reference."
        )
    for other in (r for r in repeats if (_number(r, "low"), _number(r, "high")) != (low, high)):
        raise InputError(f"{other.where} gives {_task(row)} a second, different low and high.")
    return low, high


def _frame_as_text(table: Any, name: str) -> Part:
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
    rows = frame.itertuples(index=False)
    texts = (["" if v is None or v is pd.NA else parsing.text(v).strip() for v in r] for r in rows)
    return Part(name, [*map(str, frame)], [(f"{name}, row {i}", r) for i, r in enumerate(texts)])


def _read_npz(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Returns the arrays of `np.savez` or of a report's scores.npz, and any names of tasks."""
    try:
        with np.load(path.expanduser()) as file:
            arrays = dict(file)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read as arrays: {error}.") from None
    tasks, reported = [*map(str, np.ravel(arrays.pop("tasks", ())))], {}
    for name in (key.removeprefix("tasks/") for key in arrays if key.startswith("tasks/")):
        final = arrays.get(f"final/{name}", np.empty((0, 0)))
        diverged = arrays.get(f"diverged/{name}", np.zeros(final.shape, bool))
        columns = zip(arrays[f"tasks/{name}"], final.T, diverged.T, strict=False)
        reported[name] = {str(t): np.where(d, np.nan, x)[~np.isnan(x)] for t, x, d in columns}
    return reported or arrays, tasks


def _read_json(path: Path, notes: list[str]) -> dict[str, Any]:
    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in collections.Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"the key {key!r} comes {count} times in one object.")
        return dict(pairs)

    text = tables.read_text(path)
    try:
        data = json.loads(text, object_pairs_hook=refuse_repeats)
    except ValueError as error:
        raise InputError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} must hold an object, whose keys are algorithms or tasks.")
    items = (x for value in data.values() for x in (value if isinstance(value, list) else [value]))
    if any(isinstance(item, list | dict) for item in items):
        return data
    notes.append(f"{path} is read as one algorithm, {path.stem}, with a list for each task.")
    return {path.stem: data}


def _masked(value: Any, where: str) -> np.ndarray:
    """Returns an array of floats, in which None and JSON's null are masked."""
    try:
        return np.ma.array(np.asarray(value, float), mask=np.asarray(value) == np.array(None))
    except (TypeError, ValueError):
        raise InputError(f"{where} is not an array of numbers.") from None


def _by_task(value: Any, tasks: Sequence[str], where: str) -> list[tuple[str, np.ndarray]]:
    """Splits an array [runs, tasks] or [runs, tasks, frames], or a dict, into final scores."""
    if isinstance(value, Mapping | pd.DataFrame):
        lists = [(str(task), _masked(runs, f"{where} on {task}")) for task, runs in value.items()]
        for task in (task for task, runs in lists if runs.ndim > 1):
            raise InputError(f"{where} on {task} must be a list, with a score for each run.")
        return lists
    array = _masked(value, f"{where}, which has no column named task beside it,")
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(
            f"{where} has the shape {array.shape}. Give an array [runs, tasks], or a table with "
            "the columns algorithm, task, seed and score."
        )
    if tasks and len(tasks) != array.shape[1]:
        raise InputError(f"{where} has {array.shape[1]} columns, for {len(tasks)} names of tasks.")
    final = array if array.ndim == 2 else array[..., -1]
    return [(tasks[i] if tasks else f"{UNNAMED}{i}", runs) for i, runs in enumerate(final.T)]


class Reader:
    """Reads the outside scores and the reference of one report, and notes what it skips."""

    def __init__(self, options: ReportOptions, notes: list[str]) -> None:
        columns, choices = dict(options.columns or {}), (*_COLUMNS, "domain", "algorithms")
        for name in (name for name in columns if name not in choices):
            hint = did_you_mean(name, choices, f"Choose from: {', '.join(choices)}.")
            raise InputError(f"columns takes NAME=YOUR_TITLE, and {name!r} is no NAME. {hint}")
        chosen = columns.pop("algorithms", ())
        chosen = chosen.split(",") if isinstance(chosen, str) else chosen
        self._algorithms = {fold(str(title)) for title in chosen}
        self._wanted = [*columns.items(), *(("algorithms", title) for title in chosen)]
        if len(mapped := {fold(str(t)): name for name, t in columns.items()}) < len(columns):
            raise InputError("columns gives one title to two names.")
        # Our name for each title. Of two titles for one name, a table's header takes the later.
        usual = {"game": "task"} | {name: name for name in _COLUMNS}
        self._known = {title: name for title, name in usual.items() if title not in mapped} | mapped
        self._options, self._notes = options, notes
        self._seen: set[str] = set()
        self._summaries: dict[str, str] = {}

    def _has_task(self, titles: Iterable[Any]) -> bool:
        return any(self._known.get(fold(str(title))) == "task" for title in titles)

    def _parts(self, table: Any, name: str) -> Iterator[tuple[Part, Header]]:
        """Yields each part of a table, with our name for each of its columns that has one."""
        is_file = isinstance(table, str | os.PathLike)
        parts = tables.parts(table, self._known, self._has_task) if is_file else None
        for part in parts or [_frame_as_text(table, name)]:
            folded = [fold(title) for title in part.titles]
            self._seen.update(folded)
            titles = {name: title for title, name in self._known.items() if title in folded}
            header = [self._known[title] if title in titles.values() else None for title in folded]
            # pandas gives an index no title, and this one when it reads it again.
            is_index = folded[0] in ("", "unnamed:_0") and not {"task", "algorithm"} & {*header}
            if is_index and not any(record[0].isdigit() for _, record in part.records):
                header[0] = "task"
            yield part, header

    def _skips(self, where: str, cells: Mapping[str, str]) -> bool:
        """Whether a row with these labels is a summary of others. If so, it is remembered."""
        for name in (name for name in (*RUN, "step") if name in cells):
            if _is_summary(cells[name], name in ("seed", "step") or "task" not in cells):
                self._summaries.setdefault(repr(cells[name]), where)
                return True
        return False

    def _wide_columns(self, part: Part, header: Header) -> list[str]:
        """Returns the titles of a wide table's algorithms. A long table has none."""
        others = [t for t, name in zip(part.titles, header, strict=True) if t and not name]
        others = [title for title in others if not title.startswith("Unnamed: ")]
        if {"algorithm", "score"} & {*header} or "task" not in header or not others:
            _require(part, header, ["algorithm", "task", "score"])
            return []
        chosen = [title for title in others if fold(title) in self._algorithms]
        chosen = chosen or _guess_algorithms(others, part.where)
        ignored = listed(title for title in others if title not in chosen)
        self._notes.append(
            f"{part.where} is read as a wide table of the algorithms {listed(chosen, 20)}."
            + (f" Ignored: {ignored}." if ignored else "")
        )
        return chosen

    def _table_records(self, part: Part, header: Header, is_file: bool) -> Iterator[tuple]:
        """Yields a `_RECORD` for each score in a part of a table."""
        wide = self._wide_columns(part, header)
        header = [t if t in wide else name for t, name in zip(part.titles, header, strict=True)]
        ignored = {title: i for i, title in enumerate(part.titles) if title and not header[i]}
        header = [None if name in ("low", "high") else name for name in header]
        rows = tables.name_cells(part, header, {*wide, "score", "step"}, whole=["step"])
        for row, (_, record) in zip(rows, part.records, strict=True):
            if not is_file:  # In a DataFrame, NaN is blank, except that as a score it has diverged.
                kept = {n: text for n, text in row.cells.items() if text != "nan" or n == "score"}
                row = Row(row.where, kept)
            if self._skips(*row):
                continue
            others = {title: record[i] for title, i in ignored.items()}
            # A spreadsheet may have turned the seed 3 into 3.0.
            seed = re.sub(r"^(\d+)[.,]0+$", r"\1", _cell(row, "seed")) if "seed" in header else "0"
            step = row.cells.get("step")
            steps = parsing.count(f"{row.where}: step", step) if step else math.nan
            for column in dict.fromkeys(wide or ["score"]):
                blank = row.cells.get(column, "").casefold() in _BLANKS
                # In a paper's table, a gap is a task that the algorithm was not run on.
                if not (blank and wide and "seed" not in header):
                    run = (column if wide else _cell(row, "algorithm"), _task(row), seed)
                    score = math.nan if blank else _number(row, column, _WIDE_ADVICE * bool(wide))
                    yield row.where, *run, steps, score, blank, others

    def _check_ignored(self, scores: pd.DataFrame) -> None:
        """Refuses or notes an ignored column of text that splits an algorithm's runs on a task."""
        for title, cells in pd.DataFrame(scores["ignored"].tolist(), scores.index).items():
            text = cells[pd.to_numeric(cells, errors="coerce").isna()].dropna()
            rows = scores.assign(text=text[text.str.contains(r"[^\W\d]") & (text != "nan")])
            is_domain = re.fullmatch(_DOMAIN, fold(str(title)))
            rows = (rows if is_domain else rows.drop_duplicates(RUN)).dropna(subset="text")
            for (algorithm, task), texts in rows.groupby(RUN[:2])["text"]:
                split = f"The runs of {algorithm} on {task} differ in the column {title}"
                if is_domain and texts.nunique() > 1:
                    raise InputError(
                        f"{split}: {listed(texts.unique())}. To make those tasks of their own, "
                        f"give --columns=domain={title}. If they are one task, delete the column."
                    )
                # A column with another value for each run only names them.
                if 1 < texts.nunique() < max(len(texts), 3):
                    self._notes.append(f"{split} ({listed(texts.unique())}), and are pooled.")
                    break

    def _read_table(self, table: Any) -> pd.DataFrame:
        is_file, parts = isinstance(table, str | os.PathLike), self._parts(table, "scores")
        records = [record for part in parts for record in self._table_records(*part, is_file)]
        if (scores := pd.DataFrame(records, columns=_RECORD)).empty:
            return scores
        has_steps = scores["step"].notna().groupby(scores["algorithm"]).transform("any")
        for row in scores[has_steps & scores["step"].isna()].itertuples():
            raise InputError(f"{row.where} has no step, and others of {row.algorithm} do.")
        runs = scores.drop_duplicates(RUN)
        numbered = runs["seed"].str.fullmatch(r"(?i)(seed|run|s)?[-_ ]?\d+")
        usual = numbered.groupby([runs["algorithm"], runs["task"]]).transform("mean") >= 0.5
        for row in runs[usual & ~numbered].itertuples():
            raise InputError(
                f"{row.where} has the seed {row.seed!r} among numbered ones. If it is a summary of "
                "the others, delete it. If it is a run, give it a number."
            )
        self._check_ignored(scores)
        # Loggers write a row for each metric, so a blank one may share a step with a score.
        repeated = scores.sort_values("blank", kind="stable").duplicated([*RUN, "step"])
        for row in scores[repeated.sort_index() & ~scores["blank"]].itertuples():
            raise InputError(
                f"{row.where} repeats {row.algorithm} on {row.task} with seed {row.seed}. Tell "
                "runs apart by a column named seed, and a run's scores by one named step. For "
                "other titles, give --columns=seed=TITLE,step=TITLE."
            )
        return scores[~repeated.sort_index()]

    def _read_arrays(self, arrays: Mapping, source: str, tasks: Sequence[str] = ()) -> pd.DataFrame:
        tasks = tasks or self._options.array_tasks
        records: list[tuple] = [
            (source, str(name), task, str(seed), math.nan, score, score is None, {})
            for name, value in arrays.items()
            for task, runs in _by_task(value, tasks, f"{name} in {source}")
            if not self._skips(f"in {source}", {"algorithm": str(name), "task": task})
            for seed, score in enumerate(runs.ravel().tolist())
        ]
        return pd.DataFrame(records, columns=_RECORD)

    def _read(self, given: Any) -> pd.DataFrame:
        source = str(given) if isinstance(given, str | os.PathLike) else "scores"
        if Path(source).suffix.casefold() == ".npz":
            arrays, tasks = _read_npz(Path(source))
            scores = self._read_arrays(arrays, source, tasks)
        elif Path(source).suffix.casefold() == ".json":
            scores = self._read_arrays(_read_json(Path(source), self._notes), source)
        elif isinstance(given, Mapping) and not self._has_task(given):
            scores = self._read_arrays(given, source)
        else:
            scores = self._read_table(given)
        scores = scores.astype({"step": float, "score": float, "blank": bool})
        # A blank score is none. But a run's last may also be a NaN, which pandas writes blank.
        by_run = scores.assign(finite=np.isfinite(scores["score"]).mask(scores["blank"]))
        by_run = by_run.sort_values("step", kind="stable").groupby(RUN)
        last = by_run.tail(1).assign(finite=by_run["finite"].transform("last"))
        unclear = last[last["blank"] & last["finite"].ne(False)]
        for run in unclear.itertuples() if self._options.blank_scores == "refuse" else ():
            raise InputError(
                f"{run.where}: the last score of {run.algorithm} on {run.task} with seed "
                f"{run.seed} is blank. Write nan if the run diverged, or delete the row if it was "
                "not scored. To settle all such, give --blank_scores=diverged or skip."
            )
        as_nan = scores.index.isin(unclear.index) & (self._options.blank_scores == "diverged")
        scores = scores.assign(end=by_run["step"].transform("max"), source=source)
        if (scores := scores[~scores["blank"] | as_nan]).empty:
            raise InputError(f"{source} has no scores.")
        return scores[[*RUN, "step", "score", "end", "source"]]

    def scores(self) -> list[pd.DataFrame]:
        """Reads each source of scores. `end` is a run's last step, even if its score is blank."""
        scores = [self._read(source) for source in self._options.scores]
        if self._summaries:
            self._notes.append(
                f"Rows called {listed(self._summaries)} are summaries and not runs, and are "
                f"skipped. The first is {next(iter(self._summaries.values()))}."
            )
        return scores

    def reference(self, tasks: Iterable[str]) -> pd.DataFrame:
        """Reads the `low` and `high` of some tasks, which normalise to 0 and 1, if given."""
        if self._options.reference is None:
            return pd.DataFrame(columns=["low", "high"], dtype=float)
        if self._options.is_atari:
            games = {task: atari.bounds(task) for task in tasks}
            return pd.DataFrame.from_dict(games, orient="index", columns=["low", "high"])
        rows, bounds = collections.defaultdict(list), {}
        for part, header in self._parts(self._options.reference, "reference"):
            _require(part, header, ["task", "low", "high"])
            header = [n if n in ("task", "low", "high", "domain") else None for n in header]
            for row in tables.name_cells(part, header, ["low", "high"]):
                rows[_task(row)].append(row)
        for task in tasks:
            if (match := find_task(task, rows)) is None:
                hint = did_you_mean(task, rows, "Add one.")
                if task.startswith(UNNAMED):
                    hint = "Name the columns by array_tasks=[...], or an array tasks in the .npz."
                raise InputError(f"The reference has no row for the task {task!r}. {hint}")
            bounds[task] = _low_and_high(*rows[match])
        return pd.DataFrame.from_dict(bounds, orient="index", columns=["low", "high"])

    def check_columns(self) -> None:
        """Raises `InputError` if `columns` names a title that none of the tables read had."""
        for name, title in ((n, str(t)) for n, t in self._wanted if fold(str(t)) not in self._seen):
            hint = did_you_mean(fold(title), self._seen, "")
            raise InputError(f"No table has the column {title!r}, for {name}. {hint}".strip())
