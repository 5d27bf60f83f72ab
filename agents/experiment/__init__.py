"""Training, searching and reporting: everything that has a side effect.

`train`, `resume` and `load` return `Runs`, which have tables and `Policy` objects. `search` finds
settings. `report` and `report_searches` turn results into statistics and figures. `study` does all
three for several agents and tasks. The binaries use only these names.
BUILD.md has a map of the packages.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shoal.agents.experiment.common.outputs import write_together
from shoal.agents.experiment.common.system import use_devices
from shoal.agents.experiment.config.callbacks import Record, Stop
from shoal.agents.experiment.config.options import Effect, Option
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.config.search_options import SearchOptions
from shoal.agents.experiment.results.episodes.standalone import evaluate
from shoal.agents.experiment.results.policies import Policy, load_policy
from shoal.agents.experiment.results.runs import Run, Runs, load
from shoal.agents.experiment.runners.distributed.cluster import use_machines
from shoal.agents.experiment.storage.datasets import load_dataset
from shoal.agents.experiment.studies.api import Study, StudyError, describe_study, load_study, study
from shoal.agents.experiment.studies.design import StudyOptions
from shoal.agents.experiment.studies.records import is_study
from shoal.agents.experiment.training.api import describe_training, follow, resume, train
from shoal.agents.experiment.training.curves import plot_curves
from shoal.agents.experiment.training.help_text import describe_catalog, describe_settings
from shoal.agents.experiment.tuning.api import describe_search, search
from shoal.agents.experiment.tuning.methods import Method, Problem, Proposal, Result
from shoal.agents.experiment.tuning.objective import Objective
from shoal.agents.experiment.tuning.outcomes import Search
from shoal.agents.experiment.tuning.trials import Trial
from shoal.blocks.errors import InputError

if TYPE_CHECKING:
    from shoal.agents.experiment.reporting.api import Report, report
    from shoal.agents.experiment.reporting.options import ReportOptions
    from shoal.agents.experiment.reporting.searches import SearchReport, is_search, report_searches
    from shoal.agents.experiment.studies.reports.api import StudyReport

__all__ = [
    "Effect",
    "InputError",
    "Method",
    "Objective",
    "Option",
    "Policy",
    "Problem",
    "Proposal",
    "Record",
    "Report",
    "ReportOptions",
    "Result",
    "Run",
    "RunOptions",
    "Runs",
    "Search",
    "SearchOptions",
    "SearchReport",
    "Stop",
    "Study",
    "StudyError",
    "StudyOptions",
    "StudyReport",
    "Trial",
    "describe_catalog",
    "describe_search",
    "describe_settings",
    "describe_study",
    "describe_training",
    "evaluate",
    "follow",
    "is_search",
    "is_study",
    "load",
    "load_dataset",
    "load_policy",
    "load_study",
    "plot_curves",
    "report",
    "report_searches",
    "resume",
    "search",
    "study",
    "train",
    "use_devices",
    "use_machines",
    "write_together",
]


def __getattr__(name: str) -> Any:
    # Reports need pandas, scipy and matplotlib, which `--help` and refusals should not wait for.
    if name in ("Report", "ReportOptions", "report"):
        return getattr(importlib.import_module(f"{__name__}.reporting.api"), name)
    if name in ("SearchReport", "is_search", "report_searches"):
        return getattr(importlib.import_module(f"{__name__}.reporting.searches"), name)
    if name == "StudyReport":
        return importlib.import_module(f"{__name__}.studies.reports.api").StudyReport
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
