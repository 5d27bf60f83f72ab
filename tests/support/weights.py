"""Weights for tests, made without compiling a network's initialisers."""

import math

import jax
import numpy as np


def random_weights(init, *inputs):
    """Returns normal weights, scaled by their fan-in, in the shapes of `init(key, *inputs)`."""
    rng = np.random.default_rng(0)

    def sample(like):
        fan_in = math.prod(like.shape[:-1]) if like.ndim > 1 else 4
        return np.float32(rng.normal(size=like.shape) / math.sqrt(fan_in))

    return jax.tree.map(sample, jax.eval_shape(lambda: init(jax.random.key(0), *inputs)))
