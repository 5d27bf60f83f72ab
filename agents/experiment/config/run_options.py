"""How runs are evaluated."""

import dataclasses
from typing import Any

from shoal.agents.experiment.common import parsing
from shoal.blocks.evaluation import FALLBACK_MAX_STEPS
from shoal.blocks.types import Actor, Agent, Env, HostEnv
from shoal.envs.host import simulators

ACTIONS = ("greedy", "sampled")
# These change what a return measures. The others change only how well it is measured.
OF_PLAY = ("eval_actions", "eval_max_steps")
MAX_SEED = 2**32 - 1


@dataclasses.dataclass(frozen=True)
class Protocol:
    """The episodes that policies face, and how they act in them. Counts may be given as text."""

    eval_episodes: Any
    eval_seed: Any
    eval_actions: str
    eval_max_steps: Any

    def __post_init__(self) -> None:
        parsing.check_choice("eval_actions", self.eval_actions, ACTIONS)
        limits = {"eval_episodes": 10**7, "eval_seed": MAX_SEED, "eval_max_steps": 2**31 - 1}
        for name, at_most in limits.items():
            object.__setattr__(self, name, parsing.count(name, getattr(self, name), 0, at_most))

    def actor(self, agent: Agent) -> Actor:
        return agent.eval_actor if self.eval_actions == "greedy" else agent.actor

    def max_steps(self, env: Env | HostEnv) -> int:
        """Where an episode is cut. By default that is never before the env's own time limit."""
        fallback = simulators.FALLBACK_MAX_STEPS if isinstance(env, HostEnv) else FALLBACK_MAX_STEPS
        return self.eval_max_steps or env.spec.time_limit or fallback
