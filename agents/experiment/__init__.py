"""Every side effect: planning, simulators, the run directory, trained policies and reports.

`train`, `resume` and `load` give `Runs`, which give tables and `Policy` objects. `report` turns any
number of them into statistics and figures. `search` finds settings, and `report_searches` shows
how. The binaries are thin layers over these.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shoal.agents.experiment.common.system import use_devices
from shoal.agents.experiment.config.options import Option
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.results.policies import Policy, load_policy
from shoal.agents.experiment.results.runs import Run, Runs, load
from shoal.agents.experiment.runners.distributed.cluster import use_machines
from shoal.agents.experiment.runners.metrics_log import Record
from shoal.agents.experiment.training.api import resume, train
from shoal.agents.experiment.tuning.api import search
from shoal.agents.experiment.tuning.methods import Method, Problem, Proposal, Result
from shoal.agents.experiment.tuning.objective import Objective
from shoal.agents.experiment.tuning.outcomes import Search
from shoal.agents.experiment.tuning.trials import Trial
from shoal.blocks.errors import InputError

if TYPE_CHECKING:
    from shoal.agents.experiment.reporting.api import Report, report
    from shoal.agents.experiment.reporting.options import ReportOptions
    from shoal.agents.experiment.reporting.searches import SearchReport, is_search, report_searches

__all__ = [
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
    "SearchReport",
    "Trial",
    "is_search",
    "load",
    "load_policy",
    "report",
    "report_searches",
    "resume",
    "search",
    "train",
    "use_devices",
    "use_machines",
]


def __getattr__(name: str) -> Any:
    # Reports need pandas, scipy and matplotlib, which `--help` and refusals should not wait for.
    if name in ("Report", "ReportOptions", "report"):
        return getattr(importlib.import_module(f"{__name__}.reporting.api"), name)
    if name in ("SearchReport", "is_search", "report_searches"):
        return getattr(importlib.import_module(f"{__name__}.reporting.searches"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
