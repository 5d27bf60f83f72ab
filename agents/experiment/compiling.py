"""Compiling a traced program: XLA's options, and the cache on the disk."""

import contextlib
import functools
import gc
import hashlib
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

# XLA uses half of AVX-512's width unless it is told otherwise. Above level 1, compiling takes
# longer, and the benchmarks' programs are no faster.
_LEVEL = "xla_backend_optimization_level"
_ON_CPU: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512, _LEVEL: 1}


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
    return lowered.compile(options)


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


def use_cache() -> None:
    """Keeps compiled programs on disk, unless the user has set JAX's cache up or turned it off."""
    values = jax.config.values
    if values["jax_compilation_cache_dir"] or not values["jax_enable_compilation_cache"]:
        return
    # With no home, or a read-only one, programs are just compiled each time.
    with contextlib.suppress(OSError, RuntimeError):
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = root / "shoal" / _processor()
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
            # JAX remembers whether it had a cache at its first compilation.
            compilation_cache.reset_cache()
