"""Tuned settings, as data: a TOML file for each agent, with a table for each env."""

import tomllib
from importlib import resources
from typing import Any

__all__ = ["lookup"]


def lookup(agent: str, env: str) -> dict[str, Any]:
    """The tuned settings for an agent on an env, by its full name. Empty if there are none."""
    for file in resources.files(__name__).iterdir():
        if file.name == f"{agent}.toml":
            return tomllib.loads(file.read_text(encoding="utf-8")).get(env, {})
    return {}
