"""Bootstrapped targets for action values, each for one step.

`discount_t` has gamma in it, and is 0 after a termination. Whatever has the suffix `_t` belongs to
the next observation, and so does the mask that goes with it.

Whatever a network may have computed is `gradients.constant`, so the weights' gradient does not flow
into a target. Derivatives by the discount and by other hyperparameters do.
"""

import chex
import jax
import jax.numpy as jnp
import rlax

from shoal.blocks.distributions import Categorical
from shoal.blocks.gradients import constant
from shoal.blocks.types import Array, Key, Scalar

__all__ = ["categorical", "expected", "greedy", "munchausen", "smoothed_action"]


def greedy(q_t: Array, mask_t: Array | None = None) -> Array:
    """The probabilities [A] of the policy that takes the best legal action, from values [A]."""
    return jax.nn.one_hot(Categorical(q_t, mask_t).mode(), len(q_t))


def expected(r_t: Scalar, discount_t: Scalar, q_t: Array, probs_t: Array) -> Array:
    """r + discount * (the mean of q under a policy).

    With `greedy(q_t, mask_t)` as the policy this is Q-learning. With the greedy policy of another
    network's values it is "Deep Reinforcement Learning with Double Q-learning" (van Hasselt et al.,
    2016).

    Args:
      r_t: the reward.
      discount_t: the discount.
      q_t: a value for each action, [A], or several, such as quantiles, [A, N].
      probs_t: the policy, [A].

    Returns:
      The target: a scalar, or [N].
    """
    chex.assert_rank([r_t, discount_t, probs_t, q_t], [0, 0, 1, {1, 2}])
    chex.assert_equal_shape_prefix([q_t, probs_t], 1)
    r_t, q_t, probs_t = constant((r_t, q_t, probs_t))
    weighted = jax.vmap(jnp.multiply)(probs_t, q_t)
    return r_t + discount_t * weighted.sum(axis=0)


def categorical(
    r_t: Scalar, discount_t: Scalar, support: Array, probs_t: Array, onto: Array | None = None
) -> Array:
    """The distribution of r + discount * Z, projected back onto Z's support, or `onto` another.

    See "A Distributional Perspective on Reinforcement Learning" (Bellemare et al., 2017), equation
    7. Mass that falls beyond the support goes to its ends.

    Args:
      r_t: the reward.
      discount_t: the discount.
      support: the atoms, in rising order, [N].
      probs_t: Z's probabilities, [N].
      onto: the result's atoms, in rising order, if they are not Z's.
    """
    chex.assert_rank([r_t, discount_t, support, probs_t], [0, 0, 1, 1])
    chex.assert_equal_shape([support, probs_t])
    r_t, probs_t = constant((r_t, probs_t))
    return rlax.categorical_l2_project(
        r_t + discount_t * support, probs_t, support if onto is None else onto
    )


def munchausen(
    policy_tm1: Categorical,
    a_tm1: Array,
    policy_t: Categorical,
    discount_t: Scalar,
    temperature: Scalar,
    scale: Scalar,
    clip: Scalar,
) -> Array:
    """What to add to the reward so that `expected`, under `policy_t`, gives Munchausen's target.

    That is scale * max(temperature * log pi(a), -clip) + discount * temperature * (next entropy).
    See "Munchausen Reinforcement Learning" (Vieillard et al., 2020), equation 2.

    Args:
      policy_tm1: the softmax of the target network's values over the temperature.
      a_tm1: the action taken.
      policy_t: the same for the next observation.
      discount_t: the discount.
      temperature: the paper's tau.
      scale: its alpha.
      clip: the negative of its l_0.
    """
    log_prob, entropy = constant((policy_tm1.log_prob(a_tm1), policy_t.entropy()))
    return scale * jnp.maximum(temperature * log_prob, -clip) + discount_t * temperature * entropy


def smoothed_action(key: Key, action_t: Array, std: Scalar, clip: Scalar) -> Array:
    """An action between -1 and 1, with Gaussian noise of at most `clip` on each dimension.

    See "Addressing Function Approximation Error in Actor-Critic Methods" (Fujimoto et al., 2018),
    equation 14.
    """
    noise = jnp.clip(std * jax.random.normal(key, action_t.shape), -clip, clip)
    return jnp.clip(constant(action_t) + noise, -1, 1)
