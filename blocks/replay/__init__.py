"""Replay buffers: uniform, prioritised, n-step and sequence, all stored in a ring buffer.

Each is a `Replay` of pure functions that stores any pytree. Under jit, scan and vmap it is updated
in place, as long as the old state is donated or not used again.

Examples:
  >>> import jax
  >>> import jax.numpy as jnp
  >>> from shoal.blocks import replay
  >>> buffer = replay.uniform(example=0, capacity=2)
  >>> state, add = buffer.init(), jax.jit(buffer.add)
  >>> for item in (1, 2, 3):  # The third overwrites the first.
  ...     state = add(state, jnp.array([[item]]))  # The axes are [time, env].
  >>> sample = jax.jit(buffer.sample, static_argnums=2)(jax.random.key(0), state, 100)
  >>> sorted(set(sample.items.tolist()))
  [2, 3]
"""

from shoal.blocks.replay.buffers import (
    NStep,
    Replay,
    Sample,
    State,
    Window,
    importance_weights,
    n_step,
    prioritized,
    sequence,
    uniform,
)

__all__ = [
    "NStep",
    "Replay",
    "Sample",
    "State",
    "Window",
    "importance_weights",
    "n_step",
    "prioritized",
    "sequence",
    "uniform",
]
