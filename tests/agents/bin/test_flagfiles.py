import contextlib
from pathlib import Path

import hypothesis
import pytest
from commands import run
from hypothesis import strategies as st

from shoal.agents.bin import flagfiles
from shoal.blocks.errors import InputError

CLEAN = "--seeds=4\n--set=a=-1\n--resume\n--out=C:\\my runs\\été #2\n"


def read(data, names=("seeds",)):
    Path("my flägs").write_bytes(data if isinstance(data, bytes) else data.encode())
    return flagfiles.expand(["--flagfile", "my flägs"], names)


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        *(
            CLEAN.replace("\n", end)
            for end in ("\r\n", "\r", "\n\n\t", " \\\n", "  # why\n", " #why\n", " ")
        ),
        *(CLEAN.replace("seeds=", f"seeds{between}") for between in (" ", "\t", " = ")),
        CLEAN.replace("C:", '"C:').replace("#2", '#2"').replace("a=-1", "'a=-1'"),
        "\n".join(f'"{line}"' for line in CLEAN.splitlines()),
        f"Seeds for the paper, lr = 0.1\n-----\n\n// A comment\n{CLEAN}",
    ],
)
def test_a_flagfile_is_read_however_it_was_written(data):
    assert read(data) == CLEAN.splitlines()


@pytest.mark.parametrize(
    ("line", "names"), [("seeds 4", ["seeds"]), ("sed=4", []), ("a dir", None)]
)
def test_what_could_be_a_flag_or_a_directory_is_not_taken_for_a_title(line, names):
    assert read(f"{line}\n--resume", names) == [line, "--resume"]


def test_a_flagfile_that_includes_itself_is_refused(capsys):
    Path("loop").write_text("--flagfile=loop")
    assert run("train", "--flagfile=loop") == 2
    assert "includes itself" in capsys.readouterr().err


@hypothesis.settings(max_examples=300, suppress_health_check=["function_scoped_fixture"])
@hypothesis.given(st.lists(st.sampled_from([*"-= \t\n\"'\\ab", "--", "--a"])).map("".join))
def test_no_word_of_any_flagfile_is_lost(text):
    with contextlib.suppress(InputError):
        assert [c for c in "".join(read(text, None)) if c.isalpha()] == [*filter(str.isalpha, text)]
