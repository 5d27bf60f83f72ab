"""Tuned settings, as data: one TOML file for each agent, with a table for each env.

A table's name is an env's name, which may have wildcards, a family such as `atari`, or
`FAMILY:PRESET` for one that is asked for by name. Later tables override earlier ones.
A table `*:PRESET` is asked for by name on any env, and then applies alone.
Tuning used seeds from 100 to 199, and a study's own. The manual reports other seeds.
"""

import fnmatch
import tomllib
from importlib import resources
from typing import Any

from shoal.blocks.errors import InputError

__all__ = ["lookup", "tables"]


def tables(agent: str) -> dict[str, dict[str, Any]]:
    """Reads all of an agent's presets.

    Args:
      agent: the agent's name, such as "ppo".

    Returns:
      The settings in each table, by its name. It is empty if the agent has no presets.
    """
    for file in resources.files(__name__).iterdir():
        if file.name == f"{agent}.toml":
            return tomllib.loads(file.read_text(encoding="utf-8"))
    return {}


def lookup(agent: str, env: str, family: str = "", name: str = "auto") -> dict[str, Any]:
    """Looks up an agent's tuned settings for an env.

    Args:
      agent: the agent's name, such as "ppo".
      env: the env's full name, such as "gymnax:CartPole-v1".
      family: the env's family, such as "atari", if it has one.
      name: "auto", or a preset's name, such as "100k", whose table then applies too.

    Returns:
      The settings by name, which is empty if there is no preset.

    Raises:
      InputError: if the agent has no preset of that name for this family.
    """
    known, named, tuned = tables(agent), f"{family}:{name}", dict[str, Any]()
    if f"*:{name}" in known:
        return known[f"*:{name}"]
    if name != "auto" and named not in known:
        raise InputError(
            f"{agent} has no preset {name!r} for {env}. See shoal-train --list=presets."
        )
    for pattern, table in known.items():
        tuned |= table if pattern in (family, named) or fnmatch.fnmatchcase(env, pattern) else {}
    return tuned
