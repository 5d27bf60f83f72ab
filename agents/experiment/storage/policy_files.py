"""Policy params as safetensors files: the snapshots of a group, and one run's policy alone."""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import safetensors
import safetensors.numpy

from shoal.agents.experiment.common import files, pytrees
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.storage import migrations, schema
from shoal.blocks import trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import PyTree

FOLDER = "policies"

_METADATA_KEY = "shoal"
_NAME = re.compile(r"(step|latest)-([0-9]+)\.rows-([0-9]+)-([0-9]+)\.safetensors")


class SnapshotFiles:
    """One group's snapshots: a file for each step and range of rows. The folder is listed once.

    The `latest` ones are those that unfinished runs save by the clock, and when they stop.
    """

    def __init__(self, root: Path, group: int, fingerprint: str, latest: bool = False) -> None:
        self._folder, self._prefix = (
            root / FOLDER / f"group-{group}",
            "latest" if latest else "step",
        )
        self._owner = {"fingerprint": fingerprint, "group": group}
        self._steps: dict[range, list[int]] = {}
        self._held: dict[Path, tuple[dict[str, Any], Arrays]] = {}
        for path in self._folder.glob(f"{self._prefix}-*.safetensors"):
            if match := _NAME.fullmatch(path.name):
                step, first, last = map(int, match.groups()[1:])
                bisect.insort(self._steps.setdefault(range(first, last + 1), []), step)

    def path(self, step: int, rows: range) -> Path:
        return self._folder / f"{self._prefix}-{step}.rows-{rows[0]}-{rows[-1]}.safetensors"

    def _identity(self, step: int, rows: range) -> dict[str, Any]:
        return self._owner | {"step": step, "start": rows.start, "stop": rows.stop}

    def steps(self, row: int) -> list[int]:
        """Returns the steps at which a row has snapshots, in order."""
        return sorted(itertools.chain(*(s for rows, s in self._steps.items() if row in rows)))

    def write(self, step: int, start: int, params: Iterable[PyTree]) -> list[Path]:
        """Saves the policy params of the rows from `start` on. Returns the files, unsynced."""
        self._folder.mkdir(parents=True, exist_ok=True)
        written = []
        for rows, arrays in pytrees.stack_in_pieces(start, map(pytrees.by_name, params)):
            data = to_bytes(arrays, self._identity(step, rows))
            written.append(self.path(step, rows))
            files.replace(written[-1], data, sync=False)
            if step not in self._steps.setdefault(rows, []):
                bisect.insort(self._steps[rows], step)
        return written

    def read(self, step: int, wanted: Iterable[int], template: PyTree) -> Iterator[PyTree]:
        """Yields each wanted row's params, in a template's structure or else by name."""
        having = [rows for rows, steps in self._steps.items() if step in steps]
        rows, held = range(0), None
        for row in wanted:
            if row not in rows:
                rows = next((rows for rows in having if row in rows), range(0))
                if not rows:
                    raise InputError(f"{self._folder} lacks the file of row {row} at step {step}.")
                held = self._open(step, rows, template)
            yield trees.take(held, row - rows.start)

    def _open(self, step: int, rows: range, template: PyTree) -> PyTree:
        path = self.path(step, rows)
        is_latest = self._prefix == "latest"
        if is_latest and path not in self._held and not path.exists():
            raise InputError(f"Training has since replaced {path}. Load the runs again.")
        description, arrays = self._held.get(path) or read_arrays(path, _ArrayFile, "a snapshot")
        if is_latest:  # What has been evaluated can then be exported, however long that took.
            self._held[path] = description, arrays
        if not self._identity(step, rows).items() <= description.items():
            raise InputError(f"{path} belongs to another experiment, or it has been renamed.")
        if template is None:
            return arrays
        arrays = migrations.policy_arrays(arrays, pytrees.by_name(template), (len(rows),))
        return pytrees.fill(template, arrays, (len(rows),), path)

    def roll_back(self, last_steps: Sequence[int]) -> None:
        """Deletes each row's snapshots from after its last step, and any half-written files."""
        for rows, steps in list(self._steps.items()):
            ends = dict(zip(rows, last_steps[rows.start : rows.stop], strict=False))
            while steps and any(end < steps[-1] for end in ends.values()):
                step = steps.pop()
                self._delete(step, rows, {row for row, end in ends.items() if end >= step})
        files.remove_partial(self._folder)

    def delete_before(self, step: float, rows: range) -> None:
        """Deletes some rows' snapshots from before a step."""
        for held, steps in list(self._steps.items()):
            while held.start < rows.stop and rows.start < held.stop and steps and steps[0] < step:
                self._delete(steps.pop(0), held, {*held} - {*rows})

    def _delete(self, step: int, rows: range, kept: set[int]) -> None:
        """Deletes a file, after writing its rows that are kept to files of their own."""
        for is_kept, (first, *rest) in itertools.groupby(rows, kept.__contains__):
            if is_kept:
                arrays = read_arrays(self.path(step, rows), _ArrayFile, "a snapshot")[1]
                params = (trees.take(arrays, np.s_[r - rows.start, ...]) for r in (first, *rest))
                for path in self.write(step, first, params):
                    files.fsync(path)
        self.path(step, rows).unlink()


def to_bytes(tree: PyTree, description: Mapping[str, Any]) -> bytes:
    """Encodes a safetensors file with an entry for each leaf. Its metadata is the description."""
    # safetensors would silently scramble an array that is not in C order.
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in pytrees.by_name(tree).items()}
    whole = {
        "format_version": schema.FORMAT_VERSION,
        **description,
        "sha256": pytrees.digest(arrays),
    }
    return safetensors.numpy.save(arrays, {_METADATA_KEY: files.as_json(whole, None).decode()})


def read_arrays(path: Path, form: Any, kind: str) -> tuple[dict[str, Any], Arrays]:
    """Returns the description and arrays that `to_bytes` encoded, if the file is intact."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text, names = (file.metadata() or {}).get(_METADATA_KEY, "null"), file.keys()
            description = schema.read(text, form, path, kind)
            arrays = {name: file.get_tensor(name) for name in names}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged, or is not a safetensors file: {error}") from None
    if pytrees.digest(arrays) != description["sha256"]:
        raise InputError(f"{path} is damaged: its numbers are not those that were saved.")
    return description, arrays


class _ArrayFile(TypedDict):
    fingerprint: str
    sha256: str


class _PolicyFile(_ArrayFile):
    agent: str
    env: str
    own_parts: list[str]
    settings: dict
    spec: dict
    jax_modes: NotRequired[dict]


def _identity(description: Mapping[str, Any]) -> Any:
    return description["settings"], description["spec"]


def encode_policy(description: Mapping[str, Any], params: PyTree) -> bytes:
    """Encodes one run's policy params, with their description in the file's metadata."""
    fingerprint = schema.fingerprint(_identity(description))
    return to_bytes(params, {**description, "fingerprint": fingerprint})


def read_policy(path: files.PathLike) -> tuple[Path, dict[str, Any], dict[str, np.ndarray]]:
    """Returns the path, description and arrays of a file that `encode_policy` encoded."""
    source = Path(path).expanduser()
    if source.is_dir():
        raise InputError(f"{source} is a directory. Open a run directory with experiment.load.")
    description, arrays = read_arrays(source, _PolicyFile, "a saved policy")
    schema.check_fingerprint(_identity(description), description["fingerprint"], source)
    description = migrations.policy(description)
    schema.validate(description.get("jax_modes"), dict, source, "a saved policy")
    return source, description, arrays
