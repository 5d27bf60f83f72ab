"""The memory plan: what a group's runs need, and so how many of them train at once.

A group trains in waves, one after another. A wave lies on the devices in batches, each of which is
stepped by one call of the compiled program.
"""

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from shoal.agents.experiment.common import console, parsing, pytrees, system
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.config.scaling import Scaling
from shoal.agents.experiment.runners.programs import Program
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
_MOST_PADDING = 1.02
# From a host env: the one being collected, the one before it, and that as the learner has it.
_COPIES_OF_A_ROLLOUT = 3


class Footprint(NamedTuple):
    """One run's bytes: what it holds throughout, and what it needs more while it is computed."""

    state: int
    work: int


class Layout(NamedTuple):
    """How a group is trained.

    Attributes:
      program: its loop.
      footprint: that of each of its runs.
      wave: the most runs that train at once, over all processes.
      placement: of each batch.
      peak: the bytes that a wave adds to what each process holds anyway.
    """

    program: Program
    footprint: Footprint
    wave: int
    placement: Placement
    peak: int


def limit(plan: Plan) -> int:
    """The bytes that a wave may take, over all devices."""
    return plan.memory_limit or system.free_memory(plan.devices)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _peak(footprint: Footprint, runs: int, scaling: Scaling) -> int:
    placement = scaling.place(runs)
    used = len(placement.local_devices)
    held = used * placement.per_device * footprint.state
    saving = _COPIES_WHILE_SAVING * min(held, pytrees.PIECE_BYTES)
    return held + used * placement.width * footprint.work + saving


def _batch(footprint: Footprint, whole: Placement) -> int:
    """On an accelerator, the whole wave. On a CPU, the most runs that stay small and pad little."""
    if whole.devices[0].platform != "cpu":
        return whole.num_runs
    most, needed = max(_SHARED_BATCH_BYTES // footprint.state, 1), whole.per_device
    sizes = range(min(most, needed), 0, -1)
    size = next(size for size in sizes if _round_up(needed, size) <= _MOST_PADDING * needed)
    return size if whole.axis_name else size * len(whole.devices)


def _guess(program: Program, allowed: int) -> Footprint:
    """The footprint from shapes alone. A step whose state is too large already is not traced."""
    state = pytrees.num_bytes(program.state)
    if state > allowed:
        return Footprint(state, 0)
    state += pytrees.num_bytes(program.metrics)
    if program.is_hosted:
        state += _COPIES_OF_A_ROLLOUT * math.prod(program.wiring.shape) * program.wiring.row_bytes
    return Footprint(state, _ARRAYS_AT_ONCE * program.largest_array)


def _footprint(program: Program, allowed: int) -> Footprint:
    guess = _guess(program, allowed)
    at_once = program.plan.scaling.place(len(program.group.runs)).width
    is_small = guess.work * at_once <= _ARRAYS_AT_ONCE * _GUESS_UP_TO
    if (is_small and _peak(guess, 1, program.plan.scaling) <= allowed) or (
        guess.state > allowed or guess.work > 1000 * max(allowed, _GUESS_UP_TO)
    ):
        return guess
    if program.one_on_each.devices != program.one_on_each.local_devices:
        return guess  # On GPUs, a program that spans processes is compiled by all of them at once.
    compiled = program.compile(program.one_on_each)
    needs = (one.memory_analysis().temp_size_in_bytes for one in (compiled.init, compiled.step))
    return guess._replace(work=max(needs))


def _halved(program: Program) -> Iterator[tuple[str, Program]]:
    """For each setting that is a size and can be halved, the program with half of it."""
    plan, group = program.plan, program.group
    for name, value in vars(group.config).items():
        if type(value) is int and value > 1:
            half: Any = value // 2
        elif type(value) is tuple and value and all(type(size) is int for size in value):
            half = tuple(-(-size // 2) for size in value)
        else:
            continue
        with contextlib.suppress(InputError):
            config = dataclasses.replace(group.config, **{name: half})
            agent = plan.rule.build(
                group.env.spec, config, group.env, **plan.parts, axis_name=plan.scaling.axis_name
            )
            yield name, Program(plan, group._replace(config=config, agent=agent))


def _refusal(program: Program, footprint: Footprint, allowed: int) -> InputError:
    # With nothing allowed, only the state is weighed, which is quick.
    weighed = 0 if footprint.state > footprint.work else 2**100
    usual, savings = sum(_guess(program, weighed)), {}
    for name, smaller in _halved(program):
        with contextlib.suppress(InputError):
            savings[name] = usual - sum(_guess(smaller, weighed))
    best = max(savings.values(), default=0)
    names = [name for name, saved in savings.items() if saved > max(best / 2, usual / 20)]
    chosen = (*program.plan.choices.fixed, *program.plan.choices.varying)
    names = [name for name in names if name in chosen] or names
    values = (f"{name} (now {parsing.text(getattr(program.group.config, name))})" for name in names)
    remedy = f"Lower {' or '.join(values)}" if names else "Use a smaller network or env"
    source = "memory_limit is" if program.plan.memory_limit else "the memory that is free allows"
    needs = console.format_size(_peak(footprint, 1, program.plan.scaling))
    return InputError(
        f"One run needs about {needs}, and {source} {console.format_size(allowed)}. {remedy}, or "
        "give a higher memory_limit."
    )


def lay_out(program: Program, allowed: int, at_least: int = 1) -> Layout:
    """The fewest waves that fit, of even sizes, for the group's runs or else for `at_least`.

    Raises `InputError` if one run does not fit.
    """
    scaling = program.plan.scaling
    runs = -(-max(len(program.group.runs), at_least) // scaling.teams)
    footprint = _footprint(program, allowed)
    if _peak(footprint, 1, scaling) > allowed:
        raise _refusal(program, footprint, allowed)
    # Room is left for resuming, which holds one of a run's arrays twice for a moment.
    room = allowed - max(map(pytrees.num_bytes, jax.tree.leaves(program.state)))
    most = bisect.bisect(range(2, runs + 1), room, key=lambda n: _peak(footprint, n, scaling)) + 1
    side_by_side = 1 if scaling.replicas else len(scaling.learners)
    wave = min(_round_up(-(-runs // -(-runs // most)), side_by_side), most)
    batch = wave if program.is_hosted else _batch(footprint, scaling.place(wave))
    peak = _peak(footprint, wave, scaling)
    return Layout(program, footprint, wave * scaling.teams, scaling.place(batch), peak)
