"""Training one job: a stage at a time, and a part at a time, through `train`'s own loop."""

import contextlib
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shoal.agents.experiment.common import console, files, outputs, system
from shoal.agents.experiment.config import sweeps, user_code
from shoal.agents.experiment.config.planning import Plan, Planner
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.config.sweeps import SettingsSchema
from shoal.agents.experiment.runners import advance, memory_plan, sources
from shoal.agents.experiment.storage import manifests
from shoal.agents.experiment.studies.records import TUNING, Job, Part, Record, Row
from shoal.agents.experiment.training import trainer
from shoal.blocks.errors import InputError

# A search of shapes has a program for each candidate. Only the first few are compiled ahead.
_COMPILED_AHEAD = 3


class JobSpec(NamedTuple):
    """What trains a job, besides its record. It holds the user's code, so no study.json has it."""

    options: dict[str, Any]  # The `RunOptions` of its final runs, with the env's settings.
    defaults: dict[str, Any]  # The agent's, as they were when the study began.


def error_summary(error: BaseException) -> str:
    """Returns the first line of an error's message, with its type unless it is bad input."""
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, InputError) else f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def saving_error(record: Record, job: Job, stage: str) -> Iterator[None]:
    """Replaces a stage's last error with any that the block raises."""
    (target := record.error_file(job, stage)).unlink(missing_ok=True)
    try:
        yield
    except Exception as error:
        text = f"{error_summary(error)}\n\n{traceback.format_exc()}"
        with contextlib.suppress(OSError):  # The disk may be full.
            target.parent.mkdir(parents=True, exist_ok=True)
            files.replace(target, text.encode(errors="replace"))
        raise


class JobTrainer:
    """Trains a job. All of its parts share their compiled programs."""

    def __init__(self, spec: JobSpec, schema: SettingsSchema | None = None) -> None:
        self.spec, self.planner = spec, Planner(RunOptions(**spec.options), schema)
        self.programs: dict[Any, Any] = {}

    def plan(self, stage: str, rows: Sequence[Row], seeds: range) -> Plan:
        """Plans some configurations. Tuning runs are evaluated once, on episodes of their own."""
        planner = self.planner.with_options(first_seed=seeds.start, seeds=len(seeds))
        if stage == TUNING:
            eval_seed = (planner.options.eval_seed + 1) % 2**32
            planner = planner.with_options(eval_every=0, eval_seed=eval_seed)
        configs = [{name: files.from_plain(value) for name, value in r.items()} for r in rows]
        choices = sweeps.choose(planner.schema, planner.options.settings, None, configs, len(seeds))
        configurations = planner.configure(choices, planner.changed_defaults(self.spec.defaults))
        planner.check_env(choices, configurations)
        return planner.plan(choices, configurations)

    def dataset_digest(self, settings: Row) -> str | None:
        """Reads and checks any dataset, for an agent with some settings."""
        plan = self.plan(TUNING, [settings], range(1))
        return (
            sources.program(plan, plan.groups[0]).dataset.sha256 if plan.options.dataset else None
        )

    def limit_memory(self, limit: int) -> None:
        """Sets the memory limit, unless the user has."""
        if not self.planner.options.memory_limit:
            self.planner = self.planner.with_options(memory_limit=limit)

    def fit(self, part: Part) -> trainer.Job:
        """Fits a new part into memory. Nothing is written."""
        return trainer.new(self.plan(part.stage, part.rows, part.seeds), None, False, self.programs)

    def compile(self, parts: Sequence[Part]) -> None:
        """Compiles what some parts will need, without training or writing anything.

        Another thread calls this, so it makes no manifest: that parses the user's code, and Python
        3.11 cannot parse in two threads at once.
        """
        sinks = advance.Sinks(console.Progress(0, False), (), {})
        for part in parts:
            plan = self.plan(part.stage, part.rows, part.seeds)
            for group in plan.groups[:_COMPILED_AHEAD]:
                program = sources.program(plan, group, self.programs)
                layout = memory_plan.lay_out_for_reuse(program, memory_plan.limit(plan))
                trainer.compile_group(layout, sinks, in_study=True)

    def _train_part(self, record: Record, job: Job, part: Part, verbose: bool) -> None:
        record.begin(job, part, system.hardware(self.planner.scaling.learners))
        path, options = record.folder(job) / part.name, self.planner.options
        if (path / manifests.NAME).exists():
            names = (*user_code.PARTS, *RunOptions.names(resumable=True))
            given = {name: v for name in names if (v := getattr(options, name)) is not None}
            work = trainer.resumed(path, given, False, self.planner.schema, self.programs)
        else:
            work = self.fit(part)
        with outputs.lock_directory(path, "", ""):
            trainer.run(work, path, None, verbose, time.monotonic())

    def train(self, record: Record, job: Job, stage: str, verbose: bool) -> None:
        """Trains what is left of a stage, as far as it is known. An error is saved, and raised."""
        with outputs.lock_directory(record.folder(job), "", ""), saving_error(record, job, stage):
            if damage := record.damage(job, stage):
                raise InputError(damage)
            if stage == TUNING or record.is_done(job, TUNING):
                for part in record.unfinished(job, stage):
                    self._train_part(record, job, part, verbose)
