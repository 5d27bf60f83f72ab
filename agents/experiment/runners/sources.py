"""Choosing what trains a wave, and what evaluates it, by where the env steps."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.runners.device import DeviceWave, Wave
from shoal.agents.experiment.runners.evaluators import DeviceEvaluator, Evaluator, Snapshot
from shoal.agents.experiment.runners.host.evaluator import HostEvaluator
from shoal.agents.experiment.runners.host.waves import HostWave
from shoal.agents.experiment.runners.programs import Compiled, Program
from shoal.blocks.types import Agent, HostEnv


def wave(
    program: Program, compiled: Compiled, runs: Sequence[int], saved: Iterator[Arrays] | None
) -> Wave:
    """Starts some runs in this process, or puts them back as they were. Close it afterwards."""
    kind = HostWave if program.is_hosted else DeviceWave
    return kind(program, compiled, runs, saved)


def evaluator(
    agent: Agent,
    like: Snapshot,
    at_once: int,
    protocol: RunOptions,
    devices: Sequence[Any],
    say: Callable[[str], None] | None = None,
) -> Evaluator:
    """An evaluator for entries like this one.

    The arguments are a `DeviceEvaluator`'s, and `say` is told how far a slow simulator has got.
    """
    if isinstance(like.env, HostEnv):
        return HostEvaluator(agent, protocol, devices[0], say)
    return DeviceEvaluator(agent, like, at_once, protocol, devices)
