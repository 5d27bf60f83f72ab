"""TensorBoard's event files, one for each run.

tensorboardX's SummaryWriter keeps a thread and a file open for each run, which thousands of runs
would exhaust. Its encoders have no such cost.
"""

import importlib.util
import math
import struct
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from shoal.agents.experiment.common import files
from shoal.agents.experiment.runners.metrics_log import Record
from shoal.blocks.errors import InputError

FOLDER = "tensorboard"

# A record is its length and then its bytes, each followed by a checksum.
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


def _is_installed() -> bool:
    return importlib.util.find_spec("tensorboardX") is not None


def check() -> None:
    """Raises `InputError` unless the extra is installed."""
    if not _is_installed():
        raise InputError("TensorBoard logs need the tensorboard extra: pip install tensorboardX")


def _path(root: Path, run: int) -> Path:
    return root / FOLDER / f"run-{run}" / "events.out.tfevents.shoal"


def _framed(data: bytes) -> bytes:
    from tensorboardX.record_writer import masked_crc32c

    parts = (_LENGTH.pack(len(data)), data)
    return b"".join(part + _CHECKSUM.pack(masked_crc32c(part)) for part in parts)


def _unframed(stream: bytes) -> Iterator[bytes]:
    """The events of a file, up to the first that is torn."""
    at, header = 0, _LENGTH.size + _CHECKSUM.size
    while at + header <= len(stream):
        data = stream[at + header : at + header + _LENGTH.unpack_from(stream, at)[0]]
        if not stream.startswith(framed := _framed(data), at):
            return
        yield data
        at += len(framed)


def append(root: Path, records: Sequence[Record]) -> None:
    """Adds records to the files of their runs."""
    from tensorboardX.proto import event_pb2, summary_pb2

    events: dict[int, list[bytes]] = {}
    for record in records:
        values = [
            summary_pb2.Summary.Value(tag=name, simple_value=value)
            for name, value in record.metrics.items()
            if not math.isnan(value)
        ]
        summary = summary_pb2.Summary(value=values)
        event = event_pb2.Event(wall_time=time.time(), step=record.step, summary=summary)
        events.setdefault(record.run, []).append(_framed(event.SerializeToString()))
    for run, framed in events.items():
        path = _path(root, run)
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.naming(path), path.open("ab") as file:
            file.writelines(framed)


def roll_back(root: Path, trained: Sequence[int], evaluated: Sequence[int]) -> None:
    """Keeps each run's events up to the steps to which it has been trained and evaluated."""
    for run in range(len(trained)) if (root / FOLDER).exists() and _is_installed() else ():
        if not (path := _path(root, run)).exists():
            continue
        from tensorboardX.proto import event_pb2

        kept = []
        for data in _unframed(path.read_bytes()):
            event = event_pb2.Event.FromString(data)
            of_evaluation = any(value.tag == "eval_length" for value in event.summary.value)
            if event.step <= (evaluated if of_evaluation else trained)[run]:
                kept.append(_framed(data))
        files.replace(path, kept, sync=False)
