"""A new agent from public blocks alone: Expected SARSA with a softmax policy, from replay.

From this folder: shoal-train --agent=import:expected_sarsa --env=gymnax:CartPole-v1 \
    --steps=50_000 --seeds=2 --sweep=temperature=0.03,0.3
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from shoal.blocks import actions, losses, networks, off_policy, optimizers, settings, targets
from shoal.blocks.distributions import Categorical
from shoal.blocks.off_policy import Context, Learner, State
from shoal.blocks.replay import NStep, Sample
from shoal.blocks.types import Actor, ActorInput, Agent, Array, Clock, EnvSpec, Key, PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    num_envs: int = settings.shared("num_envs", 8)
    unroll_length: int = settings.shared("unroll_length", 1)
    num_updates: int = settings.shared("num_updates", 2)
    batch_size: int = settings.shared("batch_size", 64)
    replay_capacity: int = settings.shared("replay_capacity", 50_000)
    warmup_steps: int = settings.shared("warmup_steps", 500)
    n_step: int = settings.shared("n_step", 5)
    learning_rate_schedule: str = settings.shared("learning_rate_schedule", "linear")


@settings.hypers
class Hypers:
    learning_rate: float = settings.shared("learning_rate", 1e-3)
    discount: float = settings.shared("discount", 0.99)
    max_grad_norm: float = settings.shared("max_grad_norm", math.inf)
    temperature: float = settings.setting(0.1, "The temperature of the softmax policy.", above=0)


def step_loss(q: Array, choice: Array, step: NStep, q_t: Array, policy_t: Categorical) -> Array:
    target = targets.expected(step.reward, step.discount, q_t, policy_t.probs())
    return losses.squared_error(q[choice], target)


def make(spec: EnvSpec, config: Config) -> Agent:
    choices, trainer = actions.Choices(spec), off_policy.trainer(spec, config)
    torso = networks.Torso(spec, activation="relu")
    model = networks.model(spec, lambda obs: networks.dense(torso(obs), choices.size, 0.1))

    def softmax(weights: PyTree, temperature: Array, obs: PyTree) -> tuple[Array, Categorical]:
        q = model.apply(weights, None, obs)
        return q, Categorical(q / temperature, choices.mask(obs.action_mask))

    def actor(greedy: bool) -> Actor:
        def act(key: Key, params: PyTree, memory: PyTree, inputs: ActorInput) -> PyTree:
            _, policy = softmax(*params, inputs.obs)
            return memory, choices.decode(policy.mode() if greedy else policy.sample(key)), ()

        return Actor(tuple, act)

    def init(key: Key, hypers: Hypers) -> State:
        learner = off_policy.init_learner(optimizers.adam, hypers, model.init(key, None))
        return State(learner, obs_stats=None, buffer=trainer.init())

    def update(key: Key, learner: Learner, sample: Sample, context: Context) -> PyTree:
        def transition_loss(weights: PyTree, step: NStep) -> Array:
            q_t, policy_t = softmax(learner.target, context.hypers.temperature, step.next_obs)
            q, choice = model.apply(weights, None, step.obs), choices.encode(step.action)
            return step_loss(q, choice, step, q_t, policy_t)

        def batch_loss(weights: PyTree) -> PyTree:
            loss = jax.vmap(transition_loss, (None, 0))(weights, sample.items).mean()
            return loss, {"loss": loss}

        updated, metrics = learner.gradient_step(context.optimizer, batch_loss)
        return updated.polyak_update(0.01), metrics, None  # None: no priorities

    def policy(state: State, hypers: Hypers, clock: Clock) -> PyTree:
        temperature = jnp.where(off_policy.warming_up(config, clock), 1e9, hypers.temperature)
        return state.learner.weights, temperature

    step = off_policy.agent_step(trainer, update, config, optimizers.adam)
    return Agent(init, step, policy, actor(greedy=False), actor(greedy=True))
