"""Compiling a traced program: XLA's options, and the cache on the disk."""

import contextlib
import functools
import gc
import hashlib
import os
import platform
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

# XLA uses half of AVX-512's width unless it is told otherwise. Above level 1, compiling takes
# longer, and the benchmarks' programs are no faster.
_LEVEL = "xla_backend_optimization_level"
_ON_CPU: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512, _LEVEL: 1}

MAX_CACHE_BYTES = 2**30

_WORTH_KEEPING_SECONDS = 0.2
_FOLDER, _MIN_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"


@functools.cache
def _options() -> dict[str, Any]:
    """Those for this backend. XLA's options are no stable interface, so they are tried first."""
    if jax.default_backend() != "cpu":
        return {}
    flags = os.environ.get("XLA_FLAGS", "")
    options = {name: value for name, value in _ON_CPU.items() if name not in flags}
    try:
        jax.jit(lambda: ()).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def build(lowered: jax.stages.Lowered, fleeting: bool = False) -> jax.stages.Compiled:
    """The compiled program. One whose work is `fleeting` is not worth optimising."""
    options = dict(_options())
    if fleeting and _LEVEL in options:
        options[_LEVEL] = 0
    with _CACHE.in_use():
        return lowered.compile(options)


@functools.cache
def _processor() -> str:
    """A name for this kind of CPU. Code compiled for one can crash another that shares the disk."""
    features = platform.machine() + platform.processor()
    with contextlib.suppress(OSError):
        lines = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)
        features += "".join(lines[:1])
    return hashlib.sha256(features.encode()).hexdigest()[:12]


def make_room_for_programs(limit: Path = Path("/proc/sys/vm/max_map_count")) -> None:
    """Empties JAX's caches, if the process has used half of the memory maps that Linux allows.

    On a CPU each compiled program holds hundreds, JAX keeps those that are no longer used, and XLA
    crashes when there are no more. Programs that are still held go on working.
    """
    with contextlib.suppress(OSError, ValueError):
        if 2 * Path("/proc/self/maps").read_bytes().count(b"\n") > int(limit.read_text()):
            jax.clear_caches()
            gc.collect()


def trim_cache(root: Path, limit: int) -> None:
    """Deletes the least recently used programs until the rest take at most `limit` bytes.

    JAX's own limit stops all writing once a single entry lacks its record of use, as after a kill.
    """
    entries = []
    for path in root.glob("*/*-cache"):
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (limit := limit - size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def _cache_folder() -> Path | None:
    """Shoal's, unless the user has set JAX's cache up or turned it off."""
    if jax.config.values[_FOLDER] or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    # With no home, or a read-only one, programs are just compiled each time.
    with contextlib.suppress(OSError, RuntimeError):
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = root / "shoal" / _processor()
        folder.mkdir(parents=True, exist_ok=True)
        return folder if os.access(folder, os.W_OK) else None
    return None


@contextlib.contextmanager
def _caching_in(folder: Path) -> Iterator[None]:
    def configure(values: dict[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()  # JAX remembers the folder that it first used.

    before = {name: jax.config.values[name] for name in (_FOLDER, _MIN_SECONDS)}
    modified = folder.stat().st_mtime_ns
    configure({_FOLDER: str(folder), _MIN_SECONDS: _WORTH_KEEPING_SECONDS})
    try:
        yield
    finally:
        configure(before)
        with contextlib.suppress(OSError):
            if folder.stat().st_mtime_ns != modified:
                trim_cache(folder.parent, MAX_CACHE_BYTES)


class _Cache:
    """JAX has one cache for the whole process, so it is on only while a thread is in `build`."""

    def __init__(self) -> None:
        self._lock, self._users, self._stack = threading.Lock(), 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock:
            if not self._users and (folder := _cache_folder()):
                self._stack.enter_context(_caching_in(folder))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stack.close()


_CACHE = _Cache()
