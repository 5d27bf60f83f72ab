"""Converts single Gymnasium envs to `HostEnv`s."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, HostEnv, Observation, Pool, Video
from shoal.envs import factories, native
from shoal.envs.host import pools, seeding, simulators
from shoal.envs.suites import converters, gym_spaces
from shoal.envs.suites.gymnasium import copying

# These packages' envs sample only from the generator that `reset` seeds.
_WELL_SEEDED_PACKAGES = ("gymnasium.", "ale_py.")


class EnvInfo(NamedTuple):
    """What was learned about an env by running an example of it.

    Attributes:
      spec: its spec.
      needs_seeds: whether a reset with no seed makes it seed itself from the operating system.
      mask_indices: where each action is in a mask that comes from inside action wrappers, or None.
    """

    spec: EnvSpec
    needs_seeds: bool = False
    mask_indices: np.ndarray | None = None


def ids() -> list[str]:
    """Returns the registered ids. Atari's are among them only once ale_py has been imported."""
    return list(gymnasium.registry)


def _make(registered: Any, **arguments: Any) -> gymnasium.Env:
    """Makes an env from its `EnvSpec`, which works in a process that has not registered it."""
    try:
        return gymnasium.make(registered, disable_env_checker=True, **arguments)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"gymnasium:{registered.id} cannot be made: {error}") from None


def factory(env_id: str) -> factories.EnvFactory:
    """Returns the factory for a registered id. Its settings are its constructor's arguments."""
    registered = gymnasium.spec(env_id)
    example = _make(registered)
    example.close()
    arguments = factories.settable_arguments(type(example.unwrapped))
    arguments |= {name: value for name, value in registered.kwargs.items() if name in arguments}
    arguments.pop("render_mode", None)
    arguments["max_episode_steps"] = registered.max_episode_steps
    is_trusted = str(registered.entry_point).startswith(_WELL_SEEDED_PACKAGES)
    well_seeded = is_trusted and not registered.additional_wrappers

    def build(**settings: Any) -> HostEnv:
        make = functools.partial(_make, registered, **settings)
        return adapt(make(), make, well_seeded)

    return factories.EnvFactory(f"gymnasium:{env_id}", build, arguments)


def _layers(env: Any) -> Iterator[Any]:
    """Yields the wrappers of an env or a vector env from the outside in, and then the env."""
    yield env
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield from _layers(env.env)


def _layer_time_limit(layer: Any) -> int | None:
    if isinstance(layer, gymnasium.wrappers.TimeLimit):
        return layer._max_episode_steps
    if type(layer).__module__.startswith("ale_py."):
        frames = layer.ale.getInt("max_num_frames_per_episode")
        return math.ceil(frames / np.min(layer._frameskip)) if frames > 0 else None
    return None


def _time_limit(env: gymnasium.Env) -> int | None:
    # `env.spec` misses a limit that was changed, and a limit on an env that was never registered.
    limits, inside_user_wrapper = [], False
    for layer in _layers(env):
        limit = _layer_time_limit(layer)
        # A user's wrapper may join episodes, so a limit inside one must not shorten evaluation.
        if limit is not None and (not inside_user_wrapper or limit > simulators.FALLBACK_MAX_STEPS):
            limits.append(limit)
        inside_user_wrapper |= not type(layer).step.__module__.startswith("gymnasium.")
    return min(limits, default=None)


def has_running_statistics(env: Any) -> bool:
    """Returns whether an env has a NormalizeObservation or NormalizeReward that is not frozen."""
    return any(vars(layer).get("_update_running_mean") for layer in _layers(env))


def with_mask(raw: Any, fallback_mask: Any) -> Observation:
    """Returns an `Observation` whose mask is the entry `action_mask` of `raw`, or the fallback."""
    has_mask = isinstance(raw, dict) and "action_mask" in raw
    return Observation(raw, raw["action_mask"] if has_mask else fallback_mask)


def _mask_layer(env: gymnasium.Env) -> Any:
    """Returns the outermost layer that has a method `action_masks`, or None."""
    return next((x for x in _layers(env) if callable(getattr(x, "action_masks", None))), None)


def _seed_generators(env: gymnasium.Env, seed: int) -> None:
    *_, innermost = _layers(env)
    for name in {"action_space", "observation_space"} - vars(innermost).keys():
        # A space that is a class attribute would share its generator among all instances.
        if isinstance(space := getattr(type(innermost), name, None), gymnasium.Space):
            setattr(innermost, name, copy.deepcopy(space))
    seeding.seed_generators(seed, *_layers(env))


def _to_simulator(
    env: gymnasium.Env, seed: int, needs_seeds: bool, mask_indices: np.ndarray | None
) -> simulators.Simulator:
    """Wraps one env. Its mask is from its observation, else `action_masks()`, else `info`."""
    _seed_generators(env, seed)
    *_, innermost = _layers(env)
    converters.fix_episode_ends(innermost)
    mask_layer, seed_rng = _mask_layer(env), np.random.default_rng([seed, 0])

    def observe(raw: Any, info: Any, last: bool = False) -> Observation:
        try:
            mask = mask_layer.action_masks() if mask_layer else (info or {}).get("action_mask")
        except LookupError:
            if not last:
                raise
            mask = None  # No action follows a final state, so an env need not have a mask for it.
        obs = with_mask(raw, mask)
        if mask_indices is None or obs.action_mask is None:
            return obs
        return obs._replace(action_mask=np.asarray(obs.action_mask)[mask_indices])

    def reset(seed: int | None) -> Observation:
        if seed is None and needs_seeds:
            seed = int(seed_rng.integers(2**31))
        return observe(*env.reset(seed=seed))

    def step(action: Any) -> tuple[Observation, Any, Any, Any, Any]:
        raw, reward, terminated, truncated, info = env.step(action)
        last = bool(terminated or truncated)
        return observe(raw, info, last), reward, not terminated, last, info

    return simulators.Simulator(reset, step, env.close)


def _needs_seeds(env: gymnasium.Env) -> bool:
    """Whether an env reseeds itself at every reset, as `np.random.seed(seed)` does with None."""

    def states_after_unseeded_reset() -> bytes:
        seeding.seed_global_rngs(0)
        _seed_generators(env, 0)
        env.reset(seed=0)
        env.reset()
        return seeding.rng_states(*_layers(env))

    return states_after_unseeded_reset() != states_after_unseeded_reset()


def _mask_indices(env: gymnasium.Env) -> np.ndarray | None:
    """Returns where each Discrete action is in a mask that comes from inside action wrappers."""
    mask_layer = _mask_layer(env)
    indices: Any = None
    for layer in _layers(env):
        if layer is mask_layer:
            break
        is_sticky = isinstance(layer, gymnasium.wrappers.StickyAction)
        if is_sticky or type(layer).step is not gymnasium.ActionWrapper.step:
            continue
        outer, inner = layer.action_space, layer.env.action_space
        if not all(isinstance(space, gymnasium.spaces.Discrete) for space in (outer, inner)):
            return None
        raw, info = layer.env.reset(seed=0)
        if not mask_layer and with_mask(raw, info.get("action_mask")).action_mask is None:
            break
        indices = range(outer.n) if indices is None else indices
        indices = [int(layer.action(i + outer.start)) - inner.start for i in indices]
    return None if indices is None else np.array(indices)


def probe_spec(
    env: simulators.Simulator, observation_space: Any, action_space: Any, time_limit: int | None
) -> EnvSpec:
    """Returns an env's spec. It may reset and step the env, to find a mask that no space has."""
    mask = None
    if gym_spaces.is_discrete(action_space):
        with seeding.borrow_global_rngs():
            stream = seeding.Stream(0)
            mask = stream.call(env.reset, 0).action_mask
            if mask is None:
                mask = stream.call(env.step, gym_spaces.lowest_action(action_space))[0].action_mask
    return gym_spaces.make_spec(observation_space, action_space, time_limit, mask)


def probe(env: gymnasium.Env, well_seeded: bool = False) -> EnvInfo:
    """Runs an env briefly to learn about it, and may leave it in the middle of an episode."""
    with seeding.borrow_global_rngs():
        stream = seeding.Stream(0)
        needs_seeds = not well_seeded and stream.call(_needs_seeds, env)
        mask_indices = stream.call(_mask_indices, env)
    simulator = _to_simulator(env, 0, needs_seeds, mask_indices)
    spec = probe_spec(simulator, env.observation_space, env.action_space, _time_limit(env))
    for layer in _layers(env):
        if isinstance(layer, gymnasium.wrappers.FrameStackObservation):
            spec = native.with_frame_stack(spec, layer.stack_size)
        if type(layer).step.__module__ != gymnasium.wrappers.TimeLimit.__module__:
            break  # Unlike the wrappers that count steps, this may change the observations.
    return EnvInfo(spec, needs_seeds, mask_indices)


def open_pool(
    info: EnvInfo,
    make: Callable[[], gymnasium.Env],
    keys: np.ndarray,
    well_seeded: bool = False,
    with_info: bool = False,
) -> Pool:
    """Opens a pool with an env from `make` for each of the uint32 keys [N, 2]."""
    made: dict[int, gymnasium.Env] = {}

    def make_simulator(seed: int) -> simulators.Simulator:
        env = make()
        *_, innermost = _layers(env)
        if id(innermost) in made:
            raise InputError(
                f"The env's factory returned the same {type(innermost).__name__} twice. Make a new "
                "one inside it, or give the env itself, which is then copied."
            )
        made[id(innermost)] = innermost
        return _to_simulator(env, seed, info.needs_seeds, info.mask_indices)

    return simulators.open_pool(info.spec, make_simulator, keys, not well_seeded, with_info)


def recorder(
    example: gymnasium.Env,
    info: EnvInfo,
    make: Callable[[], gymnasium.Env],
    well_seeded: bool = False,
) -> Callable[[np.ndarray], tuple[Pool, Video]] | None:
    """Returns a `HostEnv.open_recording`, or None if envs like the example cannot draw."""
    if "rgb_array" not in example.metadata.get("render_modes", ()):
        return None

    def open_recording(keys: np.ndarray) -> tuple[Pool, Video]:
        made = []

        def make_drawing() -> gymnasium.Env:
            made.append(env := make())
            env.unwrapped.render_mode = "rgb_array"
            return env

        pool = open_pool(info, make_drawing, keys, well_seeded)
        return pools.recording(pool, made[0].render, _seconds_per_step(made[0]))

    return open_recording


def _seconds_per_step(env: gymnasium.Env) -> float:
    if not type(env.unwrapped).__module__.startswith("ale_py."):
        return 1 / (env.metadata.get("render_fps") or 30)
    skips = (vars(x).get("frame_skip") or vars(x).get("_frameskip") or 1 for x in _layers(env))
    return math.prod(float(np.mean(skip)) for skip in skips) / 60


def adapt(
    example: gymnasium.Env, make: Callable[[], gymnasium.Env] | None, well_seeded: bool = False
) -> HostEnv:
    """Converts a Gymnasium env to a `HostEnv`.

    Args:
      example: the env.
      make: makes more envs like it, in which case `example` is closed. With None, `example` is
        copied and left unchanged.
      well_seeded: whether the env is known to sample only from the generator that `reset` seeds.

    Returns:
      The `HostEnv`.
    """
    if make is None:
        make = copying.make_copier(example)
        example = make()
    with contextlib.closing(example):
        probed = probe(example, well_seeded)
    return HostEnv(
        probed.spec,
        lambda keys, _, info=False: open_pool(probed, make, keys, well_seeded, info),  # type: ignore[misc]
        has_running_statistics(example),
        recorder(example, probed, make, well_seeded),
    )
