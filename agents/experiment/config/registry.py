"""From an agent's name, or a user's module, to a learning rule."""

import contextlib
import dataclasses
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from shoal.blocks import offline, rollout, settings
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.types import Agent, Env, EnvSpec, HostEnv
from shoal.envs import imports


class BuiltIn(NamedTuple):
    """A module of `shoal.agents`. An agent of another name starts from its `Config` called NAME,
    and from any `Hypers` called NAME_HYPERS.
    """

    module: str
    about: str


AGENTS = {
    "ppo": BuiltIn("ppo", "Proximal policy optimisation. Any actions."),
    "a2c": BuiltIn("ppo", "Advantage actor-critic. Any actions."),
    "reinforce": BuiltIn("ppo", "Monte Carlo policy gradients with a baseline. Any actions."),
    "impala": BuiltIn("impala", "Actor-critic with V-trace, for rollouts that lag. Any actions."),
    "vmpo": BuiltIn("vmpo", "On-policy maximum a posteriori policy optimisation. Any actions."),
    "dqn": BuiltIn("dqn", "Deep Q-learning from replay. Discrete actions."),
    "dqn_reg": BuiltIn("dqn", "dqn with a penalty on the values of the actions taken."),
    "c51": BuiltIn("dqn", "dqn with a categorical distribution of returns."),
    "qrdqn": BuiltIn("dqn", "dqn with fixed quantiles of returns."),
    "iqn": BuiltIn("dqn", "dqn with implicit quantiles of returns."),
    "rainbow": BuiltIn("dqn", "c51 with double Q, dueling, n-step, priorities and noisy layers."),
    "pqn": BuiltIn("pqn", "Q(lambda) with no replay and no target network. Discrete actions."),
    "r2d2": BuiltIn("r2d2", "Recurrent Q-learning from replayed sequences. Discrete actions."),
    "alphazero": BuiltIn("alphazero", "Gumbel search over an env in JAX. Discrete or bounded."),
    "muzero": BuiltIn("muzero", "Gumbel search over a learned model. Discrete or bounded."),
    "spo": BuiltIn("spo", "Sequential Monte Carlo search over an env in JAX. Discrete or bounded."),
    "sac": BuiltIn("sac", "Soft actor-critic. Discrete or bounded continuous actions."),
    "redq": BuiltIn("sac", "sac with ten critics, and twenty updates of them for each step."),
    "droq": BuiltIn("sac", "redq with two critics that have dropout and layer normalisation."),
    "tqc": BuiltIn("sac", "sac with truncated quantile critics. Bounded continuous actions."),
    "crossq": BuiltIn("sac", "sac with batch renormalisation, and no target network. Continuous."),
    "simba": BuiltIn("sac", "sac with SimBa's residual networks, and weight decay."),
    "td3": BuiltIn(
        "td3", "Twin delayed deterministic policy gradients. Bounded continuous actions."
    ),
    "ddpg": BuiltIn("td3", "td3 with one critic, no delay and no noise in its targets."),
    "d4pg": BuiltIn("td3", "ddpg with a categorical critic and 5-step returns."),
    "fasttd3": BuiltIn(
        "td3", "td3 with categorical critics, and each env's own exploration noise."
    ),
    "reppo": BuiltIn(
        "reppo", "On-policy pathwise gradients within a KL bound. Bounded continuous."
    ),
    "mpo": BuiltIn("mpo", "Maximum a posteriori policy optimisation. Discrete or bounded."),
    "awr": BuiltIn("awr", "Advantage-weighted regression from replay. Discrete or bounded."),
    "bc": BuiltIn("bc", "Behaviour cloning, offline. Discrete or bounded continuous actions."),
    "iql": BuiltIn("iql", "Implicit Q-learning, offline. Discrete or bounded continuous actions."),
    "td3_bc": BuiltIn("td3_bc", "TD3 with behaviour cloning, offline. Bounded continuous actions."),
    "rebrac": BuiltIn("td3_bc", "td3_bc with a penalty and layer normalisation in its critics."),
}

_DATA = (int, float, str, tuple, type(None))
_RUNS_COLUMNS = {"run", "seed", "status", "steps", "eval_return", "train_return", "configuration"}


class Rule(NamedTuple):
    """A learning rule, by the three things that its module defines, and any other defaults."""

    name: str
    Config: Any
    Hypers: Any
    make: Callable[..., Agent]
    defaults: Mapping[str, Any]

    @property
    def settings(self) -> dict[str, settings.Setting]:
        """All of its settings: the traced ones, then those of `Config`."""
        fields = settings.describe(self.Hypers) | settings.describe(self.Config)
        # Any other field, such as a function, is code: no flag sets it, and no file holds it.
        declared = {name: s for name, s in fields.items() if isinstance(s.default, _DATA)}
        changed = {n: dataclasses.replace(declared[n], default=v) for n, v in self.defaults.items()}
        return declared | changed

    @property
    def is_offline(self) -> bool:
        """Whether it learns from a dataset alone."""
        return issubclass(self.Config, offline.OfflineConfig)

    def split(self, values: Mapping[str, Any]) -> tuple[Any, Any]:
        """Makes its `Config` and `Hypers` from some settings. Missing ones take their defaults."""
        values = {**self.defaults, **values}

        def arguments(cls: Any) -> dict[str, Any]:
            return {
                name: values[name] if s.like is None else s.unflatten(values[name])
                for name, s in settings.describe(cls).items()
                if name in values
            }

        config, hypers = (cls(**arguments(cls)) for cls in (self.Config, self.Hypers))
        return config, hypers

    def build(
        self, spec: EnvSpec, config: Any, env: Env | HostEnv | None = None, **parts: Any
    ) -> Agent:
        """Makes the agent, with any `network`, `optimizer` and `axis_name` that is not None."""
        given = {name: part for name, part in parts.items() if part is not None}
        signature = inspect.signature(self.make)
        if "env_step" in signature.parameters:
            if isinstance(env, HostEnv):
                raise InputError(
                    f"{self.name} searches by stepping copies of the env's state, which a "
                    "simulator on the host does not give. Use an env in JAX, or another agent."
                )
            given["env_step"] = rollout.training_env(env, config).step if env else None
        try:
            signature.bind(spec, config, **given)
        except TypeError as error:
            wanted = ", ".join(["spec", "config", *given])
            lacks_axis = "axis_name" in given and "axis_name" not in signature.parameters
            why = " split=data needs axis_name." if lacks_axis else ""
            raise InputError(
                f"{self.name} must have make({wanted}), but it {error}.{why}"
            ) from None
        return self.make(spec, config, **given)


def rule(agent: Any) -> Rule:
    """Finds the rule for a built-in name, `import:MODULE`, or an object that is one."""
    defaults = {}
    if not isinstance(agent, str):
        module = getattr(agent, "__name__", type(agent).__name__)
        built_in = {f"shoal.agents.{entry.module}": entry.module for entry in AGENTS.values()}
        name, source = built_in.get(module, f"python:{module}"), agent
    elif agent.startswith(imports.PREFIX):
        name, source = agent, imports.load(agent)
        if inspect.isfunction(source) and source.__name__ == "make":
            source = inspect.getmodule(source)
    elif agent in AGENTS:
        name, source = agent, importlib.import_module(f"shoal.agents.{AGENTS[agent].module}")
        if name != AGENTS[agent].module:
            hypers = getattr(source, f"{name.upper()}_HYPERS", None)
            defaults = vars(getattr(source, name.upper())) | (vars(hypers) if hypers else {})
    else:
        otherwise = f"Choose from: {', '.join(AGENTS)}; or import:MODULE for your own."
        raise InputError(f"Unknown agent {agent!r}. {did_you_mean(agent, AGENTS, otherwise)}")

    missing = [part for part in ("Config", "Hypers", "make") if not hasattr(source, part)]
    if missing and type(source).__name__ == "Config":
        raise InputError('That is a Config, not an agent. Give a name, such as "c51", or a module.')
    if missing:
        raise InputError(
            f"An agent has Config, Hypers and make. {name} lacks {', '.join(missing)}."
        )
    declared = dataclasses.is_dataclass(source.Config) and dataclasses.is_dataclass(source.Hypers)
    if not (declared and jax.tree_util.is_tree_node(source.Hypers)):
        raise InputError(f"{name}'s Config must be a dataclass, and its Hypers @settings.hypers.")
    found = Rule(name, source.Config, source.Hypers, source.make, defaults)
    has_sizes = {"num_envs", "unroll_length"} <= settings.describe(source.Config).keys()
    if not (has_sizes or found.is_offline):
        raise InputError(f"{name}'s Config needs the fields num_envs and unroll_length.")
    for taken in found.settings.keys() & _RUNS_COLUMNS:
        raise InputError(f"{name} cannot have a setting named {taken!r}: runs.csv has that column.")
    return found


def able_to_act(env: Env | HostEnv, is_offline: bool = False) -> list[str]:
    """Returns the built-in agents, online or offline, that can handle an env and its actions."""
    able = []
    for known in (r for r in map(rule, AGENTS) if r.is_offline == is_offline):
        with contextlib.suppress(InputError):
            known.build(env.spec, known.split({})[0], env)
            able.append(known.name)
    return able
