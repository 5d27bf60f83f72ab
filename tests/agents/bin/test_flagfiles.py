import random
import re
from pathlib import Path

import pytest
from commands import run

from shoal.agents.bin import flagfiles
from shoal.agents.bin.command import Command
from shoal.agents.experiment import InputError, RunOptions
from shoal.agents.experiment.common import parsing

CLEAN = "--seeds=4\n--set=a=-1\n--resume\n--out=C:\\my runs\\été #2\n"
QUOTED = CLEAN.replace("C:", '"C:').replace("#2", '#2"')


def parse(*arguments, only_flags=True, **texts):
    """Writes each of `texts` to the file of its name, and parses the arguments."""
    for name, text in texts.items():
        Path(name).write_bytes(text.encode())
    command = Command("shoal-train", "", only_flags)
    for name in ("seeds", "out"):
        command.text(name, "", "")
    for name in ("set", "sweep", "scores"):
        command.repeated(name, "", "")
    command.switch("resume", "")
    others = command._parse(arguments)
    found = {name: flag.value for name in command.flags if (flag := command.flags[name]).present}
    return found | ({"others": others} if others else {})


@pytest.mark.parametrize(
    "text",
    [
        f"\N{BYTE ORDER MARK}{CLEAN}",
        *(
            CLEAN.replace("\n", end)
            for end in (
                "\r\n",
                "\r",
                "\n\n\t",
                " \\\n",
                "\\\n",
                " ^\n",
                "  # Bob's\n",
                " #a\n",
                " ",
            )
        ),
        *(CLEAN.replace("seeds=", f"seeds{between}") for between in (" ", "\t", " = ", " \\\n")),
        QUOTED.replace("a=-1", "'a=-1'"),
        "\n".join(f'"{line}"' for line in CLEAN.splitlines()),
        f"# Seeds for the paper, lr = 0.1\n\n// A comment\n{CLEAN}",
        *(
            f"#!/bin/sh\n{name} " + QUOTED.replace("\n", " \\\n  ")
            for name in (
                "shoal-train",
                ".venv/bin/shoal-train",
                "python3 -m shoal.agents.bin.train",
            )
        ),
    ],
)
def test_a_flagfile_is_read_however_it_was_written(text):
    expected = {"seeds": "4", "set": ["a=-1"], "resume": True, "out": "C:\\my runs\\été #2"}
    assert parse("--flagfile", "my flägs", **{"my flägs": text}) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Eight seeds", "'Eight' in f, line 2. .* a title or a comment starts with #"),
        ("seeds=8", "'seeds=8' in f, line 2"),
        ("srun shoal-train --seeds=8", "'srun' in f, line 2"),
        ("shoal-search --seeds=8", "'shoal-search' in f, line 2"),
        ("shoal-train --seeds=8\nshoal-train --out=a", "'shoal-train' in f, line 3"),
        ("--out=runs/$NAME", r"f, line 2: --out=runs/\$NAME needs a shell"),
        ('--out="${HOME}/a"', "needs a shell"),
        ("--out=a > log", "> needs a shell"),
        ("--out=a 2>&1", "2>&1 needs a shell"),
        ("--out=a; echo done", "needs a shell"),
        ("--out=a seeds=8", "unclear where the value of --out ends"),
        ("--out=my\\ runs", "unclear where the value of --out ends"),
        ("--out='Bob", "f, line 2: No closing quotation"),
        ("--out=bob's/'my runs'", "unclear which quotes"),
        ("--out='Bob's'", "No closing quotation"),
        ("shoal-train --out=Bob's", "f, line 2: No closing quotation"),
        ("--out=bob's/$x/ann's", "needs a shell"),
        ("--out\n--seeds=8", "--out has no value, in f, line 2"),
        ("--out", "--out has no value, in f, line 2"),
        ("--flagfile=f", "The flagfile f includes itself"),
    ],
)
def test_what_is_not_a_flag_is_refused_with_its_line(line, message):
    with pytest.raises(InputError, match=message):
        parse("--flagfile=f", "a", f=f"# Flags\n{line}\n")


@pytest.mark.parametrize("out", ["runs/bob's", "bob's/ann's", "the boys' runs", '5"/6"'])
def test_a_quote_inside_a_word_is_text_except_in_a_script(out):
    assert parse("--flagfile=f", f=f"--out={out}\n--seeds=2 # Bob's") == {"out": out, "seeds": "2"}
    assert parse("--flagfile=f", f="shoal-train --out=a'b c'") == {"out": "ab c"}


@pytest.mark.parametrize("start", ["", "shoal-train "])
def test_any_text_that_is_written_is_read_back(start):
    letters = [*"an1é'\"'\" \\$#`^;&|<>=-/{(\t\n\r\0\x0b\x85\xa0\u2028\ufeff\udc80😀", "--", " #"]
    rng = random.Random(0)
    texts = ["bob's $x #a"]
    texts += ["".join(rng.choices(letters, k=rng.randint(0, 7))) for _ in range(3000)]
    lines = "".join(f"--scores={parsing.quoted(text)}\n" for text in texts)
    assert parse("--flagfile=f", f=start + lines) == {"scores": texts}


def test_a_directory_after_a_flag_does_not_become_part_of_its_value():
    def read(text):
        return parse("--flagfile=f", only_flags=False, f=text)

    expected = {"out": "page", "others": ["a", "b c"]}
    assert read("shoal-train --out page a 'b c'") == read("a\n--out page\n'b c'") == expected
    assert read("--out='my page'") == read("--out 'my page'") == {"out": "my page"}
    with pytest.raises(InputError, match="unclear where the value of --out ends"):
        read("--out=page a")


@pytest.mark.parametrize("takes_others", [False, True])
def test_no_word_of_any_flagfile_is_lost(takes_others):
    """Each word has its own number. All but comments and the command's name are kept, in order."""
    pieces = {"--w{}": 8, "--w{}=w{}": 8, "w{}": 8, "-w{}": 2, "'w{} w{}'": 2, '"w{}"': 2, "=": 2}
    pieces |= {"\\": 2, "-": 1, "'": 1, "&": 1, "^": 1, "$'w{}'": 1}
    # These look like a comment or the command's name, and are not.
    pieces |= {
        "w{} #1w{}": 1,
        "w{}#w{}": 1,
        ' "w{} #w{}"': 1,
    }
    pieces |= {"w{}//w{}": 1, "--w{}=w{}/shoal-train": 2}
    gaps = [" ", " ", "\t", "\n", " \\\n", "", " # comment\n", "\n// comment\n"]
    rng, read = random.Random(0), 0
    for _ in range(400):
        chosen = rng.choices([*pieces], [*pieces.values()], k=rng.randint(1, 6))
        template = "".join(piece + rng.choice(gaps) for piece in chosen)
        text = rng.choice(["", "shoal-train "]) + template.format(*range(12))
        Path("f").write_text(text)
        try:
            typed = [flagfiles.Argument("--flagfile=f")]
            found = " ".join(a.text for a in flagfiles.expand(typed, "shoal-train", takes_others))
        except InputError as error:
            assert str(error).startswith("f, line ")
            continue
        read += 1
        assert re.findall(r"w\d+", found) == re.findall(r"w\d+", text), text
    assert read > 250


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_flagfile_in_another_encoding_or_a_missing_one_is_refused(encoding):
    Path("f").write_text("--out=é", encoding)
    with pytest.raises(InputError, match="not UTF-8"):
        parse("--flagfile=f")
    with pytest.raises(InputError, match="Cannot read missing"):
        parse("--flagfile=missing")


def test_flags_follow_from_declared_options():
    command = Command("shoal-train", "")
    command.options(RunOptions.describe())
    command._parse(["--steps=8", "--env=", "--set=a=1", "--set=b = 2", "--tensorboard"])
    assert command.given() == {"steps": "8", "settings": {"a": "1", "b": "2"}, "tensorboard": True}
    shown = " ".join(command.help().split())
    assert "gradient steps. Required. --seeds=N" in shown
    assert "gets. Default: 1. --first_seed=N" in shown
    assert "--network" not in shown


def test_what_follows_a_flagfile_overrides_it():
    texts = {"base": "--seeds=1 --set=a=1 --set=b=1 --sweep=c=1,2 --resume --scores=x"}
    texts["more"] = "--flagfile=base --set=b=2 --out=more"
    flags = ["--seeds", "8", "--set=a = 3", "--sweep=c=5", "--noresume", "--scores=y", "--seeds=8"]
    assert parse("--flagfile=more", "--flagfile=last", *flags, **texts, last="--out=last") == {
        **{"seeds": "8", "set": ["a = 3", "b=2"], "sweep": ["c=5"]},
        **{"resume": False, "scores": ["x", "y"], "out": "last"},
    }


def test_a_sweep_overrides_a_flagfiles_setting_and_a_setting_its_sweep():
    found = parse("--flagfile=f", "--sweep=a=1,2", "--set=b=3", f="--set=a=1 --sweep=b=1,2")
    assert found == {"sweep": ["a=1,2"], "set": ["b=3"]}
    # Both are kept, for `train` to refuse.
    assert parse("--sweep=a=2", "--flagfile=f", f="--set=a=1") == {"sweep": ["a=2"], "set": ["a=1"]}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --env=a --env b", "--env is given twice, as 'a' and as 'b', in the command line"),
        ("train --agent=ppo -agent=dqn", "Run the command once for each"),
        ("train --set=a=1 --set=b=1 --set=a=2", "To try both, use --sweep=a=A,B"),
        ("train --sweep=a=1 --sweep=a=2", "joined by commas"),
        ("train --resume --noresume", "--resume is given twice"),
        ("train --seeds=8 --flagfile=f", "f, line 1. To override a flagfile, put the flag after"),
        ("train --flagfile=twice", "as '1' and as '2', in twice, line 1 and twice, line 3"),
        ("train --flagfile=f --seeds=2 --seeds=3", "as '2' and as '3'"),
        ("train --seeds=1 --flagfile=f --seeds=2", "as '1' and as '2'"),
        ("search --space=a=int:1:2 --space=a=int:1:3", "--space=a is given twice"),
        ("search --trials=2 --trials=3", "--trials is given twice"),
        ("evaluate dir --set=env.g=1 --set=env.g=2", "--set=env.g is given twice"),
        ("evaluate dir --runs=1 --runs=2", "--runs is given twice"),
        ("report dir --reference=a --reference=b", "--reference is given twice"),
        ("report --out --scores=a", "--out has no value"),
    ],
)
def test_a_flag_with_two_values_is_refused_by_every_binary(command, message, capsys):
    Path("f").write_text("--seeds=1")
    Path("twice").write_text("--seeds=1\n--steps=4\n--seeds=2")
    assert run(*command.split()) == 2
    assert message in capsys.readouterr().err
