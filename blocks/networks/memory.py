"""One interface to recurrent and feed-forward networks, for both acting and learning."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import spaces, trees
from shoal.blocks.errors import InputError
from shoal.blocks.networks import modes
from shoal.blocks.networks.encoding import encode
from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.networks.models import Model, model, no_state
from shoal.blocks.networks.protocols import MemorySettings
from shoal.blocks.networks.sequence_cores import S5, GTrXL, SequenceCore
from shoal.blocks.normalization import init_observations
from shoal.blocks.types import Array, EnvSpec, Key, Observation, PyTree

Remember: TypeAlias = Callable[[PyTree], PyTree]
"""Feeds a vector to a recurrent core, and returns it concatenated with the core's output.

Given a pytree of vectors, it uses a separate core for each.
"""

Core: TypeAlias = Callable[..., hk.RNNCore]
"""A function that creates a Haiku recurrent core, given its `name`."""


class Recurrent(NamedTuple):
    """A network that may have memory, which is the state of its recurrent cores.

    `obs_stats` is None if observations are not normalised.

    Attributes:
      init: (key, obs_stats) -> weights.
      blank: () -> the memory at the start of an episode, or () for a feed-forward network.
      step: (weights, obs_stats, memory, observation, first) -> (memory, outputs), for one example.
        If `first` is true, the memory is reset before the step.
      unroll: like `step`, for memory [B] and for observations and flags [T, B]. It returns the
        memory after each step and the outputs, both [T, B].
      update_state: (key, the arguments of `unroll`, `axis_name=None`) -> the weights, with any
        running statistics updated from those steps.
    """

    init: Callable[[Key, PyTree], hk.Params]
    blank: Callable[[], PyTree]
    step: Callable[[hk.Params, PyTree, PyTree, Observation, Array], tuple[PyTree, Any]]
    unroll: Callable[[hk.Params, PyTree, PyTree, Observation, Array], tuple[PyTree, Any]]
    update_state: Callable[..., hk.Params] = no_state

    def following(
        self, weights: hk.Params, obs_stats: PyTree, memories: PyTree, next_obs: Observation
    ) -> Any:
        """Applies the network to each step's next observation, to compute bootstrap values.

        The memory is not reset, so an episode's last observation is seen with that episode's past.

        Args:
          weights: the network's weights.
          obs_stats: the observation statistics, or None.
          memories: the memory after each step, as `unroll` returns it, [T, B].
          next_obs: the observation that followed each step, [T, B].

        Returns:
          The network's outputs, [T, B].
        """

        def apply(memory: PyTree, obs: Observation) -> Any:
            return self.step(weights, obs_stats, memory, obs, jnp.array(False))[1]

        return _map_steps(apply, memories, next_obs)


def core(memory: str, size: int, num_layers: int = 2, window: int = 32) -> Core | None:
    """Looks up the recurrent core that the setting `memory` names.

    Args:
      memory: "none", "gru", "lstm", "gtrxl" or "s5".
      size: the core's number of hidden units.
      num_layers: the number of layers of gtrxl or s5.
      window: how many earlier steps each layer of gtrxl attends to.

    Returns:
      A function that creates the core, for `recurrent`, or None for "none".
    """
    return {
        "none": None,
        "gru": functools.partial(hk.GRU, size, w_h_init=orthogonal()),
        "lstm": functools.partial(hk.LSTM, size),
        "gtrxl": functools.partial(GTrXL, size, num_layers, window),
        "s5": functools.partial(S5, size, num_layers),
    }[memory]


def core_of(config: MemorySettings) -> Core | None:
    """Looks up the recurrent core that an agent's `Config` describes.

    Args:
      config: it has `memory` and `memory_size`. For s5 it also needs `memory_layers`, and for
        gtrxl both that and `memory_window`.

    Returns:
      What `core` does.
    """
    names = {"gtrxl": ("memory_layers", "memory_window"), "s5": ("memory_layers",)}
    needed = names.get(config.memory, ())
    for name in (name for name in needed if not hasattr(config, name)):
        raise InputError(f"memory={config.memory} needs the setting {name} in the agent's Config.")
    return core(config.memory, config.memory_size, *(getattr(config, name) for name in needed))


def _over_time(rnn: hk.RNNCore, inputs: Array, state: PyTree, first: Array) -> tuple[Array, PyTree]:
    """Returns a core's output and state after each step of some envs, both [T, B]."""
    if isinstance(rnn, SequenceCore):
        return jax.vmap(rnn.unroll, (1, 0, 1), 1)(inputs, state, first)
    blank = rnn.initial_state(None)

    def step(state: PyTree, x: Array, first: Array) -> tuple[PyTree, PyTree]:
        out, state = rnn(x, trees.select(first, blank, state))
        return state, (out, state)

    return jax.lax.scan(lambda state, xs: jax.vmap(step)(state, *xs), state, (inputs, first))[1]


def _map_steps(fn: Callable[..., PyTree], *steps: PyTree) -> PyTree:
    """Applies `fn` to every step of [T, B] in one batch."""
    leading = jax.tree.leaves(steps)[0].shape[:2]
    out = jax.vmap(fn, axis_name=modes.BATCH)(*trees.merge_leading(steps))
    return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), out)


def _feed_forward(plain: Model) -> Recurrent:
    def step(weights: hk.Params, stats: PyTree, memory: PyTree, obs: Observation, _: Array) -> Any:
        return memory, plain.apply(weights, stats, obs)

    def unroll(
        weights: hk.Params, stats: PyTree, memory: PyTree, obs: Observation, _: Array
    ) -> Any:
        return memory, _map_steps(functools.partial(plain.apply, weights, stats), obs)

    def update_state(
        key: Key,
        weights: hk.Params,
        stats: PyTree,
        _: PyTree,
        obs: Observation,
        *__: Array,
        **axis: Any,
    ) -> hk.Params:
        if not modes.has_modes(weights):
            return weights
        return plain.update_state(key, weights, stats, trees.merge_leading(obs), **axis)

    return Recurrent(plain.init, tuple, step, unroll, update_state)


def _with_memory_inputs(spec: EnvSpec, obs: Observation, vectors: PyTree) -> PyTree:
    """Appends the features of `spec.memory_inputs` to each of the cores' inputs."""
    features = encode(spec, obs.features) if spec.memory_inputs else None
    if not isinstance(features, dict):
        return vectors
    given = [x.ravel() for x in jax.tree.leaves([features.get(n) for n in spec.memory_inputs])]
    return jax.tree.map(lambda vector: jnp.concatenate([vector, *given]), vectors)


def recurrent(
    spec: EnvSpec,
    fn: Callable[[Observation, Remember], Any],
    core: Core | None = None,
    *,
    normalized: bool = False,
    precision: str = "float32",
    critic: bool = False,
) -> Recurrent:
    """Transforms a Haiku function into a network with memory.

    When unrolling, only the cores run step by step. The layers before and after them run on all
    steps at once: `fn` is traced once for each half, and the compiler removes the unused half. A
    `SequenceCore` takes all steps at once too.

    Args:
      spec: the env's spec.
      fn: a Haiku function `fn(observation, remember)` that calls `remember` exactly once.
      core: creates a recurrent core. With None, `remember` returns its input unchanged.
      normalized: whether the network will be given `obs_stats`, which turn integer features into
        floats.
      precision: that of the matrix products, as for `model`.
      critic: whether it sees the features of `spec.critic_only`, as for `model`.

    Returns:
      The network's pure functions.
    """
    if core is None:
        return _feed_forward(
            model(spec, lambda obs: fn(obs, lambda x: x), precision, critic=critic)
        )

    def make_cores(count: int) -> list[hk.RNNCore]:
        # `unroll` runs the cores outside whatever module called `remember`.
        return [core(name=hk.force_name(f"memory{i}")) for i in range(count)]

    def joined(vectors: PyTree, results: list[tuple[Array, PyTree]]) -> tuple[PyTree, PyTree]:
        """Returns the cores' states, and each vector with its core's output."""
        inputs, structure = jax.tree.flatten(vectors)
        outputs, states = zip(*results, strict=True)
        pairs = [jnp.concatenate(pair, axis=-1) for pair in zip(inputs, outputs, strict=True)]
        return states, jax.tree.unflatten(structure, pairs)

    def advance(memory: PyTree, vectors: PyTree, first: Array) -> tuple[PyTree, PyTree]:
        """Steps every core once. A memory of None stands for the initial state."""
        cores = make_cores(len(inputs := jax.tree.leaves(vectors)))
        blank = tuple(rnn.initial_state(None) for rnn in cores)
        memory = blank if memory is None else trees.select(first, blank, memory)
        return joined(vectors, [rnn(*x) for rnn, *x in zip(cores, inputs, memory, strict=True)])

    def advance_all(memory: PyTree, vectors: PyTree, first: Array) -> tuple[PyTree, PyTree]:
        """As `advance`, for memory [B] and steps [T, B]."""
        cores = make_cores(len(inputs := jax.tree.leaves(vectors)))
        return joined(
            vectors, [_over_time(*x, first) for x in zip(cores, inputs, memory, strict=True)]
        )

    def run(obs: Observation, memory: PyTree, first: Array, given: PyTree = None) -> PyTree:
        """Returns (core inputs, new memory, outputs). `given` replaces what `remember` returns."""
        calls = []

        def remember(vectors: PyTree) -> PyTree:
            vectors = _with_memory_inputs(spec, obs, vectors)
            new_memory, remembered = advance(memory, vectors, first)
            calls.append((vectors, new_memory))
            return remembered if given is None else given

        outputs = fn(obs, remember)
        if len(calls) != 1:
            raise InputError(
                f"A network with memory must call remember once, not {len(calls)} times. To have "
                "several cores, give it a tuple of vectors."
            )
        return *calls[0], outputs

    whole = model(spec, run, precision, critic=critic)
    cores: Any = hk.without_apply_rng(hk.transform(advance_all))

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

    def run_cores(
        weights: hk.Params, obs_stats: PyTree, memory: PyTree, obs: Observation, first: Array
    ) -> tuple[PyTree, PyTree]:
        """Returns the memory after each step, and what `remember` returns there."""
        vectors = _map_steps(lambda obs: whole.apply(weights, obs_stats, obs, None, True)[0], obs)
        return cores.apply(weights, memory, vectors, first)

    def unroll(
        weights: hk.Params, obs_stats: PyTree, memory: PyTree, obs: Observation, first: Array
    ) -> tuple[PyTree, Any]:
        def second_half(obs: Observation, given: PyTree) -> PyTree:
            return whole.apply(weights, obs_stats, obs, None, True, given)[2]

        memories, remembered = run_cores(weights, obs_stats, memory, obs, first)
        return memories, _map_steps(second_half, obs, remembered)

    def update_state(
        key: Key, weights: hk.Params, obs_stats: PyTree, *inputs: PyTree, **axis: Any
    ) -> hk.Params:
        if not modes.has_modes(weights):
            return weights
        _, given = run_cores(modes.training(weights, key), obs_stats, *inputs)
        obs, first, given = trees.merge_leading((*inputs[1:], given))
        return whole.update_state(key, weights, obs_stats, obs, None, first, given, **axis)

    return Recurrent(init, blank, step, unroll, update_state)
