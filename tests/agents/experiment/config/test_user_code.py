import dataclasses
import hashlib
import importlib
import sys
import time
import types
import warnings
from pathlib import Path

import linear_agent
import pytest
from commands import LINEAR_FLAGS, resume_linear, run, train_linear

from shoal.agents.experiment import InputError
from shoal.agents.experiment.config import user_code

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")


def test_resuming_warns_if_the_file_of_an_env_was_edited(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source, name = Path("edited_env.py"), "import:edited_env.make"
    source.write_text("import own_envs\ndef make(): return own_envs.odd()\n")
    train_linear(env=name, out="out")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has changed")
        resume_linear("out", env=name, steps=20)
    source.write_text(source.read_text() + "COST = 0.5\n")
    with pytest.warns(UserWarning, match=r"The code of import:edited_env\.make has changed"):
        manifest = resume_linear("out", env=name, steps=24).manifest
    first, second, third = (one["sources"][name] for one in (*manifest["earlier"], manifest))
    assert first == second != third


@pytest.mark.parametrize(
    ("edited", "counts"),
    [
        *((name, True) for name in ("lab/task.py", "lab/costs.py", "lab/__init__.py", "units.py")),
        ("lab/plots.py", False),
    ],
)
def test_a_digest_covers_the_users_modules_that_a_name_imports(edited, counts, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lab").mkdir()
    for name, text in {
        "lab/task.py": "import functools\nfrom .costs import C\nmake = functools.partial(print, C)",
        "lab/costs.py": "from units import C",
        "units.py": "import math\nC = 1",
        "lab/__init__.py": "",
        "lab/plots.py": "",
    }.items():
        Path(name).write_text(text)
    before = user_code.digests(["import:lab.task.make", "ppo"])
    Path(edited).write_text(Path(edited).read_text() + "\nD = 2")
    after = user_code.digests(["import:lab.task.make", "ppo"])
    for name in ("lab", "lab.task", "lab.costs", "units"):
        del sys.modules[name]
    assert ([*before], before != after) == (["import:lab.task.make"], counts)


@pytest.mark.parametrize("first_load", [importlib.import_module, lambda _: None])
def test_code_that_differs_never_shares_a_digest_however_it_is_reloaded(first_load, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    name, seen = "import:stale.make", []

    def note():
        digest = user_code.digests([name])[name]
        assert user_code.digests([name]) == {name: digest}
        seen.append((sys.modules["stale"].make(), digest))
        time.sleep(0.02)  # The clock of files is coarse.

    Path("stale.py").write_text("from stale_costs import C\ndef make(): return C")
    Path("stale_costs.py").write_text("C = 1")
    first_load("stale")
    note()
    Path("stale_costs.py").write_text("C = 20")
    note()
    for module in ("stale_costs", "stale"):
        importlib.reload(sys.modules[module])
        note()
    Path("stale_costs.py").write_text("C = 1")
    note()
    del sys.modules["stale"], sys.modules["stale_costs"]
    note()
    del sys.modules["stale"], sys.modules["stale_costs"]
    assert [cost for cost, _ in seen] == [1, 1, 1, 20, 20, 1]
    assert len(set(seen)) == len({digest for _, digest in seen})
    on_disk = Path("stale.py").read_bytes() + b"\0C = 1"
    assert seen[-1][1] == hashlib.sha256(on_disk).hexdigest()


def test_only_code_whose_file_is_older_than_its_module_has_that_files_digest(monkeypatch):
    on_disk = hashlib.sha256(Path(linear_agent.__file__).read_bytes()).hexdigest()
    assert user_code.digests(["import:linear_agent"]) == {"import:linear_agent": on_disk}
    monkeypatch.setitem(sys.modules, "cells", types.ModuleType("cells"))
    assert user_code.digests(["import:cells"]) != user_code.digests(["import:cells"])


def test_a_module_that_registers_an_env_is_the_users_code(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    name = "gymnasium:registers:Lane-v0"
    Path("registers.py").write_bytes(b"")
    assert user_code.digests([name, "gymnasium:Lane-v0"]) == {name: hashlib.sha256().hexdigest()}
    with pytest.raises(InputError, match=f"Give it again: --env={name}"):
        user_code.require("It", {"agent": "ppo", "env": name, "own_parts": []}, {"env": None})


def test_all_the_missing_code_is_asked_for_at_once(capsys):
    assert run("evaluate", train_linear().path) == 2
    assert f"Give it again: {' '.join(LINEAR_FLAGS)}" in capsys.readouterr().err


def test_hypers_that_are_a_plain_dataclass_are_refused():
    plain = dataclasses.make_dataclass("Hypers", [("weight", float, 1.0)], frozen=True)
    agent = types.SimpleNamespace(Config=linear_agent.Config, Hypers=plain, make=linear_agent.make)
    with pytest.raises(InputError, match=r"Hypers @settings\.hypers"):
        train_linear(agent=agent)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "import:own_envs"}, r"is a module.*import:own_envs\.FACTORY"),
        ({"sweep": {"env.length": [2, 0.5]}}, r"write its default as 4\.0"),
        ({"agent": "ppo", "settings": {"gamma": 0.9}}, "Did you mean 'discount'"),
    ],
)
def test_a_newcomers_mistake_gets_its_remedy(options, message):
    with pytest.raises(InputError, match=message):
        train_linear(**options)
