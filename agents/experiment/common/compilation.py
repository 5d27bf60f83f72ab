"""Compiling a traced program: XLA's options, and the cache on the disk."""

import contextlib
import functools
import gc
import hashlib
import os
import platform
import re
import threading
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

# XLA uses half of AVX-512's width unless it is told otherwise. Above level 1, compiling takes
# longer, and the benchmarks' programs are no faster.
_LEVEL = "xla_backend_optimization_level"
_ON_CPU: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512, _LEVEL: 1}
# No atomic additions, and no choice of kernels by timing them, so that results repeat exactly.
ON_GPU: dict[str, Any] = {"xla_gpu_exclude_nondeterministic_ops": True}

MAX_CACHE_BYTES = 2**30
_WORTH_KEEPING_SECONDS = 0.2
_FOLDER, _MIN_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
# JAX has one cache for the whole process, so it is on only while some thread is in `build`.
_LOCK, _BUILDING, _UNDO = threading.Lock(), set[int](), contextlib.ExitStack()


@functools.cache
def _options(platform: str) -> dict[str, Any]:
    """Returns XLA's options for a platform. They are not a stable API, so they are tried out."""
    wanted = {"cpu": _ON_CPU, "gpu": ON_GPU}.get(platform, {})
    options = {name: v for name, v in wanted.items() if name not in os.environ.get("XLA_FLAGS", "")}
    try:
        with jax.default_device(jax.local_devices(backend=platform)[0]):
            jax.jit(lambda: ()).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def build(
    lowered: jax.stages.Lowered, optimize: bool = True, on: str | None = None
) -> jax.stages.Compiled:
    """Compiles a program. One that runs only briefly is ready sooner without `optimize`.

    `on` names its platform, if that is not the default one.
    """
    options = dict(_options(on or jax.default_backend()))
    if not optimize and _LEVEL in options:
        options[_LEVEL] = 0
    with _LOCK:
        if not _BUILDING and (folder := _cache_folder()):
            _turn_cache_on(folder)
        _BUILDING.add(threading.get_ident())
    try:
        return lowered.compile(options)
    finally:
        with _LOCK:
            _BUILDING.remove(threading.get_ident())
            if not _BUILDING:
                _UNDO.close()


@functools.cache
def _processor() -> str:
    """Names this kind of CPU. Code compiled for one can crash another that shares the disk."""
    features = platform.machine() + platform.processor()
    with contextlib.suppress(OSError):
        lines = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)
        features += "".join(lines[:1])
    return hashlib.sha256(features.encode()).hexdigest()[:12]


def make_room_for_programs(limit: Path = Path("/proc/sys/vm/max_map_count")) -> None:
    """Empties JAX's caches, if the process has used half of the memory maps that Linux allows.

    On a CPU each compiled program holds hundreds, JAX keeps those that are no longer used, and XLA
    crashes when there are no more. Programs that are still held keep working.
    """
    with contextlib.suppress(OSError, ValueError):
        if 2 * Path("/proc/self/maps").read_bytes().count(b"\n") > int(limit.read_text()):
            jax.clear_caches()
            gc.collect()


def _trim_cache(folder: Path, modified: int) -> None:
    """Deletes the least recently used programs, if `folder` has changed and the cache is too big.

    JAX's own limit stops all writing once a single entry lacks its record of use, as after a kill.
    """
    entries, room = [], MAX_CACHE_BYTES
    with contextlib.suppress(OSError):  # Another process may be trimming too.
        changed = folder.stat().st_mtime_ns != modified
        for path in folder.parent.glob("*/*-cache") if changed else ():
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def _cache_folder() -> Path | None:
    """Returns Shoal's cache folder, unless the user has set up JAX's cache or turned it off."""
    if not jax.config.values[_FOLDER] and jax.config.values["jax_enable_compilation_cache"]:
        # With no home, or a read-only one, programs are just compiled each time.
        with contextlib.suppress(OSError, RuntimeError):
            root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            (folder := root / "shoal" / _processor()).mkdir(parents=True, exist_ok=True)
            return folder if os.access(folder, os.W_OK) else None
    return None


def _configure(values: dict[str, Any]) -> None:
    for name, value in values.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX remembers the folder that it first used.


def _turn_cache_on(folder: Path) -> None:
    _UNDO.callback(_trim_cache, folder, folder.stat().st_mtime_ns)
    _UNDO.callback(_configure, {name: jax.config.values[name] for name in (_FOLDER, _MIN_SECONDS)})
    _configure({_FOLDER: str(folder), _MIN_SECONDS: _WORTH_KEEPING_SECONDS})
