"""The types that environments, agents and loops exchange."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import dm_env
import jax
from dm_env import specs

__all__ = [
    "Actor",
    "ActorInput",
    "Agent",
    "Array",
    "Clock",
    "Env",
    "EnvSpec",
    "EnvStep",
    "HostEnv",
    "Key",
    "Loop",
    "Metrics",
    "Observation",
    "Pool",
    "PoolStep",
    "PyTree",
    "Rollout",
    "RolloutShape",
    "Scalar",
    "Transition",
    "Video",
]

Array: TypeAlias = jax.Array
Key: TypeAlias = jax.Array
Scalar: TypeAlias = float | jax.Array
PyTree: TypeAlias = Any
Metrics: TypeAlias = dict[str, jax.Array]


class Observation(NamedTuple):
    """What an agent observes.

    Attributes:
      features: any pytree of arrays, in the env's own dtypes.
      action_mask: True where an action is legal, or None if every action is always legal.
    """

    features: PyTree
    action_mask: Any = None


class EnvSpec(NamedTuple):
    """The shapes and dtypes of an environment's observations and actions.

    Attributes:
      observation: an `Observation` with a `dm_env.specs.Array` for each array.
      action: a `DiscreteArray`, a vector of integers from 0 (multi-discrete), or floats.
      joint_mask: whether a multi-discrete mask has an entry for each combination of choices, and
        so the shape `num_values`. Otherwise it has a row for each dimension.
      time_limit: the most steps in an episode, if that is known.
      action_axes: what each axis of a policy's outputs runs over, named as in `spaces.Feature`, or
        "". With ("item",), an action picks an item, and a network can score all items alike.
      image_layouts: the order of each feature's axes as an image, such as "CHW", or "" for a
        feature that is not an image, in the order of the leaves. By default the shapes decide; see
        `spaces.image_layouts`.
      native_observation: the specs of what an adapted env itself returns, if that may differ from
        `observation`, as with pixels that have their channels first.
      native_action: the spec of what a simulator itself takes, whose choices need not count from 0.
      frame_stack: if each image is a stack of the latest frames, oldest first, how many there are;
        or 0. Replay then stores each frame once. See `replay.n_step` for the shapes.
      critic_only: the names of those features, in a dict of them, that only critics see. A policy
        is given zeros in their place, and does not need them.
      memory_inputs: the names of those that a recurrent core is given directly, beside the torso's
        output, such as the previous action and reward.
      num_players: 2 for a zero-sum game in which the env plays the opponent, and otherwise 1.
    """

    observation: Observation
    action: specs.BoundedArray
    joint_mask: bool = False
    time_limit: int | None = None
    action_axes: tuple[str, ...] = ()
    image_layouts: tuple[str, ...] | None = None
    native_observation: Observation | None = None
    native_action: specs.BoundedArray | None = None
    frame_stack: int = 0
    critic_only: tuple[str, ...] = ()
    memory_inputs: tuple[str, ...] = ()
    num_players: int = 1


class Video(NamedTuple):
    """A rendered episode.

    Attributes:
      frames: uint8 images, each [H, W, 3].
      seconds_per_frame: how long to show each.
    """

    frames: Sequence[Any]
    seconds_per_frame: float


EnvStep: TypeAlias = Callable[[Key, PyTree, Array], tuple[PyTree, dm_env.TimeStep]]


class Env(NamedTuple):
    """One instance of an environment that is written in JAX. It never resets itself.

    An episode's last time step has discount 0 if it terminated, and 1 if a time limit truncated it.

    Attributes:
      spec: its spec under `params`.
      params: its parameters, a pytree that may be traced. After `init` they are part of the state.
      init: (key, params) -> (state, time step).
      step: (key, state, action) -> (state, time step).
      spec_for: params -> spec, if parameters can change the action bounds or the time limit.
      render: an episode's states -> `Video`, if it can be rendered. It is called on the host.
      costly_reset: whether `init` is so slow that a collector should reset only the envs whose
        episodes ended, rather than compute a reset for every env and discard most of them.
      render_html: an episode's states -> a page with a viewer, if it has one.
      score: the state after a step -> the reward to report for that step, if that may differ from
        the reward to learn from. Wrappers set it.
      derive_params: (all parameters, the names of those that changed) -> new values for any that
        are computed from those, by name.
      metrics: the state after a step -> numbers by name about the episode so far, such as its
        success or its cost. Those of an episode's last step are reported beside its return.
      info: (a step's key, state and action, the state after it) -> whatever else its suite says
        about that step, by name, for `wrappers.episode_metrics`.
      self_play: for a game of two players, the env in which the actor moves for both. It has the
        same parameters and kind of state. Its observations and rewards are those of the player who
        moves, and its discount is -1 where the turn passes, since the next value is the other's.
    """

    spec: EnvSpec
    params: PyTree
    init: Callable[[Key, PyTree], tuple[PyTree, dm_env.TimeStep]]
    step: EnvStep
    spec_for: Callable[[PyTree], EnvSpec] | None = None
    render: Callable[[Sequence[PyTree]], Video] | None = None
    costly_reset: bool = False
    render_html: Callable[[Sequence[PyTree]], str] | None = None
    score: Callable[[PyTree], Array] | None = None
    derive_params: Callable[[dict[str, Any], set[str]], dict[str, Any]] | None = None
    metrics: Callable[[PyTree], Metrics] | None = None
    info: Callable[[Key, PyTree, Array, PyTree], dict[str, Any]] | None = None
    self_play: "Env | None" = None


class PoolStep(NamedTuple):
    """The result of one step of a `Pool`, as NumPy arrays with a first axis over its envs.

    Attributes:
      obs: the observation to act on next. After an episode's last step, it starts the next episode.
      reward: the reward to learn from.
      discount: as in a `Transition`.
      last: as in a `Transition`.
      next_obs: as in a `Transition`.
      score: the reward to report, from before any clipping.
      over: whether the reported episode ended. A lost life may be `last` but not `over`.
      metrics: for each name in `HostEnv.metrics`, its value for the reported episode so far.
      info: if the pool was opened with `info=True`, an array of each env's dict for this step.
    """

    obs: Observation
    reward: Any
    discount: Any
    last: Any
    next_obs: Observation
    score: Any
    over: Any
    metrics: Any = None
    info: Any = None


class Pool(NamedTuple):
    """N simulators on the host, each of which starts a new episode as soon as one ends.

    Attributes:
      obs: their first observations.
      step: (keys, actions, live) -> `PoolStep`. The keys are uint32 [N, 2, 2], for each env's step
        and for any reset; simulators with their own random generators ignore them. `live` is None,
        or flags [N]: an env with False is never needed again, and its results may hold anything.
      close: frees the simulators.
    """

    obs: Observation
    step: Callable[[Any, Any, Any], PoolStep]
    close: Callable[[], None]


class HostEnv(NamedTuple):
    """An environment that JAX cannot trace, such as one of EnvPool's or Gymnasium's.

    Attributes:
      spec: its spec.
      open: (keys, threads) -> a `Pool` of N envs, which the uint32 keys [N, 2] seed, and which may
        use that many threads. It may also take `info`, for `wrappers.episode_metrics`.
      running_statistics: whether each copy normalises by running statistics of its own. A new copy
        lacks those, so a policy cannot be evaluated in one.
      open_recording: if it can be rendered, (keys [1, 2]) -> a `Pool` of one env, and a `Video`
        that gains a frame before each of that pool's steps.
      metrics: the names of the episode metrics that its steps have.
    """

    spec: EnvSpec
    open: Callable[[Any, int], Pool]
    running_statistics: bool = False
    open_recording: Callable[[Any], tuple[Pool, Video]] | None = None
    metrics: tuple[str, ...] = ()

    @property
    def params(self) -> tuple[()]:
        """An empty tuple, since it has no parameters that could be traced."""
        return ()


class ActorInput(NamedTuple):
    """The input of an actor's step.

    Attributes:
      obs: the observation.
      first: whether it starts an episode. An actor then resets its memory.
      env_state: the env's state, for an actor that plans. It is None where there is no env, as in a
        saved policy.
    """

    obs: Observation
    first: Array
    env_state: PyTree = None


class Actor(NamedTuple):
    """Chooses actions for one environment.

    Attributes:
      init: () -> memory, which is () for a feed-forward actor.
      step: (key, policy params, memory, input) -> (memory, action, extras).
    """

    init: Callable[[], PyTree]
    step: Callable[[Key, PyTree, PyTree, ActorInput], tuple[PyTree, Array, PyTree]]


Predictor: TypeAlias = Callable[[PyTree, PyTree, ActorInput], dict[str, Array]]


class Transition(NamedTuple):
    """One step of experience, with raw observations and rewards.

    Attributes:
      obs: the observation that was acted on.
      first: whether `obs` started an episode.
      action: the action that the env took.
      reward: the reward that followed.
      discount: 0 if the episode terminated, and otherwise 1, or in self-play -1 where the turn
        passes. It does not include the agent's gamma.
      last: whether the episode ended, by termination or by a time limit.
      next_obs: the next observation, from before any reset.
      extras: whatever else the actor returned, such as the action's log-probability.
    """

    obs: Observation
    first: Array
    action: Array
    reward: Array
    discount: Array
    last: Array
    next_obs: Observation
    extras: PyTree


class Rollout(NamedTuple):
    """The experience of B envs over T steps.

    Attributes:
      steps: the transitions, with leaves [T, B, ...].
      memory: the actors' memory from before the first step, with leaves [B, ...].
    """

    steps: Transition
    memory: PyTree


class RolloutShape(Protocol):
    """The two settings that a loop needs. Every agent's `Config` has them."""

    @property
    def num_envs(self) -> int:
        """B, the number of envs that a run steps together."""

    @property
    def unroll_length(self) -> int:
        """T, the steps of each env in a rollout."""


class Clock(NamedTuple):
    """How far training has come. Keep it out of vmap, so that a `lax.cond` on it stays a branch.

    Attributes:
      iteration: how many iterations came before this one, int32.
      progress: that count as a share of the whole budget, in [0, 1) while training.
    """

    iteration: Any
    progress: Any


class Agent(NamedTuple):
    """A learning rule, as pure functions. It never steps the training environment.

    Attributes:
      init: (key, hypers) -> state.
      step: (key, state, rollout, hypers, clock) -> (state, scalar metrics).
      policy: (state, hypers, clock) -> policy params, which are all that an actor needs.
      actor: the behaviour policy, which collects the training data.
      eval_actor: the greedy policy, for evaluation.
      predict: optionally, (policy params, memory, `ActorInput`) -> the network's predictions by
        name, such as `probabilities`, `value` and `q_values`, for `Policy.predict`.
      prefetcher: optionally, its `off_policy.Trainer`'s, so that replay can be on the host.
      count_rewards: for an agent with replay whose values are scaled by the rewards seen, (state,
        transitions [T, B], hypers) -> the state that has seen those too, as from a dataset.
      sampling_actor: what samples actions outside training, if that is not `actor`.
    """

    init: Callable[[Key, Any], PyTree]
    step: Callable[[Key, PyTree, Rollout, Any, Clock], tuple[PyTree, Metrics]]
    policy: Callable[[PyTree, Any, Clock], PyTree]
    actor: Actor
    eval_actor: Actor
    predict: Predictor | None = None
    prefetcher: Any = None
    count_rewards: Callable[[PyTree, Transition, Any], PyTree] | None = None
    sampling_actor: Actor | None = None


class Loop(NamedTuple):
    """A training loop, whose every step acts and then learns.

    Attributes:
      init: (key, hypers, env params) -> state. The env's own params are the default.
      step: (state, clock) -> (state, metrics), a body for `lax.scan`.
    """

    init: Callable[..., Any]
    step: Callable[[Any, Clock], tuple[Any, Metrics]]
