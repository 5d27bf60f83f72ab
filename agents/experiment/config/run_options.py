"""The options of training. To add one, declare it here and read it from `plan.options`."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from shoal.agents.experiment.common import parsing, system
from shoal.agents.experiment.config import inputs
from shoal.agents.experiment.config.options import UNSET, Effect, Options, choice, count, option
from shoal.blocks.errors import InputError
from shoal.envs import episode_metrics

MAX_RUNS = 100_000
MAX_SEED = 2**32 - 1
LABELS = ("algorithm", "task")


def _device_numbers(name: str, raw: Any) -> tuple[int, ...]:
    items = raw.split(",") if isinstance(raw, str) else raw if isinstance(raw, Iterable) else [raw]
    numbers = tuple(parsing.count(name, item, 0, system.MAX_DEVICES - 1) for item in items)
    if not numbers or len(set(numbers)) < len(numbers):
        raise InputError(f"{name} must list the numbers of some devices, each once, such as 0,1.")
    return numbers


def _label(name: str, raw: Any) -> str:
    if not (isinstance(raw, str) and raw.strip()):
        raise InputError(f"{name} must be a name for reports to show, not {raw!r}.")
    return raw


def _project(name: str, raw: Any) -> str | None:
    if not (isinstance(raw, str) and re.fullmatch(r"([\w.-]+/)?[^/\\#?%:,]{1,128}", raw)):
        raise InputError(f"{name} must be a project's name, or ENTITY/PROJECT, and not {raw!r}.")
    return None if raw == "none" else raw


def _metrics(name: str, raw: Any) -> str | None:
    parsing.check_choice(name, raw, ("all", "basic"))
    return None if raw == "all" else raw


def _episode_metrics(name: str, raw: Any) -> str | None:
    return None if raw == "none" else ",".join(episode_metrics.parse(raw)) or None


_UNSTORED: dict[str, Any] = {"default": None, "stored": False}
_DEVICES: dict[str, Any] = _UNSTORED | {"effect": Effect.RESOURCES, "resumable": True}
_LABEL: dict[str, Any] = {"default": None, "parse": _label, "resumable": True, "former": None}


# fmt: off
@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """The options of `train` and `shoal-train`, checked and typed.

    The flags, the help, the manifest, the checks on resuming and the pooling of runs in reports
    all follow from these declarations. `RunOptions.describe()` lists them.
    """

    agent: Any = option(
        "A built-in agent, or import:MODULE for your own. From Python, also anything that has "
        "Config, Hypers and make.", "NAME", Effect.LEARNING)
    env: Any = option(
        "SUITE:ID, for gymnax, jumanji, brax, toy, playground, craftax, xminigrid, navix, pgx, "
        "envpool or gymnasium; a bare id of the first four; or "
        "import:MODULE.FACTORY. From Python, also an env or a factory.", "NAME", Effect.TASK)
    steps: int = count(
        "Environment steps for each run, rounded down to whole iterations. Offline, gradient "
        "steps.",
        Effect.LEARNING, UNSET, low=1, resumable=True)
    seeds: int = count("How many seeds each configuration gets.", Effect.SAMPLING, 1, 1, MAX_RUNS)
    first_seed: int = count("The first of those seeds.", Effect.SAMPLING, 0)
    settings: Mapping[str, Any] | None = option(
        "A setting of the agent, or env.NAME of the env, for all runs.",
        "NAME=VALUE", Effect.LEARNING, repeated_flag="set", **_UNSTORED)
    sweep: Mapping[str, Iterable[Any]] | None = option(
        "Values of a setting to try. Several sweeps form a grid.",
        "NAME=V1,V2", Effect.LEARNING, repeated_flag="sweep", **_UNSTORED)
    configs: Any = option(
        "A CSV file with a configuration in each row, and settings as columns. From Python, also "
        "a DataFrame or a list of dicts.", "TABLE", Effect.LEARNING, **_UNSTORED)
    preset: str = choice(
        "auto starts from the tuned settings for this agent and env, if there are any. 100k "
        "makes rainbow on Atari data-efficient Rainbow. paper and gtrxl are published settings, "
        "where --list=presets shows them.", Effect.LEARNING,
        "auto", "none", "100k", "paper", "gtrxl")
    network: Callable[..., Any] | None = option(
        "Your own Haiku network, for the agent's make.", None, Effect.LEARNING, **_UNSTORED)
    optimizer: Callable[..., Any] | None = option(
        "Your own function from a learning rate to an optax optimiser, for the agent's make.",
        None, Effect.LEARNING, **_UNSTORED)
    init_from: str | None = option(
        "A run directory, or a policy's .safetensors file, to start each run from. With several "
        "seeds there, each run starts from its own. DIR#3 names run 3. From Python, also Runs or "
        "a Run.", "PATH", Effect.LEARNING, None, parse=inputs.parents, former=None)
    dataset: Sequence[str] | None = option(
        "What an offline agent learns from, or what fills an online agent's replay at first: .npz "
        "files or minari:ID, with commas between them. From Python, also a dict of arrays.",
        "FILE,...", Effect.LEARNING, None, parse=inputs.dataset, resumable=True, former=None)
    stop_return: float | None = option(
        "Ends each run at its first evaluation with at least this mean return. Needs eval_every.",
        "X", Effect.LEARNING, None, parse=parsing.number, former=None)
    patience: int | None = count(
        "Ends each run after this many evaluations in a row that do not beat its best. Needs "
        "eval_every.", Effect.LEARNING, None, low=1, former=None)
    max_time: float | None = option(
        "Stops with a checkpoint after this long, such as 30m or 2h. It can be resumed.",
        "TIME", Effect.RESOURCES, parse=parsing.seconds, resumable=True, **_UNSTORED)
    metrics: str | None = option(
        "basic leaves the built-in agents' grad_norm, learning_rate, clip_fraction and "
        "explained_variance out of train.csv. By default, all.", "all|basic", Effect.OUTPUT, None,
        parse=_metrics, former="basic")
    episode_metrics: str | None = option(
        "Numbers to report for each episode, from the env's info, Brax's metrics or Jumanji's "
        "extras. A name stands for its last value, unless :sum, :mean, :max or :min follows it.",
        "NAME,NAME:sum", Effect.OUTPUT, None, parse=_episode_metrics, evaluation=True, former=None)
    log_every: int | None = count(
        "Steps between rows of train.csv. By default a run has about 100 rows, and with 0 it has "
        "one.", Effect.OUTPUT, None)
    eval_every: int = count(
        "Steps between snapshots of the policies, from step 0 on, each of which is evaluated. "
        "There is always one at the end.", Effect.OUTPUT, 0)
    eval_when: str = choice(
        "Whether snapshots are evaluated during training or after it.",
        Effect.OUTPUT, "during", "after")
    eval_episodes: int = count(
        "Episodes in each evaluation. 0 turns evaluation off.",
        Effect.SAMPLING, 128, high=10**7, evaluation=True)
    eval_seed: int = count(
        "The seed of the evaluation episodes, which are the same for all runs and snapshots.",
        Effect.SAMPLING, 0, high=MAX_SEED, evaluation=True)
    eval_actions: str = choice(
        "Whether evaluated policies act greedily, or sample as in training.",
        Effect.SCORING, "greedy", "sampled", evaluation=True)
    eval_epsilon: float = option(
        "The chance that an evaluated policy takes a random action, as in the Atari papers.",
        "X", Effect.SCORING, 0.0, parse=functools.partial(parsing.number, at_least=0, at_most=1),
        evaluation=True, former=0.0)
    eval_max_steps: int = count(
        "Cuts evaluation episodes short. 0 leaves them the task's own length.",
        Effect.SCORING, 0, high=2**31 - 1, evaluation=True)
    checkpoint_every: int | None = count(
        "Steps between checkpoints. By default there is one every five minutes. With 0 there is "
        "one only on SIGINT or SIGTERM, and none is kept at the end.",
        Effect.OUTPUT, None, resumable=True)
    tensorboard: bool = option(
        "Writes live logs to the folder tensorboard. Needs that extra.",
        "", Effect.OUTPUT, False, parse=lambda name, raw: bool(raw), resumable=True)
    wandb: str | None = option(
        "Sends live logs to this project of Weights & Biases, which may be ENTITY/PROJECT. Needs "
        "that extra.", "PROJECT", Effect.OUTPUT, None, parse=_project, resumable=True, former=None)
    algorithm: str | None = option(
        "The name that reports give these runs, in place of the agent's.",
        "NAME", Effect.OUTPUT, **_LABEL)
    task: str | None = option(
        "The name that reports give the env.", "NAME", Effect.OUTPUT, **_LABEL)
    memory_limit: int | None = option(
        "What the runs may take over all devices, such as 4GiB. Those that do not fit together "
        "train in waves. By default, 80% of what is free.",
        "SIZE", Effect.RESOURCES, None, parse=parsing.size, resumable=True)
    devices: int | None = count(
        "How many devices to use. By default every accelerator, or one for each CPU core.",
        low=1, high=system.MAX_DEVICES, **_DEVICES)
    split: str = choice(
        "Whether each device gets runs of its own, or a share of every run's data.",
        Effect.SAMPLING, "runs", "data")
    loop: str = choice(
        "For a simulator, pipelined collects a rollout while it learns from the one before, and "
        "so acts with the weights of one update ago.", Effect.LEARNING, "synchronous", "pipelined")
    replay: str = choice(
        "For a simulator, host keeps replay in the host's memory, and samples each iteration's "
        "batches during the one before.", Effect.LEARNING, "device", "host", former="device")
    env_workers: int = count(
        "For a simulator that is slow to step, how many worker processes share its copies.",
        Effect.RESOURCES, 0, high=1024, stored=False, resumable=True, evaluation=True)
    learner_devices: tuple[int, ...] | None = option(
        "The numbers of the devices that learn, in place of devices.",
        "I,J", parse=_device_numbers, **_DEVICES)
    actor_devices: tuple[int, ...] | None = option(
        "For a simulator, the numbers of the devices that act, each with a thread of its own.",
        "I,J", parse=_device_numbers, **_DEVICES)
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        parsing.count("first_seed", self.first_seed, 0, MAX_SEED + 1 - self.seeds)
        if self.devices and self.learner_devices:
            raise InputError("devices and learner_devices both say which devices learn. Give one.")
        evaluates = self.eval_every and self.eval_episodes and self.eval_when == "during"
        for name in ("stop_return", "patience"):
            if getattr(self, name) is not None and not evaluates:
                raise InputError(
                    f"{name} needs evaluations during training. Give eval_every, with "
                    "eval_episodes above 0 and eval_when=during."
                )

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any], **changes: Any) -> Self:
        """Reads the options that an experiment was trained with.

        Args:
          manifest: its manifest, such as `Runs.manifest`.
          **changes: options to replace. Those that are None are ignored.

        Returns:
          The options. Those that a manifest does not hold by name have their defaults.
        """
        stored = {name: manifest[name] for name in cls.names(stored=True) if name in manifest}
        return cls(**stored | {name: v for name, v in changes.items() if v is not None})
