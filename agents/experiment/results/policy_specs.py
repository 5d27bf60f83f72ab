"""Rebuilding an agent from the plain data that is saved beside its weights."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.common import jax_modes, parsing
from shoal.agents.experiment.config import registry, user_code
from shoal.agents.experiment.storage import env_specs
from shoal.agents.experiment.storage.reader import Reader
from shoal.blocks.types import Agent, Clock, Env, EnvSpec, HostEnv, PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class PolicySpec:
    """What acting needs besides the policy params. It is hashed by identity, for jit.

    Attributes:
      name: the agent's and the env's, in words.
      describe: from a run's number and a snapshot's index to the plain data that is saved with
        that policy: `agent`, `env`, `own_parts`, `settings` and `spec` among it.
      spec: the env's spec, as it was in training.
      agent: the rebuilt agent.
      template: the shapes and dtypes of one run's policy params.
      jax_modes: JAX's options in training, under which it acts too.
    """

    name: str
    describe: Callable[[int, int], Mapping[str, Any]]
    spec: EnvSpec
    agent: Agent
    template: PyTree
    jax_modes: Mapping[str, Any]


def rebuild(
    description: Mapping[str, Any],
    agent: Any,
    network: Any,
    env: Env | HostEnv | None = None,
) -> PolicySpec:
    """Makes the agent that a description names.

    Args:
      description: what `PolicySpec.describe` gives.
      agent: the user's own agent, or None. What a file names is never imported on its say-so.
      network: the user's own network, or None.
      env: one to play in. Its features' classes replace the saved ones, and a planner steps it.
    """
    name = description["agent"]
    user_code.require("This", description, {"agent": agent, "network": network})
    rule = registry.rule(name if agent is None else agent)
    saved = description["settings"]
    config, hypers = rule.split(
        {n: parsing.value(setting, saved[n]) for n, setting in rule.settings.items() if n in saved}
    )
    spec = env_specs.spec_from_json(description["spec"])
    if env:
        spec = spec._replace(observation=env.spec.observation, joint_mask=env.spec.joint_mask)

    def policy_params(hypers: Any) -> PyTree:
        state = built.init(jax.random.key(0), hypers)
        return built.policy(state, hypers, Clock(jnp.int32(0), jnp.float32(0)))

    modes = description["jax_modes"]
    with jax_modes.using(modes):
        built = rule.build(spec, config, env, network=network)
        template = jax.eval_shape(policy_params, jax.tree.map(np.float32, hypers))
    title = f"{name} on {description['env']}"
    return PolicySpec(title, lambda *_: description, spec, built, template, modes)


def for_group(reader: Reader, run: int) -> PolicySpec:
    """Rebuilds the agent that a run shares with the rest of its group."""
    return dataclasses.replace(
        rebuild(reader.describe(run), reader.agent, reader.network),
        describe=lambda run, index: reader.describe(run, reader.snapshot_steps(run)[index]),
    )
