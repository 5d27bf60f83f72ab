"""Checks a user's network, which replaces the built-in one, and explains any mistake in it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from shoal.blocks.errors import InputError
from shoal.blocks.networks import flax_modules, modes
from shoal.blocks.networks.torsos import Torso
from shoal.blocks.types import Array

# The value that each has in training mode.
_MODE_ARGUMENTS = {"is_training": True, "train": True, "training": True, "deterministic": False}


def checked(network: Any, inputs: Sequence[str], output: str) -> tuple[Callable[..., Any], str]:
    """Returns a user's network as a Haiku function of `inputs`, and the requirement in words.

    Raises `InputError` unless it takes those. It is also passed the mode, if it has an argument
    for that.
    """
    function, signed = flax_modules.to_haiku(network)
    expected = f"This agent's network must be a function ({', '.join(inputs)}) -> {output}"
    try:
        signature = inspect.signature(signed)
        # A Haiku function that has a default for the mode has chosen it.
        flags = [
            name
            for name, argument in signature.parameters.items()
            if name in _MODE_ARGUMENTS
            and (function is not network or argument.default is argument.empty)
        ]
        signature.bind(*inputs, **dict.fromkeys(flags))
    except TypeError as error:
        raise InputError(f"{expected}: {error}.") from None
    return lambda *args: function(
        *args, **{name: modes.is_training() == _MODE_ARGUMENTS[name] for name in flags}
    ), expected


def embedder(
    torso: Torso, network: Callable[..., Array] | None, *inputs: str, **regularization: Any
) -> Callable[..., Array]:
    """Selects the function that embeds an agent's inputs: the user's network, or else the torso.

    Args:
      torso: the built-in torso.
      network: the user's Haiku function or Flax module, or None. Its output is flattened.
      *inputs: the names of the arguments that it must take: "obs", and optionally "action".
      **regularization: any keywords of `regularized_mlp`, for the built-in torso.

    Returns:
      A Haiku function from those inputs to a vector, [D].
    """
    if network is None:
        return lambda obs, action=None: torso(obs, action=action, **regularization)
    function, expected = checked(network, inputs, "one array")

    def embed(*args: Any) -> Array:
        out = function(*args)
        if not isinstance(out, jax.Array):
            raise InputError(f"{expected}, but it returned a {type(out).__name__}.")
        return out if out.ndim == 1 else out.ravel()  # A copy could not be fused with its head.

    return embed
