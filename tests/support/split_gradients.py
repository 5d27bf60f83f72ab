"""One update on a fixed batch: on one device, and split over all. It prints what it found as JSON.

As a script it takes the number of devices in each process, and the arguments of `use_machines`.
"""

import json
import sys

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from shoal.agents import experiment, impala, ppo, pqn
from shoal.blocks import parallel, rollout, schedules
from shoal.envs import toy

ONE_STEP = {"num_epochs": 1, "num_minibatches": 1}


def compare(rule, **settings):
    """With SGD at a rate of 1 and no clipping, a weight's change is its raw gradient."""
    env, clock = toy.counter("discrete"), schedules.Budget(1, 1).clock(0)
    config = rule.Config(num_envs=8, unroll_length=5, hidden_sizes=(8,), **settings)
    hypers, key = rule.Hypers(learning_rate=1.0, max_grad_norm=np.inf), jax.random.key(0)
    alone = rule.make(env.spec, config, optimizer=optax.sgd)
    split = rule.make(env.spec, config, optimizer=optax.sgd, axis_name="data")
    collector = rollout.collector(env, alone.actor, 8, 5)

    def collect():
        params = alone.policy(alone.init(key, hypers), hypers, clock)
        return collector.step(key, collector.init(key, env.params), params)[1]

    def change(agent, batch):
        before = agent.init(key, hypers)
        after, _ = agent.step(key, before, batch, hypers, clock)
        old, new = (agent.policy(state, hypers, clock) for state in (before, after))
        gradient = ravel_pytree(old.weights)[0] - ravel_pytree(new.weights)[0]
        return gradient, ravel_pytree(new.obs_stats)[0]

    batch = jax.device_get(jax.jit(collect)())
    expected = jax.jit(lambda batch: change(alone, batch))(batch)
    placement = parallel.place(1, jax.devices(), axis_name="data")
    own = [placement.devices.index(device) for device in placement.local_devices]

    def share(tree, axis):
        count = jax.device_count()
        return jax.tree.map(lambda x: np.stack(np.split(x, count, axis))[own, None], tree)

    shares = batch._replace(steps=share(batch.steps, 1), memory=share(batch.memory, 0))
    step = parallel.over_runs(lambda batch, _: change(split, batch), placement)
    got = placement.fetch(step(placement.put(shares), ()))
    return {
        "devices": jax.device_count(),
        "expected": np.concatenate(expected).tolist(),
        "replicas": np.concatenate(got, axis=-1)[:, 0].tolist(),
    }


if __name__ == "__main__":
    experiment.use_machines(*sys.argv[2:], devices=sys.argv[1])
    experiment.use_devices(sys.argv[1])
    found = [compare(ppo, **ONE_STEP), compare(pqn, **ONE_STEP), compare(impala)]
    print(f"FOUND {json.dumps(found)}")
