"""Draws MinAtar's games, which both gymnax and Pgx have, from their observations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal.blocks.types import Video

# The background, and then a colour for each channel.
_COLORS = np.array(
    [
        *((20, 20, 28), (86, 180, 233), (240, 228, 66), (130, 120, 60), (213, 94, 0)),
        *((0, 158, 115), (204, 121, 167), (230, 159, 0), (0, 114, 178), (200, 200, 200)),
        (255, 255, 255),
    ],
    np.uint8,
)


def _frame(grid: Any) -> np.ndarray:
    """Colours each cell by its first active channel, since the player's channel comes first."""
    active = np.asarray(grid) > 0
    cells = _COLORS[np.where(active.any(axis=-1), active.argmax(axis=-1) + 1, 0)]
    return cells.repeat(28, axis=0).repeat(28, axis=1)


def video(grids: Sequence[Any]) -> Video:
    """Returns the video of an episode's observations, each [10, 10, C]."""
    return Video([*map(_frame, grids)], 0.1)
