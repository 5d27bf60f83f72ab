"""Connecting processes through `jax.distributed`, and leaving with no wait after a failure."""

import atexit
import faulthandler
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from shoal.agents.experiment.common import parsing, system
from shoal.agents.experiment.config import scaling
from shoal.agents.experiment.config.options import accepts, given_options
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.blocks import parallel, replicas
from shoal.blocks.errors import InputError
from shoal.blocks.parallel import Placement

SECONDS_TO_NOTICE_A_DEATH = 20

_SECONDS_TO_LEAVE = 10
# A process that has finished waits for the others, which may have work of their own left.
_SECONDS_FOR_THE_OTHERS = 7 * 24 * 3600
_MOST = 2**16  # processes
_BIND = "JAX_COORDINATOR_BIND_ADDRESS"


def from_slurm(variables: Mapping[str, str]) -> dict[str, str]:
    """The arguments of `use_machines` for a task of SLURM's. The port is the one that JAX picks."""
    try:
        # In node[03-05,09],gpu1 the first node is node03.
        nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", variables["SLURM_STEP_NODELIST"])
        is_alone = variables.get("SLURM_STEP_NUM_NODES") == "1"
        host = "127.0.0.1" if is_alone else nodes.split(",")[0]
        port = variables.get("JAX_COORDINATOR_PORT")
        port = port or str(61440 + int(variables["SLURM_JOB_ID"]) % 4096)
        return {
            "coordinator": variables.get("JAX_COORDINATOR_ADDRESS") or f"{host}:{port}",
            "num_processes": variables["SLURM_STEP_NUM_TASKS"],
            "process_id": variables["SLURM_PROCID"],
        }
    except KeyError as error:
        raise InputError(
            f"SLURM has not set {error.args[0]}. Give --coordinator, --num_processes and "
            "--process_id."
        ) from None


def _check_can_listen(host: str) -> None:
    """Raises `InputError` if process 0 cannot listen there, or other nodes could not reach it."""
    remedy = (
        f"Give --coordinator the address of process 0's machine in the cluster, or set {_BIND} to "
        "the ADDRESS:PORT to listen on."
    )
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise InputError(f"The coordinator's host {host} is unknown: {error}. {remedy}") from None
    addresses = [str(info[4][0]) for info in found]
    if not all(ipaddress.ip_address(address).is_loopback for address in addresses):
        return
    # Many systems give the machine's own name a loopback address, such as Debian's 127.0.1.1.
    is_meant = host.strip("[]").casefold() in ("localhost", *addresses)
    if not is_meant or os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1":
        raise InputError(
            f"Here {host} is {addresses[0]}, a loopback address, which the other nodes cannot "
            f"reach. {remedy} If all processes are on this machine, use localhost:PORT."
        )


@accepts(RunOptions.describe(), defaults=False)
def use_machines(
    coordinator: str | None = None,
    num_processes: int | str | None = None,
    process_id: int | str | None = None,
    devices: int | str | None = None,
    **options: Any,
) -> int:
    """Joins the processes that are to train or search together. Call it before JAX has started.

    In a step of SLURM's with several tasks, whatever is left out comes from SLURM. Anywhere else,
    with no arguments, it does nothing.

    Args:
      coordinator: HOST:PORT, where HOST is the machine of process 0, and the port is free there.
        Process 0 listens on that address only.
      num_processes: how many there are.
      process_id: this one's number, from 0.
      devices: on a CPU, how many devices this process needs at least.
      **options: any `RunOptions` of the training to come, which may need more devices of a CPU.

    Returns:
      This process's number.
    """
    names = "coordinator", "num_processes", "process_id"
    given: dict[str, Any] = dict(zip(names, (coordinator, num_processes, process_id), strict=True))
    options = given_options(use_machines, options | {"devices": devices})
    given = {name: value for name, value in given.items() if value is not None}
    in_slurm = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    if not (given or in_slurm):
        return 0
    total = parsing.count("num_processes", given.get("num_processes", _MOST), 1, _MOST)
    parsing.count("process_id", given.get("process_id", 0), 0, total - 1)
    if total == 1:
        return 0
    local_gpu = None
    if missing := [name for name in names if name not in given]:
        if not in_slurm:
            raise InputError(
                f"Several processes need {' and '.join(f'--{n}' for n in missing)} too."
            )
        given = from_slurm(os.environ) | given
        if "JAX_LOCAL_DEVICE_IDS" not in os.environ:
            local_gpu = int(os.environ.get("SLURM_LOCALID", "0"))
    coordinator = str(given["coordinator"])
    total = parsing.count("num_processes", given["num_processes"])
    number = parsing.count("process_id", given["process_id"], 0, total - 1)
    address = re.fullmatch(r"(.+):([0-9]{1,5})", coordinator)
    if not (address and 0 < int(address[2]) < 2**16):
        raise InputError(f"coordinator must be HOST:PORT, such as node1:8476, not {coordinator!r}.")
    if not jax.distributed.is_initialized():
        if number == 0 and not os.environ.get(_BIND):
            _check_can_listen(address[1])
        # On resuming, the agent, the env and the steps are still unknown.
        planned = RunOptions.select({"agent": "", "env": "", "steps": 1} | options)
        system.split_cpu(scaling.cpu_devices_needed(planned))
        # JAX's own handler would swallow the SIGTERM that is to save a checkpoint.
        jax.config.update("jax_enable_preemption_service", False)
        try:
            jax.distributed.initialize(
                coordinator,
                total,
                number,
                local_gpu,
                cluster_detection_method="deactivate",
                heartbeat_timeout_seconds=SECONDS_TO_NOTICE_A_DEATH,
                shutdown_timeout_seconds=_SECONDS_FOR_THE_OTHERS,
                # By default JAX would listen on every interface.
                coordinator_bind_address=os.environ.get(_BIND) or coordinator,
            )
        except (RuntimeError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"The processes could not be joined: {cause}") from None
    return jax.process_index()


def connect_replicas(placement: Placement) -> None:
    """Connects the replicas of a placement. All processes must call it at about the same time.

    Left to the first update, that would fail if one's first rollout took 30 seconds longer.
    """
    count = parallel.over_runs(lambda x, _: replicas.total(x, placement.axis_name), placement)
    jax.block_until_ready(count(placement.split(np.ones(placement.num_runs, np.float32)), ()))


def limit_wait_at_exit() -> None:
    """Makes this process's exit wait only briefly for the others, which may be waiting for it."""

    def set_a_timer() -> None:
        # No thread of Python's can be started this late.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        faulthandler.dump_traceback_later(_SECONDS_TO_LEAVE, exit=True, file=nowhere)

    atexit.register(set_a_timer)
