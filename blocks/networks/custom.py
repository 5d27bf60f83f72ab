"""Checks a user's network, which replaces the built-in one, and explains any mistake in it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from shoal.blocks.errors import InputError
from shoal.blocks.networks.torsos import Torso
from shoal.blocks.types import Array


def check_signature(network: Callable[..., Any], inputs: Sequence[str], output: str) -> str:
    """Raises `InputError` unless `network` takes `inputs`. Returns the requirement in words."""
    expected = f"This agent's network must be a function ({', '.join(inputs)}) -> {output}"
    try:
        inspect.signature(network).bind(*inputs)
    except TypeError as error:
        raise InputError(f"{expected}: {error}.") from None
    return expected


def embedder(
    torso: Torso, network: Callable[..., Array] | None, *inputs: str
) -> Callable[..., Array]:
    """Selects the function that embeds an agent's inputs: the user's network, or else the torso.

    Args:
      torso: the built-in torso.
      network: the user's Haiku function, or None. Its output is flattened.
      *inputs: the names of the arguments that it must take: "obs", and optionally "action".

    Returns:
      A Haiku function from those inputs to a vector, [D].
    """
    if network is None:
        return lambda obs, action=None: torso(obs, action=action)
    expected = check_signature(network, inputs, "one array")

    def embed(*args: Any) -> Array:
        out = network(*args)
        if not isinstance(out, jax.Array):
            raise InputError(f"{expected}, but it returned a {type(out).__name__}.")
        return out if out.ndim == 1 else out.ravel()  # A copy could not be fused with its head.

    return embed
