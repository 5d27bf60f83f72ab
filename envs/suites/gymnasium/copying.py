"""Copies of a Gymnasium env object, with every change that was made to it since its construction.

`copy.deepcopy` would lose those: MuJoCo's, Box2D's and ALE's envs copy themselves by calling their
constructors again, and the functions inside wrappers would still refer to the original.
"""

import contextlib
import functools
import io
import pickle
from collections.abc import Callable
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.utils import EzPickle

from shoal.blocks.errors import InputError
from shoal.envs.host import seeding

_UNPICKLABLE = (pickle.PicklingError, TypeError, ValueError, RuntimeError)
# ALE's settings, with their types as its getters and setters name them.
_ALE_SETTINGS = {
    "repeat_action_probability": "Float",
    "frame_skip": "Int",
    "max_num_frames": "Int",
    "max_num_frames_per_episode": "Int",
    "color_averaging": "Bool",
    "truncate_on_loss_of_life": "Bool",
}


def _engine_settings(engine: Any) -> dict[str, Any] | None:
    """The settings of a Box2D world or fixture, or of an Atari emulator; or else None."""
    if type(engine).__name__ == "b2World":
        return {"gravity": tuple(engine.gravity)}
    if type(engine).__name__ == "b2FixtureDef":
        return {name: getattr(engine, name) for name in ("density", "friction", "restitution")}
    if type(engine).__name__ == "ALEInterface":
        return {name: getattr(engine, f"get{kind}")(name) for name, kind in _ALE_SETTINGS.items()}
    return None


def _restore(env: Any, state: tuple[dict[str, Any], dict[str, dict[str, Any]]]) -> None:
    attributes, engines = state
    vars(env).update(attributes)
    for attribute, settings in engines.items():
        engine = getattr(env, attribute)
        for name, value in settings.items():
            if name in _ALE_SETTINGS:
                getattr(engine, f"set{_ALE_SETTINGS[name]}")(name, value)
            else:
                setattr(engine, name, value)


def _reduce(env: Any) -> tuple[Any, ...]:
    """How to pickle an `EzPickle` by its attributes."""
    found = {name: _engine_settings(value) for name, value in vars(env).items()}
    engines = {name: settings for name, settings in found.items() if settings}
    if not engines:
        return object.__new__, (type(env),), (vars(env), {}), None, None, _restore
    # An engine cannot be pickled, so the constructor makes another. Its bodies come with a reset.
    attributes = {}
    for name in vars(env).keys() - engines.keys():
        with contextlib.suppress(*_UNPICKLABLE):
            cloudpickle.dumps(vars(env)[name])
            attributes[name] = vars(env)[name]
    constructor: Any = type(env)
    build = functools.partial(constructor, *env._ezpickle_args, **env._ezpickle_kwargs)
    return build, (), (attributes, engines), None, None, _restore


def copier(env: gymnasium.Env) -> Callable[[], gymnasium.Env]:
    """Returns a function that makes independent copies of an env, as it is now."""
    shared: list[Any] = []

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            # JAX's arrays and compiled functions never change, so the copies can share them too.
            is_fixed = isinstance(obj, type | ModuleType) or type(obj).__module__.startswith(
                "jaxlib"
            )
            if is_fixed or seeding.is_global(obj):
                shared.append(obj)
                return len(shared) - 1
            return None

        def reducer_override(self, obj: Any) -> Any:
            is_rebuilt = getattr(type(obj), "__getstate__", None) is EzPickle.__getstate__
            return _reduce(obj) if is_rebuilt else super().reducer_override(obj)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: int) -> Any:
            return shared[pid]

    buffer = io.BytesIO()
    try:
        Pickler(buffer).dump(env)
    except _UNPICKLABLE as error:
        raise InputError(
            f"Training needs many envs, and this {type(env).__name__} cannot be copied: {error}. "
            "Give a function that makes one."
        ) from None
    pickled = buffer.getvalue()
    return lambda: Unpickler(io.BytesIO(pickled)).load()
