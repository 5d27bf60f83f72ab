"""A GIF of one evaluation episode."""

import io
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from shoal.agents.experiment.common import files, outputs
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.runners import evaluators
from shoal.agents.experiment.runners.evaluators import Snapshot
from shoal.blocks import evaluation, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Agent

MAX_FRAMES = 500


def check_path(path: files.PathLike) -> Path:
    """Returns the path of a new GIF file, or raises `InputError`."""
    if Path(path).suffix.casefold() != ".gif":
        raise InputError(f"Videos are GIF files, so {path} must end in .gif.")
    return outputs.check_new(path)


def gif(agent: Agent, snapshot: Snapshot, options: RunOptions) -> bytes:
    """Renders evaluation episode 0, up to `MAX_FRAMES` steps of it."""
    from PIL import Image

    env: Any = snapshot.env
    if not getattr(env, "render", None):
        raise InputError(
            "This env cannot be rendered. Jumanji's envs and gymnax's MinAtar and classic control "
            "can, and so can an Env of your own that has `render`."
        )
    start, advance = evaluation.episode(env, evaluators.choose_actor(agent, options))
    key = evaluation.episode_keys(jnp.uint32(options.eval_seed), jnp.arange(1))[0]
    advance, params = jax.jit(advance), jax.device_put(snapshot.params)
    states = [jax.jit(start)(key, trees.as_arrays(env.params))]
    limit = evaluators.max_steps(env, options)
    while not states[-1].ended and len(states) <= min(limit, MAX_FRAMES):
        states.append(advance(states[-1], params))
    if not states[-1].ended and limit > MAX_FRAMES:
        warnings.warn(f"The video shows the episode's first {MAX_FRAMES} steps.", stacklevel=3)

    frames, seconds = env.render([state.env_state for state in states])
    first, *rest = (Image.fromarray(frame) for frame in frames)
    # The last frame is held, so that the end can be seen before the loop starts again.
    durations = [round(1000 * seconds)] * len(rest) + [1000]
    buffer = io.BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return buffer.getvalue()
