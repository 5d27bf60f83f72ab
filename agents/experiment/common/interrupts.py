"""Deferring the signals that end a process until training has been saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

# Launchers pass on a Ctrl-C that has also come directly. Only a later one is the user insisting.
_ECHO_SECONDS = 1.0


class DeferredSignals:
    """The signals that have arrived, with when, and the handlers that they were kept from."""

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.caught: dict[int, float] = {}

    def catch(self, number: int, frame: FrameType | None) -> None:
        first = self.caught.setdefault(number, time.monotonic())
        if number == signal.SIGINT and time.monotonic() - first > _ECHO_SECONDS:
            self.deliver()

    def deliver(self) -> None:
        """Calls their handlers. That raises, unless the program has its own, which does not."""
        caught, self.caught = self.caught, {}
        for number in caught:
            if not callable(self.handlers[number]):
                raise SystemExit(128 + number)
            self.handlers[number](number, None)


@contextlib.contextmanager
def deferred() -> Iterator[DeferredSignals]:
    """Defers signals until `deliver`, or the block's end. Only the main thread receives any."""
    signals = DeferredSignals()
    if threading.current_thread() is threading.main_thread():
        # submitit's handler of SIGUSR2 requeues a job that SLURM is about to end.
        warnings = [
            s for s in signal.Signals if s.name == "SIGUSR2" and callable(signal.getsignal(s))
        ]
        for number in (signal.SIGINT, signal.SIGTERM, *warnings):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                signals.handlers[number] = signal.signal(number, signals.catch)
    try:
        yield signals
    finally:
        for taken, handler in signals.handlers.items():
            signal.signal(taken, handler)
    signals.deliver()
