"""The Q-network of DQN and its descendants, with dueling, noisy and distributional heads.

`q_policy.model` is the other Q-network. It has memory and scores items one by one, but it predicts
only expected returns. The two lay out their weights differently.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import actions, networks, q_policy, supports
from shoal.blocks.action_values import ActionValues, Atoms, Means, Quantiles
from shoal.blocks.types import Actor, ActorInput, Array, EnvSpec, Key, Observation, PyTree, Scalar

__all__ = ["HeadSettings", "Predict", "QNetwork"]

Predict: TypeAlias = Callable[[Observation, Key | None], ActionValues]
"""A Q-network bound to its weights: (observation, key) -> predicted returns.

The key samples IQN's quantile levels. With None, the levels are evenly spaced.
"""


class HeadSettings(networks.TorsoSettings, Protocol):
    """What `QNetwork` reads from an agent's `Config`. `settings.shared` declares each field."""

    @property
    def head(self) -> str: ...
    @property
    def dueling(self) -> bool: ...
    @property
    def noisy(self) -> bool: ...
    @property
    def noise_scale(self) -> float: ...
    @property
    def num_atoms(self) -> int: ...
    @property
    def min_value(self) -> float: ...
    @property
    def max_value(self) -> float: ...
    @property
    def num_quantiles(self) -> int: ...


class QNetwork:
    """A feed-forward network from one observation to the `ActionValues` of its actions.

    Args:
      spec: the env's spec, with discrete actions.
      config: the settings of the torso and of the head.
      network: your own torso, which replaces all the hidden layers that `config` describes.
      precision: that of the matrix products, as for `networks.model`.

    Attributes:
      choices: the env's actions, in the order of the predictions.
      adaptive_support: whether the head is categorical, with a support that `bound` scales.
    """

    def __init__(
        self,
        spec: EnvSpec,
        config: HeadSettings,
        network: q_policy.Network | None = None,
        *,
        precision: str = "float32",
    ) -> None:
        self.choices, self._config = actions.Choices(spec), config
        unbounded = math.isinf(config.max_value - config.min_value)
        self.adaptive_support = config.head == "categorical" and unbounded
        # The head gets the last hidden layer, so that it is dueling and noisy, as in the papers.
        self._head_sizes: Sequence[int] = () if network else config.hidden_sizes[-1:]
        torso, torso_sizes = networks.Torso.of(spec, config), config.hidden_sizes[:-1]
        if torso.is_residual:  # Its sizes count blocks, which the head has none of.
            torso_sizes, self._head_sizes = config.hidden_sizes, ()
        elif config.head == "implicit" and not torso_sizes and torso.kind == "mlp":
            # The levels multiply the embedding, which must not be raw features: they may be 0.
            torso_sizes = config.hidden_sizes
        torso = dataclasses.replace(torso, hidden_sizes=torso_sizes)
        self._layer_norm = torso.layer_norm
        self._embed = networks.embedder(torso, network, "obs")
        self._model = networks.model(spec, self._predict, precision)
        self._torso = networks.model(spec, self._embed, precision)

    def _head(self, embedding: Array, num_outputs: int, noise_key: Key | None) -> Array:
        noisy = networks.noisy_layers(noise_key, self._config.noise_scale)
        return networks.q_head(
            embedding,
            (self.choices.size, num_outputs),
            self._head_sizes,
            self._config.activation,
            dueling=self._config.dueling,
            layer=noisy if self._config.noisy else None,
            layer_norm=self._layer_norm,
        )

    def _predict(
        self, obs: Observation, noise_key: Key | None, level_key: Key | None, bound: Scalar
    ) -> ActionValues:
        config, embedding = self._config, self._embed(obs)
        if config.head == "mean":
            return Means(self._head(embedding, 1, noise_key)[:, 0])
        if config.head == "categorical":
            support = supports.atoms(config.min_value, config.max_value, config.num_atoms, bound)
            return Atoms(self._head(embedding, config.num_atoms, noise_key), support)
        levels = (jnp.arange(config.num_quantiles) + 0.5) / config.num_quantiles
        if config.head == "quantile":
            return Quantiles(self._head(embedding, config.num_quantiles, noise_key), levels)
        if level_key is not None:
            levels = jax.random.uniform(level_key, levels.shape)
        quantiles = self._head(networks.with_levels(embedding, levels), 1, noise_key)
        return Quantiles(quantiles[..., 0].T, levels)

    def init(self, key: Key, obs_stats: PyTree) -> hk.Params:
        """Initialises the weights.

        Args:
          key: a random key.
          obs_stats: the observation statistics, or None without normalisation.

        Returns:
          The weights.
        """
        return self._model.init(key, obs_stats, key, None, 1.0)

    def bind(
        self, weights: hk.Params, obs_stats: PyTree, noise_key: Key | None, bound: Scalar = 1.0
    ) -> Predict:
        """Fixes the network's weights and noise.

        Args:
          weights: the online or the target weights.
          obs_stats: the observation statistics, or None without normalisation.
          noise_key: the random key of any noisy layers, or None for no noise.
          bound: the size of the largest return, for an adaptive support. It cannot change which
            action is best, so acting does not need it.

        Returns:
          A function from an observation and a key to the predicted returns.
        """
        return lambda obs, key: self._model.apply(weights, obs_stats, obs, noise_key, key, bound)

    def update_state(
        self,
        key: Key,
        weights: hk.Params,
        obs_stats: PyTree,
        obs: Observation,
        axis_name: str | None = None,
    ) -> hk.Params:
        """Updates any running statistics of the torso from a batch.

        Args:
          key: a random key.
          weights: the online weights.
          obs_stats: the observation statistics, or None without normalisation.
          obs: the observations, [N].
          axis_name: the axis of the devices that the run's data is split over, or None.

        Returns:
          The weights, with the new statistics.
        """
        return self._torso.update_state(key, weights, obs_stats, obs, axis_name=axis_name)

    def actor(self, greedy: bool) -> Actor:
        """Creates an epsilon-greedy actor, whose params are `q_policy.PolicyParams`.

        Args:
          greedy: whether to always take the best action, with no noise, as in evaluation.

        Returns:
          The actor. It has no memory and no extras.
        """

        def act(
            key: Key, params: q_policy.PolicyParams, memory: PyTree, inputs: ActorInput
        ) -> tuple[PyTree, Array, PyTree]:
            noisy = self._config.noisy and not greedy
            key, noise_key = jax.random.split(key) if noisy else (key, None)
            q = self.bind(params.weights, params.obs_stats, noise_key)(inputs.obs, None).means()
            epsilon = None if greedy else params.epsilon
            return memory, q_policy.choose(key, self.choices, q, inputs.obs, epsilon), ()

        return Actor(tuple, act)

    def predict(self, params: PyTree, memory: PyTree, inputs: ActorInput) -> dict[str, Array]:
        """Computes the expected returns, with no noise. It is an `Agent.predict`.

        Args:
          params: `q_policy.PolicyParams`, or `q_policy.ScaledParams` if values are scaled.
          memory: is not used.
          inputs: the observation.

        Returns:
          The result of `q_policy.predictions`.
        """
        scale = q_policy.value_scale(params)
        q = self.bind(params.weights, params.obs_stats, None, scale)(inputs.obs, None).means()
        q = q if self.adaptive_support else scale * q
        return q_policy.predictions(self.choices, q, inputs.obs)
