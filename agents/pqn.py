"""The parallelised Q-network: Q(lambda) on fresh rollouts, with no replay and no target network.

See "Simplifying Deep Temporal Difference Learning" (Gallici et al., 2025). Layer normalisation and
many parallel envs are what keep it stable.
"""

import dataclasses
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal.blocks import (
    action_values,
    actions,
    gradients,
    losses,
    minibatches,
    normalization,
    optimizers,
    parallel,
    q_policy,
    returns,
    settings,
    targets,
    trees,
)
from shoal.blocks.q_policy import Network, PolicyParams
from shoal.blocks.settings import setting, shared
from shoal.blocks.types import (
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
    embedding_size: int = shared("embedding_size", 32)
    num_blocks: int = shared("num_blocks", 2)
    num_heads: int = shared("num_heads", 0)
    memory: str = shared("memory", "none")
    memory_size: int = shared("memory_size", 64)
    activation: str = shared("activation", "relu")
    layer_norm: bool = shared("layer_norm", True)
    normalize_observations: bool = shared("normalize_observations", True)

    def __post_init__(self) -> None:
        settings.check(self)
        minibatches.check(self)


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
    choices, model = actions.Choices(spec), q_policy.model(spec, config, network)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        weights = model.init(key, stats)
        return State(weights, stats, optimizers.init(optimizer, hypers, weights))

    def best_value(_: PyTree, obs: Observation, q: Array) -> Array:
        return jnp.sum(q * targets.greedy(q, choices.mask(obs.action_mask)))

    def next_values(weights: hk.Params, stats: PyTree, rollout: Rollout) -> Array:
        """The best value after each step, [T, B]. The actor noted those that it went on to see."""
        steps = rollout.steps
        memories, _ = model.unroll(weights, stats, rollout.memory, steps.obs, steps.first)
        unseen = (steps.last & (steps.discount > 0)).at[-1].set(True)

        def judge(memory: PyTree, obs: Observation) -> Array:
            _, q = model.step(weights, stats, memory, obs, jnp.array(False))
            return best_value(memory, obs, q)

        def at_one_time(now: PyTree) -> Array:
            unseen, noted, *inputs = now
            judged = jax.lax.cond(unseen.any(), jax.vmap(judge), lambda *_: noted, *inputs)
            return jnp.where(unseen, judged, noted)

        noted = jnp.roll(steps.extras, -1, axis=0)
        return parallel.in_slices(at_one_time, (unseen, noted, memories, steps.next_obs))

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        steps, (weights, stats, opt_state) = rollout.steps, state
        v_t = next_values(weights, stats, rollout)
        target = jax.vmap(returns.lambda_returns, (1, 1, 1, 1, None), 1)(
            steps.reward, hypers.discount * steps.discount, steps.last, v_t, hypers.q_lambda
        )
        data = steps.obs, steps.first, steps.action, target

        def batch_loss(weights: hk.Params, data: PyTree, memory: PyTree) -> tuple[Array, Metrics]:
            obs, first, action, target = data
            _, q = model.unroll(weights, stats, memory, obs, first)
            q, action, target = trees.merge_leading((q, action, target))
            each = jax.vmap(loss)(q, jax.vmap(choices.encode)(action), target)
            return each["loss"].mean(), jax.tree.map(jnp.mean, each)

        chain = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)
        update = optimizers.gradient_step(chain, batch_loss)
        (weights, opt_state), metrics = minibatches.epochs(
            key, update, (weights, opt_state), data, rollout.memory, config, axis_name
        )
        stats = normalization.update_observations(stats, steps.obs.features, axis_name)
        return State(weights, stats, opt_state), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        return PolicyParams(state.weights, state.obs_stats, q_policy.epsilon(hypers, clock))

    actors = (q_policy.actor(model, choices, g, extras=best_value) for g in (False, True))
    return Agent(init, step, policy, *actors)
