"""Copies a Gymnasium env object, with every change that was made to it after its construction.

`copy.deepcopy` would lose those changes: MuJoCo's, Box2D's and ALE's envs copy themselves by
calling their constructors again, and functions inside wrappers would still refer to the original.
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

_PICKLING_ERRORS = (pickle.PicklingError, TypeError, ValueError, RuntimeError)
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
    """Returns the settings of a Box2D world or fixture, or of an Atari emulator, or else None."""
    if type(engine).__name__ == "b2World":
        return {"gravity": tuple(engine.gravity)}
    if type(engine).__name__ == "b2FixtureDef":
        return {name: getattr(engine, name) for name in ("density", "friction", "restitution")}
    if type(engine).__name__ == "ALEInterface":
        return {name: getattr(engine, f"get{kind}")(name) for name, kind in _ALE_SETTINGS.items()}
    return None


def _restore(env: Any, state: tuple[dict[str, Any], dict[str, dict[str, Any]]]) -> None:
    """Sets an unpickled env's attributes, and the settings of its engines."""
    attributes, engines = state
    vars(env).update(attributes)
    for attribute, settings in engines.items():
        engine = getattr(env, attribute)
        for name, value in settings.items():
            if name in _ALE_SETTINGS:
                getattr(engine, f"set{_ALE_SETTINGS[name]}")(name, value)
            else:
                setattr(engine, name, value)


def _reduce_by_attributes(env: Any) -> tuple[Any, ...]:
    """Returns a `__reduce__` value that pickles an `EzPickle` with its current attributes."""
    engines = {
        name: settings for name, value in vars(env).items() if (settings := _engine_settings(value))
    }
    if not engines:
        return object.__new__, (type(env),), (vars(env), {}), None, None, _restore
    # An engine cannot be pickled, so the constructor makes a new one. A reset creates its bodies.
    attributes = {}
    for name in vars(env).keys() - engines.keys():
        with contextlib.suppress(*_PICKLING_ERRORS):
            cloudpickle.dumps(vars(env)[name])
            attributes[name] = vars(env)[name]
    constructor: Any = type(env)
    build = functools.partial(constructor, *env._ezpickle_args, **env._ezpickle_kwargs)
    return build, (), (attributes, engines), None, None, _restore


def _should_share(value: Any) -> bool:
    """Whether all copies refer to this same object. JAX's arrays and programs are immutable."""
    is_jax = type(value).__module__.startswith("jaxlib")
    return isinstance(value, type | ModuleType) or is_jax or seeding.is_global_rng(value)


def make_copier(env: gymnasium.Env) -> Callable[[], gymnasium.Env]:
    """Returns a function that makes independent copies of an env as it is now."""
    shared: list[Any] = []

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if not _should_share(obj):
                return None
            shared.append(obj)
            return len(shared) - 1

        def reducer_override(self, obj: Any) -> Any:
            is_ezpickle = getattr(type(obj), "__getstate__", None) is EzPickle.__getstate__
            return _reduce_by_attributes(obj) if is_ezpickle else super().reducer_override(obj)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: int) -> Any:
            return shared[pid]

    buffer = io.BytesIO()
    try:
        Pickler(buffer).dump(env)
    except _PICKLING_ERRORS as error:
        raise InputError(
            f"Training needs many envs, and this {type(env).__name__} cannot be copied: {error}. "
            "Give a function that makes one."
        ) from None
    pickled = buffer.getvalue()
    return lambda: Unpickler(io.BytesIO(pickled)).load()
