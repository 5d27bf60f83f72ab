import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from commands import LINEAR, LINEAR_FLAGS, run, train_linear

from shoal.agents.experiment import InputError
from shoal.agents.experiment.common import compilation, parsing, system
from shoal.agents.experiment.runners import memory_plan
from shoal.agents.experiment.storage import manifests
from shoal.agents.experiment.training import trainer
from shoal.blocks import parallel

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")

DQN = ["--agent=dqn", "--env=gymnax:CartPole-v1", "--steps=2e4", "--eval_episodes=0"]


def layout(**request):
    (only,) = trainer.prepare(request, None, resume=False).layouts
    return only


def test_eight_runs_in_waves_of_three_give_the_same_results_and_the_estimate_comes_first(capsys):
    options = {"steps": 16, "sweep": {"weight": [1, 2, 1e38, 4]}, "seeds": 2, "devices": 1}
    options |= {"settings": {"growth": 2, "env.noise": 1}, "eval_every": 8}
    limit = 1.1 * layout(**LINEAR, **options | {"sweep": {}, "seeds": 3}).peak
    said, together = [], []

    def watch(records):
        said.append(capsys.readouterr().out)
        if records[0].step == 4 and "loss" in records[0].metrics:
            together.append([one.run for one in records if one.step == 4])

    in_waves = train_linear(**options, memory_limit=limit, callback=watch, verbose=True)
    assert re.search(r"memory +about .* 3 waves of up to 3 runs", said[0])
    assert together == [[0, 1, 2], [3, 4, 5], [6, 7]]
    at_once = train_linear(**options)
    for table in ("table", "training", "evaluations"):
        pd.testing.assert_frame_equal(getattr(in_waves, table), getattr(at_once, table))
    assert in_waves[[7, 0, 3]].policy(8)([1.0]).ravel().tolist() == [16, 4, 8]
    again = in_waves.evaluate(step="all").query("diverged == 0").drop(columns="diverged")
    assert again.reset_index(drop=True).equals(
        at_once.evaluations.query("`return` < inf").reset_index(drop=True)
    )


def test_a_wave_that_has_all_diverged_leaves_a_batch_of_policies_that_works():
    options = {"sweep": {"growth": [1e30, 1]}, "devices": 1}
    limit = 1.1 * layout(**LINEAR, steps=16, devices=1).peak
    runs = train_linear(**options, memory_limit=limit)
    assert len(runs.manifest["groups"][0]["progress"]) == 2
    with pytest.warns(UserWarning, match=r"Runs \[0\] diverged"):
        assert runs.policy()([3.0])[1] == 3


@pytest.mark.parametrize("num_envs", [1, 2])
def test_learning_from_a_simulator_copies_no_replay(num_envs):
    settings = {"num_envs": num_envs, "hidden_sizes": 2, "replay_capacity": 2**19}
    found = layout(agent="dqn", env="gymnasium:CartPole-v1", steps=2000, seeds=4, settings=settings)
    assert found.placement.per_device == 1
    program, placement = found.program, found.placement
    step, arguments = program.source.step(program, placement)
    compiled = step.lower(program._init_trace[1], *arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20  # The observations take 2**23.


def test_a_thousand_buffers_are_counted_and_split_into_waves(capsys):
    assert run("train", *DQN, "--seeds=1000", "--memory_limit=2GiB", "--dry_run") == 0
    # A slot has two observations of 16 bytes, an action, a reward, a discount and a flag: 45 bytes.
    found = re.search(r"; ([\d.]+) MiB a run; 3 waves of up to 334 runs", capsys.readouterr().out)
    # That is 4.29 MiB. The networks and Adam's moments add under 0.1 MiB, and it is rounded.
    assert found[1] in ("4.3", "4.4")


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--set=replay_capacity=2e9", "Lower replay_capacity (now 2000000000), or"),
        ("--set=hidden_sizes=30000x30000", "Lower hidden_sizes (now 30000x30000), or"),
        ("--set=batch_size=5e6 --set=n_step=1", "Lower batch_size (now 5000000)"),
    ],
)
@pytest.mark.slow
def test_a_run_that_cannot_fit_is_refused_with_the_setting_to_lower(
    flags, remedy, capsys, tmp_path
):
    assert run("train", *DQN, "--memory_limit=1GiB", *flags.split()) == 2
    assert remedy in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_with_no_limit_given_the_machines_memory_is_the_limit():
    with pytest.raises(InputError, match=r"the memory that is free allows .* Lower hidden_sizes"):
        layout(agent="ppo", env="toy:match", steps=1e4, settings={"hidden_sizes": "2e6x2e6"})


def test_a_schedulers_limit_is_found_at_any_level_of_either_kind_of_cgroup(tmp_path):
    limits = {
        "job/memory.max": "500",
        "job/step/memory.max": "max",
        "memory/a/memory.limit_in_bytes": "70",
    }
    for name, text in limits.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    found = system.memory_quotas("0::/job/step\n4:memory:/a/b\n3:cpu:/job\n", tmp_path)
    assert list(found) == [500, 70]


@pytest.mark.parametrize("runs", [1, 5, 16, 997])
@pytest.mark.parametrize("state", [10**4, 10**6, 10**7])
def test_batches_stay_small_and_hardly_pad_a_wave(runs, state):
    placement = parallel.place(
        memory_plan._batch_size(memory_plan.Footprint(state, 0), parallel.place(runs))
    )
    rounds = -(-runs // placement.num_runs) * placement.per_device
    assert rounds <= 1.02 * np.ceil(runs / 2)
    assert placement.per_device == 1 or placement.per_device * state <= 2**21


def test_only_rows_that_are_equally_far_share_a_wave():
    ranges = manifests.update([manifests.RowRange(0, 9)], range(2), step=8, evaluated=8)
    for rows in (range(2, 4), range(4, 6)):
        ranges = manifests.update(ranges, rows, step=4, checkpoint=str(rows))
    assert manifests.waves(ranges, 8, 3) == [range(2, 5), range(5, 6), range(6, 9)]
    assert manifests.update(ranges, range(6), step=0, evaluated=0, checkpoint=None) == [
        manifests.RowRange(0, 9)
    ]


def test_too_many_programs_or_rows_of_a_table_are_refused(capsys, tmp_path):
    (tmp_path / "table.csv").write_text("weight\n" + "1\n" * 100_001)
    for flag, message in (
        (f"--sweep=tag={','.join(map(str, range(1001)))}", "1,001 programs to compile"),
        ("--configs=table.csv", "limit of 100,000 rows"),
    ):
        assert run("train", *LINEAR_FLAGS, "--steps=8", flag) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GiB", 2**31), ("1.5 g", 3 * 2**29), ("500MB", 5 * 10**8), ("4096", 4096), (2e9, 2 * 10**9)],
)
def test_a_size_may_be_written_in_many_ways(text, size):
    assert parsing.size("memory_limit", text) == size


def test_programs_that_are_no_longer_used_are_let_go_before_the_memory_maps_run_out(compilations):
    double = jax.jit(lambda x: 2 * x)
    for limit, compiled in ((10**9, 1), (10**9, 1), (2, 2)):
        Path("limit").write_text(f"{limit}\n")
        compilation.make_room_for_programs(Path("limit"))
        double(np.float32(1))
        assert len(compilations) == compiled
