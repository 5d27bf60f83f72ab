"""The cores, devices and memory that this process can use."""

import contextlib
import math
import os
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.common.console import counted
from shoal.blocks.errors import InputError

MAX_DEVICES = 1024

# The rest is left to the compiler, to evaluation, and to the machine's other work.
_SHARE_OF_FREE_MEMORY = 0.8


def cores() -> int:
    """Returns how many CPU cores this process may use, within a container's quota."""
    found = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(found or 1, math.ceil(quota / period))
    return found or 1


def hardware(devices: Sequence[Any]) -> str:
    """Describes some devices and the CPU, as a paper would."""
    names = []
    with contextlib.suppress(OSError):
        names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    cpu = f"{counted(cores(), 'CPU core')} ({names[0] if names else platform.machine()})"
    is_cpu = devices[0].platform == "cpu"
    return cpu if is_cpu else f"{len(devices)} x {devices[0].device_kind} with {cpu}"


def memory_quotas(membership: str, root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """Yields the limits of a container or a scheduler, given the text of /proc/self/cgroup."""
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        path = Path(group.lstrip("/"))
        for level in (path, *path.parents) if controllers in ("", "memory") else ():
            with contextlib.suppress(OSError, ValueError):
                yield int((root / controllers / level / name).read_text())


def free_memory(devices: Sequence[Any]) -> int:
    """Returns the bytes that runs may take on these devices, or with none on the host."""
    reports = [device.memory_stats() or {} for device in devices]
    if (
        devices
        and devices[0].platform != "cpu"
        and all("bytes_limit" in stats for stats in reports)
    ):
        free = len(devices) * min(stats["bytes_limit"] - stats["bytes_in_use"] for stats in reports)
    else:
        free, used = psutil.virtual_memory().available, psutil.Process().memory_info().rss
        with contextlib.suppress(OSError):
            quotas = memory_quotas(Path("/proc/self/cgroup").read_text())
            free = min([free, *(quota - used for quota in quotas)])
    return max(int(free * _SHARE_OF_FREE_MEMORY), 1)


def has_unused_gpu(cards: Path = Path("/proc/driver/nvidia/gpus")) -> bool:
    """Whether NVIDIA's driver has a card, and JAX is on the CPU without having been told to be."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    is_chosen = jax.config.values["jax_platforms"] or is_hidden
    return jax.default_backend() == "cpu" and not is_chosen and any(cards.glob("*"))


def _count_is_set() -> bool:
    in_flags = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    return in_flags or jax.config.values["jax_num_cpu_devices"] > 0


def started_with_too_few() -> bool:
    """Whether JAX started before `split_cpu` was called, and so has one device for many cores."""
    return not _count_is_set() and cores() > 1


def split_cpu(at_least: int = 1) -> None:
    """Asks for a device for each CPU core, unless the user has chosen, or JAX has started."""
    if not _count_is_set():
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", max(at_least, cores()))


def use_devices(count: int | str | None = None) -> list[Any]:
    """Chooses the devices to run on: every accelerator, or else one for each CPU core.

    JAX fixes its devices when it starts, and importing gymnax or Jumanji starts it. `train` and
    `load` call this first. Call it yourself at the top of a script that uses JAX before them.

    Args:
      count: how many to use, in place of all.

    Returns:
      This process's devices.
    """
    count = None if count is None else parsing.count("devices", count, 1, MAX_DEVICES)
    split_cpu(count or 1)
    devices = jax.local_devices()
    if count is not None and count > len(devices):
        late = " JAX had already started with that many." if devices[0].platform == "cpu" else ""
        raise InputError(
            f"devices = {count}, but JAX has {len(devices)} of kind {devices[0].platform}.{late}"
        )
    return devices[:count]


def processes() -> int:
    """Returns how many processes train together. Asking does not start JAX."""
    return jax.process_count() if jax.distributed.is_initialized() else 1
