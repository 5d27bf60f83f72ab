"""Users' own agents, envs, networks and optimisers, of which files hold only the names."""

import ast
import hashlib
import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from shoal.blocks.errors import InputError
from shoal.envs import imports

PARTS = ("agent", "env", "network", "optimizer")

# Taken now, because a forked process has the modules of its parent.
_STARTED = psutil.Process().create_time()


def is_imported(name: str) -> bool:
    """Whether an agent's or an env's name makes Shoal import a user's module."""
    return name.startswith(imports.PREFIX) or imports.registering_module(name) is not None


def is_own(name: str) -> bool:
    """Whether an agent's or an env's name stands for a user's code."""
    return is_imported(name) or name.startswith("python:")


def require(subject: object, saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Raises `InputError` for the parts that were the user's own, and are None in `given`.

    A name in a file never makes Shoal import code.
    """
    users = [part for part in ("agent", "env") if is_own(saved[part])] + saved["own_parts"]
    if absent := [part for part in users if part in given and given[part] is None]:
        names = {part: saved.get(part, "") for part in absent}
        flags = [f"--{part}={name}" for part, name in names.items() if is_imported(name)]
        in_python = f"from Python, as {', '.join(f'{part}=...' for part in absent)}"
        how = f"{' '.join(flags)}; or {in_python}" if len(flags) == len(absent) else in_python
        raise InputError(
            f"{subject} was trained with your own {' and '.join(absent)}, and code is not saved. "
            f"Give it again: {how}"
        )


def _files(root: Path, module: str) -> Iterator[Path]:
    """Yields the source files under `root` that importing a dotted name would run."""
    for part in filter(None, module.split(".")):
        root /= part
        yield from filter(Path.is_file, (root / "__init__.py", root.with_suffix(".py")))


def _imported_by(source: Path, root: Path) -> Iterator[Path]:
    """Yields the files under `root` that a file's import statements name."""
    try:
        tree = ast.parse(source.read_bytes())
    except (SyntaxError, ValueError):
        return  # It is being edited, or is never imported. Its own text still counts.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files(root, alias.name)
        elif isinstance(node, ast.ImportFrom):
            base = source.joinpath(*[".."] * node.level).resolve() if node.level else root
            for alias in node.names:
                yield from _files(base, f"{node.module or ''}.{alias.name}")


def _sources(name: str) -> dict[Path, ModuleType | None]:
    """The files of a name's module and of the user's others that it imports, each as loaded."""
    module = inspect.getmodule(imports.load(name))
    defining = getattr(module, "__file__", None)
    dotted = imports.registering_module(name) or name.removeprefix(imports.PREFIX)
    package = sys.modules[dotted.partition(".")[0]]
    places = getattr(package, "__path__", None) or [getattr(package, "__file__", None)]
    root = Path(next(iter(places)) or ".").resolve().parent
    found = list(_files(root, dotted))
    # An installed package's neighbours are other libraries, and are not followed.
    if root.name in ("site-packages", "dist-packages") or package.__name__ == "shoal" or not found:
        return {Path(defining): module} if defining and Path(defining).is_file() else {}
    for source in found:
        for other in _imported_by(source, root):
            if other not in found and not other.is_relative_to(root / "shoal"):
                found.append(other)
    names = (os.path.relpath(path.with_suffix(""), root).replace(os.sep, ".") for path in found)
    loaded = (sys.modules.get(name.removesuffix(".__init__")) for name in names)
    return dict(zip(found, loaded, strict=True))


def _digest(name: str) -> str:
    """The SHA-256 of a name's files, with a mark of this process's modules if those may differ.

    Python keeps no record of the text that it ran, so the files stand for the code only if none
    has changed since the first of the modules could have been loaded.
    """
    sources = _sources(name)
    parts = [*map(Path.read_bytes, sources)] or [os.urandom(16)]
    modules = [*filter(None, sources.values())]
    since = min((imports.LOADED_AFTER.get(m.__name__, _STARTED) for m in modules), default=_STARTED)
    # Unlike the time of modification, this path also moves when an older file is put back.
    if any(path.stat().st_ctime > since for path in sources):
        # A reload gives a module a new spec, and so a new mark.
        parts += [vars(m.__spec__ or m).setdefault("_shoal_mark", os.urandom(16)) for m in modules]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def digests(names: Iterable[str]) -> dict[str, str]:
    """Returns a digest for each imported name. Two are equal only if the same code runs."""
    return {name: _digest(name) for name in names if is_imported(name)}
