"""The agents, envs and settings that the benchmarks train. docs/performance.md describes them."""

import math
from typing import Any, NamedTuple

from shoal.agents.experiment.common import parsing


class Workload(NamedTuple):
    agent: str
    env: str
    settings: dict[str, Any]

    @property
    def flags(self) -> tuple[str, ...]:
        """Those of `shoal-train`."""
        settings = (f"--set={name}={parsing.text(v)}" for name, v in self.settings.items())
        return f"--agent={self.agent}", f"--env={self.env}", "--preset=none", *settings


_COMMON = {
    "hidden_sizes": (64, 64),
    "learning_rate": 1e-3,
    "learning_rate_schedule": "constant",
    "normalize_observations": False,
}
_PPO = _COMMON | {"num_epochs": 4, "activation": "tanh", "normalize_returns": False}
_REPLAY = _COMMON | {
    "unroll_length": 1,
    "num_updates": 1,
    "batch_size": 128,
    "replay_capacity": 50_000,
    "warmup_steps": 128,
    "n_step": 1,
    "polyak_rate": 0.01,
    "max_grad_norm": math.inf,
}
_DQN = {"double_q": True, "target_update": "polyak", "epsilon_fraction": 0.1, "activation": "swish"}
_DQN |= {"layer_norm": False, "max_repeat": 1, "normalize_rewards": False}
_CONTINUOUS = _REPLAY | {"num_envs": 8, "activation": "relu", "num_critics": 2}
_PQN = {"num_envs": 128, "unroll_length": 32, "num_epochs": 2, "num_minibatches": 32}
_PQN |= {"activation": "relu", "max_repeat": 1, "normalize_rewards": False}
_PQN_NETWORK = {"conv_channels": (16,), "hidden_sizes": (128,), "layer_norm": True}
_CARTPOLE, _PENDULUM = "gymnax:CartPole-v1", "gymnax:Pendulum-v1"
_BREAKOUT = "gymnax:Breakout-MinAtar"

WORKLOADS = {
    "ppo-cartpole": Workload(
        "ppo", _CARTPOLE, _PPO | {"num_envs": 32, "unroll_length": 64, "num_minibatches": 4}
    ),
    "dqn-cartpole": Workload("dqn", _CARTPOLE, _REPLAY | _DQN | {"num_envs": 16}),
    "sac-pendulum": Workload("sac", _PENDULUM, _CONTINUOUS | {"temperature": 1.0}),
    "td3-pendulum": Workload("td3", _PENDULUM, _CONTINUOUS),
    "ppo-minatar": Workload(
        "ppo",
        _BREAKOUT,
        _PPO | {"num_envs": 64, "unroll_length": 128, "num_minibatches": 8, "network": "mlp"},
    ),
    "pqn-minatar": Workload(
        "pqn", _BREAKOUT, _PQN | _PQN_NETWORK | {"normalize_observations": False}
    ),
}
