"""A command that is killed while it writes leaves no part of a file, and can run again."""

import itertools
import os
import sys
from pathlib import Path

import pytest
from commands import contents

from shoal.agents.experiment import InputError
from shoal.agents.experiment.common import outputs

pytestmark = pytest.mark.filterwarnings(r"ignore:.*fork\(\)")
FILES = {"a.csv": b"first", "page.html": b"second"}


def is_killed_at(event, work):
    """Does some work in a child process, which dies before its nth opening, renaming or removal."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    count = itertools.count()

    def die(name, _):
        if name in ("open", "os.rename", "os.remove") and next(count) == event:
            os._exit(9)

    try:
        sys.addaudithook(die)
        work()
    finally:
        os._exit(0)


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


@pytest.mark.parametrize("exists", [False, True])
def test_a_kill_at_any_point(exists):
    for event in itertools.count():
        folder = Path(str(event))
        if exists:
            folder.mkdir()
        if not is_killed_at(event, lambda folder=folder: outputs.create_folder(folder, FILES)):
            break
        left = visible(folder)
        assert left.items() <= FILES.items() if exists else left in ({}, FILES)
        if left != FILES:
            outputs.create_folder(folder, dict.fromkeys(FILES, b"again"))
            assert contents(folder) == dict.fromkeys(FILES, b"again")
    assert event > 4
    assert contents(folder) == FILES
    assert not list(Path().glob(".*"))
    with pytest.raises(InputError, match="already exists"):
        outputs.create_folder(folder, FILES)


def test_a_users_file_in_place_of_what_a_kill_left_is_kept():
    for event in itertools.count():
        assert is_killed_at(event, lambda: outputs.create_all(FILES))
        if Path("a.csv").exists():
            break
    Path("a.csv").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        outputs.create_all(FILES)
    assert visible(".") == {"a.csv": b"mine"}
