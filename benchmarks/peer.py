"""Rejax's side of each workload. It runs in Rejax's environment, and prints one line of JSON.

Usage: peer.py FUNCTION DEVICES JSON_ARGUMENTS. With one device the runs are under
`jit(vmap(...))`, as Rejax documents. With more they are under `pmap(vmap(...))`.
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
# Rejax's names for Shoal's settings.
NAMES = {"clip_epsilon": "clip_eps", "entropy_cost": "ent_coef", "discount": "gamma"}
NAMES |= {"q_lambda": "td_lambda", "epsilon_end": "eps_end"}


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


def ppo(steps: int, eval_every: int, env: str = "CartPole-v1") -> Any:
    import rejax

    return rejax.PPO.create(
        env=env,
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


def pqn(steps: int, env: str) -> Any:
    import rejax

    sizes = {"num_envs": 32, "num_steps": 32, "num_epochs": 4, "num_minibatches": 8}
    schedule = {"total_timesteps": steps, "eval_freq": steps, "skip_initial_evaluation": True}
    return rejax.PQN.create(env=env, learning_rate=1e-3, max_grad_norm=10.0, **sizes, **schedule)


def off_policy(workload: str, steps: int, env: str = "CartPole-v1") -> Any:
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
        return rejax.DQN.create(env=env, num_envs=16, ddqn=True, **common)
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


def scorer(algorithm: Any, seeds: int, once: bool) -> Callable[[dict[str, float]], np.ndarray]:
    """Returns a function from settings to each seed's final score, compiled once or every time."""

    def scores(settings: dict[str, float]) -> jax.Array:
        _, (_, returns) = jax.vmap(algorithm.replace(**settings).train)(keys(seeds))
        return returns.mean(axis=-1)

    compiled = jax.jit(scores) if once else lambda x: jax.jit(functools.partial(scores, x))()
    return lambda settings: np.asarray(compiled(settings))[:, -1]


def optimize(
    score: Callable[..., np.ndarray], space: dict[str, str], trials: int, sampler: str
) -> Any:
    """Runs a sequential Optuna study, and returns it."""
    import optuna

    def objective(trial: optuna.Trial) -> float:
        for name, text in space.items():
            kind, low, high = text.split(":")
            trial.suggest_float(NAMES.get(name, name), float(low), float(high), log=kind == "log")
        return float(score(trial.params).mean())

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    search = optuna.create_study(
        direction="maximize", sampler=getattr(optuna.samplers, sampler)(seed=0)
    )
    search.optimize(objective, n_trials=trials)
    return search


def study(_: int, steps: int, trials: int, space: dict[str, str], once: bool) -> dict[str, float]:
    """Runs TPE with two seeds a trial."""
    search = optimize(scorer(ppo(steps, 0), 2, once), space, trials, "TPESampler")
    return {"finished_at": time.time(), "score": search.best_value}


def whole_study(
    _: int, envs: list[str], spaces: dict[str, Any], once: bool, steps: int, **sizes: int
) -> dict[str, float]:
    """Does what `shoal-study` does: tuning, and final runs of each answer that differs."""
    from scipy import stats

    makers = {"ppo": lambda env: ppo(steps, 0, env), "pqn": lambda env: pqn(steps, env)}
    makers["dqn"], runs = lambda env: off_policy("dqn", steps, env), 0
    for agent, space in spaces.items():
        algorithms = [makers[agent](env) for env in envs]
        tuners = (scorer(algorithm, sizes["tuning_seeds"], once) for algorithm in algorithms)
        searches = [optimize(score, space, sizes["trials"], "RandomSampler") for score in tuners]
        ranks = sum(stats.rankdata([trial.value for trial in s.trials]) for s in searches)
        for algorithm, search in zip(algorithms, searches, strict=True):
            chosen = [search.trials[n].params for n in {search.best_trial.number, ranks.argmax()}]
            untuned = {name: getattr(algorithm, name) for name in chosen[0]}
            with_curves = algorithm.replace(eval_freq=steps // 10, skip_initial_evaluation=False)
            scores = [*map(scorer(with_curves, sizes["seeds"], once), [untuned, *chosen])]
            runs += sizes["trials"] * sizes["tuning_seeds"] + np.size(scores)
    return {"runs": int(runs)}


if __name__ == "__main__":
    task, count, given = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
    jax.config.update("jax_num_cpu_devices", count)
    tasks = {fn.__name__: fn for fn in (train, single_run, evaluate, study, whole_study)}
    print(json.dumps(tasks[task](count, **given)))
