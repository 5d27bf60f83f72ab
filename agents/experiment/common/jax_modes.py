"""JAX's process-wide options that change a program's numbers.

Another generator changes a seed's random numbers, and x64 changes dtypes. So these options are
saved with runs, searches and policies, and applied again whenever one of those is used.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from shoal.blocks.errors import InputError

# Each option, with the context manager that sets it for one thread, if JAX has a public one.
_OPTIONS: dict[str, Any] = {
    "jax_enable_x64": jax.enable_x64,
    "jax_default_prng_impl": jax.default_prng_impl,
    "jax_threefry_partitionable": jax.threefry_partitionable,
    "jax_default_matmul_precision": jax.default_matmul_precision,
    "jax_random_seed_offset": None,
    "jax_high_dynamic_range_gumbel": None,
}


def current() -> dict[str, Any]:
    """Returns the value of each option in this thread, as plain data."""
    return {name: getattr(jax.config, name) for name in _OPTIONS}


@contextlib.contextmanager
def using(modes: Mapping[str, Any], all_threads: bool = False) -> Iterator[None]:
    """Applies saved options within a block, and then restores the caller's.

    Args:
      modes: what `current` returned. Options that it lacks are left as they are.
      all_threads: whether they also apply to other threads, such as those that step simulators.
    """
    with contextlib.ExitStack() as stack:
        for name, value in modes.items():
            if name not in _OPTIONS:
                raise InputError(f"The saved JAX option {name!r} is unknown. Is the file damaged?")
            for_thread, here = _OPTIONS[name], getattr(jax.config, name)
            shared = for_thread.get_global() if for_thread is not None else here
            try:
                if value != shared and (all_threads or for_thread is None):
                    jax.config.update(name, value)
                    stack.callback(jax.config.update, name, shared)
                if value != here and for_thread is not None:
                    stack.enter_context(for_thread(value))
            except (TypeError, ValueError) as error:
                raise InputError(f"The saved {name} = {value!r} is refused: {error}") from None
        yield
