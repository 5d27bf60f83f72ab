"""Tuned settings, as data: one TOML file for each agent, with a table for each env.

A table's name is an env's name, which may have wildcards, or a family such as `atari`. Later tables
override earlier ones. Tuning used seeds of 100 and above, and the manual reports seeds from 0.
"""

import fnmatch
import tomllib
from importlib import resources
from typing import Any

__all__ = ["lookup"]


def lookup(agent: str, env: str, family: str = "") -> dict[str, Any]:
    """Looks up an agent's tuned settings for an env.

    Args:
      agent: the agent's name, such as "ppo".
      env: the env's full name, such as "gymnax:CartPole-v1".
      family: the env's family, such as "atari", if it has one.

    Returns:
      The settings by name, which is empty if there is no preset.
    """
    tuned: dict[str, Any] = {}
    for file in resources.files(__name__).iterdir():
        if file.name == f"{agent}.toml":
            for pattern, table in tomllib.loads(file.read_text(encoding="utf-8")).items():
                tuned |= table if pattern == family or fnmatch.fnmatchcase(env, pattern) else {}
    return tuned
