"""Deep Q-learning from replay, for discrete actions, with its descendants as settings.

See "Human-level Control through Deep Reinforcement Learning" (Mnih et al., 2015). `C51`, `QRDQN`,
`IQN` and `RAINBOW` are the `Config`s of those agents; each block cites the paper that it follows.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from shoal.blocks import (
    actions,
    distributions,
    gradients,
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
    trees,
)
from shoal.blocks.action_values import ActionValues, Atoms, Backup, Means, Quantiles, chosen
from shoal.blocks.errors import InputError
from shoal.blocks.off_policy import Learner
from shoal.blocks.q_policy import Network, PolicyParams
from shoal.blocks.settings import setting, shared, when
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
    Scalar,
    Transition,
)

__all__ = [
    "C51",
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

_ATOMS, _QUANTILES = when("head", "categorical"), when("head", "quantile", "implicit")
_MUNCHAUSEN = when("munchausen", True)
_EPSILON = when("noisy", False)


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings that shape the compiled program."""

    head: str = setting(
        "mean",
        "What is predicted of a return: its mean, or its distribution as in C51, QR-DQN or IQN.",
        choices=("mean", "categorical", "quantile", "implicit"),
    )
    double_q: bool = shared("double_q", True, when("munchausen", False))
    dueling: bool = shared("dueling", False)
    noisy: bool = setting(False, "Explore by noisy layers, not by random actions.")
    prioritized: bool = shared("prioritized", False)
    munchausen: bool = setting(False, "Add the scaled log-policy to rewards, with soft targets.")
    n_step: int = shared("n_step", 1)
    target_update: str = setting(
        "hard", "How the target network follows.", choices=("hard", "polyak")
    )
    target_period: int = shared("target_period", 500, when("target_update", "hard"))
    num_atoms: int = setting(51, "Points in the support of returns.", at_least=2, only=_ATOMS)
    min_value: float = setting(
        -math.inf,
        "The lowest discounted return in the support; -inf follows the returns seen.",
        at_least=-math.inf,
        only=_ATOMS,
    )
    max_value: float = setting(
        math.inf,
        "The highest discounted return in the support; inf follows the returns seen.",
        at_most=math.inf,
        only=_ATOMS,
    )
    num_quantiles: int = setting(16, "Quantiles in each prediction.", at_least=1, only=_QUANTILES)
    num_envs: int = shared("num_envs", 16)
    unroll_length: int = shared("unroll_length", 1)
    num_updates: int = shared("num_updates", 2)
    batch_size: int = shared("batch_size", 128)
    replay_capacity: int = shared("replay_capacity", 100_000)
    warmup_steps: int = shared("warmup_steps", 1000)
    learning_rate_schedule: str = shared("learning_rate_schedule", "linear")
    network: str = shared("network", "auto")
    hidden_sizes: tuple[int, ...] = shared("hidden_sizes", (64, 64))
    conv_channels: tuple[int, ...] = shared("conv_channels", (16,))
    conv_scale: float = shared("conv_scale", 1.0)
    embedding_size: int = shared("embedding_size", 32)
    num_blocks: int = shared("num_blocks", 2)
    num_heads: int = shared("num_heads", 0)
    activation: str = shared("activation", "relu")
    normalize_observations: bool = shared("normalize_observations", False)

    def __post_init__(self) -> None:
        settings.check(self)
        off_policy.check(self)
        if self.min_value >= self.max_value:
            raise InputError(
                f"min_value = {self.min_value} must be below max_value = {self.max_value}."
            )


C51 = Config(head="categorical", double_q=False)
QRDQN = Config(head="quantile", double_q=False)
IQN = Config(head="implicit", double_q=False, num_quantiles=8)
RAINBOW = Config(head="categorical", dueling=True, noisy=True, prioritized=True, n_step=3)


@settings.hypers
class Hypers:
    """The settings that are traced, so that a sweep over them compiles once."""

    learning_rate: float = shared("learning_rate", 2e-3)
    discount: float = shared("discount", 0.99)
    max_grad_norm: float = shared("max_grad_norm", 10.0)
    huber_delta: float = setting(
        10.0, "The error at which the loss turns linear.", above=0, only=when("head", "mean")
    )
    quantile_delta: float = setting(
        1.0, "The error at which the quantile loss turns linear.", above=0, only=_QUANTILES
    )
    polyak_rate: float = shared("polyak_rate", 0.01, when("target_update", "polyak"))
    epsilon_start: float = shared("epsilon_start", 1.0, _EPSILON)
    epsilon_end: float = shared("epsilon_end", 0.05, _EPSILON)
    epsilon_fraction: float = shared("epsilon_fraction", 0.2, _EPSILON)
    priority_exponent: float = shared("priority_exponent", 0.5)
    importance_exponent: float = shared("importance_exponent", 0.4)
    munchausen_temperature: float = setting(
        0.03, "The temperature of the softmax policy.", above=0, only=_MUNCHAUSEN
    )
    munchausen_scale: float = setting(
        0.9, "The log-policy's weight.", at_least=0, at_most=1, only=_MUNCHAUSEN
    )
    munchausen_clip: float = setting(
        1.0,
        "The log-policy times the temperature is clipped at minus this.",
        at_least=0,
        only=_MUNCHAUSEN,
    )


class State(NamedTuple):
    """As `off_policy.State`. `return_stats` is None unless a support follows the returns."""

    learner: Learner
    obs_stats: PyTree
    buffer: replay.State
    return_stats: supports.Bounds | None = None


Predict: TypeAlias = Callable[[Observation, Key | None], ActionValues]
"""A network with its weights. The key draws IQN's quantile levels; with None they are even."""


def loss(
    keys: Key,
    online: Predict,
    target: Predict,
    step: replay.NStep,
    choices: actions.Choices,
    config: Config,
    hypers: Hypers,
) -> Metrics:
    """The `loss` of one step, its `error`, and the `value` of its action, from two keys."""
    now, following = online(step.obs, keys[0]), target(step.next_obs, keys[1])
    # The next action is judged apart from `following`. A maximum over the very draws that are then
    # backed up would add their noise to every target.
    judge = online if config.double_q and not config.munchausen else target
    q_t, reward = judge(step.next_obs, None).means(), step.reward
    choice = choices.encode(step.action)
    mask, next_mask = choices.mask(step.obs.action_mask), choices.mask(step.next_obs.action_mask)
    if config.munchausen:
        tau = hypers.munchausen_temperature
        before = distributions.Categorical(target(step.obs, None).means() / tau, mask)
        after = distributions.Categorical(q_t / tau, next_mask)
        reward += targets.munchausen(
            before,
            choice,
            after,
            step.discount,
            tau,
            hypers.munchausen_scale,
            hypers.munchausen_clip,
        )
        probs = after.probs()
    else:
        probs = targets.greedy(q_t, next_mask)
    backup = Backup(choice, reward, step.discount, probs)
    delta = hypers.huber_delta if config.head == "mean" else hypers.quantile_delta
    total, error = now.loss(following, backup, delta)
    metrics = {"loss": total, "error": error, "value": chosen(now.means(), choice)}
    if isinstance(now, Atoms):
        metrics["edge_mass"] = chosen(now.edge_mass(), choice)
    return metrics


def _with_inner_bonuses(
    window: replay.Window, target: Predict, choices: actions.Choices, hypers: Hypers
) -> replay.NStep:
    """A window as one step, with each inner step's entropy bonus and scaled log-policy added."""
    tau, scale, clip = (
        hypers.munchausen_temperature,
        hypers.munchausen_scale,
        hypers.munchausen_clip,
    )

    def bonus(obs: Observation, action: Array) -> Array:
        logits, mask = target(obs, None).means() / tau, choices.mask(obs.action_mask)
        policy = distributions.Categorical(logits, mask)
        # Both terms belong to this step's own observation, so neither is discounted further.
        return targets.munchausen(policy, choices.encode(action), policy, 1.0, tau, scale, clip)

    return window.with_bonuses(jax.vmap(bonus)(window.obs, window.action))


def _model(spec: EnvSpec, config: Config, size: int, network: Network | None) -> networks.Model:
    """A model of (observation, key for noise, key for levels, bound on returns).

    A key of None draws nothing. The bound scales the atoms, and cannot change which action is best.
    """
    # The last hidden layer is the head's, so that dueling and noise have it, as in the papers.
    trunk, hidden_sizes = config.hidden_sizes[:-1], () if network else config.hidden_sizes[-1:]
    torso = networks.Torso.of(spec, config)
    if config.head == "implicit" and not trunk and torso.kind == "mlp":
        trunk = config.hidden_sizes  # Levels multiply an embedding, and raw features may be 0.
    embed = networks.embedder(dataclasses.replace(torso, hidden_sizes=trunk), network, "obs")

    def predict(
        obs: Observation, noise_key: Key | None, level_key: Key | None, bound: Scalar = 1.0
    ) -> ActionValues:
        x, n = embed(obs), config.num_quantiles
        levels = (jnp.arange(n) + 0.5) / n
        layer = networks.noisy_layers(noise_key) if config.noisy else None

        def head(x: Array, outputs: int) -> Array:
            return networks.q_head(
                x,
                (size, outputs),
                hidden_sizes,
                config.activation,
                dueling=config.dueling,
                layer=layer,
            )

        if config.head == "mean":
            return Means(head(x, 1)[:, 0])
        if config.head == "categorical":
            support = supports.atoms(config.min_value, config.max_value, config.num_atoms, bound)
            return Atoms(head(x, config.num_atoms), support)
        if config.head == "quantile":
            return Quantiles(head(x, n), levels)
        levels = levels if level_key is None else jax.random.uniform(level_key, (n,))
        return Quantiles(head(networks.with_levels(x, levels), 1)[..., 0].T, levels)

    return networks.model(spec, predict)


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
      config: the settings that shape the program.
      network: your own torso, in place of all the hidden layers that `config` describes.
      optimizer: a function from the learning rate to an optax optimiser, such as `optax.rmsprop`.
      axis_name: of the devices that one run's data is split over, if it is.
    """
    choices = actions.Choices(spec)
    model = _model(spec, config, choices.size, network)
    inner_steps = config.munchausen and config.n_step > 1
    trainer = off_policy.trainer(
        spec, config, prioritized=config.prioritized, axis_name=axis_name, inner_steps=inner_steps
    )
    adaptive = config.head == "categorical" and math.isinf(config.max_value - config.min_value)

    def make_actor(greedy: bool) -> Actor:
        def act(
            key: Key, params: PolicyParams, memory: PyTree, seen: ActorInput
        ) -> tuple[PyTree, Array, PyTree]:
            key, noise = jax.random.split(key) if config.noisy and not greedy else (key, None)
            q = model.apply(params.weights, params.obs_stats, seen.obs, noise, None).means()
            epsilon = None if greedy else params.epsilon
            return memory, q_policy.choose(key, choices, q, seen.obs, epsilon), ()

        return Actor(tuple, act)

    def init(key: Key, hypers: Hypers) -> State:
        stats = normalization.init_observations(spec, config.normalize_observations)
        weights = model.init(key, stats, key, None)
        bounds = supports.init(config.num_envs, axis_name) if adaptive else None
        learner = off_policy.init_learner(optimizer, hypers, weights)
        return State(learner, stats, trainer.init(), bounds)

    def update_bounds(
        bounds: supports.Bounds, steps: Transition, hypers: Hypers
    ) -> supports.Bounds:
        sizes, margin = jnp.abs(steps.reward), 0.0
        if config.munchausen:  # Its values hold every entropy bonus, and one log-policy.
            sizes += hypers.munchausen_temperature * math.log(choices.size)
            margin = hypers.munchausen_scale * hypers.munchausen_clip
        return supports.update(bounds, sizes, steps.discount, hypers.discount, margin, axis_name)

    @gradients.differentiable
    def step(
        key: Key, state: State, rollout: Rollout, hypers: Hypers, clock: Clock
    ) -> tuple[State, Metrics]:
        stats = normalization.update_observations(
            state.obs_stats, rollout.steps.obs.features, axis_name
        )
        chain = optimizers.scheduled(optimizer, config, hypers, clock, axis_name)
        correction = schedules.linear(clock.progress, hypers.importance_exponent, 1.0)
        bounds = state.return_stats and update_bounds(state.return_stats, rollout.steps, hypers)
        bound, target_bound = (bounds.online, bounds.target) if bounds else (1.0, 1.0)
        if config.target_update == "polyak":
            target_bound = bound

        def update(key: Key, learner: Learner, sample: replay.Sample, _: Array) -> Any:
            # A batch shares each network's noise, and each of its steps has levels of its own.
            keys = jax.random.split(key, (1 + len(sample.slots), 2))

            def bind(weights: hk.Params, noise: Key, bound: Scalar) -> Predict:
                return lambda obs, levels: model.apply(weights, stats, obs, noise, levels, bound)

            steps, lagging = sample.items, bind(learner.target, keys[0, 1], target_bound)
            if inner_steps:
                steps = jax.vmap(lambda w: _with_inner_bonuses(w, lagging, choices, hypers))(steps)

            def batch_loss(weights: hk.Params) -> tuple[Array, Metrics]:
                both = bind(weights, keys[0, 0], bound), lagging
                one = jax.vmap(lambda own, step: loss(own, *both, step, choices, config, hypers))
                each = one(keys[1:], steps)
                if config.prioritized:
                    each["loss"] *= replay.importance_weights(
                        sample.probabilities, correction, axis_name
                    )
                return each["loss"].mean(), each

            grads, each = jax.grad(batch_loss, has_aux=True)(learner.weights)
            weights, opt_state = optimizers.apply_gradients(
                chain, grads, learner.weights, learner.opt_state
            )
            target = learner.target
            if config.target_update == "polyak":
                target = optax.incremental_update(weights, target, hypers.polyak_rate)
            priorities = (each.pop("error") + 1e-6) ** hypers.priority_exponent
            return Learner(weights, target, opt_state), jax.tree.map(jnp.mean, each), priorities

        buffer, learner, metrics = trainer.step(
            key, state.buffer, state.learner, update, rollout, hypers.discount, clock
        )
        if config.target_update == "hard":
            due = schedules.crosses(clock, config, config.target_period)
            learner = learner._replace(target=trees.select(due, learner.weights, learner.target))
            bounds = bounds and bounds._replace(target=jnp.where(due, bound, target_bound))
        return State(learner, stats, buffer, bounds), metrics

    def policy(state: State, hypers: Hypers, clock: Clock) -> PolicyParams:
        epsilon = 0.0 if config.noisy else q_policy.epsilon(hypers, clock)
        epsilon = jnp.where(off_policy.warming_up(config, clock), jnp.float32(1), epsilon)
        return PolicyParams(state.learner.weights, state.obs_stats, epsilon)

    return Agent(init, step, policy, make_actor(greedy=False), make_actor(greedy=True))
