"""The forms in which files come, and the rows in them that are no examples."""

import gzip
import json
import os
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from fewfed.common.data import cells, table
from fewfed.common.data.batches import batches
from fewfed.common.data.cells import MissingColumnError, cell_text
from fewfed.common.data.inputs import stored_inputs
from fewfed.common.data.table import read_table
from fewfed.common.errors import InputError
from fewfed.common.recipe.schema import Task

RECORDS = [{"text": "Hi", "label": "yes"}, {"text": "Bye", "label": None}]
LINES = "\n".join(map(json.dumps, RECORDS))
READINGS = "21.5,0.3,ok\n80.1,2.5,hot\n20.9,0.2,ok\n"
ROWS = [line.split(",") for line in READINGS.split()]
SENTENCES = "Send my money back now,pay\nWhere is my parcel today,post\nYou charged me twice over,pay\n"


def saved(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return str(path)


def on_a_device(source, *columns):
    read = list(batches(source, Task(inputs=list(columns), labels={"a": "a", "b": "b"}), "utf-8"))
    notes = tuple(note for each, _ in read for note in each.notes)
    return [each.rows[row] for each, rows in read for row in rows], notes


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(RECORDS)),
        ("a.json", "\ufeff\n" + json.dumps(RECORDS, indent=1)),
        ("a.json", LINES),
        ("a.jsonl", json.dumps(RECORDS)),
        ("a.jsonl", LINES.replace("\n", "\n\ufeff")),
        ("a", json.dumps(RECORDS, indent=1)),
        ("a.json.gz", json.dumps(RECORDS)),
        ("a.jsonl.gz", LINES),
        ("a.CSV.gz", "text;label\r\nHi;yes\r\nBye;\r\n"),
    ],
)
def test_json_and_gzip(tmp_path, name, text):
    source, rows = saved(tmp_path / name, text), [["Hi", "yes"], ["Bye", ""]]
    assert read_table(source, []).rows == rows
    assert on_a_device(source, "text") == (rows, ())


def test_a_json_array_may_be_one_very_long_line(tmp_path):
    source = saved(tmp_path / "a.json", json.dumps([{"text": "a" * 900_000}] * 10))
    assert len(read_table(source, ["text"]).rows) == 10


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"text": "a"},\n{"text"', "not valid JSON.*line 2"),
        ("a.json", b'[{"text": "a"}, 3]', "row 2 is not a JSON object"),
        ("a.json", b'{\n"rows": []}', "one object, with the keys 'rows'"),
        ("a.json", b'{"rows": [{"text": "a"}]}', "one object, with the keys 'rows'"),
        ("a.csv", b"text,by,label\na,b,c\ntext,by,class\nb,a,c", "row 3 repeats the header with other names"),
        ("a.csv.gz", b"text\nHi", "not a whole gzip file"),
        ("a.csv.gz", gzip.compress(b"text\nHi")[:-6], "not a whole gzip file"),
        ("a.csv", b"text\nHi\0", "line 2 has a NUL character"),
        ("a.csv", b"text,label\na,b\nlabel,text\nb,a", "row 3 repeats the header.*another order"),
    ],
    ids=range(9),
)
def test_a_broken_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(str(tmp_path / name), ["text"])


def folder_of(path, names):
    for name in names.split():
        saved(path / name, "hello")
    return str(path)


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("Training_Set", "validation"), ("seg_train", "seg_test")]
)
def test_class_folders_under_train_and_test(tmp_path, train, test):
    source = folder_of(tmp_path, f"{train}/cat/1.png {train}/dog/1.png {train}/2.png {test}/dog/3.png")
    rows = [[f"{train}/2.png", ""], [f"{train}/cat/1.png", "cat"], [f"{train}/dog/1.png", "dog"]]
    read = read_table(source, [])
    assert read.rows == rows and f"and not {test!r}" in read.notes[0]
    assert on_a_device(source, "image") == (rows, read.notes)
    assert read_table(source, ["image"], hub_split="test").rows == [[f"{test}/dog/3.png", "dog"]]


def test_training_images_never_stand_in_for_test_images(tmp_path):
    with pytest.raises(InputError, match="has no 'test'"):
        read_table(folder_of(tmp_path, "train/cat/1.png train/dog/1.png"), [], hub_split="test")


@pytest.mark.parametrize(
    "names", ["train/1.png", "bus/1.png train/steam/1.png", "car/1.png test/1.png train/1.png"]
)
def test_a_class_may_be_called_train(tmp_path, names):
    assert read_table(folder_of(tmp_path, names), []).column("label")[-1] == "train"


def test_two_kinds_of_train_are_two_classes(tmp_path):
    assert len(read_table(folder_of(tmp_path, "steam_train/1.png toy_train/1.png"), []).rows) == 2


@pytest.mark.parametrize(
    ("suffix", "strays"), [("png", "notes.txt LICENSE"), ("txt", "logo.png LICENSE.txt")]
)
def test_stray_files_are_no_examples(tmp_path, suffix, strays):
    read = read_table(folder_of(tmp_path, f"a/1.{suffix} b/1.{suffix} README.txt a/readme.txt {strays}"), [])
    assert read.column("label") == ["a", "b"] and "'README.txt'" in read.notes[0]


@pytest.mark.parametrize("needed", [[], ["text", "label"]])
@pytest.mark.parametrize(
    "text",
    [
        SENTENCES,
        "Tell me the price please,\n" + SENTENCES,
        "Thanks,pay\n" + SENTENCES,
        SENTENCES.replace("pay", "target"),
        "Tell me the price please\nWhere is my parcel, then\nSend my money back\n",
        "__label__pay Send my money back\n__label__post Where is my parcel\n",
        READINGS,
        READINGS.replace(",", ";").replace(".", ","),
        "5.1,3.5,0\n4.9,3.0,1\n6.2,2.9,1\n",
        "1.png,cat\n2.png,dog\n3.png,cat\n",
    ],
)
def test_a_file_with_no_header_is_named(tmp_path, text, needed):
    with pytest.raises(MissingColumnError if needed else InputError, match="has no header: row"):
        read_table(saved(tmp_path / "a.csv", text), needed)


def test_a_class_named_as_the_column_of_labels_does_not_make_a_header(tmp_path):
    with pytest.raises(InputError, match="has no header: row 1"):
        read_table(saved(tmp_path / "a.csv", SENTENCES), ["pay"])


@pytest.mark.parametrize(
    ("header", "rows", "needed"),
    [
        ("message,pay", SENTENCES, []),
        ("What did the customer write,team", SENTENCES, ["team"]),
        ("What did the customer write,label", SENTENCES, []),
        ("T1,T2,ok", READINGS, []),
        ("0,1,2", "0,1,2.5\n1,0,2\n0,1,1\n", []),
        ("990,1000,1010,state", "0.1,0.2,0.3,ok\n0.3,0.1,0.2,hot\n", []),
    ],
)
def test_an_odd_header_is_still_one(tmp_path, header, rows, needed):
    assert read_table(saved(tmp_path / "a.csv", f"{header}\n{rows}"), needed).header == header.split(",")


@pytest.mark.parametrize("needed", [[], ["temp", "speed"]])
@pytest.mark.parametrize(
    ("extra", "what"),
    [
        ("°C,mm/s\n", "row 2 is skipped: it is a row of units"),
        ("°C,m/s^2,-\n", "units"),
        ("[m],[s],[class]\n", "units"),
        ("degC,mm/s,string\n", "units"),
        ("-,%,\n---,---,---\n", "units"),
        ("-,-,-\n", "row 2 is skipped: it is a rule"),
        ("==========\n", "a rule"),
        ("```\n", "a rule"),
    ],
)
def test_rows_that_are_not_data_are_skipped_and_named(tmp_path, extra, what, needed):
    source = saved(tmp_path / "a.csv", f"temp,speed,state\n{extra}{READINGS}")
    read = read_table(source, needed)
    assert read.rows == ROWS and what in " ".join(read.notes)
    assert on_a_device(source, "temp", "speed") == (ROWS, read.notes)


@pytest.mark.parametrize(
    "text",
    [
        f"temp,speed,state\nNA,NA,\n{READINGS}",
        f"temp,speed,state\nERR,ERR,hot\n{READINGS}",
        f"temp,speed,state\n-,-,ok\n{READINGS}",
        f"temp,speed,state\nERR,0.2,\n{READINGS}",
        "text,label\nhello,\n007,no\n-,\n:-),-\n",
        "message,team\nhello,\ncall me,post\n",
    ],
)
def test_an_odd_example_is_kept(tmp_path, text):
    read = read_table(saved(tmp_path / "a.csv", text), [])
    assert (read.rows, read.notes) == ([line.split(",") for line in text.splitlines()[1:]], ())


@pytest.mark.parametrize("needed", [[], ["temp", "speed"]])
@pytest.mark.parametrize(
    "top", ["temp,speed,state\n", '\ufeff"temp","speed","state"\n', "Pump {}\n\ntemp,speed,state\n°C,mm/s,\n"]
)
def test_files_joined_with_cat(tmp_path, top, needed):
    source = saved(tmp_path / "a.csv", top.format("A") + READINGS + top.format("B") + READINGS)
    read = read_table(source, needed)
    assert read.rows == ROWS * 2 and "a repeated header" in " ".join(read.notes)
    assert on_a_device(source, "temp", "speed") == (ROWS * 2, read.notes)


def test_a_later_row_of_dashes_keeps_its_place_and_has_no_input(tmp_path):
    read = read_table(saved(tmp_path / "a.csv", "text,by\nHi,me\n-,-\nBye,you\n"), ["text"])
    usable, faults = stored_inputs(read, Task(inputs=["text"], kind="text"))
    assert usable == {0: ("Hi",), 2: ("Bye",)} and "row 3" in faults[0]


def test_rows_shaped_like_a_title_are_kept_in_order(tmp_path):
    source = saved(tmp_path / "a.csv", "May,\ntext,label\na,\nb,\nc,yes\nd,\n")
    assert read_table(source, ["text"]).column("text") == list("abcd")


def test_a_short_row_is_told_from_empty_cells(tmp_path):
    source = saved(tmp_path / "a.csv", "x,y,label\n1,,\n2,3\n4\n")
    assert read_table(source, ["x"]).short_rows(["x", "y"]) == [2]
    [(batch, _)] = batches(source, Task(inputs=["x", "y"], labels={"a": "a", "b": "b"}), "utf-8")
    assert batch.short_rows(["x", "y"]) == [2]


def test_lists_come_as_json(tmp_path):
    records = [{"label": ["café"], "x": [0.5, None]}, {"label": [], "x": [1.0, 2.0]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    for source in (str(tmp_path / "a.parquet"), saved(tmp_path / "a.json", json.dumps(records))):
        assert read_table(source, []).rows == [['["café"]', "[0.5, null]"], ["[]", "[1.0, 2.0]"]]
    assert json.loads(cell_text(np.arange(2000))) == list(range(2000))


def test_work_grows_in_step_with_the_columns(tmp_path, monkeypatch):
    calls, spelling = [], cells.spelling
    for module in (cells, table):
        monkeypatch.setattr(module, "spelling", lambda name: calls.append(name) or spelling(name))

    def work(width):
        names = [f"sensor number {at}" for at in range(width)]
        source = saved(tmp_path / "a.csv", ";".join([*names, "label"]) + "\n" + "1,5;" * width + "a\n")
        calls.clear()
        read = read_table(source, [*names, "label"])
        assert all(read.has(name) and read.column(name) == ["1,5"] for name in read.columns_but(["label"]))
        assert len(on_a_device(source, *names)[0]) == 1
        return len(calls)

    assert work(1000) <= 11 * work(100)


def test_the_label_may_end_a_very_wide_header(tmp_path):
    header = [f"sensor number {at}" for at in range(1000)] + ["label"]
    source = saved(tmp_path / "a.csv", ";".join(header) + "\n" + "100,5 as it reads;" * 1000 + "a\n")
    assert read_table(source, ["label"]).header == header


def test_a_slice_of_a_hub_split_with_a_null_class(monkeypatch):
    import datasets

    features = datasets.Features({"label": datasets.ClassLabel(names=["no", "yes"])})
    rows = {("a/b", None, "train[:2]"): datasets.Dataset.from_dict({"label": [1, None]}, features)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *key, split: rows[*key, split])
    assert read_table("hf:a/b::train[:2]", []).rows == [["yes"], [""]]


def test_a_hub_set_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"pip install .*\[hub\]"):
        read_table("hf:a/b", [])


def test_a_pipe_gives_each_reading_before_the_next_is_written(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    task = Task(inputs=["temp", "speed"], labels={"a": "a", "b": "b"})
    with pipe.open("r+b", buffering=0) as producer:
        producer.write("temp,speed\n°C,mm/s\n21.5,0.3\n".encode())
        first, rows = next(batches(str(pipe), task, "utf-8"))
    assert [first.rows[row] for row in rows] == [["21.5", "0.3"]] and "units" in first.notes[0]


@pytest.mark.parametrize("empty", ["", '""', ","])
def test_empty_rows_between_others_are_counted(tmp_path, empty):
    lines = ["My notes", empty, "text,label", "fig,a", empty, empty, "cat,b", empty, ""]
    read = read_table(source := saved(tmp_path / "a.csv", "\n".join(lines)), ["text"])
    assert read.column("text") == ["fig", "cat"] and read.notes == (f"Left out 2 empty rows of {source}.",)
    assert on_a_device(source, "text")[1] == read.notes
