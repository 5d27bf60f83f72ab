"""One evaluation episode as a GIF, an MP4, or a page with Brax's viewer."""

import dataclasses
import fractions
import importlib.util
import io
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from shoal.agents.experiment.common import files, outputs
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.results.episodes import trajectories
from shoal.agents.experiment.runners import evaluators
from shoal.agents.experiment.runners.evaluators import Snapshot
from shoal.agents.experiment.runners.host.evaluator import HostEvaluator
from shoal.blocks import trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Agent, HostEnv, Video

# The most steps that each kind of file shows. All frames are in memory at once.
MAX_STEPS = {".gif": 500, ".mp4": 3000, ".html": 3000}
# Browsers show a GIF's frame for a tenth of a second if it asks for less than this.
_SHORTEST_GIF_FRAME = 0.02


def check_path(path: files.PathLike) -> Path:
    """Returns the path of a new video, or raises `InputError`."""
    if (kind := Path(path).suffix.casefold()) not in MAX_STEPS:
        raise InputError(f"The video {path} must end in .gif or .mp4, or for Brax in .html.")
    if kind == ".mp4" and not importlib.util.find_spec("av"):
        raise InputError("MP4 videos need the video extra: pip install av")
    return outputs.check_new(path)


def _gif(video: Video) -> bytes:
    from PIL import Image

    skip = int(np.ceil(_SHORTEST_GIF_FRAME / video.seconds_per_frame - 1e-6))
    first, *rest = (Image.fromarray(frame) for frame in video.frames[::skip])
    # GIF counts in hundredths of a second. The last frame is held, so that the end can be seen.
    times = np.round(100 * skip * video.seconds_per_frame * np.arange(len(rest) + 1))
    durations = [*(10 * np.diff(times)).astype(int).tolist(), 1000]
    buffer = io.BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return buffer.getvalue()


def _mp4(video: Video) -> bytes:
    import av

    rate = fractions.Fraction(1 / video.seconds_per_frame).limit_denominator(1000)
    height, width = video.frames[0].shape[:2]
    with av.open(buffer := io.BytesIO(), "w", format="mp4") as container:
        stream: Any = container.add_stream("h264", rate=rate)
        # Players need this format of pixels, and it needs even sides.
        stream.height, stream.width = height + height % 2, width + width % 2
        stream.pix_fmt = "yuv420p"
        for frame in video.frames:
            even = np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


def _in_simulator(agent: Agent, snapshot: Snapshot, options: RunOptions) -> tuple[Video, bool]:
    """Returns the video, and whether the episode was cut."""
    env: Any = snapshot.env
    takes = []

    def open_pool(keys: np.ndarray, _: int) -> Any:
        takes.append(env.open_recording(keys))
        return takes[-1][0]

    evaluator = HostEvaluator(agent, snapshot, 1, options, jax.local_devices(), None)
    ((_, episodes),) = evaluator.evaluate([snapshot._replace(env=env._replace(open=open_pool))])
    return takes[-1][1], bool(episodes.cut[0])


def render(agent: Agent, snapshot: Snapshot, options: RunOptions, path: files.PathLike) -> bytes:
    """Renders the start of evaluation episode 0, as the kind of file that `path` names."""
    env: Any = snapshot.env
    kind, limit = Path(path).suffix.casefold(), evaluators.max_steps(env, options)
    most = min(limit, MAX_STEPS[kind])
    options = dataclasses.replace(options, eval_episodes=1, eval_max_steps=most, env_workers=0)
    if kind == ".html" and not getattr(env, "render_html", None):
        raise InputError(
            "Only Brax's envs and Pgx's board games have a viewer for .html. Use .gif or .mp4."
        )
    if kind != ".html" and not (env.open_recording if isinstance(env, HostEnv) else env.render):
        if getattr(env, "render_html", None):
            raise InputError("This env draws only pages. Name a file that ends in .html.")
        raise InputError(
            "This env cannot be rendered. Of gymnax's, only MinAtar and classic control can. "
            "Gymnasium's and EnvPool's need the mode rgb_array, and an Env of your own `render`."
        )
    video: Video | None
    if isinstance(env, HostEnv):
        video, is_cut = _in_simulator(agent, snapshot, options)
    else:
        _, steps, batched = zip(*trajectories.on_device(agent, snapshot, options, 1), strict=True)
        states, is_cut = [trees.take(state, 0) for state in batched], not steps[-1].last[0]
        video = None if kind == ".html" else env.render(states)
    if is_cut and limit > most:
        warnings.warn(f"The video shows the episode's first {most:,} steps.", stacklevel=3)
    if video is None:
        return env.render_html(states).encode()
    return _gif(video) if kind == ".gif" else _mp4(video)
