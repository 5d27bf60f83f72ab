"""Advantage-weighted regression (AWR), for discrete and bounded continuous actions.

See "Advantage-Weighted Regression: Simple and Scalable Off-Policy Reinforcement Learning" (Peng et
al., 2019). It replays sequences, regresses a value function on their lambda returns, and clones
their actions with weights exp(advantage / temperature). Returns and advantages come from the value
function as it was when the iteration began.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import (
    actions,
    actor_critic,
    losses,
    networks,
    normalization,
    off_policy,
    optimizers,
    replay,
    replicas,
    returns,
    settings,
    soft_policy,
    trees,
)
from shoal.blocks.critics import Network
from shoal.blocks.distributions import Distribution
from shoal.blocks.off_policy import Context, Learner
from shoal.blocks.settings import setting, shared
from shoal.blocks.soft_policy import PolicyParams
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
    Transition,
)

__all__ = ["Config", "Hypers", "Network", "PolicyParams", "State", "loss", "make"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    n_step: int = setting(
        16, "The steps in a replayed sequence, and so the most in a return.", at_least=1
    )
    batch_size: int = setting(16, "The number of sequences in each gradient step.", at_least=1)
    num_envs: int = shared("num_envs", 16)
    unroll_length: int = shared("unroll_length", 16)
    num_updates: int = shared("num_updates", 16)
    replay_capacity: int = shared("replay_capacity", 20000)
    warmup_steps: int = shared("warmup_steps", 1024)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    precision: str = shared("precision", "float32")
    normalize_observations: bool = shared("normalize_observations", True)
    normalize_returns: bool = shared("normalize_returns", True)

    def __post_init__(self) -> None:
        settings.check(self)
        off_policy.check(self, self.n_step)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 0.002)
    discount: float = shared("discount", 0.99)
    td_lambda: float = shared("td_lambda", 0.8)
    max_grad_norm: float = shared("max_grad_norm", math.inf)
    advantage_temperature: float = setting(
        1.0, "Beta, which divides the standardised advantages.", above=0
    )
    max_weight: float = setting(20.0, "The largest weight of a cloned action.", above=0)


class State(NamedTuple):
    """An `off_policy.State`, whose weights are (policy, value), plus the statistics of returns."""

    learner: Learner
    obs_stats: PyTree
    buffer: replay.State
    return_stats: normalization.ReturnStats


def loss(
    policy: Distribution,
    value: Array,
    action: Array,
    target: Array,
    advantage: Array,
    hypers: Hypers,
) -> Metrics:
    """Computes the two regressions of one step.

    Args:
      policy: the policy at the step's observation.
      value: that observation's value.
      action: the action taken, as the policy's sample.
      target: the lambda return.
      advantage: the standardised advantage.
      hypers: the traced settings.

    Returns:
      The total `loss`, with its parts and the policy's entropy, all scalars.
    """
    # The exponent is clipped, and not the weight, which could first overflow.
    exponent = jnp.minimum(advantage / hypers.advantage_temperature, jnp.log(hypers.max_weight))
    policy_loss = losses.policy_gradient(policy.log_prob(action), jnp.exp(exponent))
    value_loss = losses.squared_error(value, target)
    parts = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": policy.entropy()}
    return parts | {"loss": policy_loss + value_loss}


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds AWR for an environment with discrete or bounded continuous actions.

    Args:
      spec: the env's spec.
      config: the static settings.
      network: your own torso, as for `sac.make`. It is always given None as the action.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.adamw`.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    space = actions.simplified(spec)
    embed = networks.embedder(networks.Torso.of(spec, config), network, "obs", "action")
    actor = soft_policy.model(spec, embed, config.precision, squash=False)

    def value(obs: Observation) -> Array:
        return networks.dense(embed(obs, None), 1, 0.1, "value")[0]

    models = actor, networks.model(spec, value, config.precision, critic=True)
    trainer = off_policy.trainer(spec, config, length=config.n_step, axis_name=axis_name)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        weights: PyTree = tuple(
            m.init(k, stats) for m, k in zip(models, jax.random.split(key), strict=True)
        )
        return_stats = normalization.init_returns(
            replicas.share("num_envs", config.num_envs, axis_name)
        )
        return State(
            off_policy.init_learner(optimizer, hypers, weights), stats, trainer.init(), return_stats
        )

    def update(
        key: Key, learner: PyTree, sample: replay.Sample, context: Context[Hypers], scale: Array
    ) -> PyTree:
        stats, hypers, sequences = context.obs_stats, context.hypers, sample.items
        frozen = jax.vmap(functools.partial(models[1].apply, learner.target[1], stats))
        target = jax.vmap(returns.lambda_returns, (0, 0, 0, 0, None))(
            sequences.reward / scale,
            hypers.discount * sequences.discount,
            sequences.last,
            jax.vmap(frozen)(sequences.next_obs),
            hypers.td_lambda,
        ).ravel()
        obs, taken = trees.merge_leading((sequences.obs, sequences.action))
        advantage = normalization.standardize(target - frozen(obs), axis_name)

        def batch_loss(weights: hk.Params) -> tuple[Array, Metrics]:
            pairs = zip(models, networks.training(weights, key), strict=True)
            policy, value = (
                jax.vmap(functools.partial(m.apply, own, stats), axis_name=networks.BATCH)(obs)
                for m, own in pairs
            )
            inputs = policy, value, jax.vmap(space.encode)(taken), target, advantage
            metrics = jax.vmap(functools.partial(loss, hypers=hypers))(*inputs)
            metrics = jax.tree.map(jnp.mean, metrics | {"value": scale * value})
            return metrics["loss"], metrics

        learner, metrics = learner.gradient_step(context.optimizer, batch_loss)
        pairs = zip(models, learner.weights, strict=True)
        weights = tuple(
            m.update_state(key, own, stats, obs, axis_name=axis_name) for m, own in pairs
        )
        return learner._replace(weights=weights), metrics, None

    learn = off_policy.agent_step(trainer, update, config, optimizer, axis_name)

    def count_rewards(state: State, steps: Transition, hypers: Hypers) -> State:
        seen = state.return_stats, steps, config, hypers.discount
        return state._replace(return_stats=actor_critic.scale_rewards(*seen, axis_name)[0])

    def step(key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock) -> PyTree:
        state = count_rewards(state, rollout.steps, hypers)
        scale = actor_critic.value_scale(state.return_stats, config)
        state, metrics = learn(key, state, rollout, hypers, clock, scale)
        learner = state.learner._replace(target=jax.tree.map(jnp.copy, state.learner.weights))
        return state._replace(learner=learner), metrics

    def policy(state: PyTree, hypers: Hypers, clock: Clock) -> PolicyParams:
        warming_up = off_policy.warming_up(config, clock)
        return PolicyParams(state.learner.weights[0], state.obs_stats, warming_up)

    actors = soft_policy.actors(spec, actor)
    predict = soft_policy.predictor(actor)
    return Agent(init, step, policy, *actors, predict, trainer.prefetcher, count_rewards)
