"""What every wrapper must get right: its state, keys, parameters, spec and reported reward."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from dm_env import TimeStep, specs

from shoal.blocks import rollout, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Env, EnvSpec, Key, PyTree
from shoal.envs import contract, parameters

Params = dict[str, Any]
# Splitting a key is folding in small numbers, and evaluation folds in the one before this.
_FIRST_STREAM = 2**31 + 2


class State(NamedTuple):
    """The inner env's state, the wrapper's memory and parameters, and the reward to report."""

    inner: PyTree
    memory: PyTree
    params: Params
    score: Array


def check(env: Any) -> None:
    """Raises `InputError` unless this is an env that can be wrapped."""
    if not isinstance(env, Env):
        raise InputError(
            "Wrappers take an env in JAX, from envs.make or envs.adapt, and not a "
            f"{type(env).__name__}. For a simulator, use its own suite's wrappers."
        )


def check_count(name: str, value: Any) -> None:
    """Raises `InputError` unless this is a whole number above 0."""
    if not (isinstance(value, int) and value >= 1):
        raise InputError(f"{name} = {value!r} must be a whole number of at least 1.")


def stream(env: Env) -> Callable[[Key], Key]:
    """Returns a function from the inner env's key to one that no wrapper inside it uses."""
    check(env)
    state, depth = jax.eval_shape(lambda: env.init(jax.random.key(0), env.params)[0]), 0
    while isinstance(state, State):
        state, depth = state.inner, depth + 1
    return lambda key: jax.random.fold_in(key, jnp.uint32(_FIRST_STREAM + depth))


def build(
    env: Env,
    init: Callable[[Key, PyTree, Params], tuple[PyTree, PyTree, TimeStep]],
    step: Callable[[Key, State, Array], tuple[State, TimeStep]],
    spec: Callable[[EnvSpec, Params], EnvSpec],
    added: Mapping[str, Any],
    hidden: Sequence[str] = (),
) -> Env:
    """Joins a wrapper's parts. `init` returns the inner state, the memory and the time step."""
    for name in added.keys() & parameters.fields(env.params, hidden=True).keys():
        raise InputError(f"The wrapper adds the parameter {name!r}, which the env already has.")

    def split(params: PyTree) -> tuple[PyTree, Params]:
        return (params.inner, params.added) if added or hidden else (params, {})

    def start(key: Key, params: PyTree) -> tuple[State, TimeStep]:
        inner, memory, timestep = init(key, *split(params))
        return State(inner, memory, split(params)[1], jnp.float32(0)), timestep

    def spec_for(params: PyTree) -> EnvSpec:
        inner, own = split(params)
        return spec(parameters.spec_with(env, inner), own)

    def of_inner(render: Callable[[Sequence[PyTree]], Any] | None) -> Any:
        return render and (lambda states: render([state.inner for state in states]))

    extended = parameters.Extended(env.params, dict(added), tuple(hidden))
    params = extended if added or hidden else env.params
    wrapped = env._replace(spec=spec_for(params), params=params, init=start, step=step)
    metrics = env.metrics and (lambda state: rollout.reported_metrics(env, state.inner))
    wrapped = wrapped._replace(spec_for=spec_for, score=lambda state: state.score)
    wrapped = wrapped._replace(metrics=metrics, info=None, self_play=None)
    return contract.conform(
        wrapped._replace(render=of_inner(env.render), render_html=of_inner(env.render_html))
    )


def _observed(env: Env, change: Callable[[TimeStep], TimeStep]) -> dict[str, Any]:
    """Returns the fields of a spec that a change to the observations alters.

    An array that passes through untouched keeps its spec. Of any other, only the shape and the
    dtype are known.
    """
    old, structure = jax.tree.flatten(env.spec.observation)
    layouts, found = spaces.image_layouts(env.spec), dict[str, Any]()

    def trace(timestep: TimeStep) -> None:
        places = {id(x): i for i, x in enumerate(jax.tree.leaves(timestep.observation))}
        obs = change(timestep).observation
        if type(obs) is not type(env.spec.observation):
            raise InputError("A wrapper's observation must be an Observation(features, mask).")
        leaves, new_structure = jax.tree.flatten(obs)
        sources = [places.get(id(x)) for x in leaves]
        if (new_structure, sources) == (structure, [*range(len(old))]):
            return
        new = [
            specs.Array(jnp.shape(x), jnp.result_type(x)) if i is None else old[i]
            for x, i in zip(leaves, sources, strict=True)
        ]
        found.update(observation=jax.tree.unflatten(new_structure, new), native_observation=None)
        by_shape = spaces.image_layouts(env.spec._replace(**found, image_layouts=None))
        known = dict[int | None, str](enumerate(layouts))
        kept = (known.get(i, layout) for i, layout in zip(sources, by_shape, strict=False))
        images = (i for i, leaf in zip(sources, new, strict=True) if len(leaf.shape) >= 3)
        found.update(
            image_layouts=(*kept,), frame_stack=env.spec.frame_stack * (None not in images)
        )

    jax.eval_shape(trace, jax.eval_shape(lambda: env.init(jax.random.key(0), env.params)[1]))
    return found


def _check_not_rounded(obs: PyTree, spec: PyTree) -> None:
    for x, leaf in zip(jax.tree.leaves(obs), jax.tree.leaves(spec), strict=False):
        if jnp.result_type(x).kind == "f" and leaf.dtype.kind != "f":
            raise InputError(
                f"The wrapper's `after` gives floats for a feature that is {leaf.dtype} at an "
                "episode's start. Make the same change in `start`."
            )


def wrap(
    env: Env,
    *,
    start: Callable[[Key, Params, TimeStep], tuple[PyTree, TimeStep]] | None = None,
    before: Callable[[Key, Params, PyTree, Array], tuple[PyTree, Array]] | None = None,
    after: Callable[[Key, Params, PyTree, TimeStep], tuple[PyTree, TimeStep]] | None = None,
    params: Mapping[str, Any] | None = None,
    spec: Callable[[EnvSpec, Params], EnvSpec] | None = None,
) -> Env:
    """Builds a wrapper from any of three pure functions, which may share a memory.

    The inner env gets the keys that it would get alone, and each function gets a key of its own.
    The spec follows any change to the observation, and videos still work.

    Args:
      env: an env in JAX.
      start: (key, params, first time step) -> (memory, time step), at each episode's start. By
        default the memory is ().
      before: (key, params, memory, action) -> (memory, the inner env's action).
      after: (key, params, memory, the inner env's time step) -> (memory, time step).
      params: the wrapper's parameters, by name, with their defaults. They may be traced.
      spec: (spec, params) -> spec, to declare other actions, a time limit, or that a new feature
        has labels or pixels. It gets the inner env's spec, with the new observation's shapes.

    Returns:
      The wrapped env, whose reported returns are the inner env's.

    Examples:
      >>> import jax
      >>> from shoal import envs
      >>> from shoal.envs import wrappers
      >>> def after(key, params, memory, timestep):
      ...     return memory, timestep._replace(reward=timestep.reward - params["cost"])
      >>> env = wrappers.wrap(envs.make("toy:constant"), after=after, params={"cost": 0.25})
      >>> state, _ = env.init(jax.random.key(0), env.params)
      >>> state, timestep = env.step(jax.random.key(1), state, 0)
      >>> print(timestep.reward, env.score(state))
      0.75 1.0
    """
    own_key, added = stream(env), dict(params or {})
    begin = start or (lambda key, params, timestep: ((), timestep))

    def init(key: Key, inner_params: PyTree, own: Params) -> tuple[PyTree, PyTree, TimeStep]:
        inner, timestep = env.init(key, inner_params)
        return inner, *begin(own_key(key), own, timestep)

    def step(key: Key, state: State, action: Array) -> tuple[State, TimeStep]:
        keys, memory = jax.random.split(own_key(key)), state.memory
        if before:
            memory, action = before(keys[0], state.params, memory, action)
        inner, timestep = env.step(key, state.inner, action)
        score = rollout.reported_reward(env, inner, timestep)
        if after:
            memory, timestep = after(keys[1], state.params, memory, timestep)
            _check_not_rounded(timestep.observation, spec_of(env.spec, added).observation)
        return State(inner, memory, state.params, score), timestep

    observed = _observed(env, lambda timestep: begin(jax.random.key(0), added, timestep)[1])

    def spec_of(inner: EnvSpec, own: Params) -> EnvSpec:
        return spec(inner._replace(**observed), own) if spec else inner._replace(**observed)

    return build(env, init, step, spec_of, added)
