"""Every side effect: planning, the host loop, the run directory, trained policies and reports.

`train` and `load` give `Runs`, which give tables and `Policy` objects. `report` turns any number of
them into statistics and figures. The binaries are thin layers over these.
"""

from shoal.agents.experiment.callbacks import Record
from shoal.agents.experiment.policies import Policy, load_policy
from shoal.agents.experiment.runs import Run, Runs, load
from shoal.agents.experiment.runtime import use_devices
from shoal.agents.experiment.training import train
from shoal.blocks.errors import InputError

__all__ = [
    "InputError",
    "Policy",
    "Record",
    "Run",
    "Runs",
    "load",
    "load_policy",
    "train",
    "use_devices",
]
