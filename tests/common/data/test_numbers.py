import json

import numpy as np
import pytest

from fewfed.common.data.inputs import stored_inputs
from fewfed.common.data.numbers import channels_of
from fewfed.common.data.roles import describe
from fewfed.common.data.table import read_table, table_of_records
from fewfed.common.errors import InputError
from fewfed.common.portable.numbers import values_in
from fewfed.common.recipe.schema import Task
from fewfed.common.stats.spread import pooled, spread_sums


def read(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    table = read_table(str(tmp_path / "a.csv"), ["x", "y"])
    length = describe([table], "label", named=["x", "y"], choose=False, kind="numbers").task["length"]
    task = Task(inputs=["x", "y"], kind="numbers", length=length)
    usable, faults = stored_inputs(table, task)
    assert not faults
    return json.dumps([channels_of(task).values(inputs).ravel().tolist() for inputs in usable.values()])


@pytest.mark.parametrize(
    "content",
    [
        "x,y\n1234.5,\n-0.25,1\n",
        "x,y\n1234.5,\n(0.25),1\n",
        "x;y\n1234,5;\n0,25-;1\n",
        "x;y\n1234,5;NA\n-0,25;TRUE\n",
        "x;y\n1.234,5;?\n-0,250;1,0\n",
        'X,Y\n"1,234.5", null\n-2.5e-1,+1\n',
    ],
)
def test_numbers_as_people_type_them(tmp_path, content):
    assert read(tmp_path, content) == "[[1234.5, NaN], [-0.25, 1.0]]"


def test_lists_as_programs_write_them(tmp_path):
    content = 'x,y\n"[1, 2.5]",[3.  4.]\n"[1,5; None]",\n'
    assert read(tmp_path, content) == "[[1.0, 2.5, 3.0, 4.0], [1.5, NaN, NaN, NaN]]"


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("1,234", "decimals or thousands"),
        ("1,5\n4;0.5\n5;2.100", "decimals or thousands"),
        ("[1 2]", "has 2 values"),
    ],
)
def test_a_cell_that_could_be_misread_is_refused(tmp_path, cell, message):
    with pytest.raises(InputError, match=f"row [35], column 'y': .*{message}"):
        read(tmp_path, f"x;y\n1;2\n3;{cell}\n")


def test_pooled_sums_are_those_of_all_values_whatever_their_offset():
    values = 1e9 + np.random.default_rng(0).standard_normal((2, 50))
    values[0, :20] = np.nan
    count, mean, squares = pooled([spread_sums(part) for part in np.split(values, [1, 20], axis=1)])
    assert count.tolist() == [30, 50]
    assert mean == pytest.approx(np.nanmean(values, axis=1), abs=1e-5)
    assert squares / count == pytest.approx(np.nanvar(values, axis=1), rel=1e-5)


def test_numbers_as_other_locales_and_keyboards_write_them():
    cells = ["\N{MINUS SIGN}0,5", "1\N{NARROW NO-BREAK SPACE}080,5", "\uff11\uff12", "[1 200]"]
    assert [values_in(cell) for cell in cells] == [[-0.5], [1080.5], [12], [1, 200]]


@pytest.mark.parametrize(
    ("content", "last"),
    [
        ("x;y\n49,5;2.100\n", [49.5, 2100]),
        ("x;y\n1;49,5\n1;2.100\n", [1, 2100]),
        ("x;y\n1;1.000.000\n1,450;2.100\n", [1.45, 2100]),
        ("x;y\n49.5;1,450\n", [49.5, 1450]),
        ("x;y\n1;0.125\n49,5;2.125\n", [49.5, 2.125]),
        ("x;y\n49;2.125\n", [49, 2.125]),
    ],
)
def test_a_mark_before_three_digits_is_read_as_the_numbers_beside_it_show(tmp_path, content, last):
    assert json.loads(read(tmp_path, content))[-1] == pytest.approx(last)


def stored(rows, **more):
    table = table_of_records("a.csv", enumerate((dict(zip("xy", row, strict=True)) for row in rows), 2), [])
    storing = more.pop("storing", False)
    return stored_inputs(table, Task(inputs=["x", "y"], **{"kind": "numbers"} | more), storing=storing)


@pytest.mark.parametrize("cell", ["ERR", "12 kg", "inf", "1,2,3", "fault, see log"])
def test_one_bad_cell_counts_as_missing_and_is_named(cell):
    usable, [fault] = stored([[1, "2.125"], [3, cell]])
    assert usable == {0: ("[1.0]", "[2.125]"), 1: ("[3.0]", "[NaN]")}
    assert f"row 3, column 'y': {cell!r}" in fault


def test_a_column_that_is_mostly_unreadable_is_refused_but_not_for_an_outage_in_one_batch():
    outage, units = [[1, 2]] + [[1, "ERR"]] * 5, [[1, 2]] + [[1, f"{at} kg"] for at in range(5)]
    for rows, storing in [(outage, False), (units, False), (units, True)]:
        with pytest.raises(InputError, match=r"row 3, column 'y'.*most of that column"):
            stored(rows, storing=storing)
    usable, [fault] = stored(outage, storing=True)
    assert len(usable) == 6 and "4 more, in rows 4, 5, 6, 7" in fault


@pytest.mark.parametrize(
    ("kind", "empty"), [("text", " \N{ZERO WIDTH SPACE}"), ("numbers", "NA"), ("numbers", "[]")]
)
def test_rows_with_no_input_are_left_out_and_counted(kind, empty):
    usable, [fault] = stored([["", empty], ["0", ""], [None, None]], kind=kind)
    assert list(usable) == [1]
    assert fault == "2 rows of a.csv with no input under 'x', 'y': rows 2, 4."


def test_a_device_keeps_a_word_for_a_run_that_knows_it():
    rows, words = [["", "Turbo"], [1, "none"]], {"y": ["eco", "none"]}
    assert stored(rows, categories=words)[0] == {1: ("[1.0]", "none")}
    usable, [fault] = stored(rows, categories=words, storing=True)
    assert "'Turbo' is none of 'eco', 'none'" in fault
    later = channels_of(Task(inputs=["x", "y"], kind="numbers", categories={"y": ["eco", "turbo"]}))
    assert later.values(usable[0])[1:].tolist() == [[0], [1]]
