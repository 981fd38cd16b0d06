import json

import numpy as np
import pytest

from fewfed.common.data.inputs import kind_of, length_of, stored_inputs
from fewfed.common.data.numbers import array_of, values_in
from fewfed.common.data.table import read_table
from fewfed.common.errors import InputError
from fewfed.common.numbers.spread import pooled, spread_sums
from fewfed.common.recipe.schema import Task


def read(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    table = read_table(str(tmp_path / "a.csv"), ["x", "y"])
    task = Task(inputs=["x", "y"], kind="numbers", length=length_of(table, ["x", "y"]))
    rows = [array_of(inputs).ravel().tolist() for inputs in stored_inputs(table, task)[0].values()]
    assert kind_of(table, ["x", "y"]) == "numbers"
    return json.dumps(rows)


@pytest.mark.parametrize(
    "content",
    [
        "x,y\n1234.5,\n-0.25,1\n",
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
        ("12 kg", "'12 kg' is not a number"),
        ("1,234", "decimals or thousands"),
        ("inf", "too large"),
        ("[1 2]", "has 2 values"),
    ],
)
def test_a_bad_cell_is_named(tmp_path, cell, message):
    with pytest.raises(InputError, match=f"row 3, column 'y': .*{message}"):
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
    assert [values_in(cell, True) for cell in cells] == [[-0.5], [1080.5], [12], [1, 200]]
