"""Submitting a study to SLURM through submitit, and asking the queue about it.

Each agent has an array for tuning, and one for its final runs that waits for it. A last job waits
for all, and writes the report.
"""

import functools
import importlib
import json
import os
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shoal.agents.experiment.common import files, jax_modes
from shoal.agents.experiment.config import user_code
from shoal.agents.experiment.studies import records
from shoal.agents.experiment.studies.jobs import JobSpec, JobTrainer, saving_error
from shoal.agents.experiment.studies.planning import Setup
from shoal.agents.experiment.studies.records import STAGES, Job, Record
from shoal.blocks.errors import InputError, did_you_mean

_SUBMITTED, _LOG_LEVEL = "submitted.json", "SUBMITIT_LOG_LEVEL"
_DEFAULTS = {"time": 240, "job_name": "shoal-study", "stderr_to_stdout": True}
# How often a job that reaches its time limit is queued again.
_MAX_TIMEOUTS = 100
_GPUS = ("gpus_per_node", "gpus_per_task", "gres", "cpus_per_gpu", "mem_per_gpu")
_KEYS = {
    **dict.fromkeys(("time", "cpus_per_task", "array_parallelism", "signal_delay_s"), (int,)),
    **dict.fromkeys(("partition", "account", "qos", "constraint", "exclude", "nodelist"), (str,)),
    **dict.fromkeys(("job_name", "comment", "mail_type", "mail_user", "wckey"), (str,)),
    **dict.fromkeys(("mem", "mem_per_cpu", *_GPUS), (str, int)),
    **dict.fromkeys(("setup", "teardown", "srun_args"), (list,)),
    "exclusive": (bool, str),
    "additional_parameters": (dict,),
}
_FORMS = {
    int: "a whole number",
    str: "text",
    list: "a list",
    dict: "a table",
    bool: "true or false",
}


def check_parameters(parameters: Mapping[str, Any]) -> None:
    """Raises `InputError` for a key or a value that a job cannot ask for."""
    for name, value in parameters.items():
        if name not in _KEYS:
            otherwise = (
                "Put any other option of sbatch's in additional_parameters = {NAME = VALUE}."
            )
            if name in ("nodes", "ntasks_per_node"):
                otherwise = "Each job is one process."
            raise InputError(f"Unknown key {name!r}. {did_you_mean(name, _KEYS, otherwise)}")
        if type(value) not in _KEYS[name]:
            form = " or ".join(_FORMS[kind] for kind in _KEYS[name]) + " of minutes" * (
                name == "time"
            )
            raise InputError(f"{name} must be {form}, and it is {value!r}.")


def _submitit() -> Any:
    """Imports submitit. Unless told not to, that closes every logging handler of the program."""
    before = os.environ.get(_LOG_LEVEL)
    os.environ[_LOG_LEVEL] = "NOCONFIG"
    try:
        return importlib.import_module("submitit")
    except ImportError:
        raise InputError('SLURM needs submitit: pip install "shoal-rl[slurm]"') from None
    finally:
        del os.environ[_LOG_LEVEL]
        os.environ.update({} if before is None else {_LOG_LEVEL: before})


def check_available(path: Path) -> None:
    """Raises `InputError` unless jobs could be submitted from here."""
    _submitit()
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError(
            "There is no sbatch here. Run this on a login node, or leave out --launcher."
        )
    if "%" in str(path.absolute()):
        raise InputError(
            f"SLURM would read the % in {path.absolute()} as a pattern. Choose another directory."
        )


def submitted(record: Record) -> dict[str, str]:
    """Returns the id of each job that was last submitted, by FOLDER/STAGE, and the `report`'s."""
    source = record.path / records.SLURM / _SUBMITTED
    return json.loads(source.read_bytes()) if source.exists() else {}


def in_queue(record: Record) -> dict[str, tuple[str, str]]:
    """As `submitted`, only those that are still in the queue, with their states."""
    if not ((ids := submitted(record)) and shutil.which("squeue")):
        return {}
    # Ids are used again in time, so the script must be one of this study's too.
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i %T %o"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InputError(f"squeue cannot tell whether this study is running: {done.stderr.strip()}")
    folder = str((record.path / records.SLURM).resolve())
    rows = [line.split(" ", 2) for line in done.stdout.splitlines()]
    states = {row[0]: row[1] for row in rows if row[-1].startswith(folder)}
    return {key: (number, states[number]) for key, number in ids.items() if number in states}


class _Requeued:
    """A call that submitit queues again when SLURM warns that it is about to end it."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call

    def __call__(self) -> None:
        self._call()

    def checkpoint(self) -> Any:
        return _submitit().helpers.DelayedSubmission(self)


def _train(path: Path, job: Job, stage: str, spec: JobSpec) -> None:
    record = records.read(path)
    with jax_modes.using(record.saved["jax_modes"], all_threads=True):
        with saving_error(record, job, stage):
            job_trainer = JobTrainer(spec)
            planned = record.saved["known"][job.folder]
            names = (spec.options[part] for part in ("agent", "env"))
            code = user_code.digests(name for name in names if isinstance(name, str))
            changed = [name for name in code if code[name] != planned["code"][name]]
            if job_trainer.dataset_digest(job.untuned) != planned["dataset"]:
                changed.append("The dataset")
            if changed:
                raise InputError(f"{changed[0]} has changed since it was submitted. Submit again.")
        job_trainer.train(record, job, stage, verbose=True)
    if not record.is_done(job, stage):
        raise InputError(f"{job} cannot finish, because some of its agent's tuning has not.")


def submit(setup: Setup, parameters: Mapping[str, Any], finish: Callable[[Path], Any]) -> list[str]:
    """Submits what is left, and then `finish(path)`. Returns the ids of the arrays and jobs."""
    submitit, (record, trainers) = _submitit(), setup
    path, ids = record.path.resolve(), dict[str, str]()

    def send(calls: Mapping[str, Any], after: Sequence[str], asked: Mapping[str, Any]) -> str:
        executor = submitit.SlurmExecutor(path / records.SLURM, max_num_timeout=_MAX_TIMEOUTS)
        # With afterok, one job that failed would leave all later ones waiting for ever.
        dependency = {"dependency": ":".join(["afterany", *after])} if after else {}
        executor.update_parameters(**{**_DEFAULTS, **asked, **dependency})
        sent = executor.submit_array([*map(_Requeued, calls.values())])
        ids.update(zip(calls, (one.job_id for one in sent), strict=True))
        files.replace(path / records.SLURM / _SUBMITTED, files.as_json(ids))
        return sent[0].job_id.partition("_")[0]

    arrays: list[str] = []
    try:
        for agent in dict.fromkeys(job.agent for job in record.jobs):
            first = len(arrays)
            for stage in STAGES:
                left = [j for j in record.jobs if j.agent == agent and not record.is_done(j, stage)]
                calls = {}
                for job in left:
                    record.error_file(job, stage).unlink(missing_ok=True)
                    spec = trainers[job.folder].spec
                    calls[f"{job.folder}/{stage}"] = functools.partial(
                        _train, path, job, stage, spec
                    )
                arrays += [send(calls, arrays[first:], parameters)] if calls else []
        arrays.append(send({records.REPORT: functools.partial(finish, path)}, arrays, parameters))
    except BaseException as error:
        if arrays:
            subprocess.run(["scancel", *arrays], capture_output=True)
        if isinstance(error, submitit.core.utils.FailedJobError):
            raise InputError(f"SLURM refused a job, so none is queued. {error}") from None
        raise
    return arrays
