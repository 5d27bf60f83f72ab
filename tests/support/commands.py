"""Short ways to train the linear agent, to stop it, and to run a binary."""

import importlib
from pathlib import Path

from shoal.agents import experiment

LINEAR = {"agent": "import:linear_agent", "env": "import:own_envs.odd"}
LINEAR_FLAGS = [f"--{name}={value}" for name, value in LINEAR.items()]
SAVED = Path(__file__).parents[1] / "saved"


def train_linear(**options):
    return experiment.train(
        **LINEAR | {"steps": 16, "eval_episodes": 1, "verbose": False} | options
    )


def resume_linear(out, **options):
    return experiment.resume(out, **LINEAR | {"verbose": False} | options)


def stop_at(step, run=0, evaluation=False, how=KeyboardInterrupt):
    """A callback that raises on a run's first record of training, or evaluation, from a step on."""

    def stop(records):
        for one in records:
            if (one.run, "eval_return" in one.metrics) == (run, evaluation) and one.step >= step:
                raise how

    return stop


def contents(folder):
    """Every file under a folder, by its relative path."""
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def run(binary, *arguments):
    return importlib.import_module(f"shoal.agents.bin.{binary}").main([*map(str, arguments)])
