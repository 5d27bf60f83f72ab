"""MuZero with Gumbel search, for discrete or bounded continuous actions.

See "Mastering Atari, Go, Chess and Shogi by Planning with a Learned Model" (Schrittwieser et al.,
2020). It searches in a latent model, which is unrolled along replayed actions to predict their
rewards, terminations, n-step returns and search policies. Returns bootstrap from a target network,
as in MuZero Reanalyze, and are regressed in normalised units.
"""

import dataclasses
import functools
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal.blocks import (
    actions,
    distributions,
    losses,
    networks,
    normalization,
    off_policy,
    optimizers,
    planning,
    replay,
    replicas,
    returns,
    settings,
    trees,
)
from shoal.blocks.distributions import Distribution
from shoal.blocks.latent_model import LatentModel
from shoal.blocks.off_policy import Context, Learner
from shoal.blocks.q_policy import Network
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
    Transition,
)

__all__ = ["Config", "Hypers", "Network", "PolicyParams", "State", "loss", "make"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    latent_size: int = setting(32, "The size of the model's latent state.", at_least=2)
    model_steps: int = setting(
        3, "The steps that the model is unrolled for in learning.", at_least=1
    )
    batch_size: int = setting(64, "The number of sequences in each gradient step.", at_least=1)
    num_simulations: int = shared("num_simulations", 8)
    num_candidates: int = shared("num_candidates", 8)
    prior_temperature: float = shared("prior_temperature", 1.0)
    n_step: int = shared("n_step", 5)
    num_envs: int = shared("num_envs", 16)
    unroll_length: int = shared("unroll_length", 4)
    num_updates: int = shared("num_updates", 4)
    replay_capacity: int = shared("replay_capacity", 20000)
    warmup_steps: int = shared("warmup_steps", 1024)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    precision: str = shared("precision", "float32")
    normalize_observations: bool = shared("normalize_observations", True)

    def __post_init__(self) -> None:
        settings.check(self)
        off_policy.check(self, self.model_steps + self.n_step)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 3e-3)
    discount: float = shared("discount", 0.99)
    value_weight: float = shared("value_weight", 0.1)
    value_cost: float = shared("value_cost", 10.0)
    polyak_rate: float = shared("polyak_rate", 0.05)
    max_grad_norm: float = shared("max_grad_norm", 5.0)


class State(NamedTuple):
    """An `off_policy.State`, plus the statistics of (returns, rewards) that scale predictions."""

    learner: Learner
    obs_stats: PyTree
    buffer: replay.State
    return_stats: tuple[normalization.ReturnStats, normalization.ReturnStats]


class PolicyParams(NamedTuple):
    """Everything that acting needs. The scales convert predictions to the env's reward units."""

    weights: hk.Params
    obs_stats: PyTree
    value_scale: Array
    reward_scale: Array
    discount: Array
    value_weight: Array


def loss(
    model: LatentModel,
    params: PolicyParams,
    steps: Transition,
    v_t: Array,
    config: Config,
    hypers: Hypers,
) -> Metrics:
    """Unrolls the model along one sequence, and computes its losses up to the episode's end.

    The latent state after a time limit learns the value of the final observation.

    Args:
      model: the model.
      params: its weights, the observation statistics and the scales.
      steps: the sequence, whose extras are its searches' (probs, samples), [model_steps + n_step].
      v_t: the values of its next observations, in the rewards' units, of the same length.
      config: how far to unroll, and the n of the returns.
      hypers: the traced settings.

    Returns:
      The total `loss` and its parts, each a mean over the latent states, and the root's `value`.
    """
    count, weights = config.model_steps, params.weights
    discount_t = hypers.discount * steps.discount
    target = returns.n_step_returns(steps.reward, discount_t, steps.last, v_t, config.n_step)

    root = model.represent(weights, params.obs_stats, trees.take(steps.obs, 0))
    outcomes = model.unroll(weights, root, steps.action[:count])
    prior, value = model.predict(weights, root)
    priors, values = jax.vmap(functools.partial(model.predict, weights))(outcomes.latent)

    now, following = trees.take(steps, slice(count)), slice(1, count + 1)
    is_real = jnp.cumsum(now.last) - now.last == 0
    value_targets = jnp.where(now.last, v_t[:count], target[following]) / params.value_scale
    errors = losses.squared_error(values, value_targets) * (is_real & (now.discount != 0))
    misfits = jax.vmap(planning.loss)(priors, *trees.take(steps.extras, following))
    totals = {
        "policy_loss": planning.loss(prior, *trees.take(steps.extras, 0))
        + jnp.sum(misfits, where=is_real & ~now.last),
        "value_loss": losses.squared_error(value, target[0] / params.value_scale) + errors.sum(),
        "reward_loss": jnp.sum(
            losses.squared_error(outcomes.reward, now.reward / params.reward_scale), where=is_real
        ),
        "termination_loss": jnp.sum(
            optax.sigmoid_binary_cross_entropy(outcomes.continues, now.discount), where=is_real
        ),
    }
    parts = {name: total / (count + 1) for name, total in totals.items()}
    total = sum(parts.values()) + (hypers.value_cost - 1) * parts["value_loss"]
    return parts | {"loss": total, "value": params.value_scale * value}


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds MuZero for an environment with discrete or bounded continuous actions.

    Args:
      spec: the env's spec.
      config: the static settings.
      network: your own torso, from an observation to an embedding, for the representation.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.adamw`.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    space, model = actions.simplified(spec), LatentModel(spec, config, network)
    extras: PyTree = jnp.zeros(space.size), None
    if isinstance(space, actions.UnitBox):
        extras = jnp.zeros(config.num_candidates), jnp.zeros((config.num_candidates, space.size))
    length = config.model_steps + config.n_step
    trainer = off_policy.trainer(spec, config, length=length, extras=extras, axis_name=axis_name)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        learner = off_policy.init_learner(optimizer, hypers, model.init(key, stats))
        size = replicas.share("num_envs", config.num_envs, axis_name)
        scales = normalization.init_returns(size), normalization.init_returns(size)
        return State(learner, stats, trainer.init(), scales)

    def evaluate(params: PolicyParams, latent: Observation) -> tuple[Distribution, Array]:
        prior, value = model.predict(params.weights, latent)
        return prior, params.value_scale * value

    def observe(params: PolicyParams, obs: Observation) -> tuple[Distribution, Array]:
        return evaluate(params, model.represent(params.weights, params.obs_stats, obs))

    def act(
        key: Key, params: PolicyParams, memory: PyTree, inputs: ActorInput, greedy: bool
    ) -> PyTree:
        seen = model.represent(params.weights, params.obs_stats, inputs.obs)
        evaluator, root = functools.partial(evaluate, params), (Observation(seen.features), seen)
        imagine = model.env_step(params.weights, params.reward_scale)
        action, *found = planning.search(
            key, imagine, space, evaluator, root, params, config, greedy
        )
        return memory, action, tuple(found)

    def update(
        key: Key, learner: Learner, sample: replay.Sample, context: Context[Hypers], scales: PyTree
    ) -> PyTree:
        stats, hypers, sequences = context.obs_stats, context.hypers, sample.items
        frozen = PolicyParams(learner.target, stats, *scales)
        v_t = jax.vmap(jax.vmap(lambda obs: observe(frozen, obs)[1]))(sequences.next_obs)

        def batch_loss(weights: hk.Params) -> tuple[Array, Metrics]:
            params = frozen._replace(weights=networks.training(weights, key))
            each = functools.partial(loss, model, params, config=config, hypers=hypers)
            metrics = jax.vmap(each, axis_name=networks.BATCH)(sequences, v_t)
            return metrics["loss"].mean(), jax.tree.map(jnp.mean, metrics)

        learner, metrics = learner.gradient_step(context.optimizer, batch_loss)
        roots = jax.tree.map(lambda x: x[:, 0], sequences.obs)
        weights = model.update_state(key, learner.weights, stats, roots, axis_name)
        return learner._replace(weights=weights).polyak_update(hypers.polyak_rate), metrics, None

    learn = off_policy.agent_step(trainer, update, config, optimizer, axis_name)

    def count_rewards(state: State, steps: Transition, hypers: Hypers) -> State:
        add = functools.partial(normalization.update_returns, axis_name=axis_name)
        of_returns = add(state.return_stats[0], steps.reward, steps.last, hypers.discount)
        of_rewards = add(state.return_stats[1], steps.reward, steps.last, 0.0)
        return state._replace(return_stats=(of_returns, of_rewards))

    def step(key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock) -> PyTree:
        state = count_rewards(state, rollout.steps, hypers)
        return learn(key, state, rollout, hypers, clock, policy(state, hypers, clock)[2:])

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        scales = map(normalization.return_scale, state.return_stats)
        numbers = map(jnp.float32, (*scales, hypers.discount, hypers.value_weight))
        return PolicyParams(state.learner.weights, state.obs_stats, *numbers)

    def predict(params: PolicyParams, memory: PyTree, inputs: ActorInput) -> dict[str, Array]:
        prior, value = observe(params, inputs.obs)
        return distributions.predictions(prior) | {"value": value}

    actor, greedy = (Actor(tuple, functools.partial(act, greedy=g)) for g in (False, True))
    return Agent(init, step, policy, actor, greedy, predict, trainer.prefetcher, count_rewards)
