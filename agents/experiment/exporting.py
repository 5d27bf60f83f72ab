"""The two kinds of file that hold one policy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment import observations
from shoal.agents.experiment.blueprints import Blueprint
from shoal.agents.experiment.storage import files, migrations, schema, serialization
from shoal.blocks import spaces, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import ActorInput, Observation, PyTree
from shoal.envs import native

_FORM = {"agent": str, "env": str, "own_parts": [str], "settings": dict, "spec": dict}


def _identity(description: Mapping[str, Any]) -> Any:
    return description["settings"], description["spec"]


def to_safetensors(description: Mapping[str, Any], params: PyTree) -> bytes:
    """One run's policy params, with their description in the file's metadata."""
    fingerprint = schema.fingerprint(_identity(description))
    return serialization.to_bytes(params, {**description, "fingerprint": fingerprint})


def read_safetensors(path: files.PathLike) -> tuple[Path, dict[str, Any], dict[str, np.ndarray]]:
    """The path, the description and the arrays of such a file."""
    source = Path(path).expanduser()
    if source.is_dir():
        raise InputError(f"{source} is a directory. Open a run directory with experiment.load.")
    description, arrays = serialization.read(source, _FORM | {"fingerprint": str}, "a saved policy")
    schema.check_fingerprint(_identity(description), description["fingerprint"], source)
    description = migrations.policy(description)
    schema.check_form(description, {"jax_modes": dict}, source, "a saved policy")
    return source, description, arrays


def to_artifact(blueprint: Blueprint, params: PyTree, sampled: bool) -> bytes:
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
