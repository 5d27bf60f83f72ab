"""Wrappers that change what an agent observes. None changes the action mask."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from dm_env import TimeStep, specs

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Env, EnvSpec, HostEnv, Key, PyTree
from shoal.envs.host import wrappers as on_host
from shoal.envs.wrappers import core
from shoal.envs.wrappers.core import Params

_PREVIOUS = ("previous_action", "previous_reward")


def _showing(holder: Any, features: PyTree) -> Any:
    """Returns a time step or a spec with other features."""
    return holder._replace(observation=holder.observation._replace(features=features))


def map_observation(env: Env, function: Callable[[PyTree], PyTree], spec: PyTree = None) -> Env:
    """Applies a function to every observation's features.

    Args:
      env: an env in JAX.
      function: maps the features to any pytree of arrays.
      spec: the specs of the new features. By default an array that passes through keeps its spec,
        and any other holds plain numbers, so give this for new labels or pixels.

    Returns:
      The wrapped env.
    """

    def after(key: Key, params: Params, memory: PyTree, timestep: TimeStep) -> Any:
        return memory, _showing(timestep, function(timestep.observation.features))

    def declare(inner: EnvSpec, params: Params) -> EnvSpec:
        return inner if spec is None else _showing(inner, spec)._replace(image_layouts=None)

    return core.wrap(
        env, start=lambda key, params, step: after(key, params, (), step), after=after, spec=declare
    )


def _stacked(frames: Array, leaf: specs.Array, layout: str) -> Array:
    """Gives [N, ...] frames of one feature the form that networks expect of such a feature."""
    axes = spaces.as_feature(leaf).axes
    if layout == "HWC" or 0 < len(axes) < len(leaf.shape):
        return jnp.concatenate(list(frames), axis=-1)
    if layout == "HW" or axes:
        return jnp.moveaxis(frames, 0, -1)
    return jnp.concatenate(list(frames)) if layout else frames


def _stacked_spec(leaf: specs.Array, stacked: specs.Array) -> specs.Array:
    shape, feature = stacked.shape, spaces.as_feature(leaf)
    if spaces.is_categorical(leaf) or feature.axes:
        return spaces.Feature(shape, leaf.dtype, feature.axes, feature.labels, feature.points_to)
    if isinstance(leaf, specs.BoundedArray):
        return specs.BoundedArray(shape, leaf.dtype, leaf.minimum.min(), leaf.maximum.max())
    return stacked


def frame_stack(env: Env, size: int) -> Env:
    """Shows the latest observations together, oldest first. The first fills a new episode's stack.

    Images, sets and grids are joined along their channels, and gain a last axis for that if they
    have none. Any other feature gains a first axis.

    Args:
      env: an env in JAX.
      size: how many observations are shown.

    Returns:
      The wrapped env.
    """
    core.check(env)
    core.check_count("frame_stack", size)
    leaves, structure = jax.tree.flatten(env.spec.observation.features)
    layouts = spaces.image_layouts(env.spec)

    def show(memory: PyTree, timestep: TimeStep) -> tuple[PyTree, TimeStep]:
        stacks = map(_stacked, jax.tree.leaves(memory), leaves, layouts)
        return memory, _showing(timestep, jax.tree.unflatten(structure, stacks))

    def start(key: Key, params: Params, timestep: TimeStep) -> tuple[PyTree, TimeStep]:
        features = timestep.observation.features
        return show(jax.tree.map(lambda x: jnp.stack([x] * size), features), timestep)

    def after(key: Key, params: Params, memory: PyTree, timestep: TimeStep) -> Any:
        features = timestep.observation.features
        shifted = jax.tree.map(lambda old, x: jnp.concatenate([old[1:], x[None]]), memory, features)
        return show(shifted, timestep)

    def spec(inner: EnvSpec, params: Params) -> EnvSpec:
        stacks = jax.tree.leaves(inner.observation.features)
        new_layouts = tuple("HWC" if layout == "HW" else layout for layout in layouts)
        # Replay can share the frames of images. It packs flags into bits, which saves as much.
        shared = [
            layout == "HWC" and x.dtype != bool
            for x, layout in zip(stacks, new_layouts, strict=True)
            if len(x.shape) >= 3
        ]
        return _showing(
            inner, jax.tree.unflatten(structure, map(_stacked_spec, leaves, stacks))
        )._replace(
            image_layouts=new_layouts,
            frame_stack=size if shared and all(shared) and not env.spec.frame_stack else 0,
        )

    return core.wrap(env, start=start, after=after, spec=spec)


def _with_previous(features: PyTree, action: Any, reward: Any) -> dict[str, Any]:
    named = features if isinstance(features, dict) else {"features": features}
    for name in named.keys() & {*_PREVIOUS}:
        raise InputError(f"The env's observation already has {name!r}.")
    return named | dict(zip(_PREVIOUS, (action, reward), strict=True))


def previous_step(env: Any) -> Any:
    """Adds the agent's `previous_action` and `previous_reward` to the features.

    The features become a dict, with the env's own entries or else with `features`. At an episode's
    start the reward is 0, and the action is -1 if it is discrete and else 0. An agent's memory is
    given both directly, as in R2D2 and IMPALA.

    Args:
      env: an env in JAX, or a simulator.

    Returns:
      The wrapped env.
    """
    if not isinstance(env, HostEnv):
        core.check(env)
    action, is_discrete = env.spec.action, not spaces.is_continuous(env.spec)
    none = np.full(action.shape, -1 if is_discrete else 0, np.int32 if is_discrete else np.float32)
    declared = specs.Array(action.shape, np.float32)
    if is_discrete:
        declared = spaces.labelled(action.shape, np.int32, -1, action.maximum)
    if isinstance(env, HostEnv):
        env = on_host.previous_step(
            env, none, (declared, specs.Array((), np.float32)), _with_previous
        )
        return env._replace(spec=env.spec._replace(memory_inputs=_PREVIOUS))

    def after(key: Key, params: Params, previous: Array, timestep: TimeStep) -> Any:
        shown = timestep.observation.features, previous, jnp.float32(timestep.reward)
        return previous, _showing(timestep, _with_previous(*shown))

    def spec(inner: EnvSpec, params: Params) -> EnvSpec:
        features = inner.observation.features | {"previous_action": declared}
        return _showing(inner, features)._replace(memory_inputs=_PREVIOUS)

    return core.wrap(
        env,
        start=lambda key, params, timestep: after(key, params, jnp.asarray(none), timestep),
        before=lambda key, params, previous, action: (action.astype(none.dtype), action),
        after=after,
        spec=spec,
    )


def critic_only(env: Any, *names: str) -> Any:
    """Marks features that critics see and policies do not, such as a simulator's true state.

    Args:
      env: an env in JAX or a simulator, whose features are a dict.
      *names: some of its entries.

    Returns:
      The env, with those names in `spec.critic_only`.
    """
    if not isinstance(env, HostEnv):
        core.check(env)
    spaces.check(spec := env.spec._replace(critic_only=(*env.spec.critic_only, *names)))
    return env._replace(spec=spec)
