"""An env with its `env.NAME` settings still open."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Env, HostEnv
from shoal.envs import parameters


def simple_arguments(factory: Callable[..., Any]) -> dict[str, Any]:
    """The arguments of a function or class that a flag can set, with their defaults.

    A default of None leaves the type open. Such an argument counts if its annotation is simple.
    """
    found: dict[str, Any] = {}
    for name, argument in inspect.signature(factory).parameters.items():
        words = str(argument.annotation).replace("typing.", "").replace("Optional", "")
        optional = words.replace("None", "").strip("[] |") in ("bool", "int", "float", "str")
        if type(argument.default) is int and words in ("float", "<class 'float'>"):
            found[name] = float(argument.default)
        elif isinstance(argument.default, bool | int | float | str) or (
            argument.default is None and optional
        ):
            found[name] = argument.default
    return found


class EnvFactory:
    """Makes one env under any settings.

    A setting is either a parameter, which is traced, or an argument of the env's constructor, which
    changes the compiled program. Envs made with the same arguments share `init` and `step`.
    """

    def __init__(
        self,
        name: str,
        build: Callable[..., Env | HostEnv],
        arguments: Mapping[str, Any],
        derive: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        family: str = "",
        required: Mapping[str, str] | None = None,
    ) -> None:
        """Args:
        name: the env's full name.
        build: makes the env from constructor arguments.
        arguments: those that may be set, with their defaults.
        derive: from all parameters, those that follow from the others.
        family: a name that it shares with the envs that the same presets suit.
        required: the settings that a new experiment must give, each with the reason.
        """
        self.name, self.family, self.required = name, family, dict(required or {})
        self._build, self._arguments, self._derive = build, dict(arguments), derive
        self._built: dict[str, Env | HostEnv] = {}

    def _base(self, arguments: Mapping[str, Any]) -> Env | HostEnv:
        key = repr(sorted(arguments.items()))
        if key not in self._built:
            try:
                self._built[key] = self._build(**arguments)
            except InputError:
                raise
            except (
                AssertionError,
                LookupError,
                NotImplementedError,
                TypeError,
                ValueError,
            ) as error:
                if not arguments:
                    raise
                given = ", ".join(f"env.{name}={value}" for name, value in arguments.items())
                raise InputError(f"{self.name} cannot be made with {given}: {error}") from error
        return self._built[key]

    def defaults(self) -> dict[str, Any]:
        """Every setting that a flag can give, with its default."""
        return self._arguments | parameters.scalars(self._base({}).params)

    def make(self, **settings: Any) -> Env | HostEnv:
        """The env under these settings."""
        traced = parameters.fields(self._base({}).params) if settings else {}
        known = self._arguments | traced
        for name in settings.keys() - known.keys():
            hint = did_you_mean(name, known) if known else "It has none."
            raise InputError(f"Unknown setting {name!r} for {self.name}. {hint}")
        env = self._base({name: settings[name] for name in settings.keys() - traced.keys()})
        values = {name: settings[name] for name in settings.keys() & traced.keys()}
        if values and self._derive:
            values = self._derive(parameters.fields(env.params) | values) | values
        return env if isinstance(env, HostEnv) else parameters.with_params(env, **values)
