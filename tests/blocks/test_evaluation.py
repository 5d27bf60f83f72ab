import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import evaluation
from shoal.blocks.types import Actor
from shoal.envs import toy

STILL = Actor(tuple, lambda key, params, memory, inputs: (memory, jnp.int32(0), ()))
KEYS = evaluation.episode_keys(0, jnp.arange(2))


def test_short_episodes_are_not_favoured():
    base = toy.constant()

    def init(key, params):
        # The episode of the second key is the longer.
        second = (key == jax.random.split(KEYS[1])[1]).astype(int)
        return base.init(key, params._replace(length=1 + 2 * second))

    env = base._replace(init=init)
    got = jax.jit(lambda keys: evaluation.evaluate(keys, env, STILL, (), env.params, 100))(KEYS)
    assert (got.returns.tolist(), got.lengths.tolist()) == ([1, 3], [1, 3])


def test_the_given_env_parameters_and_cap_are_used_and_cuts_are_marked():
    env = toy.constant(length=3)

    def play(reward, max_steps):
        params = env.params._replace(reward=reward)
        return evaluation.evaluate(KEYS[:1], env, STILL, (), params, max_steps)

    got = jax.jit(jax.vmap(play))(jnp.array([1.0, 5.0, 1.0]), jnp.array([9, 3, 2]))
    assert got.returns.ravel().tolist() == [3, 15, 2]
    assert got.cut.ravel().tolist() == [False, False, True]


def test_episode_keys_depend_on_the_number_alone_and_avoid_trainings():
    many = jax.random.key_data(evaluation.episode_keys(0, jnp.arange(50)))
    np.testing.assert_array_equal(many[:2], jax.random.key_data(KEYS))
    training = jax.random.key_data(jax.random.split(jax.random.key(0), 50))
    assert len(np.unique(np.concatenate([many, training]), axis=0)) == 100


def test_the_actor_and_the_env_get_new_keys_at_every_step():
    base = toy.constant("continuous", length=9)

    def step(key, state, action):
        state, timestep = base.step(key, state, action)
        return state, timestep._replace(reward=jax.random.uniform(key))

    noisy = Actor(lambda: 0.0, lambda key, *_: (jax.random.uniform(key), jnp.zeros(1), ()))
    start, advance = map(jax.jit, evaluation.episode(base._replace(step=step), noisy))
    play, numbers = start(KEYS[0], base.params), []
    for _ in range(4):
        before, play = play, advance(play, ())[0]
        numbers += [play.memory, play.total - before.total]
    assert len(np.unique(np.round(numbers, 4))) == 8
