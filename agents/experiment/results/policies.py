"""Trained policies, alone or in a batch: pytrees that act, and that can be saved and exported."""

import contextlib
import dataclasses
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.common import files, jax_modes, outputs, pytrees
from shoal.agents.experiment.results import observations, policy_specs
from shoal.agents.experiment.results.policy_specs import PolicySpec
from shoal.agents.experiment.storage import env_specs, policy_files
from shoal.agents.experiment.storage.reader import Reader
from shoal.blocks import spaces, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import ActorInput, Array, EnvSpec, Key, Observation, PyTree
from shoal.envs import native


def select(index: Any, length: int) -> Any:
    """Indexes `range(length)`. An integer returns an int, and a slice, list or mask an array."""
    if isinstance(index, slice) or np.ndim(index):
        indexer = index if isinstance(index, slice) else np.asarray(index)
        if np.size(index) and (positions := np.arange(length)[indexer]).size:
            return positions
        raise InputError("That selects no run.")
    if not -length <= operator.index(index) < length:
        raise IndexError(f"There is no run at position {index}, among {length}.")
    return operator.index(index) % length


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Part:
    """The runs of a batch that share a network. Its arrays have a first axis over them."""

    params: PyTree
    origins: Any  # Each one's (run, snapshot index). Were it static, each run would compile anew.
    spec: PolicySpec = dataclasses.field(metadata={"static": True})
    positions: tuple[int, ...] = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A trained policy, or a batch of R of them, with its normaliser. `Runs.policy` returns one.

    It takes the env's own observations and returns the env's own actions. It is a pytree, so a
    jitted function can close over it or take it as an argument. Index a batch by a position for
    one run's policy, or by a slice, a list or a mask for a smaller batch.
    """

    _parts: tuple[_Part, ...]
    _num_runs: int | None = dataclasses.field(metadata={"static": True})

    @property
    def spec(self) -> EnvSpec:
        """The shapes of one run's observation and action."""
        return self._parts[0].spec.env_spec

    @property
    def params(self) -> PyTree:
        """The agent's policy params. Those of a batch have a first axis over its runs, [R, ...]."""
        if len(self._parts) > 1:
            raise InputError("These runs have different networks. Take a subset that shares one.")
        params = self._parts[0].params
        with self._modes():
            return trees.take(params, 0) if self._num_runs is None else params

    def __call__(self, obs: Any, *, key: Key | None = None, action_mask: Any = None) -> Any:
        """Chooses an action. A policy with memory needs `step` instead.

        Args:
          obs: the env's observation. A batch takes one for all runs, or one for each, [R, ...].
          key: samples the action, which is otherwise greedy. A batch splits one key, or takes [R].
          action_mask: the legal actions, if the env keeps them outside its observations.

        Returns:
          The action, or for a batch one for each run, [R, ...].
        """
        return self.step(None, obs, key=key, action_mask=action_mask)[1]

    def init(self) -> PyTree:
        """Starts an episode.

        Returns:
          The initial memory, for `step`. That of a feed-forward policy holds no arrays.
        """
        with self._modes():
            inits = (
                jax.vmap(p.spec.agent.actor.init, axis_size=len(p.positions)) for p in self._parts
            )
            return trees.as_arrays(tuple(init() for init in inits))

    def step(
        self,
        memory: PyTree,
        obs: Any,
        *,
        first: Array | bool = False,
        key: Key | None = None,
        action_mask: Any = None,
    ) -> tuple[PyTree, Any]:
        """Chooses an action and updates the memory.

        Args:
          memory: from `init`, or from the previous step.
          obs: the env's observation. A batch takes one for all runs, or one for each, [R, ...].
          first: whether `obs` starts an episode, which resets the memory, [] or [R].
          key: samples the action, which is otherwise greedy. A batch splits one key, or takes [R].
          action_mask: the legal actions, if the env keeps them outside its observations.

        Returns:
          The new memory, and the action; for a batch, one for each run, [R, ...].
        """
        if action_mask is not None:
            features, _ = obs if isinstance(obs, Observation) else native.to_observation(obs)
            obs = Observation(features, action_mask)
        # Plain integers are a key of the caller's generator, which may not be the policy's.
        key = None if key is None else trees.as_key(key)
        with self._modes():
            memory, action = _step(self, memory, obs, first, key)
            return memory, self._to_env_action(action)

    def save(self, path: files.PathLike) -> None:
        """Writes one run's policy as a safetensors file, which `load_policy` reads.

        Args:
          path: a file that does not exist yet.
        """
        part, params = self._single()
        description = part.spec.describe(*map(int, part.origins[0]))
        outputs.create(path, policy_files.encode_policy(description, params))

    def export(self, path: files.PathLike, *, sampled: bool = False) -> None:
        """Writes one run's policy as a `jax.export` artifact, which runs without Shoal.

        It maps the env's observation to its action, in plain arrays and dicts. With memory, it
        also takes `memory=` and `first=`, and returns (memory, action).

        Args:
          path: a file that does not exist yet.
          sampled: whether it samples its actions, and so also takes `key=`, a uint32[2].
        """
        part, params = self._single()
        with self._modes():
            outputs.create(path, _export(part.spec, params, sampled))

    def __len__(self) -> int:
        if self._num_runs is None:
            raise TypeError("This is one run's policy, not a batch.")
        return self._num_runs

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["Policy"]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, index: Any) -> "Policy":
        chosen, parts = select(index, len(self)), []
        for part in self._parts:
            rows = {position: row for row, position in enumerate(part.positions)}
            if kept := {new: rows[old] for new, old in enumerate(np.ravel(chosen)) if old in rows}:
                with self._modes():
                    taken = trees.take(part, np.array([*kept.values()]))
                parts.append(dataclasses.replace(taken, positions=tuple(kept)))
        return Policy(tuple(parts), len(chosen) if np.ndim(chosen) else None)

    def __repr__(self) -> str:
        size = "" if self._num_runs is None else f", {self._num_runs} runs"
        return f"Policy({self._parts[0].spec.name}{size})"

    def _modes(self) -> contextlib.AbstractContextManager[None]:
        return jax_modes.using(self._parts[0].spec.jax_modes)

    def _single(self) -> tuple[_Part, PyTree]:
        if self._num_runs not in (None, 1):
            raise InputError(
                f"A file holds one policy, and this is a batch of {self._num_runs}. Choose one, as "
                "in runs.best().policy() or policy[0]."
            )
        with self._modes():
            return self._parts[0], trees.take(self._parts[0].params, 0)

    def _order(self) -> np.ndarray:
        """Returns where each run is in the concatenation of the parts."""
        return np.argsort(np.concatenate([part.positions for part in self._parts]))

    def _to_env_action(self, action: Array) -> Any:
        if self.spec.native_action is None:
            return action
        # Simulators refuse JAX's arrays.
        xp: Any = jnp if isinstance(action, jax.core.Tracer) else np
        action = xp.asarray(action)
        if len(self._parts) == 1:
            return native.to_env_action(self.spec, action)[()]
        actions = [
            native.to_env_action(part.spec.env_spec, action[np.array(part.positions)])
            for part in self._parts
        ]
        return xp.concatenate(actions)[self._order()]


@jax.jit
def _step(
    policy: Policy, memory: PyTree, obs: Any, first: Array | bool, key: Key | None
) -> tuple[PyTree, Array]:
    if memory is None and jax.tree.leaves(memory := policy.init()):
        raise InputError(
            "This policy has memory. Start with memory = policy.init(), and then call "
            "memory, action = policy.step(memory, obs)."
        )
    num_runs, keys = policy._num_runs, jax.random.key(0) if key is None else key
    if jnp.shape(first) not in ((), (num_runs,)):
        raise InputError(f"first must be one flag or one for each run, not {jnp.shape(first)}.")
    if keys.shape == ():
        keys = keys[None] if num_runs is None else jax.random.split(keys, num_runs)
    elif keys.shape != (num_runs,):
        raise InputError(f"key must be one key, or one for each run, but has shape {keys.shape}.")
    firsts, memories, actions = jnp.broadcast_to(first, keys.shape).astype(bool), [], []
    for part, state in zip(policy._parts, memory, strict=True):
        agent, rows = part.spec.agent, np.array(part.positions)
        seen, per_run = observations.conform(obs, part.spec.env_spec, num_runs)
        inputs = ActorInput(trees.take(seen, rows) if per_run else seen, firsts[rows])
        axes = ActorInput(0 if per_run else None, 0, None)  # type: ignore[arg-type]
        act = jax.vmap((agent.eval_actor if key is None else agent.actor).step, (0, 0, 0, axes))
        state, action, _ = act(keys[rows], part.params, state, inputs)
        memories.append(state)
        actions.append(action)
    return tuple(memories), jnp.concatenate(actions)[0 if num_runs is None else policy._order()]


def _export(policy_spec: PolicySpec, params: PyTree, sampled: bool) -> bytes:
    spec, agent = policy_spec.env_spec, policy_spec.agent
    actor = agent.actor if sampled else agent.eval_actor
    initial, structure = jax.tree.flatten(trees.as_arrays(actor.init()))
    example = spaces.zeros(spec.native_observation or spec.observation)
    features, mask = native.to_dicts(example).values()

    def act(obs: Any, key: Any = None, memory: Any = (), first: Any = False) -> Any:
        obs = Observation(obs) if mask is None else native.to_observation(obs)
        inputs = ActorInput(observations.conform(obs, spec, None)[0], first)
        # The key is two integers, whichever generator JAX uses by default.
        key = jnp.zeros(2, np.uint32) if key is None else key
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        memory, action, _ = actor.step(key, params, jax.tree.unflatten(structure, memory), inputs)
        action = native.to_env_action(spec, action)
        return (jax.tree.leaves(memory), action) if initial else action

    keywords: dict[str, Any] = {"key": np.zeros(2, np.uint32)} if sampled else {}
    keywords |= {"memory": initial, "first": np.False_} if initial else {}
    fields = features if isinstance(features, dict) else {"features": features}
    obs = features if mask is None else fields | {"action_mask": mask}
    exporter = jax.export.export(jax.jit(act), platforms=("cpu", "cuda", "rocm", "tpu"))
    return bytes(exporter(obs, **keywords).serialize())


def restore(reader: Reader, specs: dict[int, PolicySpec], runs: Sequence[int], step: Any) -> Policy:
    """Reads some runs' snapshots as one batch. `specs` caches each group's rebuilt agent."""

    def describe(run: int, index: int) -> dict[str, Any]:
        return reader.describe(run, reader.snapshot_steps(run)[index])

    # Only in an experiment that was stopped do a group's runs end at different steps.
    batches: dict[tuple[int, int], dict[int, int]] = {}
    for position, run in enumerate(runs):
        batches.setdefault((reader.group(run), reader.find_step(run, step)), {})[position] = run
    parts = []
    for (group, at), batch in batches.items():
        distinct = sorted(set(batch.values()))
        if group not in specs:
            spec = policy_specs.rebuild(reader.describe(distinct[0]), reader.agent, reader.network)
            specs[group] = dataclasses.replace(spec, describe=describe)
        if step is None:
            reader.warn_if_unfinished(distinct, at)
        if diverged := [run for run in distinct if reader.diverged_by(run, at)]:
            warnings.warn(f"Runs {diverged} diverged, so their actions mean nothing.", stacklevel=3)
        saved = dict(zip(distinct, reader.params(distinct, at, specs[group].template), strict=True))
        params = jax.tree.map(jnp.asarray, pytrees.stack([saved[run] for run in batch.values()]))
        origins = [(run, reader.snapshot_steps(run).index(at)) for run in batch.values()]
        parts.append(_Part(params, np.array(origins, np.int32), specs[group], tuple(batch)))
    used = (part.spec.env_spec for part in parts)
    layouts = [env_specs.layout((spec.observation, spec.action)) for spec in used]
    if any(layout != layouts[0] for layout in layouts):
        raise InputError(
            "These runs have observations or actions of different shapes, so no one policy "
            "serves them all. Take a subset first, such as runs.best_configuration()."
        )
    return Policy(tuple(parts), len(runs))


def load_policy(path: files.PathLike, *, agent: Any = None, network: Any = None) -> Policy:
    """Reads a file that `Policy.save` wrote.

    Args:
      path: the safetensors file.
      agent: your own agent, if it was trained with one.
      network: your own network, if it was trained with one.

    Returns:
      One run's policy.
    """
    source, description, arrays = policy_files.read_policy(path)
    spec = policy_specs.rebuild(description, agent, network)
    params = pytrees.fill(spec.template, arrays, (), source)
    with jax_modes.using(spec.jax_modes):
        batch_of_one = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], params)
    return Policy((_Part(batch_of_one, np.zeros((1, 2), np.int32), spec, (0,)),), None)
