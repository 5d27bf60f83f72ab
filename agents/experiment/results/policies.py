"""Trained policies: one, or a batch, as pytrees that act."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.common import files, jax_modes, outputs, pytrees
from shoal.agents.experiment.results import exports, observations, policy_specs
from shoal.agents.experiment.results.policy_specs import PolicySpec
from shoal.agents.experiment.storage import policy_files
from shoal.blocks import trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import ActorInput, Array, EnvSpec, Key, Observation, PyTree
from shoal.envs import native


def positions(index: Any, length: int) -> Any:
    """What an integer, a slice, a list or a mask picks from `range(length)`: an int or an array."""
    if not isinstance(index, slice) and np.ndim(index) == 0:
        if not -length <= operator.index(index) < length:
            raise IndexError(f"There is no run at position {index}, among {length}.")
        return operator.index(index) % length
    if isinstance(index, slice) or np.size(index):
        picked = np.arange(length)[index if isinstance(index, slice) else np.asarray(index)]
        if picked.size:
            return picked
    raise InputError("That selects no run.")


class Part(NamedTuple):
    """The runs of a policy that share a network: their agent, and their positions in the batch."""

    blueprint: PolicySpec
    positions: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A trained policy, or a batch of them, with its normaliser. Get one from `Runs.policy`.

    It takes the env's own observations and returns the env's own actions. A batch takes one
    observation for all of its runs or one for each, and gives an action for each. It is a pytree,
    so a jitted function can close over it or take it as an argument.
    """

    _params: tuple[PyTree, ...]
    # For each part, [runs, 2]: a run's number, and its snapshot's index. Were these static, each
    # run's policy would be compiled anew.
    _origins: tuple[Any, ...]
    _parts: tuple[Part, ...] = dataclasses.field(metadata={"static": True})
    _num_runs: int | None = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        if len(self._parts) > 1 and len({_shapes(p.blueprint.spec) for p in self._parts}) > 1:
            raise InputError(
                "These runs have observations or actions of different shapes, so no one policy "
                "serves them all. Take a subset first, such as runs.best_configuration()."
            )

    @property
    def spec(self) -> EnvSpec:
        """The shapes of one run's observation and action."""
        return self._parts[0].blueprint.spec

    @property
    def params(self) -> PyTree:
        """The agent's policy params. Those of a batch have a first axis over its runs."""
        if len(self._parts) > 1:
            raise InputError("These runs have different networks. Take a subset that shares one.")
        with self._in_its_modes():
            return trees.take(self._params[0], 0) if self._num_runs is None else self._params[0]

    def _in_its_modes(self) -> contextlib.AbstractContextManager[None]:
        return jax_modes.using(self._parts[0].blueprint.jax_modes)

    def __call__(self, obs: Any, *, key: Key | None = None, action_mask: Any = None) -> Any:
        """The greedy action; or with a key, a sampled one. A policy with memory needs `step`."""
        obs, key = _with_mask(obs, action_mask), _typed(key)
        with self._in_its_modes():
            return self._native(_act(self, obs, key))

    def init(self) -> PyTree:
        """The memory at the start of an episode. A feed-forward policy's holds no arrays."""
        with self._in_its_modes():
            memory = tuple(
                jax.vmap(part.blueprint.agent.actor.init, axis_size=len(part.positions))()
                for part in self._parts
            )
            return trees.as_arrays(memory)

    def step(
        self,
        memory: PyTree,
        obs: Any,
        *,
        first: Array | bool = False,
        key: Key | None = None,
        action_mask: Any = None,
    ) -> tuple[PyTree, Any]:
        """Acts, and carries memory.

        Args:
          memory: from `init`, or from the step before.
          obs: the env's observation.
          first: whether it starts an episode, which resets the memory; for all runs or for each.
          key: if given, actions are sampled. A batch splits one key, or takes one for each run.
          action_mask: the mask, if the env keeps one outside its observations.

        Returns:
          The new memory and the action.
        """
        obs, key = _with_mask(obs, action_mask), _typed(key)
        with self._in_its_modes():
            memory, action = _step(self, memory, obs, first, key)
            return memory, self._native(action)

    def _native(self, action: Array) -> Any:
        """The env's own action. Simulators refuse JAX's arrays, so theirs is NumPy's."""
        if self.spec.native_action is None:
            return action
        xp: Any = jnp if isinstance(action, jax.core.Tracer) else np
        action = xp.asarray(action)
        if len(self._parts) == 1:
            return native.to_env_action(self.spec, action)[()]
        each = [
            native.to_env_action(part.blueprint.spec, action[np.array(part.positions)])
            for part in self._parts
        ]
        return xp.concatenate(each)[_order(self)]

    def __len__(self) -> int:
        if self._num_runs is None:
            raise TypeError("This is one run's policy, not a batch.")
        return self._num_runs

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["Policy"]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, index: Any) -> "Policy":
        """One run's policy, by its position; or a smaller batch, by a slice, a list or a mask."""
        picked = positions(index, len(self))
        params, origins, parts = [], [], []
        for *own, part in zip(self._params, self._origins, self._parts, strict=True):
            row_of = {position: row for row, position in enumerate(part.positions)}
            kept = {new: row_of[old] for new, old in enumerate(np.ravel(picked)) if old in row_of}
            if kept:
                with self._in_its_modes():
                    weights, origin = trees.take(own, np.array([*kept.values()]))
                params.append(weights)
                origins.append(origin)
                parts.append(Part(part.blueprint, tuple(kept)))
        size = len(picked) if np.ndim(picked) else None
        return Policy(tuple(params), tuple(origins), tuple(parts), size)

    def __repr__(self) -> str:
        size = "" if self._num_runs is None else f", {self._num_runs} runs"
        return f"Policy({self._parts[0].blueprint.name}{size})"

    def _blueprint_of_one(self) -> PolicySpec:
        if self._num_runs not in (None, 1):
            raise InputError(
                f"A file holds one policy, and this is a batch of {self._num_runs}. Choose one, as "
                "in runs.best().policy() or policy[0]."
            )
        return self._parts[0].blueprint

    def save(self, path: files.PathLike) -> None:
        """Writes one run's policy to a new safetensors file, which `load_policy` reads."""
        description = self._blueprint_of_one().describe(*map(int, self._origins[0][0]))
        with self._in_its_modes():
            params = trees.take(self._params[0], 0)
        outputs.create(path, policy_files.encode_policy(description, params))

    def export(self, path: files.PathLike, *, sampled: bool = False) -> None:
        """Writes one run's policy to a new `jax.export` artifact, which runs without Shoal."""
        blueprint = self._blueprint_of_one()
        with self._in_its_modes():
            params = trees.take(self._params[0], 0)
            outputs.create(path, exports.to_artifact(blueprint, params, sampled))


def _shapes(spec: EnvSpec) -> Any:
    leaves = pytrees.by_name((spec.observation, spec.action))
    return tuple((name, leaf.shape, leaf.dtype) for name, leaf in leaves.items())


def _order(policy: Policy) -> np.ndarray:
    """For each run, its position among the runs of all parts in turn."""
    return np.argsort(np.concatenate([part.positions for part in policy._parts]))


def _with_mask(obs: Any, action_mask: Any) -> Any:
    if action_mask is None:
        return obs
    features, _ = obs if isinstance(obs, Observation) else native.to_observation(obs)
    return Observation(features, action_mask)


def _typed(key: Key | None) -> Key | None:
    """Plain integers are a key of the caller's generator, which may not be the policy's."""
    return None if key is None else trees.as_key(key)


def _keys(key: Key | None, num_runs: int | None) -> Key:
    key = jax.random.key(0) if key is None else key
    if key.shape == ():
        return key[None] if num_runs is None else jax.random.split(key, num_runs)
    if key.shape != (num_runs,):
        raise InputError(f"key must be one key, or one for each run, but it has shape {key.shape}.")
    return key


@jax.jit
def _step(
    policy: Policy, memory: PyTree, obs: Any, first: Array | bool, key: Key | None
) -> tuple[PyTree, Array]:
    num_runs = policy._num_runs
    if jnp.shape(first) not in ((), (num_runs,)):
        raise InputError(f"first must be one flag or one for each run, not {jnp.shape(first)}.")
    keys, firsts = _keys(key, num_runs), jnp.broadcast_to(first, (num_runs or 1,)).astype(bool)
    memories, actions = [], []
    for params, own, part in zip(policy._params, memory, policy._parts, strict=True):
        agent, rows = part.blueprint.agent, np.array(part.positions)
        seen, each = observations.conform(obs, part.blueprint.spec, num_runs)
        act = (agent.eval_actor if key is None else agent.actor).step
        own, action, _ = jax.vmap(act, (0, 0, 0, ActorInput(0 if each else None, 0, None)))(  # type: ignore[arg-type]
            keys[rows],
            params,
            own,
            ActorInput(trees.take(seen, rows) if each else seen, firsts[rows]),
        )
        memories.append(own)
        actions.append(action)
    return tuple(memories), jnp.concatenate(actions)[0 if num_runs is None else _order(policy)]


@jax.jit
def _act(policy: Policy, obs: Any, key: Key | None) -> Array:
    memory = policy.init()
    if jax.tree.leaves(memory):
        raise InputError(
            "This policy has memory. Start with memory = policy.init(), and then call "
            "memory, action = policy.step(memory, obs)."
        )
    return _step(policy, memory, obs, False, key)[1]


def load_policy(path: files.PathLike, *, agent: Any = None, network: Any = None) -> Policy:
    """Reads a file that `Policy.save` wrote.

    Args:
      path: the safetensors file.
      agent: your own agent, if it was trained with one.
      network: your own network, if it was trained with one.
    """
    source, description, arrays = policy_files.read_policy(path)
    blueprint = policy_specs.rebuild(description, agent, network)
    params = pytrees.fill(blueprint.template, arrays, (), source)
    with jax_modes.using(blueprint.jax_modes):
        batch_of_one = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], params)
    return Policy((batch_of_one,), (np.zeros((1, 2), np.int32),), (Part(blueprint, (0,)),), None)
