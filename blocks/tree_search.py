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
from dm_env import specs

from shoal.blocks import actions, trees
from shoal.blocks.distributions import Categorical, Distribution
from shoal.blocks.types import Array, EnvSpec, EnvStep, Key, Observation, PyTree, Scalar

__all__ = ["Evaluator", "Plan", "gumbel", "sampled"]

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
    random outcomes. It samples one outcome for each edge of its tree. A discount of -1, as in
    self-play, passes the turn to an opponent.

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
        value = jnp.where(timestep.discount != 0, value, 0.0)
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


def sampled(
    key: Key,
    env_step: EnvStep,
    evaluator: Callable[[Observation], tuple[Distribution, Array]],
    env_state: PyTree,
    obs: Observation,
    discount: Scalar,
    *,
    num_simulations: int,
    num_samples: int = 16,
    value_weight: Scalar = 0.1,
    greedy: bool = False,
) -> tuple[Plan, Array]:
    """Searches as `gumbel` does, over some actions that each node samples from its policy.

    The samples have equal priors, since sampling has already weighted them by the policy. See
    "Learning and Planning in Complex Action Spaces" (Hubert et al., 2021).

    Args:
      key: a random key, for the samples, the Gumbel noise and the env's steps.
      env_step: the env's `step`. It is given the policy's `action` of a sample.
      evaluator: returns an observation's policy and its value.
      env_state: the state to search from.
      obs: that state's observation.
      discount: gamma; may be traced.
      num_simulations: how many steps of the env to take.
      num_samples: K, the number of actions at each node.
      value_weight: as for `gumbel`.
      greedy: whether to choose without noise, among the mode and samples from a fixed key.

    Returns:
      The plan, whose choices are the root's samples, and those samples, [K, ...].
    """

    def expand(key: Key, obs: Observation) -> tuple[Array, Array, Observation]:
        policy, value = evaluator(obs)
        keys = jax.random.split(jax.random.key(0) if greedy else key, num_samples)
        samples = jax.vmap(policy.sample)(keys)
        samples = samples.at[0].set(policy.mode()) if greedy else samples
        return samples, jax.vmap(policy.action)(samples), Observation(value)

    def step(key: Key, state: PyTree, choice: Array) -> PyTree:
        step_key, sample_key = jax.random.split(key)
        env_state, timestep = env_step(step_key, state[0], state[1][choice])
        _, options, seen = expand(sample_key, timestep.observation)
        return (env_state, options), timestep._replace(observation=seen)

    key, root_key = jax.random.split(key)
    samples, options, seen = expand(root_key, obs)
    plan = gumbel(
        key,
        step,
        actions.Choices(EnvSpec(Observation(()), specs.DiscreteArray(num_samples))),
        lambda seen: (jnp.zeros(num_samples), seen.features),
        (env_state, options),
        seen,
        discount,
        num_simulations=num_simulations,
        num_candidates=num_samples,
        value_weight=value_weight,
        noise=0.0 if greedy else 1.0,
    )
    return plan, samples
