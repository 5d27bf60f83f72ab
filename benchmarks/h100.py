"""Compiles training for an H100 on a machine with no GPU, and counts kernels, bytes and waits.

Usage: python benchmarks/h100.py [WORKLOAD:RUNS ...] [--set NAME=VALUE] [--top N] [--chunk]

`make benchmark-h100` installs the CUDA compiler that this needs, and runs it. Counts are not times.
"""

import argparse
import collections
import json
from typing import Any

import hlo
import jax
import numpy as np
from jax.experimental import topologies
from workloads import WORKLOADS, Workload

from shoal import envs
from shoal.agents.experiment.common import compilation, parsing
from shoal.agents.experiment.config import registry
from shoal.blocks import loops, platforms, schedules

ROWS = (
    *("ppo-cartpole:2048", "ppo-cartpole:1", "dqn-cartpole:1024", "sac-pendulum:512"),
    *("td3-pendulum:512", "ppo-minatar:256", "pqn-minatar:64"),
)

# NVIDIA's figures for the H100 SXM with 80 GB, under the names of XLA's GpuDeviceInfoProto.
_NAME = "NVIDIA H100 80GB HBM3"
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_978_434_048,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9}",
}


def compile_for_card(fn: Any, *arguments: Any, **device: Any) -> jax.stages.Compiled:
    """Compiles a function whose first argument is donated, with Shoal's options for a GPU."""
    fields = " ".join(f"{name}: {value}" for name, value in (_DEVICE | device).items())
    target = f'platform_name: "CUDA" device_description_str: "{_NAME}" gpu_device_info {{{fields}}}'
    target += " dnn_version_info {major: 9 minor: 10}"
    jax.devices()  # Which loads the plugin.
    topology = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=target)
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    # With no card, Pallas asks the mesh which one to compile for.
    card = jax.sharding.AbstractDevice(_NAME, None, "gpu")
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=card)
    with platforms.assume("gpu"), jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(fn, donate_argnums=0).lower(*shapes).compile(compilation.ON_GPU)


def compile_training(workload: Workload, runs: int, chunk: bool) -> tuple[Any, int]:
    """Returns a compiled iteration of some runs, or a `chunk` of them; and an iteration's steps."""
    env, rule = envs.make(workload.env), registry.rule(workload.agent)
    values = {n: parsing.value(rule.settings[n], raw) for n, raw in workload.settings.items()}
    config, hypers = rule.split(values)
    loop = loops.on_device(rule.build(env.spec, config, env), env, config)
    init = jax.vmap(lambda seed: loop.init(jax.random.key(seed), hypers))
    clocks = schedules.budget(10**7, config).clock(np.arange(64) if chunk else 0)
    step: Any = (lambda state, shared: loops.chunk(loop, state, *shared)) if chunk else loop.step
    shapes = jax.eval_shape(lambda: (init(np.arange(runs)), (clocks, 1) if chunk else clocks))
    steps = runs * config.num_envs * config.unroll_length
    return compile_for_card(jax.vmap(step, (0, None)), *shapes), steps


def count(workload: Workload, runs: int, top: int = 0, chunk: bool = False) -> dict[str, float]:
    """Counts an iteration, and prints the `top` places in the code by kernels and by bytes."""
    compiled, steps = compile_training(workload, runs, chunk)
    module = hlo.parse(compiled.as_text())
    costs = hlo.costs(module, [*module][-1])
    for unit in ("kernels", "bytes") if top else ():
        by_place = collections.Counter[str]()
        for cost in costs:
            by_place[cost.place] += getattr(cost, unit) / (steps if unit == "bytes" else 1)
        print(*(f"{n:10,.0f} {unit:8}{place}" for place, n in by_place.most_common(top)), sep="\n")
    return {
        "kernels": sum(cost.kernels for cost in costs),
        "kB a step": round(sum(cost.bytes for cost in costs) / steps / 1000, 1),
        "waits": sum(cost.waits for cost in costs),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--set", action="append", default=[], help="changes a setting")
    parser.add_argument("--top", type=int, default=0, help="lists the costliest places in the code")
    parser.add_argument("--chunk", action="store_true", help="counts loops.chunk, 17 iterations")
    parser.add_argument("--json", action="store_true", help="prints a line of JSON for each row")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if not options.json:
        print("| Workload | Runs | Kernels | kB a step | Waits |\n|---|--:|--:|--:|--:|")
    for name, runs in (row.split(":") for row in options.rows):
        chosen = WORKLOADS[name]
        settings = chosen.settings | dict(text.split("=") for text in options.set)
        counts = count(chosen._replace(settings=settings), int(runs), options.top, options.chunk)
        cells = " | ".join(f"{n:,}" for n in (int(runs), *counts.values()))
        print(json.dumps(counts) if options.json else f"| {name} | {cells} |", flush=True)
