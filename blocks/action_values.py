"""Three ways to predict each action's return, behind one interface, so one rule can learn any.

Each is a named tuple of arrays, for one observation with A actions.
"""

from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp

from shoal.blocks import losses, targets
from shoal.blocks.types import Array, Scalar

__all__ = ["ActionValues", "Atoms", "Backup", "Means", "Quantiles", "chosen"]


class Backup(NamedTuple):
    """The action taken, what it paid, the discount with gamma in it, and the next policy [A]."""

    action: Array
    reward: Array
    discount: Array
    probs: Array


class ActionValues(Protocol):
    """What a Q-network's head offers."""

    def means(self) -> Array:
        """The expected returns, [A]."""

    def loss(self, following: Self, backup: Backup, huber_delta: Scalar) -> tuple[Array, Array]:
        """The loss against the next observation's prediction, and an error to prioritise by."""


def chosen(values: Array, action: Array) -> Array:
    """`values[action]` as a select. The gradient of indexing is a scatter: slow on a CPU."""
    return jax.vmap(lambda a, x: jnp.where(a == action, x, 0.0))(
        jnp.arange(len(values)), values
    ).sum(axis=0)


class Means(NamedTuple):
    """The expected returns alone, [A], as in DQN. The error is the size of the TD error."""

    values: Array

    def means(self) -> Array:
        return self.values

    def loss(self, following: Self, backup: Backup, huber_delta: Scalar) -> tuple[Array, Array]:
        value = chosen(self.values, backup.action)
        target = targets.expected(backup.reward, backup.discount, following.values, backup.probs)
        return losses.huber(value, target, huber_delta), jnp.abs(target - value)


class Atoms(NamedTuple):
    """Logits [A, N] over a support [N], as in C51. The error is the loss, a KL divergence."""

    logits: Array
    support: Array

    def means(self) -> Array:
        return jnp.sum(jax.nn.softmax(self.logits) * self.support[None], axis=1)

    def edge_mass(self) -> Array:
        """The probability of the two end atoms, [A]. Much of it means that returns are clipped."""
        probs = jax.nn.softmax(self.logits)
        return probs[:, 0] + probs[:, -1]

    def loss(self, following: Self, backup: Backup, huber_delta: Scalar) -> tuple[Array, Array]:
        mixed = jnp.sum(backup.probs[:, None] * jax.nn.softmax(following.logits), axis=0)
        target = targets.categorical(
            backup.reward, backup.discount, following.support, mixed, self.support
        )
        loss = losses.categorical_kl(chosen(self.logits, backup.action), target)
        return loss, jnp.abs(loss)


class Quantiles(NamedTuple):
    """Quantiles [A, N] at levels [N], as in QR-DQN and IQN. The error is the loss."""

    values: Array
    levels: Array

    def means(self) -> Array:
        return self.values.mean(axis=1)

    def loss(self, following: Self, backup: Backup, huber_delta: Scalar) -> tuple[Array, Array]:
        target = targets.expected(backup.reward, backup.discount, following.values, backup.probs)
        quantiles = chosen(self.values, backup.action)
        loss = losses.quantile_regression(quantiles, self.levels, target, huber_delta)
        return loss, loss
