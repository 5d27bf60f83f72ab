"""The adapter for Pgx. A game of two players has an opponent, and a second env for self-play."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import dm_env
import jax
import jax.numpy as jnp
from dm_env import specs

from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Env, EnvSpec, Key, Metrics, Observation, PyTree, Video
from shoal.envs import contract, factories, imports, native, timesteps
from shoal.envs.suites import minatar
from shoal.envs.suites.pgx import opponents


class State(NamedTuple):
    """A game in progress.

    Attributes:
      game: Pgx's own state.
      returns: each player's rewards so far.
      paid: the part of those that earlier steps have accounted for.
      player: whose returns are reported: the agent, or in self-play whoever moved first.
      score: that player's reward from the last step.
    """

    game: PyTree
    returns: Array
    paid: Array
    player: Array
    score: Array


def _pgx() -> Any:
    return imports.optional("pgx", "pgx")


def ids() -> list[str]:
    """Returns Pgx's games of one or two players."""
    return [name for name in _pgx().available_envs() if "mahjong" not in name]


def factory(env_id: str) -> factories.EnvFactory:
    """Returns the factory for a game. Its settings are its constructor's, and any opponent."""
    example = _pgx().make(env_id)
    arguments = factories.settable_arguments(type(example))
    if env_id.startswith("go_"):
        arguments["size"] = example.observation_shape[0]

    def build(opponent: str = "random", **settings: Any) -> Env:
        return adapt(type(example)(**arguments | settings), opponents.named(opponent, env_id))

    of_two = {"opponent": "random"} if example.num_players == 2 else {}
    return factories.EnvFactory(
        f"pgx:{env_id}", build, arguments | of_two, "two_players" * bool(of_two)
    )


def _observe(state: State) -> Observation:
    return Observation(state.game.observation, state.game.legal_action_mask)


def _outcome(state: State) -> Metrics:
    result, is_over = state.returns[state.player], state.game.terminated
    return {"won": result > 0, "drawn": is_over & (result == 0), "lost": result < 0}


def _render_minatar(states: Sequence[State]) -> Video:
    return minatar.video([state.game.observation for state in states])


def _render_html(states: Sequence[State]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "game.svg")
        _pgx().save_svg_animation([s.game for s in states], path, frame_duration_seconds=0.7)
        drawing = path.read_text(encoding="utf-8").partition("?>")[2]
    return f'<!doctype html><meta charset="utf-8"><title>Pgx</title>{drawing}'


def adapt(env: Any, opponent: opponents.Opponent = opponents.random) -> Env:
    """Converts a Pgx game to an `Env`. With two players, a coin says who moves first."""
    if env.num_players > 2:
        raise InputError(
            f"Shoal plays games of one or two players, and {env.id} has {env.num_players}."
        )
    # Under jit the rules are traced once, for the agent's moves and for the opponent's.
    rules = jax.jit(env.step)

    def move(key: Key, state: State, action: Array) -> State:
        game = rules(state.game, action, key)
        game = jax.tree.map(
            lambda new, old: jnp.asarray(new, jnp.result_type(old)), game, state.game
        )
        return state._replace(game=game, returns=state.returns + game.rewards)

    def until_turn_of(player: Array, key: Key, state: State) -> State:
        def is_waiting(carry: tuple[Array, State]) -> Array:
            game = carry[1].game
            return (game.current_player != player) & ~(game.terminated | game.truncated)

        def reply(carry: tuple[Array, State]) -> tuple[Array, State]:
            count, state = carry
            choice, chance = jax.random.split(jax.random.fold_in(key, count))
            return count + 1, move(chance, state, opponent(choice, state.game))

        return jax.lax.while_loop(is_waiting, reply, (jnp.int32(0), state))[1]

    def build(has_opponent: bool) -> Env:
        def init(key: Key, params: PyTree) -> tuple[State, dm_env.TimeStep]:
            game, zeros = env.init(key), jnp.zeros(env.num_players)
            state = State(game, zeros, zeros, jnp.int32(game.current_player), jnp.zeros(()))
            if has_opponent:
                coin, replies = jax.random.split(jax.random.fold_in(key, jnp.uint32(2**31)))
                player = jax.random.randint(coin, (), 0, 2, jnp.int32)
                state = until_turn_of(player, replies, state._replace(player=player))
            return state, timesteps.restart(_observe(state))

        def step(key: Key, state: State, action: Array) -> tuple[State, dm_env.TimeStep]:
            mover, state = state.game.current_player, move(key, state, action)
            if has_opponent:
                state = until_turn_of(mover, jax.random.fold_in(key, jnp.uint32(2**31)), state)
            rewards, game = state.returns - state.paid, state.game
            state = state._replace(paid=state.returns, score=rewards[state.player])
            timestep = timesteps.transition(
                rewards[mover], _observe(state), game.terminated, game.truncated
            )
            has_passed = (game.current_player != mover) & ~game.terminated
            return state, timestep._replace(discount=jnp.where(has_passed, -1, timestep.discount))

        _, first = jax.eval_shape(lambda: init(jax.random.key(0), ()))
        observation = native.observation_specs(first.observation)
        choices = specs.DiscreteArray(observation.action_mask.shape[0])
        spec = EnvSpec(observation, choices, num_players=env.num_players)
        return contract.conform(Env(spec, (), init, step))

    adapted = build(has_opponent=env.num_players == 2)
    if env.id.startswith("minatar"):
        return adapted._replace(render=_render_minatar)
    if type(env).__module__.startswith("pgx."):
        adapted = adapted._replace(render_html=_render_html)
    if env.num_players == 1:
        return adapted
    both_sides = build(has_opponent=False)._replace(score=lambda s: s.score, metrics=_outcome)
    return adapted._replace(metrics=_outcome, self_play=both_sides)
