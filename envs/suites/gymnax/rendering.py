"""Renders gymnax's classic control and MinAtar envs. gymnax's renderers need Gym and pygame."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image, ImageDraw

from shoal.blocks.types import Video
from shoal.envs.suites import minatar

_WIDTH, _HEIGHT = 400, 280
# Shapes are drawn this many times too large and then shrunk, to smooth their edges.
_OVERSAMPLING = 2
_INK, _BLUE, _ORANGE, _GREEN = "#333333", "#0072B2", "#E69F00", "#009E73"

Point = tuple[float, float]


class _Canvas:
    """An image in the env's units, `span` wide and centred on `center`, with y pointing up."""

    def __init__(self, center: Point, span: float) -> None:
        self._image = Image.new("RGB", (_WIDTH * _OVERSAMPLING, _HEIGHT * _OVERSAMPLING), "white")
        self._draw = ImageDraw.Draw(self._image)
        self._center, self._scale = center, self._image.width / span

    def _pixel(self, point: Point) -> Point:
        x, y = (float(p - c) * self._scale for p, c in zip(point, self._center, strict=True))
        return self._image.width / 2 + x, self._image.height / 2 - y

    def line(self, points: Sequence[Point], color: str, pixels: int) -> None:
        self._draw.line([*map(self._pixel, points)], color, pixels * _OVERSAMPLING)

    def dot(self, point: Point, color: str, pixels: int) -> None:
        self._draw.circle(self._pixel(point), pixels * _OVERSAMPLING / 2, color)

    def rod(self, start: Point, angle: float, length: float, color: str) -> Point:
        """Draws a hinged rod at an angle clockwise from upright, and returns its far end."""
        end = (start[0] + length * math.sin(angle), start[1] + length * math.cos(angle))
        self.line([start, end], color, 10)
        self.dot(end, color, 10)
        self.dot(start, _INK, 12)
        return end

    def pixels(self) -> np.ndarray:
        return np.asarray(self._image.reduce(_OVERSAMPLING))


def _cartpole(state: Any, params: Any) -> _Canvas:
    edge = params.x_threshold
    canvas = _Canvas((0, params.length), max(2.3 * edge, 4 * params.length))
    canvas.line([(-edge, 0), (edge, 0)], _INK, 2)
    canvas.line([(state.x - 0.25, 0), (state.x + 0.25, 0)], _BLUE, 22)
    canvas.rod((state.x, 0), state.theta, 2 * params.length, _ORANGE)
    return canvas


def _pendulum(state: Any, params: Any) -> _Canvas:
    canvas = _Canvas((0, 0), 3.4 * params.l)
    canvas.rod((0, 0), -state.theta, params.l, _ORANGE)
    return canvas


def _acrobot(state: Any, params: Any) -> _Canvas:
    reach = params.link_length_1 + params.link_length_2
    canvas = _Canvas((0, 0), 3.2 * reach)
    canvas.line([(-reach, 1), (reach, 1)], _GREEN, 1)
    angle = math.pi - state.joint_angle1
    elbow = canvas.rod((0, 0), angle, params.link_length_1, _BLUE)
    canvas.rod(elbow, angle - state.joint_angle2, params.link_length_2, _ORANGE)
    return canvas


def _mountain_car(state: Any, params: Any) -> _Canvas:
    def on_hill(x: float, above: float = 0.0) -> Point:
        return x, 0.45 * math.sin(3 * x) + above

    left, right, goal = params.min_position, params.max_position, params.goal_position
    canvas = _Canvas(((left + right) / 2, 0.05), 1.1 * (right - left))
    canvas.line([on_hill(x) for x in np.linspace(left, right, 100)], _INK, 2)
    canvas.line([on_hill(goal), on_hill(goal, 0.15)], _GREEN, 4)
    canvas.dot(on_hill(state.position, 0.05), _BLUE, 20)
    return canvas


# For each of gymnax's classes: the function that draws it, and the seconds per frame.
_SCENES: dict[str, tuple[Callable[[Any, Any], _Canvas], float]] = {
    "CartPole": (_cartpole, 0.02),
    "Pendulum": (_pendulum, 0.05),
    "Acrobot": (_acrobot, 0.1),
    "MountainCar": (_mountain_car, 0.03),
    "ContinuousMountainCar": (_mountain_car, 0.03),
}


def renderer(env: Any) -> Callable[[Sequence[Any]], Video] | None:
    """Returns `Env.render` for a gymnax env, or None if this module cannot draw it."""
    for cls in type(env).__mro__:
        if cls.__module__.startswith("gymnax.environments.minatar"):
            return lambda states: minatar.video([env.get_obs(s.inner) for s in states])
        if cls.__module__.startswith("gymnax.") and cls.__name__ in _SCENES:
            draw, seconds = _SCENES[cls.__name__]
            return lambda states: Video(
                [draw(*jax.device_get((s.inner, s.params))).pixels() for s in states], seconds
            )
    return None
