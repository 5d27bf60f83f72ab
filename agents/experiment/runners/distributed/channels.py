"""Messages between two processes, through the store that `jax.distributed` keeps."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from shoal.agents.experiment.common import files, pytrees
from shoal.agents.experiment.common.pytrees import Arrays

# Python handles signals only between waits.
_MILLISECONDS_A_WAIT = 2000


class Channel:
    """Carries plain data and named arrays, in order, to and from another process."""

    def __init__(self, other: int) -> None:
        # JAX has no public name for its store. Its collectives would need every process to take
        # part in every message, and would time out while the leader evaluates.
        from jax._src.distributed import global_state

        self._store: Any = global_state.client
        self._out, self._in = f"{jax.process_index()}-{other}", f"{other}-{jax.process_index()}"
        self._sent = self._received = 0

    def _put(self, data: bytes) -> None:
        self._store.key_value_set_bytes(f"shoal/{self._out}/{self._sent}.", data)
        self._sent += 1

    def _get(self) -> bytes:
        key = f"shoal/{self._in}/{self._received}."
        while True:
            try:
                data = self._store.blocking_key_value_get_bytes(key, _MILLISECONDS_A_WAIT)
            except jax.errors.JaxRuntimeError as error:
                if error.error_code_string != "DEADLINE_EXCEEDED":
                    raise
            else:
                self._store.key_value_delete(key)
                self._received += 1
                return data

    def send(self, message: Mapping[str, Any], arrays: Arrays | None = None) -> None:
        ordered = {name: np.asarray(x, order="C") for name, x in (arrays or {}).items()}
        data, size = safetensors.numpy.save(ordered) if ordered else b"", pytrees.PIECE_BYTES
        starts = range(0, len(data), size)
        self._put(files.as_json([message, [*ordered], len(starts)], None))
        for start in starts:
            self._put(data[start : start + size])

    def receive(self) -> tuple[dict[str, Any], Arrays]:
        """Waits for the next message. If the other process dies, JAX ends this one."""
        message, names, pieces = json.loads(self._get())
        data = b"".join(self._get() for _ in range(pieces))
        arrays = safetensors.numpy.load(data) if names else {}
        return message, {name: arrays[name] for name in names}


@functools.cache
def to(process: int) -> Channel:
    """Returns the one channel to a process."""
    return Channel(process)
