"""The contracts between environments, agents and loops."""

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
    """What an agent sees.

    Attributes:
      features: any pytree of arrays, in the env's own dtypes.
      action_mask: True where an action is legal, or None if all always are.
    """

    features: PyTree
    action_mask: Any = None


class EnvSpec(NamedTuple):
    """The shapes of an environment.

    Attributes:
      observation: an `Observation` with a `dm_env.specs.Array` for each array.
      action: a `DiscreteArray`, a vector of integers from 0 (multi-discrete), or floats.
      joint_mask: whether a multi-discrete mask has an entry for each combination of choices, and
        so the shape `num_values`. Otherwise it has a row for each dimension.
      time_limit: the most steps in an episode, where that is known.
      action_axes: what the axes of a policy's outputs run over, in the words of `spaces.Feature`
        or as "". With ("item",), an action picks an item, and a network can score each one alike.
      image_layouts: the order of each feature's axes as an image, such as "CHW", or "" for a
        feature that is none, in the order of the leaves. By default the shapes decide; see
        `spaces.image_layouts`.
      native_observation: the specs of what an adapted env itself returns, where that may be in
        another form than `observation`, as with pixels that have their channels first.
      native_action: the spec of what a simulator itself takes, whose choices need not count from 0.
    """

    observation: Observation
    action: specs.BoundedArray
    joint_mask: bool = False
    time_limit: int | None = None
    action_axes: tuple[str, ...] = ()
    image_layouts: tuple[str, ...] | None = None
    native_observation: Observation | None = None
    native_action: specs.BoundedArray | None = None


class Video(NamedTuple):
    """Pictures of an episode: uint8 frames of shape [H, W, 3], and how long to show each."""

    frames: Sequence[Any]
    seconds_per_frame: float


EnvStep: TypeAlias = Callable[[Key, PyTree, Array], tuple[PyTree, dm_env.TimeStep]]


class Env(NamedTuple):
    """One instance of an environment. It never resets itself.

    An episode's last time step has discount 0 if it terminated, and 1 if a time limit cut it.

    Attributes:
      spec: its shapes under `params`.
      params: its parameters, a pytree that may be traced. They ride in the state after `init`.
      init: (key, params) -> (state, time step).
      step: (key, state, action) -> (state, time step).
      spec_for: params -> spec, if parameters can change the action bounds or the time limit.
      render: an episode's states -> `Video`, if it can be drawn. It is called on the host.
      costly_reset: whether `init` costs enough that a collector should seek out the envs that need
        it, in place of resetting them all and keeping some.
    """

    spec: EnvSpec
    params: PyTree
    init: Callable[[Key, PyTree], tuple[PyTree, dm_env.TimeStep]]
    step: EnvStep
    spec_for: Callable[[PyTree], EnvSpec] | None = None
    render: Callable[[Sequence[PyTree]], Video] | None = None
    costly_reset: bool = False


class PoolStep(NamedTuple):
    """What came of one step of a `Pool`, as NumPy arrays with a first axis over its envs.

    Attributes:
      obs: what to act on next: after an episode's last step, the start of the next episode.
      reward: what is learned from.
      discount: as in a `Transition`.
      last: as in a `Transition`.
      next_obs: as in a `Transition`.
      score: the reward that is reported, from before any clipping.
      over: whether the episode that is reported ended. A lost life may be `last` and not this.
    """

    obs: Observation
    reward: Any
    discount: Any
    last: Any
    next_obs: Observation
    score: Any
    over: Any


class Pool(NamedTuple):
    """N simulators on the host, each of which starts a new episode as soon as one ends.

    Attributes:
      obs: their first observations.
      step: (keys, actions, live) -> `PoolStep`. The keys are uint32 [N, 2, 2], for each env's step
        and for any reset; simulators with generators of their own ignore them. `live` is None, or
        flags: an env with False is never needed again, and its rows may hold anything.
      close: frees them.
    """

    obs: Observation
    step: Callable[[Any, Any, Any], PoolStep]
    close: Callable[[], None]


class HostEnv(NamedTuple):
    """An environment that JAX cannot trace, such as one of EnvPool's or Gymnasium's.

    Attributes:
      spec: its shapes.
      open: (keys, threads) -> `Pool`, with an env for each of the uint32 keys [N, 2], which seeds
        it. They may use that many threads.
      running_statistics: whether each copy normalises by statistics of its own, which a new copy
        lacks. A policy cannot then be evaluated in one.
    """

    spec: EnvSpec
    open: Callable[[Any, int], Pool]
    running_statistics: bool = False

    @property
    def params(self) -> tuple[()]:
        """It has none that could be traced."""
        return ()


class ActorInput(NamedTuple):
    """What an actor is given.

    Attributes:
      obs: the observation.
      first: whether it starts an episode. An actor then resets its memory.
      env_state: for a planner. It is None where the env is not at hand, as in a saved policy.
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


class Transition(NamedTuple):
    """One step of experience, with raw observations and rewards.

    Attributes:
      obs: what was acted on.
      first: whether `obs` started an episode.
      action: what the env was given.
      reward: what it paid.
      discount: 0 on true termination, otherwise 1. The agent's gamma is not in it.
      last: whether the episode ended, by termination or by a time limit.
      next_obs: what followed, from before any reset.
      extras: whatever the actor noted, such as its log-probability.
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
    """Transitions with leading axes [T, B], and the actors' memory [B] from before step 0."""

    steps: Transition
    memory: PyTree


class RolloutShape(Protocol):
    """What a loop reads from an agent's `Config`."""

    @property
    def num_envs(self) -> int: ...

    @property
    def unroll_length(self) -> int: ...


class Clock(NamedTuple):
    """Where training stands. Keep it out of any vmap, so that a `lax.cond` on it stays a branch.

    Attributes:
      iteration: how many iterations came before this one, int32.
      progress: that count as a share of the whole budget, in [0, 1) while training.
    """

    iteration: Any
    progress: Any


class Agent(NamedTuple):
    """A learning rule. It never steps the training environment.

    Attributes:
      init: (key, hypers) -> state.
      step: (key, state, rollout, hypers, clock) -> (state, scalar metrics).
      policy: (state, hypers, clock) -> policy params: all that acting needs.
      actor: the behaviour that training data comes from.
      eval_actor: the greedy behaviour.
    """

    init: Callable[[Key, Any], PyTree]
    step: Callable[[Key, PyTree, Rollout, Any, Clock], tuple[PyTree, Metrics]]
    policy: Callable[[PyTree, Any, Clock], PyTree]
    actor: Actor
    eval_actor: Actor


class Loop(NamedTuple):
    """Acting and learning together.

    Attributes:
      init: (key, hypers, env params) -> state. The env's own params are the default.
      step: (state, clock) -> (state, metrics), a body for `lax.scan`.
    """

    init: Callable[..., Any]
    step: Callable[[Any, Clock], tuple[Any, Metrics]]
