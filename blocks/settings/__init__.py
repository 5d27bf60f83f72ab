"""Declares an agent's settings.

A `Config` is a frozen dataclass of the settings that fix a shape, a loop length or a Python branch.
`Hypers` is a pytree of traced float32 values, most often scalars. Each field states its meaning and
range once, with `setting` or `shared`. Parsing, validation, `--help` and the manual's tables all
derive from that.
"""

from shoal.blocks.settings.common import TorsoConfig, shared
from shoal.blocks.settings.fields import Only, Setting, check, describe, hypers, setting, when

__all__ = [
    "Only",
    "Setting",
    "TorsoConfig",
    "check",
    "describe",
    "hypers",
    "setting",
    "shared",
    "when",
]
