"""MuZero's three networks: representation, dynamics and prediction.

See "Mastering Atari, Go, Chess and Shogi by Planning with a Learned Model" (Schrittwieser et al.,
2020).
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import dm_env
import jax
import jax.numpy as jnp
import numpy as np
import optax
from dm_env import specs

from shoal.blocks import actions, networks, planning
from shoal.blocks.distributions import Distribution
from shoal.blocks.types import Array, EnvSpec, EnvStep, Key, Observation, PyTree

__all__ = ["LatentModel", "LatentSettings", "Outcome"]


class LatentSettings(networks.TorsoSettings, Protocol):
    """What `LatentModel` reads from an agent's `Config`."""

    @property
    def latent_size(self) -> int: ...
    @property
    def precision(self) -> str: ...


class Outcome(NamedTuple):
    """What the model expects of an action.

    Attributes:
      latent: the next latent state, as an observation with no mask.
      reward: the reward.
      continues: the logit of the chance that the episode does not terminate.
    """

    latent: Observation
    reward: Array
    continues: Array


def _rescaled(x: Array) -> Array:
    """Spreads a latent state over [0, 1], so that unrolling the dynamics cannot blow it up."""
    return (x - x.min()) / (x.max() - x.min() + 1e-5)


class LatentModel:
    """A learned model of an env, for one example. Its weights are a dict of each network's.

    Args:
      spec: the env's spec.
      config: the torso, which is the representation's, and the size of a latent state. The other
        two networks have one hidden layer, as wide as the torso's last.
      network: your own torso, from an observation to an embedding.
    """

    def __init__(
        self, spec: EnvSpec, config: LatentSettings, network: Callable[..., Array] | None = None
    ) -> None:
        self._space = space = actions.simplified(spec)
        embed, size = (
            networks.embedder(networks.Torso.of(spec, config), network, "obs"),
            config.latent_size,
        )

        def hidden(x: PyTree) -> Array:
            return networks.mlp(x, config.hidden_sizes[-1:], config.activation)

        def representation(obs: Observation) -> Observation:
            return obs._replace(features=_rescaled(networks.dense(embed(obs), size, 1.0, "latent")))

        def dynamics(latent: Observation, action: Array) -> Outcome:
            x = hidden((latent.features, action))
            following = _rescaled(latent.features + networks.dense(x, size, 0.1, "latent"))
            return Outcome(Observation(following), *networks.dense(x, 2, 0.01, "outcome"))

        def prediction(latent: Observation) -> tuple[Distribution, Array]:
            outputs = networks.dense(hidden(latent.features), space.size, 0.01, "policy")
            value = networks.dense(hidden(latent.features), 1, 0.01, "value")[0]
            return planning.prior(space, outputs, latent.action_mask), value

        inner = EnvSpec(Observation(specs.Array((size,), np.float32)), spec.action)
        self._representation = networks.model(spec, representation, config.precision)
        self._dynamics = networks.model(inner, dynamics, config.precision)
        self._prediction = networks.model(inner, prediction, config.precision)

    def init(self, key: Key, obs_stats: PyTree) -> dict[str, Any]:
        """Initialises the networks.

        Args:
          key: a random key.
          obs_stats: the observation statistics, or None.

        Returns:
          The weights.
        """
        keys = jax.random.split(key, 3)
        return {
            "representation": self._representation.init(keys[0], obs_stats),
            "dynamics": self._dynamics.init(keys[1], None, jnp.zeros(self._space.size)),
            "prediction": self._prediction.init(keys[2], None),
        }

    def represent(self, weights: PyTree, obs_stats: PyTree, obs: Observation) -> Observation:
        """Encodes an observation.

        Args:
          weights: the model's weights.
          obs_stats: the observation statistics, or None.
          obs: the observation.

        Returns:
          The latent state, with the observation's action mask.
        """
        return self._representation.apply(weights["representation"], obs_stats, obs)

    def step(self, weights: PyTree, latent: Observation, action: Array) -> Outcome:
        """Imagines an action.

        Args:
          weights: the model's weights.
          latent: the latent state.
          action: the env's action.

        Returns:
          What follows.
        """
        encoded = self._space.encode(action)
        if isinstance(self._space, actions.Choices):
            encoded = jax.nn.one_hot(encoded, self._space.size)
        return self._dynamics.apply(weights["dynamics"], None, latent, encoded)

    def unroll(self, weights: PyTree, root: Observation, taken: Array) -> Outcome:
        """Imagines a sequence of actions, for learning.

        The gradient is halved at each step, so that its total does not grow with their number.

        Args:
          weights: the model's weights.
          root: the first latent state.
          taken: the env's actions, [K].

        Returns:
          What follows each, [K].
        """

        def one(latent: Observation, action: Array) -> tuple[Observation, Outcome]:
            outcome = self.step(weights, latent, action)
            return jax.tree.map(lambda x: optax.scale_gradient(x, 0.5), outcome.latent), outcome

        return jax.lax.scan(one, Observation(root.features), taken, unroll=True)[1]

    def env_step(self, weights: PyTree, reward_scale: Array) -> EnvStep:
        """Presents the dynamics as an env's `step`, for a search.

        Args:
          weights: the model's weights.
          reward_scale: the factor from the model's rewards to the env's.

        Returns:
          The step. Its state and its observation are the latent state, and its discount is the
          chance of no termination.
        """

        def step(key: Key, latent: Observation, action: Array) -> PyTree:
            latent, reward, continues = self.step(weights, latent, action)
            reward, discount = reward_scale * reward, jax.nn.sigmoid(continues)
            return latent, dm_env.TimeStep(dm_env.StepType.MID, reward, discount, latent)

        return step

    def predict(self, weights: PyTree, latent: Observation) -> tuple[Distribution, Array]:
        """Evaluates a latent state.

        Args:
          weights: the model's weights.
          latent: the latent state.

        Returns:
          Its `planning.prior`, and its value.
        """
        return self._prediction.apply(weights["prediction"], None, latent)

    def update_state(
        self,
        key: Key,
        weights: PyTree,
        obs_stats: PyTree,
        obs: Observation,
        axis_name: str | None = None,
    ) -> PyTree:
        """Updates any running statistics of the torso from a batch.

        Args:
          key: a random key.
          weights: the model's weights.
          obs_stats: the observation statistics, or None.
          obs: the observations, [N].
          axis_name: the axis of the devices that the run's data is split over, or None.

        Returns:
          The weights, with the new statistics.
        """
        update = self._representation.update_state
        return weights | {
            "representation": update(
                key, weights["representation"], obs_stats, obs, axis_name=axis_name
            )
        }
