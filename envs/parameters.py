"""Reads and changes an env's parameters by name."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from shoal.blocks import trees
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Env, PyTree


def fields(params: PyTree) -> dict[str, Any]:
    """Returns the fields of a dataclass, a named tuple or a dict. Anything else has none."""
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


def replace(params: PyTree, **values: Any) -> PyTree:
    """Returns a copy of a dataclass, a named tuple or a dict with some fields replaced."""
    if hasattr(params, "_replace"):
        return params._replace(**values)
    if isinstance(params, Mapping):
        return {**params, **values}
    return dataclasses.replace(params, **values)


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
    for name in values.keys() - known.keys():
        raise InputError(f"The env has no parameter {name!r}. {suggest(name, known)}")
    params = replace(env.params, **values)
    return env._replace(params=params, spec=env.spec_for(params) if env.spec_for else env.spec)
