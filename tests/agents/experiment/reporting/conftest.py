import itertools
import json
from pathlib import Path

import pandas as pd
import pytest
from commands import train_linear

from shoal.agents import experiment


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Two seeds on each of two scales of the env. A run earns 16 times its scale."""
    return train_linear(seeds=2, sweep={"env.scale": [1, 10]}, out=tmp_path_factory.mktemp("runs"))


@pytest.fixture
def derive(trained):
    """Writes variants of `trained` without training. They have logs and no policies.

    A run earns 16 times its weight times its env's scale at the last step, and half of that midway.
    Further keywords replace entries of the manifest.
    """
    numbers = itertools.count()

    def derive(out=None, sweep=None, settings=None, **entries):
        path, sweep, settings = Path(out or f"runs{next(numbers)}"), sweep or {}, settings or {}
        manifest = json.loads((trained.path / "manifest.json").read_text()) | {"seeds": 1} | entries
        shared = manifest["settings"] | {"env.scale": 1.0} | settings
        grid = [dict(zip(sweep, row, strict=True)) for row in itertools.product(*sweep.values())]
        seeds = range(manifest["first_seed"], manifest["first_seed"] + manifest["seeds"])
        runs = pd.DataFrame(
            {"seed": seed, "status": "ok", "steps": 16, **shared, **swept, "configuration": i}
            for i, swept in enumerate(grid)
            for seed in seeds
        ).reset_index(names="run")
        runs["eval_return"] = runs["train_return"] = 16.0 * runs["weight"] * runs["env.scale"]
        logs = pd.DataFrame(
            {"run": run.run, "step": step, "return": run.eval_return * step / 16, "length": 4}
            for run in runs.itertuples()
            for step in (8, 16)
        )
        manifest["groups"][0]["progress"][0]["stop"] = len(runs)
        manifest |= {
            "settings": {name: value for name, value in shared.items() if name not in sweep},
            "given": [*settings],
            "varying": [*sweep],
            "configurations": [{"group": 0, "settings": swept, "empty": []} for swept in grid],
            "rows": {"train.csv": len(logs), "eval.csv": len(logs)},
        }
        path.mkdir(parents=True)
        (path / "manifest.json").write_text(json.dumps(manifest))
        runs.to_csv(path / "runs.csv", index=False)
        logs.assign(episodes=1).to_csv(path / "train.csv", index=False)
        logs.assign(episode=0, cut=0).to_csv(path / "eval.csv", index=False)
        return experiment.load(path)

    return derive
