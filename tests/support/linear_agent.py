"""An agent whose every number can be worked out by hand.

Its action is `weight` times the first feature, normalised if asked, plus a count of the episode's
steps if it has memory. Each iteration multiplies the weight by `growth`.
"""

import dataclasses

import jax
import jax.numpy as jnp

from shoal.blocks import normalization, settings
from shoal.blocks.types import Actor, Agent


@dataclasses.dataclass(frozen=True)
class Config:
    num_envs: int = 1
    unroll_length: int = 4
    normalize_observations: bool = False
    counts: bool = False
    tag: str = "plain"


@settings.hypers
class Hypers:
    weight: float = 1.0
    growth: float = 1.0


def make(spec, config):
    def actor(noise):
        def act(key, params, memory, seen):
            features = normalization.normalize_observations(params["stats"], seen.obs.features)
            action = params["weight"] * jax.tree.leaves(features)[0].ravel()[0]
            if config.counts:
                memory = jnp.where(seen.first, 0.0, memory) + 1
                action += memory
            action += noise * jax.random.normal(key)
            return memory, jnp.full(spec.action.shape, action).astype(spec.action.dtype), ()

        return Actor(lambda: jnp.zeros(()) if config.counts else (), act)

    def init(key, hypers):
        stats = normalization.init_observations(spec)
        return {"weight": hypers.weight, "stats": stats if config.normalize_observations else None}

    def step(key, state, rollout, hypers, clock):
        stats = normalization.update_observations(state["stats"], rollout.steps.obs.features)
        weight = state["weight"] * hypers.growth
        return {"weight": weight, "stats": stats}, {"loss": weight, "progress": clock.progress}

    return Agent(init, step, lambda state, hypers, clock: state, actor(1.0), actor(0.0))
