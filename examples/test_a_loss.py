"""Unit tests of the loss in expected_sarsa.py, with no env and no network.

From this folder: python -m pytest test_a_loss.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from expected_sarsa import step_loss

from shoal.blocks.distributions import Categorical
from shoal.blocks.replay import NStep

Q, NEXT_Q = jnp.array([1.0, 7.0, 7.0]), jnp.array([100.0, 2.0, 6.0])
# The first action is illegal, and the others are equally likely, so the next value is 4.
POLICY = Categorical(jnp.zeros(3), mask=jnp.array([False, True, True]))


def loss(q: jax.Array, next_q: jax.Array, discount: float) -> jax.Array:
    step = NStep(obs=(), action=(), reward=2.0, discount=discount, next_obs=())
    return step_loss(q, 0, step, next_q, POLICY)


def test_it_bootstraps_from_the_legal_actions() -> None:
    # The target is 2 + 0.5 * 4 = 4, which is 3 above the value.
    np.testing.assert_allclose(loss(Q, NEXT_Q, discount=0.5), 3**2 / 2)


def test_it_does_not_bootstrap_after_a_termination() -> None:
    np.testing.assert_allclose(loss(Q, NEXT_Q, discount=0.0), 1**2 / 2)


def test_only_the_value_of_the_action_taken_gets_a_gradient() -> None:
    np.testing.assert_allclose(jax.grad(loss, (0, 1))(Q, NEXT_Q, 0.5), [[-3, 0, 0], [0, 0, 0]])
