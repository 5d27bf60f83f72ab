"""Studies under a real SLURM of one node. It needs Debian's slurm-wlm, and listens on loopback."""

import contextlib
import getpass
import ipaddress
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from commands import run
from studies import WEIGHTS, keys, returns, task

from shoal.agents import experiment

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
ReturnToService=2
KillWait=10
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
# Its steps wait while a file exists, so that a job can be caught in the middle.
WAITING = """
import os, time
import jax
import linear_agent
from linear_agent import Config, Hypers

def wait():
    if os.path.exists("wait"):
        open("training", "w").close()
        time.sleep(0.05)

def make(spec, config):
    agent = linear_agent.make(spec, config)
    def step(*arguments):
        if config.tag == "broken":
            raise ZeroDivisionError("a bug")
        jax.debug.callback(wait)
        return agent.step(*arguments)
    return agent._replace(step=step)
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, output("squeue")
        time.sleep(0.2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def daemon(*command):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.fixture
def slurm(monkeypatch):
    host = socket.gethostname()
    assert ipaddress.ip_address(socket.gethostbyname(host)).is_loopback, "It listens on that name."
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        names = {"host": host.partition(".")[0], "user": getpass.getuser(), "root": root}
        text = CONFIGURATION.format(**names, ports=[free_port(), free_port()])
        Path(root, "slurm.conf").write_text(text)
        Path(root, "key").touch(0o600)
        Path(root, "key").write_bytes(os.urandom(128))
        monkeypatch.setenv("SLURM_CONF", f"{root}/slurm.conf")
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
        monkeypatch.setenv("PYTHONPATH", str(Path(sys.modules["studies"].__file__).parent))
        munge = (f"--{name}-file={root}/{name}" for name in ("key", "pid", "seed"))
        stack.enter_context(daemon("munged", "-F", "--force", f"--socket={root}/munge", *munge))
        wait_for(Path(root, "munge").exists, 20)
        for name in ("slurmctld", "slurmd"):
            stack.enter_context(daemon(name, "-D"))
        wait_for(lambda: "idle" in output("sinfo"), 60)
        Path("waiting.py").write_text(WAITING)
        monkeypatch.syspath_prepend(Path.cwd())
        yield WEIGHTS | {"agent": "import:waiting"}
        sys.modules.pop("waiting", None)
        output("scancel", f"--user={names['user']}")
        wait_for(lambda: not output("squeue", "--noheader"), 60)


def final_states():
    lines = output("squeue", "--noheader", "--states=all", "--array", "--format=%i %T").splitlines()
    return [state for _, state in sorted(map(str.split, lines))]


@pytest.mark.exhaustive
def test_arrays_wait_for_each_other_and_a_failed_job_fails_in_slurm_too(slurm):
    broken = slurm | {"name": "broken", "settings": {"tag": "broken"}}
    given = keys(agents=[slurm, broken], envs=[task("up", 1), task("steep", 2)], eval_every=0)
    found = experiment.study(out="my study", launcher="slurm", **given)
    assert {*found.jobs["status"]} <= {"queued", "running"}
    assert "Dependency" in output("squeue", "--format=%r") or "afterany" in output("squeue", "-o%E")
    with pytest.raises(experiment.InputError, match=r"in SLURM's queue.*scancel 1 2 3 4 5"):
        experiment.study(out="my study", **given)
    wait_for(lambda: not output("squeue", "--noheader"))
    assert [*found.jobs["status"]] == ["done", "done", "failed", "failed"]
    assert final_states() == ["COMPLETED"] * 4 + ["FAILED"] * 5
    assert returns(found, "linear", "steep", "shared") == [96, 96]
    assert "have not finished: broken on up" in Path("my study/report/report.html").read_text()
    with pytest.raises(experiment.InputError, match=r"(?s)SLURM refused.*[Ii]nvalid partition"):
        experiment.study(out="my study", launcher="slurm", **given, slurm={"partition": "no"})


@pytest.mark.exhaustive
@pytest.mark.parametrize("cause", ["pre-emption", "time limit"])
def test_a_job_that_slurm_ends_goes_on_from_its_checkpoint(slurm, cause):
    Path("wait").touch()
    growing = slurm | {"settings": {"growth": -1}}
    given = keys(agents=[growing], trials=0, steps=4 * 20_001, eval_every=0)
    found = experiment.study(out="out", launcher="slurm", slurm={"cpus_per_task": 2}, **given)
    wait_for(Path("training").exists)
    assert [*found.jobs["status"]] == ["running"]
    if cause == "pre-emption":
        output("sbatch", "--partition=high", "--cpus-per-task=2", "--wrap=true")
    else:
        output("scancel", "--signal=USR2", "1")  # The warning that comes before the limit.
    wait_for(lambda: output("squeue", "--noheader", "--jobs=1", "--format=%T") == "PENDING")
    (manifest,) = Path("out/jobs").glob("*/final-1")
    (progress,) = experiment.load(manifest).manifest["groups"][0]["progress"]
    assert 0 < progress["step"] < given["steps"]
    times = Path(manifest, "time.csv").read_text()
    Path("wait").unlink()
    output("scontrol", "update", "job=1", "StartTime=now")  # Or else it waits for two minutes.
    wait_for(lambda: not output("squeue", "--noheader"))
    assert returns(found, "linear", "up") == [-16, -16]
    assert [start["steps"] for start in experiment.load(manifest).manifest["earlier"]] == [80_004]
    assert Path(manifest, "time.csv").read_text().startswith(times)
    assert Path("out/report/report.html").exists()


def test_with_no_slurm_the_launcher_is_refused_before_anything_is_written(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    Path("s.toml").write_text('agents = ["ppo"]\nenvs = ["toy:match"]\nsteps = 4096')
    assert run("study", "s.toml", "--out=out", "--launcher=slurm") == 2
    assert "There is no sbatch here" in capsys.readouterr().err
    assert not Path("out").exists()
