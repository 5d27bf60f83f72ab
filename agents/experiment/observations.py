"""From the observation that a user hands a policy to the one that its actor takes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.storage import serialization
from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Observation
from shoal.envs import wrappers


def _shapes(leaves: dict[str, Any], leading: tuple[int, ...] = ()) -> str:
    shapes = {
        name.removeprefix("features").removeprefix("/"): (*leading, *leaf.shape)
        for name, leaf in leaves.items()
    }
    return str(shapes[""]) if set(shapes) == {""} else str(shapes)


def conform(raw: Any, spec: Observation, num_runs: int | None) -> tuple[Observation, bool]:
    """Checks an observation against its spec, and gives it the spec's structure and dtypes.

    Args:
      raw: an `Observation`, or a gymnax or Jumanji env's own observation.
      spec: the specs that the policy was trained on.
      num_runs: the size of a batch of policies, or None for a single one.

    Returns:
      The observation, and whether it has a first axis with one for each run.
    """
    wanted = serialization.by_name(spec)
    if isinstance(raw, list | tuple) and not hasattr(raw, "_fields") and "features" in wanted:
        raw = jnp.asarray(raw)
    obs = raw if isinstance(raw, Observation) else wrappers.observe(raw)
    given = {name: jnp.asarray(leaf) for name, leaf in serialization.by_name(obs).items()}
    options = [()] if num_runs is None else [(), (num_runs,)]
    for leading in options:
        if given.keys() == wanted.keys() and all(
            np.shape(given[name]) == (*leading, *leaf.shape) for name, leaf in wanted.items()
        ):
            leaves = [given[name].astype(spaces.dtype(leaf)) for name, leaf in wanted.items()]
            return jax.tree.unflatten(jax.tree.structure(spec), leaves), bool(leading)
    expected = f"This policy takes an observation of shape {_shapes(wanted)}"
    if num_runs is not None:
        expected += f" for all of its runs, or {_shapes(wanted, (num_runs,))} with one for each"
    raise InputError(f"{expected}, but got {_shapes(given)}. For a batch of envs, use jax.vmap.")
