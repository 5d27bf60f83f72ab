"""Expected, categorical and quantile predictions of returns, behind one interface.

Each is a named tuple of arrays for one observation with A actions, so one rule can learn any.
"""

from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp

from shoal.blocks import losses, targets
from shoal.blocks.types import Array, Scalar

__all__ = ["ActionValues", "Atoms", "Backup", "Means", "Quantiles", "chosen"]


class Backup(NamedTuple):
    """What a Bellman backup needs from one transition.

    Attributes:
      action: the index of the action taken.
      reward: its reward.
      discount: the discount of the next value, which includes gamma.
      probs: the target policy at the next observation, [A].
    """

    action: Array
    reward: Array
    discount: Array
    probs: Array


class ActionValues(Protocol):
    """A Q-network's prediction for one observation."""

    def means(self) -> Array:
        """Reduces the prediction to action values.

        Returns:
          The expected return of each action, [A].
        """

    def loss(self, following: Self, backup: Backup, huber_delta: Scalar) -> tuple[Array, Array]:
        """Computes the temporal-difference loss of the action taken.

        Args:
          following: the target network's prediction at the next observation.
          backup: the transition and the target policy.
          huber_delta: the error at which the loss turns from quadratic to linear.

        Returns:
          The loss, and a non-negative error for prioritised replay. Both are scalars.
        """


def chosen(values: Array, action: Array) -> Array:
    """Returns `values[action]`, without the scatter that makes indexing's gradient slow on a CPU.

    Args:
      values: an entry for each action, [A, ...].
      action: the index of one action.

    Returns:
      That action's entry, [...].
    """
    return jax.vmap(lambda a, x: jnp.where(a == action, x, 0.0))(
        jnp.arange(len(values)), values
    ).sum(axis=0)


class Means(NamedTuple):
    """The expected return of each action, [A].

    See "Human-level Control through Deep Reinforcement Learning" (Mnih et al., 2015).

    Examples:
      >>> backup = Backup(action=0, reward=1.0, discount=0.5, probs=jnp.array([0.0, 1.0]))
      >>> q_tm1, q_t = Means(jnp.array([1.0, 9.0])), Means(jnp.array([0.0, 6.0]))
      >>> [float(x) for x in q_tm1.loss(q_t, backup, huber_delta=10.0)]  # The target is 4.
      [4.5, 3.0]
    """

    values: Array

    def means(self) -> Array:
        """Returns the values as they are.

        Returns:
          The expected return of each action, [A].
        """
        return self.values

    def loss(self, following: Self, backup: Backup, huber_delta: Scalar) -> tuple[Array, Array]:
        """Computes the Huber loss of the action taken.

        Args:
          following: the target network's prediction at the next observation.
          backup: the transition and the target policy.
          huber_delta: the error at which the loss turns from quadratic to linear.

        Returns:
          The loss, and the absolute TD error.
        """
        value = chosen(self.values, backup.action)
        target = targets.expected(backup.reward, backup.discount, following.values, backup.probs)
        return losses.huber(value, target, huber_delta), jnp.abs(target - value)


class Atoms(NamedTuple):
    """A categorical distribution of each action's return: logits [A, N] over a support [N].

    See "A Distributional Perspective on Reinforcement Learning" (Bellemare et al., 2017).
    """

    logits: Array
    support: Array

    def means(self) -> Array:
        """Averages the atoms under each action's distribution.

        Returns:
          The expected return of each action, [A].
        """
        return jnp.sum(jax.nn.softmax(self.logits) * self.support[None], axis=1)

    def edge_mass(self) -> Array:
        """Measures the probability of the two outermost atoms.

        Returns:
          That probability for each action, [A]. If it is high, returns are being clipped.
        """
        probs = jax.nn.softmax(self.logits)
        return probs[:, 0] + probs[:, -1]

    def loss(self, following: Self, backup: Backup, huber_delta: Scalar) -> tuple[Array, Array]:
        """Computes C51's loss: the KL divergence from the projected target distribution.

        Args:
          following: the target network's prediction at the next observation.
          backup: the transition and the target policy.
          huber_delta: unused.

        Returns:
          The loss, and its absolute value as the error.
        """
        mixed = jnp.sum(backup.probs[:, None] * jax.nn.softmax(following.logits), axis=0)
        target = targets.categorical(
            backup.reward, backup.discount, following.support, mixed, self.support
        )
        loss = losses.categorical_kl(chosen(self.logits, backup.action), target)
        return loss, jnp.abs(loss)


class Quantiles(NamedTuple):
    """Quantiles [A, N] of each action's return, at levels [N], as in QR-DQN and IQN.

    See "Distributional Reinforcement Learning with Quantile Regression" (Dabney et al., 2018).
    """

    values: Array
    levels: Array

    def means(self) -> Array:
        """Averages each action's quantiles.

        Returns:
          The expected return of each action, [A].
        """
        return self.values.mean(axis=1)

    def loss(self, following: Self, backup: Backup, huber_delta: Scalar) -> tuple[Array, Array]:
        """Computes the quantile Huber loss of the action taken.

        Args:
          following: the target network's prediction at the next observation.
          backup: the transition and the target policy.
          huber_delta: the error at which the loss turns from quadratic to linear.

        Returns:
          The loss, and the same number as the error.
        """
        target = targets.expected(backup.reward, backup.discount, following.values, backup.probs)
        quantiles = chosen(self.values, backup.action)
        loss = losses.quantile_regression(quantiles, self.levels, target, huber_delta)
        return loss, loss
