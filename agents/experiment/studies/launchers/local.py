"""Running a study's jobs in this process. Each has all the devices, while the next compiles."""

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor

from shoal.agents.experiment.common import console, system
from shoal.agents.experiment.studies import jobs, records
from shoal.agents.experiment.studies.planning import Setup
from shoal.agents.experiment.studies.records import FINAL, STAGES, TUNING, Job, Part, Record

# So many programs wait for their jobs' final runs. Others come from the cache on the disk.
_PROGRAMS_KEPT = 24


def _expected_parts(record: Record, job: Job, stage: str) -> list[Part]:
    """Returns a stage's unfinished parts, and after tuning a likely one for the final runs.

    With that compiled too, little compiles beside the final runs, whose times are reported.
    """
    parts = record.unfinished(job, stage)
    if stage == TUNING:
        rows = records.distinct([job.untuned, job.candidates[0]])
        parts += record.parts(job, FINAL, rows)[-1:]
    return parts


def run(setup: Setup, verbose: bool) -> None:
    """Trains all tuning runs, and then all final runs. A job that fails stops no other."""
    record, trainers = setup
    for job_trainer in trainers.values():  # Measured now, because a job that trains holds memory.
        job_trainer.limit_memory(system.free_memory(job_trainer.planner.scaling.learners))
    # A job that once ended the whole process may do so again, so it waits for those not yet begun.
    order = sorted(record.jobs, key=lambda job: record.folder(job).exists())
    queue = [(job, stage) for stage in STAGES for job in order if not record.is_done(job, stage)]
    compiling: Future[None] | None = None
    with ThreadPoolExecutor(1) as thread:
        for number, (job, stage) in enumerate(queue, start=1):
            if compiling:
                compiling.exception()  # Training meets any error again, and reports it.
            elif number == 1:
                with contextlib.suppress(Exception):
                    trainers[job.folder].compile(_expected_parts(record, job, stage))
            for following, its_stage in (pair for pair in queue[number:][:1] if pair[0] != job):
                with contextlib.suppress(Exception):
                    parts = _expected_parts(record, following, its_stage)
                    compiling = thread.submit(trainers[following.folder].compile, parts)
            try:
                if verbose and record.is_done(job, TUNING) == (stage == FINAL):
                    runs = sum(part.num_runs for part in record.unfinished(job, stage))
                    console.say(
                        f"[{number}/{len(queue)}] {job}: {console.counted(runs, f'{stage} run')}"
                    )
                trainers[job.folder].train(record, job, stage, verbose)
            except Exception as error:
                if verbose:
                    console.say(f"{job} failed. {jobs.error_summary(error)}")
            if stage == FINAL or sum(len(t.programs) for t in trainers.values()) > _PROGRAMS_KEPT:
                trainers[job.folder].programs.clear()
