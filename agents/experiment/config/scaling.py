"""Which devices learn and which act, and whether runs or their data are split among them."""

import dataclasses
from typing import Any

import jax

from shoal.agents.experiment.common import system
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.blocks import parallel
from shoal.blocks.errors import InputError
from shoal.blocks.parallel import Placement


@dataclasses.dataclass(frozen=True)
class Scaling:
    """How an experiment is spread over devices and processes."""

    learners: tuple[Any, ...]  # This process's devices that learn and evaluate.
    actors: tuple[Any, ...]  # The devices that the user chose to act in a simulator, if any.
    # The devices, of all processes, that each run's data is split over, if it is.
    replicas: tuple[Any, ...]

    @property
    def axis_name(self) -> str | None:
        return "replicas" if self.replicas else None

    @property
    def processes_per_wave(self) -> int:
        """Among how many processes a wave's runs are divided."""
        return 1 if self.replicas else jax.process_count()

    def place(self, num_runs: int) -> Placement:
        """Places runs on this process's devices, or on all replicas."""
        return parallel.place(num_runs, self.replicas or self.learners, axis_name=self.axis_name)


def cpu_devices_needed(options: RunOptions) -> int:
    """Returns how many devices a CPU is to be split into."""
    named = (*(options.learner_devices or ()), *(options.actor_devices or ()))
    count = max(options.devices or 1, system.cores(), max(named, default=0) + 1)
    # A device runs one program at a time, so acting needs its own if it is to overlap learning.
    return count + (options.loop == "pipelined" and not options.actor_devices)


def choose(options: RunOptions) -> Scaling:
    """Chooses the devices. It starts JAX, so call it before an env suite or user's module does."""
    system.split_cpu(cpu_devices_needed(options))
    usable, local = system.use_devices(options.devices), jax.local_devices()
    for name in ("learner_devices", "actor_devices"):
        if (highest := max(getattr(options, name) or [0])) >= len(local):
            raise InputError(
                f"{name} has device {highest}, but JAX has {len(local)} of kind "
                f"{local[0].platform}, numbered from 0."
            )
    actors = tuple(local[i] for i in options.actor_devices or ())
    if not options.devices:
        if options.loop == "pipelined" and local[0].platform == "cpu" and not actors:
            usable = usable[: system.cores()]
        usable = [device for device in usable if device not in actors] or usable
    numbers = options.learner_devices or [local.index(device) for device in usable]
    by_process = [jax.local_devices(process) for process in range(jax.process_count())]
    if len({*map(len, by_process)}) > 1:
        counts = ", ".join(str(len(devices)) for devices in by_process)
        raise InputError(f"Every process needs as many devices as the others. They have {counts}.")
    replicas = tuple(devices[i] for devices in by_process for i in numbers)
    is_split = options.split == "data" and len(replicas) > 1
    return Scaling(tuple(local[i] for i in numbers), actors, replicas if is_split else ())
