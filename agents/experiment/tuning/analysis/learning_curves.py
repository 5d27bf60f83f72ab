"""The learning curves of a search's trials, from its train.csv."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.agents.experiment.storage import writer
from shoal.blocks.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def of_search(path: Path, saved: Mapping[str, Any]) -> "pd.DataFrame":
    """Returns each `trial`'s mean training `return` at each `step`, given its search.json."""
    import pandas as pd

    source = path / writer.TRAIN
    # A search of format version 1 has no such file, and a running one may be writing a row.
    data = source.read_bytes() if source.exists() else b"run,step,return\n"
    try:
        types = {"run": int, "step": int, "return": float}
        rows = pd.read_csv(io.BytesIO(data[: data.rfind(b"\n") + 1]), usecols=[*types], dtype=types)
    except ValueError as error:
        raise InputError(f"{source} is damaged: {error}.") from None
    rows["trial"] = rows["run"] // saved["arguments"]["seeds"]
    return rows.groupby(["trial", "step"], as_index=False)["return"].mean()
