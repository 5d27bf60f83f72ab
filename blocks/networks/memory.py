"""A network with memory, or without, behind one interface for acting and for learning."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import spaces, trees
from shoal.blocks.errors import InputError
from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.networks.models import Model, model
from shoal.blocks.normalization import init_observations
from shoal.blocks.types import Array, EnvSpec, Key, Observation, PyTree

Remember: TypeAlias = Callable[[PyTree], PyTree]
"""From a vector, or a pytree of them, to each joined with the output of a core of its own."""

Core: TypeAlias = Callable[..., hk.RNNCore]
"""Makes a Haiku core, given its `name`."""


class Recurrent(NamedTuple):
    """A network that may have memory. `obs_stats` is None where observations are not normalised.

    Attributes:
      init: (key, obs_stats) -> weights.
      blank: () -> the memory at the start of an episode, which is () if there is no core.
      step: (weights, obs_stats, memory, observation, first) -> (memory, outputs), for one example.
        It forgets first, if `first`.
      unroll: the same from memory [B], over observations and flags [T, B]. It gives the memory
        after each step, and the outputs, both [T, B].
    """

    init: Callable[[Key, PyTree], hk.Params]
    blank: Callable[[], PyTree]
    step: Callable[[hk.Params, PyTree, PyTree, Observation, Array], tuple[PyTree, Any]]
    unroll: Callable[[hk.Params, PyTree, PyTree, Observation, Array], tuple[PyTree, Any]]

    def following(
        self, weights: hk.Params, obs_stats: PyTree, memories: PyTree, next_obs: Observation
    ) -> Any:
        """The outputs for each step's next observation, from the memories that `unroll` gave.

        Nothing is forgotten, so an episode's last observation is judged with that episode's past.
        """

        def judge(memory: PyTree, obs: Observation) -> Any:
            return self.step(weights, obs_stats, memory, obs, jnp.array(False))[1]

        return _each(judge, memories, next_obs)


def core(memory: str, size: int) -> Core | None:
    """The core that the setting `memory` names: none, gru or lstm."""
    return {
        "none": None,
        "gru": functools.partial(hk.GRU, size, w_h_init=orthogonal()),
        "lstm": functools.partial(hk.LSTM, size),
    }[memory]


def _each(fn: Callable[..., PyTree], *steps: PyTree) -> PyTree:
    """`fn` of every step of [T, B], as one batch."""
    leading = jax.tree.leaves(steps)[0].shape[:2]
    out = jax.vmap(fn)(*trees.merge_leading(steps))
    return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), out)


def _feed_forward(plain: Model) -> Recurrent:
    def step(weights: hk.Params, stats: PyTree, memory: PyTree, obs: Observation, _: Array) -> Any:
        return memory, plain.apply(weights, stats, obs)

    def unroll(
        weights: hk.Params, stats: PyTree, memory: PyTree, obs: Observation, _: Array
    ) -> Any:
        return memory, _each(functools.partial(plain.apply, weights, stats), obs)

    return Recurrent(plain.init, tuple, step, unroll)


def recurrent(
    spec: EnvSpec,
    fn: Callable[[Observation, Remember], Any],
    core: Core | None = None,
    *,
    normalized: bool = False,
) -> Recurrent:
    """Transforms a Haiku function `fn(observation, remember)`, which calls `remember` once.

    Only the cores go step by step. What comes before `remember`, and what comes after, are each
    computed for all steps at once: `fn` is called for each, and the compiler drops the other half.
    Say `normalized` if it will be given `obs_stats`, which turn integer features into floats.
    """
    if core is None:
        return _feed_forward(model(spec, lambda obs: fn(obs, lambda vectors: vectors)))

    def advance(memory: PyTree, vectors: PyTree, first: Array) -> tuple[PyTree, PyTree]:
        """One step of every core. A memory of None is a blank one."""
        inputs, structure = jax.tree.flatten(vectors)
        # `unroll` steps the cores outside whatever module called `remember`.
        cores = [core(name=hk.force_name(f"memory{i}")) for i in range(len(inputs))]
        blank = tuple(one.initial_state(None) for one in cores)
        memory = blank if memory is None else trees.select(first, blank, memory)
        stepped = [one(x, own) for one, x, own in zip(cores, inputs, memory, strict=True)]
        joined = [jnp.concatenate([x, out]) for x, (out, _) in zip(inputs, stepped, strict=True)]
        return tuple(own for _, own in stepped), jax.tree.unflatten(structure, joined)

    def run(obs: Observation, memory: PyTree, first: Array, given: PyTree = None) -> PyTree:
        """(What `remember` took, the new memory, the outputs). It may be `given` its answer."""
        calls = []

        def remember(vectors: PyTree) -> PyTree:
            later, joined = advance(memory, vectors, first)
            calls.append((vectors, later))
            return joined if given is None else given

        outputs = fn(obs, remember)
        if len(calls) != 1:
            raise InputError(
                f"A network with memory must call remember once, not {len(calls)} times. To have "
                "several cores, give it a tuple of vectors."
            )
        return *calls[0], outputs

    whole = model(spec, run)
    cores: Any = hk.without_apply_rng(hk.transform(advance))

    def init(key: Key, obs_stats: PyTree) -> hk.Params:
        return whole.init(key, obs_stats, None, True)

    @functools.cache
    def num_cores() -> int:
        def memory(key: Key) -> PyTree:
            stats = init_observations(spec, normalized)
            obs = spaces.zeros(spec.observation)
            return whole.apply(init(key, stats), stats, obs, None, True)[1]

        return len(jax.eval_shape(lambda: memory(jax.random.key(0))))

    def blank() -> PyTree:
        start = hk.transform(lambda: core(name="memory").initial_state(None))
        return tuple(start.apply({}, None) for _ in range(num_cores()))

    def step(
        weights: hk.Params, obs_stats: PyTree, memory: PyTree, obs: Observation, first: Array
    ) -> tuple[PyTree, Any]:
        return whole.apply(weights, obs_stats, obs, memory, first)[1:]

    def unroll(
        weights: hk.Params, obs_stats: PyTree, memory: PyTree, obs: Observation, first: Array
    ) -> tuple[PyTree, Any]:
        def half(obs: Observation, given: PyTree = None) -> PyTree:
            return whole.apply(weights, obs_stats, obs, None, True, given)

        def tick(memory: PyTree, now: PyTree) -> tuple[PyTree, PyTree]:
            memory, joined = jax.vmap(functools.partial(cores.apply, weights))(memory, *now)
            return memory, (memory, joined)

        vectors = _each(lambda obs: half(obs)[0], obs)
        _, (memories, joined) = jax.lax.scan(tick, memory, (vectors, first))
        return memories, _each(lambda *own: half(*own)[2], obs, joined)

    return Recurrent(init, blank, step, unroll)
