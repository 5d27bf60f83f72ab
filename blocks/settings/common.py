"""The settings that mean the same in every agent."""

import math
from typing import Any, TypeVar

from shoal.blocks import schedules, spaces
from shoal.blocks.networks import torsos
from shoal.blocks.settings.fields import Only, setting, when

T = TypeVar("T")

OF_NETWORK = (
    "network",
    "hidden_sizes",
    "conv_channels",
    "conv_scale",
    "embedding_size",
    "num_blocks",
    "num_heads",
    "activation",
    "layer_norm",
    "shared_torso",
)
"""The settings that describe the built-in network, and so go unused beside a user's own."""

_CONTINUOUS = Only("continuous actions", lambda _, spec: spaces.is_continuous(spec))


def _with_torso(*kinds: str) -> Only:
    return Only(
        f"network={' or '.join(kinds)}",
        lambda config, spec: torsos.torso_kind(spec, config.network) in kinds,
        ("network",),
    )


_SHARED: dict[str, tuple[str, dict[str, Any]]] = {
    "learning_rate": ("The optimiser's step size, before its schedule.", {"at_least": 0}),
    "discount": ("Gamma: the worth of a reward one step later.", {"at_least": 0, "at_most": 1}),
    "max_grad_norm": (
        "Gradients are scaled down to this global norm; inf turns that off.",
        {"above": 0, "at_most": math.inf},
    ),
    "entropy_cost": ("The weight of the entropy bonus.", {"at_least": 0}),
    "value_cost": ("The weight of the value loss.", {"at_least": 0}),
    "squash_actions": ("Bound actions by tanh, not clipping.", {"only": _CONTINUOUS}),
    "initial_std": (
        "The first action noise, as a share of half the range.",
        {"above": 0, "only": _CONTINUOUS},
    ),
    "num_envs": ("Environments that each run steps together.", {"at_least": 1}),
    "unroll_length": ("Steps of each environment in an iteration.", {"at_least": 1}),
    "num_epochs": ("Passes over each iteration's data.", {"at_least": 1}),
    "num_minibatches": ("Gradient steps in each pass.", {"at_least": 1}),
    "batch_size": ("Transitions in each gradient step.", {"at_least": 1}),
    "num_updates": ("Gradient steps in each iteration.", {"at_least": 1}),
    "replay_capacity": ("The most transitions that replay keeps.", {"at_least": 1}),
    "warmup_steps": ("Steps of random actions before learning starts.", {"at_least": 0}),
    "n_step": ("Steps of reward in a target, before it bootstraps.", {"at_least": 1}),
    "num_critics": ("How many critics there are; targets use the lowest.", {"at_least": 1}),
    "polyak_rate": (
        "How far the target network moves toward the online one in each update.",
        {"above": 0, "at_most": 1},
    ),
    "epsilon_start": ("The chance of a random action at first.", {"at_least": 0, "at_most": 1}),
    "epsilon_end": (
        "The chance of a random action once it has fallen.",
        {"at_least": 0, "at_most": 1},
    ),
    "epsilon_fraction": ("The share of the budget over which epsilon falls.", {"above": 0}),
    "learning_rate_schedule": (
        "How the learning rate falls over the budget.",
        {"choices": tuple(schedules.DECAYS)},
    ),
    "network": (
        "The torso. auto is set or grid where the env declares one, nature for pixels of 64x64 or "
        "more, cnn for other images of 8x8 or more, and mlp otherwise.",
        {"choices": ("auto", "mlp", "cnn", "nature", "resnet", "grid", "set")},
    ),
    "hidden_sizes": ("Widths of the dense layers.", {"at_least": 1}),
    "conv_channels": (
        "Channels of the 3x3 convolutions.",
        {"at_least": 1, "only": _with_torso("cnn")},
    ),
    "conv_scale": (
        "Multiplies the convolutions' channels.",
        {"above": 0, "only": _with_torso("nature", "resnet")},
    ),
    "embedding_size": (
        "The width of each cell's or item's embedding.",
        {"at_least": 1, "only": _with_torso("grid", "set")},
    ),
    "num_blocks": (
        "Residual blocks over the cells or items.",
        {"at_least": 0, "only": _with_torso("grid", "set")},
    ),
    "num_heads": (
        "Heads of attention among the items; with 0 they see only their mean.",
        {"at_least": 0, "only": _with_torso("set")},
    ),
    "memory": ("The recurrent core after the torso.", {"choices": ("none", "gru", "lstm")}),
    "memory_size": (
        "The width of that core.",
        {"at_least": 1, "only": when("memory", "gru", "lstm")},
    ),
    "double_q": ("The online network picks the target's action.", {}),
    "dueling": ("Predict a value and advantages apart.", {}),
    "prioritized": ("Replay experience by the size of its errors.", {}),
    "target_period": ("Steps between copies to the target network.", {"at_least": 1}),
    "priority_exponent": (
        "Priorities are errors to this power.",
        {"at_least": 0, "only": when("prioritized", True)},
    ),
    "importance_exponent": (
        "How far the priorities' bias is undone at first; it rises to 1.",
        {"at_least": 0, "at_most": 1, "only": when("prioritized", True)},
    ),
    "activation": ("The hidden layers' non-linearity.", {"choices": tuple(torsos.ACTIVATIONS)}),
    "layer_norm": ("Whether each hidden layer is normalised before its activation.", {}),
    "shared_torso": ("Whether the policy and the value share one torso.", {}),
    "normalize_observations": (
        "Standardise features, but not flags, labels or pixels, by their running moments.",
        {},
    ),
    "normalize_returns": ("Learn from rewards scaled by the running size of returns.", {}),
}


def shared(name: str, default: T, only: Only | None = None) -> T:
    """The field for a setting that agents have in common, with this agent's default."""
    help, rules = _SHARED[name]
    return setting(default, help, **(rules | {"only": only} if only else rules))
