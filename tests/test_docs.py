"""The manual's examples run, and its tables and its glossary match the code."""

import csv
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from cases import quick_for
from commands import run

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config import registry

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
README, TUTORIAL, GLOSSARY = ROOT / "README.md", DOCS / "tutorial.md", DOCS / "glossary.md"
PAGES = [README, ROOT / "BUILD.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
SMALL_STUDY = {"steps": 4096, "seeds": 2, "trials": 2}


def read(*pages):
    return "\n".join(page.read_text(encoding="utf-8") for page in pages)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.M | re.S)


def tables(page):
    """Yields each table as its header and its rows."""
    for table in re.findall(r"(?:^\|.*\n)+", read(page), re.M):
        header, _, *rows = ([*map(str.strip, row.split("|")[1:-1])] for row in table.splitlines())
        yield header, rows


def terms(kind):
    """Returns what the glossary defines in the tables whose first column has this title."""
    cells = (row[0] for header, rows in tables(GLOSSARY) if header[0] == kind for row in rows)
    return {term.strip("`").lower() for cell in cells for term in cell.split(", ")}


def setting_names():
    return {name for agent in registry.AGENTS for name in registry.rule(agent).settings}


def run_script(code):
    """Runs code as a script, but in this process, which saves importing and compiling again."""
    Path("script.py").write_text(code, encoding="utf-8")
    runpy.run_path("script.py", run_name="__main__")


def run_tests(path):
    """Calls a file's test functions, and returns their number."""
    tests = [test for name, test in runpy.run_path(str(path)).items() if name.startswith("test_")]
    for test in tests:
        test()
    return len(tests)


def follow(page, capsys):
    """Saves the code that starts with a file's name, runs the commands, and then the other code."""
    code = []
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)", block):
            with Path(named[1]).open("a", encoding="utf-8") as file:
                file.write(block)
        else:
            code.append(block)
    for block in blocks(page, "toml"):
        if named := re.match(r"# (\w+\.toml)", block):
            for key, value in SMALL_STUDY.items():
                block = re.sub(rf"^{key} = \S+", f"{key} = {value}", block, flags=re.M)
            Path(named[1]).write_text(block, encoding="utf-8")
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("shoal-"):
            binary, *arguments = shlex.split(line, comments=True)
            assert run(binary.removeprefix("shoal-"), *arguments) == 0, capsys.readouterr().err
    run_script("\n".join(code))


def check_printed_words(output):
    """Checks that the glossary has the lines of each plan and the columns of each ranking."""
    plans = re.findall(
        r"^(?:(?:Training|Searching) \S+ on|Study of) .*\n((?:  .*\n)+)", output, re.M
    )
    assert set(re.findall(r"^  (\S+)", "".join(plans), re.M)) <= terms("Line")
    titles = " ".join(re.findall(r"^ *rank .*", output, re.M)).lower().split()
    assert {t for t in titles if not t.startswith("env.")} - setting_names() <= terms("Word")
    return len(plans)


def check_written_words():
    """Checks that the manual names the files, columns and statuses in the current directory."""
    pages = ("glossary", "run-directory", "search", "reports", "policies", "agents", "offline")
    pages += ("studies",)
    quoted = " ".join(re.findall(r"`([^`\n]+)`", read(*(DOCS / f"{name}.md" for name in pages))))
    known = {*re.findall(r"\w+", quoted), *setting_names()}
    for path in Path().glob("runs/*/*"):
        assert path.name in quoted or f"--out={path}" in read(*PAGES), path
    # The columns of table.csv are the user's algorithms.
    for path in (path for path in Path().rglob("*.csv") if path.name != "table.csv"):
        with path.open(encoding="utf-8") as file:
            rows = [*(reader := csv.DictReader(file))]
        assert {
            name for name in reader.fieldnames if not name.startswith(("env.", "metric."))
        } <= known, path
        assert {row.get("status", "ok") for row in rows} <= terms("Status"), path


# The pages of one list are followed in one directory, because they use the README's runs.
WITH_README = [page for page in PAGES if re.search("runs/(first|study)", read(page))]
READINGS = [WITH_README] + [
    [page]
    for page in PAGES
    if page not in (*WITH_README, TUTORIAL) and re.search("^```python|^shoal-", read(page), re.M)
]


@pytest.mark.slow
@pytest.mark.parametrize("pages", READINGS, ids=lambda pages: pages[0].name)
def test_a_pages_examples_run_and_the_manual_explains_their_output(pages, capsys):
    for page in pages:
        follow(page, capsys)
    num_plans = check_printed_words(capsys.readouterr().out)
    assert num_plans or not re.search("^shoal-(train|search)", read(*pages), re.M)
    check_written_words()


@pytest.mark.slow
def test_the_tutorials_tests_pass_and_its_agent_learns(capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    follow(TUTORIAL, capsys)
    assert run_tests("test_awr.py") == 2
    returns = pd.read_csv("runs/awr/runs.csv").groupby("temperature")["eval_return"].mean()
    assert returns.max() > 200


@pytest.mark.slow
def test_the_notebook_runs(capsys):
    cells = json.loads(read(ROOT / "examples/tour.ipynb"))["cells"]
    run_script("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"))
    assert "iqm" in capsys.readouterr().out


# Each example's last printed number, and what it must exceed.
EXAMPLES = {"fifty_seeds.py": 200, "own_loop.py": 50, "evolution.py": 0.7, "own_method.py": 0.8}
RESEARCH = {
    "droq.py": -200,
    "fine_tuning.py": 0.999,
    "finite_differences.py": 0.95,
    "learned_objective.py": 0.7,
    "meta_gradients.py": 10,
    "offline_pendulum.py": 0,
    "randomized_cartpole.py": 0.9,
    "rnd.py": 0.3,
}


def last_number(output):
    return float(re.findall(r"-?[\d.]+", output)[-1])


def test_every_example_is_run_here():
    tested = {*EXAMPLES, *RESEARCH, "live_logs.py", "expected_sarsa.py", "test_a_loss.py"}
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == tested


@pytest.mark.parametrize("name", RESEARCH)
def test_an_example_of_research_is_short(name):
    assert len(read(ROOT / "examples" / name).splitlines()) < 60


@pytest.mark.parametrize(
    "name", quick_for(["own_loop.py", "evolution.py", "fine_tuning.py"], EXAMPLES | RESEARCH)
)
@pytest.mark.slow
def test_an_example_runs_and_learns(name, capsys):
    run_script(read(ROOT / "examples" / name))
    assert last_number(capsys.readouterr().out) > (EXAMPLES | RESEARCH)[name]


@pytest.mark.slow
def test_the_example_of_live_logs_reaches_mlflow(monkeypatch):
    """In a new process, because importing MLflow changes logging and installs import hooks."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    output = subprocess.check_output([sys.executable, ROOT / "examples/live_logs.py"], text=True)
    assert last_number(output) > 0.9


@pytest.mark.slow
def test_the_example_agent_is_short_and_is_swept_by_its_own_command(monkeypatch):
    source = read(ROOT / "examples/expected_sarsa.py")
    assert len(source.splitlines()) < 100
    monkeypatch.syspath_prepend(ROOT / "examples")
    command = re.search(r'shoal-train (.*?)"""', source, re.S)[1].replace("\\\n", " ")
    assert run("train", *shlex.split(command), "--out=out") == 0
    returns = pd.read_csv("out/runs.csv").groupby("temperature")["eval_return"].mean()
    assert len(returns) == 2
    assert returns.min() > 100


def test_the_example_of_testing_a_loss_passes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert run_tests(ROOT / "examples/test_a_loss.py") == 3


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(DOCS / "reference.py"))["pages"]()
    assert [path.name for path in pages] == ["settings.md", "options.md"]
    for path, text in pages.items():
        assert read(path) == text, "Run: python docs/reference.py"


@pytest.mark.parametrize("agent", registry.AGENTS)
def test_a_reader_of_the_settings_page_finds_an_agents_defaults(agent):
    module, page = registry.AGENTS[agent].module, read(DOCS / "settings.md")
    sections = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", page, re.M))
    rows = [
        *sections["All agents"].splitlines(),
        *(
            row
            for row in sections["Several agents"].splitlines()
            if module in re.findall(r"\w+", row.split("|", 4)[-1])
        ),
        *sections[module].splitlines(),
    ]
    defaults = dict(re.findall(r"^\| `(\w+)`.*?\| (\S+)", "\n".join(rows), re.M))
    for start in ("- Other defaults", f"- **{agent}**"):
        changes = "".join(row for row in rows if row.startswith(start))
        defaults.update(re.findall(r"`(\w+)=(\S+?)`", changes))
    settings = registry.rule(agent).settings
    assert defaults == {name: parsing.text(setting.default) for name, setting in settings.items()}


@pytest.mark.parametrize("agent", ["ppo", "dqn", "sac"])
def test_the_comparison_with_other_libraries_has_an_agents_true_defaults(agent):
    (rows,) = (rows for top, rows in tables(DOCS / "coming-from.md") if top[0].endswith(agent))
    stated = re.findall(r"`(\w+)=(\S+?)`", " ".join(row[0] for row in rows))
    settings = registry.rule(agent).settings
    assert len(stated) >= len(rows)
    assert stated == [(name, parsing.text(settings[name].default)) for name, _ in stated]


def test_the_comparison_with_other_libraries_names_only_settings_and_flags_that_exist(capsys):
    cells = [
        cell
        for header, rows in tables(DOCS / "coming-from.md")
        for row in rows
        for title, cell in zip(header, row, strict=True)
        if title in ("Shoal", "To match them")
    ]
    names = set(re.findall(r"`((?:--)?\w+)[=`]", " ".join(cells)))
    run("train", "--help")
    flags = set(re.findall(r"^  (--\w+)", capsys.readouterr().out, re.M))
    assert len(names) > 10
    assert names - flags - setting_names() == {"callback", "optimizer"}


@pytest.mark.parametrize("binary", ["train", "evaluate", "report", "search", "study"])
def test_every_flag_is_in_the_manual(binary, capsys):
    run(binary, "--help")
    flags = set(re.findall(r"^  (--\w+)", capsys.readouterr().out, re.M))
    assert flags
    assert flags <= set(re.findall(r"--\w+", read(*PAGES)))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read(page))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target).lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
