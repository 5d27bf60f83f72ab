"""From a name, or an object of some suite, to an `Env` or a `HostEnv`."""

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shoal.blocks import spaces
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Env, HostEnv
from shoal.envs import contract, factories, imports
from shoal.envs.suites import converters
from shoal.envs.suites import dm_env as dm_env_adapter

# Each module has `ids()` and `factory(id)`.
SUITES = {
    "gymnax": "suites.gymnax.adapter",
    "jumanji": "suites.jumanji.adapter",
    "brax": "suites.brax",
    "toy": "toy",
    "envpool": "suites.envpool.adapter",
    "gymnasium": "suites.gymnasium.adapter",
}
# A bare id is looked for in these. The others step on the host, and have the same names.
_ON_DEVICE = ("gymnax", "jumanji", "brax", "toy")


def _suite(name: str) -> ModuleType:
    return importlib.import_module(f"shoal.envs.{SUITES[name]}")


def is_from_package(package: str, thing: Any) -> bool:
    """Like isinstance for a suite's classes, without importing the suite."""
    return any(cls.__module__.split(".")[0] == package for cls in type(thing).__mro__)


def _adapt_simulator(env: Any, make: Callable[..., Any] | None) -> HostEnv:
    kind = type(env).__name__
    if is_from_package("envpool", env):
        raise InputError(
            f"Shoal sizes and seeds EnvPool's pools itself, so it cannot take this {kind}. Name "
            "the task as envpool:ID, and give its options as env.NAME."
        )
    if make is None and (is_from_package("dm_env", env) or hasattr(env, "num_envs")):
        raise InputError(
            f"Training needs many envs, each seeded apart, and this {kind} cannot be copied for "
            "that. Give a function that makes one."
        )
    for name in {"seed", "num_envs"} & getattr(make, "keywords", {}).keys():
        raise InputError(f"env.{name} cannot be set: Shoal gives the factory its {name} itself.")
    if is_from_package("dm_env", env):
        assert make
        return dm_env_adapter.adapt(env, make)
    if any(cls.__name__ == "VectorEnv" for cls in type(env).__mro__):
        return importlib.import_module("shoal.envs.suites.gymnasium.vector").adapt(env, make)
    return _suite("gymnasium").adapt(env, make)


def _has_gymnax_interface(env: Any) -> bool:
    steps = hasattr(env, "step") or hasattr(env, "step_env")
    return steps and callable(getattr(env, "action_space", None))


def _adapt(env: Any, make: Callable[..., Any] | None) -> Env | HostEnv:
    if isinstance(env, Env):
        return contract.conform(env)
    if isinstance(env, HostEnv):
        spaces.check(env.spec)
        return env
    pair = env if isinstance(env, tuple) and len(env) == 2 else (env, None)
    inner, params = converters.unwrap(*pair)
    if any(is_from_package(package, inner) for package in ("gymnasium", "dm_env", "envpool")):
        return _adapt_simulator(inner, make)
    if _has_gymnax_interface(inner):
        return _suite("gymnax").adapt(inner, params)
    for suite in ("jumanji", "brax"):
        if is_from_package(suite, inner):
            return _suite(suite).adapt(inner)
    raise InputError(
        "An env must be a Shoal Env or HostEnv, a gymnax (env, params), or an env of Jumanji, "
        f"Brax, Gymnasium or dm_env, not {env!r}."
    )


def adapt(env: Any) -> Any:
    """An env of any suite, or a function that makes one, as a checked `Env` or `HostEnv`.

    A gymnax env may come as `(env, params)`. A Gymnasium vector env or a `dm_env.Environment` must
    come as a function, which is given `num_envs` or `seed` if it takes that.
    """
    return _adapt(env(), env) if callable(env) else _adapt(env, None)


def _from_object(name: str, source: Any) -> factories.EnvFactory:
    if isinstance(source, ModuleType):
        raise InputError(
            f"{name} is a module. Name the function that makes the env: {name}.FACTORY"
        )
    if not callable(source):
        return factories.EnvFactory(name, lambda: adapt(source), {})
    try:
        inspect.signature(source).bind()
    except TypeError as error:
        raise InputError(f"Every argument of {name} needs a default: {error}.") from None
    return factories.EnvFactory(
        name,
        lambda **arguments: adapt(functools.partial(source, **arguments)),
        factories.simple_arguments(source),
    )


def is_anonymous(name: str) -> bool:
    """Returns whether an env's name stands for a Python object with no name, such as a lambda.

    Two different envs may have the same such name. Manifests store these names.
    """
    return name.startswith("python:<")


def factory(env: Any) -> factories.EnvFactory:
    """The factory for an env's name, for an env that `adapt` takes, or for a factory of one."""
    if not isinstance(env, str):
        # Like a lambda's, an object's name is in angle brackets: it does not say which env it is.
        kind = type(env[0] if type(env) is tuple and env else env).__name__
        return _from_object(f"python:{getattr(env, '__name__', f'<{kind}>')}", env)
    if env.startswith(imports.PREFIX):
        return _from_object(env, imports.load(env))

    suite, _, env_id = env.rpartition(":")
    if imports.registering_module(env):
        imports.load(env)
        found = factory(f"gymnasium:{env_id}")
        found.name = env
        return found
    if suite and suite not in SUITES:
        hint = did_you_mean(suite, [*SUITES, "import"])
        raise InputError(f"Unknown env suite {suite!r} in {env!r}. {hint}")
    searched = [suite] if suite else _ON_DEVICE
    having = [name for name in searched if env_id in _suite(name).ids()]
    if len(having) == 1:
        return _suite(having[0]).factory(env_id)
    if having:
        options = " or ".join(f"{name}:{env_id}" for name in having)
        raise InputError(f"More than one suite has {env_id!r}. Say {options}.")
    is_hosted = bool(suite) and suite not in _ON_DEVICE
    near = searched if is_hosted else _ON_DEVICE
    full_names = {known: f"{name}:{known}" for name in near for known in _suite(name).ids()}
    listed = ", ".join(_suite(suite).ids() if suite else full_names.values())
    otherwise = f"See {suite}'s own list." if is_hosted else f"Choose from: {listed}."
    hint = did_you_mean(env_id, full_names, otherwise)
    for known, full_name in full_names.items():
        hint = hint.replace(repr(known), repr(full_name))
    hosts = "" if suite else " A simulator needs its suite, as in envpool:ID or gymnasium:ID."
    raise InputError(f"Unknown env {env!r}. {hint}{hosts}")


def make(name: str, **settings: Any) -> Any:
    """Makes an environment: an `Env`, or for a simulator on the host a `HostEnv`.

    Args:
      name: `gymnax:ID`, `jumanji:ID`, `brax:ID`, `toy:ID`, a bare id that only one of those has,
        `envpool:ID`, `gymnasium:ID`, or `import:MODULE.FACTORY` for a function that `adapt` takes.
      **settings: the env's parameters, and simple arguments of its constructor.
    """
    return factory(name).make(**settings)
