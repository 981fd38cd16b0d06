"""The one reader of users' data files. Every cell comes back as text."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from fewfed.common.data.cells import (
    MOST_CELL_CHARACTERS,
    Absent,
    cell_text,
    cell_too_long,
    missing_column,
    require,
    spelling,
)
from fewfed.common.data.folders import FILE, folder_records, recordings_in
from fewfed.common.data.grid import TITLE_ROWS, Numbered, likeness, under_header
from fewfed.common.data.lines import TEXT_FORMATS, delimited_rows, format_of, is_pipe, opened
from fewfed.common.data.pictures import is_embedded
from fewfed.common.errors import InputError, listed
from fewfed.common.recipe.reading import HUB_PREFIX


@dataclass(frozen=True)
class Table:
    source: str
    header: list[str]
    rows: list[list[str]]
    numbers: list[int]  # where each row stands in the file, for messages
    notes: tuple[str, ...] = ()  # sentences on what the reader left out
    files: Sequence[str] = ()  # the one that each row is in, if `source` is a folder of tables

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for at, name in enumerate(self.header):
            places.setdefault(spelling(name), []).append(at)
        return places

    @property
    def folder(self) -> Path:
        """What paths in its cells are relative to."""
        return path if (path := Path(self.source)).is_dir() else path.parent

    def where(self, row: int, column: str | None = None) -> str:
        """For a message."""
        source = self.files[row] if self.files else self.source
        return f"{source}, row {self.numbers[row]}" + ("" if column is None else f", column {column!r}")

    def only(self, rows: Sequence[int]) -> "Table":
        numbers, files = [self.numbers[at] for at in rows], self.files and [self.files[at] for at in rows]
        return replace(self, rows=[self.rows[at] for at in rows], numbers=numbers, files=files)

    def has(self, name: str) -> bool:
        return spelling(name) in self._places

    def with_column(self, name: str) -> "Table":
        """With an empty column of that name, if it has none."""
        if self.has(name):
            return self
        return replace(self, header=[*self.header, name], rows=[[*row, ""] for row in self.rows])

    def columns_but(self, names: Sequence[str]) -> list[str]:
        """A column with no name, such as a saved index, is left out too."""
        unwanted = {"", *map(spelling, names)}
        return [cell for cell in self.header if spelling(cell) not in unwanted]

    def column(self, name: str) -> list[str]:
        at = self.place(name)
        return [row[at] for row in self.rows]

    def short_rows(self, names: Sequence[str]) -> list[int]:
        """The positions of the rows that end before one of these columns."""
        places = list(map(self.place, names))
        return [at for at, row in enumerate(self.rows) if any(isinstance(row[i], Absent) for i in places)]

    def place(self, name: str) -> int:
        places = self._places.get(spelling(name))
        if not places:
            raise missing_column(self.source, name, self.header)
        if len(places) > 1:
            raise InputError(f"{self.source} has {len(places)} columns named {name!r}. Rename all but one.")
        return places[0]


def read_table(
    source: str, needed: Sequence[str], *, encoding: str = "utf-8", hub_split: str = "train"
) -> Table:
    """Read a file, folder or Hub set that has the `needed` columns, which also identify its header.

    `hub_split` is the part to read of a Hub set, or of a folder with `train/` and `test/`.
    """
    path = Path(source)
    try:
        if source.startswith(HUB_PREFIX):
            return table_of_records(source, _hub_records(source, hub_split), needed)
        if path.is_dir():
            if recordings := recordings_in(path, needed, hub_split):
                return _of_recordings(source, *recordings, needed, encoding)
            in_folder, notes = folder_records(path, encoding, needed, hub_split)
            return replace(table_of_records(source, in_folder, needed), notes=tuple(notes))
        if path.suffix.casefold() == ".parquet":
            return table_of_records(source, _parquet_records(path), needed)
        if path.suffix.casefold() == ".xlsx":
            return _from_grid(source, _sheet_rows(path, needed), needed)
        if format_of(path) in TEXT_FORMATS:
            lines, records = opened(source, encoding)
            if records is not None:
                return table_of_records(source, records, needed)
            return _from_grid(source, delimited_rows(source, lines, needed), needed)
        path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror or error}. Check the path.") from None
    raise InputError(f"Cannot read {source}. Save it as .csv, .tsv, .json, .jsonl, .parquet or .xlsx.")


def read_records(
    source: str, needed: Sequence[str], encoding: str, notes: list[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Numbered rows, as `read_table` finds them. Text files and standard input are read a line at a time.

    `notes` grows as rows are left out.
    """
    path, piped = Path(source), is_pipe(source)
    if piped or (format_of(path) in TEXT_FORMATS and path.is_file()):
        lines, records = opened(source, encoding)
        if records is not None:
            yield from records
            return
        grid = delimited_rows(source, lines, needed)
        header, rows = under_header(source, grid, needed, notes, wait=not piped)
    else:
        table = read_table(source, needed, encoding=encoding)
        header, rows = table.header, zip(table.numbers, table.rows, strict=True)
        notes.extend(table.notes)
    empty = Table(source, header, [], [])
    for name in needed:
        empty.place(name)  # refuses two columns of that name
    names = {spelling(name): name for name in header}  # of other repeated names, the last stands
    keys = [names[spelling(name)] for name in header]
    yield from ((number, dict(zip(keys, row, strict=True))) for number, row in rows)


def _of_recordings(
    source: str, labels: Mapping[str, str], notes: list[str], needed: Sequence[str], encoding: str
) -> Table:
    """The files one after another. Each row names its file, and has its folder's label or its own."""
    records, files = list[tuple[int, dict[str, str]]](), list[str]()
    for name, label in labels.items():
        table = read_table(str(Path(source, name)), [], encoding=encoding)
        added = {FILE: name} | ({"label": label} if label else {})
        added = {key: cell for key, cell in added.items() if not table.has(key)}
        rows = (added | dict(zip(table.header, row, strict=True)) for row in table.rows)
        records += zip(table.numbers, rows, strict=True)
        files += [table.source] * len(table.rows)
        notes += table.notes
    return replace(table_of_records(source, records, needed), notes=tuple(notes), files=files)


def _from_grid(source: str, grid: Numbered, needed: Sequence[str]) -> Table:
    notes: list[str] = []
    header, rows = under_header(source, grid, needed, notes)
    numbered = list(rows)
    return Table(source, header, [row for _, row in numbered], [at for at, _ in numbered], tuple(notes))


def table_of_records(
    source: str, records: Iterable[tuple[int, Mapping[str, Any]]], needed: Sequence[str]
) -> Table:
    numbered = list(records)
    if not numbered:
        raise InputError(f"{source} has no rows. Add some, or check the path.")
    header: dict[str, str] = {}
    respelt, spelt = [], cache(spelling)
    for number, record in numbered:
        cells = {
            header.setdefault(spelt(str(key)), str(key)): cell_text(value) for key, value in record.items()
        }
        if len(cells) < len(record):
            raise InputError(f"{source}, row {number}: two of {listed(record)} are one name. Rename one.")
        if any(len(cell) > MOST_CELL_CHARACTERS and not is_embedded(cell) for cell in cells.values()):
            raise cell_too_long(source, number)
        respelt.append(cells)
    names = list(header.values())
    require(source, names, needed)
    rows = [[cells.get(name, "") for name in names] for cells in respelt]
    return Table(source, names, rows, [number for number, _ in numbered])


def _parquet_records(path: Path) -> Iterable[tuple[int, dict[str, Any]]]:
    try:
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise InputError(f"A light device cannot read Parquet. Save {path} as CSV or JSON Lines.") from None

    try:
        with path.open("rb") as file:
            return enumerate(pyarrow.parquet.ParquetFile(file).read().to_pylist(), 1)
    except pyarrow.ArrowException:
        raise InputError(f"{path} is not a whole Parquet file. Save it again, or correct its name.") from None


def _sheet_rows(path: Path, needed: Sequence[str]) -> Numbered:
    """Of the one sheet that has the columns. The rows of a second would be lost without a word."""
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, data_only=True)
    except (zipfile.BadZipFile, KeyError):
        raise InputError(f"{path} is not an Excel workbook. Save it again as .xlsx or CSV.") from None
    matches = {
        each.title: max((likeness(row, 0, needed)[0] for row in islice(each.values, TITLE_ROWS)), default=0)
        for each in book.worksheets
    }
    best = [title for title, match in matches.items() if match == max(matches.values())]
    if len(best) > 1 and matches[best[0]]:
        raise InputError(f"{path} has rows on the sheets {listed(best)}. Put them all on one.")
    sheet = book[best[0]]
    for row in openpyxl.load_workbook(path)[sheet.title]:
        for cell in row:
            saved = sheet[cell.coordinate]
            if cell.data_type == "f" and (saved.value, saved.data_type) == (None, "n"):
                raise InputError(
                    f"{path}: cell {cell.coordinate} is a formula with no saved value. If it is a text, "
                    "write the rows as CSV. If not, open the file in a spreadsheet and save it."
                )
    return enumerate(sheet.values, 1)


def _hub_records(source: str, default_split: str) -> Iterable[tuple[int, dict[str, Any]]]:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f'{source} needs the package datasets. In fewfed\'s folder, run: pip install ".[hub]"'
        ) from None
    name, config, split, *_ = [*source.removeprefix(HUB_PREFIX).split(":", 2), "", ""]
    try:
        rows = datasets.load_dataset(name, config or None, split=split or default_split)
    except Exception as error:  # the Hub client has no common base for its errors
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"Cannot load {source}: {reason}. Check your connection, and that it is written as "
            f"{HUB_PREFIX}owner/name:config:split. The config may be empty."
        ) from None
    records = rows.to_list()
    for column, feature in rows.features.items():
        if isinstance(feature, datasets.ClassLabel):
            for record in records:
                at = record[column]
                record[column] = None if at is None or at < 0 else feature.names[at]
    return enumerate(records, 1)
