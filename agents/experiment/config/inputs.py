"""The options that name data to start from, `dataset` and `init_from`, as text for a manifest."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from shoal.agents.experiment.common import pytrees
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.blocks.errors import InputError

MINARI, IN_MEMORY = "minari:", "python:"


class GivenArrays(str):
    """A dataset given as arrays. Its text, which is all that is stored, is their digest."""

    arrays: Arrays


def _given_arrays(raw: Mapping[str, Any]) -> GivenArrays:
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(dict(raw), lambda node: isinstance(node, list)):
        name = pytrees.path_name(path)
        try:
            arrays[name] = np.asarray(leaf)
        except ValueError:
            raise InputError(
                f"The dataset is ragged: the rows of {name} differ in shape."
            ) from None
    numbers = {name: x for name, x in arrays.items() if not x.dtype.hasobject}
    given = GivenArrays(IN_MEMORY + pytrees.digest(numbers)[:12])
    given.arrays = arrays
    return given


def _absolute(path: Any) -> str:
    return str(Path(path).expanduser().absolute())


def dataset(name: str, raw: Any) -> tuple[str, ...]:
    """Parses the sources of a dataset: files, `minari:ID` or dicts of arrays."""
    if isinstance(raw, str) and not Path(raw).expanduser().is_file():
        raw = raw.split(",")
    sources: list[str] = []
    for item in raw if isinstance(raw, list | tuple) else [raw]:
        if isinstance(item, Mapping):
            sources.append(_given_arrays(item))
        elif isinstance(item, str) and item.startswith((MINARI, IN_MEMORY)):
            sources.append(item)
        elif isinstance(item, str | os.PathLike) and os.fspath(item):
            sources.append(_absolute(item))
        else:
            raise InputError(
                f"{name} takes .npz files, minari:ID or dicts of arrays, not {item!r}."
            )
    if not sources:
        raise InputError(f"{name} is an empty list.")
    return tuple(sources)


def parents(name: str, raw: Any) -> str:
    """Parses a run directory or a policy file. Some of a directory's runs are written DIR#3,4."""
    runs = getattr(raw, "_runs", raw)
    if hasattr(runs, "manifest"):
        return f"{_absolute(runs.path)}#{','.join(map(str, runs.table['run']))}"
    if not (isinstance(raw, str | os.PathLike) and os.fspath(raw)):
        raise InputError(
            f"{name} takes a run directory, a policy's file, Runs or a Run, not {raw!r}. To use a "
            "Policy, save it first."
        )
    return _absolute(raw)
