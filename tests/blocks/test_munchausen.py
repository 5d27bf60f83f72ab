import math
from typing import NamedTuple

import jax.numpy as jnp
import pytest
from dm_env import specs

from shoal.blocks import actions, munchausen, replay
from shoal.blocks.action_values import Means
from shoal.blocks.types import EnvSpec, Observation

CHOICES = actions.Choices(EnvSpec(Observation(()), specs.DiscreteArray(2)))
STEP = replay.NStep(Observation(()), jnp.int32(1), 1.0, 0.5, Observation(()))
LN2 = math.log(2)


class Hypers(NamedTuple):
    munchausen_temperature: float = 2.0
    munchausen_scale: float = 0.25
    munchausen_clip: float = 8.0


def uniform(obs, key):
    return Means(jnp.zeros(2))


def test_the_backup_adds_the_scaled_log_policy_and_the_next_entropy():
    got = munchausen.backup(uniform, STEP, CHOICES, Hypers())
    assert got.reward == pytest.approx(1 - 0.25 * 2 * LN2 + 0.5 * 2 * LN2)
    assert got.probs.tolist() == pytest.approx([0.5, 0.5])


def test_each_inner_step_adds_both_terms_at_its_own_discount():
    window = replay.Window(STEP, Observation(jnp.zeros(2)), jnp.array([0, 1]), jnp.array([0.5, 0]))
    got = munchausen.with_inner_bonuses(uniform, window, CHOICES, Hypers())
    assert got.reward == pytest.approx(1 + 0.5 * (2 * LN2 - 0.25 * 2 * LN2))


def test_the_bounds_hold_the_largest_entropy_and_the_clipped_log_policy():
    assert munchausen.with_largest_bonuses(3.0, 2, Hypers()) == pytest.approx((3 + 2 * LN2, 2))
