import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.blocks import rematerialization


@pytest.mark.parametrize("length", [1, 37, 1030])
def test_a_scan_has_the_derivatives_of_its_carry_its_inputs_and_what_it_closes_over(length):
    def run(factor, start, inputs):
        last, seen = rematerialization.scan(lambda x, u: (factor * x + u, x), start, inputs)
        return last, seen

    # With a factor of 1 and inputs of 1, the carry counts up from its start.
    slopes, seen = jax.jit(jax.grad(run, (0, 1, 2), has_aux=True))(1.0, 2.0, jnp.ones(length))
    np.testing.assert_array_equal(seen, 2 + np.arange(length))
    assert slopes[:2] == (2 * length + length * (length - 1) / 2, 1)
    np.testing.assert_array_equal(slopes[2], np.ones(length))


def test_the_backward_pass_of_a_scan_holds_few_carries():
    def total(x):
        return rematerialization.scan(lambda x, _: (jnp.sin(x), ()), x, np.zeros(1000))[0].sum()

    carry = jnp.ones(10_000)
    held = jax.jit(jax.grad(total)).lower(carry).compile().memory_analysis().temp_size_in_bytes
    assert held < 100 * carry.nbytes


def test_a_while_loop_takes_each_examples_own_number_of_steps():
    def power(x, n):
        def multiply(carry):
            return carry[0] + 1, carry[1] * x

        return rematerialization.while_loop(lambda c: c[0] < n, multiply, (0, 1.0), 4)[1]

    for derivative in (jax.grad, jax.jacfwd):
        slopes = jax.jit(jax.vmap(derivative(power), (None, 0)))(2.0, jnp.arange(5))
        assert slopes.tolist() == [0, 1, 4, 12, 32]
    assert jax.grad(jax.grad(power))(2.0, 3) == 12
