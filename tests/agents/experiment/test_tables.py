import csv
import io

import pytest

from shoal.agents.experiment import tables
from shoal.agents.experiment.storage import files
from shoal.blocks.errors import InputError

CLEAN = "name,learning_rate\ncafé,0.001\nb,1500.5\n"


def read(tmp_path, data):
    path = tmp_path / "a tablé.csv"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    rows = tables.read(path, ["name", "learning_rate"], numeric=["learning_rate"])
    return [(row.cells["name"], float(row.cells["learning_rate"])) for row in rows]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", "\n,\n", ",\n")),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("name,learning_rate", " Name , Learning Rate"),
        f"My sweep, second try\n\n{CLEAN}",
        "name;learning_rate\ncafé;0,001\nb;1.500,5",
        "name;learning_rate\ncafé;1,0E-03\nb;1 500,5",
        'name,learning_rate\ncafé,0.001\nb,"1,500.5"',
        'name,learning_rate\ncafé,"0,001"\nb,"1500,5"',
        ",name,learning_rate\n0,café,0.001\n1,b,1500.5",
    ],
)
def test_a_table_is_read_however_it_was_saved(tmp_path, data):
    assert read(tmp_path, data) == [("café", 0.001), ("b", 1500.5)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "is empty"),
        ("name,learning_rate\n", "no rows"),
        ("name,learnig_rate\na,1", "Did you mean 'learning_rate'"),
        ("name,Name\na,b", "twice"),
        ("name,learning_rate\na,0,001", "line 2 has more cells"),
        ("name,learning_rate\na,1\nb", "line 3 has 1 cells"),
        ("name;learning_rate\na;1,500", "decimal mark or a thousands separator"),
        ("name;learning_rate\na;1.500", "decimal mark or a thousands separator"),
        (b"PK\x03\x04\x00\x00", "save it as CSV"),
    ],
)
def test_a_bad_or_ambiguous_table_is_refused_with_the_cause(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, data)


def test_written_text_stays_text_and_numbers_stay_exact():
    written = files.as_csv([["=1+1", "@x", 'a,"b"', -0.1 - 0.2, float("nan"), (8, 4)]]).decode()
    (row,) = csv.reader(io.StringIO(written))
    assert row == ["'=1+1", "'@x", 'a,"b"', "-0.30000000000000004", "", "8x4"]
