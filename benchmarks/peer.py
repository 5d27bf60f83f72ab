"""Rejax's side of each workload. It runs in Rejax's environment, and prints one line of JSON.

Usage: peer.py train|single_run|evaluate|study DEVICES JSON_ARGUMENTS. With one device the runs are
under `jit(vmap(...))`, as Rejax documents. With more they are under `pmap(vmap(...))`.
"""

import functools
import json
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

EPISODES = 128


def timed(fn: Callable[..., Any], devices: int, *arguments: Any) -> tuple[Any, dict[str, float]]:
    """Maps `fn` over runs. Returns its result, and the seconds to compile it and to run it."""
    mapped = jax.jit(jax.vmap(fn))
    if devices > 1:
        mapped = jax.pmap(jax.vmap(fn))
        arguments = jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), arguments)
    start = time.perf_counter()
    program = mapped.lower(*arguments).compile()
    compiled = time.perf_counter()
    result = jax.block_until_ready(program(*arguments))
    seconds = {"compile_seconds": compiled - start, "seconds": time.perf_counter() - compiled}
    if devices > 1:
        result = jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[2:]), result)
    return result, seconds


def ppo(steps: int, eval_every: int) -> Any:
    import rejax

    return rejax.PPO.create(
        env="CartPole-v1",
        num_envs=32,
        num_steps=64,
        num_epochs=4,
        num_minibatches=4,
        learning_rate=1e-3,
        max_grad_norm=0.5,
        agent_kwargs={"activation": "tanh"},
        total_timesteps=steps,
        eval_freq=eval_every or steps,
        skip_initial_evaluation=True,
    )


def off_policy(workload: str, steps: int) -> Any:
    import rejax

    common = {
        "num_epochs": 1,
        "batch_size": 128,
        "buffer_size": 50_000,
        "fill_buffer": 128,
        "learning_rate": 1e-3,
        "polyak": 0.99,
        "total_timesteps": steps,
        "eval_freq": steps,
        "skip_initial_evaluation": True,
    }
    if workload == "dqn":
        return rejax.DQN.create(env="CartPole-v1", num_envs=16, ddqn=True, **common)
    return rejax.SAC.create(env="Pendulum-v1", num_envs=8, num_critics=2, **common)


def run_episodes(algorithm: Any, weights: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the lengths and returns of one policy's episodes, with sampled actions."""
    from rejax.evaluate import evaluate

    def act(obs: jax.Array, key: jax.Array) -> jax.Array:
        return algorithm.actor.apply(weights, obs[None], key, method="act").squeeze()

    return evaluate(act, key, algorithm.env, algorithm.env_params, EPISODES, 500)


def keys(runs: int) -> jax.Array:
    return jax.random.split(jax.random.PRNGKey(0), runs)


def train(
    devices: int, runs: int, steps: int, eval_every: int = 0, agent: str = "ppo"
) -> dict[str, float]:
    from rejax.evaluate import evaluate

    algorithm = ppo(steps, eval_every) if agent == "ppo" else off_policy(agent, steps)
    if not eval_every:
        algorithm = algorithm.replace(eval_callback=lambda *_: ())

    def run(key: jax.Array) -> Any:
        state, evaluations = algorithm.train(key)
        return getattr(state, learner).params, state.global_step, evaluations

    def score(weights: Any, key: jax.Array) -> jax.Array:
        state = SimpleNamespace(**{learner: SimpleNamespace(params=weights)})
        env, params = algorithm.env, algorithm.env_params
        return evaluate(algorithm.make_act(state), key, env, params, EPISODES, 500)[1]

    learner = "q_ts" if agent == "dqn" else "actor_ts"
    (weights, taken, _), seconds = timed(run, devices, keys(runs))
    returns = jax.jit(jax.vmap(score))(weights, keys(runs))
    return seconds | {"steps": int(np.sum(taken)), "return": float(returns.mean())}


def single_run(_: int, steps: int) -> dict[str, float]:
    """Trains and evaluates one run, as Rejax's README does."""
    _, (_, returns) = jax.jit(ppo(steps, 0).train)(jax.random.PRNGKey(0))
    return {"return": float(returns.mean())}


def evaluate(devices: int, runs: int, path: str) -> dict[str, float]:
    algorithm, saved = ppo(2048, 0), np.load(path)
    template = algorithm.actor.init(keys(1)[0], np.zeros((1, 4)), keys(1)[0])
    # Arrays are matched by shape. The hidden biases share one, and both sides list them in order.
    unused = [saved[name] for name in saved]
    leaves, structure = jax.tree.flatten(template)
    filled = [
        unused.pop(next(i for i, x in enumerate(unused) if x.shape[1:] == leaf.shape))
        for leaf in leaves
    ]
    weights = jax.tree.unflatten(structure, filled)
    (lengths, returns), seconds = timed(
        lambda w, key: run_episodes(algorithm, w, key), devices, weights, keys(runs)
    )
    return seconds | {"steps": int(lengths.sum()), "return": float(returns.mean())}


def study(_: int, steps: int, trials: int, space: dict[str, str], once: bool) -> dict[str, float]:
    """Runs a sequential Optuna study of two seeds a trial, compiling once or for each trial."""
    import optuna

    names = {"clip_epsilon": "clip_eps", "entropy_cost": "ent_coef"}

    def score(algorithm: Any, settings: dict[str, float]) -> jax.Array:
        _, (_, returns) = jax.vmap(algorithm.replace(**settings).train)(keys(2))
        return returns.mean()

    compiled_once = jax.jit(functools.partial(score, ppo(steps, 0)))

    def objective(trial: optuna.Trial) -> float:
        settings = {}
        for name, text in space.items():
            kind, low, high = text.split(":")
            value = trial.suggest_float(name, float(low), float(high), log=kind == "log")
            settings[names.get(name, name)] = value
        if once:
            return float(compiled_once(settings))
        return float(jax.jit(functools.partial(score, ppo(steps, 0), settings))())

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    search = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    search.optimize(objective, n_trials=trials)
    return {"finished_at": time.time(), "score": search.best_value}


if __name__ == "__main__":
    task, count, given = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
    jax.config.update("jax_num_cpu_devices", count)
    tasks = {fn.__name__: fn for fn in (train, single_run, evaluate, study)}
    print(json.dumps(tasks[task](count, **given)))
