"""Reads and changes an env's parameters by name."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from shoal.blocks import trees
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Env, EnvSpec, PyTree

_MAX_SIZE = 4096  # A larger array is data, and is not offered as a setting.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Extended:
    """An inner env's parameters, those that a wrapper adds, and the names of those that it sets."""

    inner: PyTree
    added: dict[str, Any]
    hidden: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    def __getattr__(self, name: str) -> Any:
        if "added" not in vars(self) or name not in fields(self):
            raise AttributeError(f"The env has no parameter {name!r}.")
        return fields(self)[name]


def fields(params: PyTree, hidden: bool = False) -> dict[str, Any]:
    """Returns the fields of a dataclass, a named tuple or a dict. Anything else has none."""
    if isinstance(params, Extended):
        inner = fields(params.inner, hidden).items()
        return {name: x for name, x in inner if hidden or name not in params.hidden} | params.added
    if dataclasses.is_dataclass(params) and not isinstance(params, type):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    if hasattr(params, "_asdict"):
        return params._asdict()
    return dict(params) if isinstance(params, Mapping) else {}


def scalars(params: PyTree) -> dict[str, Any]:
    """Returns the parameters that a flag can set (numbers, bools and strings) as Python values."""
    settable = (bool, int, float, str, np.generic, np.ndarray, jax.Array)
    return {
        name: np.asarray(value).item()
        for name, value in fields(params).items()
        if isinstance(value, settable) and np.ndim(value) == 0 and not trees.is_key(value)
    }


def _is_vector(value: Any) -> bool:
    if type(value) is tuple:
        return bool(value) and all(type(item) in (int, float) for item in value)
    is_array = isinstance(value, np.ndarray | jax.Array) and not trees.is_key(value)
    return is_array and value.dtype.kind in "biuf" and value.ndim > 0 and value.size <= _MAX_SIZE


def vectors(params: PyTree) -> dict[str, np.ndarray]:
    """Returns the parameters that are small arrays, or tuples of numbers, as arrays."""
    return {name: np.asarray(x) for name, x in fields(params).items() if _is_vector(x)}


def _in_form_of(name: str, old: Any, new: Any) -> Any:
    """Gives a list of numbers, as a setting has, the form of the vector that it replaces."""
    if not (_is_vector(old) and isinstance(new, tuple | list)):
        return new
    if np.size(new) != np.size(old):
        raise InputError(f"{name} needs {np.size(old)} numbers, and this has {np.size(new)}.")
    return tuple(new) if type(old) is tuple else np.asarray(new, old.dtype).reshape(old.shape)


def replace(params: PyTree, **values: Any) -> PyTree:
    """Returns a copy of a dataclass, a named tuple or a dict with some fields replaced."""
    if not values:
        return params
    if isinstance(params, Extended):
        added = {name: values.pop(name, old) for name, old in params.added.items()}
        return Extended(replace(params.inner, **values), added, params.hidden)
    if hasattr(params, "_replace"):
        return params._replace(**values)
    if isinstance(params, Mapping):
        return {**params, **values}
    return dataclasses.replace(params, **values)


def updated(env: Env, params: PyTree, values: Mapping[str, Any]) -> PyTree:
    """As `replace`, but also updates the parameters that the env computes from those."""
    given = fields(params, hidden=True) | dict(values)
    derived = env.derive_params(given, set(values)) if env.derive_params else {}
    return replace(params, **derived | dict(values))


def spec_with(env: Env, params: PyTree) -> EnvSpec:
    """Returns an env's spec under other parameters. What they do not change stays as it is."""
    if not env.spec_for:
        return env.spec
    if params is env.params:
        env.spec_for(params)  # It raises `InputError` for values that it cannot take.
        return env.spec
    pairs = zip(EnvSpec._fields, env.spec_for(env.params), env.spec_for(params), strict=True)
    changes: dict[str, Any] = {name: new for name, old, new in pairs if new != old}
    return env.spec._replace(**changes)


def suggest(name: str, known: Collection[str]) -> str:
    """Returns the sentence that ends the error for an unknown setting or parameter."""
    return did_you_mean(name, known) if known else "It has none."


def check_positive(name: str, value: float | None) -> None:
    """Raises `InputError` if the setting `env.NAME`, a count, is below 1. None means unset."""
    if value is not None and value < 1:
        raise InputError(f"env.{name} = {value} must be at least 1.")


def with_params(env: Env, **values: Any) -> Env:
    """Changes some of an env's parameters.

    Args:
      env: an env in JAX.
      **values: new values, by their names in `env.params`.

    Returns:
      An env with the same `init` and `step`, the new parameters, and a spec that matches them.

    Examples:
      >>> from shoal import envs
      >>> env = envs.with_params(envs.make("toy:counter"), length=5)
      >>> env.params.length, env.spec.time_limit
      (5, 5)
    """
    if not values:
        return env
    known = fields(env.params)
    for name in values.keys() & fields(env.params, hidden=True).keys() - known.keys():
        raise InputError(
            f"{name} cannot be set, since a wrapper varies it. If a setting asks for that, turn it "
            "off with env.randomize=none or env.per_copy=none."
        )
    for name in values.keys() - known.keys():
        raise InputError(f"The env has no parameter {name!r}. {suggest(name, known)}")
    values = {name: _in_form_of(name, known[name], new) for name, new in values.items()}
    params = updated(env, env.params, values)
    return env._replace(params=params, spec=spec_with(env, params))
