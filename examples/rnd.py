"""Random network distillation (Burda et al., 2019), by wrapping ppo's `init` and `step`."""

import sys
from typing import Any

import jax
import optax

from shoal.agents import experiment, ppo
from shoal.blocks import networks, normalization, optimizers, settings, trees
from shoal.blocks.types import Agent, EnvSpec

Config = ppo.Config


@settings.hypers
class Hypers(ppo.Hypers):
    bonus: float = settings.setting(1.0, "The weight of the intrinsic reward.", at_least=0)


def make(spec: EnvSpec, config: Config) -> Agent:
    inner, adam = ppo.make(spec, config), optax.adam(1e-2)
    model = networks.model(spec, lambda obs: networks.dense(networks.mlp(obs.features, (64,)), 16))

    def init(key: Any, hypers: Hypers) -> dict[str, Any]:
        keys, moments = jax.random.split(key, 3), normalization.init_moments()
        target, weights = model.init(keys[0], None), model.init(keys[1], None)
        own = {"target": target, "learner": (weights, adam.init(weights)), "moments": moments}
        return own | {"ppo": inner.init(keys[2], hypers)}

    def step(key: Any, state: dict[str, Any], rollout: Any, hypers: Hypers, clock: Any) -> Any:
        steps, embed = rollout.steps, jax.vmap(model.apply, (None, None, 0))
        seen = state["ppo"].params.obs_stats, trees.merge_leading(steps.next_obs)

        def loss(weights: Any) -> Any:
            errors = ((embed(weights, *seen) - embed(state["target"], *seen)) ** 2).mean(axis=1)
            return errors.mean(), {"errors": errors.reshape(steps.reward.shape)}

        learner, found = optimizers.gradient_step(adam, loss)(state["learner"])
        moments = normalization.update_moments(state["moments"], found["errors"])
        reward = steps.reward + hypers.bonus * found["errors"] / moments.mean
        rollout = rollout._replace(steps=steps._replace(reward=reward))
        agent, metrics = inner.step(key, state["ppo"], rollout, hypers, clock)
        return state | {"learner": learner, "moments": moments, "ppo": agent}, metrics

    return inner._replace(init=init, step=step, policy=lambda s, *x: inner.policy(s["ppo"], *x))


if __name__ == "__main__":
    fixed = {"env.size": 14, "network": "mlp", "normalize_observations": False, "unroll_length": 14}
    options = {"steps": 40_000, "seeds": 8, "settings": fixed, "sweep": {"bonus": [0, 0.1]}}
    runs = experiment.train(sys.modules[__name__], "DeepSea-bsuite", **options)
    plain, curious = runs.table.groupby("bonus")["eval_return"].mean()
    print(f"The mean return is {plain:.2f} with no bonus, and with one it is {curious:.2f}")
