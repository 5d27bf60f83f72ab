"""Fixed players of Pgx's games. Each is a function (key, the game's state) -> a legal action."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from shoal.blocks.distributions import Categorical
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Array, Key

Opponent: TypeAlias = Callable[[Key, Any], Array]

_LINES = np.array(
    [*np.arange(9).reshape(3, 3), *np.arange(9).reshape(3, 3).T, [0, 4, 8], [2, 4, 6]]
)
# A board's number has a digit for each cell: 0 if empty, 1 for the mover's mark, 2 for the other's.
_PLACES = 3 ** np.arange(9)


def _any_of(key: Key, allowed: Array) -> Array:
    return Categorical(jnp.zeros(allowed.shape), allowed).sample(key)


def random(key: Key, game: Any) -> Array:
    """Takes any legal action."""
    return _any_of(key, game.legal_action_mask)


@functools.cache
def _best_moves() -> np.ndarray:
    """Solves tic-tac-toe. Returns which moves are optimal on each board, [3^9, 9]."""
    boards = np.arange(3**9)[:, None] // _PLACES % 3
    is_lost, is_free = (boards[:, _LINES] == 2).all(axis=2).any(axis=1), boards == 0
    following = np.where(is_free, (-boards % 3 @ _PLACES)[:, None] + 2 * _PLACES, 0)
    values = np.zeros(len(boards))
    for _ in range(10):
        moves = np.where(is_free, -values[following], -2)
        values = np.where(is_lost, -1, np.where(is_free.any(axis=1), moves.max(axis=1), 0))
    return moves == moves.max(axis=1, keepdims=True)


def perfect(key: Key, game: Any) -> Array:
    """Takes any of tic-tac-toe's optimal moves."""
    own, other = game.observation.reshape(9, 2).T.astype(int)
    return _any_of(key, jnp.asarray(_best_moves())[jnp.dot(own + 2 * other, _PLACES)])


def named(name: str, game_id: str) -> Opponent:
    """Returns the opponent that `env.opponent` names, or raises `InputError`."""
    known = {"random": random} | ({"perfect": perfect} if game_id == "tic_tac_toe" else {})
    if name not in known:
        raise InputError(
            f"env.opponent cannot be {name!r} in {game_id}. {did_you_mean(name, known)}"
        )
    return known[name]
