import pandas as pd
import pytest
from commands import LINEAR_FLAGS, run, train_linear


def test_directories_new_evaluations_and_tables_make_one_report(tmp_path, capsys):
    train_linear(seeds=2, eval_episodes=0, log_every=0, algorithm="a", task="t", out="lr=1")
    assert run("evaluate", "lr=1", *LINEAR_FLAGS, "--eval_max_steps=2", "--out=lr=1/new.csv") == 0
    (tmp_path / "s.csv").write_text("Algorithm;Task;Seed;Score;Notes\nb;x;0;2,5;y\n")
    (tmp_path / "r.csv").write_text("task,low,high\nx,2,3\n")
    flags = ["--evaluations=new.csv", "--task=x=lr=1", "--scores=s.csv", "--reference=r.csv"]
    assert run("report", "ours=lr=1", *flags, "--resamples=10", "--out=out") == 0
    means = pd.read_csv("out/summary.csv").query("metric == 'mean'")
    # Two steps of an episode pay 1 + 3.
    assert means[["algorithm", "estimate"]].to_numpy().tolist() == [["ours", 2], ["b", 0.5]]
    assert "Note: b has a single run" in capsys.readouterr().out
    # A path that exists is no NAME=DIR, so these have the manifest's labels.
    assert run("report", "lr=1", "lr=1", "--out=twice") == 2
    assert "a on t with seed 0 comes twice, from lr=1 and lr=1" in capsys.readouterr().err


def test_titles_are_mapped_and_normalised_scores_are_pooled(tmp_path, capsys):
    (tmp_path / "s.csv").write_text('agent,env,"return, final"\na,x,1\na,y,0.5\n')
    flags = ["--columns=algorithm=agent,score=return, final", "--columns=task=env", "--normalized"]
    assert run("report", "--scores=s.csv", *flags, "--out=out") == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["a", "0.75"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give --out=DIR"),
        (["--out=out"], "nothing to report"),
        (["--out=out", "--task=x=a", "--task=y=a"], "gives a two names: x and y"),
    ],
)
def test_mistakes_are_refused(flags, message, capsys):
    assert run("report", *flags) == 2
    assert message in capsys.readouterr().err
