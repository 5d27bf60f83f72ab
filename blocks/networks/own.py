"""Taking a user's own network in place of the built-in one, with its mistakes named."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from shoal.blocks.errors import InputError
from shoal.blocks.networks.torsos import Torso
from shoal.blocks.types import Array


def check_signature(own: Callable[..., Any], inputs: Sequence[str], output: str) -> str:
    """Raises `InputError` unless a network takes these inputs. Gives what is wanted, in words."""
    wanted = f"This agent's network must be a function ({', '.join(inputs)}) -> {output}"
    try:
        inspect.signature(own).bind(*inputs)
    except TypeError as error:
        raise InputError(f"{wanted}: {error}.") from None
    return wanted


def embedder(torso: Torso, own: Callable[..., Array] | None, *inputs: str) -> Callable[..., Array]:
    """A function from the named inputs to a vector: a user's `own` network, or else the torso.

    Args:
      torso: the built-in torso.
      own: the user's Haiku function, or None. Its output is flattened.
      *inputs: "obs", and perhaps "action".
    """
    if own is None:
        return lambda obs, action=None: torso(obs, action=action)
    wanted = check_signature(own, inputs, "one array")

    def embed(*given: Any) -> Array:
        out = own(*given)
        if not isinstance(out, jax.Array):
            raise InputError(f"{wanted}, but it gave a {type(out).__name__}.")
        return out.ravel()

    return embed
