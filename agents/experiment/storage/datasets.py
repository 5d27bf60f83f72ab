"""Datasets for offline learning: from .npz files, Minari or arrays, to checked transitions."""

import dataclasses
import importlib.util
import weakref
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from shoal.agents.experiment.common import files, pytrees
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.config import inputs
from shoal.agents.experiment.storage import env_specs
from shoal.blocks import spaces, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, Observation, Transition
from shoal.envs import native

# What D4RL and Minari call the two flags.
_SYNONYMS = {
    "terminated": ("terminated", "terminals", "terminations"),
    "truncated": ("truncated", "timeouts", "truncations"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Transitions on the host, as `blocks.offline` describes them, and their digest."""

    steps: Transition
    sha256: str


# The groups of an experiment share one copy, which goes when they do.
_LOADED = weakref.WeakValueDictionary[Any, Dataset]()


def _read_file(path: Path) -> Arrays:
    if not path.is_file():
        raise InputError("there is no such file.")
    try:
        with zipfile.ZipFile(path), np.load(path) as file:
            return dict(file)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"it must be an .npz file of numbers, with no ragged arrays or objects ({error})."
        ) from None


def _read_minari(name: str) -> Arrays:
    if not importlib.util.find_spec("minari"):
        raise InputError('it needs the minari extra: pip install "shoal-rl[minari]"')
    import minari

    try:
        episodes = [*minari.load_dataset(name).iterate_episodes()]
    except FileNotFoundError:
        raise InputError(
            f"it is not on this machine. Get it with: minari download {name}"
        ) from None

    def arrays(episode: Any) -> Arrays:
        ends = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        return pytrees.by_name(
            {
                "observations": trees.take(episode.observations, np.s_[:-1]),
                "final_observations": trees.take(episode.observations, np.s_[-1:]),
                "actions": episode.actions,
                "rewards": episode.rewards,
                "terminated": episode.terminations,
                "truncated": ends,
            }
        )

    if not episodes:
        raise InputError("it has no episodes.")
    return jax.tree.map(lambda *parts: np.concatenate(parts), *map(arrays, episodes))


class _Columns:
    """One source's arrays, each of which is checked as it is taken."""

    def __init__(self, arrays: Arrays, spec: EnvSpec) -> None:
        self._arrays, self._spec = arrays, spec
        self.size = len(np.atleast_1d(self._get("rewards")))
        if not self.size:
            raise InputError("it has no steps.")

    def _get(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            raise InputError(f"it lacks {name}. It has {', '.join(self._arrays) or 'nothing'}.")
        return self._arrays[name]

    def has(self, name: str) -> bool:
        return any(known.partition("/")[0] == name for known in self._arrays)

    def take(self, name: str, shape: tuple[int, ...], dtype: Any, size: int | None = None) -> Any:
        """Returns an array as [size, *shape], in a dtype that holds its values."""
        x, wanted = self._get(name), (self.size if size is None else size, *shape)
        if x.shape[:1] != wanted[:1]:
            raise InputError(
                f"it is ragged: {name} has the shape {x.shape}, and needs {wanted[0]:,} rows."
            )
        if [n for n in x.shape[1:] if n != 1] != [n for n in shape if n != 1]:
            raise InputError(f"{name} has rows of shape {x.shape[1:]}, and this env's are {shape}.")
        if x.dtype.kind not in "biuf":
            raise InputError(f"{name} must be numbers, not {x.dtype}.")
        with np.errstate(invalid="ignore", over="ignore"):
            cast = x.reshape(wanted).astype(jax.dtypes.canonicalize_dtype(dtype), copy=False)
        fits = np.isfinite(cast) if cast.dtype.kind == "f" else cast == x.reshape(wanted)
        if not fits.all():
            where = np.unravel_index(np.argmin(fits), wanted)
            value = x.reshape(wanted)[where]
            raise InputError(f"row {where[0]:,} of {name} has {value}, which is no {cast.dtype}.")
        return cast

    def flags(self, kind: str) -> Any:
        """Returns `terminated` or `truncated`, under any of its names, or None."""
        names = [name for name in _SYNONYMS[kind] if name in self._arrays]
        if len(names) > 1:
            raise InputError(f"it has both {' and '.join(names)}. Keep one.")
        return self.take(names[0], (), bool) if names else None

    def observations(self, name: str, size: int | None = None) -> Observation:
        spec, size = self._spec, self.size if size is None else size
        given = (spec.native_observation or spec.observation).features

        def feature(path: Any, like: Any, seen: Any) -> np.ndarray:
            return self.take(pytrees.path_name(path), like.shape, seen.dtype, size)

        features = jax.tree.map_with_path(feature, {name: given}, {name: spec.observation[0]})[name]
        if spec.native_observation:
            features = native.features_converter(spec)(features)
        if spec.observation.action_mask is None:
            return Observation(features)
        column = f"{name}/action_mask" if f"{name}/action_mask" in self._arrays else f"{name}_mask"
        mask = self.take(column, self._get(column).shape[1:], bool, size)
        return Observation(features, native.to_agent_mask(spec, mask, (size,)))

    def actions(self) -> np.ndarray:
        spec = self._spec
        given = spec.native_action or spec.action
        action = self.take("actions", given.shape, spec.action.dtype)
        low, high = (np.broadcast_to(x, action.shape) for x in (given.minimum, given.maximum))
        # A bound may have been rounded to float32.
        slack = 1e-5 * np.maximum(abs(low), abs(high)) if spaces.is_continuous(spec) else 0
        if (outside := (action < low - slack) | (action > high + slack)).any():
            row = np.unravel_index(np.argmax(outside), action.shape)[0]
            raise InputError(
                f"row {row:,} of actions is {action[row]}, and this env's are from {low[row]} to "
                f"{high[row]}. If the env clipped them, clip them too."
            )
        action = action.clip(low, high) if spaces.is_continuous(spec) else action - low
        return action.reshape(-1, *spec.action.shape).astype(spaces.dtype(spec.action))


def _differ(first: Observation, second: Observation) -> np.ndarray:
    rows = jax.tree.map(lambda a, b: (a != b).reshape(len(a), -1).any(axis=1), first, second)
    return np.any(jax.tree.leaves(rows), axis=0)


def _put(tree: Observation, rows: np.ndarray, values: Observation) -> None:
    jax.tree.map(lambda x, new: x.__setitem__(rows, new), tree, values)


def _transitions(arrays: Arrays, spec: EnvSpec) -> Transition:
    columns = _Columns(arrays, spec)
    obs, action = columns.observations("observations"), columns.actions()
    terminated, truncated = map(columns.flags, _SYNONYMS)
    has_next = columns.has("next_observations")
    if terminated is None or (truncated is None and not has_next):
        raise InputError(
            "it needs terminated, and also truncated or next_observations. One flag for both would "
            "not say which episodes a time limit ended, and values bootstrap through those."
        )
    last = terminated | (False if truncated is None else truncated)
    following, kept = np.minimum(np.arange(columns.size) + 1, columns.size - 1), slice(None)
    next_obs = trees.take(obs, following)
    if has_next:
        shifted, next_obs = next_obs, columns.observations("next_observations")
        last |= _differ(shifted, next_obs)
    elif columns.has("final_observations"):
        last[-1] = True
        _put(next_obs, last, columns.observations("final_observations", int(last.sum())))
    else:
        # Nothing follows a termination. What followed a truncation is unknown, so that step goes.
        _put(next_obs, terminated, trees.take(obs, terminated))
        last[-1] = True
        is_lost = last & ~terminated
        last, kept = last | is_lost[following], ~is_lost
    last[-1] = True
    reward, discount = columns.take("rewards", (), np.float32), (~terminated).astype(np.float32)
    fields: Any = obs, None, action, reward, discount, last, next_obs, action[following]
    steps = trees.take(Transition(*fields), kept)
    if not len(steps.last):
        raise InputError("none of its steps has a next observation.")
    return steps._replace(first=np.roll(steps.last, 1))


def _read(source: str, spec: EnvSpec) -> Transition:
    try:
        if isinstance(source, inputs.GivenArrays):
            return _transitions(source.arrays, spec)
        if source.startswith(inputs.IN_MEMORY):
            raise InputError("it was given as arrays, which are not saved. Give them again.")
        if source.startswith(inputs.MINARI):
            return _transitions(_read_minari(source.removeprefix(inputs.MINARI)), spec)
        return _transitions(_read_file(Path(source)), spec)
    except InputError as error:
        raise InputError(f"The dataset {source} cannot be used: {error}") from None


def load(sources: Sequence[str], spec: EnvSpec) -> Dataset:
    """Reads and joins the sources of the option `dataset`, as an env with some spec has them."""
    paths = [Path(source) for source in sources if Path(source).is_file()]
    times = [(path.stat().st_ctime_ns, path.stat().st_size) for path in paths]
    key = tuple(sources), tuple(times), files.as_json(env_specs.spec_to_json(spec))
    if dataset := _LOADED.get(key):
        return dataset
    steps, *more = (_read(source, spec) for source in sources)
    steps = jax.tree.map(lambda *parts: np.concatenate(parts), steps, *more) if more else steps
    _LOADED[key] = dataset = Dataset(steps, pytrees.digest(pytrees.by_name(steps)))
    return dataset


def load_dataset(dataset: Any, spec: EnvSpec) -> Transition:
    """Reads a dataset for a loop of your own, such as `loops.offline`.

    Args:
      dataset: as `train` takes it: an .npz file, `minari:ID`, a dict of arrays, or a list of those.
      spec: the spec of the env that it is from.

    Returns:
      The transitions as NumPy arrays, [N], with each step's next action as its `extras`.

    Raises:
      InputError: if it is ragged, lacks an array, or does not fit the env.
    """
    return load(inputs.dataset("dataset", dataset), spec).steps
