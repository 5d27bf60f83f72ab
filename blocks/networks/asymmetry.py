"""An actor and a critic that see different features."""

from collections.abc import Callable
from typing import Any

import jax

from shoal.blocks.networks.memory import Core, Recurrent, Remember, recurrent
from shoal.blocks.types import Array, EnvSpec, Key, Observation, PyTree


def asymmetric(
    spec: EnvSpec,
    fn: Callable[[Observation, Remember], tuple[Any, Any]],
    core: Core | None = None,
    **options: Any,
) -> Recurrent:
    """Like `recurrent`, for a policy and a value of which only the value sees `spec.critic_only`.

    If there are such features, the policy and the value each have their own copy of the network and
    of its memory. See "Asymmetric Actor Critic for Image-Based Robot Learning" (Pinto et al.,
    2018).

    Args:
      spec: the env's spec.
      fn: a Haiku function (observation, remember) -> (policy, value).
      core: as for `recurrent`.
      **options: `normalized` and `precision`, as for `recurrent`.

    Returns:
      The network's pure functions.
    """
    if not spec.critic_only:
        return recurrent(spec, fn, core, **options)
    copies = {
        name: recurrent(spec, fn, core, critic=name == "critic", **options)
        for name in ("actor", "critic")
    }

    def init(key: Key, obs_stats: PyTree) -> PyTree:
        pairs = zip(copies.items(), jax.random.split(key), strict=True)
        return {name: copy.init(key, obs_stats) for (name, copy), key in pairs}

    def blank() -> PyTree:
        return {name: copy.blank() for name, copy in copies.items()}

    def joined(method: str) -> Any:
        def apply(weights: Any, stats: PyTree, memory: PyTree, *inputs: Any) -> tuple[PyTree, Any]:
            memories, outputs = {}, {}
            for name, copy in copies.items():
                given = weights[name], stats, memory[name] if core else (), *inputs
                memories[name], outputs[name] = getattr(copy, method)(*given)
            return memories if core else (), (outputs["actor"][0], outputs["critic"][1])

        return apply

    def update_state(
        key: Key,
        weights: Any,
        stats: PyTree,
        memory: PyTree,
        obs: Observation,
        first: Array,
        **axis: Any,
    ) -> PyTree:
        return {
            name: copy.update_state(
                key, weights[name], stats, memory[name] if core else (), obs, first, **axis
            )
            for name, copy in copies.items()
        }

    return Recurrent(init, blank if core else tuple, joined("step"), joined("unroll"), update_state)
