"""Rebuilding an agent from the description that is saved beside its weights."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.common import jax_modes, parsing
from shoal.agents.experiment.config import registry, user_code
from shoal.agents.experiment.storage import env_specs
from shoal.blocks.types import Agent, Clock, Env, EnvSpec, HostEnv, PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class PolicySpec:
    """Everything but the params that a policy needs to act. It is hashed by identity, for jit."""

    name: str
    env_spec: EnvSpec
    agent: Agent
    template: PyTree  # The shapes and dtypes of one run's policy params.
    jax_modes: Mapping[str, Any]
    describe: Callable[[int, int], Mapping[str, Any]]  # (run, snapshot index) -> its description.
    own_code: tuple[Any, Any]  # The user's own agent and network, or None for each.


def rebuild(
    description: Mapping[str, Any], agent: Any, network: Any, env: Env | HostEnv | None = None
) -> PolicySpec:
    """Makes the agent that a description names.

    Args:
      description: from `Reader.describe`, or from a policy file.
      agent: the user's own agent, or None. Code that a file names is never imported unasked.
      network: the user's own network, or None.
      env: one to evaluate in. Its features' classes replace the saved ones, and a planner steps it.
    """
    name, saved, modes = description["agent"], description["settings"], description["jax_modes"]
    user_code.require("This", description, {"agent": agent, "network": network})
    rule = registry.rule(name if agent is None else agent)
    config, hypers = rule.split(
        {n: parsing.value(setting, saved[n]) for n, setting in rule.settings.items() if n in saved}
    )
    spec = env_specs.spec_from_json(description["spec"])
    if env:
        spec = spec._replace(observation=env.spec.observation, joint_mask=env.spec.joint_mask)

    def policy_params(hypers: Any) -> PyTree:
        state = built.init(jax.random.key(0), hypers)
        return built.policy(state, hypers, Clock(jnp.int32(0), jnp.float32(0)))

    with jax_modes.using(modes):
        built = rule.build(spec, config, env, network=network)
        built = built._replace(actor=built.sampling_actor or built.actor)
        template = jax.eval_shape(policy_params, jax.tree.map(np.float32, hypers))
    title = f"{name} on {description['env']}"
    return PolicySpec(title, spec, built, template, modes, lambda *_: description, (agent, network))
