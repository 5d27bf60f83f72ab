"""Short ways to train the linear agent, and to run a binary."""

import importlib

from shoal.agents import experiment

LINEAR = {"agent": "import:linear_agent", "env": "import:own_envs.odd"}
LINEAR_FLAGS = [f"--{name}={value}" for name, value in LINEAR.items()]


def train_linear(**options):
    return experiment.train(
        **LINEAR | {"steps": 16, "eval_episodes": 1, "verbose": False} | options
    )


def run(binary, *arguments):
    return importlib.import_module(f"shoal.agents.bin.{binary}").main([*map(str, arguments)])
