"""Gumbel tree search over an env's own step function, for one state.

See "Policy Improvement by Planning with Gumbel" (Danihelka et al., 2022). The tree is mctx's.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import mctx

from shoal.blocks import actions, trees
from shoal.blocks.distributions import Categorical
from shoal.blocks.types import Array, EnvStep, Key, Observation, PyTree, Scalar

__all__ = ["Evaluator", "Plan", "gumbel"]

Evaluator: TypeAlias = Callable[[Observation], tuple[Array, Array]]
"""From an observation to (logits over its `actions.Choices`, its value in the env's units)."""


class Plan(NamedTuple):
    """The choice to make, the improved policy [A], and each choice's value as the tree has it."""

    choice: Array
    probs: Array
    values: Array


class _Node(NamedTuple):
    env_state: PyTree
    ended: Array
    value: Array


def gumbel(
    key: Key,
    env_step: EnvStep,
    choices: actions.Choices,
    evaluator: Evaluator,
    env_state: PyTree,
    obs: Observation,
    discount: Scalar,
    *,
    num_simulations: int,
    num_candidates: int = 16,
    value_weight: Scalar = 0.1,
    noise: Scalar = 1.0,
) -> Plan:
    """Searches from one state. Only legal actions are tried, and nothing follows an episode's end.

    The env is stepped with keys that come from `key`, so the search cannot know how chance will
    really fall. It draws one outcome for each edge of its tree.

    Args:
      key: for the noise, and for the env's steps.
      env_step: the env's `step`.
      choices: its actions.
      evaluator: the prior and the value.
      env_state: where to start.
      obs: what is seen there.
      discount: gamma.
      num_simulations: how many steps of the env to take.
      num_candidates: the most actions to try from the start.
      value_weight: the paper's c_scale: how far values outweigh the prior.
      noise: the scale of the Gumbel noise. With 1 the choice is a draw, and with 0 the best.
    """

    def assess(obs: Observation) -> tuple[Array, Array]:
        logits, value = evaluator(obs)
        return Categorical(logits, choices.mask(obs.action_mask)).log_probs(), value

    def expand(key: Key, choice: Array, parent: _Node) -> tuple[mctx.RecurrentFnOutput, _Node]:
        env_state, timestep = env_step(key, parent.env_state, choices.decode(choice))
        logits, value = assess(timestep.observation)
        value = jnp.where(timestep.discount > 0, value, 0.0)
        edge = timestep.reward, discount * timestep.discount, logits, value
        # An ending keeps its value however deep the search goes: 0, or more at a time limit.
        absorbed = parent.value, 0.0, jnp.zeros_like(logits), 0.0
        reward, gamma, logits, value = trees.select(parent.ended, absorbed, edge)
        child = _Node(env_state, parent.ended | timestep.last(), value)
        output = mctx.RecurrentFnOutput(
            reward=reward, discount=gamma, prior_logits=logits, value=value
        )
        return output, child

    def batch_of_one(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.expand_dims(x, 0), tree)

    logits, value = assess(obs)
    start, mask = _Node(env_state, jnp.array(False), value), choices.mask(obs.action_mask)
    found = mctx.gumbel_muzero_policy(
        (),
        key,
        batch_of_one(mctx.RootFnOutput(prior_logits=logits, value=value, embedding=start)),
        lambda _, key, *given: batch_of_one(expand(key, *trees.take(given, 0))),
        num_simulations,
        None if mask is None else ~mask[None],
        qtransform=functools.partial(
            mctx.qtransform_completed_by_mix_value, value_scale=value_weight
        ),
        max_num_considered_actions=num_candidates,
        gumbel_scale=noise,
    )
    return Plan(found.action[0], found.action_weights[0], found.search_tree.summary().qvalues[0])
