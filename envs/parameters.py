"""Reading and changing an env's parameters by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from shoal.blocks import trees
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Env, PyTree


def fields(params: PyTree) -> dict[str, Any]:
    """The named parts of a dataclass, a named tuple or a dict."""
    if dataclasses.is_dataclass(params) and not isinstance(params, type):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    if hasattr(params, "_asdict"):
        return params._asdict()
    return dict(params) if isinstance(params, Mapping) else {}


def scalars(params: PyTree) -> dict[str, Any]:
    """The parameters that a flag can set: single numbers, flags and texts, as Python values."""
    simple = (bool, int, float, str, np.generic, np.ndarray, jax.Array)
    return {
        name: np.asarray(value).item()
        for name, value in fields(params).items()
        if isinstance(value, simple) and np.ndim(value) == 0 and not trees.is_key(value)
    }


def replace(params: PyTree, **values: Any) -> PyTree:
    """A dataclass, a named tuple or a dict with other values in some of its fields."""
    if hasattr(params, "_replace"):
        return params._replace(**values)
    if isinstance(params, Mapping):
        return {**params, **values}
    return dataclasses.replace(params, **values)


def with_params(env: Env, **values: Any) -> Env:
    """The same env with some of its parameters changed, and its spec to match."""
    if not values:
        return env
    known = fields(env.params)
    for name in values.keys() - known.keys():
        hint = did_you_mean(name, known) if known else "It has none."
        raise InputError(f"The env has no parameter {name!r}. {hint}")
    params = replace(env.params, **values)
    return env._replace(params=params, spec=env.spec_for(params) if env.spec_for else env.spec)
