"""A ring buffer for transitions whose observations are stacks of frames, each stored once.

The frames have a ring of their own for each env, and a transition holds only their numbers. Frames
are shared where their contents are equal, so every stack is read back exactly, however the env pads
it at the start of an episode.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal.blocks.errors import InputError
from shoal.blocks.replay.ring import Contents, Ring
from shoal.blocks.types import Array, PyTree, Transition

# A step adds one frame, and a new episode adds more. There is room for one more in this many steps.
_STEPS_PER_SPARE_FRAME = 32


class Frames(NamedTuple):
    """The frames of one feature. Each env's are numbered from 0, and number i is at i % size."""

    pixels: Array  # [size, envs, numbers in a frame]
    stored: Array  # How many each env has stored, [envs].
    latest: Array  # The numbers of the frames in each env's latest stack, [envs, stack].


def _is_stack(leaf: Any) -> bool:
    return len(leaf.shape) >= 3


def _split(stacks: Array, size: int) -> Array:
    """From [envs, stack, H, W, C] or [envs, H, W, stack * C] to [envs, stack, H * W * C]."""
    if stacks.ndim == 4:
        stacks = jnp.moveaxis(stacks.reshape(*stacks.shape[:3], size, -1), 3, 1)
    return stacks.reshape(len(stacks), size, -1)


def _join(frames: Array, shape: tuple[int, ...]) -> Array:
    """The inverse of `_split`, for one stack."""
    if len(shape) == 3:
        frames = jnp.moveaxis(frames.reshape(len(frames), *shape[:2], -1), 0, 2)
    return frames.reshape(shape)


def _number(
    count: Array, latest: Array, before: Array, stack: Array, may_repeat: bool
) -> tuple[Array, Array]:
    """Numbers one env's stack, given the one before it. Returns the numbers, and which are new."""
    position = jnp.arange(len(stack))
    differs = jnp.append(True, (stack[1:] != stack[:-1]).any(axis=1))
    is_shifted = (count > 0) & (stack[:-1] == before[1:]).all()
    is_new = jnp.where(is_shifted, position == len(stack) - 1, differs)
    numbers = jnp.where(is_shifted, jnp.append(latest[1:], count), count - 1 + jnp.cumsum(differs))
    is_same = may_repeat & (count > 0) & (stack == before).all()
    return jnp.where(is_same, latest, numbers).astype(jnp.int32), is_new & ~is_same


def _store(frames: Frames, stacks: tuple[Array, Array]) -> tuple[Frames, Array]:
    """Stores one step's `obs` and `next_obs`. Returns their frames' numbers, [2, envs, stack]."""
    pixels, count, latest = frames
    size, envs = len(pixels), jnp.arange(len(count))[:, None]
    before, numbered, places = pixels[latest % size, envs], [], []
    split = [_split(x, latest.shape[1]) for x in stacks]
    # `next_obs` always adds a frame, which bounds how many transitions can share one.
    for stack, may_repeat in zip(split, (True, False), strict=True):
        latest, is_new = jax.vmap(_number, (0, 0, 0, 0, None))(
            count, latest, before, stack, may_repeat
        )
        before, count = stack, latest[:, -1] + 1
        numbered.append(latest)
        places.append(jnp.where(is_new, latest % size, size))
    pixels = pixels.at[jnp.hstack(places), envs].set(jnp.hstack(split), mode="drop")
    return Frames(pixels, count, latest), jnp.stack(numbered)


class FrameRing(Ring):
    """A `Ring` of `Transition`s, in which each feature with three or four axes is a stack.

    Where episodes are so short that the frames run out, the oldest rows are dropped early.
    """

    def __init__(
        self, example: Transition, rows: int, num_envs: int, stack: int, window: int
    ) -> None:
        """A stack has `stack` frames. At least `window` rows are always kept."""
        if not isinstance(example, Transition):
            raise InputError("With frame_stack, a buffer's items must be Transitions.")
        self._whole, self._stack = Ring(example, rows, num_envs), stack
        leaves, self._structure = jax.tree.flatten(self._whole.item.obs)
        self._stacks = {i: leaf for i, leaf in enumerate(leaves) if _is_stack(leaf)}
        shapes = [leaf.shape for leaf in self._stacks.values()]
        if not shapes or any(s[0] != stack if len(s) > 3 else s[2] % stack for s in shapes):
            raise InputError(
                f"frame_stack = {stack} needs images of shape [H, W, {stack} * C] or [{stack}, H, "
                f"W, C], and the observations have {[list(leaf.shape) for leaf in leaves]}."
            )
        self._size = rows + rows // _STEPS_PER_SPARE_FRAME + 2 * stack * (window + 1)
        numbers = [jax.ShapeDtypeStruct((stack,), jnp.int32)] * len(self._stacks)
        super().__init__(self._with_stacks(self._whole.item, numbers, numbers), rows, num_envs)

    def _stacks_of(self, obs: PyTree) -> list[Any]:
        return [jax.tree.leaves(obs)[i] for i in self._stacks]

    def _with_stacks(self, item: Transition, now: Any, following: Any) -> Transition:
        def replace(obs: PyTree, stacks: Any) -> PyTree:
            leaves = dict(enumerate(jax.tree.leaves(obs))) | dict(
                zip(self._stacks, stacks, strict=True)
            )
            return jax.tree.unflatten(self._structure, leaves.values())

        return item._replace(obs=replace(item.obs, now), next_obs=replace(item.next_obs, following))

    def init(self) -> Contents:
        def empty(like: Any) -> Frames:
            shape = self._size, self.num_envs, math.prod(like.shape) // self._stack
            latest = jnp.zeros((self.num_envs, self._stack), jnp.int32)
            return Frames(jnp.zeros(shape, like.dtype), latest[:, 0], latest)

        return super().init()._replace(frames=tuple(map(empty, self._stacks.values())))

    def steps_in(self, items: PyTree) -> int:
        return self._whole.steps_in(items)

    def most_dropped(self, steps: int) -> int:
        return min(self._stack * (2 * steps + 1), self.rows)

    def write(self, contents: Contents, items: PyTree) -> Contents:
        steps, frames, numbers = self.steps_in(items), [], []
        pairs = zip(self._stacks_of(items.obs), self._stacks_of(items.next_obs), strict=True)
        for old, pair in zip(contents.frames, pairs, strict=True):
            stacks = tuple(jnp.asarray(x, old.pixels.dtype) for x in pair)
            new, numbered = jax.lax.scan(_store, old, stacks)  # type: ignore[arg-type]
            frames.append(new)
            numbers.append(numbered)
        items = self._with_stacks(items, [x[:, 0] for x in numbers], [x[:, 1] for x in numbers])
        arrays, head, filled, _ = self._put(contents, items, steps)

        oldest = jnp.arange(self.most_dropped(steps))
        rows, is_lost = (head - filled + oldest) % self.rows, jnp.array(False)
        for new, used in zip(frames, self._stacks_of(arrays.obs), strict=True):
            is_lost |= (used[rows, :, 0] < new.stored[None] - self._size).any(axis=1)
        dropped = jnp.sum(is_lost & (oldest < filled), dtype=jnp.int32)
        return Contents(arrays, head, filled - dropped, tuple(frames))

    def read(self, contents: Contents, slot: Array, later: Array | int = 0) -> PyTree:
        item, env = super().read(contents, slot, later), slot % self.num_envs

        def stacks(obs: PyTree) -> list[Array]:
            parts = zip(contents.frames, self._stacks_of(obs), self._stacks.values(), strict=True)
            return [
                _join(frames.pixels[numbers % self._size, env], like.shape)
                for frames, numbers, like in parts
            ]

        return self._with_stacks(item, stacks(item.obs), stacks(item.next_obs))
