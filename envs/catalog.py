"""From a name, or an object of some suite, to an `Env`."""

import importlib
import inspect
from types import ModuleType
from typing import Any

from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Env
from shoal.envs import imports, recipes, wrappers

# Each module has `ids()` and `recipe(id)`.
SUITES = {
    "gymnax": "gymnax_adapter",
    "jumanji": "jumanji_adapter",
    "brax": "brax_adapter",
    "toy": "toy",
}


def _suite(name: str) -> ModuleType:
    return importlib.import_module(f"shoal.envs.{SUITES[name]}")


def comes_from(package: str, thing: Any) -> bool:
    """Like isinstance for a suite's classes, without importing the suite."""
    return any(cls.__module__.split(".")[0] == package for cls in type(thing).__mro__)


def adapt(env: Any) -> Env:
    """A Shoal, gymnax, Jumanji or Brax env, or a gymnax `(env, params)`, as a checked `Env`."""
    if isinstance(env, Env):
        return wrappers.conform(env)
    pair = env if isinstance(env, tuple) and len(env) == 2 else (env, None)
    if comes_from("gymnax", pair[0]):
        return _suite("gymnax").adapt(*pair)
    for suite in ("jumanji", "brax"):
        if comes_from(suite, env):
            return _suite(suite).adapt(env)
    if comes_from("gymnasium", env) or comes_from("dm_env", env):
        raise InputError(
            f"{type(env).__name__} steps on the host, and Shoal trains on envs written in JAX: a "
            "Shoal Env, a gymnax (env, params), or a Jumanji or Brax env."
        )
    raise InputError(
        f"An env must be a Shoal Env, a gymnax (env, params), a Jumanji or a Brax env, not {env!r}."
    )


def _from_object(name: str, source: Any) -> recipes.Recipe:
    if not callable(source):
        return recipes.Recipe(name, lambda: adapt(source), {})
    try:
        inspect.signature(source).bind()
    except TypeError as error:
        raise InputError(f"Every argument of {name} needs a default: {error}.") from None
    return recipes.Recipe(
        name, lambda **arguments: adapt(source(**arguments)), recipes.simple_arguments(source)
    )


def recipe(env: Any) -> recipes.Recipe:
    """The recipe for an env's name, for an env that `adapt` takes, or for a factory of one."""
    if not isinstance(env, str):
        # Like a lambda's, an object's name is in angle brackets: it does not say which env it is.
        kind = type(env[0] if type(env) is tuple and env else env).__name__
        return _from_object(f"python:{getattr(env, '__name__', f'<{kind}>')}", env)
    if env.startswith(imports.PREFIX):
        return _from_object(env, imports.load(env))

    suite, _, env_id = env.rpartition(":")
    if suite and suite not in SUITES:
        hint = did_you_mean(suite, [*SUITES, "import"])
        raise InputError(f"Unknown env suite {suite!r} in {env!r}. {hint}")
    having = [name for name in ([suite] if suite else SUITES) if env_id in _suite(name).ids()]
    if len(having) == 1:
        return _suite(having[0]).recipe(env_id)
    if having:
        options = " or ".join(f"{name}:{env_id}" for name in having)
        raise InputError(f"More than one suite has {env_id!r}. Say {options}.")
    full_names = {known: f"{name}:{known}" for name in SUITES for known in _suite(name).ids()}
    listed = ", ".join(_suite(suite).ids() if suite else full_names.values())
    hint = did_you_mean(env_id, full_names, f"Choose from: {listed}.")
    for known, full_name in full_names.items():
        hint = hint.replace(repr(known), repr(full_name))
    raise InputError(f"Unknown env {env!r}. {hint}")


def make(name: str, **settings: Any) -> Env:
    """Makes an environment.

    Args:
      name: `gymnax:ID`, `jumanji:ID`, `brax:ID`, `toy:ID`, a bare id that only one of those has,
        or `import:MODULE.FACTORY` for a function that returns something that `adapt` takes.
      **settings: the env's parameters, and simple arguments of its constructor.
    """
    return recipe(name).make(**settings)
