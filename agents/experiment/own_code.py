"""Users' own agents, envs, networks and optimisers, of which files hold only the names."""

import hashlib
import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shoal.blocks.errors import InputError
from shoal.envs import imports


def is_own(name: str) -> bool:
    """Whether an agent's or an env's name stands for a user's code."""
    return name.startswith((imports.PREFIX, "python:"))


def require(subject: object, saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Raises `InputError` for the parts that were the user's own, and are None in `given`.

    Code that a file names is never imported on its say-so.
    """
    own = [part for part in ("agent", "env") if is_own(saved[part])] + saved["own_parts"]
    if absent := [part for part in own if part in given and given[part] is None]:
        names = {part: saved.get(part, "") for part in absent}
        flags = [f"--{part}={name}" for part, name in names.items() if name.startswith("import:")]
        in_python = f"from Python, as {', '.join(f'{part}=...' for part in absent)}"
        how = f"{' '.join(flags)}; or {in_python}" if len(flags) == len(absent) else in_python
        raise InputError(
            f"{subject} was trained with your own {' and '.join(absent)}, and code is not saved. "
            f"Give it again: {how}"
        )


def digests(names: Iterable[str]) -> dict[str, str]:
    """For each `import:` name, the SHA-256 of the file that defines it, if there is one."""
    found = {}
    for name in (name for name in names if name.startswith(imports.PREFIX)):
        source = getattr(inspect.getmodule(imports.load(name)), "__file__", None)
        if source and Path(source).is_file():
            found[name] = hashlib.sha256(Path(source).read_bytes()).hexdigest()
    return found
