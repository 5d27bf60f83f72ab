"""Gymnasium's envs."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, HostEnv, Observation, Pool
from shoal.envs import factories
from shoal.envs.host import seeding, simulators
from shoal.envs.suites import converters, gym_spaces
from shoal.envs.suites.gymnasium import copying

# These packages' envs draw only from the generator that `reset` seeds.
_WELL_SEEDED = ("gymnasium.", "ale_py.")


class Traits(NamedTuple):
    """What playing an example of an env showed.

    Attributes:
      spec: its spec.
      needs_seeds: whether a reset with no seed makes it seed itself from the system.
      inner_actions: for each action, its position in a mask from inside action wrappers; or None.
    """

    spec: EnvSpec
    needs_seeds: bool = False
    inner_actions: np.ndarray | None = None


def ids() -> list[str]:
    return list(gymnasium.registry)


def _make(env_id: str, **arguments: Any) -> gymnasium.Env:
    try:
        return gymnasium.make(env_id, disable_env_checker=True, **arguments)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"gymnasium:{env_id} cannot be made: {error}") from None


def factory(env_id: str) -> factories.EnvFactory:
    """The factory for a registered id. Its settings are its class's simple arguments."""
    example = _make(env_id)
    example.close()
    registered = gymnasium.spec(env_id)
    arguments = factories.simple_arguments(type(example.unwrapped))
    arguments |= {name: v for name, v in registered.kwargs.items() if name in arguments}
    arguments.pop("render_mode", None)
    arguments["max_episode_steps"] = registered.max_episode_steps
    is_theirs = str(registered.entry_point).startswith(_WELL_SEEDED)
    is_well_seeded = is_theirs and not registered.additional_wrappers

    def build(**chosen: Any) -> HostEnv:
        make = functools.partial(_make, env_id, **chosen)
        return adapt(make(), make, isolated=not is_well_seeded)

    return factories.EnvFactory(f"gymnasium:{env_id}", build, arguments)


def _layers(env: Any) -> Iterator[Any]:
    """An env or a vector env, and then each one that it wraps."""
    yield env
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield from _layers(env.env)


def _time_limit(env: gymnasium.Env) -> int | None:
    # `env.spec` misses a limit that was changed, and one on an env that was never registered.
    limits, may_join = [], False
    for layer in _layers(env):
        if isinstance(layer, gymnasium.wrappers.TimeLimit):
            limits.append((layer._max_episode_steps, may_join))
        elif type(layer).__module__.startswith("ale_py."):
            frames = layer.ale.getInt("max_num_frames_per_episode")
            limits += [(math.ceil(frames / np.min(layer._frameskip)), may_join)] * (frames > 0)
        may_join |= not type(layer).step.__module__.startswith("gymnasium.")
    # A user's wrapper may join episodes, so a limit inside one must not shorten evaluation.
    kept = (n for n, inside in limits if not inside or n > simulators.FALLBACK_MAX_STEPS)
    return min(kept, default=None)


def has_running_statistics(env: Any) -> bool:
    """Whether an env is inside a NormalizeObservation or NormalizeReward that is still updated."""
    return any(vars(layer).get("_update_running_mean") for layer in _layers(env))


def split_mask(raw: Any, otherwise: Any) -> Observation:
    """Returns an observation with its own entry `action_mask` as the mask, or else another."""
    is_inside = isinstance(raw, dict) and "action_mask" in raw
    return Observation(raw, raw["action_mask"] if is_inside else otherwise)


def _mask_source(env: gymnasium.Env) -> Any:
    """The outermost layer that has a method `action_masks`, or None."""
    return next((x for x in _layers(env) if callable(getattr(x, "action_masks", None))), None)


def _seed(env: gymnasium.Env, seed: int) -> None:
    *_, innermost = _layers(env)
    for name in {"action_space", "observation_space"} - vars(innermost).keys():
        # All envs of a class would sample from a space that the class holds.
        if isinstance(space := getattr(type(innermost), name, None), gymnasium.Space):
            setattr(innermost, name, copy.deepcopy(space))
    seeding.seed_generators(seed, *_layers(env))


def _simulator(
    env: gymnasium.Env, seed: int, needs_seeds: bool = False, inner_actions: Any = None
) -> simulators.Simulator:
    """One env, whose mask comes from its observation, `action_masks()` or `info`, in that order."""
    _seed(env, seed)
    *_, innermost = _layers(env)
    converters.mend_endings(innermost)
    source, later_seeds = _mask_source(env), np.random.default_rng([seed, 0])

    def observe(raw: Any, info: Any, last: bool = False) -> Observation:
        try:
            mask = source.action_masks() if source else (info or {}).get("action_mask")
        except LookupError:
            if not last:
                raise
            mask = None  # An env need not have a mask for a state in which nothing more is done.
        obs = split_mask(raw, mask)
        if inner_actions is None or obs.action_mask is None:
            return obs
        return obs._replace(action_mask=np.asarray(obs.action_mask)[inner_actions])

    def reset(seed: int | None) -> Observation:
        if seed is None and needs_seeds:
            seed = int(later_seeds.integers(2**31))
        return observe(*env.reset(seed=seed))

    def step(action: Any) -> tuple[Observation, Any, Any, Any]:
        raw, reward, terminated, truncated, info = env.step(action)
        last = bool(terminated or truncated)
        return observe(raw, info, last), reward, not terminated, last

    return simulators.Simulator(reset, step, env.close)


def _needs_seeds(env: gymnasium.Env) -> bool:
    """Whether it reseeds itself at every reset, as `np.random.seed(seed)` does even for None."""
    seen = []
    for _ in range(2):
        seeding.seed(0)
        _seed(env, 0)
        env.reset(seed=0)
        env.reset()
        seen.append(seeding.states(*_layers(env)))
    return seen[0] != seen[1]


def _inner_actions(env: gymnasium.Env) -> np.ndarray | None:
    """Where each Discrete action is in a mask that comes from inside some action wrappers."""
    source = _mask_source(env)
    chosen: Any = None
    for layer in _layers(env):
        if layer is source:
            break
        is_sticky = isinstance(layer, gymnasium.wrappers.StickyAction)
        if is_sticky or type(layer).step is not gymnasium.ActionWrapper.step:
            continue
        outer, inner = layer.action_space, layer.env.action_space
        if not all(isinstance(space, gymnasium.spaces.Discrete) for space in (outer, inner)):
            return None
        raw, info = layer.env.reset(seed=0)
        if not source and split_mask(raw, info.get("action_mask")).action_mask is None:
            break
        chosen = range(outer.n) if chosen is None else chosen
        chosen = [int(layer.action(i + outer.start)) - inner.start for i in chosen]
    return None if chosen is None else np.array(chosen)


def probe(
    env: simulators.Simulator, observation_space: Any, action_space: Any, time_limit: int | None
) -> EnvSpec:
    """Returns an env's spec. No space declares a mask outside the observations, so this plays."""
    mask = None
    if gym_spaces.is_discrete(action_space):
        with seeding.borrowed():
            stream = seeding.Stream(0)
            mask = stream.call(env.reset, 0).action_mask
            if mask is None:
                mask = stream.call(env.step, gym_spaces.first(action_space))[0].action_mask
    return gym_spaces.make_spec(observation_space, action_space, time_limit, mask)


def describe(env: gymnasium.Env) -> Traits:
    """Returns the traits of an env, which is left in the middle of an episode."""
    with seeding.borrowed():
        found = seeding.Stream(0).call(lambda: (_needs_seeds(env), _inner_actions(env)))
    shapes = env.observation_space, env.action_space
    return Traits(probe(_simulator(env, 0, *found), *shapes, _time_limit(env)), *found)


def pool(
    traits: Traits, make: Callable[[], gymnasium.Env], keys: np.ndarray, isolated: bool = True
) -> Pool:
    """Opens an env for each key. `isolated` is as in `simulators.pool`."""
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
        return _simulator(env, seed, *traits[1:])

    return simulators.pool(traits.spec, open_one, keys, isolated)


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
        make = copying.copier(example)
        example = make()
    with contextlib.closing(example):
        traits = describe(example)

    statistics = has_running_statistics(example)
    return HostEnv(traits.spec, lambda keys, _: pool(traits, make, keys, isolated), statistics)
