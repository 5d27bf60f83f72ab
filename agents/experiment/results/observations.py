"""Converting the observation that a user passes a policy into the one that its actor takes."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from dm_env import specs

from shoal.agents.experiment.common import pytrees
from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, EnvSpec, Observation
from shoal.envs import native


def _shapes(leaves: dict[str, Any], leading: tuple[int, ...] = ()) -> str:
    shapes = {
        name.removeprefix("features").removeprefix("/"): (*leading, *leaf.shape)
        for name, leaf in leaves.items()
    }
    return str(shapes[""]) if set(shapes) == {""} else str(shapes)


def _arrays(obs: Observation, wanted: Collection[str]) -> dict[str, Array]:
    """Returns an observation's leaves by name. A list or tuple in one's place is an array."""

    def is_array(path: Any, node: Any) -> bool:
        return type(node) in (list, tuple) and pytrees.path_name(path) in wanted

    leaves = jax.tree.leaves_with_path(obs, is_array, is_leaf_takes_path=True)
    return {pytrees.path_name(path): jnp.asarray(leaf) for path, leaf in leaves}


def _fitted(given: Array, leaf: specs.Array, leading: tuple[int, ...]) -> Array | None:
    """Returns a feature in its spec's shape and dtype, or None if it has another shape."""
    moved = (*leading, *leaf.shape[2:], *leaf.shape[:2])
    if native.may_be_transposed(leaf) and given.shape == moved:
        given = jnp.moveaxis(given, -3, -1)
    return given.astype(spaces.dtype(leaf)) if given.shape == (*leading, *leaf.shape) else None


def without_critic_only(spec: EnvSpec, features: Any) -> Any:
    """Returns those of some features, or of their specs, that a policy needs."""
    if not spec.critic_only:
        return features
    return {name: part for name, part in features.items() if name not in spec.critic_only}


def known_predictions(predictions: dict[str, Array], raw: Any, spec: EnvSpec) -> dict[str, Array]:
    """Leaves out a critic's `value` if an observation lacks any of the features that it needs."""
    features, _ = raw if isinstance(raw, Observation) else native.to_observation(raw)
    is_known = "q_values" in predictions or all(name in features for name in spec.critic_only)
    return {name: x for name, x in predictions.items() if is_known or name != "value"}


def conform(raw: Any, spec: EnvSpec, num_runs: int | None) -> tuple[Observation, bool]:
    """Checks an observation against its spec, and converts it to the spec's structure and dtypes.

    Args:
      raw: an env's own observation, or an `Observation`, whose parts may be in the env's forms.
      spec: the spec that the policy was trained on.
      num_runs: the size of a batch of policies, or None for a single one.

    Returns:
      The observation, and whether it has a first axis with one for each run.
    """
    features, mask = raw if isinstance(raw, Observation) else native.to_observation(raw)
    declared, needs_mask = spec.observation.features, spec.observation.action_mask is not None
    if needs_mask != (mask is not None):
        raise InputError(
            "This policy was trained with an action mask. Pass it as action_mask=..., or as the "
            "observation's entry `action_mask`."
            if needs_mask
            else "This policy was trained without an action mask, and cannot take one."
        )
    if isinstance(features, dict) and not isinstance(declared, dict):
        features = features["features"] if features.keys() == {"features"} else features
    absent = {
        name: declared[name]
        for name in spec.critic_only
        if isinstance(features, dict) and name not in features
    }
    declared = {n: x for n, x in declared.items() if n not in absent} if absent else declared
    wanted = pytrees.by_name(Observation(declared))
    given = _arrays(Observation(features), wanted)
    for leading in [()] if num_runs is None else [(), (num_runs,)]:
        leaves = [_fitted(given[n], leaf, leading) for n, leaf in wanted.items() if n in given]
        if given.keys() == wanted.keys() and all(leaf is not None for leaf in leaves):
            features = jax.tree.unflatten(jax.tree.structure(declared), leaves)
            for name, zeros in spaces.zeros(absent).items():
                features[name] = jax.tree.map(lambda x, n=leading: jax.lax.broadcast(x, n), zeros)
            mask = native.to_agent_mask(spec, mask, leading, jnp) if needs_mask else None
            return Observation(features, mask), bool(leading)
    needed = without_critic_only(spec, (spec.native_observation or spec.observation).features)
    shown = pytrees.by_name(Observation(needed))
    expected = f"This policy takes an observation of shape {_shapes(shown)}"
    if num_runs is not None:
        expected += f" for all of its runs, or {_shapes(shown, (num_runs,))} with one for each"
    raise InputError(f"{expected}, but got {_shapes(given)}. For a batch of envs, use jax.vmap.")
