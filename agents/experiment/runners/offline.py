"""Runs that learn from a dataset, of which each device holds one copy for all of them."""

from collections.abc import Sequence
from typing import Any

import jax

from shoal.agents.experiment.config.planning import Group, Plan
from shoal.agents.experiment.runners import device
from shoal.agents.experiment.runners.programs import Compiled, Program, States, Wave
from shoal.blocks import evaluation, loops, parallel
from shoal.blocks.errors import InputError
from shoal.blocks.parallel import Placement
from shoal.blocks.types import Key, Loop, PyTree


class DatasetSource:
    """A `Source` for an offline agent, whose batches are sampled inside the compiled program."""

    saves_envs, one_batch, max_steps = True, False, evaluation.FALLBACK_MAX_STEPS

    def __init__(self, plan: Plan, group: Group) -> None:
        self._group, self._axis_name = group, plan.scaling.axis_name
        if not plan.options.dataset:
            raise InputError(f"{plan.names['agent']} learns offline, so it needs a dataset.")
        if unused := {*device.simulator_options(plan)} - {"env_workers"}:
            raise InputError(f"{min(unused)} is for training in a simulator, and not offline.")

    def _loop(self, dataset: PyTree) -> Loop:
        return loops.offline(self._group.agent, dataset, self._group.config, self._axis_name)

    def init(self, key: Key, hypers: Any, env_params: PyTree) -> loops.RunState:
        return self._loop(None).init(key, hypers)

    def step(self, program: Program, placement: Placement) -> tuple[parallel.Mapped, Any]:
        def chunk(state: PyTree, shared: PyTree) -> PyTree:
            return loops.chunk(self._loop(shared[-1]), state, *shared[:-1])

        example = *device.chunk(program.group, placement, 0, 1), program.dataset.steps
        return parallel.stepping(chunk, placement), (example,)

    def wave(self, compiled: Compiled, runs: Sequence[int], states: States) -> Wave:
        # Were it left on the host, it would be sent to the devices for every chunk.
        whole = jax.NamedSharding(compiled.placement.sharding.mesh, jax.P())
        steps = compiled.program.dataset.steps
        put = jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, whole, x.__getitem__), steps
        )
        return device.DeviceWave(compiled, runs, states, put)

    def compile_extras(self, program: Program, placement: Placement, states: PyTree) -> None:
        return None

    def host_state(self, program: Program) -> dict[str, Any]:
        return {}

    def rollout_bytes(self, program: Program) -> int:
        return 0

    def describe(self, plan: Plan, placement: Placement) -> dict[str, str]:
        return {
            "steps": "each is a gradient step",
            "memory": "the dataset is held once on each device",
        }
