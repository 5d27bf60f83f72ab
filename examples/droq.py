"""DroQ's critics for sac, with dropout and layer normalisation, through `network=`.

See "Dropout Q-Functions for Doubly Efficient Reinforcement Learning" (Hiraoka et al., 2022). Here
the actor takes as many gradient steps as the critics do, where the paper's takes one in twenty.
"""

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.agents import experiment
from shoal.blocks import networks
from shoal.blocks.types import Array, Observation


def network(obs: Observation, action: Array | None) -> Array:
    if action is None:  # The actor is as usual.
        return networks.mlp(obs.features, (64, 64), "relu")
    x = jnp.concatenate([obs.features, action])
    for _ in range(2):
        x = networks.dropout(networks.dense(x, 64), rate=0.01)
        x = jax.nn.relu(hk.LayerNorm(-1, create_scale=True, create_offset=True)(x))
    return x


settings = {"num_envs": 4, "num_updates": 16, "warmup_steps": 500}
runs = experiment.train(
    "sac",
    "Pendulum-v1",
    steps=4_000,
    seeds=2,
    network=network,
    preset="none",
    settings=settings,
    eval_episodes=16,
)
print(f"After 4,000 steps the mean return is {runs.table['eval_return'].mean():.0f}")
