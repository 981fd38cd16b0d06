"""Which columns are inputs."""

import random

import pytest

from fewfed.common.data.roles import describe, label_column
from fewfed.common.data.table import Table
from fewfed.common.errors import InputError

ROWS = 60
CHANCE = random.Random(0)
SHUFFLED = CHANCE.sample(range(ROWS), ROWS)
NOISE = [round(CHANCE.gauss(50, 9), 2) for _ in range(ROWS)]
SENTENCES = [f"the pump made noise number {at} again" for at in range(ROWS)]


def table_of(**columns):
    rows = [list(map(str, row)) for row in zip(*columns.values(), strict=True)]
    return Table("a.csv", list(columns), rows, list(range(2, len(rows) + 2)))


def each(form):
    return [form(at) for at in range(ROWS)]


@pytest.mark.parametrize(
    ("name", "cells", "role"),
    [
        ("a", each(lambda at: f"2025-04-01T00:{at:02}:00+02:00"), "time"),
        ("a", each(lambda at: f"0{at % 3 + 1}.04.2025"), "time"),
        ("a", each(lambda at: f"4/1/25 3:{at:02} PM"), "time"),
        ("a", each(lambda at: f"Tue, {at % 3 + 1} Apr 2025"), "time"),
        ("a", each(lambda at: 20250401 + at % 4), "time"),
        ("a", each(lambda at: 1700000000000 + SHUFFLED[at] ** 2), "time"),
        ("Time (s)", each(lambda at: at % 20 / 50), "time"),
        ("a", each(lambda at: 1000 + 16 * at + at % 3), "identifier"),
        ("a", SHUFFLED, "identifier"),
        ("deviceId", each(lambda at: at % 3), "identifier"),
        ("user", each(lambda at: at % 3), "identifier"),
        ("Invoice no.", each(lambda at: SHUFFLED[at] ** 2), "identifier"),
        ("a", each(lambda at: f"S-{at:04}"), "identifier"),
        ("a", each(lambda at: f"{at % 3 + 1} März 2025"), "time"),
        ("a", each(lambda at: f"2025年3月{at % 28 + 1}日 10:{at:02}"), "time"),
        ("a", each(lambda at: 45000 + at / 24), "identifier"),
        ("a", CHANCE.sample(range(2 * ROWS), ROWS), "identifier"),
        ("a", each(lambda at: CHANCE.randrange(4 * 10**12, 10**13)), "identifier"),
        ("a", each(lambda at: f"{SHUFFLED[at] ** 3:07}"), "identifier"),
        ("sampleid", each(lambda at: SHUFFLED[at] ** 3), "identifier"),
        ("File name", each(lambda at: f"pump take {at} final.wav"), "identifier"),
        ("a", each(lambda at: "ok" if at % 9 else SENTENCES[at]), "note"),
        ("a", each(lambda at: at if at in (3, 9) else ""), "note"),
        ("a", each(lambda at: f'{{"source": "the web", "page": {at}}}'), "note"),
        ("a", each(lambda at: f"{NOISE[at]} °C"), "note"),
        ("message", each(lambda at: ["door open", "all is well"][at % 2]), "category"),
        ("serial_errors", each(lambda at: SHUFFLED[at] % 9), "number"),
        ("a", each(lambda at: SHUFFLED[at] ** 3), "number"),
        ("a", each(lambda at: 7), "constant"),
        ("a", each(lambda at: SENTENCES[at] if at < 3 else ""), "note"),
        ("a", each(lambda at: "NA" if at else "checked by the night shift"), "note"),
        ("a", each(lambda at: ["North Hall Room One", "Pump house two"][at % 2]), "category"),
        ("a", each(lambda at: ["1", "2", "3+"][at % 3]), "category"),
        ("a", each(lambda at: f"Monitor {at % 3}"), "category"),
        ("a", each(lambda at: ["none", "eco"][at % 2]), "category"),
        ("a", each(lambda at: "ERR" if at % 4 == 0 else NOISE[at]), "number"),
        ("a", each(lambda at: 60 + at % 9), "number"),
        ("a", sorted(NOISE), "number"),
        ("a", each(lambda at: 20 + at / 10), "number"),
        ("a", each(lambda at: at % 25), "number"),
        ("response_time", NOISE, "number"),
        ("t", NOISE, "number"),
        ("Id", NOISE, "number"),
        ("uv_index", each(lambda at: SHUFFLED[at] % 9), "number"),
    ],
)
def test_a_role_comes_from_the_values_first(name, cells, role):
    found = describe([table_of(x=NOISE, **{name: cells})], "label")
    assert found.columns[-1].role == role
    assert set(found.task["inputs"]) == ({"x", name} if role in ("number", "category") else {"x"})
    assert bool(found.columns[-1].why) == (name not in found.task["inputs"])
    assert (name in found.task["categories"]) == (role == "category")


def test_real_text_is_preferred_to_numbers_and_a_place_is_not():
    found = describe([table_of(x=NOISE, report=SENTENCES)], "label")
    assert (found.task, found.others) == ({"inputs": ["report"], "kind": "text"}, ["x"])
    found = describe([table_of(x=NOISE, where=each(lambda at: f"Mill Lane {at} North"))], "label")
    assert (found.task["inputs"], found.others) == (["x"], ["where"])
    unspaced = each(lambda at: f"水泵又发出了奇怪的声音{at}")
    assert describe([table_of(x=NOISE, a=unspaced)], "label").task["inputs"] == ["a"]


def test_a_name_settles_a_short_text_and_an_author_stays_out_of_a_long_one():
    short, people = each(lambda at: f"Broken Pump{at}"), each(lambda at: f"Ann B Smith{at}")
    assert describe([table_of(likes=NOISE, title=short)], "label").task["inputs"] == ["title"]
    assert describe([table_of(report=SENTENCES, by=people)], "label").task["inputs"] == ["report"]


def test_a_column_that_only_labelled_rows_have_gives_the_answer_away():
    labels, codes = each(lambda at: ["ok", "bad", "", ""][at % 4]), each(lambda at: [0, 1, "", ""][at % 4])
    assert describe([table_of(x=NOISE, code=codes, label=labels)], "label").task["inputs"] == ["x"]
    outage = each(lambda at: NOISE[at] if labels[at] else "")
    assert describe([table_of(x=outage, label=labels)], "label").task["inputs"] == ["x"]


def test_a_named_column_is_read_and_nothing_to_read_is_explained():
    table = table_of(id=range(ROWS), x=NOISE)
    assert describe([table], "label", named=["id"], choose=False).task["inputs"] == ["id"]
    assert describe([table], "label", named=["id"]).task["inputs"] == ["id", "x"]
    with pytest.raises(InputError, match=r"'id': it is named as an identifier.* --inputs"):
        describe([table_of(id=range(ROWS))], "label")


def test_the_labels_are_the_few_words_with_gaps():
    mode, verdict = each(lambda at: ["eco", "boost"][at % 2]), each(lambda at: ["ok", "bad", "NA"][at % 3])
    assert label_column([table_of(x=NOISE, mode=mode, verdict=verdict)]) == "verdict"
    assert label_column([table_of(x=NOISE, mode=mode, category=verdict)]) == "category"
    with pytest.raises(InputError, match="which of 'category', 'verdict'"):
        label_column([table_of(x=NOISE, category=mode, verdict=verdict)])
    pool, labelled = table_of(x=NOISE, mode=mode), table_of(x=NOISE, mode=mode, verdict=mode)
    assert label_column([pool, labelled]) == "verdict"
