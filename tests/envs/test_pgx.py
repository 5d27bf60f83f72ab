"""Games of two players: the opponent, self-play, and what is reported."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from episodes import quick_jit

from shoal import envs
from shoal.agents import experiment, ppo
from shoal.blocks import actions, evaluation, loops, returns, tree_search
from shoal.blocks.errors import InputError
from shoal.blocks.types import Actor
from shoal.envs.suites.pgx import opponents

KEY, NAME = jax.random.key(0), "pgx:tic_tac_toe"


@functools.cache
def game(opponent="random"):
    return envs.make(NAME, opponent=opponent)


def after(moves):
    """Returns the last state of a game of self-play, and its time steps."""
    env = game().self_play
    start = quick_jit(env.init)(KEY, ())[0]
    return jax.lax.scan(functools.partial(env.step, KEY), start, jnp.array(moves))


def outcomes(env, player):
    actor = Actor(tuple, lambda key, _, memory, x: (memory, player(key, x.env_state.game), ()))
    keys = evaluation.episode_keys(0, jnp.arange(4000))
    return quick_jit(lambda: evaluation.evaluate(keys, env, actor, (), (), 9))()


def test_in_self_play_returns_alternate_in_sign_and_the_first_players_are_reported():
    state, steps = after([0, 3, 1, 4, 8, 5])  # The second player takes the middle row.
    assert steps.reward.tolist() == [0, 0, 0, 0, 0, 1]
    found = returns.lambda_returns(steps.reward, steps.discount, steps.last(), jnp.zeros(6), 1.0)
    assert found.tolist() == [-1, 1, -1, 1, -1, 1]
    assert game().self_play.score(state) == -1
    assert game().metrics(state) == {"won": False, "drawn": False, "lost": True}


def test_the_agent_moves_first_in_half_of_its_games():
    # In random play the first player wins 58.5% of games, the second 28.8%, and 12.7% are drawn.
    played = outcomes(game(), opponents.random)
    shares = [played.metrics[name].mean() for name in ("won", "drawn", "lost")]
    np.testing.assert_allclose(shares, [0.4365, 0.127, 0.4365], atol=0.025)
    np.testing.assert_array_equal(played.returns, played.metrics["won"] - played.metrics["lost"])


def test_the_perfect_opponent_never_loses_and_draws_with_itself():
    played = outcomes(game("perfect"), opponents.random)
    assert played.returns.max() == 0 and played.metrics["lost"].mean() > 0.8
    assert not outcomes(game("perfect"), opponents.perfect).returns.any()


def test_a_search_in_self_play_blocks_the_opponents_line():
    state, steps = after([0, 4, 8, 1, 7, 6])  # Only 2 stops 6, 4 and 2.
    obs, env = jax.tree.map(lambda x: x[-1], steps.observation), game().self_play
    search = functools.partial(tree_search.gumbel, num_simulations=24, noise=0.0)
    knows_nothing = actions.Choices(env.spec), lambda obs: (jnp.zeros(9), jnp.zeros(()))
    plan = quick_jit(lambda: search(KEY, env.step, *knows_nothing, state, obs, 1.0))()
    assert plan.choice == 2 and (plan.values[jnp.array([3, 5])] < -0.3).all()


@pytest.mark.parametrize(("self_play", "lengths"), [(True, (7, 8.2)), (False, (3.5, 4.1))])
def test_ppo_trains_on_both_sides_unless_told_not_to(self_play, lengths):
    """A random game has 7.6 moves."""
    config = ppo.Config(self_play=self_play, num_epochs=1, num_minibatches=1, hidden_sizes=())
    train = loops.whole_run(ppo.make(game().spec, config), game(), config, 2048)
    assert lengths[0] < quick_jit(train)(KEY, ppo.Hypers()).metrics["length"][0] < lengths[1]


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (NAME, {"env.frame_stack": 2}, "Wrappers do not apply in self-play"),
        (NAME, {"memory": "gru"}, "share one memory"),
        ("pgx:connect_four", {"env.opponent": "perfect"}, "cannot be 'perfect' in connect_four"),
        ("toy:match", {"self_play": True}, "a game of two players"),
    ],
)
def test_what_self_play_cannot_do_is_refused(env, settings, message):
    with pytest.raises(InputError, match=message):
        experiment.describe_training(agent="ppo", env=env, steps=1e5, settings=settings)


def test_self_play_is_refused_on_the_host():
    with pytest.raises(InputError, match="Self-play needs an env in JAX"):
        experiment.describe_training(agent="ppo", env=envs.on_host(envs.make(NAME)), steps=1e5)


def test_a_board_game_is_drawn_as_a_page_with_a_frame_for_each_state():
    page = game().render_html([after([0])[0], after([0, 4])[0]])
    assert page.startswith("<!doctype html>") and page.count('class="frame"') == 2
