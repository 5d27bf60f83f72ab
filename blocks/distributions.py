"""Probability distributions over one action, with one interface for every kind of action space.

`sample` and `mode` return a sample, `log_prob` scores it, and `action` converts it to the action
that the env takes. The two differ for continuous actions: after clipping or a saturated tanh, the
sample cannot be recovered from the action, so store the sample for learning.

The distributions are named tuples of arrays, so they pass through jit and vmap. distrax's do not
survive vmap, and its categorical returns NaN, and the action -1, when no action is legal.

Examples:
  >>> import jax.numpy as jnp
  >>> from shoal.blocks import distributions
  >>> mask = jnp.array([True, False, True])
  >>> print(distributions.Categorical(jnp.zeros(3), mask).probs())
  [0.5 0.  0.5]
  >>> policy = distributions.Gaussian(jnp.array([3.0]), std=jnp.ones(1), low=-1.0, high=1.0)
  >>> print(policy.mode(), policy.action(policy.mode()))
  [3.] [1.]
"""

import math
from typing import NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import spaces
from shoal.blocks.types import Array, EnvSpec, Key, Scalar

__all__ = [
    "Categorical",
    "Distribution",
    "Gaussian",
    "JointCategorical",
    "MultiCategorical",
    "SquashedGaussian",
    "epsilon_greedy",
    "over_choices",
    "predictions",
    "uniform_action",
]

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Distribution(Protocol):
    """The interface of a policy's distribution over the actions at one observation."""

    def sample(self, key: Key) -> Array:
        """Samples from the distribution.

        Args:
          key: a random key.

        Returns:
          The sample, in the action's shape.
        """

    def mode(self) -> Array:
        """Finds the sample that a greedy policy takes.

        Returns:
          A sample, in the action's shape.
        """

    def log_prob(self, sample: Array) -> Array:
        """Computes the log-probability of a sample, or its log-density.

        Args:
          sample: a result of `sample` or `mode`, in the action's shape.

        Returns:
          A scalar.
        """

    def entropy(self) -> Array:
        """Computes the entropy.

        Returns:
          A scalar, in nats.
        """

    def action(self, sample: Array) -> Array:
        """Converts a sample to the action that the env takes.

        Args:
          sample: a result of `sample` or `mode`, in the action's shape.

        Returns:
          The action, in the same shape.
        """


class Categorical(NamedTuple):
    """A distribution over K choices. If no choice is legal, it is uniform.

    Attributes:
      logits: unnormalised log-probabilities, [K].
      mask: True where a choice is legal, [K], or None if all are.
    """

    logits: Array
    mask: Array | None = None

    def _legal_logits(self) -> Array:
        chex.assert_rank(self.logits, 1)
        if self.mask is None:
            return self.logits
        chex.assert_equal_shape([self.logits, self.mask])
        # Half of the minimum, so that subtracting the largest logit cannot overflow.
        lowest = jnp.finfo(jnp.result_type(self.logits)).min / 2
        return jnp.where(self.mask, self.logits, lowest)

    def log_probs(self) -> Array:
        """Computes the log-probability of every choice.

        Returns:
          The log-probabilities, [K]. Those of illegal choices are hugely negative, but finite.
        """
        return jax.nn.log_softmax(self._legal_logits())

    def probs(self) -> Array:
        """Computes the probability of every choice.

        Returns:
          The probabilities, [K], which are 0 for illegal choices.
        """
        return jnp.exp(self.log_probs())

    def sample(self, key: Key) -> Array:
        """Samples a legal choice.

        Args:
          key: a random key.

        Returns:
          The sample, an integer scalar.
        """
        return jax.random.categorical(key, self.log_probs())

    def mode(self) -> Array:
        """Finds the most probable legal choice.

        Returns:
          A sample, an integer scalar.
        """
        return jnp.argmax(self._legal_logits())

    def log_prob(self, sample: Array) -> Array:
        """Computes the log-probability of a choice.

        Args:
          sample: a result of `sample` or `mode`, an integer scalar.

        Returns:
          A scalar.
        """
        chex.assert_rank(sample, 0)
        # A select, because the gradient of indexing is a scatter, which is slow on a CPU.
        return jnp.where(jnp.arange(self.logits.size) == sample, self.log_probs(), 0.0).sum()

    def entropy(self) -> Array:
        """Computes the entropy.

        Returns:
          A scalar, in nats.
        """
        log_probs = self.log_probs()
        probs = jnp.exp(log_probs)
        return -jnp.sum(probs * jnp.where(probs > 0, log_probs, 0.0))

    def action(self, sample: Array) -> Array:
        """Converts a sample to the env's action, which here is the same.

        Args:
          sample: a result of `sample` or `mode`, an integer scalar.

        Returns:
          The sample, unchanged.
        """
        return sample


class MultiCategorical(NamedTuple):
    """D independent categorical distributions, for a multi-discrete action.

    Attributes:
      logits: unnormalised log-probabilities, with a row for each dimension, [D, K].
      mask: True where a choice is legal, [D, K], or None if all are.
    """

    logits: Array
    mask: Array | None = None

    def _rows(self) -> Categorical:
        return Categorical(self.logits, self.mask)

    def sample(self, key: Key) -> Array:
        """Samples a legal choice in each dimension.

        Args:
          key: a random key.

        Returns:
          The sample, integers [D].
        """
        return jax.vmap(Categorical.sample)(self._rows(), jax.random.split(key, len(self.logits)))

    def mode(self) -> Array:
        """Finds the most probable legal choice in each dimension.

        Returns:
          A sample, integers [D].
        """
        return jax.vmap(Categorical.mode)(self._rows())

    def log_prob(self, sample: Array) -> Array:
        """Computes the log-probability, summed over the dimensions.

        Args:
          sample: a result of `sample` or `mode`, integers [D].

        Returns:
          A scalar.
        """
        return jax.vmap(Categorical.log_prob)(self._rows(), sample).sum()

    def entropy(self) -> Array:
        """Computes the entropy, summed over the dimensions.

        Returns:
          A scalar, in nats.
        """
        return jax.vmap(Categorical.entropy)(self._rows()).sum()

    def action(self, sample: Array) -> Array:
        """Converts a sample to the env's action, which here is the same.

        Args:
          sample: a result of `sample` or `mode`, integers [D].

        Returns:
          The sample, unchanged.
        """
        return sample


class JointCategorical(NamedTuple):
    """One categorical distribution over all combinations of a multi-discrete action's D choices.

    Attributes:
      logits: unnormalised log-probabilities, [K1, ..., KD].
      mask: True where a combination is legal, [K1, ..., KD], or None if all are.
    """

    logits: Array
    mask: Array | None = None

    def _flat(self) -> Categorical:
        return Categorical(self.logits.ravel(), None if self.mask is None else self.mask.ravel())

    def _unravel(self, index: Array) -> Array:
        return jnp.stack(jnp.unravel_index(index, self.logits.shape))

    def sample(self, key: Key) -> Array:
        """Samples a legal combination.

        Args:
          key: a random key.

        Returns:
          The sample, integers [D].
        """
        return self._unravel(self._flat().sample(key))

    def mode(self) -> Array:
        """Finds the most probable legal combination.

        Returns:
          A sample, integers [D].
        """
        return self._unravel(self._flat().mode())

    def log_prob(self, sample: Array) -> Array:
        """Computes the log-probability of a combination.

        Args:
          sample: a result of `sample` or `mode`, integers [D].

        Returns:
          A scalar.
        """
        index = jnp.ravel_multi_index(tuple(sample), self.logits.shape, mode="clip")
        return self._flat().log_prob(index)

    def entropy(self) -> Array:
        """Computes the entropy.

        Returns:
          A scalar, in nats.
        """
        return self._flat().entropy()

    def action(self, sample: Array) -> Array:
        """Converts a sample to the env's action, which here is the same.

        Args:
          sample: a result of `sample` or `mode`, integers [D].

        Returns:
          The sample, unchanged.
        """
        return sample


class Gaussian(NamedTuple):
    """A diagonal Gaussian, whose samples are clipped to the action bounds.

    Attributes:
      mean: the means, in the action's shape.
      std: the standard deviations, in the same shape.
      low: the lowest action.
      high: the highest action.
    """

    mean: Array
    std: Array
    low: Scalar = -math.inf
    high: Scalar = math.inf

    def sample(self, key: Key) -> Array:
        """Samples without clipping. Gradients flow to `mean` and `std`.

        Args:
          key: a random key.

        Returns:
          The sample, in the action's shape.
        """
        return self.mean + self.std * jax.random.normal(key, jnp.shape(self.mean))

    def mode(self) -> Array:
        """Returns the mean.

        Returns:
          A sample, in the action's shape.
        """
        return self.mean

    def log_prob(self, sample: Array) -> Array:
        """Computes the log-density of an unclipped sample, summed over the dimensions.

        Args:
          sample: a result of `sample` or `mode`, in the action's shape.

        Returns:
          A scalar.
        """
        chex.assert_equal_shape([self.mean, self.std, sample])
        z = (sample - self.mean) / self.std
        return jnp.sum(-0.5 * z**2 - jnp.log(self.std) - _LOG_SQRT_2PI)

    def entropy(self) -> Array:
        """Computes the entropy before clipping, summed over the dimensions.

        Returns:
          A scalar, in nats.
        """
        return jnp.sum(jnp.log(self.std) + _LOG_SQRT_2PI + 0.5)

    def action(self, sample: Array) -> Array:
        """Clips a sample to the bounds.

        Args:
          sample: a result of `sample` or `mode`, in the action's shape.

        Returns:
          The action, in the same shape.
        """
        return jnp.clip(sample, self.low, self.high)


class SquashedGaussian(NamedTuple):
    """A diagonal Gaussian, whose samples are passed through tanh and scaled to the action bounds.

    A sample is the value before tanh. `log_prob` and `entropy` are those of the action, so they
    include tanh and the scaling. See "Soft Actor-Critic: Off-Policy Maximum Entropy Deep
    Reinforcement Learning with a Stochastic Actor" (Haarnoja et al., 2018), appendix C.

    Attributes:
      mean: the means before tanh, in the action's shape.
      std: the standard deviations before tanh, in the same shape.
      low: the lowest action.
      high: the highest action.
    """

    mean: Array
    std: Array
    low: Scalar = -1.0
    high: Scalar = 1.0

    def _normal(self) -> Gaussian:
        return Gaussian(self.mean, self.std)

    def _log_slope(self, sample: Array) -> Array:
        # log(1 - tanh(x)^2), in a form that stays finite where tanh rounds to 1.
        log_tanh_slope = 2 * (math.log(2) - sample - jax.nn.softplus(-2 * sample))
        half_range = jnp.broadcast_to((self.high - self.low) / 2, jnp.shape(sample))
        return jnp.sum(log_tanh_slope + jnp.log(half_range))

    def sample(self, key: Key) -> Array:
        """Samples the value before tanh. Gradients flow to `mean` and `std`.

        Args:
          key: a random key.

        Returns:
          The sample, in the action's shape.
        """
        return self._normal().sample(key)

    def mode(self) -> Array:
        """Returns the mean before tanh, whose action is the median action.

        Returns:
          A sample, in the action's shape.
        """
        return self.mean

    def log_prob(self, sample: Array) -> Array:
        """Computes the log-density of a sample's action, summed over the dimensions.

        Args:
          sample: a result of `sample` or `mode`, in the action's shape.

        Returns:
          A scalar.
        """
        return self._normal().log_prob(sample) - self._log_slope(sample)

    def entropy(self) -> Array:
        """Computes the action's entropy, summed over the dimensions.

        It uses Gauss-Hermite quadrature, which is within 0.001 a dimension while std is at most 2.

        Returns:
          A scalar, in nats.
        """
        nodes, weights = np.polynomial.hermite_e.hermegauss(32)
        slopes = jax.vmap(lambda z: self._log_slope(self.mean + self.std * z))(jnp.asarray(nodes))
        return self._normal().entropy() + jnp.dot(weights / weights.sum(), slopes)

    def action(self, sample: Array) -> Array:
        """Applies tanh to a sample, and scales it to the bounds.

        Args:
          sample: a result of `sample` or `mode`, in the action's shape.

        Returns:
          The action, in the same shape.
        """
        scaled = self.low + (self.high - self.low) * (jnp.tanh(sample) + 1) / 2
        return jnp.clip(scaled, self.low, self.high)


def predictions(policy: Distribution) -> dict[str, Array]:
    """Names a policy's outputs for `Agent.predict`.

    Args:
      policy: one of this module's distributions.

    Returns:
      For discrete actions their `probabilities`, in the shape of the logits. For continuous ones
      the Gaussian's `mean` and `std`, from before any clipping or tanh.
    """
    if isinstance(policy, Gaussian | SquashedGaussian):
        return {"mean": policy.mean, "std": policy.std}
    if isinstance(policy, MultiCategorical):
        return {"probabilities": jax.vmap(Categorical.probs)(policy._rows())}
    if isinstance(policy, JointCategorical):
        return {"probabilities": policy._flat().probs().reshape(policy.logits.shape)}
    assert isinstance(policy, Categorical)
    return {"probabilities": policy.probs()}


def over_choices(spec: EnvSpec, logits: Array, mask: Array | None) -> Distribution:
    """Builds the distribution for a discrete or multi-discrete env from a network's logits.

    Args:
      spec: the env's spec.
      logits: `spaces.num_outputs(spec)` numbers, in any shape.
      mask: the observation's action mask, or None.

    Returns:
      A `Categorical` for a discrete action. For a multi-discrete one, a `JointCategorical` if the
      env has a joint mask, and otherwise a `MultiCategorical`.
    """
    logits = logits.reshape(spaces.logits_shape(spec))
    if not spec.action.shape:
        return Categorical(logits, mask)
    if spec.joint_mask:
        return JointCategorical(logits, mask)
    # Short rows are padded. Even a row with no legal choice must not choose its padding.
    exists = np.arange(logits.shape[1]) < np.array(spaces.num_values(spec))[:, None]
    legal = jnp.asarray(exists) if mask is None else jnp.logical_and(mask, exists)
    return MultiCategorical(logits, jnp.where(legal.any(axis=1, keepdims=True), legal, exists))


def epsilon_greedy(q: Array, mask: Array | None, epsilon: Scalar) -> Categorical:
    """Builds the policy that takes the best legal action, or sometimes a random one.

    The random action is legal too. distrax's and rlax's versions also explore illegal actions.

    Args:
      q: the action values, [A].
      mask: True where an action is legal, [A], or None if all are.
      epsilon: the probability of a uniformly random action; may be traced.

    Returns:
      The distribution over the A actions.
    """
    legal = jnp.ones(q.shape, bool) if mask is None else mask | ~mask.any()
    best = jnp.arange(q.size) == Categorical(q, legal).mode()
    probs = (1 - epsilon) * best + epsilon * legal / legal.sum()
    return Categorical(jnp.log(jnp.where(probs > 0, probs, 1.0)), probs > 0)


def uniform_action(key: Key, spec: EnvSpec, mask: Array | None) -> Array:
    """Samples a legal action uniformly.

    Args:
      key: a random key.
      spec: the env's spec. Continuous actions need finite bounds.
      mask: the observation's action mask, or None.

    Returns:
      An action, in the shape of `spec.action`.
    """
    action = spec.action
    if spaces.is_continuous(spec):
        return jax.random.uniform(key, action.shape, minval=action.minimum, maxval=action.maximum)
    return over_choices(spec, jnp.zeros(spaces.num_outputs(spec)), mask).sample(key)
