"""The settings that a torso or a core reads from an agent's `Config`, as structural types."""

import dataclasses
import difflib
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from shoal.blocks.errors import InputError


@runtime_checkable
class DenseSettings(Protocol):
    """A `Config` that sets the widths of a torso's dense layers. `Torso.of` needs at least this."""

    @property
    def hidden_sizes(self) -> Sequence[int]: ...


@runtime_checkable
class TorsoSettings(DenseSettings, Protocol):
    """A `Config` that describes a whole torso. Any subclass of `settings.TorsoConfig` is one."""

    @property
    def network(self) -> str: ...
    @property
    def conv_channels(self) -> Sequence[int]: ...
    @property
    def conv_scale(self) -> float: ...
    @property
    def embedding_size(self) -> int: ...
    @property
    def num_blocks(self) -> int: ...
    @property
    def num_heads(self) -> int: ...
    @property
    def activation(self) -> str: ...


@runtime_checkable
class LayerNormSettings(Protocol):
    """A `Config` that offers layer normalisation."""

    @property
    def layer_norm(self) -> bool: ...


class MemorySettings(Protocol):
    """A `Config` that offers memory. `core_of` says what the larger cores need besides."""

    @property
    def memory(self) -> str: ...
    @property
    def memory_size(self) -> int: ...


def check_nothing_ignored(config: object, unread: Sequence[str]) -> None:
    """Raises `InputError` if `config` has a field whose name is, or resembles, one in `unread`."""
    for field in dataclasses.fields(config) if dataclasses.is_dataclass(config) else ():
        for name in difflib.get_close_matches(field.name, unread, n=1, cutoff=0.85):
            advice = (
                "Derive the Config from settings.TorsoConfig"
                if name == field.name
                else f"Rename it to {name!r}"
            )
            raise InputError(
                f"The torso would ignore the setting {field.name!r}. {advice}, or pass values "
                f"yourself, as in networks.Torso(spec, {name}=config.{field.name})."
            )
