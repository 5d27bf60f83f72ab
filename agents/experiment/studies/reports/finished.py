"""Which final runs a study's report has, while some of its jobs have not finished.

Every number over all tasks must cover the same tasks. So a job that is missing takes its agent out
of the report, or else its task, whichever leaves more.
"""

from collections.abc import Iterator, Sequence

from shoal.agents.experiment.reporting.labels import listed
from shoal.agents.experiment.results.runs import Runs
from shoal.agents.experiment.studies.records import FINAL, SHARED, Job, Record

HELD_OUT = "held_out_"


def _tasks_kept(present: set[tuple[str, str]]) -> set[str]:
    agents, tasks = ({pair[i] for pair in present} for i in range(2))
    whole_agents = [agent for agent in agents if all((agent, task) in present for task in tasks)]
    whole_tasks = {task for task in tasks if all((agent, task) in present for agent in agents)}
    return (
        tasks if len(whole_agents) * len(tasks) >= len(whole_tasks) * len(agents) else whole_tasks
    )


def _comparable(
    record: Record, jobs: Sequence[Job], notes: list[str]
) -> Iterator[tuple[str, Job, Runs]]:
    found: dict[tuple[str, str, str], list[Runs]] = {}
    present, answers = set(), record.answers(jobs[0])
    for job in jobs:
        for answer, row in record.final_rows(job).items():
            if runs := record.runs(job, FINAL, [row]):
                found[job.agent, job.task, answer] = runs[0]
        if all((job.agent, job.task, answer) in found for answer in answers if answer != SHARED):
            present.add((job.agent, job.task))
    if unfinished := [job for job in jobs if not record.is_done(job, FINAL)]:
        notes.append(f"These jobs have not finished: {listed(unfinished)}.")
    tasks, prefix = _tasks_kept(present), HELD_OUT * jobs[0].held_out
    if absent := dict.fromkeys(job.task for job in jobs if job.task not in tasks):
        notes.append(f"Left out for all agents: {listed(absent)}.")
    if not (prefix or len({job.task for job in jobs}) > 1):
        answers = answers[:2]  # With one task, the shared setting is the tuned one.
    for agent in dict.fromkeys(job.agent for job in jobs):
        own = [job for job in jobs if job.agent == agent and job.task in tasks]
        whole = [a for a in answers if all((agent, job.task, a) in found for job in own)]
        if missing := [prefix + answer for answer in answers if answer not in whole]:
            notes.append(f"{agent} is left out of: {', '.join(missing)}.")
        for answer, job in ((answer, job) for answer in whole for job in own):
            yield from ((prefix + answer, job, runs) for runs in found[agent, job.task, answer])


def final_runs(record: Record, notes: list[str]) -> Iterator[tuple[str, Job, Runs]]:
    """Yields each answer's runs, part by part. Answers on held-out tasks have `HELD_OUT` first."""
    for is_held_out in (False, True):
        if jobs := [job for job in record.jobs if job.held_out == is_held_out]:
            yield from _comparable(record, jobs, notes)
