"""Renders Jumanji's envs with Jumanji's own viewers."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import animation, pyplot
from PIL import Image

from shoal.blocks.types import Video

# The longer side of a frame, in pixels.
_SIDE = 480


class _FrameRecorder(animation.AbstractMovieWriter):
    """A movie writer that keeps its frames in memory."""

    def __init__(self) -> None:
        super().__init__()
        self.frames: list[np.ndarray] = []

    def setup(self, fig: Any, outfile: Any, dpi: float | None = None) -> None:
        self.fig, self.dpi = fig, _SIDE / max(fig.get_size_inches())

    def grab_frame(self, **_: Any) -> None:
        for axes in self.fig.axes:
            # MMST's viewer draws in the unit square but sets no limits, which leaves it blank.
            if axes.get_autoscale_on() and not np.isfinite(axes.dataLim.get_points()).all():
                axes.set(xlim=(0, 1), ylim=(0, 1))
        # `savefig` includes the artists that a viewer marks for blitting. `draw` would skip them.
        buffer = io.BytesIO()
        self.fig.savefig(buffer, format="png", dpi=self.dpi, pil_kwargs={"compress_level": 0})
        self.frames.append(np.asarray(Image.open(buffer).convert("RGB")))

    def finish(self) -> None:
        pyplot.close(self.fig)


def render(env: Any, states: Sequence[Any]) -> Video:
    """Returns Jumanji's animation of a sequence of states as a `Video`."""
    recorder = _FrameRecorder()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(non-interactive|save_count)")
        env.unwrapped.animate(list(states)).save("unused", writer=recorder)
    return Video(recorder.frames, 0.2)
