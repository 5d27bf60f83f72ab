"""The baseline of pqn-minatar: the same agent on `hk.Conv2D`, under one `jit(vmap(...))`.

Usage: plain_pqn.py RUNS STEPS JSON_SETTINGS. It prints one line of JSON.
"""

import json
import sys

import haiku as hk
import jax
import peer

from shoal import envs
from shoal.agents.experiment.common import files
from shoal.agents.experiment.config import registry
from shoal.blocks import evaluation, loops, networks
from shoal.blocks.types import Array, Observation


def network(obs: Observation) -> Array:
    x = hk.Conv2D(16, 3, padding="VALID", w_init=networks.orthogonal(2**0.5))(obs.features)
    x = jax.nn.relu(hk.LayerNorm(-1, create_scale=True, create_offset=True)(x))
    return networks.mlp(x, [128], "relu", layer_norm=True)


def measure(runs: int, steps: int, settings: dict[str, object]) -> dict[str, float]:
    env, rule = envs.make("gymnax:Breakout-MinAtar"), registry.rule("pqn")
    config, hypers = rule.split({name: files.from_plain(v) for name, v in settings.items()})
    agent = rule.make(env.spec, config, network=network)
    train, keys = loops.whole_run(agent, env, config, steps), peer.keys(runs)
    policies, seconds = peer.timed(lambda key: train(key, hypers).policy, 1, keys)

    def score(policy: object) -> Array:
        episodes = evaluation.episode_keys(0, jax.numpy.arange(peer.EPISODES))
        limit = env.spec.time_limit
        return evaluation.evaluate(episodes, env, agent.eval_actor, policy, env.params, limit)[0]

    returns = jax.jit(jax.vmap(score))(policies)
    return seconds | {"steps": runs * steps, "return": float(returns.mean())}


if __name__ == "__main__":
    print(json.dumps(measure(*map(json.loads, sys.argv[1:]))))
