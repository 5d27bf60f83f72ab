"""The agents, and the settings of an agent and of an env, in words for `--help`."""

from typing import Any

from shoal.agents import presets
from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config import registry, sweeps
from shoal.envs import catalog as env_catalog
from shoal.envs import parameters


def sections(agent: Any, env: Any) -> dict[str, dict[str, str]]:
    """Under each heading, names and their meanings. `agent` and `env` may be None."""
    found = {"Agents": {name: one.about for name, one in registry.AGENTS.items()}}
    recipe = env_catalog.factory(env) if env else None
    if agent:
        rule = registry.rule(agent)
        tuned = presets.lookup(rule.name, recipe.name, recipe.family) if recipe else {}
        entries = found[f"Settings of {rule.name} (a sweep of those marked * compiles once)"] = {}
        for name, setting in rule.settings.items():
            traced = "*" if name in rule.Hypers.__dataclass_fields__ else ""
            preset = f" Preset: {parsing.text(tuned[name])}." if name in tuned else ""
            entries[f"{name}={parsing.text(setting.default)}{traced}"] = setting.meaning + preset
    if recipe:
        in_program = parameters.scalars(recipe.make().params)
        names = [
            parsing.label({sweeps.ENV + name: value}) + "*" * (name in in_program)
            for name, value in recipe.defaults().items()
        ]
        found[f"Settings of {recipe.name}"] = dict.fromkeys(names or ["none"], "")
    return found
