"""Wrappers, each of which takes an env in JAX and returns another. A few take simulators too.

Reported returns stay those of the env inside, whatever a wrapper does to rewards. A wrapper's own
parameters join the env's, so they can be set and swept. `wrap` builds a wrapper of your own.

Examples:
  >>> from shoal import envs
  >>> from shoal.envs import wrappers
  >>> env = wrappers.frame_stack(wrappers.time_limit(envs.make("toy:constant", length=9), 5), 3)
  >>> env.spec.observation.features.shape, env.spec.time_limit
  ((3, 1), 5)
"""

from shoal.envs.wrappers.actions import action_repeat, map_action, sticky_actions
from shoal.envs.wrappers.core import wrap
from shoal.envs.wrappers.metrics import episode_metrics
from shoal.envs.wrappers.observations import (
    critic_only,
    frame_stack,
    map_observation,
    previous_step,
)
from shoal.envs.wrappers.tasks import map_reward, time_limit
from shoal.envs.wrappers.variation import per_copy, randomize

__all__ = [
    "action_repeat",
    "critic_only",
    "episode_metrics",
    "frame_stack",
    "map_action",
    "map_observation",
    "map_reward",
    "per_copy",
    "previous_step",
    "randomize",
    "sticky_actions",
    "time_limit",
    "wrap",
]
