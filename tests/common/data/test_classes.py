"""Which labels are classes, which mean unlabelled, and which stop a run."""

import pytest

from fewfed.common.data.classes import find_classes, range_of
from fewfed.common.data.examples import labels_of
from fewfed.common.data.table import Table
from fewfed.common.errors import InputError
from fewfed.common.recipe.schema import Task

TWO = ["hot", "cold"] * 6


def table_of(labels):
    return Table("a.csv", ["label"], [[label] for label in labels], list(range(2, len(labels) + 2)))


def read(labels, /, **task):
    """Each row's class, under the task that the labels settle."""
    classes, marks = find_classes([table_of(labels)], Task(**task))
    return labels_of(table_of(labels), Task(labels={name: name for name in classes}, unlabelled=marks))


@pytest.mark.parametrize(
    "mark",
    [
        *("NA", "n/a", "NULL", "nan", "None", "?", "-", "[]", "['']", '["NA"]', "-1", "-1.0", "unlabeled"),
        *("???", "---", "<null>", "(none)", "N.A", "#VALUE!", "not set", "character(0)", "-9999"),
    ],
)
def test_a_mark_means_unlabelled(mark):
    assert read([*TWO, mark, mark]) == [*TWO, None, None]


@pytest.mark.parametrize(
    "labels",
    [
        ["-1", "1"],
        ["-2", "-1", "0", "1"],
        ["-1", "0", "1", ""],
        ["none", "mild", "severe", ""],
        ["none", "crack"],
        ["+", "-"],
        ["Sci/Tech", "Sports", "Food, drink", "Arts & crafts", "C#", "C"],
        ["Yes, often", "Yes, once", "No"],
        ["(0, 10]", "(10, 20]"],
        ["0,5", "1,5", "1"],
        ["[1, 0, 0]", "[0, 1, 0]"],
        ["normal"] * 9 + ["abnormal"],
        ["type A"] * 9 + ["type B"],
        ["class1"] * 9 + ["class2"],
        ["cat", "car"],
    ],
)
def test_a_real_class_stays_one(labels):
    assert read(labels * 2) == [label or None for label in labels * 2]


def test_minus_one_is_no_label_beside_counted_classes():
    assert read(["0", "1", "2", "-1"]) == ["0", "1", "2", None]
    numbers = [f"{at / 10}" for at in range(40)]
    assert range_of([*numbers, *["-1"] * 90, "NA"]) == {"range": [0, 3.9], "unlabelled": ["-1", "NA"]}
    assert range_of([*numbers, "-1", "-2.5"]) == {"range": [-2.5, 3.9], "unlabelled": []}


@pytest.mark.parametrize("labels", [["0", "1", "-1"], ["mild", "severe", "none"], ["EU", "APAC", "NA"]])
def test_where_the_file_cannot_tell_the_classes_settle_it(labels):
    with pytest.raises(InputError, match=f"row 4: '{labels[2]}' may be a class"):
        read(labels)
    assert read(labels, labels={name: name for name in labels}) == labels
    assert read(labels, unlabelled=[]) == labels
    assert read(labels, labels={name: name for name in labels[:2]}) == [*labels[:2], None]
    assert read(labels, unlabelled=labels[2:]) == [*labels[:2], None]


@pytest.mark.parametrize(
    "one",
    ['["hot"]', "['hot']", "[hot]", "('hot',)", "{hot}", '{"choices": ["hot"]}', '{"hot": 1, "cold": 0}'],
)
def test_a_list_of_one_is_that_class(one):
    assert read([one, "cold"]) == ["hot", "cold"]


@pytest.mark.parametrize(
    "several",
    [
        *(f"hot{separator}cold" for separator in [",", ", ", ";", "|", "/", "#", " + ", " ", "\n"]),
        *("hot|wet", "dry;wet", '["hot", "cold"]', "['hot' 'cold']", 'c("hot", "cold")', "{hot,cold}"),
        *('{"choices": ["hot", "cold"]}', "{'choices': ['hot', 'cold']}", '{"hot": true, "cold": true}'),
    ],
)
def test_several_labels_are_refused_by_row(several):
    with pytest.raises(InputError, match=r"(?s)row 14 has several labels.* A row takes one"):
        read([*TWO, several])


def test_flags_and_listed_classes():
    assert read(["[1, 0]", "[0, 1]", "[0, 0]"]) == ["[1, 0]", "[0, 1]", None]
    with pytest.raises(InputError, match="row 4 has several labels"):
        read(["[1, 0, 0]", "[0, 1, 0]", "[0, 1, 1]"])
    assert read(["[1. 0.]", "[0. 1.]", "[0. 0.]"]) == ["[1. 0.]", "[0. 1.]", None]
    with pytest.raises(InputError, match="row 4 has several labels"):
        read(["[0]", "[1]", "[0, 1]"])
    with pytest.raises(InputError, match="row 14 has several labels"):
        read([*TWO, "hot;cold"], labels={"hot": "hot", "cold": "cold"})
    three = ["hot", "cold", "hot/cold"]
    assert read(three, labels={name: name for name in three}) == three


@pytest.mark.parametrize("slip", ["alram", "alarms", "alam", "alsrm", "alarm.", "al arm"])
def test_a_slip_is_named_with_the_way_to_keep_it(slip):
    labels = ["alarm", "quiet"] * 8 + [slip]
    with pytest.raises(InputError, match=rf"row 18: '{slip}' .* slip for 'alarm' .*\[task.labels\]"):
        read(labels)
    assert read(labels, labels={name: name for name in labels}) == labels


def test_a_stored_task_keeps_the_classes_that_it_was_trained_with():
    task = Task(labels=dict.fromkeys(["NA", "[]", "['hot']"], "word"), unlabelled=[])
    assert labels_of(table_of(["NA", "[]", '["hot"]', ""]), task) == ["NA", "[]", "['hot']", None]
