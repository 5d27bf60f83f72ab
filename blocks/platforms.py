"""The platform that training code is written for, where the fastest form differs by platform.

Every form computes the same function and runs anywhere. `lax.platform_dependent` would choose as
a program is compiled, but it would trace each training loop once for each platform.

Examples:
  >>> from shoal.blocks import platforms
  >>> with platforms.assume("gpu"):
  ...     print(platforms.current(), platforms.is_accelerator())
  gpu True
"""

import contextlib
import os
from typing import Any

import jax

from shoal.blocks.errors import InputError

__all__ = ["assume", "current", "is_accelerator"]

_NAMES = ("cpu", "gpu", "tpu")
# It is part of jit's cache key, so a function that is traced under one value is not reused.
_ASSUMED = jax.make_user_context(os.environ.get("SHOAL_PLATFORM"))


def current() -> str:
    """Names the platform that functions are being traced for.

    Returns:
      "cpu", "gpu" or "tpu": the one given to `assume`, or else the environment variable
      `SHOAL_PLATFORM`, or else JAX's default backend.
    """
    if _ASSUMED.value and _ASSUMED.value not in _NAMES:
        raise InputError(f"The platform {_ASSUMED.value!r} is not one of {', '.join(_NAMES)}.")
    return _ASSUMED.value or jax.default_backend()


def is_accelerator(device: Any = None) -> bool:
    """Tells whether to batch all runs, and to avoid branches and loops of unknown length.

    Args:
      device: one whose platform counts in place of the default backend.

    Returns:
      Whether `current` is not a CPU.
    """
    return (device.platform if device and not _ASSUMED.value else current()) != "cpu"


def assume(platform: str) -> contextlib.AbstractContextManager[None]:
    """Traces functions as for another platform, in this thread, so that its forms can be tested.

    On a CPU, a GPU's kernels then run in Pallas's interpreter.

    Args:
      platform: "cpu", "gpu" or "tpu".

    Returns:
      A context manager.
    """
    return _ASSUMED(platform)
