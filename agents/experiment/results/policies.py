"""Trained policies, alone or in a batch: pytrees that act, and that can be saved and exported."""

import contextlib
import dataclasses
import functools
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.common import files, jax_modes, outputs, pytrees
from shoal.agents.experiment.results import observations, policy_specs
from shoal.agents.experiment.results.exports import artifacts
from shoal.agents.experiment.results.policy_specs import PolicySpec
from shoal.agents.experiment.storage import env_specs, migrations, policy_files
from shoal.agents.experiment.storage.reader import Reader
from shoal.blocks import trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import ActorInput, Array, EnvSpec, Key, Observation, PyTree
from shoal.envs import native

_MIXED = "These runs have different networks. Take a subset that shares one."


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
    """The runs that share a network. In a batch, its arrays have a first axis over them."""

    params: PyTree
    origins: Any  # Each one's (run, snapshot index). Were it static, each run would compile anew.
    spec: PolicySpec = dataclasses.field(metadata={"static": True})
    # Where they are in a batch that has other networks too; or None.
    positions: tuple[int, ...] | None = dataclasses.field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A trained policy, or a batch of R of them, with its normaliser. `Runs.policy` returns one.

    It takes the env's own observations and returns the env's own actions. It is a pytree, so a
    jitted function can close over it or take it as an argument. Index a batch by a position for
    one run's policy, or by a slice, a list or a mask for a smaller batch.

    If a batch's runs share a network, each leaf has a first axis over them. `jax.vmap`,
    `jax.tree.map` and a traced index then work as on any stacked pytree.
    """

    _parts: tuple[_Part, ...]

    @property
    def _num_runs(self) -> int | None:
        shapes = [np.shape(part.origins)[:-1] for part in self._parts]
        if len(self._parts) > 1:
            if shapes != [(len(part.positions or ()),) for part in self._parts]:
                raise InputError(_MIXED)
            return sum(size for (size,) in shapes)
        if len(shapes[0]) > 1:
            raise InputError(
                f"These policies are stacked as {shapes[0]}. Use jax.vmap for each axis but one."
            )
        return next(iter(shapes[0]), None)

    @property
    def spec(self) -> EnvSpec:
        """The shapes of one run's observation and action."""
        return self._parts[0].spec.env_spec

    @property
    def params(self) -> PyTree:
        """The agent's policy params. Those of a batch have a first axis over its runs, [R, ...]."""
        if len(self._parts) > 1:
            raise InputError(_MIXED)
        return self._parts[0].params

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
            if self._num_runs is None:
                return trees.as_arrays((self._parts[0].spec.agent.actor.init(),))
            inits = (
                jax.vmap(p.spec.agent.actor.init, axis_size=len(p.origins)) for p in self._parts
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
        # Plain integers are a key of the caller's generator, which may not be the policy's.
        key = None if key is None else trees.as_key(key)
        with self._modes():
            memory, action = _step(self, memory, _with_mask(obs, action_mask), first, key)
            return memory, self._to_env_action(action)

    def predict(
        self,
        obs: Any,
        *,
        memory: PyTree = None,
        first: Array | bool = False,
        action_mask: Any = None,
    ) -> dict[str, Array]:
        """Computes what the network predicts at an observation.

        Args:
          obs: the env's observation. A batch takes one for all runs, or one for each, [R, ...].
          memory: for a policy that has one, what `step` would be given with this observation.
          first: as for `step`.
          action_mask: the legal actions, if the env keeps them outside its observations.

        Returns:
          Those of these that the agent has, for a batch with a first axis [R]: `probabilities` of
          discrete actions, the `mean` and `std` of continuous ones before any tanh or clipping,
          `q_values`, which are -inf for illegal actions, and the `value`. A critic's value is left
          out if `obs` lacks any of the features that only it sees.
        """
        if not all(part.spec.agent.predict for part in self._parts):
            raise InputError(
                f"{self._parts[0].spec.name} gives only actions: it has no Agent.predict."
            )
        with self._modes():
            _, found = _step(self, memory, _with_mask(obs, action_mask), first, None, predicts=True)
        return observations.known_predictions(found, obs, self.spec)

    def save(self, path: files.PathLike) -> None:
        """Writes one run's policy as a safetensors file, which `load_policy` reads.

        Args:
          path: a file that does not exist yet.
        """
        description, _, params = unwrap(self)
        outputs.create(path, policy_files.encode_policy(description, params))

    def export(self, path: files.PathLike, *, sampled: bool = False) -> None:
        """Writes one run's policy as a file that runs without Shoal.

        It maps a batch of the env's observations, of any size, to their actions. A `jax.export`
        artifact takes plain arrays and dicts. With memory, it also takes `memory=` and `first=`,
        and returns (memory, actions). An ONNX model has named inputs, and its outputs include
        those of `predict`.

        Args:
          path: a file that does not exist yet. If it ends in .onnx, it gets an ONNX model.
          sampled: whether a `jax.export` artifact samples its actions, and so also takes `key=`, a
            uint32[2].
        """
        description, spec, params = unwrap(self)
        with self._modes():
            if outputs.check_new(path).suffix.casefold() != ".onnx":
                return outputs.create(path, artifacts.to_jax(spec, params, sampled))
            artifacts.check_onnx(sampled)
            outputs.create(path, artifacts.to_onnx(spec, params, description))

    def __len__(self) -> int:
        if self._num_runs is None:
            raise TypeError("This is one run's policy, not a batch.")
        return self._num_runs

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["Policy"]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, index: Any) -> "Policy":
        size, parts = len(self), []
        chosen = index if isinstance(index, jax.core.Tracer) else select(index, size)
        with self._modes():
            if len(self._parts) == 1:
                return jax.tree.map(lambda leaf: jnp.asarray(leaf)[chosen], self)
            if isinstance(chosen, jax.core.Tracer):
                raise InputError(_MIXED)
            for part in self._parts:
                rows = {position: row for row, position in enumerate(part.positions or ())}
                if kept := {
                    new: rows[old] for new, old in enumerate(np.ravel(chosen)) if old in rows
                }:
                    taken = trees.take(part, np.array([*kept.values()]))
                    parts.append(dataclasses.replace(taken, positions=tuple(kept)))
            return _joined(parts) if np.ndim(chosen) else _joined(parts)[0]

    def __repr__(self) -> str:
        size = "" if self._num_runs is None else f", {self._num_runs} runs"
        return f"Policy({self._parts[0].spec.name}{size})"

    def _modes(self) -> contextlib.AbstractContextManager[None]:
        return jax_modes.using(self._parts[0].spec.jax_modes)

    def _order(self) -> np.ndarray:
        """Returns where each run is in the concatenation of the parts."""
        return np.argsort(np.concatenate([part.positions or () for part in self._parts]))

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


def _joined(parts: Sequence[_Part]) -> Policy:
    only = len(parts) == 1
    return Policy(tuple(dataclasses.replace(p, positions=None) if only else p for p in parts))


def _with_mask(obs: Any, action_mask: Any) -> Any:
    if action_mask is None:
        return obs
    features, _ = obs if isinstance(obs, Observation) else native.to_observation(obs)
    return Observation(features, action_mask)


def unwrap(policy: Policy) -> tuple[Mapping[str, Any], PolicySpec, PyTree]:
    """Returns the description, the spec and the params of one run's policy."""
    if policy._num_runs not in (None, 1):
        raise InputError(
            f"That takes one policy, and this is a batch of {policy._num_runs}. Choose one, as in "
            "runs.best_configuration().best().policy() or policy[0]."
        )
    (part,) = (policy[0] if policy._num_runs else policy)._parts
    return part.spec.describe(*(round(float(x)) for x in part.origins)), part.spec, part.params


@functools.partial(jax.jit, static_argnames="predicts")
def _step(
    policy: Policy,
    memory: PyTree,
    obs: Any,
    first: Array | bool,
    key: Key | None,
    predicts: bool = False,
) -> tuple[PyTree, Any]:
    """Returns the new memory and the actions; or with `predicts`, the old and the predictions."""
    if memory is None:
        memory, agents = policy.init(), (part.spec.agent for part in policy._parts)
        # An agent may remember only while it explores, as fasttd3 does its noise.
        if jax.tree.leaves([a.eval_actor.init() for a in agents] if key is None else memory):
            raise InputError(
                "This policy has memory. Start with memory = policy.init(), and then call "
                "memory, action = policy.step(memory, obs)."
            )
    num_runs, keys = policy._num_runs, jax.random.key(0) if key is None else key
    if jnp.shape(first) not in ((), (num_runs,)):
        raise InputError(f"first must be one flag or one for each run, not {jnp.shape(first)}.")
    if keys.shape not in ((), (num_runs,)):
        raise InputError(f"key must be one key, or one for each run, but has shape {keys.shape}.")
    keys = jax.random.split(keys, num_runs) if num_runs and not keys.shape else keys
    firsts, results = jnp.broadcast_to(first, keys.shape).astype(bool), []
    for part, state in zip(policy._parts, memory, strict=True):
        agent, (seen, per_run) = (
            part.spec.agent,
            observations.conform(obs, part.spec.env_spec, num_runs),
        )

        def act(run_key: Key, *given: Any, agent: Any = agent) -> tuple[PyTree, Any]:
            if predicts:
                return given[1], agent.predict(*given)
            return (agent.eval_actor if key is None else agent.actor).step(run_key, *given)[:2]

        if num_runs is None:
            state, result = act(keys, part.params, state, ActorInput(seen, firsts))
            return (state,), result
        rows = np.array(part.positions) if part.positions else slice(None)
        inputs = ActorInput(trees.take(seen, rows) if per_run else seen, firsts[rows])
        axes = ActorInput(0 if per_run else None, 0, None)  # type: ignore[arg-type]
        results.append(jax.vmap(act, (0, 0, 0, axes))(keys[rows], part.params, state, inputs))
    memories, by_part = zip(*results, strict=True)
    if len(by_part) == 1:
        return memories, by_part[0]
    return memories, jax.tree.map(lambda *xs: jnp.concatenate(xs)[policy._order()], *by_part)


def restore(
    reader: Reader, specs: dict[int, PolicySpec], runs: Sequence[int], steps: Mapping[int, Any]
) -> Policy:
    """Reads each run's snapshot at its step, or None, as one batch. `specs` caches the agents."""

    def describe(run: int, index: int) -> dict[str, Any]:
        return reader.describe(run, reader.snapshot_steps(run)[index])

    by_group, parts = dict[int, dict[int, int]](), []
    for position, run in enumerate(runs):
        by_group.setdefault(reader.group(run), {})[position] = run
    for group, batch in by_group.items():
        by_step, saved = dict[int, list[int]](), {}
        for run in sorted(set(batch.values())):
            by_step.setdefault(reader.find_step(run, steps[run]), []).append(run)
        if group not in specs:
            spec = policy_specs.rebuild(
                reader.describe(min(batch.values())), reader.agent, reader.network
            )
            specs[group] = dataclasses.replace(spec, describe=describe)
        for at, some in by_step.items():
            reader.warn_if_unfinished([run for run in some if steps[run] is None], at)
            if diverged := [run for run in some if reader.diverged_by(run, at)]:
                warnings.warn(
                    f"Runs {diverged} diverged, so their actions mean nothing.", stacklevel=3
                )
            for run, params in zip(
                some, reader.params(some, at, specs[group].template), strict=True
            ):
                # As floats, they let a policy be differentiated like any other pytree.
                saved[run] = (
                    params,
                    np.array([run, reader.snapshot_steps(run).index(at)], np.float32),
                )
        stacked = jax.tree.map(jnp.asarray, pytrees.stack([saved[run] for run in batch.values()]))
        parts.append(_Part(stacked[0], stacked[1], specs[group], tuple(batch)))
    used = (part.spec.env_spec for part in parts)
    layouts = [env_specs.layout((spec.observation, spec.action)) for spec in used]
    if any(layout != layouts[0] for layout in layouts):
        raise InputError(
            "These runs have observations or actions of different shapes, so no one policy "
            "serves them all. Take a subset first, such as runs.best_configuration()."
        )
    return _joined(parts)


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
    arrays = migrations.policy_arrays(arrays, pytrees.by_name(spec.template), ())
    params = pytrees.fill(spec.template, arrays, (), source)
    with jax_modes.using(spec.jax_modes):
        return Policy((_Part(jax.tree.map(jnp.asarray, params), np.zeros(2, np.float32), spec),))
