"""Reading the JSON that describes a saved file, which may be damaged or from a later version."""

import hashlib
import json
from pathlib import Path
from typing import Any

from shoal.agents.experiment.common import files
from shoal.blocks.errors import InputError

FORMAT_VERSION = 2


def _flaw(value: Any, form: Any, where: str) -> str | None:
    """What is wrong with a value. A form is a type, a dict of forms, or a list of one form."""
    kind = type(form) if isinstance(form, dict | list) else form
    if not isinstance(value, kind) or (type(value) is bool and kind is not bool):
        return f"{where} cannot be {value!r:.40}"
    flaws: Any = ()
    if isinstance(form, list):
        flaws = (_flaw(item, form[0], f"{where}[{i}]") for i, item in enumerate(value))
    elif isinstance(form, dict):
        paths = {key: f"{where}.{key}".lstrip(".") for key in form}
        if missing := [paths[key] for key in form if key not in value]:
            return f"it lacks {', '.join(missing)}"
        flaws = (_flaw(value[key], form[key], paths[key]) for key in form)
    return next(filter(None, flaws), None)


def fingerprint(described: Any) -> str:
    """A digest of some plain data, which is the same however its JSON is laid out."""
    floats = json.loads(files.as_json(described, indent=None), parse_int=float)
    return hashlib.sha256(json.dumps(floats, sort_keys=True).encode()).hexdigest()[:16]


def check_fingerprint(described: Any, saved: str, source: Path) -> None:
    """Raises `InputError` unless some data is as it was when `saved` was taken from it."""
    if fingerprint(described) != saved:
        raise InputError(
            f"{source} is damaged or has been edited: its settings are not those that were saved."
        )


def check_form(description: Any, form: dict[str, Any], source: Path, kind: str) -> None:
    """Raises `InputError` unless a description has the keys and types of `form`."""
    if flaw := _flaw(description, form, ""):
        raise InputError(f"{source} is damaged, or is not {kind}: {flaw}.")


def read(text: str | bytes, form: dict[str, Any], source: Path, kind: str) -> dict[str, Any]:
    """A description, if this version can read it and it has the keys and types of `form`."""
    try:
        description: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is damaged: {error}.") from None
    version = description.get("format_version") if isinstance(description, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{source} is not {kind} of Shoal's.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version}, and this Shoal reads up to {FORMAT_VERSION}. "
            "Upgrade Shoal."
        )
    check_form(description, form, source, kind)
    return description
