"""What passes between simulators, actors and the learner, and the programs at each end.

A *member* is one run, or one replica of a run whose data is split. It has B envs.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.agents.experiment.common import compilation
from shoal.agents.experiment.runners.host.packing import Packer
from shoal.blocks import loops, parallel
from shoal.blocks.parallel import Placement
from shoal.blocks.types import (
    Actor,
    ActorInput,
    Array,
    Clock,
    EnvSpec,
    Metrics,
    PyTree,
    Rollout,
    Transition,
)


class Seen(NamedTuple):
    """What goes to an actor's device on each step."""

    obs: Any
    first: Any
    key: Any


class Acted(NamedTuple):
    """What comes back."""

    action: Any
    extras: Any


class Outcome(NamedTuple):
    """What the simulator made of it, and the return and length so far of the reported episode."""

    reward: Any
    discount: Any
    last: Any
    next_obs: Any
    over: Any
    total: Any
    length: Any


class Acting(NamedTuple):
    """The compiled programs of an actor of M members.

    Attributes:
      device: where they run.
      members: M.
      load: briefs [M, bytes] -> policy params.
      act: (those, memory [M, B], `Seen` rows [M * B, bytes]) -> (memory, `Acted` rows).
    """

    device: Any
    members: int
    load: Any
    act: Any


def _shaped(tree: PyTree, *leading: int, **placed: Any) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(leading + x.shape, x.dtype, **placed), tree)


class Wiring:
    """The layouts for one agent in one env.

    Attributes:
      shape: (T, B), of a member's rollout.
      brief: the packer of what the learner gives an actor for it: (policy params, keys).
      packers: those of the `Seen`, `Acted` and `Outcome` that lie side by side in a step's row.
      row_bytes: the size of that row.
    """

    def __init__(
        self, loop: loops.Fed, actor: Actor, spec: EnvSpec, params: PyTree, shape: tuple[int, int]
    ) -> None:
        self._loop, self._actor, self._params, self.shape = loop, actor, params, shape
        key, self._memory = jax.eval_shape(lambda: (jax.random.key(0), actor.init()))
        flag, number, count = (jax.ShapeDtypeStruct((), x) for x in (bool, np.float32, np.int32))
        seen = Packer(Seen(spec.observation, flag, key))
        example = jax.eval_shape(seen.unpack, np.zeros(seen.size, np.uint8))
        _, acted = jax.eval_shape(self._act_once, params, self._memory, example)
        outcome = Outcome(number, number, flag, spec.observation, flag, number, count)
        self.brief = Packer((params, _shaped(key, *shape, 3)))
        self.packers = seen, Packer(acted), Packer(outcome)
        self.row_bytes = sum(packer.size for packer in self.packers)

    def columns(self, rows: Any) -> list[Any]:
        """The part of rows [..., row_bytes] that each of `packers` has."""
        ends = np.cumsum([packer.size for packer in self.packers])
        return [
            rows[..., end - one.size : end] for one, end in zip(self.packers, ends, strict=True)
        ]

    def blank_memory(self, *leading: int) -> PyTree:
        """The actor's first memory on the host, [*leading, B]."""
        shape = (*leading, self.shape[1])
        memory = jax.device_get(self._actor.init())
        return jax.tree.map(
            lambda x, like: np.full(shape + like.shape, x, like.dtype), memory, self._memory
        )

    def feed(self, placement: Placement) -> PyTree:
        """The shapes of what the learner is fed: each member's rows, and its memory before them."""
        rows = jax.ShapeDtypeStruct((*self.shape, self.row_bytes), np.uint8)
        own = rows, _shaped(self._memory, self.shape[1])
        return _shaped(own, len(placement.devices), placement.per_device)

    def learn(self, state: Any, clock: Clock, feed: PyTree) -> tuple[Any, Metrics]:
        """One member's step."""
        rows, memory = feed
        each = zip(self.packers, self.columns(rows), strict=True)
        seen, acted, outcome = (packer.unpack(part) for packer, part in each)
        reward, discount, last, next_obs, *episodes = outcome
        steps = Transition(
            seen.obs, seen.first, acted.action, reward, discount, last, next_obs, acted.extras
        )
        return self._loop.step(state, clock, Rollout(steps, memory), episodes)

    def give_brief(self, state: Any, shared: tuple[Clock, Array]) -> Array:
        """One member's brief, packed."""
        return self.brief.pack(self._loop.actor_inputs(state, *shared))

    def _act_once(self, params: PyTree, memory: PyTree, seen: Seen) -> tuple[PyTree, Acted]:
        given = ActorInput(seen.obs, seen.first)
        memory, action, extras = self._actor.step(seen.key, params, memory, given)
        return memory, Acted(action, extras)

    def _act(self, params: PyTree, memory: PyTree, rows: Array) -> tuple[PyTree, Array]:
        def in_one_env(params: PyTree, memory: PyTree, row: Array) -> tuple[PyTree, Array]:
            memory, acted = self._act_once(params, memory, self.packers[0].unpack(row))
            return memory, self.packers[1].pack(acted)

        by_member = params, memory, rows.reshape(-1, self.shape[1], rows.shape[-1])
        in_each_env = jax.vmap(in_one_env, (None, 0, 0))
        memory, acted = parallel.in_slices(lambda own: in_each_env(*own), by_member)
        return memory, acted.reshape(len(rows), -1)

    def compile_actors(self, members: int, devices: Sequence[Any]) -> list[Acting]:
        """As many actors as are of use, with an even share of the members each."""
        size = -(-members // len(devices))
        load, act = jax.jit(lambda briefs: self.brief.unpack(briefs)[0]), jax.jit(self._act)
        actors = []
        for device in devices[: -(-members // size)]:
            shaped = functools.partial(_shaped, sharding=jax.sharding.SingleDeviceSharding(device))
            briefs = shaped(jax.ShapeDtypeStruct((self.brief.size,), np.uint8), size)
            rows = shaped(np.zeros(self.packers[0].size, np.uint8), size * self.shape[1])
            memory = shaped(self._memory, size, self.shape[1])
            programs = load.lower(briefs), act.lower(shaped(self._params, size), memory, rows)
            actors.append(Acting(device, size, *map(compilation.build, programs)))
        return actors
