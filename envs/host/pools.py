"""What the adapters of host simulators share: seeds, and batches of NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from shoal.blocks import trees
from shoal.blocks.types import Pool, PoolStep, PyTree


def seeds(keys: np.ndarray) -> list[int]:
    """A seed for each key. Simulators take 31 bits; `seed + i` would give runs the same streams."""
    return (np.bitwise_xor.reduce(keys, axis=-1) >> 1).tolist()


def with_rows(batch: PyTree, rows: np.ndarray, new: PyTree) -> PyTree:
    """A copy of a batch, with other values in some of its rows."""

    def replace(old: np.ndarray, values: Any) -> np.ndarray:
        copy = np.array(old)
        copy[rows] = values
        return copy

    return jax.tree.map(replace, batch, new)


def expand_live_rows(batch: PyTree, live: np.ndarray) -> PyTree:
    """From a row for each env that is `live` to a row for every env. The others' are copies."""
    return trees.take(batch, np.maximum(np.cumsum(live) - 1, 0))


def plain_step(obs: PyTree, reward: Any, terminated: Any, last: Any, next_obs: PyTree) -> PoolStep:
    """The step of simulators whose rewards and episodes are reported as they are learned from."""
    return PoolStep(obs, reward, np.logical_not(terminated), last, next_obs, reward, last)


def joined(open_one: Callable[[np.ndarray], Pool], size: int, keys: np.ndarray) -> Pool:
    """A pool for any number of keys, from as many pools of one size as it takes."""
    parts = [np.arange(i, i + size) for i in range(0, len(keys), size)]
    # The last pool's spare envs copy the last that is wanted.
    rows = [np.minimum(part, len(keys) - 1) for part in parts]
    pools = [open_one(keys[own]) for own in rows]
    if len(keys) == size:
        return pools[0]
    latest: list[Any] = [None] * len(pools)

    def join(batches: Sequence[PyTree]) -> PyTree:
        return jax.tree.map(lambda *each: np.concatenate(each)[: len(keys)], *batches)

    def step(step_keys: np.ndarray, actions: np.ndarray, live: np.ndarray | None) -> PoolStep:
        for i, (pool, own) in enumerate(zip(pools, rows, strict=True)):
            if live is None or live[own].any() or latest[i] is None:
                latest[i] = pool.step(step_keys[own], actions[own], None)
        return join(latest)

    def close() -> None:
        for pool in pools:
            pool.close()

    return Pool(join([pool.obs for pool in pools]), step, close)
