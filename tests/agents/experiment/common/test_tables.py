import csv
import io

import hypothesis
import pytest
from hypothesis import strategies as st

from shoal.agents.experiment.common import files, tables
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
        CLEAN.encode("utf-8-sig"),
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
        "name,learning_rate\ncafé,0.001\n\ufeffLearning rate,Name\n1500.5,b",
        "First\nname,learning_rate\ncafé,0.001\nSecond\nname,learning_rate\nb,1500.5",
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
        ("name;learning_rate\na;12,5\nb;1.250", "line 3: learning_rate = 1.250 could have"),
        ('name,learning_rate\na,"12,5"\nb,1.250', "line 3: learning_rate = 1.250 could have"),
        ("name;learning_rate\na;12.5\nb;1,250", "line 3: learning_rate = 1,250 could have"),
        ("nam,rate\na,1\nname,learning_rate\nb,2", "line 2 looks like a row"),
        (b"PK\x03\x04\x00\x00", "as CSV UTF-8"),
        *((CLEAN.encode(code), "is not UTF-8") for code in ("utf-16", "utf-16-le", "cp1252")),
    ],
)
def test_a_bad_or_ambiguous_table_is_refused_with_the_cause(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("name;learning_rate\na;1.250\nb;2.500,5", [1250, 2500.5]),
        ("name;learning_rate\na;1,250\nb;12,5", [1.25, 12.5]),
        ('name,learning_rate\na,"1,250"\nb,12.5', [1250, 12.5]),
        ("name,learning_rate\na,1.250\nb,12", [1.25, 12]),
    ],
)
def test_the_rest_of_a_table_can_show_what_a_mark_means(tmp_path, data, expected):
    assert [number for _, number in read(tmp_path, data)] == expected


def test_a_later_part_with_more_columns_does_not_hide_the_first(tmp_path):
    (tmp_path / "t.csv").write_text("a\n1\na,b\n2,3\n")
    assert [row.cells for row in tables.read("t.csv", "ab")] == [{"a": "1"}, {"a": "2", "b": "3"}]


@hypothesis.settings(max_examples=50, suppress_health_check=["function_scoped_fixture"])
@hypothesis.given(
    st.lists(st.tuples(st.text('ab ,;"é=', min_size=1), st.floats(-1e9, 1e9)), max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(".,"),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from(["", "Results; second try, at last\n\n"]),
    st.integers(1, 3),
)
def test_tables_saved_any_way_and_joined_are_read_right(
    tmp_path, rows, delimiter, point, code, title, copies
):
    # The first number shows what the decimal mark is, so that no example is refused.
    rows, text = [(f"x{label}x", number) for label, number in [("", 0.5), *rows]], io.StringIO()
    cells = [(label, repr(number).replace(".", point)) for label, number in rows]
    csv.writer(text, delimiter=delimiter).writerows([("Name ", "LEARNING rate"), *cells])
    assert (
        read(tmp_path, title.encode(code) + text.getvalue().encode(code) * copies) == rows * copies
    )


def test_written_text_stays_text_and_numbers_stay_exact():
    written = files.as_csv([["=1+1", "@x", 'a,"b"', -0.1 - 0.2, float("nan"), (8, 4)]]).decode()
    (row,) = csv.reader(io.StringIO(written))
    assert row == ["'=1+1", "'@x", 'a,"b"', "-0.30000000000000004", "", "8x4"]
