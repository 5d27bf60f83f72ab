"""TensorBoard's event files, one for each run.

A `SummaryWriter` keeps a thread and a file open for each run, which thousands of runs would
exhaust. So records are appended directly.
"""

import collections
import importlib.util
import io
import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from shoal.agents.experiment.common import files, parsing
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


def _folders(root: Path) -> dict[int, Path]:
    """Returns each run's folder, whose name is run-N and then any settings."""
    numbers = ((re.match(r"run-(\d+)(,|$)", p.name), p) for p in (root / FOLDER).glob("run-*"))
    return {int(match[1]): path for match, path in numbers if match}


class Board:
    """A callback that adds records to their runs' files, which are named by `varying` settings."""

    def __init__(self, root: Path, varying: Sequence[str]) -> None:
        self._root, self._varying, self._folders = root, varying, _folders(root)

    def _start(self, record: Record) -> bytes:
        """Makes a run's folder, and returns the event that has its hyperparameters."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.hparams import summary_v2

        shown = {name: record.settings[name] for name in self._varying} | {"seed": record.seed}
        name = re.sub(r"[^\w=,.+-]", "_", parsing.label(shown).replace(", ", ","), flags=re.ASCII)
        folder = self._folders[record.run] = self._root / FOLDER / f"run-{record.run},{name:.200}"
        folder.mkdir(parents=True, exist_ok=True)
        values = {
            name: value if isinstance(value, bool | int | float) else parsing.brief(value)
            for name, value in (record.settings | {"seed": record.seed}).items()
        }
        summary = summary_v2.hparams_pb(values, trial_id=f"run-{record.run}")
        return Event(wall_time=time.time(), summary=summary).SerializeToString()

    def __call__(self, records: Sequence[Record]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        events = collections.defaultdict(list)
        for record in records:
            if record.run not in self._folders:
                events[record.run].append(self._start(record))
            metrics = record.metrics.items()
            values = [{"tag": n, "simple_value": x} for n, x in metrics if not math.isnan(x)]
            event = Event(wall_time=time.time(), step=record.step, summary={"value": values})
            events[record.run].append(event.SerializeToString())
        for run, serialized in events.items():
            path = self._folders[run] / _NAME
            with files.naming(path), path.open("ab") as file:
                file.write(_encode(serialized))


def roll_back(root: Path, trained: Mapping[int, int], evaluated: Mapping[int, int]) -> None:
    """Keeps each run's intact events up to the steps to which it is trained and evaluated."""
    if not ((root / FOLDER).exists() and importlib.util.find_spec("tensorboard")):
        return
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    for run, folder in _folders(root).items():
        path, kept = folder / _NAME, []
        for event in LegacyEventFileLoader(str(path)).Load() if path.exists() else ():
            tags = {value.tag for value in event.summary.value}
            last = evaluated.get(run, 0) if "eval_length" in tags else max(trained.get(run, 0), 0)
            if event.step <= last:
                kept.append(event.SerializeToString())
        files.replace(path, _encode(kept), sync=False)
