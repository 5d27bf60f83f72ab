import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax

from shoal.blocks import gradients, losses, returns, targets
from shoal.blocks.distributions import Categorical

ONES, NOT_LAST = jnp.ones(2), jnp.zeros(2, bool)


def difference(f, x, step=1e-2):
    return (f(x + step) - f(x - step)) / (2 * step)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("online", [False, True])
def test_a_target_is_constant_in_the_gradient_and_not_in_its_derivative(wrap, outer, online):
    def slope(gamma):
        def loss(v):
            return wrap(losses.squared_error)(v, 1 + gamma * (2 * v if online else 2.0))

        return jax.grad(loss)(1.0)

    # The slope is v - 1 - 2 gamma.
    assert (slope(0.5), outer(slope)(0.5)) == (-1, -2)


LOSSES = {
    "policy_gradient": losses.policy_gradient,
    "approximate_kl": losses.approximate_kl,
    "huber": lambda w, t: losses.huber(w, t, 5.0),
    "clipped": lambda w, t: losses.clipped_surrogate(w, t, t, 0.9),
    "penalized": lambda w, t: losses.penalized_surrogate(w, t, t, 3.0),
    "discovered": lambda w, t: losses.discovered_surrogate(w, t, -t, 2.0, 0.6),
    "categorical": lambda w, t: losses.categorical_kl(jnp.array([w, 0]), jnp.array([t, 1 - t])),
    "quantile": lambda w, t: losses.quantile_regression(w * ONES, ONES / 4, t * ONES, 5.0),
    "temperature": lambda w, t: losses.temperature_tuning(w, t, 0.1),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_every_loss_passes_an_outer_gradient_and_no_inner_one(loss):
    slope = jax.jit(lambda t: jax.grad(loss)(0.8, t))
    inner, outer, wanted = jax.jit(
        lambda t: (jax.grad(loss, 1)(0.8, t), jax.grad(slope)(t), difference(slope, t))
    )(0.4)
    assert float(inner) == 0
    assert abs(float(wanted)) > 0.1
    assert float(outer) == pytest.approx(float(wanted), rel=1e-2)


def _munchausen(v, h):
    policy = Categorical(v)
    return targets.munchausen(policy, jnp.int32(0), policy, h, h, h, 9.0)


# Functions of a network's values [2] and of a hyperparameter.
TARGETS = {
    "lambda": lambda v, h: returns.lambda_returns(v, h * ONES, NOT_LAST, v, h)[0],
    "gae": lambda v, h: returns.advantages(v, h * ONES, NOT_LAST, -v, v, h)[0],
    "vtrace": lambda v, h: sum(returns.vtrace(v, h * ONES, NOT_LAST, -v, v, v, h, h))[0],
    "n_step": lambda v, h: returns.n_step_returns(v, h * ONES, NOT_LAST, v, 2)[0],
    "expected": lambda v, h: targets.expected(v[0], h, v, v / v.sum()),
    "categorical": lambda v, h: targets.categorical(v[0], h, jnp.array([0.0, 5]), v / v.sum())[0],
    "munchausen": _munchausen,
    "smoothed": lambda v, h: targets.smoothed_action(jax.random.key(0), v / 9, 1e3, h)[0],
}


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_target_ignores_the_weights_and_follows_its_hyperparameters(target):
    v, function = np.array([1.0, 2]), jax.jit(jax.value_and_grad(target, (0, 1)))
    _, (by_values, by_hyperparameter) = jax.device_get(function(v, 0.5))
    assert not by_values.any()
    wanted = difference(lambda h: float(function(v, h)[0]), 0.5)
    assert abs(wanted) > 0.1
    assert by_hyperparameter == pytest.approx(wanted, rel=1e-2)


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize(
    "td_error",
    [
        lambda v, gamma: jax.lax.stop_gradient(1 + gamma * v) - v,
        lambda v, gamma: jax.vmap(gradients.constant)((1 + gamma * v) * ONES)[0] - v,
        lambda v, gamma: jax.lax.cond(v < 9, rlax.td_learning, lambda *_: 0.0, v, 1.0, gamma, v),
    ],
    ids=["stop_gradient", "constant", "rlax"],
)
def test_a_differentiable_learner_has_the_derivative_of_what_it_computes(outer, td_error):
    @gradients.differentiable
    def learn(gamma):
        def update(v, _):
            return v - jax.grad(lambda v: td_error(v, gamma) ** 2 / 2)(v), None

        return jax.lax.scan(update, 0.0, length=3)[0]

    # Three full TD steps from 0 reach 1 + gamma + gamma^2.
    assert (learn(0.5), outer(learn)(0.5)) == (1.75, 2)


def test_a_differentiable_function_keeps_the_custom_derivatives_in_it():
    f = gradients.differentiable(lambda x: jax.nn.softplus(jax.lax.stop_gradient(x)))
    np.testing.assert_allclose(jax.vmap(jax.grad(f))(jnp.array([0.0, 200])), [0.5, 1])
