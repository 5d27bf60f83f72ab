import pandas as pd
from commands import LINEAR_FLAGS, run, train_linear


def test_directories_and_tables_make_one_report(tmp_path, capsys):
    train_linear(seeds=2, out="lr=1")
    (tmp_path / "s.csv").write_text("Algorithm;Task;Seed;Score;Notes\nb;own_envs.odd;0;4,5;x\n")
    (tmp_path / "r.csv").write_text("task,low,high\nown_envs.odd,4,8\n")
    assert run("report", "ours=lr=1", "--scores=s.csv", "--reference=r.csv", "--out=out") == 0
    means = pd.read_csv("out/summary.csv").query("metric == 'mean'")
    assert means[["algorithm", "estimate"]].to_numpy().tolist() == [["ours", 3], ["b", 0.125]]
    assert "Note: b has a single run" in capsys.readouterr().out
    assert run("report", "lr=1", "--out=plain") == 0


def test_a_new_evaluation_can_take_the_place_of_the_first():
    train_linear(seeds=2, eval_episodes=0, out="a")
    assert run("evaluate", "a", *LINEAR_FLAGS, "--set=env.scale=2", "--out=a/fresh.csv") == 0
    assert run("report", "a", "--evaluations=fresh.csv", "--out=out") == 0
    assert pd.read_csv("out/summary.csv")["estimate"].dropna().tolist() == [32, 32, 32]


def test_titles_are_mapped_and_normalised_scores_are_pooled(tmp_path, capsys):
    (tmp_path / "s.csv").write_text('agent,env,"return, final"\na,x,1\na,y,0.5\n')
    flags = ["--columns=algorithm=agent,score=return, final", "--columns=task=env", "--normalized"]
    assert run("report", "--scores=s.csv", *flags, "--out=out") == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["a", "0.75"]


def test_it_needs_something_to_report(capsys):
    assert run("report", "--out=out") == 2
    assert "nothing to report" in capsys.readouterr().err
