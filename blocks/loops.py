"""Training loops that join an agent to an env or a dataset, for one run. `parallel` batches them.

Examples:
  >>> import jax
  >>> from shoal.agents import ppo
  >>> from shoal.blocks import loops
  >>> from shoal.envs import toy
  >>> env = toy.constant(reward=1.0, length=4)
  >>> config = ppo.Config(num_envs=2, unroll_length=4, num_minibatches=1, hidden_sizes=(4,))
  >>> train = loops.whole_run(ppo.make(env.spec, config), env, config, steps=24)
  >>> trained = jax.jit(train)(jax.random.key(0), ppo.Hypers())
  >>> print(trained.metrics["episodes"], trained.metrics["return"])  # 3 iterations of 8 steps
  [2 2 2] [4. 4. 4.]
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import (
    gradients,
    platforms,
    rematerialization,
    replicas,
    rollout,
    schedules,
    trees,
)
from shoal.blocks.errors import InputError
from shoal.blocks.offline import OfflineConfig
from shoal.blocks.types import (
    Agent,
    Array,
    Clock,
    Env,
    Key,
    Loop,
    Metrics,
    PyTree,
    Rollout,
    RolloutShape,
    Transition,
)

__all__ = ["Fed", "RunState", "Trained", "chunk", "fed", "offline", "on_device", "whole_run"]

# Splitting a key, as envs do, is folding in small numbers. A large one cannot collide.
_RESTARTS = 2**31 + 2
# On an accelerator, `chunk` runs this many iterations between two waits for the host.
BLOCK = 16
_RESERVED = ("run", "step", "episodes", "return", "length", "finite")


class RunState(NamedTuple):
    """Everything that one run needs to resume.

    Attributes:
      key: the run's random key.
      agent: the agent's state.
      collector: a `rollout.CollectorState`; or in a `fed` loop, a key for each env.
      hypers: the agent's `Hypers`. Replace them to change them during the run.
    """

    key: Key
    agent: PyTree
    collector: PyTree
    hypers: Any


class Trained(NamedTuple):
    """The result of a whole run.

    Attributes:
      state: the final state.
      policy: the final policy params.
      metrics: the loop's metrics, each [iterations].
    """

    state: RunState
    policy: PyTree
    metrics: Metrics


def _init_state(
    agent: Agent, key: Key, hypers: Any, start: Callable[[Key], PyTree], axis_name: str | None
) -> RunState:
    key, agent_key, env_key = jax.random.split(key, 3)
    hypers = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), hypers)
    agent_state = trees.as_arrays(agent.init(agent_key, hypers))
    return RunState(key, agent_state, start(replicas.own_key(env_key, axis_name)), hypers)


def _split_key(key: Key, axis_name: str | None) -> tuple[Key, Key, Key]:
    """Returns the run's next key, which replicas share, and this replica's act and learn keys."""
    key, act_key, learn_key = jax.random.split(key, 3)
    return key, replicas.own_key(act_key, axis_name), replicas.own_key(learn_key, axis_name)


def _learn(
    agent: Agent,
    key: Key,
    state: RunState,
    experience: Rollout,
    clock: Clock,
    axis_name: str | None,
) -> tuple[PyTree, Metrics]:
    """Takes the agent's step, and adds `finite` to its metrics."""
    agent_state, metrics = agent.step(key, state.agent, experience, state.hypers, clock)
    for name, value in metrics.items():
        if name in _RESERVED or name.startswith(rollout.METRIC) or jnp.shape(value):
            raise InputError(
                f"The agent's metric {name!r} must be a scalar, with a name other than run, "
                "step, episodes, return, length, finite and metric.NAME."
            )
    metrics = replicas.mean(metrics, axis_name)
    losses = [value for name, value in metrics.items() if name.endswith("loss")]
    finite = trees.all_finite(losses) | (metrics.get("updates", 1) == 0)
    finite &= trees.all_finite(agent.policy(agent_state, state.hypers, clock))
    return agent_state, {**metrics, "finite": finite}


def on_device(agent: Agent, env: Env, config: RolloutShape, axis_name: str | None = None) -> Loop:
    """Builds a loop whose every step collects a rollout and learns from it, all on the device.

    This is the Anakin architecture of "Podracer Architectures for Scalable Reinforcement Learning"
    (Hessel et al., 2021).

    Args:
      agent: the learning rule.
      env: an environment written in JAX.
      config: has `num_envs` and `unroll_length`, as an agent's `Config` does. They are the sizes of
        the whole run, over all its replicas. For its `self_play`, see `rollout.training_env`.
      axis_name: to split one run's data over devices, pass the same name to this, to the agent's
        `make` and to `pmap`, and the same key to every replica.

    Returns:
      A `Loop` over a `RunState`. Its metrics are the agent's, those of `rollout.episode_metrics`,
      and `finite`: whether the new policy params, and every metric whose name ends in "loss", are
      free of NaN and infinity. If the agent reports 0 `updates`, as in a warm-up, its losses are
      not checked.

    Raises:
      InputError: if the env is a simulator on the host.
    """
    if not isinstance(env, Env):
        raise InputError("This loop needs an Env written in JAX. For a simulator, see loops.fed.")
    if isinstance(config, OfflineConfig):
        raise InputError(
            "This agent learns from a dataset, and not from an env: see loops.offline."
        )
    collector = rollout.collector(
        rollout.training_env(env, config),
        agent.actor,
        config.num_envs,
        config.unroll_length,
        axis_name,
    )

    def init(key: Key, hypers: Any, env_params: PyTree = env.params) -> RunState:
        return _init_state(
            agent, key, hypers, lambda key: collector.init(key, env_params), axis_name
        )

    def step(state: RunState, clock: Clock) -> tuple[RunState, Metrics]:
        key, act_key, learn_key = _split_key(state.key, axis_name)
        params = agent.policy(state.agent, state.hypers, clock)
        envs, experience, episodes = collector.step(act_key, state.collector, params)
        agent_state, metrics = _learn(agent, learn_key, state, experience, clock, axis_name)
        return RunState(key, agent_state, envs, state.hypers), episodes | metrics

    # Meta-gradients must pass the stop-gradients in the env, and in a user's own agent.
    return Loop(init, gradients.differentiable(step))


class Fed(NamedTuple):
    """The pure functions of a loop whose rollouts are collected outside it.

    Attributes:
      init: (key, hypers) -> state. Its `collector` holds a key to start each env with, [B].
      actor_inputs: (state, clock, ahead) -> (policy params, `rollout.step_keys`) for the next
        rollout. If `ahead`, the keys are for the rollout after that, which can then be collected
        while the agent learns from the next.
      step: (state, clock, rollout, (ended, returns, lengths)) -> (state, metrics). The last three
        are [T, B], for `rollout.episode_metrics`. A dict of the env's metrics may follow them.
    """

    init: Callable[[Key, Any], RunState]
    actor_inputs: Callable[[RunState, Clock, Any], tuple[PyTree, Key]]
    step: Callable[[RunState, Clock, Rollout, Sequence[Any]], tuple[RunState, Metrics]]


def fed(agent: Agent, config: RolloutShape, axis_name: str | None = None) -> Fed:
    """Builds a loop that is fed its rollouts, for an env on the host.

    This is the Sebulba architecture of "Podracer Architectures for Scalable Reinforcement Learning"
    (Hessel et al., 2021). Fed the same steps, the agent reaches the same state as in `on_device`.

    Args:
      agent: the learning rule.
      config: has `num_envs` and `unroll_length`, as an agent's `Config` does.
      axis_name: as for `on_device`.

    Returns:
      The loop's functions. Its metrics are those of `on_device`.
    """

    def start(key: Key) -> Key:
        return jax.random.split(key, replicas.share("num_envs", config.num_envs, axis_name))

    def actor_inputs(state: RunState, clock: Clock, ahead: Any) -> tuple[PyTree, Key]:
        key = jnp.where(ahead, _split_key(state.key, axis_name)[0], state.key)
        _, act_key, _ = _split_key(key, axis_name)
        keys = rollout.step_keys(act_key, config.unroll_length, len(state.collector))
        return agent.policy(state.agent, state.hypers, clock), keys

    def step(
        state: RunState, clock: Clock, experience: Rollout, episodes: Sequence[Any]
    ) -> tuple[RunState, Metrics]:
        key, _, learn_key = _split_key(state.key, axis_name)
        agent_state, metrics = _learn(agent, learn_key, state, experience, clock, axis_name)
        # Envs that are restarted later, as on a resume, must not repeat their first episodes.
        advance = jax.vmap(lambda env_key: jax.random.fold_in(env_key, jnp.uint32(_RESTARTS)))
        state = RunState(key, agent_state, advance(state.collector), state.hypers)
        ended, returns, lengths, *own = episodes
        return state, rollout.episode_metrics(ended, returns, lengths, axis_name, *own) | metrics

    return Fed(
        lambda key, hypers: _init_state(agent, key, hypers, start, axis_name), actor_inputs, step
    )


def offline(
    agent: Agent, dataset: Transition, config: OfflineConfig, axis_name: str | None = None
) -> Loop:
    """Builds a loop whose every step learns from one batch of a dataset, sampled with replacement.

    Under vmap, all runs share the one dataset. To keep it out of the compiled program too, build
    the loop inside a jitted function that takes it as an argument.

    Args:
      agent: an offline agent, such as `iql`.
      dataset: transitions [N], as `blocks.offline` describes them.
      config: has the `batch_size`.
      axis_name: as for `on_device`. Each replica samples its share of a batch.

    Returns:
      A `Loop` over a `RunState`. Its metrics are those of `on_device`, with no episodes.
    """

    def init(key: Key, hypers: Any, env_params: PyTree = ()) -> RunState:
        return _init_state(agent, key, hypers, lambda key: (), axis_name)

    def step(state: RunState, clock: Clock) -> tuple[RunState, Metrics]:
        key, sample_key, learn_key = _split_key(state.key, axis_name)
        shape = 1, replicas.share("batch_size", config.batch_size, axis_name)
        rows = jax.random.randint(sample_key, shape, 0, len(dataset.reward))
        batch = Rollout(trees.take(trees.as_arrays(dataset), rows), ())
        agent_state, metrics = _learn(agent, learn_key, state, batch, clock, axis_name)
        no_episodes = rollout.episode_metrics(jnp.zeros((), bool), jnp.zeros(()), jnp.zeros(()))
        return state._replace(key=key, agent=agent_state), no_episodes | metrics

    return Loop(init, step)


def whole_run(
    agent: Agent,
    env: Env | Transition,
    config: RolloutShape,
    steps: int,
    axis_name: str | None = None,
) -> Callable[..., Trained]:
    """Builds a whole training run as one pure function, for your own jit, vmap and pmap.

    Its derivatives pass through targets and through the env: see `gradients.differentiable`. In
    reverse mode they hold few of the run's states at a time: see `rematerialization.scan`.

    Args:
      agent: the learning rule.
      env: an environment written in JAX; or for an offline agent, a dataset.
      config: the agent's `Config`, or any object with its `num_envs` and `unroll_length`.
      steps: the budget of environment steps, which is rounded down to whole iterations.
      axis_name: as for `on_device`.

    Returns:
      A function `train(key, hypers, env_params=env.params)` that returns `Trained`.
    """
    build: Any = offline if isinstance(env, Transition) else on_device
    loop, budget = build(agent, env, config, axis_name), schedules.budget(steps, config)

    default = () if isinstance(env, Transition) else env.params

    def train(key: Key, hypers: Any, env_params: PyTree = default) -> Trained:
        clocks = budget.clock(np.arange(budget.iterations))
        state, metrics = rematerialization.scan(
            loop.step, loop.init(key, hypers, env_params), clocks
        )
        policy = agent.policy(state.agent, state.hypers, budget.clock(budget.iterations))
        return Trained(state, policy, metrics)

    return train


def chunk(loop: Loop, state: PyTree, clocks: Clock, count: Array) -> tuple[PyTree, Metrics]:
    """Runs a loop for a traced number of iterations.

    One compiled program then serves chunks of every length, so a run's results do not depend, by a
    single bit, on where the host pauses it to log or evaluate. An accelerator waits for its host
    at each turn of such a loop, so there a turn takes 16 iterations while that many are left.

    Args:
      loop: the loop.
      state: its state.
      clocks: the clocks of the coming iterations, with leaves [N].
      count: how many iterations to run, at most N; may be traced.

    Returns:
      The new state, and the metrics, each [N]. Entries from `count` on are zero.
    """
    clocks = trees.as_arrays(clocks)
    # Under jit, finding the metrics' shapes and building the loop share one trace.
    step = jax.jit(loop.step)
    _, shapes = step.eval_shape(state, trees.take(clocks, 0))
    zeros = jax.tree.map(lambda x: jnp.zeros((len(clocks.iteration), *x.shape), x.dtype), shapes)

    def body(i: Array, carry: tuple[PyTree, Metrics]) -> tuple[PyTree, Metrics]:
        state, rows = carry
        state, metrics = step(state, trees.take(clocks, i))
        return state, jax.tree.map(lambda column, x: column.at[i].set(x), rows, metrics)

    def block(number: Array, carry: PyTree) -> PyTree:
        return jax.lax.fori_loop(0, BLOCK, lambda i, c: body(number * BLOCK + i, c), carry)

    if not platforms.is_accelerator():
        return jax.lax.fori_loop(0, count, body, (state, zeros))
    carry = jax.lax.fori_loop(0, count // BLOCK, block, (state, zeros))
    return jax.lax.fori_loop(count - count % BLOCK, count, body, carry)
