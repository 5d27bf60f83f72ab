"""`study`: from a design to a report. And `Study`, which is one that has been stored."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.agents.experiment.common import console, files, jax_modes, outputs, parsing
from shoal.agents.experiment.config.options import accepts, given_options
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.results.runs import Runs, load
from shoal.agents.experiment.storage import schema
from shoal.agents.experiment.studies import design, outline, planning, records
from shoal.agents.experiment.studies.design import Design, Mistakes, StudyOptions
from shoal.agents.experiment.studies.launchers import local, slurm
from shoal.agents.experiment.studies.records import FINAL, Record
from shoal.blocks.errors import InputError, did_you_mean

if TYPE_CHECKING:
    import pandas as pd

    from shoal.agents.experiment.studies.reports.api import StudyReport

_OPTIONS = StudyOptions.describe() | {name: RunOptions.describe()[name] for name in design.RUN_KEYS}
# In the study's own report: a digest of what it was made from.
_MADE_FROM = ".made-from"


class StudyError(RuntimeError):
    """Some of a study's jobs did not finish. The others did, and are in its report."""


@dataclasses.dataclass(frozen=True, eq=False)
class Study:
    """A study's directory, as it is whenever you ask. Printing it shows each job's status.

    Attributes:
      path: the directory.
    """

    path: Path

    @property
    def jobs(self) -> "pd.DataFrame":
        """Each `agent` on each `task`: its `status` with any `detail`, and its `folder`.

        `tuning` and `final` are the shares of those runs' steps that have been trained.
        """
        import pandas as pd

        return pd.DataFrame(outline.status(records.read(self.path)))

    def runs(self, name: str, task: str, answer: str | None = None, **code: Any) -> list[Runs]:
        """Opens one job's final runs, for their logs and policies.

        Args:
          name: the agent's name in the study.
          task: the task's name in the study.
          answer: "untuned", "tuned" or "shared". By default, the most tuned that the job has.
          **code: your own `agent`, `env` and `network`, as `load` takes them.

        Returns:
          The runs, by seed. There is one item, and one more for each time that seeds were added.
        """
        record = records.read(self.path)
        for kind, given in (("agent", name), ("task", task)):
            if given not in (known := [entry["name"] for entry in record.saved[f"{kind}s"]]):
                raise InputError(f"The study has no {kind} {given!r}. {did_you_mean(given, known)}")
        (job,) = (job for job in record.jobs if (job.agent, job.task) == (name, task))
        answer = answer or record.answers(job)[:2][-1]
        parsing.check_choice("answer", answer, record.answers(job))
        row = record.final_rows(job).get(answer)
        if row is None or not (found := record.runs(job, FINAL, [row])):
            raise InputError(f"The {answer} runs of {job} have not finished.")
        return [load(runs.path, **code)[runs.table["run"]] for runs in found[0]]

    def report(self, **options: Any) -> "StudyReport":
        """Compares the agents, on all final runs that have finished.

        Args:
          **options: those of `report` that change the figures, the intervals or the `reference`,
            and `out` to write it.

        Returns:
          The tables.
        """
        from shoal.agents.experiment.studies.reports import api

        return api.report(records.read(self.path), options)

    def __str__(self) -> str:
        return outline.format_status(outline.status(records.read(self.path)))


def load_study(path: files.PathLike) -> Study:
    """Opens a study's directory, also while it is running. No code that it names is imported.

    Args:
      path: the directory.

    Returns:
      The study.
    """
    return Study(records.read(Path(path).expanduser()).path)


@contextlib.contextmanager
def _planned(given: Design, path: Path, keep_runs: bool) -> Iterator[tuple[planning.Setup, Any]]:
    """Yields the checked study and what is stored, under the JAX modes that it began with."""
    mistakes = Mistakes(given.source)
    with mistakes.at("slurm"):
        slurm.check_parameters(given.options.slurm or {})
    mistakes.check()
    saved = records.read(path).saved if records.is_study(path) else {}
    if not saved:
        records.check_free(path)
    with jax_modes.using(saved.get("jax_modes", {}), all_threads=True):
        yield planning.plan(given, path, saved, keep_runs), saved


def _check_idle(path: Path) -> None:
    outputs.check_idle(path)
    if records.is_study(path) and (queue := slurm.in_queue(records.read(path))):
        ids = dict.fromkeys(number.partition("_")[0] for number, _ in queue.values())
        raise InputError(
            f"{path} has jobs in SLURM's queue. Wait, or cancel them: scancel {' '.join(ids)}"
        )


def _write_report(record: Record, verbose: bool) -> None:
    """Writes the study's report, unless it is current. The one before is moved, and kept."""
    from shoal.agents.experiment.studies.reports import api

    study = {name: record.saved[name] for name in ("options", "agents", "tasks", "jobs")}
    # Runs that were trained again have taken another time.
    runs = [runs.manifest["timing"] for _, runs in record.finished_parts()]
    digest = schema.fingerprint([study, runs, metadata.version("shoal-rl")]).encode()
    folder = record.path / records.REPORT
    report = api.report(record, {})
    if not ((folder / _MADE_FROM).exists() and (folder / _MADE_FROM).read_bytes() == digest):
        contents = api.render(report).contents | {_MADE_FROM: digest}
        if folder.exists():
            (earlier := record.path / records.EARLIER).mkdir(exist_ok=True)
            folder.rename(
                next(p for n in itertools.count(1) if not (p := earlier / str(n)).exists())
            )
        outputs.create_folder(folder, contents)
    if verbose:
        print(f"\n{report}\nThe report is {folder / 'report.html'}.", flush=True)


def finish(path: Path, verbose: bool = True) -> None:
    """Reports on what has finished. Raises `StudyError` if any job has not."""
    record = records.read(path)
    rows = outline.status(record, has_ended=True)
    left = [row for row in rows if row["status"] != "done"]
    lines = [f"{len(left)} of {console.counted(len(rows), 'job')} did not finish."]
    lines += [f"  {r['agent']} on {r['task']}: {r['status']}. {r['detail']}".rstrip() for r in left]
    try:
        _write_report(record, verbose)
    except InputError as error:
        raise StudyError("\n".join([*lines * bool(left), f"There is no report. {error}"])) from None
    if left:
        raise StudyError("\n".join([*lines, "To try them again, run the same command."]))


def _design(function: Any, file: files.PathLike | None, options: Mapping[str, Any]) -> Design:
    if not isinstance(file, str | Path | None):
        raise InputError(f"{function.__name__} takes a TOML file's path, or its keys as keywords.")
    return design.read(file, given_options(function, options))


@accepts(_OPTIONS, defaults=False)
def study(
    file: files.PathLike | None = None,
    *,
    out: files.PathLike,
    launcher: str = "local",
    keep_runs: bool = False,
    verbose: bool = True,
    **options: Any,
) -> Study:
    """Tunes some agents on some tasks, trains them on new seeds, and writes a report.

    Every job is checked before any starts. If `out` holds a study, only what it lacks is trained.

    Args:
      file: a TOML file with the study's keys.
      out: the study's directory.
      launcher: `local` trains here. `slurm` submits the jobs, and returns at once.
      keep_runs: whether to keep runs that your own code trained before you edited it.
      verbose: whether to show the plan, the progress and the results.
      **options: keys, in place of the file's. Entries are dicts, and may hold your own objects.

    Returns:
      The study.

    Raises:
      InputError: for mistakes in the study. Nothing has been written.
      StudyError: if a job failed. All others have been trained, and are in the report.
    """
    parsing.check_choice("launcher", launcher, ("local", "slurm"))
    given, path = _design(study, file, options), files.check_folder(out)
    if launcher == "slurm":
        slurm.check_available(path)
    _check_idle(path)
    with _planned(given, path, keep_runs) as (setup, saved), outputs.lock_directory(path, "", ""):
        if saved != (records.read(path).saved if records.is_study(path) else {}):
            raise InputError(f"Another process has just changed {path}. Run this again.")
        if verbose:
            print(outline.format_plan(setup.record), end="\n\n", flush=True)
        setup.record.save()
        if launcher == "slurm":
            ids = slurm.submit(setup, given.options.slurm or {}, finish)
            if verbose:
                print(f"Submitted SLURM jobs {' '.join(ids)}. The last writes the report.")
            return Study(path)
        try:
            local.run(setup, verbose)
        except BaseException:
            if verbose:
                console.say("Stopped early. To resume, run the same command.")
            raise
        finish(path, verbose)
    return Study(path)


@accepts(_OPTIONS, defaults=False)
def describe_study(
    file: files.PathLike | None = None,
    *,
    out: files.PathLike,
    keep_runs: bool = False,
    **options: Any,
) -> str:
    """Checks and plans a study, and trains and writes nothing. This is `--dry_run`.

    Args:
      file: as in `study`.
      out: as in `study`.
      keep_runs: as in `study`.
      **options: as in `study`.

    Returns:
      The plan, with the runs, steps, memory and disk that each job still needs.
    """
    given = _design(describe_study, file, options)
    with _planned(given, files.check_folder(out), keep_runs) as (setup, _):
        return f"{outline.format_plan(setup.record)}\n\n{outline.format_costs(setup, given.source)}"
