"""Sequential Monte Carlo search from one state, with the env's own step function as the model.

See "SPO: Sequential Monte Carlo Policy Optimisation" (Macfarlane et al., 2024).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from shoal.blocks import trees
from shoal.blocks.distributions import Distribution
from shoal.blocks.types import Array, EnvStep, Key, Observation, PyTree, Scalar

__all__ = ["Particles", "search"]


class Particles(NamedTuple):
    """The result of a search with N particles.

    Attributes:
      samples: each particle's first action, as the policy's raw sample, [N, ...].
      weights: the share of the final weight that descends from each, [N].
      advantages: each one's advantage over the steps before any resampling, [N].
    """

    samples: Array
    weights: Array
    advantages: Array

    def best(self) -> Array:
        """Finds the sample with the most weight, counting equal samples as one.

        Returns:
          That sample.
        """
        flat = self.samples.reshape(len(self.weights), -1)
        return self.samples[jnp.argmax((flat[:, None] == flat[None]).all(axis=2) @ self.weights)]


class _Particle(NamedTuple):
    env_state: PyTree
    action: Array
    value: Array
    discount: Array  # From the root to here, or 0 after the episode's end.
    origin: Array


def _resample(key: Key, weights: Array) -> Array:
    """Returns indices by systematic resampling, under which equal weights keep every particle."""
    points = (jnp.arange(len(weights)) + jax.random.uniform(key, minval=1e-3, maxval=0.999)) / len(
        weights
    )
    return (jnp.cumsum(weights)[None, :-1] < points[:, None]).sum(axis=1)


def search(
    key: Key,
    env_step: EnvStep,
    evaluator: Callable[[Observation], tuple[Distribution, Array]],
    env_state: PyTree,
    obs: Observation,
    discount: Scalar,
    temperature: Scalar,
    *,
    num_particles: int,
    num_rounds: int,
    round_length: int,
) -> Particles:
    """Rolls out particles of a policy, and weights them by exp(advantage / temperature).

    A particle's advantage is its discounted sum of TD errors, up to the end of its episode. Between
    rounds the particles are resampled by their weights.

    Args:
      key: a random key, for the actions, the env's steps and the resampling.
      env_step: the env's `step`. It is given the policy's `action` of a sample.
      evaluator: returns an observation's policy and its value.
      env_state: the state to search from.
      obs: that state's observation.
      discount: gamma; may be traced.
      temperature: eta, in the rewards' units; may be traced.
      num_particles: N.
      num_rounds: the number of rounds.
      round_length: the steps in each round.

    Returns:
      The first actions, with their weights.
    """

    def advance(particle: _Particle, key: Key) -> tuple[_Particle, Array]:
        step_key, action_key = jax.random.split(key)
        env_state, timestep = env_step(step_key, particle.env_state, particle.action)
        policy, value = evaluator(timestep.observation)
        gamma = discount * timestep.discount
        error = timestep.reward + jnp.where(gamma != 0, gamma * value, 0.0) - particle.value
        onward = jnp.where(timestep.last(), 0.0, particle.discount * gamma)
        moved = _Particle(
            env_state, policy.action(policy.sample(action_key)), value, onward, particle.origin
        )
        return moved, jnp.where(particle.discount != 0, particle.discount * error, 0.0)

    def play_round(carry: tuple[_Particle, Array], key: Key) -> PyTree:
        key, resampling_key = jax.random.split(key)
        particles = trees.take(carry[0], _resample(resampling_key, carry[1]))
        keys = jax.random.split(key, (round_length, num_particles))
        particles, errors = jax.lax.scan(jax.vmap(advance), particles, keys)
        advantages = errors.sum(axis=0)
        return (particles, jax.nn.softmax(advantages / temperature)), advantages

    (policy, value), (root_key, rounds_key) = evaluator(obs), jax.random.split(key)
    samples = jax.vmap(policy.sample)(jax.random.split(root_key, num_particles))
    start = jax.vmap(
        lambda sample, i: _Particle(env_state, policy.action(sample), value, jnp.ones(()), i)
    )
    first = start(samples, jnp.arange(num_particles)), jnp.full(num_particles, 1 / num_particles)
    (particles, weights), advantages = jax.lax.scan(
        play_round, trees.as_arrays(first), jax.random.split(rounds_key, num_rounds)
    )
    return Particles(
        samples, weights @ jax.nn.one_hot(particles.origin, num_particles), advantages[0]
    )
