"""Live logs: what a callback is given, and the callback that writes TensorBoard's files."""

import importlib.util
import math
import struct
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from shoal.blocks.errors import InputError


class Record(NamedTuple):
    """One run's metrics at one step.

    Attributes:
      run: its number in runs.csv.
      seed: its seed.
      step: the environment steps that it had taken.
      settings: all of its settings, by name.
      metrics: a row of train.csv less `run` and `step`; or `eval_return` and `eval_length`, the
        means of an evaluation. Missing values are left out.
    """

    run: int
    seed: int
    step: int
    settings: dict[str, Any]
    metrics: dict[str, float]


Callback: TypeAlias = Callable[[list[Record]], object]


def present(row: dict[str, Any]) -> dict[str, float]:
    """A row's metrics, less the means over no episodes."""
    absent = ("run", "step", *(() if row.get("episodes", 1) else ("return", "length")))
    return {name: value for name, value in row.items() if name not in absent}


def check_tensorboard() -> None:
    """Raises `InputError` unless the extra is installed."""
    if importlib.util.find_spec("tensorboardX") is None:
        raise InputError("TensorBoard logs need the tensorboard extra: pip install tensorboardX")


class TensorBoard:
    """A callback that writes each run's records to `folder/run-N`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __call__(self, records: Sequence[Record]) -> None:
        # tensorboardX's SummaryWriter keeps a thread and a file open for each run, which thousands
        # of runs would exhaust. Its encoders have no such cost.
        from tensorboardX import record_writer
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
            events.setdefault(record.run, []).append(event.SerializeToString())
        for run, encoded in events.items():
            path = self._folder / f"run-{run}" / "events.out.tfevents.shoal"
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                for data in encoded:
                    # A record is its length and then its bytes, each followed by a checksum.
                    for part in (struct.pack("<Q", len(data)), data):
                        file.write(part + struct.pack("<I", record_writer.masked_crc32c(part)))
