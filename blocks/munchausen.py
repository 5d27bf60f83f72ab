"""Munchausen Q-learning: soft targets, with the scaled log-policy added to each reward.

The policy is the softmax of the target network's action values, divided by a temperature. See
"Munchausen Reinforcement Learning" (Vieillard et al., 2020).
"""

import math
from typing import Protocol

import jax

from shoal.blocks import actions, replay, targets
from shoal.blocks.action_values import Backup
from shoal.blocks.distributions import Categorical
from shoal.blocks.q_network import Predict
from shoal.blocks.types import Array, Observation, Scalar

__all__ = ["MunchausenHypers", "backup", "with_inner_bonuses", "with_largest_bonuses"]


class MunchausenHypers(Protocol):
    """What this module reads from an agent's `Hypers`. `settings.shared` declares each field."""

    @property
    def munchausen_temperature(self) -> Scalar: ...
    @property
    def munchausen_scale(self) -> Scalar: ...
    @property
    def munchausen_clip(self) -> Scalar: ...


def _policy(
    target: Predict, obs: Observation, choices: actions.Choices, hypers: MunchausenHypers
) -> Categorical:
    logits = target(obs, None).means() / hypers.munchausen_temperature
    return Categorical(logits, choices.mask(obs.action_mask))


def _coefficients(hypers: MunchausenHypers) -> tuple[Scalar, Scalar, Scalar]:
    return hypers.munchausen_temperature, hypers.munchausen_scale, hypers.munchausen_clip


def backup(
    target: Predict, step: replay.NStep, choices: actions.Choices, hypers: MunchausenHypers
) -> Backup:
    """Builds the soft Bellman backup of one transition.

    Args:
      target: the target network.
      step: the transition.
      choices: the env's actions.
      hypers: the temperature, and the scale and clipping of the log-policy.

    Returns:
      A backup under the softmax policy, whose reward includes the scaled log-policy of the action
      taken and the next policy's discounted entropy bonus.
    """
    choice = choices.encode(step.action)
    policy_t = _policy(target, step.next_obs, choices, hypers)
    policy_tm1 = _policy(target, step.obs, choices, hypers)
    bonus = targets.munchausen(policy_tm1, choice, policy_t, step.discount, *_coefficients(hypers))
    return Backup(choice, step.reward + bonus, step.discount, policy_t.probs())


def with_inner_bonuses(
    target: Predict, window: replay.Window, choices: actions.Choices, hypers: MunchausenHypers
) -> replay.NStep:
    """Adds the entropy bonus and scaled log-policy of each inner step to an n-step reward.

    Args:
      target: the target network.
      window: one n-step transition with its inner steps, [n - 1].
      choices: the env's actions.
      hypers: the temperature, and the scale and clipping of the log-policy.

    Returns:
      The window as one transition, for `backup` to add the terms of its two ends.
    """

    def bonus(obs: Observation, action: Array) -> Array:
        policy, choice = _policy(target, obs, choices, hypers), choices.encode(action)
        # Both terms belong to this step's own observation, so neither is discounted further.
        return targets.munchausen(policy, choice, policy, 1.0, *_coefficients(hypers))

    return window.with_bonuses(jax.vmap(bonus)(window.obs, window.action))


def with_largest_bonuses(
    reward_sizes: Array, num_actions: int, hypers: MunchausenHypers
) -> tuple[Array, Scalar]:
    """Bounds what the bonuses add to action values, so that `supports.update` makes room for them.

    Args:
      reward_sizes: the absolute values of rewards, of any shape.
      num_actions: the number of actions.
      hypers: the temperature, and the scale and clipping of the log-policy.

    Returns:
      Those sizes plus the largest entropy bonus, which a value collects at every step, and the
      largest size of the scaled log-policy, which it collects once.
    """
    temperature, scale, clip = _coefficients(hypers)
    return reward_sizes + temperature * math.log(num_actions), scale * clip
