from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from shoal.blocks import off_policy, replay, spaces
from shoal.blocks.types import ActorInput, Clock, Observation, Rollout
from shoal.envs import toy


class Hypers(NamedTuple):
    priority_exponent: float = 0.5
    importance_exponent: float = 0.0


class Sizes(NamedTuple):
    num_envs: int = 2
    unroll_length: int = 2
    warmup_steps: int = 5


class Params(NamedTuple):
    warming_up: bool


def test_the_target_changes_only_by_its_own_updates():
    sgd = optax.sgd(0.25)
    learner = off_policy.Learner(4.0, 1.0, sgd.init(4.0))
    learner, metrics = learner.gradient_step(sgd, lambda w: (w**2, {"before": w}))
    assert (learner.weights, learner.target, metrics) == (2, 1, {"before": 4, "grad_norm": 8})
    assert learner.polyak_update(0.25).target == 1.25
    assert [learner.hard_update(due).target for due in (False, True)] == [1, 2]


# Halfway through training beta is 0.5, so the item that is four times as likely has the weight 1/2.
@pytest.mark.parametrize(("prioritized", "slope"), [(False, (4 + 16) / 2), (True, (4 + 8) / 2)])
def test_a_td_step_weights_the_losses_and_turns_errors_into_priorities(prioritized, slope):
    sgd, errors = optax.sgd(1.0), jnp.array([4.0, 16.0])
    sample = replay.Sample((), jnp.arange(2), jnp.array([0.1, 0.4]))
    context = off_policy.Context(None, sgd, Hypers(), Clock(0, 0.5), 0, None)

    def losses(weight):
        return {"loss": weight * errors, "error": errors, "value": jnp.array([1.0, 2.0])}

    learner, metrics, priorities = jax.jit(
        lambda learner: off_policy.td_step(learner, losses, sample, context, prioritized)
    )(off_policy.Learner(1.0, 1.0, sgd.init(1.0)))
    assert learner.weights == pytest.approx(1 - slope)
    assert metrics == pytest.approx({"loss": slope, "value": 1.5, "grad_norm": slope})
    np.testing.assert_allclose(priorities, [2, 4], rtol=1e-5)


def test_epsilon_is_one_in_every_iteration_that_starts_within_the_warm_up():
    assert off_policy.epsilon(Sizes(), Clock(np.arange(4), 0.0), 0.25).tolist() == [
        1,
        1,
        0.25,
        0.25,
    ]


def test_only_the_exploring_actor_acts_at_random_during_the_warm_up():
    actors = off_policy.actors(
        lambda key, params, obs, greedy: jnp.int32(1 + greedy), lambda key, obs: jnp.int32(9)
    )
    inputs = ActorInput(Observation(()), True)
    got = [
        [actor.step(None, Params(warming_up), (), inputs)[1] for warming_up in (True, False)]
        for actor in actors
    ]
    assert got == [[9, 1], [2, 2]]


def test_a_sequence_ends_its_episode_where_a_simulator_was_restarted():
    sizes = {"num_envs": 1, "unroll_length": 3, "replay_capacity": 3, "warmup_steps": 3}
    config = SimpleNamespace(**sizes, batch_size=1, num_updates=1, n_step=1)
    spec = toy.match().spec
    trainer = off_policy.trainer(spec, config, length=3)
    steps = jax.tree.map(
        lambda x: jax.lax.broadcast(x, (3, 1)), spaces.zeros(spaces.transition(spec))
    )
    rollout = Rollout(steps._replace(first=jnp.array([[True], [False], [True]])), ())

    def keep_last(key, learner, sample, count):
        return sample.items.last[0], {}, None

    clock, blank = Clock(jnp.int32(1), jnp.float32(0)), jnp.zeros(3, bool)
    _, last, _ = trainer.step(
        jax.random.key(0), trainer.init(), blank, keep_last, rollout, 1, clock
    )
    assert last.tolist() == [False, True, False]
