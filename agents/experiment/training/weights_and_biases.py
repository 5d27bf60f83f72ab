"""Live logs to Weights & Biases: one of its runs for each of ours, in a group for the directory."""

import importlib.util
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.agents.experiment.common import files, parsing
from shoal.agents.experiment.config.callbacks import Record
from shoal.agents.experiment.config.planning import Plan
from shoal.blocks.errors import InputError

FOLDER = "wandb"


def check() -> None:
    """Raises `InputError` unless the extra is installed, and it is offline or logged in."""
    if not importlib.util.find_spec("wandb"):
        raise InputError("Logging to Weights & Biases needs the wandb extra: pip install wandb")
    import wandb

    if wandb.setup().settings.mode == "online" and not wandb.api.api_key:
        raise InputError("To log to Weights & Biases, run wandb login, or set WANDB_MODE=offline.")


class Tracker:
    """A callback that opens a run of W&B's for each new run. Close it afterwards."""

    def __init__(self, plan: Plan, varying: Sequence[str], root: Path, resumes: bool) -> None:
        self._plan, self._varying, self._root = plan, varying, root
        self._runs: dict[int, Any] = {}
        # Runs that are resumed must find their ids again, and a new experiment must not.
        path = root / FOLDER / "shoal-id"
        if not (resumes and path.exists()):
            path.parent.mkdir(exist_ok=True)
            files.replace(path, uuid.uuid4().hex[:12].encode())
        self._id = path.read_text(encoding="ascii")

    def _open(self, record: Record) -> Any:
        import wandb

        entity, _, project = str(self._plan.options.wandb).rpartition("/")
        shown = {name: record.settings[name] for name in self._varying} | {"seed": record.seed}
        settings = {
            name: parsing.brief(value) if isinstance(value, tuple) else value
            for name, value in record.settings.items()
        }
        run = wandb.init(
            entity=entity or None,
            project=project,
            dir=self._root,
            id=f"{self._id}-{record.run}",
            name=f"run {record.run}, {parsing.label(shown)}"[:128],
            group=f"{self._root.name:.100}-{self._id[:4]}",
            config=files.plain(self._plan.names | {"seed": record.seed} | settings),
            resume="allow" if wandb.setup().settings.mode == "online" else None,
            reinit="create_new",
            # Only the metrics and settings are sent: no terminal, code, packages or machine.
            settings=wandb.Settings(
                silent=True,
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )
        # W&B's own step must never fall, but an evaluation may come after later training.
        run.define_metric("*", step_metric="step")
        return run

    def __call__(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.run not in self._runs:
                self._runs[record.run] = self._open(record)
            self._runs[record.run].log({"step": record.step} | record.metrics)

    def close(self) -> None:
        while self._runs:
            self._runs.popitem()[1].finish()
