"""A `Pool` whose simulators are divided among worker processes, for envs that are slow to step.

Each simulator is seeded by its own key, so the results are those of one process. The workers are
new interpreters, since forking a process that runs JAX can hang, and `multiprocessing`'s other
ways would run the user's script again.
"""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import jax
import numpy as np

from shoal.blocks.errors import InputError
from shoal.blocks.types import HostEnv, Pool, PoolStep

# A worker ignores Ctrl-C, which its parent handles, and takes on that parent's module path.
_START = """
import pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.path[:] = pickle.load(sys.stdin.buffer)
from shoal.envs.host import workers
workers.serve()
"""
_SECONDS_TO_STOP = 2.0


def serve() -> None:
    """Opens a pool and steps it on request, until the parent closes the pipe or ends."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a simulator prints must stay out of the replies.

    def reply(result: Any, error: Any = None) -> None:
        replies.write(pickle.dumps((result, error)))
        replies.flush()

    with contextlib.suppress(BrokenPipeError), contextlib.ExitStack() as stack:
        try:
            open_pool, keys = pickle.load(requests)
            pool = stack.enter_context(contextlib.closing(open_pool(keys, 1)))
            reply(pool.obs)
            while requests.peek(1):  # type: ignore[union-attr]
                reply(pool.step(*pickle.load(requests)))
        except InputError as error:
            reply(None, error)
        except Exception:
            reply(
                None, RuntimeError(f"A simulator failed in its worker:\n{traceback.format_exc()}")
            )


class _Worker:
    def __init__(self) -> None:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # An env that uses JAX must not take the learner's accelerator.
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _START], env=environment, **pipes
        )
        self.send(pickle.dumps(sys.path))

    def send(self, message: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` then says why.
            self._process.stdin.write(message)
            self._process.stdin.flush()

    def receive(self) -> Any:
        try:
            result, error = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            raise RuntimeError(f"A simulator's worker ended with status {status}.") from None
        if error:
            raise error
        return result

    def close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_SECONDS_TO_STOP)
        self._process.kill()
        self._process.wait()


def _open(open_pool: Callable[..., Pool], count: int, keys: np.ndarray, _: int) -> Pool:
    shares = np.array_split(np.arange(len(keys)), min(count, len(keys)))
    try:
        messages = [cloudpickle.dumps((open_pool, keys[rows])) for rows in shares]
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise InputError(f"This env cannot be sent to worker processes: {error}.") from None
    workers = [_Worker() for _ in shares]
    latest: list[Any] = [None] * len(workers)

    def ask(requests: Sequence[bytes | None]) -> Any:
        asked = [i for i, request in enumerate(requests) if request]
        for i in asked:
            workers[i].send(requests[i] or b"")
        for i in asked:
            latest[i] = workers[i].receive()
        return jax.tree.map(lambda *parts: np.concatenate(parts), *latest)

    def step(step_keys: np.ndarray, actions: np.ndarray, live: np.ndarray | None) -> PoolStep:
        def request(rows: np.ndarray, old: Any) -> bytes | None:
            if live is not None and not live[rows].any() and isinstance(old, PoolStep):
                return None
            return pickle.dumps(
                (step_keys[rows], actions[rows], None if live is None else live[rows])
            )

        return ask([*map(request, shares, latest)])

    def close() -> None:
        for worker in workers:
            worker.close()

    try:
        return Pool(ask(messages), step, close)
    except BaseException:
        close()
        raise


def in_workers(env: HostEnv, count: int) -> HostEnv:
    """Returns an env each of whose pools steps in up to `count` processes, unless that is 0."""
    return env._replace(open=functools.partial(_open, env.open, count)) if count else env
