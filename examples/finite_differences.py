"""Meta-gradients of whole runs, in reverse mode, beside central finite differences."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from shoal import envs
from shoal.agents import ppo, sac
from shoal.blocks import objectives

env = envs.make("gymnax:Pendulum-v1", g=1.0, max_steps_in_episode=20)


def worst_error(module: Any, config: Any, hypers: Any, steps: dict[str, float]) -> float:
    """Prints both derivatives of the final return, and returns their largest relative gap."""
    objective = objectives.objective(module.make(env.spec, config), env, config, 640)
    score = jax.jit(jax.value_and_grad(lambda h: objective(jax.random.key(0)[None], h)[0]))
    hypers = jax.tree.map(jnp.float32, hypers)
    (_, slopes), errors = score(hypers), []
    for name, step in steps.items():
        above, below = (
            score(dataclasses.replace(hypers, **{name: getattr(hypers, name) + shift}))[0]
            for shift in (step, -step)
        )
        slope, expected = getattr(slopes, name), (above - below) / (2 * step)
        print(f"{module.__name__}, {name}: {slope:.4g} against {expected:.4g}")
        errors.append(abs(slope / expected - 1))
    return max(errors)


# Each step must change the return by much more than float32 rounds it.
on_policy = worst_error(
    ppo,
    ppo.Config(num_envs=8, unroll_length=20, num_epochs=1, num_minibatches=2, hidden_sizes=(16,)),
    ppo.Hypers(learning_rate=3e-3, discount=0.9, gae_lambda=0.8),
    {"learning_rate": 1e-4, "discount": 3e-3, "gae_lambda": 3e-3},
)
with_replay = worst_error(
    sac,
    sac.Config(unroll_length=4, warmup_steps=128, hidden_sizes=(16,), activation="tanh"),
    sac.Hypers(learning_rate=1e-3),
    {"learning_rate": 2e-5},
)
print(f"The agreement is {1 - max(on_policy, with_replay):.4f}")
