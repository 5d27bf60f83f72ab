"""Turns a Haiku function of an observation into pure functions that normalise their input."""

from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import normalization, spaces
from shoal.blocks.networks import modes, products
from shoal.blocks.types import EnvSpec, Key, Observation, PyTree


def no_state(key: Key, weights: hk.Params, *inputs: Any, **options: Any) -> hk.Params:
    """The `update_state` of a network that has none."""
    return weights


class Model(NamedTuple):
    """A feed-forward network for one example. `obs_stats` is None without normalisation.

    Attributes:
      init: (key, obs_stats, examples of any further inputs) -> weights.
      apply: (weights, obs_stats, observation, any further inputs) -> outputs.
      update_state: (key, weights, obs_stats, observations [N], any further inputs [N],
        `axis_name=None`) -> the weights, with any running statistics updated from that batch.
    """

    init: Callable[..., hk.Params]
    apply: Callable[..., Any]
    update_state: Callable[..., hk.Params] = no_state


def model(
    spec: EnvSpec, fn: Callable[..., Any], precision: str = "float32", *, critic: bool = False
) -> Model:
    """Transforms a Haiku function of an observation into a `Model`.

    Args:
      spec: the env's spec.
      fn: a Haiku function `fn(observation, *inputs)`. Its features are already normalised, and
        booleans are floats. It may use `dropout`, `hk.BatchNorm` and Haiku's state: see
        `training`. For a random key in acting too, pass one among the inputs.
      precision: "float32", or "bfloat16" to round the operands of the products in its `dense`,
        `mlp` and `Conv` layers. Weights, sums and outputs stay in float32.
      critic: whether it sees the features of `spec.critic_only`, which are otherwise zeros.

    Returns:
      The network's pure functions.

    Examples:
      >>> import numpy as np
      >>> from dm_env import specs
      >>> spec = EnvSpec(Observation(specs.Array((2,), np.float32)), specs.DiscreteArray(3))
      >>> linear = model(spec, lambda obs: hk.Linear(1, name="sum")(obs.features))
      >>> weights = {"sum": {"w": np.ones((2, 1)), "b": np.zeros(1)}}
      >>> linear.apply(weights, None, Observation(np.array([3.0, 4.0]))).tolist()
      [7.0]
    """

    def normalized(obs_stats: PyTree, obs: Observation, *inputs: Any) -> Any:
        features = normalization.normalize_observations(obs_stats, obs.features)
        # Haiku's layers refuse bools.
        features = jax.tree.map(lambda x: x.astype(float) if x.dtype == bool else x, features)
        for name in () if critic else spec.critic_only:
            features = features | {name: jax.tree.map(jnp.zeros_like, features[name])}
        with products.with_precision(precision):
            return fn(obs._replace(features=features), *inputs)

    pure = modes.Transformed(normalized)

    def init(key: Key, obs_stats: PyTree, *inputs: Any) -> hk.Params:
        return pure.init(key, obs_stats, spaces.zeros(spec.observation), *inputs)

    return Model(init, pure.apply, pure.update_state)


def ensemble(model: Model, size: int) -> Model:
    """Makes an ensemble of independently initialised copies of a model.

    Args:
      model: the model to copy.
      size: the number of copies, K.

    Returns:
      A model with the same inputs, whose weights and outputs have a leading axis [K].
    """

    def init(key: Key, *inputs: Any) -> hk.Params:
        return jax.vmap(lambda key: model.init(key, *inputs))(jax.random.split(key, size))

    def apply(weights: hk.Params, *inputs: Any) -> Any:
        return jax.vmap(lambda member: model.apply(member, *inputs))(weights)

    def update_state(key: Key, weights: hk.Params, *inputs: Any, **options: Any) -> hk.Params:
        if not modes.has_modes(weights):
            return weights
        update = jax.vmap(lambda key, member: model.update_state(key, member, *inputs, **options))
        return update(jax.random.split(key, size), weights)

    return Model(init, apply, update_state)
