"""What passes between simulators, actors and the learner, and the programs at each end."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.agents.experiment.common import compilation
from shoal.agents.experiment.runners.host.packing import Packer
from shoal.blocks import loops, parallel, platforms, spaces, types
from shoal.blocks.parallel import Placement
from shoal.blocks.types import Actor, Array, Clock, HostEnv, Metrics, PyTree


class Seen(NamedTuple):
    """What goes to an actor's device on each step."""

    obs: Any
    first: Any
    key: Any


class Acted(NamedTuple):
    """What comes back from it."""

    action: Any
    extras: Any


class Outcome(NamedTuple):
    """The simulator's reply, and the return, length and metrics so far of the reported episode."""

    reward: Any
    discount: Any
    last: Any
    next_obs: Any
    over: Any
    total: Any
    length: Any
    metrics: Any


class ActorPrograms(NamedTuple):
    """The compiled programs of an actor of M slots."""

    device: Any  # Where they run.
    slots: int  # M.
    load: Any  # Inputs [M, bytes] -> policy params.
    act: Any  # (those, memory [M, B], `Seen` rows [M * B, bytes]) -> (memory, `Acted` rows).


def _shaped(tree: PyTree, *leading: int, **placed: Any) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(leading + x.shape, x.dtype, **placed), tree)


def _in_place(fn: Callable[[PyTree], PyTree], tree: PyTree, true: Array) -> PyTree:
    """Returns `fn(tree)`, in such a way that XLA copies no replay buffer on a CPU.

    Outside a loop, XLA repeats a write in each kernel that reads its result, each on a copy. And it
    changes the layout of an array with an axis of size 1, unless the array is flat. So `fn` runs in
    two loops, of which the outer has flat arrays. XLA cannot know that each takes one turn.
    """

    def once(body: Callable[[PyTree], PyTree], carry: PyTree) -> PyTree:
        return jax.lax.fori_loop(np.int32(0), true.astype(np.int32), lambda _, x: body(x), carry)

    def shaped(flat: PyTree) -> PyTree:
        return jax.tree.map(lambda x, like: x.reshape(like.shape), flat, tree)

    flatten = functools.partial(jax.tree.map, lambda x: x.reshape(-1))
    return shaped(once(lambda flat: flatten(once(fn, shaped(flat))), flatten(tree)))


class Transfers:
    """The layouts for one agent in one env.

    Attributes:
      shape: (T, B), of a slot's rollout.
      inputs: the packer of what the learner sends an actor for it: (policy params, keys).
      packers: those of the `Seen`, `Acted` and `Outcome` that lie side by side in a step's row.
      row_bytes: the size of that row.
    """

    def __init__(
        self, loop: loops.Fed, actor: Actor, env: HostEnv, params: PyTree, shape: tuple[int, int]
    ) -> None:
        spec = env.spec
        self._loop, self._actor, self._params, self.shape = loop, actor, params, shape
        key, self._memory = jax.eval_shape(lambda: (jax.random.key(0), actor.init()))
        flag, number, count = (jax.ShapeDtypeStruct((), x) for x in (bool, np.float32, np.int32))
        seen = Packer(Seen(spec.observation, flag, key))
        example = jax.eval_shape(seen.unpack, np.zeros(seen.size, np.uint8))
        _, acted = jax.eval_shape(self._act_once, params, self._memory, example)
        outcome = Outcome(
            number,
            number,
            flag,
            spec.observation,
            flag,
            number,
            count,
            dict.fromkeys(env.metrics, number),
        )
        self.inputs = Packer((params, _shaped(key, *shape, 3)))
        self.packers = seen, Packer(acted), Packer(outcome)
        self.row_bytes = sum(packer.size for packer in self.packers)

    def columns(self, rows: Any) -> list[Any]:
        """Splits rows [..., row_bytes] among the `packers`."""
        ends = np.cumsum([packer.size for packer in self.packers])
        return [rows[..., end - p.size : end] for p, end in zip(self.packers, ends, strict=True)]

    def blank_memory(self, *leading: int) -> PyTree:
        """The actor's first memory on the host, [*leading, B]."""
        shape = (*leading, self.shape[1])
        memory = jax.device_get(self._actor.init())
        return jax.tree.map(
            lambda x, like: np.full(shape + like.shape, x, like.dtype), memory, self._memory
        )

    def rollouts(self, placement: Placement) -> PyTree:
        """Returns the shapes of what the learner gets: each slot's rows, and its first memory."""
        rows = jax.ShapeDtypeStruct((*self.shape, self.row_bytes), np.uint8)
        per_slot = rows, _shaped(self._memory, self.shape[1])
        return _shaped(per_slot, len(placement.devices), placement.per_device)

    def unpack(self, rows: Array) -> tuple[types.Transition, list[Array]]:
        """Returns the transitions in one slot's rows, and what `episode_metrics` takes."""
        parts = zip(self.packers, self.columns(rows), strict=True)
        seen, acted, outcome = (packer.unpack(part) for packer, part in parts)
        reward, discount, last, next_obs, *episodes = outcome
        steps = types.Transition(
            seen.obs, seen.first, acted.action, reward, discount, last, next_obs, acted.extras
        )
        return steps, episodes

    def learn(self, state: Any, clock: Clock, rollout: PyTree) -> tuple[Any, Metrics]:
        """Learns from one slot's rollout."""
        (steps, episodes), memory = self.unpack(rollout[0]), rollout[1]
        inputs = clock, types.Rollout(steps, memory), episodes
        if platforms.is_accelerator():
            return self._loop.step(state, *inputs)
        step = jax.jit(self._loop.step)
        first = state, spaces.zeros(step.eval_shape(state, *inputs)[1])
        return _in_place(lambda old: step(old[0], *inputs), first, clock.iteration >= 0)

    def actor_inputs(self, state: Any, shared: tuple[Clock, Array]) -> Array:
        """Packs what an actor needs for one slot's next rollout."""
        return self.inputs.pack(self._loop.actor_inputs(state, *shared))

    def _act_once(self, params: PyTree, memory: PyTree, seen: Seen) -> tuple[PyTree, Acted]:
        given = types.ActorInput(seen.obs, seen.first)
        memory, action, extras = self._actor.step(seen.key, params, memory, given)
        return memory, Acted(action, extras)

    def _act(self, params: PyTree, memory: PyTree, rows: Array) -> tuple[PyTree, Array]:
        def in_one_env(params: PyTree, memory: PyTree, row: Array) -> tuple[PyTree, Array]:
            memory, acted = self._act_once(params, memory, self.packers[0].unpack(row))
            return memory, self.packers[1].pack(acted)

        by_slot = params, memory, rows.reshape(-1, self.shape[1], rows.shape[-1])
        in_each_env = jax.vmap(in_one_env, (None, 0, 0))
        memory, acted = parallel.in_slices(lambda slot: in_each_env(*slot), by_slot)
        return memory, acted.reshape(len(rows), -1)

    def compile_actors(self, slots: int, devices: Sequence[Any]) -> list[ActorPrograms]:
        """Compiles for as many actors as are of use, each with an even share of the slots."""
        size = math.ceil(slots / len(devices))
        load, act = jax.jit(lambda inputs: self.inputs.unpack(inputs)[0]), jax.jit(self._act)
        actors = []
        for device in devices[: math.ceil(slots / size)]:
            shaped = functools.partial(_shaped, sharding=jax.sharding.SingleDeviceSharding(device))
            inputs = shaped(jax.ShapeDtypeStruct((self.inputs.size,), np.uint8), size)
            rows = shaped(np.zeros(self.packers[0].size, np.uint8), size * self.shape[1])
            memory = shaped(self._memory, size, self.shape[1])
            programs = load.lower(inputs), act.lower(shaped(self._params, size), memory, rows)
            actors.append(ActorPrograms(device, size, *map(compilation.build, programs)))
        return actors
