"""One run's policy as a `jax.export` artifact or an ONNX model."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.common import files, pytrees
from shoal.agents.experiment.results import observations
from shoal.agents.experiment.results.policy_specs import PolicySpec
from shoal.blocks import platforms, spaces, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import ActorInput, Observation, PyTree
from shoal.envs import native


class _Acting:
    """A policy as a function of one of the env's own observations, in plain arrays and dicts.

    Attributes:
      obs: an example of the observation.
      memory: the initial memory, as a list of arrays.
    """

    def __init__(self, policy_spec: PolicySpec, params: PyTree, sampled: bool) -> None:
        self._spec, self._agent, self._params = policy_spec.env_spec, policy_spec.agent, params
        self._actor = self._agent.actor if sampled else self._agent.eval_actor
        self.memory, self._structure = jax.tree.flatten(trees.as_arrays(self._actor.init()))
        example = spaces.zeros(self._spec.native_observation or self._spec.observation)
        features, mask = native.to_dicts(example).values()
        features = observations.without_critic_only(self._spec, features)
        fields = features if isinstance(features, dict) else {"features": features}
        self._has_mask = mask is not None
        self.obs = fields | {"action_mask": mask} if self._has_mask else features

    def __call__(self, key: Any, obs: Any, memory: Any, first: Any) -> tuple[Any, Any, dict]:
        """Returns the new memory, the env's action, and the agent's predictions."""
        obs = native.to_observation(obs) if self._has_mask else Observation(obs)
        inputs = ActorInput(observations.conform(obs, self._spec, None)[0], first)
        given = self._params, jax.tree.unflatten(self._structure, memory), inputs
        memory, action, _ = self._actor.step(key, *given)
        predictions = self._agent.predict(*given) if self._agent.predict else {}
        predictions = observations.known_predictions(predictions, obs, self._spec)
        return jax.tree.leaves(memory), native.to_env_action(self._spec, action), predictions


def to_jax(policy_spec: PolicySpec, params: PyTree, sampled: bool) -> bytes:
    """Serialises a policy with `jax.export`, for every platform."""
    acting = _Acting(policy_spec, params, sampled)

    def act(obs: Any, key: Any = None, memory: Any = (), first: Any = None) -> Any:
        size = jax.tree.leaves(obs)[0].shape[0]
        # The key is two integers, whichever generator JAX uses by default.
        key = jnp.zeros(2, np.uint32) if key is None else key
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(size))
        first = jnp.zeros(size, bool) if first is None else first
        memory, action, _ = jax.vmap(acting)(keys, obs, memory, first)
        return (memory, action) if acting.memory else action

    (size,) = jax.export.symbolic_shape("batch")
    per_env = {"memory": acting.memory, "first": np.False_} if acting.memory else {}
    obs, keywords = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), (acting.obs, per_env)
    )
    keywords |= {"key": np.zeros(2, np.uint32)} if sampled else {}
    exporter = jax.export.export(jax.jit(act), platforms=("cpu", "cuda", "rocm", "tpu"))
    with platforms.assume("cpu"):  # A GPU's own kernels need a fixed batch size.
        return bytes(exporter(obs, **keywords).serialize())


def check_onnx(sampled: bool) -> None:
    """Raises `InputError` unless such a policy can be exported to ONNX."""
    if not importlib.util.find_spec("onnx"):
        raise InputError("Exporting to ONNX needs the onnx extra: pip install onnx")
    if sampled:
        raise InputError(
            "An ONNX model takes the greedy action. To sample, use its other outputs, such as "
            "probabilities, or export to .jax."
        )


def to_onnx(policy_spec: PolicySpec, params: PyTree, description: Mapping[str, Any]) -> bytes:
    """Translates a policy into an ONNX model, whose metadata says where it is from."""
    from shoal.agents.experiment.results.exports import onnx_rules

    acting = _Acting(policy_spec, params, sampled=False)
    has_fields = isinstance(acting.obs, dict) and "action_mask" in acting.obs
    example = {"obs": acting.obs} | (
        {"memory": acting.memory, "first": np.False_} if acting.memory else {}
    )
    names = [*pytrees.by_name(example)]
    if has_fields:
        names = [{"obs/action_mask": "action_mask", "obs/features": "obs"}.get(n, n) for n in names]

    def act(given: Any) -> dict[str, Any]:
        inputs = given["obs"], given.get("memory", ()), given.get("first", False)
        memory, action, predictions = acting(jax.random.key(0), *inputs)
        return {"action": action, **predictions, "next_memory": memory}

    with platforms.assume("cpu"):
        jaxpr, results = jax.make_jaxpr(act, return_shape=True)(example)
    model = onnx_rules.to_model(jaxpr, names, [*pytrees.by_name(results)])
    about = {name: description.get(name) for name in ("agent", "env", "seed", "step", "settings")}
    model.metadata_props.add(key="shoal", value=files.as_json(about, None).decode())
    return model.SerializeToString()
