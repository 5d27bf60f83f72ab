"""Recurrent cores that learn from a whole sequence at once: a transformer, and a state space model.

Each has one `unroll`, for any length. A step is that with a length of 1, so acting and learning
compute the same function.
"""

import abc
import math

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import trees
from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.types import Array, PyTree

_HEAD_SIZE = 32
# A gate starts nearly shut, so that a new network acts on the current observation alone.
_GATE_BIAS = 2.0
_MIN_TIMESCALE, _MAX_TIMESCALE = 1e-3, 1e-1


class SequenceCore(hk.RNNCore):
    """A core that can also take one env's whole sequence, with no loop over its steps.

    Give your own `unroll` the decorator `hk.name_like("__call__")`, as its weights are a step's.
    """

    @abc.abstractmethod
    def unroll(self, inputs: Array, state: PyTree, first: Array) -> tuple[Array, PyTree]:
        """Computes what stepping through a sequence would.

        Args:
          inputs: a vector for each step, [T, D].
          state: the state before the first of them.
          first: whether each step begins an episode, and so sees no earlier one, [T].

        Returns:
          The output and the state after each step, both [T, ...].
        """

    def __call__(self, inputs: Array, state: PyTree) -> tuple[Array, PyTree]:
        """Takes one step.

        Args:
          inputs: a vector, [D].
          state: the state before it.

        Returns:
          The output, and the new state.
        """
        return trees.take(self.unroll(inputs[None], state, jnp.zeros(1, bool)), 0)


def _linear(x: Array, size: int, name: str, with_bias: bool = True) -> Array:
    return hk.Linear(size, with_bias, orthogonal(1.0), name=name)(x)


def _normalize(x: Array) -> Array:
    """Layer normalisation with no scale or offset, which the next linear layer can learn."""
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)


def _gate(x: Array, y: Array, name: str) -> Array:
    """Mixes a sublayer's output `y` into the stream `x`, as a GRU updates its state."""
    size = x.shape[-1]
    gates = _linear(jnp.concatenate([x, y], -1), 2 * size, f"{name}_gates")
    reset, update = jax.nn.sigmoid(gates[:, :size]), jax.nn.sigmoid(gates[:, size:] - _GATE_BIAS)
    new = jnp.tanh(_linear(jnp.concatenate([reset * x, y], -1), size, f"{name}_new", False))
    return x + update * (new - x)


def _sinusoids(length: int, size: int) -> np.ndarray:
    """Encodes the distances from `length` - 1 down to 0, [length, size]."""
    angles = np.arange(length)[::-1, None] * 1e-4 ** (np.arange(size) // 2 * 2 / size)
    return np.where(np.arange(size) % 2, np.cos(angles), np.sin(angles)).astype(np.float32)


def _staggered(x: Array) -> Array:
    """Moves row t of [H, T, W] to the right by t, in zeros of [H, T, W + T - 1]."""
    heads, steps, width = x.shape
    if steps == 1:
        return x
    flat = jnp.pad(x, ((0, 0), (0, 0), (0, steps))).reshape(heads, -1)
    return flat[:, : steps * (width + steps - 1)].reshape(heads, steps, -1)


class GTrXL(SequenceCore):
    """The gated Transformer-XL, in which each layer attends to its episode's last few steps.

    See "Stabilizing Transformers for Reinforcement Learning" (Parisotto et al., 2020). The state is
    each layer's normalised inputs at those steps [layers, window, size], and which of them are from
    this episode [window].

    Args:
      size: the width of each layer. There is a head for every 32 of it.
      num_layers: the number of layers.
      window: how many earlier steps a layer attends to.
      name: the Haiku module's name.
    """

    def __init__(self, size: int, num_layers: int, window: int, name: str | None = None) -> None:
        super().__init__(name=name)
        self._size, self._num_layers, self._window = size, num_layers, window

    def initial_state(self, batch_size: int | None) -> PyTree:
        """Returns one env's state at the start of an episode. Use `jax.vmap` for a batch."""
        return jnp.zeros((self._num_layers, self._window, self._size)), jnp.zeros(self._window)

    @hk.transparent
    def _attend(self, seen: Array, visible: Array, name: str) -> Array:
        """Attends from each of the last T of some steps [window + T, D] to those `visible`."""
        size, window = self._size, self._window
        heads = max(size // _HEAD_SIZE, 1)
        shape, start = (size, heads, size // heads), hk.initializers.RandomNormal(size**-0.5)
        keys, values, places = (
            hk.get_parameter(f"{name}_{part}", shape, init=start)
            for part in ("keys", "values", "places")
        )
        queries = _linear(seen[window:], math.prod(shape[1:]), f"{name}_queries", False)
        u, v = (
            queries.reshape(-1, *shape[1:])
            + hk.get_parameter(f"{name}_{part}_bias", shape[1:], init=jnp.zeros)[None]
            for part in ("content", "place")
        )
        # For one step, einsum projects the query, and not every key. For many it does the reverse.
        logits = jnp.einsum("thk,dhk,sd->hts", u, keys, seen)
        logits += _staggered(jnp.einsum("thk,dhk,wd->htw", v, places, _sinusoids(window + 1, size)))
        weights = jax.nn.softmax(jnp.where(visible[None], logits * shape[-1] ** -0.5, -1e30))
        mixed = jnp.einsum("hts,sd,dhk->thk", weights, seen, values)
        return _linear(mixed.reshape(len(mixed), -1), size, f"{name}_output")

    @hk.name_like("__call__")
    def unroll(self, inputs: Array, state: PyTree, first: Array) -> tuple[Array, PyTree]:
        """As `SequenceCore.unroll`."""
        (cached, is_filled), steps, window = state, len(inputs), self._window
        # Steps are numbered from the oldest in the cache, which is of episode 0 or else of none.
        episode = first.cumsum().astype(is_filled.dtype)
        same = episode[:, None] == jnp.concatenate([is_filled - 1, episode])[None]
        distance = np.arange(steps)[:, None] + window - np.arange(window + steps)
        visible = same & (distance >= 0) & (distance <= window)

        x, layers = _linear(inputs, self._size, "embedding"), []
        for i in range(self._num_layers):
            layers.append(jnp.concatenate([cached[i], _normalize(x)]))
            attended = self._attend(layers[-1], visible, f"attention{i}")
            x = _gate(x, jax.nn.relu(attended), f"attention{i}")
            hidden = jax.nn.relu(_linear(_normalize(x), self._size, f"mlp{i}_hidden"))
            x = _gate(x, jax.nn.relu(_linear(hidden, self._size, f"mlp{i}_output")), f"mlp{i}")

        if steps == 1:
            kept, caches = visible[:, 1:], jnp.stack(layers)[None, :, 1:]
        else:
            last = np.arange(steps)[:, None] + 1 + np.arange(window)
            kept = jnp.take_along_axis(visible, last, axis=1)
            caches = jnp.stack([layer[last] for layer in layers], axis=1)
        return x, (jnp.where(kept[:, None, :, None], caches, 0), kept.astype(is_filled.dtype))


def _times(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """Multiplies complex numbers, as real and imaginary parts, which any export can hold."""
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _compose(earlier: PyTree, later: PyTree) -> PyTree:
    """Composes two maps h -> a h + b, each given as (a, b)."""
    moved = _times(later[0], earlier[1])
    return _times(later[0], earlier[0]), (moved[0] + later[1][0], moved[1] + later[1][1])


def _hippo_frequencies(count: int) -> np.ndarray:
    """Returns the positive imaginary parts of HiPPO-N's eigenvalues. Their real parts are -1/2."""
    roots = np.sqrt(np.arange(2 * count) + 0.5)
    below = np.tril(np.outer(roots, roots), -1)
    return np.linalg.eigvalsh(1j * (below.T - below))[count:]


class S5(SequenceCore):
    """A stack of diagonal linear state space layers, which learns by a parallel scan.

    See "Simplified State Space Layers for Sequence Modeling" (Smith et al., 2023), and for the
    reset inside the scan, "Structured State Space Models for In-Context Reinforcement Learning"
    (Lu et al., 2023). The state has real and imaginary parts, [layers, 2, size / 2].

    Args:
      size: the width of each layer, and the number of real numbers in its state.
      num_layers: the number of layers.
      name: the Haiku module's name.
    """

    def __init__(self, size: int, num_layers: int, name: str | None = None) -> None:
        super().__init__(name=name)
        self._size, self._num_layers, self._modes = size, num_layers, math.ceil(size / 2)

    def initial_state(self, batch_size: int | None) -> PyTree:
        """Returns one env's state at the start of an episode. Use `jax.vmap` for a batch."""
        return jnp.zeros((self._num_layers, 2, self._modes))

    @hk.transparent
    def _discretized(self, name: str) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """Returns a = exp(lambda dt) and (a - 1) / lambda, for zero-order hold, each [1, modes]."""
        shape, constant = (self._modes,), hk.initializers.Constant
        timescales = hk.initializers.RandomUniform(
            math.log(_MIN_TIMESCALE), math.log(_MAX_TIMESCALE)
        )
        dt = jnp.exp(hk.get_parameter(f"{name}_log_dt", shape, init=timescales))[None]
        # As minus an exponential, the real part stays negative, and so the state stays bounded.
        real = -jnp.exp(hk.get_parameter(f"{name}_log_decay", shape, init=constant(math.log(0.5))))
        frequencies = constant(_hippo_frequencies(self._modes))
        imaginary = hk.get_parameter(f"{name}_frequency", shape, init=frequencies)
        real, imaginary = real[None], imaginary[None]
        a = (
            jnp.exp(real * dt) * jnp.cos(imaginary * dt),
            jnp.exp(real * dt) * jnp.sin(imaginary * dt),
        )
        norm = real**2 + imaginary**2
        return a, _times((a[0] - 1, a[1]), (real / norm, -imaginary / norm))

    @hk.name_like("__call__")
    def unroll(self, inputs: Array, state: PyTree, first: Array) -> tuple[Array, PyTree]:
        """As `SequenceCore.unroll`."""
        x, states = _linear(inputs, self._size, "embedding"), []
        for i in range(self._num_layers):
            (a, scale), u = self._discretized(f"layer{i}"), _normalize(x)
            given = _linear(u, 2 * self._modes, f"layer{i}_b", False)
            b = _times(scale, (given[:, : self._modes], given[:, self._modes :]))
            maps = tuple(jnp.where(first[:, None], 0, part) for part in a), b
            start = state[i, :1], state[i, 1:]
            _, h = _compose((start, start), jax.lax.associative_scan(_compose, maps))
            states.append(jnp.stack(h, axis=1))
            skip = hk.get_parameter(
                f"layer{i}_d", (self._size,), init=hk.initializers.RandomNormal()
            )
            y = _linear(jnp.concatenate(h, -1), self._size, f"layer{i}_c", False)
            y = jax.nn.gelu(2 * y + skip[None] * u)
            x += y * jax.nn.sigmoid(_linear(y, self._size, f"layer{i}_gate"))
        return x, jnp.stack(states, axis=1)
