"""Every step of some evaluation episodes, as NumPy arrays."""

import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.common import console, files, outputs, pytrees, system
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.runners import evaluators
from shoal.agents.experiment.runners.evaluators import Snapshot
from shoal.agents.experiment.runners.host.evaluator import HostEvaluator
from shoal.blocks import evaluation, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Agent, Env, HostEnv, Observation, PyTree
from shoal.envs import native

# The steps are held, joined and then encoded.
_COPIES = 3


def check_path(path: files.PathLike, sweep: Any = None) -> Path:
    """Returns the path of a new file of trajectories, or raises `InputError`."""
    if sweep:
        raise InputError("A file of trajectories is of one env. Use --set in place of --sweep.")
    if Path(path).suffix.casefold() != ".npz":
        raise InputError(f"Trajectories are NumPy's arrays, so {path} must end in .npz.")
    return outputs.check_new(path)


def on_device(
    agent: Agent, snapshot: Snapshot, options: RunOptions, count: int
) -> Iterator[tuple[np.ndarray, Any, PyTree]]:
    """Plays the first episodes of an env in JAX, and yields each step of them all.

    That is which episodes are live, [count], their transitions, and the env's states. The first
    item has only the states.
    """
    env = snapshot.env
    assert isinstance(env, Env)
    start, advance = evaluation.episode(env, evaluators.choose_actor(agent, env.spec, options))
    keys = evaluation.episode_keys(jnp.uint32(options.eval_seed), jnp.arange(count))
    plays = jax.jit(jax.vmap(start, (0, None)))(keys, trees.as_arrays(env.params))
    advance, params = jax.jit(jax.vmap(advance, (0, None))), jax.device_put(snapshot.params)
    live = np.ones(count, bool)
    yield live, None, plays.env_state
    for _ in range(evaluators.max_steps(env, options)):
        plays, steps = advance(plays, params)
        yield live, jax.device_get(steps), plays.env_state
        if not (live := live & ~np.asarray(plays.ended)).any():
            return


def _named(prefix: str, obs: Observation) -> dict[str, Any]:
    return pytrees.by_name({prefix: obs.features, f"{prefix}_mask": obs.action_mask})


class _Recorder:
    """Collects the steps of each episode, by its (run, snapshot's step, number)."""

    def __init__(self) -> None:
        self._steps: dict[tuple[int, int, int], list[dict[str, Any]]] = {}
        self._final: dict[tuple[int, int, int], dict[str, Any]] = {}
        self._room = self._allowed = system.free_memory(()) // _COPIES

    def add(self, snapshot: Snapshot, numbers: np.ndarray, live: np.ndarray, steps: Any) -> None:
        spec, terminated = snapshot.env.spec, (steps.last != 0) & (steps.discount == 0)
        columns = _named("observations", native.to_env_observation(spec, steps.obs)) | {
            "actions": native.to_env_action(spec, np.asarray(steps.action)),
            "rewards": steps.reward,
            "terminated": terminated,
        }
        final = _named("final_observations", native.to_env_observation(spec, steps.next_obs))
        for i in np.flatnonzero(live):
            episode = snapshot.run, snapshot.step, int(numbers[i])
            row = {name: np.array(x[i]) for name, x in columns.items()}
            self._steps.setdefault(episode, []).append(row)
            self._final[episode] = {name: np.array(x[i]) for name, x in final.items()}
            self._room -= pytrees.num_bytes(row)
        if self._room < 0:
            raise InputError(
                f"The trajectories take over {console.format_size(self._allowed)}, which is all "
                "that the memory allows. Lower eval_episodes or eval_max_steps, or take fewer runs."
            )

    def encode(self) -> bytes:
        episodes = sorted(self._steps)
        rows = [row for episode in episodes for row in self._steps[episode]]
        arrays = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        for name in self._final[episodes[0]]:
            arrays[name] = np.stack([self._final[episode][name] for episode in episodes])
        lengths = np.array([len(self._steps[episode]) for episode in episodes])
        is_last = np.isin(np.arange(len(rows)), np.cumsum(lengths) - 1)
        arrays["terminated"] &= is_last  # A lost life ends no episode here.
        arrays["truncated"] = is_last & ~arrays["terminated"]
        arrays |= dict(zip(("run", "step", "episode"), np.array(episodes).T, strict=True))
        np.savez_compressed(buffer := io.BytesIO(), lengths=lengths, **arrays)  # type: ignore[arg-type]
        return buffer.getvalue()


def record(played: Iterable[tuple[Agent, Snapshot]], options: RunOptions) -> bytes:
    """Plays each snapshot's evaluation episodes again, and encodes them as an .npz file."""
    recorder, numbers = _Recorder(), np.arange(options.eval_episodes)
    for agent, snapshot in played:
        if isinstance(snapshot.env, HostEnv):
            evaluator = HostEvaluator(agent, snapshot, 1, options, jax.local_devices(), console.say)
            evaluator.watch = recorder.add
            list(evaluator.evaluate([snapshot]))
            continue
        steps = on_device(agent, snapshot, options, len(numbers))
        for live, transitions, _ in itertools.islice(steps, 1, None):
            recorder.add(snapshot, numbers, live, transitions)
    return recorder.encode()
