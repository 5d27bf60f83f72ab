"""The manual's examples run, and its tables match the code."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from commands import run

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config import registry

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "BUILD.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def python(*arguments):
    environment = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def follow(page, capsys):
    """Saves the code that starts with a file's name, runs the commands, and then the other code."""
    ran, code = 0, []
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)", block):
            with Path(named[1]).open("a", encoding="utf-8") as file:
                file.write(block)
        else:
            code.append(block)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("shoal-"):
            binary, *arguments = shlex.split(line, comments=True)
            assert run(binary.removeprefix("shoal-"), *arguments) == 0, capsys.readouterr().err
            ran += 1
    if code:
        python("-c", "\n".join(code))
    return ran


@pytest.mark.slow
def test_the_commands_and_the_code_in_the_manual_run(capsys):
    """In one directory, and the README first, since later pages use the runs that it makes."""
    assert sum(follow(page, capsys) for page in PAGES if page != TUTORIAL) > 5


@pytest.mark.slow
def test_the_tutorials_tests_pass_and_its_agent_learns(capsys):
    follow(TUTORIAL, capsys)
    assert "2 passed" in python("-m", "pytest", "test_awr.py")
    returns = pd.read_csv("runs/awr/runs.csv").groupby("temperature")["eval_return"].mean()
    assert returns.max() > 200


@pytest.mark.slow
def test_the_notebook_runs():
    cells = json.loads((ROOT / "examples/tour.ipynb").read_text(encoding="utf-8"))["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    assert "iqm" in python("-c", "\n".join(code))


# Each example's last printed number, and what it must exceed.
EXAMPLES = {
    "fifty_seeds.py": 200,
    "own_loop.py": 50,
    "live_logs.py": 0.9,
    "evolution.py": 0.7,
    "own_method.py": 0.8,
}


def test_every_example_is_run_here():
    tested = {*EXAMPLES, "expected_sarsa.py", "test_a_loss.py"}
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == tested


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_an_example_runs_and_learns(name):
    assert float(re.findall(r"[\d.]+", python(ROOT / "examples" / name))[-1]) > EXAMPLES[name]


@pytest.mark.slow
def test_the_example_agent_is_short_and_is_swept_by_its_own_command(monkeypatch):
    source = (ROOT / "examples/expected_sarsa.py").read_text(encoding="utf-8")
    assert len(source.splitlines()) < 100
    monkeypatch.syspath_prepend(ROOT / "examples")
    command = re.search(r'shoal-train (.*?)"""', source, re.S)[1].replace("\\\n", " ")
    assert run("train", *shlex.split(command), "--out=out") == 0
    returns = pd.read_csv("out/runs.csv").groupby("temperature")["eval_return"].mean()
    assert len(returns) == 2
    assert returns.min() > 100


def test_the_example_of_testing_a_loss_passes(monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    assert "3 passed" in python("-m", "pytest", "-p", "no:cacheprovider", "test_a_loss.py")


@pytest.mark.parametrize("agent", registry.AGENTS)
def test_the_table_of_an_agents_settings_is_current(agent):
    rule, base = registry.rule(agent), registry.rule(registry.AGENTS[agent].module)
    rows = [
        f"| `{name}`{' *' if name in rule.Hypers.__dataclass_fields__ else ''} | "
        f"{parsing.text(setting.default)} | {setting.meaning} |"
        for name, setting in rule.settings.items()
    ]
    changes = {n: s.default for n, s in rule.settings.items() if s != base.settings[n]}
    text = f"`{agent}` has the defaults `{parsing.label(changes)}`." if changes else "\n".join(rows)
    assert text in (ROOT / "docs/settings.md").read_text(encoding="utf-8"), f"It should be:\n{text}"


@pytest.mark.parametrize("binary", ["train", "evaluate", "report", "search"])
def test_every_flag_is_in_the_manual(binary, capsys):
    run(binary, "--help")
    flags = set(re.findall(r"^  (--\w+)", capsys.readouterr().out, re.M))
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert flags
    assert flags <= set(re.findall(r"--\w+", manual))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
