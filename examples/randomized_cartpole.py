"""CartPole with a new pole in each episode and no velocities to see, and its success rate."""

import jax.numpy as jnp
from dm_env import TimeStep

from shoal import envs
from shoal.agents import experiment
from shoal.blocks.types import Env, PyTree
from shoal.envs import wrappers


def survived(state: PyTree, timestep: TimeStep) -> dict[str, PyTree]:
    return {"success": timestep.last() & (timestep.discount > 0)}  # It reached the time limit.


def hard_cartpole() -> Env:
    env = envs.make("gymnax:CartPole-v1", max_steps_in_episode=200)
    env = wrappers.randomize(env, {"length": (0.3, 0.8), "masspole": (0.05, 0.2)})
    env = wrappers.map_observation(env, lambda features: features[jnp.array([0, 2])])
    return wrappers.episode_metrics(wrappers.frame_stack(env, 4), "success", survived)


runs = experiment.train("ppo", hard_cartpole, steps=300_000, seeds=4)
report = experiment.report(runs, out=runs.path / "report")
print(report)
print(f"The success rate is {report.metrics['estimate'][0]:.2f}")
