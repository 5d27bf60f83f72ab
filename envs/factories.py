"""`EnvFactory`, which makes one env under any `env.NAME` settings."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shoal.blocks.errors import InputError
from shoal.blocks.types import Env, HostEnv
from shoal.envs import parameters, wrappers
from shoal.envs.wrappers import settings as wrapper_settings

SCALAR_TYPES = (bool, int, float, str)
# What constructors raise when they are given a bad argument.
_ARGUMENT_ERRORS = (AssertionError, LookupError, NotImplementedError, TypeError, ValueError)


def _resolve(annotation: Any) -> Any:
    """Returns an annotation as a type, or None if it needs more than the builtins and `typing`."""
    holder = types.SimpleNamespace(__annotations__={"argument": annotation})
    try:
        return typing.get_type_hints(holder, {**vars(typing), "typing": typing})["argument"]
    except (AttributeError, NameError, SyntaxError, TypeError):
        return None


def settable_arguments(constructor: Callable[..., Any]) -> dict[str, Any]:
    """Returns the arguments of a function or class that a flag can set, with their defaults.

    Those are the ones whose default is a bool, a number, a string or a tuple of numbers, or is None
    with no annotation that asks for another kind of object.
    """
    defaults: dict[str, Any] = {}
    for name, argument in inspect.signature(constructor).parameters.items():
        default, annotation = argument.default, argument.annotation
        if isinstance(default, SCALAR_TYPES):
            is_float = type(default) is int and _resolve(annotation) is float
            defaults[name] = float(default) if is_float else default
        elif type(default) is tuple and all(type(item) in (int, float) for item in default):
            has_floats = float in typing.get_args(_resolve(annotation))
            defaults[name] = tuple(map(float, default)) if has_floats else default
        elif default is None and (annotation is argument.empty or _is_plain(_resolve(annotation))):
            defaults[name] = None
    return defaults


def _is_plain(hint: Any) -> bool:
    """Whether an annotation allows a bool, a number, a string or a tuple."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return any(map(_is_plain, typing.get_args(hint)))
    return (typing.get_origin(hint) or hint) in (*SCALAR_TYPES, tuple, Sequence, Any)


class EnvFactory:
    """Makes one env under any settings.

    A setting is either a parameter, which is traced, or an argument of the env's constructor, which
    changes the compiled program. Envs made with the same arguments share `init` and `step`.

    Attributes:
      name: the env's full name.
      family: a name shared by the envs that use the same presets, such as "atari"; or "".
      required: the settings that a new experiment must give, each with the reason.
      episode_metrics: what its envs are to report, as `wrappers.episode_metrics` takes it, or None.
        Set it before any env is made.
    """

    def __init__(
        self,
        name: str,
        build: Callable[..., Env | HostEnv],
        arguments: Mapping[str, Any],
        family: str = "",
        required: Mapping[str, str] | None = None,
    ) -> None:
        """Stores how to make the env. Nothing is built until it is needed.

        Args:
          name: see the attributes.
          build: makes the env from constructor arguments.
          arguments: the constructor arguments that may be set, with their defaults.
          family: see the attributes.
          required: see the attributes.
        """
        self.name, self.family, self.required = name, family, dict(required or {})
        self._build, self._arguments = build, dict(arguments)
        self._cache: dict[str, Env | HostEnv] = {}
        self._wrapped: dict[str, Any] = {}
        self.episode_metrics: str | None = None

    def _build_once(self, arguments: Mapping[str, Any]) -> Env | HostEnv:
        key = repr(sorted(arguments.items()))
        if key not in self._cache:
            try:
                env = self._build(**arguments)
            except _ARGUMENT_ERRORS as error:
                if isinstance(error, InputError) or not arguments:
                    raise
                given = ", ".join(f"env.{name}={value}" for name, value in arguments.items())
                raise InputError(f"{self.name} cannot be made with {given}: {error}") from error
            wanted = self.episode_metrics
            self._cache[key] = wrappers.episode_metrics(env, wanted) if wanted else env
        return self._cache[key]

    def wrapper_defaults(self) -> dict[str, Any]:
        """Returns the settings that add wrappers, with their defaults, which add none.

        A simulator has few of them, and an env's own setting of the same name comes first.
        """
        env = self._build_once({})
        own = self._arguments | parameters.fields(env.params, hidden=True)
        known = (
            wrapper_settings.DEFAULTS if isinstance(env, Env) else wrapper_settings.FOR_SIMULATORS
        )
        return {name: wrapper_settings.DEFAULTS[name] for name in known if name not in own}

    def optional_defaults(self) -> dict[str, Any]:
        """Returns the settings that are stored only where they are chosen: vectors and wrappers."""
        vectors = parameters.vectors(self._build_once({}).params).items()
        return {n: x for n, x in vectors if n not in self._arguments} | self.wrapper_defaults()

    def defaults(self) -> dict[str, Any]:
        """Returns every setting that a flag can set, with its default."""
        own = self._arguments | parameters.scalars(self._build_once({}).params)
        return own | self.optional_defaults()

    def make(self, **settings: Any) -> Env | HostEnv:
        """Returns the env under these settings."""
        traced = parameters.fields(self._build_once({}).params) if settings else {}
        optional = self.wrapper_defaults() if settings else {}
        known = self._arguments | traced | optional
        for name in settings.keys() - known.keys():
            hint = parameters.suggest(name, known)
            raise InputError(f"Unknown setting {name!r} for {self.name}. {hint}")
        arguments = {n: x for n, x in settings.items() if n not in traced | optional}
        env: Any = self._build_once(arguments)
        values = {name: settings[name] for name in settings.keys() & traced.keys()}
        if wanted := {n: settings[n] for n, off in optional.items() if settings.get(n, off) != off}:
            values |= {name: wanted[name] for name in wrapper_settings.TRACED if name in wanted}
            fixed = {name: name in values or value for name, value in wanted.items()}
            if (key := repr((sorted(arguments.items()), fixed))) not in self._wrapped:
                self._wrapped[key] = wrapper_settings.apply(env, wanted)
            env = self._wrapped[key]
        return parameters.with_params(env, **values)
