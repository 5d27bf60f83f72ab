"""A Haiku function of an observation as a pure pair, with the normaliser in front."""

from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax

from shoal.blocks import normalization, spaces
from shoal.blocks.types import EnvSpec, Key, Observation, PyTree


class Model(NamedTuple):
    """A network for one example. `obs_stats` is None where observations are not normalised.

    Attributes:
      init: (key, obs_stats, examples of any further inputs) -> weights.
      apply: (weights, obs_stats, observation, any further inputs) -> outputs.
    """

    init: Callable[..., hk.Params]
    apply: Callable[..., Any]


def model(spec: EnvSpec, fn: Callable[..., Any]) -> Model:
    """Transforms `fn(observation, ...)`, which sees flags as floats. Any key must be an input."""

    def normalized(obs_stats: PyTree, obs: Observation, *inputs: Any) -> Any:
        features = normalization.normalize_observations(obs_stats, obs.features)
        # Haiku's layers refuse bools.
        features = jax.tree.map(lambda x: x.astype(float) if x.dtype == bool else x, features)
        return fn(obs._replace(features=features), *inputs)

    pure: Any = hk.without_apply_rng(hk.transform(normalized))

    def init(key: Key, obs_stats: PyTree, *inputs: Any) -> hk.Params:
        return pure.init(key, obs_stats, spaces.zeros(spec.observation), *inputs)

    return Model(init, pure.apply)


def ensemble(one: Model, size: int) -> Model:
    """`size` independent copies of a model. Weights and outputs gain a first axis over them."""

    def init(key: Key, *inputs: Any) -> hk.Params:
        return jax.vmap(lambda key: one.init(key, *inputs))(jax.random.split(key, size))

    def apply(weights: hk.Params, *inputs: Any) -> Any:
        return jax.vmap(lambda own: one.apply(own, *inputs))(weights)

    return Model(init, apply)
