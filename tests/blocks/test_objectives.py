import jax
import jax.numpy as jnp
import linear_agent
import numpy as np
import own_envs
import pytest

from shoal import envs
from shoal.blocks import objectives
from shoal.blocks.errors import InputError

NAN, KEYS = np.nan, jax.random.split(jax.random.key(0), 2)


def objective(**options):
    env, config = envs.adapt(own_envs.odd()), linear_agent.Config()
    return objectives.objective(linear_agent.make(env.spec, config), env, config, 12, **options)


@pytest.mark.parametrize("area", [objectives.area, jax.jit(objectives.area)], ids=["numpy", "jax"])
def test_a_curve_keeps_its_height_through_gaps_and_starts_with_its_first_episode(area):
    assert area(np.array([NAN, 2, NAN, NAN, 10])) == 4
    assert np.isnan(area(np.array([NAN, NAN])))


def test_each_configuration_meets_each_key_and_one_that_diverges_ranks_last():
    hypers = linear_agent.Hypers(weight=jnp.array([1, 3e38, -1]), growth=2)
    scores = jax.jit(objective(eval_episodes=2))(KEYS, hypers)
    # Three doublings, and an episode pays 16 times the weight.
    assert scores.tolist() == [[128, 128], [-np.inf, -np.inf], [-128, -128]]


def test_the_area_comes_from_training_and_a_key_is_the_same_noise_for_every_configuration():
    score, hypers = objective(measure="area"), linear_agent.Hypers(weight=[0, 1], growth=2)
    scores = np.asarray(jax.jit(lambda keys: score(keys, hypers))(KEYS))
    np.testing.assert_allclose(scores[1] - scores[0], 16 * (1 + 2 + 4) / 3, rtol=1e-5)
    assert scores[0, 0] != scores[0, 1]


def test_it_works_under_vmap_and_scan_and_with_raw_keys():
    score, weights = objective(eval_episodes=1), jnp.array([1.0, 2.0])

    def scores(weight):
        return score(jax.random.key_data(KEYS), linear_agent.Hypers(weight=weight))

    both = jax.jit(lambda: (jax.vmap(scores)(weights), jax.lax.map(scores, weights)))()
    np.testing.assert_array_equal(both, [[[16, 16], [32, 32]]] * 2)


def test_shapes_that_do_not_agree_are_refused():
    with pytest.raises(InputError, match=r"the leaves \[\[2\], \[3\]\]"):
        objective()(KEYS, linear_agent.Hypers(weight=jnp.ones(2), growth=jnp.ones(3)))
    with pytest.raises(InputError, match=r"These keys are \[\]"):
        objective()(KEYS[0], linear_agent.Hypers())
    with pytest.raises(InputError, match="Did you mean 'final'"):
        objective(measure="finel")
