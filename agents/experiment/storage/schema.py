"""Reading the JSON that describes a saved file, which may be damaged or from a later version."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from shoal.agents.experiment.common import files
from shoal.blocks.errors import InputError

FORMAT_VERSION = 2


def keys(**types: Any) -> Any:
    """Returns the schema of an object that has at least these keys, as a TypedDict."""
    return TypedDict("Object", types)  # type: ignore[operator]


def list_of(**types: Any) -> Any:
    """Returns the schema of a list of such objects."""
    return list[keys(**types)]  # type: ignore[misc]


def fingerprint(data: Any) -> str:
    """Returns a digest of plain data, which is the same however its JSON is laid out."""
    floats = json.loads(files.as_json(data, indent=None), parse_int=float)
    return hashlib.sha256(json.dumps(floats, sort_keys=True).encode()).hexdigest()[:16]


def check_fingerprint(data: Any, saved: str, source: Path) -> None:
    """Raises `InputError` unless `data` still has the fingerprint that was saved with it."""
    if fingerprint(data) != saved:
        raise InputError(
            f"{source} is damaged or has been edited: its settings are not those that were saved."
        )


def validate(data: Any, schema: Any, source: Path, kind: str) -> None:
    """Raises `InputError` unless `data` has the keys and types of a TypedDict. It may have more."""
    try:
        msgspec.convert(data, schema)
    except msgspec.ValidationError as error:
        raise InputError(f"{source} is damaged, or is not {kind}: {error}.") from None


def read(text: str | bytes, schema: Any, source: Path, kind: str) -> dict[str, Any]:
    """Parses JSON, and checks its format version and its schema. `kind` names it in errors."""
    try:
        data: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is damaged: {error}.") from None
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{source} is not {kind} of Shoal's.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version}, and this Shoal reads up to {FORMAT_VERSION}. "
            "Upgrade Shoal."
        )
    validate(data, schema, source, kind)
    return data
