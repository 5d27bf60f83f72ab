"""Real processes, which meet on the loopback interface."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from commands import LINEAR_FLAGS, run

from shoal.agents.experiment import InputError
from shoal.agents.experiment.runners.distributed import cluster

pytestmark = pytest.mark.slow

SUPPORT = Path(__file__).parents[3] / "support"
TRAIN = ("-m", "shoal.agents.bin.train")
PPO = ("--agent=ppo", "--set=num_envs=4", "--set=unroll_length=8", "--set=hidden_sizes=8")
PPO += ("--set=num_minibatches=2", "--set=learning_rate_schedule=constant", "--eval_episodes=2")
PPO += ("--log_every=32",)
ENDLESS = (*LINEAR_FLAGS, "--steps=4e9", "--seeds=2", "--log_every=4000", "--devices=1", "--out=a")


def address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def started(commands, variables=({}, {})):
    with contextlib.ExitStack() as stack:
        processes = []
        for i, (command, more) in enumerate(zip(commands, variables, strict=False)):
            log = stack.enter_context(Path(f"{i}.log").open("w"))
            paths = filter(None, (str(SUPPORT), os.environ.get("PYTHONPATH")))
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | more
            process = subprocess.Popen(
                [sys.executable, *command], stdout=log, stderr=log, env=environment
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def pair(*flags, second=(), binary="train"):
    common = (
        "-m",
        f"shoal.agents.bin.{binary}",
        *flags,
        f"--coordinator={address()}",
        "--num_processes=2",
    )
    return started([(*common, "--process_id=0"), (*common, "--process_id=1", *second)])


def log(process):
    return Path(f"{process}.log").read_text()


def expect(processes, *statuses):
    found = [process.wait(240) for process in processes]
    assert found == list(statuses), "\n".join(map(log, range(len(processes))))


def wait_for_rows(processes):
    for _ in range(2400):
        if Path("a/train.csv").exists() and Path("a/train.csv").read_text().count("\n") > 2:
            return
        assert all(process.poll() is None for process in processes), log(0) + log(1)
        time.sleep(0.1)
    raise AssertionError(log(0))


def assert_same_results(one, other):
    for name in ("runs.csv", "train.csv", "eval.csv"):
        ours, theirs = (pd.read_csv(Path(folder, name)) for folder in (one, other))
        order = [column for column in ("run", "step", "episode") if column in ours]
        ours, theirs = (x.sort_values(order, ignore_index=True) for x in (ours, theirs))
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.exhaustive
def test_raw_gradients_on_four_devices_are_those_of_one_and_replicas_stay_identical(processes):
    meeting = (address(), "2") if processes == 2 else ()
    script = (SUPPORT / "split_gradients.py", str(4 // processes), *meeting)
    with started([(*script, str(i)) if meeting else script for i in range(processes)]) as running:
        expect(running, *[0] * processes)
    each = [json.loads(log(i).partition("FOUND ")[2].splitlines()[0]) for i in range(processes)]
    for found in zip(*each, strict=True):
        replicas = np.concatenate([one["replicas"] for one in found])
        assert len(replicas) == found[0]["devices"] == 4
        assert (replicas == replicas[0]).all()
        assert abs(replicas[0]).max() > 0.1
        np.testing.assert_allclose(replicas[0], found[0]["expected"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("split", "devices"), [("runs", 1), pytest.param("data", 2, marks=pytest.mark.exhaustive)]
)
def test_two_processes_train_and_resume_as_one_process_does(split, devices):
    flags = (*PPO, "--env=toy:counter", "--seeds=3", f"--split={split}", "--eval_every=64")
    with pair(*flags, "--steps=64", "--devices=1", "--out=two") as processes:
        expect(processes, 0, 0)
    assert "in each of 2 processes" in log(0)
    with pair("--out=two", "--resume", "--steps=192", "--devices=1") as processes:
        expect(processes, 0, 0)
    assert run("train", "--out=two", "--resume", "--steps=256", f"--devices={devices}") == 0
    assert run("train", *flags, "--steps=256", "--out=one", f"--devices={devices}") == 0
    assert_same_results("one", "two")


@pytest.mark.parametrize(
    ("split", "devices"), [("runs", 1), pytest.param("data", 2, marks=pytest.mark.exhaustive)]
)
def test_two_processes_search_as_one_process_does(split, devices):
    flags = [flag for flag in PPO if "schedule" not in flag] + ["--env=toy:counter", "--steps=128"]
    flags += ["--method=pbt", "--trials=4", "--pbt_rounds=2", "--retest_seeds=2", "--finalists=1"]
    flags += ["--space=learning_rate=log:1e-3:0.1", f"--split={split}"]
    with pair(*flags, "--devices=1", "--out=two", binary="search") as processes:
        expect(processes, 0, 0)
    assert "in each of 2 processes" in log(0)
    assert run("search", *flags, "--out=one", f"--devices={devices}") == 0
    for name in ("lineage.csv", "finalists.csv", "best.flags", "best.safetensors"):
        assert Path("one", name).read_bytes() == Path("two", name).read_bytes()


@pytest.mark.exhaustive
def test_slurms_tasks_split_a_run_in_a_simulator():
    flags = (*PPO, "--env=envpool:CartPole-v1", "--steps=128", "--split=data", "--loop=pipelined")
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_LOCALID": "0"}
    step |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "JAX_NUM_CPU_DEVICES": "2"}
    command = (*TRAIN, *flags, "--actor_devices=0", "--out=two", f"--coordinator={address()}")
    with started([command] * 2, [step | {"SLURM_PROCID": i} for i in "01"]) as processes:
        expect(processes, 0, 0)
    assert run("train", *flags, "--out=one") == 0
    assert_same_results("one", "two")


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.exhaustive
def test_when_a_process_is_killed_the_other_exits_with_a_message(victim):
    with pair(*ENDLESS) as processes:
        wait_for_rows(processes)
        processes[victim].kill()
        assert processes[1 - victim].wait(120) != 0
    assert "another task died" in log(1 - victim)
    assert len(pd.read_csv("a/train.csv"))


@pytest.mark.exhaustive
def test_a_signal_to_any_process_saves_a_checkpoint_and_stops_them_all():
    with pair(*ENDLESS) as processes:
        wait_for_rows(processes)
        processes[1].send_signal(signal.SIGTERM)
        expect(processes, 143, 143)
    assert [path.name[-8:] for path in Path("a/checkpoint").iterdir()] == ["rows-0-1"]


def test_processes_that_disagree_are_refused_and_write_nothing():
    Path("common.flags").write_text("\n".join(ENDLESS))
    with pair("--flagfile=common.flags", second=["--seeds=3"]) as processes:
        expect(processes, 2, 2)
    assert "Process 1 failed" in log(0)
    assert "seeds = 2, and this has 3" in log(0)
    assert not Path("a/manifest.json").exists()


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("n1", "n1"),
        ("a,b[1-2]", "a"),
        ("n[03-05,09],gpu1", "n03"),
        ("r[2-3]n[07,09]-ib", "r2n07-ib"),
    ],
)
def test_slurms_coordinator_is_its_first_node(nodes, first):
    step = {"SLURM_JOB_ID": "4097", "SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5"}
    found = cluster.from_slurm(step | {"SLURM_STEP_NODELIST": nodes})
    assert found == {"coordinator": f"{first}:61441", "num_processes": "8", "process_id": "5"}


def slurm_step():
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_STEP_NUM_TASKS": "2"}
    return step | {"JAX_COORDINATOR_PORT": address().partition(":")[2], "SLURM_PROCID": "0"}


def test_a_coordinator_that_other_nodes_cannot_reach_is_refused(monkeypatch):
    for name, value in (slurm_step() | {"SLURM_STEP_NUM_NODES": "2"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="loopback address, which the other nodes cannot reach"):
        cluster.use_machines()


def test_a_loopback_address_must_be_asked_for_as_one():
    # Like a machine's name in a hosts file, 127.1 resolves to loopback with no name server.
    with pytest.raises(InputError, match=r"127\.1 is 127\.0\.0\.1, a loopback .* use localhost"):
        cluster.use_machines("127.1:8476", 2, 0)
    for host in ("localhost", "127.0.0.1", "127.0.1.1", "[::1]"):
        cluster._check_can_listen(host)
    one_node = slurm_step() | {"SLURM_STEP_NODELIST": "node1", "SLURM_STEP_NUM_NODES": "1"}
    assert cluster.from_slurm(one_node)["coordinator"].startswith("127.0.0.1:")


def test_under_slurm_only_the_named_host_listens_and_a_follower_takes_only_known_orders():
    leader = """
import pathlib, sys, time
from shoal.agents import experiment
from shoal.agents.experiment.runners.distributed import leader
experiment.use_machines()
pathlib.Path("joined").touch()
while pathlib.Path("joined").exists():
    time.sleep(0.1)
with leader.together("close"):
    pass
"""
    step = slurm_step()
    with started([("-c", leader), TRAIN], [step, step | {"SLURM_PROCID": "1"}]) as processes:
        while not Path("joined").exists():
            assert all(process.poll() is None for process in processes), log(0) + log(1)
            time.sleep(0.1)
        sockets = psutil.Process(processes[0].pid).net_connections()
        Path("joined").unlink()
        expect(processes, 1, 2)
    port = int(step["JAX_COORDINATOR_PORT"])
    hosts = {one.laddr.ip for one in sockets if (one.status, one.laddr.port) == ("LISTEN", port)}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
    assert "Process 1 failed: It got the unknown order 'close'" in log(0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("split", ["runs", "data"])
def test_two_processes_learn_offline_from_a_parent_and_fill_replay_as_one_process_does(split):
    env = ("--env=toy:match", "--set=env.actions=continuous")
    assert run("evaluate", "--policy=random", *env, "--trajectories=data.npz") == 0
    common = (*env, "--dataset=data.npz", "--set=hidden_sizes=8", "--seeds=2", "--steps=1200")
    assert run("train", "--agent=td3_bc", *common, "--out=parent") == 0
    for agent in ("td3_bc", "td3"):
        flags = (f"--agent={agent}", *common, "--init_from=parent", f"--split={split}")
        assert run("train", *flags, "--devices=2", f"--out={agent}-one") == 0
        with pair(*flags, "--devices=1", f"--out={agent}-two") as processes:
            expect(processes, 0, 0)
        one, two = (pd.read_csv(f"{agent}-{name}/train.csv") for name in ("one", "two"))
        np.testing.assert_allclose(one["value"], two["value"], atol=1e-3)
