"""The one reader of users' data files. Every cell comes back as text."""

import codecs
import csv
import io
import json
import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from fewfed.common.data.pictures import bytes_of, embedded, is_embedded
from fewfed.common.errors import InputError, listed, suggest
from fewfed.common.recipe.reading import HUB_PREFIX

MOST_CELL_CHARACTERS = 1_000_000
_TITLE_ROWS = 20  # how far down the header may be
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_NOT_IMAGES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".toml", ".xml", ".xmp", ".db", ".ini")

Numbered = Iterable[tuple[int, Sequence[Any]]]


@dataclass(frozen=True)
class Table:
    source: str
    header: list[str]
    rows: list[list[str]]
    numbers: list[int]  # where each row stands in the file, for messages

    @property
    def folder(self) -> Path:
        """What paths in its cells are relative to."""
        return path if (path := Path(self.source)).is_dir() else path.parent

    def has(self, name: str) -> bool:
        return _spelling(name) in map(_spelling, self.header)

    def columns_but(self, names: Sequence[str]) -> list[str]:
        """A column with no name, such as a saved index, is left out too."""
        return [cell for cell in self.header if _spelling(cell) not in ("", *map(_spelling, names))]

    def column(self, name: str) -> list[str]:
        places = [at for at, cell in enumerate(self.header) if _spelling(cell) == _spelling(name)]
        if not places:
            raise _missing_column(self.source, name, self.header)
        if len(places) > 1:
            raise InputError(f"{self.source} has {len(places)} columns named {name!r}. Rename all but one.")
        return [row[places[0]] for row in self.rows]


def read_table(
    source: str, needed: Sequence[str], *, encoding: str = "utf-8", hub_split: str = "train"
) -> Table:
    """Read a file, folder or Hub set that has the `needed` columns, which also identify its header."""
    path = Path(source)
    try:
        if source.startswith(HUB_PREFIX):
            return table_of_records(source, _hub_records(source, hub_split), needed)
        if path.is_dir():
            return table_of_records(source, _folder_records(path, encoding, needed), needed)
        match path.suffix.casefold():
            case ".parquet":
                return table_of_records(source, _parquet_records(path), needed)
            case ".jsonl" | ".ndjson":
                return table_of_records(source, _json_records(path, encoding), needed)
            case ".xlsx":
                return _from_grid(source, _sheet_rows(path), needed)
            case ".csv" | ".tsv" | ".txt" | "":
                return _from_delimited(source, _decode(path, encoding), needed)
        path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror or error}. Check the path.") from None
    raise InputError(f"Cannot read {source}. Save it as .csv, .tsv, .jsonl, .parquet or .xlsx.")


def cell_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:  # an image, as the Hub stores it
        value = value["bytes"] or value["path"] or ""
    if isinstance(value, Image.Image):
        value = bytes_of(value)
    if isinstance(value, bytes):
        return embedded(value)
    return str(value).replace("\r\n", "\n").encode(errors="replace").decode()


def _spelling(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()


def _missing_column(source: str, name: str, header: Sequence[str]) -> InputError:
    hint = suggest(name, header)
    return InputError(
        f"{source} has no column {name!r}; it has {listed(header)}. "
        f"Rename the column, or correct the recipe. {hint if hint.endswith('?') else ''}".strip()
    )


def _decode(path: Path, encoding: str) -> str:
    try:
        text = codecs.decode(path.read_bytes(), encoding)
        if "\0" in text:
            raise UnicodeError
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}. Use one such as utf-8, cp1252 or utf-16.") from None
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding, such as cp1252 or "
            "utf-16, with data.encoding in the recipe or --encoding for predict."
        ) from None
    return text.removeprefix("\ufeff")


def _from_delimited(source: str, text: str, needed: Sequence[str]) -> Table:
    """The separator is the one that first splits a line into the most needed columns."""
    lines = list(islice(io.StringIO(text, newline=None), _TITLE_ROWS))
    splits = [
        (next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []), at, separator)
        for at, line in enumerate(lines)
        for separator in _SEPARATORS
    ]
    header, _, separator = max(
        splits, key=lambda split: _likeness(split[0], split[1], needed), default=([], 0, ",")
    )
    if len(header) == 1:
        separator = _NO_SEPARATOR  # in a file of one column, commas are text
    return _from_grid(source, _delimited_rows(source, text, separator), needed)


def _delimited_rows(source: str, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(MOST_CELL_CHARACTERS)
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=separator, strict=True, skipinitialspace=True
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "limit" in str(error):
            raise _cell_too_long(source, line) from None
        raise InputError(
            f"{source}, row {line}: a cell starts with a quote and does not end with one. "
            'Put the whole cell in quotes, and double each quote inside it: "a ""word"" here".'
        ) from None


def _cell_too_long(source: str, number: int) -> InputError:
    return InputError(
        f"{source}, row {number}: a cell is longer than {MOST_CELL_CHARACTERS:,} characters. "
        "Shorten it, or close its quote."
    )


def _likeness(cells: Sequence[Any], place: int, needed: Sequence[str]) -> tuple[int, int, int]:
    """How much a row looks like the header. A later one may be data that happens to name a column."""
    names = {_spelling(cell_text(cell)) for cell in cells} - {""}
    found = len(names & set(map(_spelling, needed)))
    return found, -place if found else 0, len(names)


def _from_grid(source: str, grid: Numbered, needed: Sequence[str]) -> Table:
    texts = ((number, [cell_text(cell) for cell in cells]) for number, cells in grid)
    filled = [(number, cells) for number, cells in texts if any(cell.strip() for cell in cells)]
    if not filled:
        raise InputError(f"{source} is empty. Give it a header with {listed(needed)}, then the rows.")
    likeness = [_likeness(cells, place, needed) for place, cells in filled[:_TITLE_ROWS]]
    at = likeness.index(max(likeness)) if max(likeness)[0] else 0
    header = [cell.strip() for cell in filled[at][1]]
    while not header[-1]:
        header.pop()
    _require(source, header, needed)
    rows = []
    for number, cells in filled[at + 1 :]:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{source}, row {number}: {len(cells)} cells under a header of {len(header)}. "
                "Put quotes around a text that contains the separator."
            )
        rows.append((cells + [""] * len(header))[: len(header)])
    return Table(source, header, rows, [number for number, _ in filled[at + 1 :]])


def _require(source: str, header: Sequence[str], needed: Sequence[str]) -> None:
    for name in needed:
        if _spelling(name) not in map(_spelling, header):
            raise _missing_column(source, name, header)


def table_of_records(
    source: str, records: Iterable[tuple[int, Mapping[str, Any]]], needed: Sequence[str]
) -> Table:
    numbered = list(records)
    if not numbered:
        raise InputError(f"{source} has no rows. Add some, or check the path.")
    header: dict[str, str] = {}
    respelt = []
    for number, record in numbered:
        cells = {
            header.setdefault(_spelling(str(key)), str(key)): cell_text(value)
            for key, value in record.items()
        }
        if len(cells) < len(record):
            raise InputError(
                f"{source}, row {number}: two of {listed(map(str, record))} are one name. Rename one."
            )
        if any(len(cell) > MOST_CELL_CHARACTERS and not is_embedded(cell) for cell in cells.values()):
            raise _cell_too_long(source, number)
        respelt.append(cells)
    names = list(header.values())
    _require(source, names, needed)
    rows = [[cells.get(name, "") for name in names] for cells in respelt]
    return Table(source, names, rows, [number for number, _ in numbered])


def _json_records(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(io.StringIO(_decode(path, encoding), newline=None), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError:
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f'{path}, row {number} is not a JSON object. Write one per line: {{"text": "..."}}'
            )
        yield number, record


def _parquet_records(path: Path) -> Iterable[tuple[int, dict[str, Any]]]:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            return enumerate(pyarrow.parquet.ParquetFile(file).read().to_pylist(), 1)
    except pyarrow.ArrowException:
        raise InputError(f"{path} is not a whole Parquet file. Save it again, or correct its name.") from None


def _sheet_rows(path: Path) -> Numbered:
    import openpyxl

    try:
        return enumerate(openpyxl.load_workbook(path, data_only=True).worksheets[0].values, 1)
    except (zipfile.BadZipFile, KeyError):
        raise InputError(f"{path} is not an Excel workbook. Save it again as .xlsx or CSV.") from None


def _folder_records(
    folder: Path, encoding: str, needed: Sequence[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """An image or `.txt` file per example. Its subfolder is its label; one directly in `folder` has none."""
    files = [path.relative_to(folder) for path in _files_under(folder)]
    texts = [] if "image" in map(_spelling, needed) else [f for f in files if f.suffix.casefold() == ".txt"]
    images = [file for file in files if file.suffix.casefold() not in _NOT_IMAGES]
    for number, file in enumerate(texts or images, 1):
        name, label = file.as_posix(), file.parts[0] if len(file.parts) > 1 else ""
        cells = {"file": name, "text": _decode(folder / file, encoding)} if texts else {"image": name}
        yield number, {**cells, "label": label}


def _files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, unless they lead back up. Hidden files are left out."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__MACOSX")):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above:
            yield from _files_under(path, above)


def _hub_records(source: str, default_split: str) -> Iterable[tuple[int, dict[str, Any]]]:
    import datasets

    name, config, split, *_ = [*source.removeprefix(HUB_PREFIX).split(":"), "", ""]
    try:
        rows = datasets.load_dataset(name, config or None, split=split or default_split)
    except Exception as error:  # the Hub client has no common base for its errors
        reason = str(error).partition("\n")[0]
        raise InputError(f"Cannot load {source}: {reason}. Check its name and your connection.") from None
    records = rows.to_list()
    for column, feature in rows.features.items():
        if isinstance(feature, datasets.ClassLabel):
            for record in records:
                record[column] = feature.names[record[column]] if record[column] >= 0 else None
    return enumerate(records, 1)
