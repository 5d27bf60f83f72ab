"""Which devices learn and which act, and whether runs or their data are split among them."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax

from shoal.agents.experiment.common import parsing, system
from shoal.blocks import parallel
from shoal.blocks.errors import InputError
from shoal.blocks.parallel import Placement

SPLITS, LOOPS = ("runs", "data"), ("synchronous", "pipelined")

_AXIS = "replicas"


@dataclasses.dataclass(frozen=True)
class Scaling:
    """How an experiment is spread.

    Attributes:
      split: `runs` or `data`.
      loop: `synchronous` or `pipelined`.
      learners: this process's devices that learn, and evaluate.
      actors: those that were chosen to act in a host env, if any were.
      replicas: the devices, of all processes, that each run is spread over; or none.
    """

    split: str
    loop: str
    learners: tuple[Any, ...]
    actors: tuple[Any, ...]
    replicas: tuple[Any, ...]

    @property
    def axis_name(self) -> str | None:
        return _AXIS if self.replicas else None

    @property
    def teams(self) -> int:
        """Into how many parts, each for a process of its own, a wave's runs are divided."""
        return 1 if self.replicas else jax.process_count()

    def place(self, num_runs: int) -> Placement:
        """The placement of one such part."""
        return parallel.place(num_runs, self.replicas or self.learners, axis_name=self.axis_name)

    def actors_beside(self, placement: Placement) -> tuple[Any, ...]:
        """The chosen ones; or else one device, which if the two are to overlap is an idle one."""
        allowed = jax.local_devices() if self.learners[0].platform == "cpu" else self.learners
        idle = [one for one in allowed if one not in placement.devices]
        return self.actors or (idle[0] if idle and self.loop == "pipelined" else self.learners[0],)


def _indices(name: str, raw: Any) -> list[int]:
    items = raw.split(",") if isinstance(raw, str) else raw if isinstance(raw, Iterable) else [raw]
    indices = [parsing.count(name, item, 0, system.MAX_DEVICES - 1) for item in items]
    if not indices or len(set(indices)) < len(indices):
        raise InputError(f"{name} must list the numbers of some devices, each once, such as 0,1.")
    return indices


def _named(learner_devices: Any, actor_devices: Any) -> dict[str, list[int]]:
    given = {"learner_devices": learner_devices, "actor_devices": actor_devices}
    return {name: _indices(name, raw) for name, raw in given.items() if raw is not None}


def devices_needed(
    loop: str, devices: int | str | None, learner_devices: Any, actor_devices: Any
) -> int:
    """How many a CPU is to be split into, for those arguments of `train`."""
    count = 1 if devices is None else parsing.count("devices", devices, 1, system.MAX_DEVICES)
    named = _named(learner_devices, actor_devices)
    count = max([count, system.cores(), *(max(indices) + 1 for indices in named.values())])
    # A device runs one program at a time, so acting needs its own if it is to overlap learning.
    return count + (loop == "pipelined" and actor_devices is None)


def choose(
    split: str,
    loop: str,
    devices: int | str | None,
    learner_devices: Any,
    actor_devices: Any,
) -> Scaling:
    """Checks those arguments of `train`. It starts JAX, so call it before an env suite does."""
    parsing.check_choice("split", split, SPLITS)
    parsing.check_choice("loop", loop, LOOPS)
    if devices is not None and learner_devices is not None:
        raise InputError("devices and learner_devices both say which devices learn. Give one.")
    named = _named(learner_devices, actor_devices)
    system.split_cpu(devices_needed(loop, devices, learner_devices, actor_devices))
    usual, local = system.use_devices(devices), jax.local_devices()
    for name, indices in named.items():
        if max(indices) >= len(local):
            raise InputError(
                f"{name} has device {max(indices)}, but JAX has {len(local)} of kind "
                f"{local[0].platform}, numbered from 0."
            )
    actors = tuple(local[i] for i in named.get("actor_devices", ()))
    if loop == "pipelined" and not devices and local[0].platform == "cpu" and not actors:
        usual = usual[: system.cores()]
    others = usual if devices else [one for one in usual if one not in actors] or usual
    numbers = named.get("learner_devices") or [local.index(one) for one in others]
    everywhere = [jax.local_devices(process) for process in range(jax.process_count())]
    if len({*map(len, everywhere)}) > 1:
        counts = ", ".join(str(len(own)) for own in everywhere)
        raise InputError(f"Every process needs as many devices as the others. They have {counts}.")
    replicas = tuple(own[i] for own in everywhere for i in numbers) if split == "data" else ()
    learners = tuple(local[i] for i in numbers)
    return Scaling(split, loop, learners, actors, replicas if len(replicas) > 1 else ())
