"""Deep Q-learning from replay, for discrete actions, with its descendants as settings.

See "Human-level Control through Deep Reinforcement Learning" (Mnih et al., 2015). `C51`, `QRDQN`,
`IQN` and `RAINBOW` are the `Config`s of those agents. Each block cites the paper that it follows.
`DQN_REG` is from "Evolving Reinforcement Learning Algorithms" (Co-Reyes et al., 2021).
"""

import dataclasses
import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import (
    actions,
    exploration,
    munchausen,
    networks,
    normalization,
    off_policy,
    optimizers,
    q_policy,
    replay,
    schedules,
    settings,
    supports,
    targets,
)
from shoal.blocks.action_values import Atoms, Backup, chosen
from shoal.blocks.off_policy import Context, Learner
from shoal.blocks.q_network import Predict, QNetwork
from shoal.blocks.q_policy import Network, PolicyParams, ScaledParams
from shoal.blocks.settings import setting, shared, when
from shoal.blocks.types import (
    Agent,
    Clock,
    EnvSpec,
    Key,
    Metrics,
    PyTree,
    Rollout,
    Scalar,
    Transition,
)

__all__ = [
    "C51",
    "DQN_REG",
    "IQN",
    "QRDQN",
    "RAINBOW",
    "Config",
    "Hypers",
    "Learner",
    "Network",
    "PolicyParams",
    "Predict",
    "State",
    "loss",
    "make",
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.TorsoConfig):
    """The static settings, which shape the compiled program."""

    head: str = shared("head", "mean")
    double_q: bool = shared("double_q", True, when("munchausen", False))
    dueling: bool = shared("dueling", False)
    noisy: bool = shared("noisy", False)
    noise_scale: float = shared("noise_scale", 0.5)
    prioritized: bool = shared("prioritized", False)
    munchausen: bool = shared("munchausen", False)
    value_penalty: float = setting(
        0.0,
        "Adds the value of the action taken to the squared TD error, with this weight.",
        at_least=0,
    )
    n_step: int = shared("n_step", 3)
    target_update: str = shared("target_update", "hard")
    target_period: int = shared("target_period", 250, when("target_update", "hard"))
    num_atoms: int = shared("num_atoms", 51)
    min_value: float = shared("min_value", -math.inf)
    max_value: float = shared("max_value", math.inf)
    num_quantiles: int = shared("num_quantiles", 16)
    num_envs: int = shared("num_envs", 16)
    unroll_length: int = shared("unroll_length", 1)
    num_updates: int = shared("num_updates", 2)
    batch_size: int = shared("batch_size", 128)
    replay_capacity: int = shared("replay_capacity", 100_000)
    warmup_steps: int = shared("warmup_steps", 1000)
    max_repeat: int = shared("max_repeat", 100, when("munchausen", False))
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    optimizer_name: str = shared("optimizer_name", "adam")
    optimizer_epsilon: float = shared("optimizer_epsilon", 1e-5)
    activation: str = shared("activation", "swish")
    layer_norm: bool = shared("layer_norm", True)
    precision: str = shared("precision", "float32")
    normalize_observations: bool = shared("normalize_observations", True)
    normalize_rewards: bool = shared(
        "normalize_rewards", True, when("head", "mean", "quantile", "implicit")
    )

    def __post_init__(self) -> None:
        settings.check(self)
        off_policy.check(self)
        supports.check(self.min_value, self.max_value, self.num_atoms)


DQN_REG = Config(value_penalty=0.1, double_q=False)
C51 = Config(head="categorical", double_q=False)
QRDQN = Config(head="quantile", double_q=False)
IQN = Config(head="implicit", double_q=False, num_quantiles=8)
RAINBOW = Config(head="categorical", dueling=True, noisy=True, prioritized=True)


@settings.hypers
class Hypers:
    """The traced settings. A sweep over them compiles only once."""

    learning_rate: float = shared("learning_rate", 3e-3)
    discount: float = shared("discount", 0.99)
    max_grad_norm: float = shared("max_grad_norm", 10.0)
    huber_delta: float = shared("huber_delta", 10.0)
    quantile_delta: float = shared("quantile_delta", 1.0)
    polyak_rate: float = shared("polyak_rate", 0.01, when("target_update", "polyak"))
    epsilon_start: float = shared("epsilon_start", 1.0, when("noisy", False))
    epsilon_end: float = shared("epsilon_end", 0.05, when("noisy", False))
    epsilon_fraction: float = shared("epsilon_fraction", 0.3, when("noisy", False))
    priority_exponent: float = shared("priority_exponent", 0.5)
    importance_exponent: float = shared("importance_exponent", 0.4)
    munchausen_temperature: float = shared("munchausen_temperature", 0.03)
    munchausen_scale: float = shared("munchausen_scale", 0.9)
    munchausen_clip: float = shared("munchausen_clip", 1.0)


class State(NamedTuple):
    """An `off_policy.State`, plus what scales an adaptive support, or else the rewards."""

    learner: Learner
    obs_stats: PyTree
    buffer: replay.State
    return_stats: supports.Bounds | None = None
    reward_stats: normalization.RewardStats | None = None


def loss(
    keys: Key,
    online: Predict,
    target: Predict,
    step: replay.NStep,
    choices: actions.Choices,
    config: Config,
    hypers: Hypers,
    selector: Predict | None = None,
) -> Metrics:
    """Computes the Q-learning loss of one transition.

    Args:
      keys: the random keys for IQN's quantile levels, online and target, [2].
      online: the online network.
      target: the target network.
      step: the transition.
      choices: the env's actions.
      config: selects the head, and double Q-learning or Munchausen's target.
      hypers: the traced settings.
      selector: for double Q-learning, the online network out of training mode, if it has one.

    Returns:
      The `loss`, its `error` for priorities, the action's `value`, and C51's `edge_mass`.
    """
    q_tm1, q_t = online(step.obs, keys[0]), target(step.next_obs, keys[1])
    if config.munchausen:
        backup = munchausen.backup(target, step, choices, hypers)
    else:
        # Not `q_t.means()`: a maximum over the samples that are backed up would bias the target.
        q_select = ((selector or online) if config.double_q else target)(step.next_obs, None)
        greedy = targets.greedy(q_select.means(), choices.mask(step.next_obs.action_mask))
        backup = Backup(choices.encode(step.action), step.reward, step.discount, greedy)
    delta = hypers.huber_delta if config.head == "mean" else hypers.quantile_delta
    td_loss, error = q_tm1.loss(q_t, backup, delta)
    metrics = {"loss": td_loss, "error": error, "value": chosen(q_tm1.means(), backup.action)}
    if config.value_penalty:  # Halved, as the squared error is.
        metrics["loss"] += config.value_penalty * metrics["value"] / 2
    if isinstance(q_tm1, Atoms):
        metrics["edge_mass"] = chosen(q_tm1.edge_mass(), backup.action)
    return metrics


def make(
    spec: EnvSpec,
    config: Config,
    *,
    network: Network | None = None,
    optimizer: optimizers.OptimizerFn = optimizers.adam,
    axis_name: str | None = None,
) -> Agent:
    """Builds DQN, or one of its descendants, for an environment with discrete actions.

    Args:
      spec: the env's spec.
      config: the static settings.
      network: your own torso, which replaces all the hidden layers that `config` describes.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.rmsprop`.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The agent.
    """
    model = QNetwork(spec, config, network, precision=config.precision)
    optimizer = optimizers.configured(optimizer, config)
    choices, polyak = model.choices, config.target_update == "polyak"
    inner_steps = config.munchausen and config.n_step > 1
    trainer = off_policy.trainer(
        spec, config, prioritized=config.prioritized, axis_name=axis_name, inner_steps=inner_steps
    )

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        learner = off_policy.init_learner(optimizer, hypers, model.init(key, stats))
        bounds = supports.init(config.num_envs, axis_name) if model.adaptive_support else None
        scaled = config.normalize_rewards and config.head != "categorical"
        sizes = normalization.init_rewards() if scaled else None
        return State(learner, stats, trainer.init(), bounds, sizes)

    def update(
        key: Key, learner: Learner, sample: replay.Sample, context: Context[Hypers], scales: PyTree
    ) -> PyTree:
        (bounds, scale), stats, hypers = scales, context.obs_stats, context.hypers
        steps = sample.items.in_units_of(scale)
        bound, target_bound = (bounds.online, bounds.target) if bounds else (1.0, 1.0)
        # The batch shares each network's noise, and each transition has its own quantile levels.
        keys = jax.random.split(key, (1 + len(sample.slots), 2))
        target = model.bind(learner.target, stats, keys[0, 1], bound if polyak else target_bound)
        if inner_steps:
            add_bonuses = jax.vmap(munchausen.with_inner_bonuses, (None, 0, None, None))
            steps = add_bonuses(target, steps, choices, hypers)

        def losses(weights: hk.Params) -> Metrics:
            selector, online = (
                model.bind(w, stats, keys[0, 0], bound)
                for w in (weights, networks.training(weights, key))
            )

            def step_loss(level_keys: Key, step: replay.NStep) -> Metrics:
                return loss(level_keys, online, target, step, choices, config, hypers, selector)

            return jax.vmap(step_loss, axis_name=networks.BATCH)(keys[1:], steps)

        learner, *results = off_policy.td_step(learner, losses, sample, context, config.prioritized)
        weights = model.update_state(key, learner.weights, stats, steps.obs, axis_name)
        learner = learner._replace(weights=weights)
        return learner.polyak_update(hypers.polyak_rate) if polyak else learner, *results

    learn = off_policy.agent_step(trainer, update, config, optimizer, axis_name)

    def count_rewards(state: State, steps: Transition, hypers: Hypers) -> State:
        if sizes := state.reward_stats:
            sizes = normalization.update_rewards(sizes, steps.reward, axis_name)
            return state._replace(reward_stats=sizes)
        if not (bounds := state.return_stats):
            return state
        rewards = jnp.abs(steps.reward)
        margin: Scalar = 0.0
        if config.munchausen:
            rewards, margin = munchausen.with_largest_bonuses(rewards, choices.size, hypers)
        seen = rewards, steps.discount, hypers.discount
        return state._replace(return_stats=supports.update(bounds, *seen, margin, axis_name))

    def step(key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock) -> PyTree:
        state = count_rewards(state, rollout.steps, hypers)
        bounds, scale = state.return_stats, normalization.reward_scale(state.reward_stats)
        state, metrics = learn(key, state, rollout, hypers, clock, (bounds, scale))
        metrics["value"] *= scale
        if not polyak:
            due = schedules.crosses(clock, config, config.target_period)
            state = state._replace(learner=state.learner.hard_update(due))
            bounds = bounds and bounds._replace(target=jnp.where(due, bounds.online, bounds.target))
        return state._replace(return_stats=bounds), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams | ScaledParams:
        epsilon = 0.0 if config.noisy else q_policy.epsilon(hypers, clock)
        params = state.learner.weights, state.obs_stats, off_policy.epsilon(config, clock, epsilon)
        if state.reward_stats:
            return ScaledParams(*params, normalization.reward_scale(state.reward_stats))
        bounds = state.return_stats
        return ScaledParams(*params, bounds.online) if bounds else PolicyParams(*params)

    actors = model.actor(greedy=False), model.actor(greedy=True)
    agent = Agent(init, step, policy, *actors, model.predict, trainer.prefetcher, count_rewards)
    # An n-step return would count the log-policy of a repeated action n times.
    return exploration.with_repeats(agent, spec, 1 if config.munchausen else config.max_repeat)
