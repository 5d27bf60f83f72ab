import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from commands import LINEAR_FLAGS, SAVED, run, train_linear
from PIL import Image
from safetensors.numpy import load_file

from shoal.agents import experiment

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")
CARTPOLE = SAVED / "version-2/run"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return train_linear(
        configs=[{"weight": 1}, {"weight": 3}, {"growth": 1e30}, {"weight": 2, "env.length": 2}],
        settings={"env.noise": 0.01},
        eval_episodes=3,
        eval_seed=7,
        eval_actions="sampled",
        out=tmp_path_factory.mktemp("runs"),
    ).path


def test_with_no_flags_it_repeats_the_final_evaluation(path, tmp_path, capsys):
    assert run("evaluate", path, *LINEAR_FLAGS, "--out=again.csv") == 0
    again = pd.read_csv("again.csv")
    finite = again.query("diverged == 0").drop(columns="diverged").reset_index(drop=True)
    assert finite.equals(pd.read_csv(path / "eval.csv"))
    assert "A diverged run counts as the lowest" in capsys.readouterr().out
    # Run 3 has shorter episodes, which are another task, so its returns do not count for run 2.
    lowest = min(
        pd.read_csv(path / "train.csv").query("run < 2")["return"].min(),
        finite["return"][:3].mean(),
    )
    assert again.query("run == 2")["return"].tolist() == pytest.approx([lowest] * 3)
    result = experiment.report(path, evaluations=tmp_path / "again.csv", resamples=2)
    assert result.scores["diverged"].tolist() == [False, False, True, False]


def test_the_best_runs_are_one_for_each_task(path):
    assert run("evaluate", path, *LINEAR_FLAGS, "--runs=best", "--out=best.csv") == 0
    assert pd.read_csv("best.csv")["run"].unique().tolist() == [1, 3]


def test_other_runs_episodes_and_env_parameters(path, capsys):
    flags = "--runs=3,0 --eval_episodes=2 --eval_actions=greedy --set=env.scale=5 --set=env.noise=0"
    assert run("evaluate", path, *LINEAR_FLAGS, *flags.split(), "--out=new/other.csv") == 0
    got = pd.read_csv("new/other.csv")[["run", "return"]]
    assert got.to_numpy().tolist() == [[0, 80], [0, 80], [3, 40], [3, 40]]
    assert (
        "eval_seed=7, eval_actions=greedy, eval_max_steps=0, env.scale=5" in capsys.readouterr().out
    )


def test_a_stopped_sweep_evaluates_what_it_saved_and_says_what_did_not_finish(capsys):
    def interrupt(records):
        if (records[0].run, records[0].step) == (1, 8) and "eval_return" in records[0].metrics:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_linear(sweep={"tag": ["a", "b", "c"]}, eval_every=8, callback=interrupt, out="out")
    assert run("evaluate", "out", *LINEAR_FLAGS, "--out=again.csv") == 0
    assert pd.read_csv("again.csv")[["run", "step"]].to_numpy().tolist() == [[0, 16], [1, 8]]
    printed = capsys.readouterr()
    assert "saved no policy: run 2" in printed.out
    assert "Runs [1] did not finish" in printed.err


def test_an_artifact_samples_if_training_was_evaluated_so(path, tmp_path):
    assert (
        run("evaluate", path, LINEAR_FLAGS[0], "--runs=1", "--eval_episodes=0", "--export=p.jax")
        == 0
    )
    artifact = jax.export.deserialize(bytearray((tmp_path / "p.jax").read_bytes()))
    assert [str(aval.shape) for aval in artifact.in_avals] == ["(batch, 1)", "(2,)"]


def test_the_best_policy_is_exported():
    table = shutil.copytree(CARTPOLE, Path("run")) / "runs.csv"
    pd.read_csv(table).assign(eval_return=[9, 10, 11, 12]).to_csv(table, index=False)
    assert run("evaluate", "run", "--eval_episodes=0", "--export=p.safetensors") == 0
    # Runs 2 and 3 did not finish.
    snapshot = load_file("run/policies/group-0/step-128.rows-0-1.safetensors")
    np.testing.assert_equal(load_file("p.safetensors"), {n: x[1] for n, x in snapshot.items()})


def test_a_video_shows_the_first_evaluation_episode(tmp_path):
    flags = "--set=env.force_mag=30 --eval_episodes=1 --video=a.gif --export=p.jax --out=a.csv"
    assert run("evaluate", CARTPOLE, *flags.split()) == 0
    with Image.open("a.gif") as video:
        seconds = 0
        for frame in range(video.n_frames):
            video.seek(frame)
            seconds += video.info["duration"] / 1000
    assert seconds == pytest.approx(0.02 * pd.read_csv("a.csv")["length"][0] + 1)
    assert (tmp_path / "p.jax").stat().st_size


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--runs=4", "at most 3"),
        ("--runs=2", "diverged"),
        ("--step=3", "no snapshot at step 3"),
        ("--set=weight=1", "Only env.NAME settings"),
        ("--set=env.scal=1", "Did you mean 'env.scale'?"),
        ("--env=toy:constant", "was trained on"),
        ("--eval_episodes=0", "nothing to evaluate"),
        ("--export=p.jax", "--runs=1 for env.length=4; --runs=3 for env.length=2"),
        ("--runs=0 --video=a.gif --out=a.csv", "cannot be rendered"),
        ("--runs=0 --video=a.avi", "must end in .gif"),
        ("--export=p.pkl", "must end in .safetensors"),
        ("--export=p.jax --runs=all", "take one policy"),
        ("--export=p.jax --runs=2 --eval_episodes=0", "diverged"),
        ("--out=.", "already exists"),
        ("--runs=0 --out=p.jax --export=./p.jax", "must name different files"),
        ("--runs=0 --export=p.jax --eval_episodes=0 --set=env.scale=2", "--set changes the env"),
        ("--runs=0 --export=p.jax --eval_episodes=0 --eval_actions=best", "greedy"),
    ],
)
def test_a_mistake_gets_a_short_message_and_nothing_is_written(
    path, flags, message, capsys, tmp_path
):
    names = LINEAR_FLAGS[:1] if "--env=" in flags else LINEAR_FLAGS
    assert run("evaluate", path, *names, *flags.split()) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, list(tmp_path.iterdir())) == ("", [])


def test_a_directory_that_holds_no_run(capsys):
    assert run("evaluate", ".") == 2
    assert "has no manifest.json" in capsys.readouterr().err
