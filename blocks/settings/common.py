"""The settings that mean the same in every agent that has them."""

import dataclasses
import math
from typing import Any, TypeVar

from shoal.blocks import schedules, spaces
from shoal.blocks.networks import chains, products, torsos
from shoal.blocks.settings.fields import Only, setting, when

T = TypeVar("T")

NETWORK_SETTINGS = (
    "network",
    "hidden_sizes",
    "conv_channels",
    "conv_scale",
    "embedding_size",
    "num_blocks",
    "num_heads",
    "activation",
    "layer_norm",
    "critic_layer_norm",
    "critic_hidden_sizes",
    "critic_dropout",
    "batch_renorm",
    "renorm_warmup",
    "shared_torso",
)
"""The settings of the built-in network, which have no effect when a user passes their own."""

OPTIMIZER_SETTINGS = ("optimizer_name", "optimizer_epsilon", "adam_b1", "weight_decay")
"""The same for the built-in optimiser."""

_CONTINUOUS = Only("continuous actions", lambda _, spec: spaces.is_continuous(spec))
_NOT_SIMBA = Only(
    "a network other than simba or simba_v2",
    lambda config, _: not getattr(config, "network", "").startswith("simba"),
    ("network",),
)


def _with_torso(*kinds: str) -> Only:
    return Only(
        f"network={' or '.join(kinds)}",
        lambda config, spec: torsos.torso_kind(spec, config.network) in kinds,
        ("network",),
    )


_ATOMS, _MUNCHAUSEN = when("head", "categorical"), when("munchausen", True)
_PRIORITIZED = when("prioritized", True)
_FRACTION = {"at_least": 0, "at_most": 1}

_SHARED: dict[str, tuple[str, dict[str, Any]]] = {
    # Optimisation.
    "learning_rate": ("The optimiser's initial learning rate.", {"at_least": 0}),
    "learning_rate_schedule": (
        "How the learning rate decays over training.",
        {"choices": tuple(schedules.DECAYS)},
    ),
    "max_grad_norm": (
        "Gradients are clipped to this global norm; inf turns clipping off.",
        {"above": 0, "at_most": math.inf},
    ),
    "optimizer_name": (
        "The optimiser: Adam, or DQN's centred RMSProp.",
        {"choices": ("adam", "rmsprop")},
    ),
    "optimizer_epsilon": ("The epsilon in the optimiser's denominator.", {"above": 0}),
    "weight_decay": ("AdamW's decoupled weight decay.", {"at_least": 0}),
    "discount": ("The discount factor, gamma.", _FRACTION),
    "gae_lambda": ("The lambda of generalised advantage estimation (GAE).", _FRACTION),
    "td_lambda": ("The lambda of the TD(lambda) value targets.", _FRACTION),
    "entropy_cost": ("The coefficient of the entropy bonus.", {"at_least": 0}),
    "value_cost": ("The coefficient of the value loss.", {"at_least": 0}),
    "normalize_observations": (
        "Standardise features by their running mean and variance, except flags, labels and pixels.",
        {},
    ),
    "normalize_returns": ("Scale rewards by the running root mean square of returns.", {}),
    "normalize_rewards": (
        "Scale rewards down if their root mean square is above 1, or up if all are below 1.",
        {},
    ),
    # Rollouts and minibatches.
    "num_envs": ("The number of parallel environments in each run.", {"at_least": 1}),
    "unroll_length": ("The rollout length: steps per environment per iteration.", {"at_least": 1}),
    "num_epochs": ("The number of passes over each rollout.", {"at_least": 1}),
    "num_minibatches": ("The number of minibatches in each epoch.", {"at_least": 1}),
    "self_play": (
        "Learn by playing both sides, instead of against the env's opponent.",
        {"only": Only("a game of two players", lambda _, spec: spec.num_players == 2)},
    ),
    # Replay and targets.
    "batch_size": ("The number of transitions in each gradient step.", {"at_least": 1}),
    "num_updates": ("The number of gradient steps in each iteration.", {"at_least": 1}),
    "replay_capacity": ("The size of the replay buffer, in transitions.", {"at_least": 1}),
    "warmup_steps": ("Steps of random actions before learning starts.", {"at_least": 0}),
    "prioritized": ("Use prioritised experience replay (PER).", {}),
    "priority_exponent": (
        "PER's alpha: priorities are errors raised to this power.",
        {"at_least": 0, "only": _PRIORITIZED},
    ),
    "importance_exponent": (
        "PER's initial beta, the exponent of the importance weights. It rises linearly to 1.",
        {**_FRACTION, "only": _PRIORITIZED},
    ),
    "n_step": ("The n of n-step returns: rewards summed before bootstrapping.", {"at_least": 1}),
    "num_critics": ("The number of critics. Targets use their minimum.", {"at_least": 1}),
    "actor_value": (
        "What the actor climbs: the lowest critic, their mean, or the first.",
        {"choices": ("min", "mean", "first")},
    ),
    "policy_delay": ("Critic updates per actor and target update.", {"at_least": 1}),
    "target_noise": (
        "The standard deviation of target policy smoothing's noise, in half action ranges.",
        {"at_least": 0},
    ),
    "target_noise_clip": ("The smoothing noise is clipped to this size.", {"at_least": 0}),
    "double_q": ("Use double Q-learning: the online network selects the next action.", {}),
    "target_update": (
        "How the target network is updated: by periodic copies, or by Polyak averaging.",
        {"choices": ("hard", "polyak")},
    ),
    "target_period": ("Environment steps between copies to the target network.", {"at_least": 1}),
    "polyak_rate": (
        "Polyak averaging's tau: how far each update moves the target network to the online one.",
        {"above": 0, "at_most": 1},
    ),
    "munchausen": ("Use Munchausen RL: soft targets, with the log-policy added to rewards.", {}),
    "munchausen_temperature": (
        "Munchausen's tau, the temperature of the softmax policy.",
        {"above": 0, "only": _MUNCHAUSEN},
    ),
    "munchausen_scale": (
        "Munchausen's alpha, the coefficient of the log-policy.",
        {**_FRACTION, "only": _MUNCHAUSEN},
    ),
    "munchausen_clip": (
        "The log-policy times the temperature is clipped from below at minus this value.",
        {"at_least": 0, "only": _MUNCHAUSEN},
    ),
    # Trust regions and searches.
    "weights_kl": (
        "The E-step's bound on the KL of the improved policy, which sets its temperature.",
        {"above": 0},
    ),
    "num_samples": (
        "How many actions the E-step samples in each state.",
        {"at_least": 2, "only": _CONTINUOUS},
    ),
    "policy_kl": (
        "The M-step's bound on the policy's KL; for a Gaussian, its mean's.",
        {"above": 0},
    ),
    "std_kl": (
        "The same bound for a Gaussian's standard deviation.",
        {"above": 0, "only": _CONTINUOUS},
    ),
    "dual_rate": (
        "The most that a Lagrange multiplier's logarithm moves in an update.",
        {"at_least": 0},
    ),
    "num_simulations": ("The number of simulations in each search.", {"at_least": 1}),
    "num_candidates": (
        "The most root actions that a search considers, and how many continuous ones it samples.",
        {"at_least": 1},
    ),
    "prior_temperature": (
        "Divides the prior's logits in the search. Above 1, it keeps the prior from collapsing.",
        {"above": 0, "only": Only("discrete actions", lambda _, s: not spaces.is_continuous(s))},
    ),
    "value_weight": ("The weight of search values against the prior.", {"above": 0}),
    # Exploration.
    "learn_temperature": ("Tune the temperature to reach a target entropy.", {}),
    "temperature": ("The initial entropy coefficient, alpha.", {"above": 0}),
    "target_entropy": (
        "The target entropy per dimension of actions scaled to [-1, 1]; uniform would be 0.69.",
        {"at_most": 0.68},
    ),
    "epsilon_start": ("The initial epsilon of epsilon-greedy exploration.", _FRACTION),
    "epsilon_end": ("The final epsilon of epsilon-greedy exploration.", _FRACTION),
    "epsilon_fraction": ("The fraction of training over which epsilon decays.", {"above": 0}),
    "max_repeat": (
        "A random action is taken n times in a row with probability 1 / n, up to this many.",
        {"at_least": 1, "at_most": 10_000},
    ),
    "noisy": ("Explore with noisy networks instead of epsilon-greedy actions.", {}),
    "noise_scale": (
        "Sigma_0, the initial scale of noisy layers' noise.",
        {"above": 0, "only": when("noisy", True)},
    ),
    "squash_actions": (
        "Bound actions with tanh instead of clipping them.",
        {"only": Only("bounded continuous actions", lambda _, spec: spaces.is_bounded_box(spec))},
    ),
    "initial_std": (
        "The policy's initial standard deviation, as a fraction of half the action range.",
        {"above": 0, "only": _CONTINUOUS},
    ),
    # Torsos.
    "network": (
        "The torso. auto picks set or grid if the env declares one, nature for pixels of 64x64 or "
        "more, cnn for other images of 8x8 or more, and mlp otherwise. shortest_paths is grid with "
        "a planner. simba and simba_v2 have a residual block in place of each hidden layer.",
        {
            "choices": (
                "auto",
                "mlp",
                "cnn",
                "nature",
                "data_efficient",
                "resnet",
                "grid",
                "shortest_paths",
                "set",
                "simba",
                "simba_v2",
            )
        },
    ),
    "hidden_sizes": ("The widths of the dense hidden layers.", {"at_least": 1}),
    "critic_hidden_sizes": (
        "The widths of the critics' hidden layers, if they are not hidden_sizes.",
        {"at_least": 1},
    ),
    "conv_channels": (
        "The channels of each 3x3 convolution.",
        {"at_least": 1, "only": _with_torso("cnn")},
    ),
    "conv_scale": (
        "Multiplies the number of channels of every convolution.",
        {"above": 0, "only": _with_torso("nature", "data_efficient", "resnet")},
    ),
    "embedding_size": (
        "The width of each cell's or item's embedding.",
        {"at_least": 1, "only": _with_torso("grid", "shortest_paths", "set")},
    ),
    "num_blocks": (
        "The number of residual blocks over the cells or items.",
        {"at_least": 0, "only": _with_torso("grid", "shortest_paths", "set")},
    ),
    "num_heads": (
        "The number of self-attention heads. With 0, each item sees only the mean of all items.",
        {"at_least": 0, "only": _with_torso("set")},
    ),
    "activation": ("The hidden layers' activation.", {"choices": tuple(chains.ACTIVATIONS)}),
    "layer_norm": ("Apply layer normalisation before each activation.", {"only": _NOT_SIMBA}),
    "critic_layer_norm": ("Apply layer normalisation in the critics alone.", {"only": _NOT_SIMBA}),
    "precision": (
        "The operands of dense layers and convolutions. Weights and sums are float32 either way.",
        {"choices": products.PRECISIONS},
    ),
    "shared_torso": (
        "Use one torso for both the policy and the value function.",
        {"only": Only("an env with no critic_only features", lambda _, spec: not spec.critic_only)},
    ),
    "memory": (
        "The recurrent core after the torso: an RNN, a transformer or a state space model.",
        {"choices": ("none", "gru", "lstm", "gtrxl", "s5")},
    ),
    "memory_size": (
        "The number of hidden units of the recurrent core.",
        {"at_least": 1, "only": when("memory", "gru", "lstm", "gtrxl", "s5")},
    ),
    "memory_layers": (
        "The number of layers of the recurrent core.",
        {"at_least": 1, "only": when("memory", "gtrxl", "s5")},
    ),
    "memory_window": (
        "How many earlier steps each layer attends to.",
        {"at_least": 1, "only": when("memory", "gtrxl")},
    ),
    # Heads of Q-networks.
    "dueling": ("Use a dueling head, which predicts a value and advantages separately.", {}),
    "head": (
        "What the network predicts: the mean return, or its distribution as in C51, QR-DQN or IQN.",
        {"choices": ("mean", "categorical", "quantile", "implicit")},
    ),
    "num_atoms": ("The number of atoms in C51's support.", {"at_least": 2, "only": _ATOMS}),
    "min_value": (
        "V_min, the lowest return in the support; -inf adapts it to the returns seen.",
        {"at_least": -math.inf, "only": _ATOMS},
    ),
    "max_value": (
        "V_max, the highest return in the support; inf adapts it to the returns seen.",
        {"at_most": math.inf, "only": _ATOMS},
    ),
    "num_quantiles": (
        "The number of quantiles in each prediction.",
        {"at_least": 1, "only": when("head", "quantile", "implicit")},
    ),
    "huber_delta": (
        "The TD error at which the Huber loss turns linear.",
        {"above": 0, "only": when("head", "mean")},
    ),
    "quantile_delta": (
        "Kappa: the error at which the quantile Huber loss turns linear.",
        {"above": 0, "only": when("head", "quantile", "implicit")},
    ),
}


def shared(name: str, default: T, only: Only | None = None) -> T:
    """Declares a field for a standard setting, with its standard help text and valid range.

    Args:
      name: the setting's name, such as "learning_rate".
      default: this agent's default.
      only: the condition under which the setting has an effect, if not the standard one.

    Returns:
      A dataclass field.
    """
    help, rules = _SHARED[name]
    return setting(default, help, **(rules | {"only": only} if only else rules))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TorsoConfig:
    """The settings of the built-in torso, as a base class for an agent's `Config`.

    `networks.Torso.of` builds the torso from them. To change a default, declare the field again.

    Examples:
      >>> @dataclasses.dataclass(frozen=True, kw_only=True)
      ... class Config(TorsoConfig):
      ...     activation: str = shared("activation", "tanh")
      >>> config = Config(hidden_sizes=(32,))
      >>> config.network, config.hidden_sizes, config.activation
      ('auto', (32,), 'tanh')
    """

    network: str = shared("network", "auto")
    hidden_sizes: tuple[int, ...] = shared("hidden_sizes", (64, 64))
    conv_channels: tuple[int, ...] = shared("conv_channels", (16,))
    conv_scale: float = shared("conv_scale", 1.0)
    embedding_size: int = shared("embedding_size", 32)
    num_blocks: int = shared("num_blocks", 2)
    num_heads: int = shared("num_heads", 0)
    activation: str = shared("activation", "relu")
