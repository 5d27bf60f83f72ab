"""The parallelised Q-network: Q(lambda) on fresh rollouts, with no replay and no target network.

See "Simplifying Deep Temporal Difference Learning" (Gallici et al., 2025). Layer normalisation and
many parallel envs are what keep it stable.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal.blocks import (
    action_values,
    actions,
    distributions,
    losses,
    minibatches,
    networks,
    normalization,
    optimizers,
    returns,
    schedules,
    settings,
    targets,
    trees,
)
from shoal.blocks.settings import setting, shared
from shoal.blocks.types import (
    Actor,
    ActorInput,
    Agent,
    Array,
    Clock,
    EnvSpec,
    Key,
    Metrics,
    Observation,
    PyTree,
    Rollout,
)

__all__ = ["Config", "Hypers", "Network", "PolicyParams", "State", "loss", "make"]

Network: TypeAlias = Callable[[Observation], Array]
"""A Haiku function from one observation to a vector, on which the agent puts a linear layer."""


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings that shape the compiled program."""

    num_envs: int = shared("num_envs", 32)
    unroll_length: int = shared("unroll_length", 32)
    num_epochs: int = shared("num_epochs", 4)
    num_minibatches: int = shared("num_minibatches", 8)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    network: str = shared("network", "auto")
    hidden_sizes: tuple[int, ...] = shared("hidden_sizes", (64, 64))
    conv_channels: tuple[int, ...] = shared("conv_channels", (16,))
    conv_scale: float = shared("conv_scale", 1.0)
    activation: str = shared("activation", "relu")
    layer_norm: bool = shared("layer_norm", True)
    normalize_observations: bool = shared("normalize_observations", True)

    def __post_init__(self) -> None:
        settings.check(self)
        minibatches.size(self.num_envs * self.unroll_length, self.num_minibatches)


@settings.hypers
class Hypers:
    """The settings that are traced, so that a sweep over them compiles once."""

    learning_rate: float = shared("learning_rate", 1e-3)
    discount: float = shared("discount", 0.99)
    q_lambda: float = setting(0.65, "The targets' trace decay.", at_least=0, at_most=1)
    epsilon_start: float = shared("epsilon_start", 1.0)
    epsilon_end: float = shared("epsilon_end", 0.05)
    epsilon_fraction: float = shared("epsilon_fraction", 0.2)
    max_grad_norm: float = shared("max_grad_norm", 10.0)


class PolicyParams(NamedTuple):
    """All that acting needs. `obs_stats` is None unless observations are normalised."""

    weights: hk.Params
    obs_stats: PyTree
    epsilon: Array


class State(NamedTuple):
    """What PQN learns."""

    weights: hk.Params
    obs_stats: PyTree
    opt_state: optax.OptState


def loss(q: Array, choice: Array, target: Array) -> Metrics:
    """The `loss` of one step, from its action values [A], and the `value` of the action taken."""
    value = action_values.chosen(q, choice)
    return {"loss": losses.squared_error(value, target), "value": value}


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds PQN for an environment with discrete actions.

    Args:
      spec: the env's spec.
      config: the settings that shape the program.
      network: your own torso, in place of the one that `config` describes.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.radam`.
      axis_name: of the devices that one run's data is split over, if it is.
    """
    choices, torso = actions.Choices(spec), networks.Torso.of(spec, config)
    embed = networks.embedder(torso, network, "obs")
    model = networks.model(spec, lambda obs: networks.q_head(embed(obs), (choices.size, 1))[:, 0])

    def make_actor(greedy: bool) -> Actor:
        def act(
            key: Key, params: PolicyParams, memory: PyTree, seen: ActorInput
        ) -> tuple[PyTree, Array, PyTree]:
            q = model.apply(params.weights, params.obs_stats, seen.obs)
            mask = choices.mask(seen.obs.action_mask)
            policy = distributions.epsilon_greedy(q, mask, 0.0 if greedy else params.epsilon)
            return memory, choices.decode(policy.mode() if greedy else policy.sample(key)), ()

        return Actor(tuple, act)

    def init(key: Key, hypers: Hypers) -> State:
        stats = None
        if config.normalize_observations:
            stats = normalization.init_observations(spec.observation.features)
        weights = model.init(key, stats)
        chain = optimizers.clipped(optimizer, hypers.learning_rate, hypers.max_grad_norm)
        return State(weights, stats, chain.init(weights))

    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        steps, stats = rollout.steps, state.obs_stats

        def best_value(obs: Observation) -> Array:
            q = model.apply(state.weights, stats, obs)
            return jnp.sum(q * targets.greedy(q, choices.mask(obs.action_mask)))

        # A time step at a time, which bounds the memory and stays in a CPU's cache.
        v_t = jax.lax.map(jax.vmap(best_value), steps.next_obs)
        target = jax.vmap(returns.lambda_returns, (1, 1, 1, 1, None), 1)(
            steps.reward, hypers.discount * steps.discount, steps.last, v_t, hypers.q_lambda
        )
        data = trees.merge_leading((steps.obs, steps.action, target))

        rate = schedules.DECAYS[config.learning_rate_schedule](clock.progress, hypers.learning_rate)
        chain = optimizers.clipped(optimizer, rate, hypers.max_grad_norm, axis_name)

        def batch_loss(weights: hk.Params, rows: Array) -> tuple[Array, Metrics]:
            obs, action, target = trees.take(data, rows)
            q = jax.vmap(model.apply, (None, None, 0))(weights, stats, obs)
            each = jax.vmap(loss)(q, jax.vmap(choices.encode)(action), target)
            return each["loss"].mean(), jax.tree.map(jnp.mean, each)

        def update(carry: PyTree, rows: Array) -> tuple[PyTree, Metrics]:
            weights, opt_state = carry
            grads, metrics = jax.grad(batch_loss, has_aux=True)(weights, rows)
            return optimizers.descend(chain, grads, weights, opt_state), metrics

        order = minibatches.indices(
            key, target.size, config.num_minibatches, config.num_epochs, axis_name
        )
        (weights, opt_state), history = jax.lax.scan(
            update, (state.weights, state.opt_state), order
        )
        stats = normalization.update_observations(stats, steps.obs.features, axis_name)
        return State(weights, stats, opt_state), jax.tree.map(jnp.mean, history)

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        fallen = clock.progress / hypers.epsilon_fraction
        epsilon = schedules.linear(fallen, hypers.epsilon_start, hypers.epsilon_end)
        return PolicyParams(state.weights, state.obs_stats, epsilon)

    return Agent(init, step, policy, make_actor(greedy=False), make_actor(greedy=True))
