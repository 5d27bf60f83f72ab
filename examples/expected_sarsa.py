"""A new agent from public blocks alone: Expected SARSA with a softmax policy, from replay.

From this folder: shoal-train --agent=import:expected_sarsa --env=gymnax:CartPole-v1 \
    --steps=50_000 --seeds=2 --sweep=temperature=0.03,0.3
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from shoal.blocks import actions, losses, networks, off_policy, optimizers, settings, targets
from shoal.blocks.distributions import Categorical
from shoal.blocks.replay import NStep, Sample
from shoal.blocks.types import Actor, ActorInput, Agent, Array, EnvSpec, Key, Observation


@dataclasses.dataclass(frozen=True)
class Config:
    num_envs: int = settings.shared("num_envs", 8)
    unroll_length: int = settings.shared("unroll_length", 1)
    num_updates: int = settings.shared("num_updates", 2)
    batch_size: int = settings.shared("batch_size", 64)
    replay_capacity: int = settings.shared("replay_capacity", 50_000)
    warmup_steps: int = settings.shared("warmup_steps", 500)
    n_step: int = settings.shared("n_step", 5)


@settings.hypers
class Hypers:
    learning_rate: float = settings.shared("learning_rate", 1e-3)
    discount: float = settings.shared("discount", 0.99)
    temperature: float = settings.setting(0.1, "That of the softmax policy.", above=0)


def step_loss(q: Array, choice: Array, step: NStep, q_t: Array, policy_t: Categorical) -> Array:
    target = targets.expected(step.reward, step.discount, q_t, policy_t.probs())
    return losses.squared_error(q[choice], target)


def make(spec: EnvSpec, config: Config) -> Agent:
    choices, trainer = actions.Choices(spec), off_policy.trainer(spec, config)
    torso = networks.Torso(spec, activation="relu")
    model = networks.model(spec, lambda obs: networks.dense(torso(obs), choices.size, 0.1))

    def softmax(weights: Any, temperature: Any, obs: Observation) -> tuple[Array, Categorical]:
        q = model.apply(weights, None, obs)
        return q, Categorical(q / temperature, choices.mask(obs.action_mask))

    def actor(greedy: bool) -> Actor:
        def act(key: Key, params: Any, memory: Any, seen: ActorInput) -> Any:
            _, policy = softmax(*params, seen.obs)
            return memory, choices.decode(policy.mode() if greedy else policy.sample(key)), ()

        return Actor(tuple, act)

    def init(key: Key, hypers: Hypers) -> Any:
        weights = model.init(key, None)
        opt_state = optimizers.adam(hypers.learning_rate).init(weights)
        return trainer.init(), (weights, jax.tree.map(jnp.copy, weights), opt_state)

    def step(key: Key, state: Any, rollout: Any, hypers: Hypers, clock: Any) -> Any:
        def update(key: Key, learner: Any, sample: Sample, count: Array) -> Any:
            weights, target, opt_state = learner

            def one(weights: Any, step: NStep) -> Array:
                q, choice = model.apply(weights, None, step.obs), choices.encode(step.action)
                following = softmax(target, hypers.temperature, step.next_obs)
                return step_loss(q, choice, step, *following)

            each = jax.vmap(one, (None, 0))
            loss, grads = jax.value_and_grad(lambda w: each(w, sample.items).mean())(weights)
            adam = optimizers.adam(hypers.learning_rate * (1 - clock.progress))
            weights, opt_state = optimizers.apply_gradients(adam, grads, weights, opt_state)
            target = optax.incremental_update(weights, target, 0.01)
            return (weights, target, opt_state), {"loss": loss}, None

        *after, metrics = trainer.step(key, *state, update, rollout, hypers.discount, clock)
        return tuple(after), metrics

    def policy(state: Any, hypers: Hypers, clock: Any) -> Any:
        _, (weights, _, _) = state
        return weights, jnp.where(off_policy.warming_up(config, clock), 1e9, hypers.temperature)

    return Agent(init, step, policy, actor(greedy=False), actor(greedy=True))
