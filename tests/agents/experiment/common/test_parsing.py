"""Any text gives a value, or an `InputError` of one line."""

import contextlib
import math

import hypothesis
import pytest
from hypothesis import strategies as st

from shoal.agents.bin import repeats
from shoal.agents.experiment import InputError
from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config import registry, sweeps
from shoal.envs import catalog as env_catalog

MENU = sweeps.SettingsSchema(registry.rule("dqn"), env_catalog.factory("toy:constant"))
SCRAPS = [*"0123456789,.;=-+_xe \t\n\r\"'\0", "1e400", "9" * 5000, "nan", "inf", "none", "true"]
SCRAPS += ["\u0663", "\u00b2", "\ufeff", "\u212a", "GiB", "sNaN", "1e-9999999999", "0.5", "64"]
TEXT = st.text() | st.lists(st.sampled_from(SCRAPS), max_size=6).map("".join)
NAME = st.sampled_from(sorted(MENU.settings)) | TEXT

many = hypothesis.settings(max_examples=300, suppress_health_check=["function_scoped_fixture"])


@contextlib.contextmanager
def or_a_clear_error():
    try:
        yield
    except InputError as error:
        assert str(error).endswith((".", "?"))


@many
@hypothesis.given(TEXT)
def test_a_count_or_a_size(text):
    with or_a_clear_error():
        assert parsing.count("steps", text) == pytest.approx(float(text.replace("_", "")))
    with or_a_clear_error():
        assert parsing.size("memory_limit", text) >= 1


@many
@hypothesis.given(NAME, TEXT)
def test_a_setting_and_it_reads_back(name, text):
    with or_a_clear_error():
        for known, value in MENU.values(repeats.assignments("set", [f"{name}={text}"])).items():
            assert type(value) is MENU.settings[known].kind
            assert MENU.value(known, parsing.text(value)) == value


@many
@hypothesis.given(st.lists(st.tuples(NAME, st.lists(TEXT, max_size=3)), max_size=2))
def test_a_sweep_and_its_grid_is_whole(axes):
    with or_a_clear_error():
        sweep = repeats.assignments("sweep", [f"{name}={','.join(some)}" for name, some in axes])
        rows = sweeps.choose(MENU, {}, sweep, None, 1).rows
        assert len(rows) == math.prod(text.count(",") + 1 for text in sweep.values())


def test_a_table_of_configurations_with_any_last_cell(tmp_path):
    path, read = tmp_path / "table.csv", []

    @hypothesis.settings(max_examples=100)
    @hypothesis.given(st.integers(1, 9).map(str) | TEXT, st.just(b"") | st.binary(max_size=3))
    def check(cell, tail):
        path.write_bytes(f"discount,n_step\n0.5,2\n1,{cell}".encode() + tail)
        with or_a_clear_error():
            assert sweeps.choose(MENU, {}, {}, path, 1).rows[0] == {"discount": 0.5, "n_step": 2}
            read.append(cell)

    check()
    assert 10 <= len(read) <= 90
