"""Helpers for building a `Pool`: seeds, and operations on batches of NumPy arrays."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from shoal.blocks import trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Pool, PoolStep, PyTree, Video


def seeds(keys: np.ndarray) -> list[int]:
    """Returns a 31-bit seed, which is what simulators accept, for each of the uint32 keys [N, 2].

    The usual `seed + i` would give runs with neighbouring seeds the same random streams.
    """
    return (np.bitwise_xor.reduce(keys, axis=-1) >> 1).tolist()


def replace_rows(batch: PyTree, rows: np.ndarray, values: PyTree) -> PyTree:
    """Returns a copy of a batch in which some rows have new values."""

    def replace(old: np.ndarray, new: Any) -> np.ndarray:
        copy = np.array(old)
        copy[rows] = new
        return copy

    return jax.tree.map(replace, batch, values)


def expand_live_rows(batch: PyTree, live: np.ndarray) -> PyTree:
    """Expands a batch with a row for each live env to all N envs, by repeating rows as filler."""
    return trees.take(batch, np.maximum(np.cumsum(live) - 1, 0))


def make_step(obs: PyTree, reward: Any, terminated: Any, last: Any, next_obs: PyTree) -> PoolStep:
    """Returns a `PoolStep` that reports the same rewards and episodes as are learned from."""
    return PoolStep(obs, reward, np.logical_not(terminated), last, next_obs, reward, last)


def info_row(info: Any, row: int) -> Any:
    """Returns one env's part of a vector env's `info`, whose `_NAME` says which envs have NAME."""
    if not isinstance(info, dict):
        return info[row] if isinstance(info, list | tuple) or np.ndim(info) else info
    return {
        name: info_row(value, row)
        for name, value in info.items()
        if not str(name).startswith("_") and (f"_{name}" not in info or info[f"_{name}"][row])
    }


def concatenate(open_pool: Callable[[np.ndarray], Pool], size: int, keys: np.ndarray) -> Pool:
    """Returns a pool with an env for each key, made of as many pools of a fixed size as needed."""
    # Any spare envs in the last pool repeat the last key, and their results are dropped.
    rows_by_pool = [
        np.minimum(np.arange(start, start + size), len(keys) - 1)
        for start in range(0, len(keys), size)
    ]
    pools = [open_pool(keys[rows]) for rows in rows_by_pool]
    if len(keys) == size:
        return pools[0]
    latest_steps: list[Any] = [None] * len(pools)

    def join(batches: Sequence[PyTree]) -> PyTree:
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(keys)], *batches)

    def step(step_keys: np.ndarray, actions: np.ndarray, live: np.ndarray | None) -> PoolStep:
        for i, (pool, rows) in enumerate(zip(pools, rows_by_pool, strict=True)):
            if live is None or live[rows].any() or latest_steps[i] is None:
                latest_steps[i] = pool.step(step_keys[rows], actions[rows], None)
        return join(latest_steps)

    def close() -> None:
        for pool in pools:
            pool.close()

    return Pool(join([pool.obs for pool in pools]), step, close)


def recording(pool: Pool, render: Callable[[], Any], seconds: float) -> tuple[Pool, Video]:
    """Returns what `HostEnv.open_recording` does, given a function that renders the pool's env."""
    frames: list[np.ndarray] = []

    def step(*arguments: Any) -> PoolStep:
        with drawing():
            frame = np.array(render())
        if frame.ndim != 3:
            raise InputError(
                "The env's `render` returned no image. Make it with render_mode=rgb_array."
            )
        frames.append(frame[..., :3].astype(np.uint8))
        return pool.step(*arguments)

    return pool._replace(step=step), Video(frames, seconds)


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """Explains a renderer's failure. Libraries raise all kinds of error when they lack OpenGL."""
    try:
        yield
    except Exception as error:
        raise InputError(
            f"The env cannot be rendered: {error}. Without a screen, MuJoCo needs MUJOCO_GL=egl, "
            "or MUJOCO_GL=osmesa and the OSMesa library."
        ) from error
