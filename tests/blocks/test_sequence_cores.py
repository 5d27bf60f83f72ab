"""GTrXL and S5, against loops in NumPy that are written from their papers."""

from types import SimpleNamespace

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, special

from shoal.blocks import networks
from shoal.blocks.errors import InputError

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(12, 3)).astype(np.float32)
FIRST = np.isin(np.arange(12), [0, 7, 8])
WINDOW = 3


def normalized(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


def layer(weights, name, x):
    return x @ weights[f"core/{name}"]["w"] + weights[f"core/{name}"].get("b", 0)


def gtrxl_episode(weights, inputs):
    """Returns the last step's output, with each step's attention over its own list of keys."""

    def gate(name, x, y):
        reset, update = np.split(layer(weights, f"{name}_gates", np.r_[x, y]), 2)
        new = np.tanh(layer(weights, f"{name}_new", np.r_[special.expit(reset) * x, y]))
        return (1 - special.expit(update - 2)) * x + special.expit(update - 2) * new

    def place(distance):
        angles = distance / 10_000 ** (np.arange(0, 64, 2) / 64)
        return np.stack([np.sin(angles), np.cos(angles)], axis=1).ravel()

    def attend(name, past):
        own = {key.removeprefix(f"{name}_"): x for key, x in weights["core"].items()}
        heads = []
        for h, q in enumerate(np.split(layer(weights, f"{name}_queries", past[-1]), 2)):
            logits = [
                (q + own["content_bias"][h]) @ (x @ own["keys"][:, h])
                + (q + own["place_bias"][h]) @ (place(len(past) - 1 - j) @ own["places"][:, h])
                for j, x in enumerate(past)
            ]
            heads.append(special.softmax(np.array(logits) / 32**0.5) @ past @ own["values"][:, h])
        return np.maximum(layer(weights, f"{name}_output", np.concatenate(heads)), 0)

    stream = [layer(weights, "embedding", x) for x in inputs]
    for i in range(2):
        seen = np.array([*map(normalized, stream)])
        for t, x in enumerate(stream):
            x = gate(f"attention{i}", x, attend(f"attention{i}", seen[max(t - WINDOW, 0) : t + 1]))
            hidden = np.maximum(layer(weights, f"mlp{i}_hidden", normalized(x)), 0)
            stream[t] = gate(f"mlp{i}", x, np.maximum(layer(weights, f"mlp{i}_output", hidden), 0))
    return stream[-1]


def s5_episode(weights, inputs):
    """Returns the last step's output, with the hold computed as a matrix exponential."""
    stream = [layer(weights, "embedding", x) for x in inputs]
    for i in range(2):
        own = {key.removeprefix(f"layer{i}_"): x for key, x in weights["core"].items()}
        poles, dt = -np.exp(own["log_decay"]) + 1j * own["frequency"], np.exp(own["log_dt"])
        held = np.array(
            [linalg.expm(np.array([[p, 1], [0, 0]]) * d)[0] for p, d in zip(poles, dt, strict=True)]
        )
        state = np.zeros(32, complex)
        for t, x in enumerate(stream):
            real, imaginary = np.split(layer(weights, f"layer{i}_b", normalized(x)), 2)
            state = held[:, 0] * state + held[:, 1] * (real + 1j * imaginary)
            y = 2 * layer(weights, f"layer{i}_c", np.r_[state.real, state.imag])
            y = y + own["d"] * normalized(x)
            y = y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2
            stream[t] = x + y * special.expit(layer(weights, f"layer{i}_gate", y))
    return stream[-1]


@pytest.mark.parametrize(("memory", "episode"), [("gtrxl", gtrxl_episode), ("s5", s5_episode)])
def test_steps_and_sequences_both_compute_each_episode_from_its_own_inputs(memory, episode):
    def pure(method):
        make = networks.core(memory, 64, 2, WINDOW)
        return hk.without_apply_rng(hk.transform(lambda *x: getattr(make(name="core"), method)(*x)))

    blank, step = pure("initial_state").apply({}, None), pure("__call__")
    shapes = jax.eval_shape(step.init, jax.random.key(0), INPUTS[0], blank)
    weights = jax.tree.map(lambda x: RNG.normal(0, 0.2, x.shape).astype(np.float32), shapes)
    starts = np.maximum.accumulate(np.where(FIRST, np.arange(12), 0))
    expected = [episode(weights, INPUTS[start : t + 1]) for t, start in enumerate(starts)]

    with jax.numpy_rank_promotion("raise"):
        unroll, step = jax.jit(pure("unroll").apply), jax.jit(step.apply)
        state, stepped = jax.tree.map(jnp.ones_like, blank), []  # What is left of another episode.
        outputs, states = unroll(weights, INPUTS[:6], state, FIRST[:6])
        middle = jax.tree.map(lambda x: x[-1], states)
        more, later = unroll(weights, INPUTS[6:], middle, FIRST[6:])
        for x, first in zip(INPUTS, FIRST, strict=True):
            stepped.append(step(weights, x, blank if first else state))
            state = stepped[-1][1]
    unrolled = jax.tree.map(lambda *x: np.concatenate(x), (outputs, states), (more, later))
    stepped = jax.tree.map(lambda *x: np.stack(x), *stepped)
    np.testing.assert_allclose(unrolled[0], expected, 1e-3, 1e-3)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-3), unrolled, stepped)


def test_s5_starts_from_the_eigenvalues_of_hippo_n():
    # Of [[-1/2, 3^0.5 / 2], [-3^0.5 / 2, -1/2]] they are -1/2 +- i 3^0.5 / 2.
    init = hk.transform(
        lambda: networks.core("s5", 2, 1)(name="core")(jnp.ones(1), jnp.zeros((1, 2, 1)))
    ).init
    weights = jax.jit(init)(jax.random.key(0))["core"]
    np.testing.assert_allclose(weights["layer0_frequency"], [3**0.5 / 2], 1e-6)
    np.testing.assert_allclose(np.exp(weights["layer0_log_decay"]), [0.5], 1e-6)


def test_a_config_that_lacks_a_cores_setting_is_refused():
    assert networks.core_of(SimpleNamespace(memory="gru", memory_size=4))
    with pytest.raises(InputError, match="needs the setting memory_window"):
        networks.core_of(SimpleNamespace(memory="gtrxl", memory_size=4, memory_layers=1))
