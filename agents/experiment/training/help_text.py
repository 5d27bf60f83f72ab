"""The agents, presets, envs and settings, in words for `--help` and `--list`."""

from typing import Any

from shoal.agents import presets
from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config import registry, sweeps
from shoal.envs import catalog, parameters
from shoal.envs.wrappers import settings as wrapper_settings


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
            lines[f"{name}={parsing.brief(setting.default)}{traced}"] = setting.meaning + preset
    if factory:
        params = {*parameters.fields(factory.make().params)}
        params |= factory.wrapper_defaults().keys() & wrapper_settings.TRACED
        names = [
            parsing.label({name: setting.default}) + "*" * (name.removeprefix(sweeps.ENV) in params)
            for name, setting in sweeps.SettingsSchema(None, factory).settings.items()
        ]
        sections[f"Settings of {factory.name}"] = dict.fromkeys(names or ["none"], "")
    return sections


def describe_catalog(what: str, agent: str | None = None) -> dict[str, dict[str, str]]:
    """Lists the agents, the presets or the envs, as `--list` does.

    Args:
      what: "agents", "presets", "envs" for the suites that are written in JAX, or one suite's name,
        such as "envpool".
      agent: the agent whose presets to list, with their settings. By default, all agents' names.

    Returns:
      Under each heading, a line about each entry.
    """
    parsing.check_choice("list", what, ("agents", "presets", "envs", *catalog.SUITES))
    if what == "agents":
        return describe_settings()
    if what == "presets" and agent:
        tables = presets.tables(registry.rule(agent).name)
        lines = {name: parsing.label(table) for name, table in tables.items()}
        return {f"Presets of {agent}": lines or {"none": ""}}
    if what == "presets":
        names = {name: ", ".join(presets.tables(name)) or "none" for name in registry.AGENTS}
        return {"Presets (add --agent for their settings; FAMILY:NAME needs --preset=NAME)": names}
    suites = catalog.JAX_SUITES if what == "envs" else [what]
    sections = {f"Envs of {s}": {f"{s}:{name}": "" for name in catalog.ids(s)} for s in suites}
    others = {f"--list={suite}": "" for suite in catalog.SUITES if suite not in suites}
    return sections | ({"For the other suites": others} if what == "envs" else {})
