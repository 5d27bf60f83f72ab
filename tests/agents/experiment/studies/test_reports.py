"""A study's report, against scores that are known."""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from commands import contents, run
from studies import WEIGHTS, study, task

from shoal.agents.experiment.reporting.write import tables
from shoal.agents.experiment.studies import api
from shoal.agents.experiment.studies.reports import comparisons

NAME = r"[Q(λ)] 50% of $x_1^2$ & <b>\input{no}|#~"
# A growth of 1e30 overflows. Otherwise it is 1 or -1, and so leaves the weight after four steps.
RISKY = {"agent": "import:linear_agent", "name": NAME, "settings": {"growth": 1e30, "weight": 0.5}}
RISKY |= {"space": {"growth": [1e30, 1, -1]}}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    envs = [task("up", 1, low=0, high=48), task("down", -1), task("=1+1", 2, held_out=True)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "_write_report", lambda *_: None)
        agents = [WEIGHTS, RISKY]
        return study(tmp_path_factory.mktemp("study"), agents=agents, envs=envs)


@pytest.fixture(scope="module")
def report(found):
    return found.report(resamples=20)


def values(table, *index, column="estimate"):
    return table.set_index([*index])[column].sort_index()


def test_each_answer_has_its_scores_and_held_out_tasks_are_apart(report):
    assert values(report.reference, "task", column="high").to_dict().items() >= {("up", 48)}
    tuned = values(report.answers["tuned"].table, "algorithm", "task")
    assert [*tuned["linear"][["up", "down"]], *tuned[NAME][["up", "down"]]] == [48, 16, 8, -8]
    assert {*report.answers["held_out_shared"].scores["task"]} == {"=1+1"}
    assert {*report.answers["shared"].scores["task"]} == {"up", "down"}
    low, high = report.reference.set_index("task").loc["down"]
    expected = (1 + (16 - low) / (high - low)) / 2
    assert values(report.summary, "answer", "algorithm")["tuned", "linear"] == expected


def test_diverged_runs_count_as_the_lowest_and_are_never_chosen(report):
    assert values(report.summary, "answer", "algorithm", column="diverged")["untuned", NAME] == 4
    assert values(report.answers["untuned"].table, "algorithm", "task")[NAME, "up"] == 0
    chosen = report.settings.query("answer != 'untuned'")["settings"]
    assert not chosen.str.contains("1e+30", regex=False).any()
    assert np.isinf(report.trials["score"]).sum() == 4


def test_a_diverged_run_counts_the_same_under_every_answer(no_page):
    failing = RISKY | {"space": {"weight": [2, 3]}}
    found = study(agents=[WEIGHTS, failing], envs=[task("up", 1, low=20, high=50)], eval_every=0)
    report = found.report(resamples=10)
    tuned, untuned = (
        report.answers[a].scores.query("diverged")["raw"] for a in ("tuned", "untuned")
    )
    assert len({*tuned, *untuned}) == 1
    assert tuned.max() <= 16  # The untuned linear agent's score, which is below the reference.


def test_differences_and_gains_are_raw_on_a_task(report):
    differences = values(report.differences, "answer", "algorithm", "other", "task")
    assert [*differences["tuned", "linear", NAME][["up", "down"]]] == [40, 24]
    gains = values(report.gains, "algorithm", "answer", "other", "task")
    assert [*gains["linear", "tuned", "untuned"][["up", "down"]]] == [32, 32]


def test_sensitivity_and_budgets_are_on_the_scale_of_all_tuning_runs(found, report):
    def lowest(task):
        """What the two diverged runs of twelve count as, and so the 5th percentile."""
        folders = found.jobs.query("task == @task")["folder"]
        logs = pd.concat(pd.read_csv(f"{folder}/tuning-1/train.csv") for folder in folders)
        return logs["return"][logs["return"].abs() < 100].min()

    # On up, linear's candidates score -16, 32 and 48. On down they score minus those.
    up = (np.array([-16, 32, 48]) - lowest("up")) / (48 - lowest("up"))
    down = (np.array([16, -32, -48]) - lowest("down")) / (16 - lowest("down"))
    found = report.sensitivity.set_index("algorithm").loc["linear"]
    np.testing.assert_allclose(found, [1, 1 - max(up + down) / 2])
    budgets = values(report.budgets, "algorithm", "task", "trials")
    np.testing.assert_allclose(budgets["linear", "up"], [up.mean(), (up[1] + 2) / 3, 1])


def test_the_methods_have_the_budgets_seeds_versions_and_hardware(report):
    for fact in ("16 steps", "3 candidates", "(1,000,000 to 1,000,001)", "(0 to 1)", "JAX 0."):
        assert fact in report.methods
    for fact in ("weight one of -1, 2, 3", "CPU core", "No tuning run was trained on =1+1"):
        assert fact in report.methods


def test_the_figures_say_what_diverged_and_where_a_curve_over_all_tasks_stops(no_page):
    envs = [task("up", 1), task("long", 1, steps=32)]
    figures = (
        study(agents=[RISKY | {"name": "a"}, WEIGHTS], envs=envs, trials=1)
        .report(resamples=10)
        .figures()
    )
    times = figures["untuned/wall_time"]
    assert " ".join(times.axes[0].get_title().split()) == "All tasks, up to the shortest budget"
    assert times.legends[0].texts[-1].get_text().strip() == "a [4 of 4 diverged]"
    assert figures["answers"].axes[-1].texts[0].get_text() == "4 of 4 diverged"


def test_a_runs_time_is_its_share_of_its_batchs():
    rows = [(run, step, step / 10) for run in range(3) for step in (30, 60)] + [(3, 30, 0.5)]
    directory = SimpleNamespace(times=pd.DataFrame(rows, columns=["run", "step", "wall_time"]))
    times = comparisons.seconds_per_run(SimpleNamespace(table={"run": [0, 3]}), directory)
    assert [*times["seconds"]] == [1, 2, 0.5]
    curves = pd.DataFrame({"algorithm": "a", "task": ["x", "x", ""], "step": [0, 45, 60]})
    jobs = {("a", "x"): times[:2], ("a", "y"): times[:2].assign(seconds=[2, 4]), ("b", "x"): times}
    assert [*comparisons.by_wall_time(curves, jobs)["seconds"]] == [3, 0, 1.5]


def test_names_stay_text_in_markdown_and_latex():
    rows = [{"": "[a]*", "x_1 & 5% |": "-1.5\n[-2, 1e-05]"}, {"": "λ--$\n#", "x_1 & 5% |": "-"}]
    assert tables.latex(rows, True).splitlines()[2:-2] == [
        r" & x\_1 \& 5\% \textbar{} \\",
        r"\midrule",
        r"{[}a]{*} & $-$1.5 {\scriptsize [$-$2, 1e$-$05]} \\",
        r"\midrule",
        r"\ensuremath{\lambda}-{}-\$ \# & --- \\",
    ]
    header, _, first, _ = tables.markdown(rows).splitlines()
    assert r"x\_1 \& 5% \|" in header
    assert first.split() == ["|", r"\[a\]\*", "|", "-1.5", "[-2,", "1e-05]", "|"]


@pytest.mark.slow
def test_the_report_is_written_once_for_the_same_runs_and_an_earlier_one_is_kept(capsys):
    given = {"agents": [WEIGHTS | {"name": "<b>"}], "envs": [task("=1", 1)], "trials": 0}
    study(**given, eval_every=0)
    Path("out/report/mine.txt").write_text("notes")
    first = contents("out/report")
    assert b"<b>" not in first["report.html"]
    assert first["untuned/table.csv"].splitlines()[1] == b"'=1,16.0,,,0"
    study(**given, eval_every=0)
    assert contents("out/report") == first
    study(**given, eval_every=0, seeds=3)
    assert contents("out/earlier-reports/1") == first
    assert len(pd.read_csv("out/report/untuned/final_scores.csv")) == 3
    shutil.rmtree("out/jobs")
    study(**given, eval_every=0, seeds=3)
    assert Path("out/earlier-reports/2").exists()
    assert run("report", "out", "--out=paper", "--diverged=omit") == 2
    assert "A study's report does not take diverged" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_the_latex_compiles_and_prints_users_names(found):
    """It needs Debian's texlive-latex-recommended and poppler-utils."""
    assert run("report", found.path, "--out=paper", "--width=column", "--formats=pdf") == 0
    parts = ("answers", "methods", "tuned/table", "untuned/table", "held_out_shared/table")
    body = "\n\n".join(rf"\input{{paper/{name}.tex}}" for name in parts)
    start = r"\documentclass{article}\usepackage{booktabs}\pdfpagewidth=60cm\begin{document}"
    Path("main.tex").write_text(start + body + r"\end{document}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "main"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout
    text = subprocess.check_output(["pdftotext", "-layout", "main.pdf", "-"], text=True)
    assert text.count("[Q(λ)] 50% of $x") >= 4
    assert r"& <b>\input{no}|#" in text
    assert "(4 diverged)" in text
