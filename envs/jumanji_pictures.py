"""Pictures of Jumanji's envs, drawn by its own viewers."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import animation, pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from shoal.blocks.types import Film

_SIDE = 480


class _Grabber(animation.AbstractMovieWriter):
    """A movie writer that keeps its frames in memory."""

    def __init__(self) -> None:
        super().__init__()
        self.frames: list[np.ndarray] = []

    def setup(self, fig: Any, outfile: Any, dpi: float | None = None) -> None:
        self.fig = fig
        fig.set_dpi(_SIDE / max(fig.get_size_inches()))

    def grab_frame(self, **_: Any) -> None:
        canvas = FigureCanvasAgg(self.fig)
        canvas.draw()
        self.frames.append(
            np.asarray(Image.fromarray(np.array(canvas.buffer_rgba())).convert("RGB"))
        )

    def finish(self) -> None:
        pyplot.close(self.fig)


def render(env: Any, states: Sequence[Any]) -> Film:
    """The frames of Jumanji's animation of some states."""
    grabber = _Grabber()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*non-interactive")
        env.unwrapped.animate(list(states)).save("unused", writer=grabber)
    return Film(grabber.frames, 0.2)
