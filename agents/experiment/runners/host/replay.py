"""Replay buffers in the host's memory, one for each slot. See `blocks/replay/prefetch.py`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from shoal.agents.experiment.common import compilation, pytrees
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.runners import device
from shoal.agents.experiment.runners.host.transfers import Transfers
from shoal.blocks import replay, trees
from shoal.blocks.errors import InputError
from shoal.blocks.parallel import Placement
from shoal.blocks.replay.prefetch import Mailbox, Prefetcher
from shoal.blocks.types import PyTree

# The names of a buffer's arrays start with this in a run's state.
PREFIX = "replay/"


def _replace(kind: type, new: Callable[[Any], Any], tree: PyTree) -> PyTree:
    def is_kind(node: Any) -> bool:
        return isinstance(node, kind)

    return jax.tree.map(lambda x: new(x) if is_kind(x) else x, tree, is_leaf=is_kind)


def _mailbox(state: PyTree) -> Mailbox:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Mailbox))
    found = [node for node in nodes if isinstance(node, Mailbox)]
    if len(found) != 1:
        raise InputError(f"replay=host needs an agent with one buffer, and this has {len(found)}.")
    return found[0]


def with_mailbox(prefetcher: Prefetcher, state: PyTree) -> PyTree:
    """Replaces the buffer in a run's first state. The compiler then never makes that buffer."""
    _mailbox(state := _replace(replay.State, lambda _: prefetcher.mailbox(), state))
    return state


def _cpu() -> Any:
    try:
        return jax.local_devices(backend="cpu")[-1]
    except RuntimeError:
        raise InputError("replay=host needs JAX's CPU backend. Add cpu to JAX_PLATFORMS.") from None


class ReplayPrograms:
    """The functions of one slot's buffer, which run on a CPU.

    Attributes:
      shapes: those of a buffer.
    """

    def __init__(self, prefetcher: Prefetcher, transfers: Transfers, axis: tuple[str, int]) -> None:
        """`axis` has the name and size of the replicas' axis, which a buffer's size depends on."""

        def as_replica(fn: Callable[..., Any]) -> Callable[..., Any]:
            mapped = jax.vmap(fn, None, None, axis_name=axis[0], axis_size=axis[1])
            return lambda *arguments: mapped(*arguments) if axis[1] > 1 else fn(*arguments)

        def step(buffer: PyTree, request: Any, rows: Any) -> PyTree:
            request = request._replace(key=trees.as_key(request.key))
            return prefetcher.step(buffer, request, transfers.unpack(rows)[0])

        self._init, self._step = as_replica(lambda _: prefetcher.init()), as_replica(step)
        self.shapes = jax.eval_shape(self._init, 0)
        request = as_replica(lambda _: pytrees.without_keys(prefetcher.mailbox().request))
        rows = jax.ShapeDtypeStruct((*transfers.shape, transfers.row_bytes), np.uint8)
        self._inputs = jax.eval_shape(request, 0), rows

    def compile(self) -> tuple[Any, Any]:
        """Returns `init()`, and `step(buffer, request, rows)`, which updates it in place."""
        cpu: Any = jax.sharding.SingleDeviceSharding(_cpu())
        init = jax.jit(lambda: self._init(0), out_shardings=cpu).lower()
        step = jax.jit(self._step, in_shardings=cpu, out_shardings=cpu, donate_argnums=0)
        return init.compile(), compilation.build(step.lower(self.shapes, *self._inputs), on="cpu")


class HostReplay:
    """The buffers of a wave. `slots` has, for each run, the slot of each of its replicas here."""

    def __init__(
        self,
        programs: tuple[Any, Any],
        placement: Placement,
        slots: Sequence[Sequence[int]],
        states: Sequence[Arrays] | None,
    ) -> None:
        """Starts empty buffers, or takes them out of the runs' `states`."""
        (init, self._step), self._placement, self._slots = programs, placement, slots
        self._buffers: dict[int, PyTree] = {}
        for run, of_run in enumerate(slots):
            if states is None:
                self._buffers |= {slot: init() for slot in of_run}
                continue
            saved = {n: states[run].pop(PREFIX + n) for n in pytrees.by_name(init.out_info)}
            for i, slot in enumerate(of_run):
                arrays = {n: x[i] if placement.axis_name else x for n, x in saved.items()}
                placed = {name: device.put([x], _cpu(), ()) for name, x in arrays.items()}
                self._buffers[slot] = pytrees.from_names(init.out_info, placed)

    def requests(self, batch: PyTree) -> PyTree:
        """Fetches each slot's request from the learner's states."""
        request = pytrees.without_keys(_mailbox(batch).request)
        return trees.merge_leading(self._placement.fetch(request))

    def serve(self, batch: PyTree, requests: PyTree, rows: np.ndarray) -> PyTree:
        """Stores each slot's rows, and returns the learner's states with their next batches."""
        sampled = {}
        for slot, buffer in self._buffers.items():
            inputs = trees.take(requests, slot), rows[slot]
            self._buffers[slot], sampled[slot] = self._step(buffer, *inputs)
        every = [sampled.get(slot, sampled[0]) for slot in range(len(rows))]

        def to_learner(old: jax.Array, *by_slot: jax.Array) -> jax.Array:
            local = np.stack(by_slot).reshape(-1, *old.shape[1:])
            return jax.make_array_from_process_local_data(old.sharding, local, old.shape)

        def fill(mailbox: Mailbox) -> Mailbox:
            return mailbox._replace(batches=jax.tree.map(to_learner, mailbox.batches, *every))

        return _replace(Mailbox, fill, batch)

    def states(self) -> Iterator[Arrays]:
        """Yields each run's buffer by name. Unless data is split, the arrays are views."""
        for of_run in self._slots:
            copies = [jax.tree.map(np.asarray, self._buffers[slot]) for slot in of_run]
            buffer = pytrees.stack(copies) if self._placement.axis_name else copies[0]
            yield {PREFIX + name: x for name, x in pytrees.by_name(buffer).items()}
