"""The FLOP that each workload needs, and the FLOP/s that XLA reaches on large matrix products.

A pass through a network takes 2 FLOP a multiplication. Learning takes three passes: forward, back
to the inputs, and to the weights.
"""

import itertools
import time

import jax
import jax.numpy as jnp

from shoal.agents import experiment


def _dense(*sizes: int) -> int:
    return 2 * sum(a * b for a, b in itertools.pairwise(sizes))


_CARTPOLE, _VALUE = _dense(4, 64, 64, 2), _dense(4, 64, 64, 1)
_CONVOLUTION, _HEAD = 8 * 8 * _dense(3 * 3 * 4, 16), _dense(8 * 8 * 16, 128, 3)

# The FLOP that an environment step needs, for acting and then for its share of learning.
PPO = (1 + 4 * 3) * (_CARTPOLE + _VALUE)
# 8 samples a step. Each is learned from, and both networks evaluate its next observation.
DQN = (1 + 8 * (3 + 2)) * _CARTPOLE
# 16 samples a step. For each, the actor and both critics learn (9), all evaluate the next
# observation (3), and the actor's gradient goes through both critics (4). All are about as large.
SAC = (1 + 16 * (9 + 3 + 4)) * _dense(3, 64, 64, 2)
# Acting, whose values serve the targets too, and 2 epochs. No gradient goes back to the image.
PQN = (1 + 2 * 2) * _CONVOLUTION + (1 + 2 * 3) * _HEAD


def flops() -> float:
    """Returns the FLOP/s of square float32 products on all devices at once: the best of ten."""
    devices = experiment.use_devices()
    side, count = 512 if devices[0].platform == "cpu" else 4096, 100

    def chain(x: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, count, lambda _, y: x @ y, x)

    program, x = jax.pmap(chain), jnp.full((len(devices), side, side), 1 / side)
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        x = jax.block_until_ready(program(x))
        seconds.append(time.perf_counter() - start)
    return len(devices) * count * 2 * side**3 / min(seconds)
