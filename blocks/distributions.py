"""Distributions over one action, with one interface for every kind of action space.

`sample` and `mode` return a raw sample, `log_prob` scores one, and `action` makes it what the env
takes. The two differ for continuous actions, where clipping or a saturated tanh loses the sample.

They are named tuples of arrays, so they pass through jit and vmap. distrax's do not survive vmap,
and its categorical gives NaN, and the action -1, when nothing is legal.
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
    "uniform_action",
]

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Distribution(Protocol):
    """What a policy offers. Log-probabilities and entropies are scalars."""

    def sample(self, key: Key) -> Array: ...

    def mode(self) -> Array: ...

    def log_prob(self, sample: Array) -> Array: ...

    def entropy(self) -> Array: ...

    def action(self, sample: Array) -> Array: ...


class Categorical(NamedTuple):
    """One of K choices, from logits [K] and a mask [K]. An empty mask gives a uniform choice."""

    logits: Array
    mask: Array | None = None

    def _legal_logits(self) -> Array:
        chex.assert_rank(self.logits, 1)
        if self.mask is None:
            return self.logits
        chex.assert_equal_shape([self.logits, self.mask])
        # Half of the minimum, so that subtracting the largest logit cannot overflow.
        lowest = jnp.finfo(self.logits.dtype).min / 2
        return jnp.where(self.mask, self.logits, lowest)

    def log_probs(self) -> Array:
        """Of every choice, [K]. Those of illegal ones are hugely negative, but finite."""
        return jax.nn.log_softmax(self._legal_logits())

    def probs(self) -> Array:
        return jnp.exp(self.log_probs())

    def sample(self, key: Key) -> Array:
        return jax.random.categorical(key, self.log_probs())

    def mode(self) -> Array:
        return jnp.argmax(self._legal_logits())

    def log_prob(self, sample: Array) -> Array:
        chex.assert_rank(sample, 0)
        # A select, because the gradient of indexing is a scatter, which is slow on a CPU.
        return jnp.where(jnp.arange(self.logits.size) == sample, self.log_probs(), 0.0).sum()

    def entropy(self) -> Array:
        log_probs = self.log_probs()
        probs = jnp.exp(log_probs)
        return -jnp.sum(probs * jnp.where(probs > 0, log_probs, 0.0))

    def action(self, sample: Array) -> Array:
        return sample


class MultiCategorical(NamedTuple):
    """D independent choices, from logits [D, K] and a mask [D, K]. A sample is [D]."""

    logits: Array
    mask: Array | None = None

    def _rows(self) -> Categorical:
        return Categorical(self.logits, self.mask)

    def sample(self, key: Key) -> Array:
        return jax.vmap(Categorical.sample)(self._rows(), jax.random.split(key, len(self.logits)))

    def mode(self) -> Array:
        return jax.vmap(Categorical.mode)(self._rows())

    def log_prob(self, sample: Array) -> Array:
        return jax.vmap(Categorical.log_prob)(self._rows(), sample).sum()

    def entropy(self) -> Array:
        return jax.vmap(Categorical.entropy)(self._rows()).sum()

    def action(self, sample: Array) -> Array:
        return sample


class JointCategorical(NamedTuple):
    """D choices made as one, from logits and a mask of shape [K1, ..., KD]. A sample is [D]."""

    logits: Array
    mask: Array | None = None

    def _flat(self) -> Categorical:
        return Categorical(self.logits.ravel(), None if self.mask is None else self.mask.ravel())

    def _unravel(self, index: Array) -> Array:
        return jnp.stack(jnp.unravel_index(index, self.logits.shape))

    def sample(self, key: Key) -> Array:
        return self._unravel(self._flat().sample(key))

    def mode(self) -> Array:
        return self._unravel(self._flat().mode())

    def log_prob(self, sample: Array) -> Array:
        index = jnp.ravel_multi_index(tuple(sample), self.logits.shape, mode="clip")
        return self._flat().log_prob(index)

    def entropy(self) -> Array:
        return self._flat().entropy()

    def action(self, sample: Array) -> Array:
        return sample


class Gaussian(NamedTuple):
    """Independent normals, with `mean` and `std` of one shape. Actions are clipped draws."""

    mean: Array
    std: Array
    low: Scalar = -math.inf
    high: Scalar = math.inf

    def sample(self, key: Key) -> Array:
        return self.mean + self.std * jax.random.normal(key, jnp.shape(self.mean))

    def mode(self) -> Array:
        return self.mean

    def log_prob(self, sample: Array) -> Array:
        chex.assert_equal_shape([self.mean, self.std, sample])
        z = (sample - self.mean) / self.std
        return jnp.sum(-0.5 * z**2 - jnp.log(self.std) - _LOG_SQRT_2PI)

    def entropy(self) -> Array:
        return jnp.sum(jnp.log(self.std) + _LOG_SQRT_2PI + 0.5)

    def action(self, sample: Array) -> Array:
        return jnp.clip(sample, self.low, self.high)


class SquashedGaussian(NamedTuple):
    """Normals passed through tanh and stretched to the bounds.

    A sample is the value before tanh. `log_prob` and `entropy` are those of the action, with the
    stretch counted. See "Soft Actor-Critic" (Haarnoja et al., 2018), appendix C.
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
        return self._normal().sample(key)

    def mode(self) -> Array:
        """The sample whose action is the median one."""
        return self.mean

    def log_prob(self, sample: Array) -> Array:
        return self._normal().log_prob(sample) - self._log_slope(sample)

    def entropy(self) -> Array:
        """By Gauss-Hermite quadrature: within 0.001 a dimension while std is at most 2."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(32)
        slopes = jax.vmap(lambda z: self._log_slope(self.mean + self.std * z))(jnp.asarray(nodes))
        return self._normal().entropy() + jnp.dot(weights / weights.sum(), slopes)

    def action(self, sample: Array) -> Array:
        stretched = self.low + (self.high - self.low) * (jnp.tanh(sample) + 1) / 2
        return jnp.clip(stretched, self.low, self.high)


def over_choices(spec: EnvSpec, logits: Array, mask: Array | None) -> Distribution:
    """The distribution for a discrete or multi-discrete env, from `spaces.num_outputs` logits."""
    logits = logits.reshape(spaces.logits_shape(spec))
    if not spec.action.shape:
        return Categorical(logits, mask)
    if spec.joint_mask:
        return JointCategorical(logits, mask)
    # Short rows are padded. Even a row with nothing legal must not choose its padding.
    exists = np.arange(logits.shape[1]) < np.array(spaces.num_values(spec))[:, None]
    legal = jnp.asarray(exists) if mask is None else jnp.logical_and(mask, exists)
    return MultiCategorical(logits, jnp.where(legal.any(axis=1, keepdims=True), legal, exists))


def epsilon_greedy(q: Array, mask: Array | None, epsilon: Scalar) -> Categorical:
    """The best legal choice by values [K], or with probability `epsilon` a uniform legal one.

    distrax's and rlax's explore the illegal choices too.
    """
    legal = jnp.ones(q.shape, bool) if mask is None else mask | ~mask.any()
    best = jnp.arange(q.size) == Categorical(q, legal).mode()
    probs = (1 - epsilon) * best + epsilon * legal / legal.sum()
    return Categorical(jnp.log(jnp.where(probs > 0, probs, 1.0)), probs > 0)


def uniform_action(key: Key, spec: EnvSpec, mask: Array | None) -> Array:
    """A uniformly random legal action. Continuous actions need finite bounds."""
    action = spec.action
    if spaces.is_continuous(spec):
        return jax.random.uniform(key, action.shape, minval=action.minimum, maxval=action.maximum)
    return over_choices(spec, jnp.zeros(spaces.num_outputs(spec)), mask).sample(key)
