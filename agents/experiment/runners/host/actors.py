"""An actor: a thread with simulators of its own, which collects rollouts on demand."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.agents.experiment.runners.host.transfers import ActorPrograms, Transfers
from shoal.blocks.errors import InputError
from shoal.blocks.types import HostEnv, Observation, Pool, PyTree

# A simulator that is stuck is left behind after this long. Its thread cannot keep Python alive.
SECONDS_TO_STOP = 3.0
# How often whoever waits for a simulator looks for a signal.
POLL_SECONDS = 0.1


class Collected(NamedTuple):
    """Rows [slot, T, B, bytes], the memory from before them, and where the time went."""

    rows: np.ndarray
    memory: PyTree
    seconds: dict[str, float]


def check_first(env: HostEnv, pool: Pool, size: int) -> None:
    """Raises `InputError` unless a pool's first observations fit the env's spec."""
    wanted = jax.tree.map(lambda leaf: str([size, *leaf.shape]), env.spec.observation)
    got = jax.tree.map(lambda x: str([*np.shape(x)]), pool.obs)
    if not isinstance(got, Observation) or jax.tree.flatten(got) != jax.tree.flatten(wanted):
        raise InputError(f"The simulator's observations are {got}, but its spec has {wanted}.")


def without_nan(actions: np.ndarray) -> np.ndarray:
    """A copy with no NaN, which a diverged run would have, and which could crash a simulator."""
    is_float = actions.dtype.kind == "f"
    return np.where(np.isfinite(actions), actions, 0) if is_float else actions.copy()


def run_into(future: "Future[Any]", work: Callable[[Any], Any], argument: Any) -> None:
    """Does some work, and puts its result or its error in a future."""
    try:
        future.set_result(work(argument))
    except BaseException as error:
        future.set_exception(error)


class Actor:
    """Steps the envs of some slots together. Any error goes to whoever waits for the rollout."""

    def __init__(
        self,
        env: Any,
        transfers: Transfers,
        programs: ActorPrograms,
        keys: np.ndarray,
        threads: int,
    ) -> None:
        """Starts a thread, which opens a simulator for each of the keys [slot, B, 2]."""
        self._env, self._transfers, self._programs = env, transfers, programs
        self._threads = threads
        self._keys = keys.reshape(-1, keys.shape[-1])
        self._pool: Pool | None = None
        self._memory = jax.device_put(transfers.blank_memory(programs.slots), programs.device)
        self._first, self._total, self._length = (
            np.full(len(self._keys), x) for x in (True, np.float64(0), np.int32(0))
        )
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="shoal actor", daemon=True)
        self._thread.start()

    def collect(self, inputs: np.ndarray) -> "Future[Collected]":
        """Begins a rollout, from each slot's packed policy params and keys."""
        future: Future[Collected] = Future()
        self._jobs.put((future, inputs))
        return future

    def close(self) -> None:
        """Stops within a step, and frees the simulators."""
        self._is_closed = True
        self._jobs.put(None)
        self._thread.join(SECONDS_TO_STOP)

    def _work(self) -> None:
        for future, inputs in iter(self._jobs.get, None):
            run_into(future, self._collect, inputs)
        if self._pool:
            # One that has failed may fail again here, and its first error is the one to show.
            with contextlib.suppress(Exception):
                self._pool.close()
            self._pool = None

    def _collect(self, inputs: np.ndarray) -> Collected:
        transfers, programs, used = self._transfers, self._programs, len(self._keys)
        (length, num_envs), began = transfers.shape, time.perf_counter()
        if self._pool is None:
            self._pool = self._env.open(self._keys, self._threads)
            check_first(self._env, self._pool, used)
            self._obs = self._pool.obs
        opened = time.perf_counter()
        # The programs are compiled for a full share. Spare slots have no simulators.
        inputs = inputs[np.minimum(np.arange(programs.slots), len(inputs) - 1)]
        params, memory = programs.load(inputs), jax.device_get(self._memory)
        keys = transfers.inputs.views(inputs)[1].swapaxes(0, 1)
        keys = keys.reshape(length, -1, *keys.shape[3:])[:, :used]

        rows = np.zeros((length, programs.slots * num_envs, transfers.row_bytes), np.uint8)
        columns = to_device, from_device, _ = transfers.columns(rows)
        parts = zip(transfers.packers, columns, strict=True)
        seen, acted, outcome = (packer.views(part[:, :used]) for packer, part in parts)
        seen.key[...] = keys[:, :, 0]
        obs_leaves, next_leaves = jax.tree.leaves(seen.obs), jax.tree.leaves(outcome.next_obs)
        simulator, inference = opened - began, time.perf_counter() - opened
        for t in range(length):
            if self._is_closed:
                break
            for leaf, x in zip(obs_leaves, jax.tree.leaves(self._obs), strict=True):
                leaf[t] = x
            seen.first[t], began = self._first, time.perf_counter()
            self._memory, from_device[t] = programs.act(params, self._memory, to_device[t])
            chosen = time.perf_counter()
            step = self._pool.step(keys[t, :, 1:], without_nan(acted.action[t]), None)
            simulator += time.perf_counter() - chosen
            inference += chosen - began
            for leaf, x in zip(next_leaves, jax.tree.leaves(step.next_obs), strict=True):
                leaf[t] = x
            outcome.reward[t], outcome.discount[t] = step.reward, step.discount
            outcome.last[t], outcome.over[t] = step.last, step.over
            total = self._total + step.score
            outcome.total[t], outcome.length[t] = total, self._length + 1
            for name, values in outcome.metrics.items():
                values[t] = step.metrics[name]
            continuing = ~outcome.over[t]
            self._total = np.where(continuing, total, 0.0)
            self._length = continuing * outcome.length[t]
            self._obs, self._first = step.obs, outcome.last[t]
        by_slot = rows.reshape(length, -1, num_envs, transfers.row_bytes).swapaxes(0, 1)
        seconds = {"simulator_seconds": simulator, "inference_seconds": inference}
        return Collected(by_slot, memory, seconds)
