"""From an agent's name, or a user's module, to a learning rule."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shoal.blocks import settings
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Agent, EnvSpec
from shoal.envs import imports

# Each is the module shoal.agents.NAME.
AGENTS = {"ppo": "Proximal policy optimisation: discrete, multi-discrete and continuous actions."}

_COLUMNS_OF_RUNS = {
    "run",
    "seed",
    "status",
    "steps",
    "eval_return",
    "train_return",
    "configuration",
}


class Rule(NamedTuple):
    """A learning rule, by the three things that its module defines."""

    name: str
    Config: Any
    Hypers: Any
    make: Callable[..., Agent]

    @property
    def settings(self) -> dict[str, settings.Setting]:
        """All of its settings: the traced ones, then those of `Config`."""
        return settings.describe(self.Hypers) | settings.describe(self.Config)

    def split(self, values: Mapping[str, Any]) -> tuple[Any, Any]:
        """Its `Config` and `Hypers` from a mapping of settings. Missing ones take defaults."""
        config, hypers = (
            cls(**{name: values[name] for name in settings.describe(cls) if name in values})
            for cls in (self.Config, self.Hypers)
        )
        return config, hypers

    def build(self, spec: EnvSpec, config: Any, **parts: Any) -> Agent:
        """The agent, with those of a user's `network` and `optimizer` that are not None."""
        given = {name: part for name, part in parts.items() if part is not None}
        try:
            inspect.signature(self.make).bind(spec, config, **given)
        except TypeError as error:
            wanted = ", ".join(["spec", "config", *given])
            raise InputError(f"{self.name} must have make({wanted}), but it {error}.") from None
        return self.make(spec, config, **given)


def rule(agent: Any) -> Rule:
    """The rule for a built-in name, `import:MODULE`, or anything with Config, Hypers and make."""
    if not isinstance(agent, str):
        own = getattr(agent, "__name__", type(agent).__name__)
        built_in = {f"shoal.agents.{name}": name for name in AGENTS}
        name, source = built_in.get(own, f"python:{own}"), agent
    elif agent.startswith(imports.PREFIX):
        name, source = agent, imports.load(agent)
        if inspect.isfunction(source) and source.__name__ == "make":
            source = inspect.getmodule(source)
    elif agent in AGENTS:
        name, source = agent, importlib.import_module(f"shoal.agents.{agent}")
    else:
        otherwise = f"Choose from: {', '.join(AGENTS)}; or import:MODULE for your own."
        raise InputError(f"Unknown agent {agent!r}. {did_you_mean(agent, AGENTS, otherwise)}")

    missing = [part for part in ("Config", "Hypers", "make") if not hasattr(source, part)]
    if missing:
        raise InputError(
            f"An agent has Config, Hypers and make. {name} lacks {', '.join(missing)}."
        )
    if not (dataclasses.is_dataclass(source.Config) and dataclasses.is_dataclass(source.Hypers)):
        raise InputError(f"{name}'s Config must be a dataclass, and its Hypers @settings.hypers.")
    if not {"num_envs", "unroll_length"} <= settings.describe(source.Config).keys():
        raise InputError(f"{name}'s Config needs the fields num_envs and unroll_length.")
    found = Rule(name, source.Config, source.Hypers, source.make)
    for taken in found.settings.keys() & _COLUMNS_OF_RUNS:
        raise InputError(f"{name} cannot have a setting named {taken!r}: runs.csv has that column.")
    return found
