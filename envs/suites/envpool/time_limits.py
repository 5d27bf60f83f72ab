"""Finds the real time limit of an EnvPool task.

EnvPool's highway and Jumanji tasks ignore `max_episode_steps` and keep limits of their own, and
many of the Jumanji tasks report that limit as a termination.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shoal.blocks.errors import InputError

# EnvPool's value of `max_episode_steps` for a task with no time limit.
_UNLIMITED = 2**31 - 1


def _was_rewarded(obs: Any, reward: np.ndarray) -> np.ndarray:
    return reward > 0


def _is_puzzle_solved(obs: Any, reward: np.ndarray) -> np.ndarray:
    tiles = obs["puzzle"].reshape(len(reward), -1)[:, :-1]
    return (tiles == 1 + np.arange(tiles.shape[1])).all(axis=1)


def _has_no_legal_action(obs: Any, reward: np.ndarray) -> np.ndarray:
    mask = obs.get("action_mask", np.ones(len(reward)))
    return ~mask.reshape(len(reward), -1).any(axis=1)


# The Jumanji tasks that report their time limit as a termination. Each has a test of whether an
# episode that ended at the limit really terminated on that step.
_TERMINATION_TESTS = {
    "Maze": _was_rewarded,
    "RubiksCube": _was_rewarded,
    "SlidingTilePuzzle": _is_puzzle_solved,
} | dict.fromkeys(
    (
        *("Cleaner", "Connector", "LevelBasedForaging", "MMST", "PacMan", "RobotWarehouse"),
        *("SearchAndRescue", "Snake", "Tetris"),
    ),
    _has_no_legal_action,
)


class TimeLimit(NamedTuple):
    """A task's time limit.

    Attributes:
      steps: the most steps in an episode, or None if that is unknown.
      correct_flags: (observations, rewards, terminated, truncated, elapsed steps) -> the corrected
        (terminated, truncated), each [N]. It is None if EnvPool's flags are right.
    """

    steps: int | None
    correct_flags: Callable[..., tuple[np.ndarray, np.ndarray]] | None = None


def find(env_id: str, config: Any, default: int) -> TimeLimit:
    """Returns a task's time limit, given EnvPool's config and its default `max_episode_steps`."""
    from envpool.registration import registry

    family, task = registry.specs[env_id][0], env_id.split("/")[-1].split("-")[0]
    requested, is_jumanji = config.max_episode_steps, family == "envpool.jumanji"
    if family == "envpool.highway":
        built_in, remedy = config.duration * config.policy_frequency, " Raise env.duration."
    elif is_jumanji and task != "Sokoban":
        built_in, remedy = _UNLIMITED if task == "Game2048" else default, ""
    else:
        return TimeLimit(requested if 0 < requested < _UNLIMITED else None)
    if requested > built_in and requested != default:
        raise InputError(
            f"env.max_episode_steps = {requested} would have no effect: envpool:{env_id} ends its "
            f"episodes after {built_in} steps.{remedy}"
        )
    steps = built_in if requested == default else requested
    really_terminated = _TERMINATION_TESTS.get(task)

    def correct_flags(
        obs: Any, reward: Any, terminated: Any, truncated: Any, elapsed: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        if is_jumanji:
            # EnvPool labels an episode's end as a truncation from the step count alone.
            terminated, truncated = terminated | truncated, False
        if really_terminated and (elapsed >= built_in).any():
            terminated = terminated & ((elapsed < built_in) | really_terminated(obs, reward))
        return terminated, truncated | (elapsed >= steps)

    return TimeLimit(steps if steps < _UNLIMITED else None, correct_flags)
