"""Random actions that are repeated for a while, which explore much further than single ones.

Independent random actions cancel out, so they seldom swing a pendulum up or cross a room. See
"Temporally-Extended Epsilon-Greedy Exploration" (Dabney et al., 2021).
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from shoal.blocks import actions, distributions, spaces
from shoal.blocks.types import Actor, ActorInput, Agent, Array, EnvSpec, Key, PyTree, Rollout

__all__ = ["Rate", "Repeat", "by_epsilon", "in_warmup", "repeating", "with_repeats"]

Rate: TypeAlias = Callable[[Any], tuple[Array, Any]]
"""From policy params to (the share of random actions, params under which the actor takes none)."""


class Repeat(NamedTuple):
    """The memory of a `repeating` actor.

    Attributes:
      inner: that of the actor inside it.
      action: the last action.
      remaining: how many more times to take it.
    """

    inner: PyTree
    action: Array
    remaining: Array


def by_epsilon(params: Any) -> tuple[Array, Any]:
    """The `Rate` of an epsilon-greedy actor.

    Args:
      params: its policy params, which have an `epsilon`.

    Returns:
      Epsilon, and the params with an epsilon of 0.
    """
    return params.epsilon, params._replace(epsilon=jnp.zeros_like(params.epsilon))


def in_warmup(params: Any) -> tuple[Array, Any]:
    """The `Rate` of an actor that is random only in its warm-up.

    Args:
      params: its policy params, which have a flag `warming_up`.

    Returns:
      1 or 0, and the params with the flag off.
    """
    return jnp.float32(params.warming_up), params._replace(warming_up=jnp.array(False))


def repeating(actor: Actor, spec: EnvSpec, max_repeat: int, rate: Rate) -> Actor:
    """Makes an actor repeat each of its random actions.

    An action is taken at least n times with probability 1 / n, unless its episode ends or it
    becomes illegal. Random actions start less often to make up for that, so their share of the
    steps stays as `rate` says.

    Args:
      actor: the actor. It still sees every step, and its extras are kept.
      spec: the env's spec.
      max_repeat: the largest n.
      rate: the share of random actions.

    Returns:
      An actor whose memory is a `Repeat`.
    """
    space = actions.simplified(spec)
    mean_length = sum(1 / n for n in range(1, max_repeat + 1))

    def init() -> Repeat:
        return Repeat(actor.init(), spaces.zeros(spec.action), jnp.int32(0))

    def step(key: Key, params: PyTree, memory: Repeat, inputs: ActorInput) -> PyTree:
        key, action_key, draw_key = jax.random.split(key, 3)
        (share, params), mask = rate(params), inputs.obs.action_mask
        inner, chosen, extras = actor.step(key, params, memory.inner, inputs)
        continues = (memory.remaining > 0) & ~inputs.first
        if isinstance(space, actions.Choices) and (legal := space.mask(mask)) is not None:
            continues &= legal[space.encode(memory.action)]
        start_draw, length_draw = jax.random.uniform(draw_key, (2,))
        starts = start_draw * (share + mean_length * (1 - share)) < share
        length = jnp.minimum(1 / (1 - length_draw), max_repeat).astype(jnp.int32)
        random = distributions.uniform_action(action_key, spec, mask).astype(chosen.dtype)
        action = jnp.where(continues, memory.action, jnp.where(starts, random, chosen))
        remaining = jnp.where(continues, memory.remaining, jnp.where(starts, length, 1)) - 1
        return Repeat(inner, action.astype(memory.action.dtype), remaining), action, extras

    return Actor(init, step)


def with_repeats(agent: Agent, spec: EnvSpec, max_repeat: int, rate: Rate = by_epsilon) -> Agent:
    """Gives an agent a `repeating` actor for training. Its own becomes its `sampling_actor`.

    Args:
      agent: the agent. Its `step` still gets its own actor's memory.
      spec: the env's spec.
      max_repeat: as for `repeating`. With 1, the agent is returned as it is.
      rate: the share of random actions.

    Returns:
      The new agent.
    """
    if max_repeat == 1:
        return agent

    def step(key: Key, state: PyTree, rollout: Rollout, *args: PyTree) -> PyTree:
        if isinstance(rollout.memory, Repeat):
            rollout = rollout._replace(memory=rollout.memory.inner)
        return agent.step(key, state, rollout, *args)

    actor = repeating(agent.actor, spec, max_repeat, rate)
    return agent._replace(step=step, actor=actor, sampling_actor=agent.actor)
