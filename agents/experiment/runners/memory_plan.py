"""The memory plan: what a group's runs need, and so how many of them train at once.

A group trains in waves, one after another. A wave lies on the devices in batches, each of which is
stepped by one call of the compiled program.
"""

import bisect
import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import jax

from shoal.agents.experiment.common import console, parsing, pytrees, system
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.config.scaling import Scaling
from shoal.agents.experiment.runners import sources
from shoal.agents.experiment.runners.programs import Program
from shoal.agents.experiment.storage.checkpoints import segments
from shoal.blocks import platforms
from shoal.blocks.errors import InputError
from shoal.blocks.parallel import Placement

# A step's working memory is guessed to be this many of its largest array, unless that array is so
# large that a bad guess would matter. Then the step is compiled, and XLA says.
_ARRAYS_AT_ONCE = 4
_GUESS_UP_TO = 16 * 2**20
# Saving holds this many copies of a piece: stacked, Orbax's own, encoded, and on its way out.
_COPIES_WHILE_SAVING = 4
# On a CPU, runs that share a device's batch are copied out of it and back for each chunk. So only
# small ones do, for which a call of their own would cost more.
_SHARED_BATCH_BYTES = 2 * 2**20
# In a simulator that copy is for each iteration. Runs with an array this large take turns instead.
_ALONE_BYTES = 4 * 2**20
_MOST_PADDING = 1.02


class Footprint(NamedTuple):
    """One run's bytes: what it holds throughout, and what it needs besides during a step."""

    state: int
    work: int
    host: int = 0  # Any part of its state that stays on the host.


class Layout(NamedTuple):
    """How a group is trained."""

    program: Program  # Its loop.
    footprint: Footprint  # That of each of its runs.
    wave: int  # The most runs that train at once, over all processes.
    placement: Placement  # That of each batch.
    peak: int  # The bytes that a wave adds to what each process holds anyway.


def limit(plan: Plan) -> int:
    """Returns the bytes that a wave may take, over all devices."""
    return plan.options.memory_limit or system.free_memory(plan.devices)


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def _on_host(footprint: Footprint, runs: int, scaling: Scaling) -> int:
    return footprint.host * runs * (len(scaling.learners) if scaling.replicas else 1)


def _peak(footprint: Footprint, runs: int, scaling: Scaling) -> int:
    placement = scaling.place(runs)
    used = len(placement.local_devices)
    held = used * placement.per_device * footprint.state
    # The host's memory, which saving takes too, is not in an accelerator's limit.
    held += 0 if platforms.is_accelerator() else _on_host(footprint, runs, scaling)
    saving = 0 if platforms.is_accelerator() else min(held, pytrees.PIECE_BYTES)
    return held + used * placement.width * footprint.work + _COPIES_WHILE_SAVING * saving


def _wave_size(program: Program, footprint: Footprint, allowed: int, runs: int) -> int:
    """Returns the size of the fewest even waves that fit, in one process. It is at least 1."""
    scaling = program.plan.scaling
    # Room is left for resuming, which holds a piece of one of a run's arrays twice for a moment.
    largest = max(map(pytrees.num_bytes, jax.tree.leaves(program.state)))
    room = allowed - min(largest, segments.MIN_BYTES)
    most = bisect.bisect(range(2, runs + 1), room, key=lambda n: _peak(footprint, n, scaling)) + 1
    side_by_side = 1 if scaling.replicas else len(scaling.learners)
    if platforms.is_accelerator() and footprint.host:
        most = min(most, max(system.free_memory(()) // _on_host(footprint, 1, scaling), 1))
    elif not platforms.is_accelerator() and program.source.one_batch and largest > _ALONE_BYTES:
        most = min(most, side_by_side)
    return min(_round_up(pytrees.even_size(runs, most), side_by_side), most)


def _batch_size(footprint: Footprint, wave: Placement) -> int:
    """On an accelerator, the whole wave. On a CPU, the most runs that stay small and pad little."""
    if platforms.is_accelerator():
        return wave.num_runs
    most, needed = max(_SHARED_BATCH_BYTES // footprint.state, 1), wave.per_device
    sizes = range(min(most, needed), 0, -1)
    size = next(size for size in sizes if _round_up(needed, size) <= _MOST_PADDING * needed)
    return size if wave.axis_name else size * len(wave.devices)


def _guess(program: Program, allowed: float) -> Footprint:
    """The footprint from shapes alone. A step whose state is too large already is not traced."""
    state = pytrees.num_bytes(program.state)
    if state > allowed:
        return Footprint(state, 0)
    state += pytrees.num_bytes(program.metrics) + program.source.rollout_bytes(program)
    host = pytrees.num_bytes(program.source.host_state(program))
    return Footprint(state, _ARRAYS_AT_ONCE * program.largest_array, host)


def _footprint(program: Program, allowed: int, runs: int) -> Footprint:
    guess, scaling = _guess(program, allowed), program.plan.scaling
    placement = program.one_per_device
    work = guess.work * scaling.place(len(program.group.runs)).width
    surely_fits = work <= _ARRAYS_AT_ONCE * _GUESS_UP_TO and _peak(guess, 1, scaling) <= allowed
    cannot_fit = guess.state > allowed or guess.work > 1000 * max(allowed, _GUESS_UP_TO)
    # On GPUs, a program that spans processes must be compiled by all of them at once.
    if surely_fits or cannot_fit or placement.devices != placement.local_devices:
        return guess
    if platforms.is_accelerator():  # One run says little of a batch, which shares its workspaces.
        placement = scaling.place(_wave_size(program, guess, allowed, runs))
    compiled = program.compile(placement)
    needs = (part.memory_analysis().temp_size_in_bytes for part in (compiled.init, compiled.step))
    return guess._replace(work=math.ceil(max(needs) / placement.width))


def _savings(program: Program, allowed: float) -> dict[str, float]:
    """For each setting that is a size, the share of a run's memory that halving it saves."""
    plan, group = program.plan, program.group
    whole, savings = sum(_guess(program, allowed)), {}
    for name, value in vars(group.config).items():
        if type(value) is int and value > 1:
            half: Any = value // 2
        elif type(value) is tuple and value and all(type(size) is int for size in value):
            half = tuple(math.ceil(size / 2) for size in value)
        else:
            continue
        with contextlib.suppress(InputError):
            config = dataclasses.replace(group.config, **{name: half})
            smaller = group._replace(config=config, agent=plan.build_agent(config, group.env))
            savings[name] = 1 - sum(_guess(sources.program(plan, smaller), allowed)) / whole
    return savings


def _too_large(program: Program, footprint: Footprint, allowed: int) -> InputError:
    plan, config = program.plan, program.group.config
    # With nothing allowed, only the state is measured, which is quick.
    savings = _savings(program, 0 if footprint.state > max(footprint[1:]) else math.inf)
    enough = max(max(savings.values(), default=0) / 2, 0.05)
    names = [name for name, saved in savings.items() if saved > enough]
    names = [n for n in names if n in (*plan.choices.fixed, *plan.choices.varying)] or names
    values = (f"{name} (now {parsing.text(getattr(config, name))})" for name in names)
    remedy = f"Lower {' or '.join(values)}" if names else "Use a smaller network or env"
    if platforms.is_accelerator() and program.group.agent.prefetcher and not footprint.host:
        remedy += "" if program.source.saves_envs else ", or use replay=host"
    source = "memory_limit is" if plan.options.memory_limit else "the memory that is free allows"
    return InputError(
        f"One run needs about {console.format_size(_peak(footprint, 1, plan.scaling))}, and "
        f"{source} {console.format_size(allowed)}. {remedy}, or give a higher memory_limit."
    )


def _dataset_bytes(program: Program) -> int:
    size = pytrees.num_bytes(program.dataset.steps) if program.plan.options.dataset else 0
    return size * len(program.plan.devices)


def lay_out(program: Program, allowed: int, at_least: int = 1) -> Layout:
    """Finds the fewest waves of even size that fit, for the group's runs or else for `at_least`.

    Raises `InputError` if one run does not fit.
    """
    scaling = program.plan.scaling
    shared = _dataset_bytes(program)
    if shared >= allowed:
        raise InputError(
            f"The dataset takes {console.format_size(shared)} over all devices, and "
            f"{console.format_size(allowed)} is allowed. Use less data, or a higher memory_limit."
        )
    allowed -= shared
    runs = math.ceil(max(len(program.group.runs), at_least) / scaling.processes_per_wave)
    footprint = _footprint(program, allowed, runs)
    if _peak(footprint, 1, scaling) > allowed:
        raise _too_large(program, footprint, allowed)
    if (
        (host := _on_host(footprint, 1, scaling))
        and platforms.is_accelerator()
        and host > (free := system.free_memory(()))
    ):
        raise InputError(
            f"One run's replay needs {console.format_size(host)} of the host's memory, and "
            f"{console.format_size(free)} can be used. Lower replay_capacity."
        )
    wave = _wave_size(program, footprint, allowed, runs)
    batch = wave if program.source.one_batch else _batch_size(footprint, scaling.place(wave))
    peak = _peak(footprint, wave, scaling) + shared
    return Layout(program, footprint, wave * scaling.processes_per_wave, scaling.place(batch), peak)


def lay_out_for_reuse(program: Program, allowed: int) -> Layout:
    """As `lay_out`, but on a CPU in batches whose compiled program serves any number of runs."""
    scaling = program.plan.scaling
    layout = lay_out(program, allowed, len(scaling.learners))
    if platforms.is_accelerator() or program.source.one_batch:
        return layout
    # That is one run on each device. A call costs little here.
    runs = 1 if scaling.replicas else min(len(scaling.learners), layout.wave)
    return layout._replace(placement=scaling.place(runs))
