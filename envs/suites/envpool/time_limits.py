"""The time limits of EnvPool's tasks, two families of which ignore `max_episode_steps`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shoal.blocks.errors import InputError

# EnvPool's stand-in for no time limit.
NEVER = 2**31 - 1


def _was_paid(obs: Any, reward: np.ndarray) -> np.ndarray:
    return reward > 0


def _is_sorted(obs: Any, reward: np.ndarray) -> np.ndarray:
    tiles = obs["puzzle"].reshape(len(reward), -1)[:, :-1]
    return (tiles == 1 + np.arange(tiles.shape[1])).all(axis=1)


def _is_stuck(obs: Any, reward: np.ndarray) -> np.ndarray:
    mask = obs.get("action_mask", np.ones(len(reward)))
    return ~mask.reshape(len(reward), -1).any(axis=1)


# The Jumanji tasks that report their time limit as a termination, each with what shows that an
# episode really terminated on that very step. The others end by their own rules.
_TIMED = {"Maze": _was_paid, "RubiksCube": _was_paid, "SlidingTilePuzzle": _is_sorted}
_TIMED |= dict.fromkeys(("Cleaner", "Connector", "LevelBasedForaging", "MMST"), _is_stuck)
_TIMED |= dict.fromkeys(("PacMan", "RobotWarehouse", "SearchAndRescue", "Snake"), _is_stuck)
_TIMED |= {"Tetris": _is_stuck}


class Limit(NamedTuple):
    """A task's time limit.

    Attributes:
      steps: the most steps in an episode, or None if that is not known.
      endings: (observations, rewards, terminated, truncated, elapsed steps) -> the true two flags.
        With None, EnvPool's are right.
    """

    steps: int | None
    endings: Callable[..., tuple[np.ndarray, np.ndarray]] | None = None


def limit(env_id: str, described: Any, registered: int) -> Limit:
    """Returns the limit for a spec from `make_spec`, given the usual `max_episode_steps`."""
    from envpool.registration import registry

    config, family = described.config, registry.specs[env_id][0]
    task, asked = env_id.split("/")[-1].split("-")[0], config.max_episode_steps
    is_jumanji = family == "envpool.jumanji"
    if family == "envpool.highway":
        own, remedy = config.duration * config.policy_frequency, " Raise env.duration."
    elif is_jumanji and task != "Sokoban":
        own, remedy = NEVER if task == "Game2048" else registered, ""
    else:
        return Limit(asked if 0 < asked < NEVER else None)
    if asked > own and asked != registered:
        raise InputError(
            f"env.max_episode_steps = {asked} would have no effect: envpool:{env_id} ends its "
            f"episodes after {own} steps.{remedy}"
        )
    steps, has_terminated = own if asked == registered else asked, _TIMED.get(task)

    def endings(
        obs: Any, reward: Any, terminated: Any, truncated: Any, elapsed: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        if is_jumanji:
            # EnvPool calls an ending a truncation by its step alone.
            terminated, truncated = terminated | truncated, False
        if has_terminated and (elapsed >= own).any():
            terminated = terminated & ((elapsed < own) | has_terminated(obs, reward))
        return terminated, truncated | (elapsed >= steps)

    return Limit(steps if steps < NEVER else None, endings)
