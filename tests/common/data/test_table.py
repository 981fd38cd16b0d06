import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from fewfed.common.data.examples import Example, classes_in, inputs_of, labels_of
from fewfed.common.data.table import read_table
from fewfed.common.errors import InputError
from fewfed.common.recipe.schema import Task

TASK = Task(inputs="text", labels={"yes": "yes", "no": "no"})
EXPECTED = [Example(("Hi, you",), "yes"), Example(("NA",)), Example(("007",), "no")]
RECORDS = [{"text": "Hi, you", "label": "yes"}, {"text": "NA", "label": None}, {"text": "007", "label": "no"}]


def read(path, **options):
    table = read_table(str(path), ["text", "label"], **options)
    return list(map(Example, inputs_of(table, ["text"]), labels_of(table, TASK)))


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Hi, you",yes\nNA,\n007,no\n',
        "text;label\nHi, you;yes\nNA;\n007;no",
        "text;label\nHi,\xa0you;yes\nNA;\n007\xa0;no",
        "text\tlabel\nHi, you\tyes\nNA\t\n007\tno\n",
        '\ufefftext,label\r\n"Hi, you",yes\r\nNA,\r\n007,no\r\n',
        'text,label\r"Hi, you",yes\rNA,\r007,no\r',
        'Texts, labelled in May\n\ntext,label\n"Hi, you",yes\n,\n\nNA\n007,no\n,\n',
        'sep=;\n Text ; LABEL ;\n"Hi, you"; Yes ;\nNA; ;\n007;NO;\n',
        'label, id, text\nyes, 1, "Hi, you"\n, 2, NA\nno, 3, 007\n',
    ],
)
def test_delimited_files_as_people_save_them(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert read(tmp_path / "a.csv") == EXPECTED


def test_other_formats(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, RECORDS)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    for row in [["A title"], [], ["text", "label"], *(list(record.values()) for record in RECORDS)]:
        book.active.append(row)
    book.save(tmp_path / "a.XLSX")
    for name in ["a.jsonl", "a.parquet", "a.XLSX"]:
        assert read(tmp_path / name) == EXPECTED


def test_a_folder_per_class(tmp_path):
    for name, text in {"yes/1.txt": "Hi, you", "loose.txt": "NA", "no/2.txt": "007\n"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert set(read(tmp_path)) == set(EXPECTED)


def test_hub_class_numbers_become_names(monkeypatch):
    import datasets

    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    )
    rows = datasets.Dataset.from_dict({"text": ["Hi, you", "NA", "007"], "label": [1, -1, 0]}, features)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *key, split: {("a/b", "c", "dev"): rows}[*key, split]
    )
    assert read("hf:a/b:c:dev") == EXPECTED


def test_commas_in_a_file_of_one_column_are_text(tmp_path):
    (tmp_path / "a.csv").write_text('text\nHi, you; me\n"two\nlines"\n')
    assert read_table(str(tmp_path / "a.csv"), ["text"]).rows == [["Hi, you; me"], ["two\nlines"]]


def test_another_encoding_is_a_setting_that_the_error_names(tmp_path):
    (tmp_path / "a.csv").write_bytes("text,label\ncafé,yes\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"data\.encoding"):
        read(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv", encoding="cp1252") == [Example(("café",), "yes")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "txt,label\na,yes", "no column 'text'.*Did you mean 'txt'"),
        ("a.csv", "text,label\na,yes\nb, c,no", "row 3: 3 cells"),
        ("a.csv", 'text,label\n"open,yes\nb,no', "row 2: a cell starts with a quote"),
        ("a.csv", "text,Text,label\na,b,no", "2 columns named"),
        ("a.csv", "text,label\na,yess", "row 2: unknown label 'yess'. Did you mean 'yes'"),
        pytest.param("a.csv", f"text,label\n{'a' * 1_000_001},yes", "longer than", id="long"),
        ("a.jsonl", '{"text": "a", "label": "no"}\n[1]', "row 2 is not a JSON object"),
        ("a.parquet", "text", "not a whole Parquet"),
        ("a.xlsx", "text", "not an Excel"),
        ("a.doc", "text", "Save it as"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_spellings_of_one_label_are_one_class():
    assert classes_in(["1.0", "1", " 2", "", "Spam", "spam", "spam ", "1.5"]) == ["1", "1.5", "2", "spam"]


def test_a_row_that_names_a_column_is_not_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("text\ncall me\ntext, please\n")
    assert read_table(str(tmp_path / "a.csv"), ["text"]).rows == [["call me"], ["text, please"]]


def test_linked_folders_are_read_once(tmp_path):
    for folder in ("elsewhere", "texts"):
        (tmp_path / folder).mkdir()
    (tmp_path / "elsewhere" / "a.txt").write_text("hello")
    (tmp_path / "texts" / "yes").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "texts" / "loop").symlink_to(tmp_path / "texts")
    assert read(tmp_path / "texts") == [Example(("hello",), "yes")]


def test_a_workbook_is_read_from_the_one_sheet_that_has_the_columns(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for title, wanted in {"May": None, "June": "on the sheets 'May', 'June'"}.items():
        sheet = book.create_sheet(title)
        sheet.append(["text", "label"]), sheet.append(["Hi", "yes"])
        book.save(tmp_path / "a.xlsx")
        if wanted is None:
            assert read(tmp_path / "a.xlsx") == [Example(("Hi",), "yes")]
    with pytest.raises(InputError, match=wanted):
        read(tmp_path / "a.xlsx")


def test_an_endless_line_is_refused_before_it_is_read(tmp_path):
    (tmp_path / "a.jsonl").write_text("[" + '{"text": "a"},' * 10**6)
    with pytest.raises(InputError, match="line 1 is longer than 8,000,000"):
        read(tmp_path / "a.jsonl")


def test_rows_are_not_lost_to_a_stray_quote_or_a_formula(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"Hi\tyes\nyou\tno\n5"\tno\n')
    with pytest.raises(InputError, match="rows 2 to 4: a text's opening quote"):
        read(tmp_path / "a.tsv")
    book = openpyxl.Workbook()
    book.active.append(["text", "label"]), book.active.append(["=) nice one"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="cell A2 is a formula"):
        read(tmp_path / "a.xlsx")
