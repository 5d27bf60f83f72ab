"""One-step bootstrapped targets for action values.

`discount_t` includes gamma, and is 0 after a termination. Other values and masks with the suffix
`_t` belong to the next observation.

Whatever a network may have computed goes through `gradients.constant`, so the weights' gradient
does not flow into a target. Derivatives with respect to the discount and other hyperparameters do.

Examples:
  >>> import jax.numpy as jnp
  >>> from shoal.blocks import targets
  >>> q_t, online_q_t = jnp.array([4.0, 2.0]), jnp.array([0.0, 1.0])
  >>> print(targets.expected(1.0, 0.5, q_t, targets.greedy(q_t)))  # Q-learning: 1 + 0.5 * 4
  3.0
  >>> print(targets.expected(1.0, 0.5, q_t, targets.greedy(online_q_t)))  # Double Q: 1 + 0.5 * 2
  2.0
"""

import chex
import jax
import jax.numpy as jnp
import rlax

from shoal.blocks.distributions import Categorical
from shoal.blocks.gradients import constant
from shoal.blocks.types import Array, Key, Scalar

__all__ = ["categorical", "expected", "greedy", "hl_gauss", "munchausen", "smoothed_action"]


def greedy(q_t: Array, mask_t: Array | None = None) -> Array:
    """Computes the policy that takes the best legal action.

    It is the target policy of "Q-learning" (Watkins and Dayan, 1992).

    Args:
      q_t: the action values, [A].
      mask_t: True where an action is legal, [A], or None if all are.

    Returns:
      The policy's probabilities, which are one-hot, [A].
    """
    return jax.nn.one_hot(Categorical(q_t, mask_t).mode(), len(q_t))


def expected(r_t: Scalar, discount_t: Scalar, q_t: Array, probs_t: Array) -> Array:
    """Computes the target r + discount * E[q], where the expectation is under a policy.

    With `greedy(q_t, mask_t)` as the policy, this is Q-learning. With the greedy policy of another
    network's values, it is double Q-learning: see "Deep Reinforcement Learning with Double
    Q-learning" (van Hasselt et al., 2016). With any other policy, it is Expected Sarsa.

    Args:
      r_t: the reward, a scalar.
      discount_t: gamma, or 0 after a termination, a scalar.
      q_t: a value for each action, [A], or several, such as quantiles, [A, N].
      probs_t: the policy's probabilities, [A].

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
    """Computes C51's target: the distribution of r + discount * Z, projected onto a support.

    See "A Distributional Perspective on Reinforcement Learning" (Bellemare et al., 2017), equation
    7. Mass that falls outside the support moves to its ends.

    Args:
      r_t: the reward, a scalar.
      discount_t: gamma, or 0 after a termination, a scalar.
      support: the atoms of Z, the next return, in increasing order, [N].
      probs_t: Z's probabilities, [N].
      onto: the atoms to project onto, in increasing order, [M]. By default they are `support`.

    Returns:
      The target's probabilities, [N], or [M] with `onto`.
    """
    chex.assert_rank([r_t, discount_t, support, probs_t], [0, 0, 1, 1])
    chex.assert_equal_shape([support, probs_t])
    r_t, probs_t = constant((r_t, probs_t))
    return rlax.categorical_l2_project(
        r_t + discount_t * support, probs_t, support if onto is None else onto
    )


def hl_gauss(value: Scalar, support: Array, width: Scalar = 0.75) -> Array:
    """Spreads a scalar target over bins, as the histogram of a Gaussian around it.

    See "Stop Regressing: Training Value Functions via Classification for Scalable Deep RL"
    (Farebrother et al., 2024).

    Args:
      value: the target, a scalar. It is clipped to the support.
      support: the bins' centres, evenly spaced and in increasing order, [N].
      width: the Gaussian's standard deviation, in bins.

    Returns:
      The bins' probabilities, [N].
    """
    chex.assert_rank([value, support], [0, 1])
    last = len(support) - 1
    place = jnp.clip(last * (value - support[0]) / (support[-1] - support[0]), 0, last)
    below = jax.scipy.special.ndtr((jnp.arange(last + 2) - 0.5 - place) / width)
    return jnp.diff(below) / (below[-1] - below[0])


def munchausen(
    policy_tm1: Categorical,
    a_tm1: Array,
    policy_t: Categorical,
    discount_t: Scalar,
    temperature: Scalar,
    scale: Scalar,
    clip: Scalar,
) -> Array:
    """Computes the reward bonus that turns `expected`, under `policy_t`, into Munchausen's target.

    See "Munchausen Reinforcement Learning" (Vieillard et al., 2020), equation 2.

    Args:
      policy_tm1: softmax(q / temperature) of the target network, at the observation acted on.
      a_tm1: the action taken, a scalar.
      policy_t: the same policy at the next observation.
      discount_t: gamma, or 0 after a termination, a scalar.
      temperature: the softmax temperature, which is the paper's tau.
      scale: the weight of the log-policy term, which is the paper's alpha.
      clip: the largest size of that term before scaling, which is minus the paper's l_0.

    Returns:
      The scalar scale * max(temperature * log pi(a), -clip) + discount * temperature * H, where H
      is the entropy of `policy_t`.
    """
    log_prob, entropy = constant((policy_tm1.log_prob(a_tm1), policy_t.entropy()))
    return scale * jnp.maximum(temperature * log_prob, -clip) + discount_t * temperature * entropy


def smoothed_action(key: Key, action_t: Array, std: Scalar, clip: Scalar) -> Array:
    """Adds clipped Gaussian noise to the next action, as in TD3's target policy smoothing.

    See "Addressing Function Approximation Error in Actor-Critic Methods" (Fujimoto et al., 2018),
    equation 14.

    Args:
      key: a random key.
      action_t: the target policy's action, between -1 and 1.
      std: the noise's standard deviation; may be traced.
      clip: the largest size of the noise in each dimension; may be traced.

    Returns:
      The noisy action, between -1 and 1, in the same shape.
    """
    noise = jnp.clip(std * jax.random.normal(key, action_t.shape), -clip, clip)
    return jnp.clip(constant(action_t) + noise, -1, 1)
