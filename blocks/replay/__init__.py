"""Replay buffers: uniform, prioritised, n-step and sequence, all over one ring.

Each is a `Replay` of pure functions that holds any pytree. Under jit, scan and vmap it is updated
in place, so long as the old state is donated or not used again.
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
