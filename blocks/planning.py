"""The prior, the search and the policy loss that planning agents share, for any bounded actions.

The prior is a categorical distribution over `actions.Choices`, or a tanh-squashed Gaussian over an
`actions.UnitBox`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import actions, actor_critic, losses, networks, tree_search
from shoal.blocks.distributions import Categorical, Distribution, SquashedGaussian
from shoal.blocks.types import Array, EnvSpec, EnvStep, Key, Observation, PyTree, Scalar

__all__ = ["Result", "SearchParams", "SearchSettings", "loss", "model", "prior", "search"]

# Fitted to its own best samples, a Gaussian narrows until the search has nothing to choose from.
_MIN_STD = 0.2


class SearchSettings(Protocol):
    """What `search` reads from an agent's `Config`."""

    @property
    def num_simulations(self) -> int: ...
    @property
    def num_candidates(self) -> int: ...
    @property
    def prior_temperature(self) -> float: ...


class SearchParams(Protocol):
    """What `search` reads from an agent's policy params. Both may be traced."""

    @property
    def discount(self) -> Scalar: ...
    @property
    def value_weight(self) -> Scalar: ...


class Result(NamedTuple):
    """What a search found.

    Attributes:
      action: the env's action.
      probs: the improved policy, over all A discrete actions or over K samples.
      samples: the prior's raw samples of continuous actions, [K, ...]; or None.
    """

    action: Array
    probs: Array
    samples: Array | None


def prior(
    space: actions.Choices | actions.UnitBox, outputs: Array, mask: Array | None
) -> Distribution:
    """Turns a network's outputs into the prior. It is a Haiku function.

    Args:
      space: the env's actions.
      outputs: logits, or means before tanh, [space.size].
      mask: the observation's action mask, or None.

    Returns:
      The prior. A Gaussian's standard deviation is learned, starts at 1 and stays above 0.2.
    """
    if isinstance(space, actions.Choices):
        return Categorical(outputs, space.mask(mask))
    spread = jnp.exp(hk.get_parameter("log_std", outputs.shape, init=jnp.zeros))
    return SquashedGaussian(outputs, _MIN_STD + (1 - _MIN_STD) * spread)


def model(
    spec: EnvSpec,
    config: actor_critic.ScorerSettings,
    network: actor_critic.Network | None = None,
    precision: str = "float32",
) -> networks.Recurrent:
    """Creates an actor-critic network with no memory, whose policy is a `prior`.

    Args:
      spec: the env's spec.
      config: the settings of the torso.
      network: your own network, as for `actor_critic.model`.
      precision: that of the matrix products, as for `networks.model`.

    Returns:
      A network from one observation to (the prior, a scalar value).
    """
    space = actions.simplified(spec)
    body = actor_critic.scorer(spec, config, space.size, network)

    def prior_and_value(obs: Observation, _: networks.Remember) -> tuple[Distribution, Array]:
        outputs, value = body(obs)
        return prior(space, outputs, obs.action_mask), value

    return networks.asymmetric(spec, prior_and_value, precision=precision)


def search(
    key: Key,
    env_step: EnvStep,
    space: actions.Choices | actions.UnitBox,
    evaluator: Callable[[Observation], tuple[Any, Array]],
    root: tuple[PyTree, Observation],
    params: SearchParams,
    config: SearchSettings,
    greedy: bool,
) -> Result:
    """Runs `tree_search.gumbel` for discrete actions, or `tree_search.sampled` for continuous ones.

    Args:
      key: a random key.
      env_step: the env's `step`, or a learned model's.
      space: the env's actions.
      evaluator: returns an observation's `prior`, and its value in the rewards' units.
      root: the state to search from, and its observation.
      params: gamma, and the weight of values against the prior.
      config: the size of the search, and the temperature of a categorical prior.
      greedy: whether to take the best action, instead of sampling one.

    Returns:
      The action to take, and the policy to learn from.
    """
    discount, size = params.discount, config.num_simulations
    options: dict[str, Any] = {"num_simulations": size, "value_weight": params.value_weight}
    if isinstance(space, actions.UnitBox):

        def step(key: Key, state: PyTree, unit: Array) -> PyTree:
            return env_step(key, state, space.decode(unit))

        options |= {"num_samples": config.num_candidates, "greedy": greedy}
        plan, samples = tree_search.sampled(key, step, evaluator, *root, discount, **options)
        return Result(space.decode(jnp.tanh(samples[plan.choice])), plan.probs, samples)

    def logits_and_value(obs: Observation) -> tuple[Array, Array]:
        policy, value = evaluator(obs)
        return policy.logits / config.prior_temperature, value

    options |= {"num_candidates": config.num_candidates, "noise": 0.0 if greedy else 1.0}
    plan = tree_search.gumbel(key, env_step, space, logits_and_value, *root, discount, **options)
    return Result(space.decode(plan.choice), plan.probs, None)


def loss(policy: Distribution, probs: Array, samples: Array | None = None) -> Array:
    """Computes how far a prior is from a search's improved policy.

    Args:
      policy: the prior.
      probs: the `Result`'s.
      samples: the `Result`'s.

    Returns:
      A scalar: the KL for discrete actions, or the samples' weighted negative log-likelihood.
    """
    if isinstance(policy, Categorical):
        return losses.categorical_kl(policy.log_probs(), probs)
    assert samples is not None
    return losses.policy_gradient(jax.vmap(policy.log_prob)(samples), probs).sum()
