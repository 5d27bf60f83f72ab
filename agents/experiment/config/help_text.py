"""The agents, and the settings of an agent and of an env, in words for `--help`."""

from typing import Any

from shoal.agents import presets
from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config import registry, sweeps
from shoal.envs import catalog, parameters


def describe_settings(agent: Any = None, env: Any = None) -> dict[str, dict[str, str]]:
    """Lists the built-in agents, and the settings of an agent and of an env, as `--help` does.

    Args:
      agent: an agent as `train` takes it, or None.
      env: an env as `train` takes it, or None.

    Returns:
      Under each heading, the meaning of each agent or of each NAME=DEFAULT.
    """
    sections = {"Agents": {name: built_in.about for name, built_in in registry.AGENTS.items()}}
    factory = catalog.factory(env) if env else None
    if agent:
        rule = registry.rule(agent)
        tuned = presets.lookup(rule.name, factory.name, factory.family) if factory else {}
        lines = sections[f"Settings of {rule.name} (a sweep of those marked * compiles once)"] = {}
        for name, setting in rule.settings.items():
            traced = "*" if name in rule.Hypers.__dataclass_fields__ else ""
            preset = f" Preset: {parsing.text(tuned[name])}." if name in tuned else ""
            lines[f"{name}={parsing.text(setting.default)}{traced}"] = setting.meaning + preset
    if factory:
        params = parameters.scalars(factory.make().params)
        names = [
            parsing.label({sweeps.ENV + name: value}) + "*" * (name in params)
            for name, value in factory.defaults().items()
        ]
        sections[f"Settings of {factory.name}"] = dict.fromkeys(names or ["none"], "")
    return sections
