"""Gumbel tree search from one state, with the env's own step function as the model.

See "Policy Improvement by Planning with Gumbel" (Danihelka et al., 2022). mctx builds the tree.

Examples:
  >>> import jax
  >>> import jax.numpy as jnp
  >>> from shoal.blocks import actions, tree_search
  >>> from shoal.envs import toy
  >>> env = toy.masked()  # Its one step pays the action's number, if the action is legal.
  >>> @jax.jit
  ... def search(key):
  ...     state, timestep = env.init(key, env.params)
  ...     return tree_search.gumbel(
  ...         key, env.step, actions.Choices(env.spec), lambda obs: (jnp.zeros(3), jnp.zeros(())),
  ...         state, timestep.observation, discount=1.0, num_simulations=3,
  ...     )
  >>> print(search(jax.random.key(0)).values[:2])
  [0. 1.]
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
"""Maps an observation to (prior logits over its `actions.Choices`, its value in reward units)."""


class Plan(NamedTuple):
    """The result of a search.

    Attributes:
      choice: the action to take, as an index into the `actions.Choices`.
      probs: the improved policy, [A].
      values: the tree's estimate of each action's value, [A].
    """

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
    """Searches from one state. It tries only legal actions, and stops at an episode's end.

    The env is stepped with keys that come from `key`, so the search cannot foresee the real env's
    random outcomes. It samples one outcome for each edge of its tree.

    Args:
      key: a random key, for the Gumbel noise and for the env's steps.
      env_step: the env's `step`.
      choices: the env's actions, as A choices.
      evaluator: returns an observation's prior logits, [A], and its value.
      env_state: the state to search from.
      obs: that state's observation.
      discount: gamma; may be traced.
      num_simulations: how many steps of the env to take.
      num_candidates: the most actions to try at the root.
      value_weight: the weight of values against the prior, which is the paper's c_scale.
      noise: the scale of the Gumbel noise. With 1 the choice is sampled, and with 0 it is the best.

    Returns:
      The action to take, the improved policy and the action values.
    """

    def evaluate(obs: Observation) -> tuple[Array, Array]:
        logits, value = evaluator(obs)
        return Categorical(logits, choices.mask(obs.action_mask)).log_probs(), value

    def expand(key: Key, choice: Array, parent: _Node) -> tuple[mctx.RecurrentFnOutput, _Node]:
        env_state, timestep = env_step(key, parent.env_state, choices.decode(choice))
        logits, value = evaluate(timestep.observation)
        value = jnp.where(timestep.discount > 0, value, 0.0)
        edge = timestep.reward, discount * timestep.discount, logits, value
        # The end of an episode is absorbing, and keeps its value: 0, except at a time limit.
        absorbed = parent.value, 0.0, jnp.zeros_like(logits), 0.0
        reward, gamma, logits, value = trees.select(parent.ended, absorbed, edge)
        child = _Node(env_state, parent.ended | timestep.last(), value)
        output = mctx.RecurrentFnOutput(
            reward=reward, discount=gamma, prior_logits=logits, value=value
        )
        return output, child

    def batch_of_one(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.expand_dims(x, 0), tree)

    logits, value = evaluate(obs)
    start, mask = _Node(env_state, jnp.array(False), value), choices.mask(obs.action_mask)
    output = mctx.gumbel_muzero_policy(
        (),
        key,
        batch_of_one(mctx.RootFnOutput(prior_logits=logits, value=value, embedding=start)),
        lambda _, key, *edge: batch_of_one(expand(key, *trees.take(edge, 0))),
        num_simulations,
        None if mask is None else ~mask[None],
        qtransform=functools.partial(
            mctx.qtransform_completed_by_mix_value, value_scale=value_weight
        ),
        max_num_considered_actions=num_candidates,
        gumbel_scale=noise,
    )
    return Plan(output.action[0], output.action_weights[0], output.search_tree.summary().qvalues[0])
