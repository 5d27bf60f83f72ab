"""Connecting processes through `jax.distributed`, and leaving with no wait after a failure."""

import atexit
import faulthandler
import os
import re

import jax
import numpy as np

from shoal.agents.experiment import parsing, runtime
from shoal.blocks import parallel, replicas
from shoal.blocks.errors import InputError
from shoal.blocks.parallel import Placement

SECONDS_TO_NOTICE_A_DEATH = 20

_SECONDS_TO_LEAVE = 10
# A process that has finished waits for the others, which may have work of their own left.
_SECONDS_FOR_THE_OTHERS = 7 * 24 * 3600
_MAX_PROCESSES = 2**16
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


def use_machines(
    coordinator: str | None = None,
    num_processes: int | str | None = None,
    process_id: int | str | None = None,
    devices: int | str | None = None,
) -> int:
    """Joins the processes that are to call `train` together. Call it before JAX has started.

    In a step of SLURM's with several tasks, whatever is left out comes from SLURM. Anywhere else,
    with no arguments, it does nothing.

    Args:
      coordinator: HOST:PORT, where HOST is the machine of process 0, and the port is free there.
      num_processes: how many there are.
      process_id: this one's number, from 0.
      devices: on a CPU, how many devices this process needs at least.

    Returns:
      This process's number.
    """
    given = {"coordinator": coordinator, "num_processes": num_processes, "process_id": process_id}
    missing = [name for name, value in given.items() if value is None]
    in_slurm = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    total = None
    if num_processes is not None:
        total = parsing.count("num_processes", num_processes, 1, _MAX_PROCESSES)
    if process_id is not None:
        process_id = parsing.count("process_id", process_id, 0, (total or _MAX_PROCESSES) - 1)
    if total == 1 or (len(missing) == len(given) and not in_slurm):
        return 0
    if missing and not in_slurm:
        raise InputError(f"Several processes need {' and '.join(f'--{n}' for n in missing)} too.")
    address = re.fullmatch(r"(.+):([0-9]{1,5})", coordinator or "")
    if coordinator is not None and not (address and 0 < int(address[2]) < 2**16):
        raise InputError(f"coordinator must be HOST:PORT, such as node1:8476, not {coordinator!r}.")
    if not jax.distributed.is_initialized():
        runtime.split_cpu(parsing.count("devices", devices or 1, 1, runtime.MAX_DEVICES))
        # JAX's own handler would swallow the SIGTERM that is to save a checkpoint.
        jax.config.update("jax_enable_preemption_service", False)
        try:
            jax.distributed.initialize(
                coordinator,
                total,
                process_id,
                cluster_detection_method="slurm" if missing else "deactivate",
                heartbeat_timeout_seconds=SECONDS_TO_NOTICE_A_DEATH,
                shutdown_timeout_seconds=_SECONDS_FOR_THE_OTHERS,
                coordinator_bind_address=address[0]
                if address and address[1] in _LOOPBACK
                else None,
            )
        except (RuntimeError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"The processes could not be joined: {cause}") from None
    return jax.process_index()


def meet(placement: Placement) -> None:
    """Connects the replicas of a placement. All processes must call it at about the same time.

    Left to the first update, that would fail if one's first rollout took 30 seconds longer.
    """
    count = parallel.over_runs(lambda x, _: replicas.total(x, placement.axis_name), placement)
    jax.block_until_ready(count(placement.split(np.ones(placement.num_runs, np.float32)), ()))


def leave_soon() -> None:
    """Makes this process's exit wait only briefly for the others, which may be waiting for it."""

    def set_a_timer() -> None:
        # No thread of Python's can be started this late.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        faulthandler.dump_traceback_later(_SECONDS_TO_LEAVE, exit=True, file=nowhere)

    atexit.register(set_a_timer)
