"""Turns an env's name, or an object from one of the suites, into an `Env` or a `HostEnv`."""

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
from shoal.envs.factories import EnvFactory
from shoal.envs.suites import converters, dm_env

# The module of each suite that has named envs. Each defines `ids()` and `factory(env_id)`.
SUITES = {
    "gymnax": "suites.gymnax.adapter",
    "jumanji": "suites.jumanji.adapter",
    "brax": "suites.brax",
    "toy": "toy",
    "envpool": "suites.envpool.adapter",
    "gymnasium": "suites.gymnasium.adapter",
    "playground": "suites.playground",
    "craftax": "suites.craftax",
    "xminigrid": "suites.xminigrid",
    "navix": "suites.navix",
    "pgx": "suites.pgx.adapter",
}
# An id with no suite is looked up in these only. The others reuse ids, or may not be installed.
JAX_SUITES = ("gymnax", "jumanji", "brax", "toy")


def _suite(name: str) -> ModuleType:
    return importlib.import_module(f"shoal.envs.{SUITES[name]}")


def ids(suite: str) -> list[str]:
    """Returns the ids of one of `SUITES`."""
    return list(_suite(suite).ids())


def is_from_package(package: str, value: Any) -> bool:
    """Returns whether a value's class, or a base of it, is from a package. Imports nothing."""
    return any(cls.__module__.split(".")[0] == package for cls in type(value).__mro__)


def _adapt_simulator(env: Any, make_env: Callable[..., Any] | None) -> HostEnv:
    class_name = type(env).__name__
    if is_from_package("envpool", env):
        raise InputError(
            f"Shoal sizes and seeds EnvPool's pools itself, so it cannot take this {class_name}. "
            "Name the task as envpool:ID, and give its options as env.NAME."
        )
    if make_env is None and (is_from_package("dm_env", env) or hasattr(env, "num_envs")):
        raise InputError(
            f"Training needs many envs, each with its own seed, and this {class_name} cannot be "
            "copied for that. Give a function that makes one."
        )
    for name in {"seed", "num_envs"} & getattr(make_env, "keywords", {}).keys():
        raise InputError(f"env.{name} cannot be set: Shoal gives the factory its {name} itself.")
    if is_from_package("dm_env", env):
        assert make_env
        return dm_env.adapt(env, make_env)
    if any(cls.__name__ == "VectorEnv" for cls in type(env).__mro__):
        return importlib.import_module("shoal.envs.suites.gymnasium.vector").adapt(env, make_env)
    return _suite("gymnasium").adapt(env, make_env)


def _has_gymnax_interface(env: Any) -> bool:
    can_step = hasattr(env, "step") or hasattr(env, "step_env")
    return can_step and callable(getattr(env, "action_space", None))


def _adapt(env: Any, make_env: Callable[..., Any] | None) -> Env | HostEnv:
    if isinstance(env, Env):
        return contract.conform(env)
    if isinstance(env, HostEnv):
        spaces.check(env.spec)
        return env
    env_and_params = env if isinstance(env, tuple) and len(env) == 2 else (env, None)
    inner, params = converters.unwrap(*env_and_params)
    if any(is_from_package(package, inner) for package in ("gymnasium", "dm_env", "envpool")):
        return _adapt_simulator(inner, make_env)
    # A user's subclass of Craftax may change `step`, which the adapter for gymnax honours.
    if type(inner).__module__.startswith("craftax."):
        return _suite("craftax").adapt(inner, params)
    if is_from_package("xminigrid", inner):
        return _suite("xminigrid").adapt(inner, params)
    for package, suite in {
        "mujoco_playground": "playground",
        "navix": "navix",
        "pgx": "pgx",
    }.items():
        if is_from_package(package, inner):
            return _suite(suite).adapt(inner)
    if _has_gymnax_interface(inner):
        return _suite("gymnax").adapt(inner, params)
    for suite in ("jumanji", "brax"):
        if is_from_package(suite, inner):
            return _suite(suite).adapt(inner)
    raise InputError(
        "An env must be a Shoal Env or HostEnv, a gymnax (env, params), or an env of Jumanji, "
        f"Brax, Playground, Craftax, XLand-MiniGrid, Navix, Pgx, Gymnasium or dm_env, not {env!r}."
    )


def adapt(env: Any) -> Any:
    """Converts an env from any supported suite to Shoal's interface, and checks it.

    Args:
      env: a Shoal `Env` or `HostEnv`; an env of any of the suites; or a function that returns
        one. gymnax's, Craftax's and XLand's may come as `(env, params)`. A Gymnasium vector env or
        a `dm_env.Environment` must come as a function, which is passed `num_envs` or `seed`
        respectively if it has that argument.

    Returns:
      An `Env` if the env is written in JAX, and otherwise a `HostEnv`.

    Examples:
      >>> import gymnasium
      >>> from shoal import envs
      >>> env = envs.adapt(gymnasium.make("CartPole-v1"))
      >>> type(env).__name__, env.spec.action.num_values, env.spec.time_limit
      ('HostEnv', 2, 500)
    """
    return _adapt(env(), env) if callable(env) else _adapt(env, None)


def _object_factory(name: str, source: Any) -> EnvFactory:
    """Returns the factory for an env object, or for a function that returns one."""
    if isinstance(source, ModuleType):
        raise InputError(
            f"{name} is a module. Name the function that makes the env: {name}.FACTORY"
        )
    if not callable(source):
        return EnvFactory(name, lambda: adapt(source), {})
    try:
        inspect.signature(source).bind()
    except TypeError as error:
        raise InputError(f"Every argument of {name} needs a default: {error}.") from None
    return EnvFactory(
        name,
        lambda **arguments: adapt(functools.partial(source, **arguments)),
        factories.settable_arguments(source),
    )


def _object_name(env: Any) -> str:
    """Returns `python:NAME`, or for an object with no name `python:<CLASS>`, as for a lambda."""
    class_name = type(env[0] if type(env) is tuple and env else env).__name__
    return f"python:{getattr(env, '__name__', f'<{class_name}>')}"


def is_anonymous(name: str) -> bool:
    """Returns whether an env's name stands for a Python object with no name, such as a lambda.

    Two different envs may share such a name. Stored manifests hold these names, so the form is
    part of the file format.
    """
    return name.startswith("python:<")


def _unknown_env(suite: str, env_id: str, name: str) -> InputError:
    """Returns the error for an id that was not found, with the nearest name as a suggestion."""
    if env_id.startswith("ALE/") and suite in ("", "gymnasium", "envpool"):
        # Gymnasium's raw games lack the usual preprocessing, which EnvPool's have.
        game = f"envpool:{env_id.removeprefix('ALE/').rpartition('-')[0] or env_id[4:]}-v5"
        return InputError(f"Unknown env {name!r}. Did you mean {game!r}?")
    candidates = [suite] if suite and suite not in JAX_SUITES else JAX_SUITES
    full_names = {known: f"{s}:{known}" for s in candidates for known in ids(s)}
    hint = did_you_mean(env_id, full_names, f"See shoal-train --list={suite or 'envs'}.")
    for known, full_name in full_names.items():
        hint = hint.replace(repr(known), repr(full_name))
    if not suite:
        hint += " Any other env needs its suite, as in envpool:ID, gymnasium:ID or pgx:ID."
    return InputError(f"Unknown env {name!r}. {hint}")


def factory(env: Any, episode_metrics: str | None = None) -> EnvFactory:
    """Returns the factory for a name that `make` takes, or for anything that `adapt` takes."""
    found = _factory(env)
    found.episode_metrics = episode_metrics
    return found


def _factory(env: Any) -> EnvFactory:
    if not isinstance(env, str):
        return _object_factory(_object_name(env), env)
    if env.startswith(imports.PREFIX):
        return _object_factory(env, imports.load(env))

    suite, _, env_id = env.rpartition(":")
    if imports.registering_module(env):
        imports.load(env)
        registered = _factory(f"gymnasium:{env_id}")
        registered.name = env
        return registered
    if suite and suite not in SUITES:
        hint = did_you_mean(suite, [*SUITES, "import"])
        raise InputError(f"Unknown env suite {suite!r} in {env!r}. {hint}")
    searched = [suite] if suite else JAX_SUITES
    matches = [name for name in searched if env_id in _suite(name).ids()]
    if not matches:
        raise _unknown_env(suite, env_id, env)
    if len(matches) > 1:
        options = " or ".join(f"{name}:{env_id}" for name in matches)
        raise InputError(f"More than one suite has {env_id!r}. Say {options}.")
    return _suite(matches[0]).factory(env_id)


def make(name: str, **settings: Any) -> Any:
    """Makes an environment from its name.

    Args:
      name: `gymnax:ID`, `jumanji:ID`, `brax:ID`, `toy:ID`, a bare id that only one of those has,
        `SUITE:ID` for `playground`, `craftax`, `xminigrid`, `navix`, `pgx`, `envpool` or
        `gymnasium`, or `import:MODULE.FACTORY` for a function that `adapt` takes.
      **settings: the env's parameters, and those of its constructor's arguments whose defaults are
        numbers, bools, strings, None, or tuples of numbers.

    Returns:
      An `Env` if the env is written in JAX, and a `HostEnv` if it is a simulator on the host.

    Examples:
      >>> import jax
      >>> from shoal import envs
      >>> env = envs.make("toy:constant", reward=2.0)
      >>> state, timestep = env.init(jax.random.key(0), env.params)
      >>> state, timestep = env.step(jax.random.key(1), state, 0)
      >>> float(timestep.reward), bool(timestep.last())
      (2.0, True)
    """
    return factory(name).make(**settings)
