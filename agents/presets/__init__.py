"""Tuned settings, as data: a TOML file for each agent, with a table for each env.

A table's name may have wildcards, or be that of a family, `atari`. Later tables override earlier
ones. The settings were chosen on seeds from 100 on, and the manual's returns are of seeds from 0.
"""

import fnmatch
import tomllib
from importlib import resources
from typing import Any

__all__ = ["lookup"]


def lookup(agent: str, env: str, family: str = "") -> dict[str, Any]:
    """The tuned settings for an agent on an env, by its full name. Empty if there are none."""
    tuned: dict[str, Any] = {}
    for file in resources.files(__name__).iterdir():
        if file.name == f"{agent}.toml":
            for pattern, table in tomllib.loads(file.read_text(encoding="utf-8")).items():
                tuned |= table if pattern == family or fnmatch.fnmatchcase(env, pattern) else {}
    return tuned
