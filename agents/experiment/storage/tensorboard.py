"""TensorBoard's event files, one for each run.

A `SummaryWriter` keeps a thread and a file open for each run, which thousands of runs would
exhaust. So records are appended directly.
"""

import collections
import importlib.util
import io
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from shoal.agents.experiment.common import files
from shoal.agents.experiment.config.callbacks import Record
from shoal.blocks.errors import InputError

FOLDER, _NAME = "tensorboard", "events.out.tfevents.shoal"


def check() -> None:
    """Raises `InputError` unless the extra is installed."""
    if not importlib.util.find_spec("tensorboard"):
        raise InputError("TensorBoard logs need the tensorboard extra: pip install tensorboard")


def _encode(events: Iterable[bytes]) -> bytes:
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event)
    return buffer.getvalue()


def append(root: Path, records: Sequence[Record]) -> None:
    """Adds records to the files of their runs."""
    from tensorboard.compat.proto.event_pb2 import Event

    events = collections.defaultdict(list)
    for run, _, step, _, metrics in records:
        values = [{"tag": n, "simple_value": x} for n, x in metrics.items() if not math.isnan(x)]
        event = Event(wall_time=time.time(), step=step, summary={"value": values})
        events[run].append(event.SerializeToString())
    for run, serialized in events.items():
        path = root / FOLDER / f"run-{run}" / _NAME
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.naming(path), path.open("ab") as file:
            file.write(_encode(serialized))


def roll_back(root: Path, trained: Mapping[int, int], evaluated: Mapping[int, int]) -> None:
    """Keeps each run's intact events up to the steps to which it is trained and evaluated."""
    if not ((root / FOLDER).exists() and importlib.util.find_spec("tensorboard")):
        return
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    for path in (root / FOLDER).glob(f"run-*/{_NAME}"):
        number, kept = path.parent.name.removeprefix("run-"), []
        if not number.isdecimal():
            continue
        for event in LegacyEventFileLoader(str(path)).Load():
            is_evaluation = any(value.tag == "eval_length" for value in event.summary.value)
            if event.step <= (evaluated if is_evaluation else trained).get(int(number), 0):
                kept.append(event.SerializeToString())
        files.replace(path, _encode(kept), sync=False)
