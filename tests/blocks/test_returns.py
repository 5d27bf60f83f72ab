import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from shoal.blocks import returns

G = {
    "r_t": jnp.array([1.0, 1.0, 5.0]),
    "last_t": jnp.array([False, True, False]),
    "v_tm1": jnp.array([1.0, 2.0, 3.0]),
    "v_t": jnp.array([2.0, 10.0, 4.0]),
}
N_STEP = jax.jit(returns.n_step_returns, static_argnames="n")


def test_a_time_limit_bootstraps_and_cuts_the_trace():
    got = returns.advantages(**G, discount_t=jnp.full(3, 0.5), lambda_=0.5)
    np.testing.assert_allclose(got, [2, 4, 4])


def test_a_termination_does_not_bootstrap():
    got = returns.advantages(**G, discount_t=jnp.array([0.5, 0, 0.5]), lambda_=0.5)
    np.testing.assert_allclose(got, [0.75, -1, 4])


def test_lambda_and_gamma_may_be_traced_and_batched():
    def first(gamma, lambda_):
        return returns.advantages(**G, discount_t=jnp.full(3, gamma), lambda_=lambda_)[0]

    got = jax.jit(jax.vmap(first))(jnp.array([0.5, 0.5, 1.0]), jnp.array([0.0, 1.0, 1.0]))
    np.testing.assert_allclose(got, [1, 3, 11])


def test_no_gradient_flows_through_advantages():
    def total(values):
        return returns.advantages(**G | values, discount_t=jnp.full(3, 0.5), lambda_=0.5).sum()

    grads = jax.grad(total)({"v_tm1": G["v_tm1"], "v_t": G["v_t"]})
    np.testing.assert_array_equal(list(grads.values()), 0)


def test_a_column_of_values_is_a_shape_error():
    with pytest.raises(AssertionError):
        returns.advantages(**G | {"v_tm1": G["v_tm1"][:, None]}, discount_t=jnp.ones(3), lambda_=1)


@hypothesis.given(st.integers(0, 2**16), st.floats(0, 1), st.floats(0, 1))
def test_advantages_are_discounted_sums_of_td_errors_within_an_episode(seed, gamma, lambda_):
    rng = np.random.default_rng(seed)
    r, v, next_v = rng.normal(size=(3, 8))
    last = rng.random(8) < 0.3
    next_v[:-1] = np.where(last[:-1], next_v[:-1], v[1:])
    discount = gamma * ~(last & (rng.random(8) < 0.5))
    errors = r + discount * next_v - v
    expected = []
    for t in range(8):
        end = next((k for k in range(t, 8) if last[k]), 7)
        expected.append(sum((gamma * lambda_) ** (k - t) * errors[k] for k in range(t, end + 1)))
    got = jax.jit(returns.advantages)(r, discount, last, v, next_v, lambda_)
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_q_lambda_bootstraps_from_each_steps_own_next_observation():
    got = returns.lambda_returns(
        jnp.ones(3), jnp.full(3, 0.5), jnp.zeros(3, bool), jnp.array([2.0, 4, 8]), 0.5
    )
    np.testing.assert_allclose(got, [2.3125, 3.25, 5])


def test_vtrace_does_not_read_the_next_episode():
    targets, advantages = returns.vtrace(**G, discount_t=jnp.full(3, 0.5), rho_tm1=jnp.ones(3))
    np.testing.assert_allclose([targets, advantages], [[4, 6, 7], [3, 4, 4]])


def test_vtrace_clips_its_ratios_and_those_of_its_trace_at_one():
    steps = G | {"last_t": jnp.zeros(3, bool), "v_t": jnp.array([2.0, 3.0, 4.0])}
    vtrace = jax.jit(returns.vtrace)
    got = vtrace(**steps, discount_t=jnp.full(3, 0.5), rho_tm1=jnp.array([0.5, 4, 3]), max_rho=2.0)
    # The errors are 1, 0.5 and 4. Backward, corrections are 8, 1 + 4 = 5 and 0.5 + 1.25 = 1.75.
    np.testing.assert_allclose(got, [[2.75, 7, 11], [1.75, 9, 8]])


@pytest.mark.parametrize(
    ("discount", "last", "expected"),
    [(0.5, False, [4, 6, 8]), (0.5, True, [5, 8, 8]), (0.0, True, [2, 2, 8])],
)
def test_n_step_returns_stop_at_an_episodes_end_and_at_the_trajectorys_end(
    discount, last, expected
):
    # Step 1 may end an episode, whose final observation is worth 12.
    got = N_STEP(
        jnp.array([1.0, 2.0, 4.0]),
        jnp.array([0.5, discount, 0.5]),
        jnp.array([False, last, False]),
        jnp.array([100.0, 12.0, 8.0]),
        n=3,
    )
    np.testing.assert_allclose(got, expected)


def test_n_step_returns_bootstrap_after_n_steps():
    ones = jnp.ones(4)
    got = N_STEP(ones, ones / 2, ones < 0, jnp.array([4.0, 8, 16, 32]), n=2)
    np.testing.assert_allclose(got, [3.5, 5.5, 9.5, 17])
