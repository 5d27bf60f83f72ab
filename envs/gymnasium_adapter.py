"""Gymnasium's envs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, HostEnv, Observation, Pool
from shoal.envs import (
    converters,
    global_random,
    gymnasium_copies,
    gymnasium_spaces,
    recipes,
    simulators,
)

# These packages' envs draw only from the generator that `reset` seeds.
_WELL_SEEDED = ("gymnasium.envs.", "ale_py.")
# The entropy of a generator that was given no seed has 128 bits.
_LARGEST_SEED = 2**96


def ids() -> list[str]:
    return list(gymnasium.registry)


def _make(env_id: str, **arguments: Any) -> gymnasium.Env:
    try:
        return gymnasium.make(env_id, disable_env_checker=True, **arguments)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"gymnasium:{env_id} cannot be made: {error}") from None


def recipe(env_id: str) -> recipes.Recipe:
    """The recipe for a registered id. Its settings are its class's simple arguments."""
    example = _make(env_id)
    example.close()
    registered = gymnasium.spec(env_id)
    arguments = recipes.simple_arguments(type(example.unwrapped))
    arguments |= {name: v for name, v in registered.kwargs.items() if name in arguments}
    arguments.pop("render_mode", None)
    arguments["max_episode_steps"] = registered.max_episode_steps
    is_well_seeded = type(example.unwrapped).__module__.startswith(_WELL_SEEDED)

    def build(**chosen: Any) -> HostEnv:
        make = functools.partial(_make, env_id, **chosen)
        return adapt(make(), make, isolated=not is_well_seeded)

    return recipes.Recipe(f"gymnasium:{env_id}", build, arguments)


def _layers(env: Any) -> Iterator[Any]:
    """An env or a vector env, and then each one that it wraps."""
    yield env
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield from _layers(env.env)


def _time_limit(env: gymnasium.Env) -> int | None:
    # `env.spec` misses a limit that was changed, and one on an env that was never registered.
    limits = []
    for layer in _layers(env):
        if isinstance(layer, gymnasium.wrappers.TimeLimit):
            limits.append(layer._max_episode_steps)
        elif type(layer).__module__.startswith("ale_py."):
            frames = layer.ale.getInt("max_num_frames_per_episode")
            limits += [int(np.ceil(frames / np.min(layer._frameskip)))] * (frames > 0)
    return min(limits, default=None)


def has_running_statistics(env: Any) -> bool:
    """Whether an env is inside a NormalizeObservation or NormalizeReward that is still updated."""
    return any(vars(layer).get("_update_running_mean") for layer in _layers(env))


def split_mask(raw: Any, otherwise: Any) -> Observation:
    """Returns an observation with its own entry `action_mask` as the mask, or else another."""
    is_inside = isinstance(raw, dict) and "action_mask" in raw
    return Observation(raw, raw["action_mask"] if is_inside else otherwise)


def _mask_method(env: gymnasium.Env) -> Callable[[], Any] | None:
    found = (getattr(layer, "action_masks", None) for layer in _layers(env))
    return next(filter(callable, found), None)


def _seed_generators(env: gymnasium.Env, seed: int) -> None:
    """Seeds the generators that an env made with no seed, which all copies of it would share."""
    for depth, layer in enumerate(_layers(env)):
        for index, name in enumerate(sorted(vars(layer))):
            value = vars(layer)[name]
            if isinstance(value, np.random.Generator):
                bits = value.bit_generator
                entropy = getattr(bits.seed_seq, "entropy", 0)
                if isinstance(entropy, int) and entropy > _LARGEST_SEED:
                    bits.state = type(bits)([seed, depth, index]).state
            elif isinstance(value, gymnasium.Space) and value._np_random is None:
                value.seed(int(np.random.SeedSequence([seed, depth, index]).generate_state(1)[0]))


def _simulator(env: gymnasium.Env, seed: int) -> simulators.Simulator:
    """One env, whose mask comes from its observation, `action_masks()` or `info`, in that order."""
    _seed_generators(env, seed)
    *_, innermost = _layers(env)
    converters.mend_endings(innermost)
    method = _mask_method(env)

    def observe(raw: Any, info: Any) -> Observation:
        return split_mask(raw, method() if method else (info or {}).get("action_mask"))

    def step(action: Any) -> tuple[Observation, Any, Any, Any]:
        raw, reward, terminated, truncated, info = env.step(action)
        return observe(raw, info), reward, not terminated, terminated or truncated

    return simulators.Simulator(lambda seed: observe(*env.reset(seed=seed)), step, env.close)


def probe(
    env: simulators.Simulator, observation_space: Any, action_space: Any, time_limit: int | None
) -> EnvSpec:
    """Returns an env's spec. No space declares a mask outside the observations, so this plays."""
    mask = None
    if gymnasium_spaces.is_discrete(action_space):
        with global_random.borrowed():
            stream = global_random.Stream(0)
            mask = stream.call(env.reset, 0).action_mask
            if mask is None:
                mask = stream.call(env.step, gymnasium_spaces.first(action_space))[0].action_mask
    return gymnasium_spaces.make_spec(observation_space, action_space, time_limit, mask)


def describe(env: gymnasium.Env) -> EnvSpec:
    """Returns the spec of an env, which is left in the middle of an episode."""
    return probe(_simulator(env, 0), env.observation_space, env.action_space, _time_limit(env))


def pool(
    spec: EnvSpec, make: Callable[[], gymnasium.Env], keys: np.ndarray, isolated: bool = True
) -> Pool:
    """Opens an env for each key. The arguments are those of `simulators.pool`."""
    made: dict[int, gymnasium.Env] = {}

    def open_one(seed: int) -> simulators.Simulator:
        env = make()
        *_, innermost = _layers(env)
        if id(innermost) in made:
            raise InputError(
                f"The env's factory returned the same {type(innermost).__name__} twice. Make a new "
                "one inside it, or give the env itself, which is then copied."
            )
        made[id(innermost)] = innermost
        return _simulator(env, seed)

    return simulators.pool(spec, open_one, keys, isolated)


def adapt(
    example: gymnasium.Env, make: Callable[[], gymnasium.Env] | None, isolated: bool = True
) -> HostEnv:
    """A Gymnasium env as a `HostEnv`.

    Args:
      example: the env.
      make: makes more like it, in which case `example` is closed. With None, it is copied.
      isolated: as in `simulators.pool`.
    """
    if make is None:
        make = gymnasium_copies.copier(example)
        example = make()
    with contextlib.closing(example):
        spec = describe(example)

    statistics = has_running_statistics(example)
    return HostEnv(spec, lambda keys, _: pool(spec, make, keys, isolated), statistics)
