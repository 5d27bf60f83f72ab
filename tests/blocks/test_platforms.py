"""The blocks whose form depends on the platform give the same results in each form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from dm_env import specs

from shoal.blocks import (
    bootstrap,
    control_flow,
    loops,
    minibatches,
    networks,
    normalization,
    optimizers,
    platforms,
    returns,
    trees,
)
from shoal.blocks.errors import InputError
from shoal.blocks.types import Clock, EnvSpec, Loop, Observation, Transition

pytestmark = pytest.mark.usefixtures("each_platform")


def fresh_jit(fn):
    return jax.jit(lambda *arguments: fn(*arguments))


def test_an_unknown_platform_is_refused():
    with platforms.assume("cuda"), pytest.raises(InputError, match="not one of cpu, gpu, tpu"):
        platforms.current()


def test_scan_keeps_each_outputs_dtype_shape_and_value():
    def step(total, x):
        outputs = {
            "large": jnp.full((70, 70), x),
            "small": (x / 2, x > 1, jnp.uint8(x), jnp.full((2, 1), 2**30 + x), jnp.zeros(0), None),
            "key": jax.random.key(x),
        }
        return total + x, outputs

    got, expected = (
        jax.jit(lambda s=s: s(step, 0, jnp.arange(3)))() for s in (control_flow.scan, jax.lax.scan)
    )
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (x.dtype, x.shape, bool((x == y).all())) == (y.dtype, y.shape, True)


def test_cond_ignores_a_nan_on_the_other_side():
    choose = fresh_jit(lambda p: control_flow.cond(p, lambda: (1.0, 2), lambda: (jnp.nan, 3)))
    assert choose(True) == (1, 2)
    assert choose(False)[1] == 3


def test_returns_stop_at_a_time_limit_and_at_the_end():
    # Step 1 is cut by a time limit, and step 3 terminates.
    r, discount = jnp.ones(5), jnp.array([0.5, 0.5, 0.5, 0, 0.5])
    last, v_t = jnp.array([0, 1, 0, 1, 0], bool), jnp.array([2.0, 10, 4, 99, 6])
    expected = [1 + 0.5 * (1 + 3), 6, 1 + 0.5 * (2 + 0.5), 1, 4]
    assert fresh_jit(returns.lambda_returns)(r, discount, last, v_t, 0.5).tolist() == expected
    # With values of 0 before each step, the TD errors are 2, 6, 3, 1 and 4.
    rho = jnp.array([0.5, 3, 3, 1, 1])
    targets, _ = fresh_jit(returns.vtrace)(r, discount, last, jnp.zeros(5), v_t, rho, 0.5, 2.0)
    assert targets.tolist() == [1 + 0.125 * 12, 12, 6 + 0.25 * 1, 1, 4]


def test_running_returns_continue_from_the_last_rollout_and_restart_with_an_episode():
    stats = normalization.init_returns(2)._replace(running=jnp.array([8.0, 0]))
    last = jnp.array([[False, False], [True, False], [False, True]])
    new = fresh_jit(normalization.update_returns)(stats, jnp.ones((3, 2)), last, 0.5)
    assert new.running.tolist() == [1, 0]
    assert new.moments.mean == pytest.approx((5 + 3.5 + 1 + 1 + 1.5 + 1.75) / 6, rel=1e-4)


def test_next_values_are_computed_only_where_the_next_step_does_not_have_them():
    # Env 0 is cut by a time limit at step 0, and env 1 terminates there.
    last, discount = np.zeros((3, 2), bool), np.ones((3, 2))
    last[0], discount[0, 1] = True, 0
    next_obs, values = jnp.arange(6.0).reshape(3, 2), jnp.arange(10.0, 16).reshape(3, 2)
    steps = Transition(None, None, None, None, discount, jnp.asarray(last), next_obs, ())
    got = bootstrap.next_values(lambda obs, more: more - obs, steps, values, jnp.full((3, 2), 100))
    assert (got * discount).tolist() == [[100, 0], [14, 15], [96, 95]]


@pytest.mark.parametrize("slice_size", [4, 10, 1000])
def test_a_step_in_slices_is_the_step_on_the_whole_minibatch(slice_size, monkeypatch):
    monkeypatch.setattr(minibatches, "_SLICE_SIZE", slice_size)
    images, memory = jnp.arange(12.0).reshape(2, 6, 1, 1, 1), jnp.arange(6.0)

    def loss(weight, images, memory):
        return weight * (images[..., 0, 0, 0] * memory[None]).mean(), {"mean": images.mean()}

    update = fresh_jit(minibatches.gradient_step(sgd := optax.sgd(1.0), loss))
    (weight, _), metrics = update((0.0, sgd.init(0.0)), images, memory)
    # The sum of i * i + (i + 6) * i for i below 6 is 200.
    assert (weight, metrics["mean"]) == pytest.approx((-200 / 12, 5.5))


def test_a_step_in_halves_is_the_step_on_the_whole_minibatch():
    def loss(weight, x, _):
        return weight * x.mean(), {"square": (x * x).mean()}

    update = fresh_jit(minibatches.gradient_step(sgd := optax.sgd(1.0), loss))
    (weight, _), metrics = update((0.0, sgd.init(0.0)), jnp.arange(512.0)[None], ())
    assert (weight, metrics["square"]) == pytest.approx((-255.5, 511 * 1023 / 6))


def test_clipping_and_the_check_for_divergence_cover_every_leaf():
    sgd, grads = (
        optimizers.clipped(optax.sgd, 1.0, 1.0),
        {"a": jnp.full((1, 1), 3.0), "b": jnp.array(4.0)},
    )
    updates, _ = sgd.update(grads, sgd.init(grads))
    assert (updates["a"][0, 0], updates["b"]) == pytest.approx((-0.6, -0.8))
    assert trees.all_finite((grads, 1))
    assert trees.all_finite(())
    assert not trees.all_finite(grads | {"c": jnp.array([0, jnp.inf])})


def test_a_chunk_of_any_length_takes_each_iteration_once_and_in_order():
    loop = Loop(None, lambda state, clock: (state + 1, {"step": 100 * state + clock.iteration}))
    clocks = Clock(np.arange(40), np.zeros(40))
    chunk = fresh_jit(lambda count: loops.chunk(loop, 0, clocks, count))
    for count in (0, 5, 16, 37):
        state, metrics = chunk(count)
        assert state == count
        assert metrics["step"].tolist() == [101 * i * (i < count) for i in range(40)]


@pytest.mark.parametrize(("precision", "expected"), [("float32", 1 + 2**-10), ("bfloat16", 1)])
def test_bfloat16_rounds_operands_and_not_weights_or_sums(precision, expected):
    spec = EnvSpec(Observation(specs.Array((1,), np.float32)), specs.DiscreteArray(2))
    model = networks.model(
        spec, lambda obs: networks.dense(networks.mlp(obs.features, [1], "relu"), 1), precision
    )
    layer = {"w": jnp.ones((1, 1)), "b": jnp.zeros(1)}
    weights = {"linear": layer, "linear_1": layer | {"b": jnp.full(1, 2**-20)}}

    def output(weights):
        return model.apply(weights, None, Observation(jnp.full(1, 1 + 2**-10)))[0]

    value, grads = fresh_jit(jax.value_and_grad(output))(weights)
    assert (value, grads["linear"]["w"].item()) == (expected + 2**-20, expected)
    assert grads["linear"]["w"].dtype == jnp.float32
