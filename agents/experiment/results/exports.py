"""The two kinds of file that hold one policy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.results import observations
from shoal.agents.experiment.results.policy_specs import PolicySpec
from shoal.blocks import spaces, trees
from shoal.blocks.types import ActorInput, Observation, PyTree
from shoal.envs import native


def to_artifact(blueprint: PolicySpec, params: PyTree, sampled: bool) -> bytes:
    """A serialised function of plain arrays and dicts, with the weights inside it.

    It takes the env's own observation; and by keyword, `key` if it samples, and `memory` and
    `first` if it has memory. It returns the env's own action, or (memory, action).
    """
    spec = blueprint.spec
    actor = blueprint.agent.actor if sampled else blueprint.agent.eval_actor
    blank, structure = jax.tree.flatten(trees.as_arrays(actor.init()))
    features, mask = native.to_dicts(
        spaces.zeros(spec.native_observation or spec.observation)
    ).values()
    fields = features if isinstance(features, dict) else {"features": features}

    def act(obs: Any, key: Any = None, memory: Any = (), first: Any = False) -> Any:
        obs = Observation(obs) if mask is None else native.to_observation(obs)
        seen = ActorInput(observations.conform(obs, spec, None)[0], first)
        # Its key is two integers, whichever generator JAX uses by default.
        key = jax.random.wrap_key_data(
            jnp.zeros(2, np.uint32) if key is None else key, impl="threefry2x32"
        )
        memory, action, _ = actor.step(key, params, jax.tree.unflatten(structure, memory), seen)
        action = native.to_env_action(spec, action)
        return (jax.tree.leaves(memory), action) if blank else action

    keywords: dict[str, Any] = {"key": np.zeros(2, np.uint32)} if sampled else {}
    if blank:
        keywords |= {"memory": blank, "first": np.False_}
    example = features if mask is None else fields | {"action_mask": mask}
    exporter = jax.export.export(jax.jit(act), platforms=("cpu", "cuda", "rocm", "tpu"))
    return bytes(exporter(example, **keywords).serialize())
