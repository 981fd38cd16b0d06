"""The one reader of users' data files. Every cell comes back as text."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fewfed.common.data.cells import (
    MOST_CELL_CHARACTERS,
    TITLE_ROWS,
    Numbered,
    cell_text,
    cell_too_long,
    likeness,
    missing_column,
    require,
    spelling,
    under_header,
)
from fewfed.common.data.lines import STANDARD_INPUT, delimited_rows, is_pipe, json_records, lines_of
from fewfed.common.data.pictures import is_embedded
from fewfed.common.errors import InputError, listed
from fewfed.common.recipe.reading import HUB_PREFIX

_BY_LINE = (".jsonl", ".ndjson", ".csv", ".tsv", ".txt", "")
_NOT_IMAGES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".toml", ".xml", ".xmp", ".db", ".ini")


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
        return spelling(name) in map(spelling, self.header)

    def with_column(self, name: str) -> "Table":
        """With an empty column of that name, if it has none."""
        if self.has(name):
            return self
        return Table(self.source, [*self.header, name], [[*row, ""] for row in self.rows], self.numbers)

    def columns_but(self, names: Sequence[str]) -> list[str]:
        """A column with no name, such as a saved index, is left out too."""
        return [cell for cell in self.header if spelling(cell) not in ("", *map(spelling, names))]

    def column(self, name: str) -> list[str]:
        at = self.place(name)
        return [row[at] for row in self.rows]

    def place(self, name: str) -> int:
        places = [at for at, cell in enumerate(self.header) if spelling(cell) == spelling(name)]
        if not places:
            raise missing_column(self.source, name, self.header)
        if len(places) > 1:
            raise InputError(f"{self.source} has {len(places)} columns named {name!r}. Rename all but one.")
        return places[0]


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
                return table_of_records(source, json_records(source, lines_of(path, encoding)), needed)
            case ".xlsx":
                return _from_grid(source, _sheet_rows(path, needed), needed)
            case ".csv" | ".tsv" | ".txt" | "":
                return _from_grid(source, delimited_rows(source, lines_of(path, encoding), needed), needed)
        path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror or error}. Check the path.") from None
    raise InputError(f"Cannot read {source}. Save it as .csv, .tsv, .jsonl, .parquet or .xlsx.")


def read_records(source: str, needed: Sequence[str], encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Numbered rows, as `read_table` finds them. Text files and standard input are read a line at a time."""
    path, suffix = Path(source), Path(source).suffix.casefold()
    rows: Iterator[tuple[int, list[str]]]
    if not is_pipe(source) and not (suffix in _BY_LINE and path.is_file()):
        table = read_table(source, needed, encoding=encoding)
        header, rows = table.header, zip(table.numbers, table.rows, strict=True)
    else:
        lines, start = lines_of(None if source == STANDARD_INPUT else path, encoding), []
        for line in lines:
            start.append(line)
            if line.strip():
                break
        lines = chain(start, lines)
        if suffix in (".jsonl", ".ndjson") or (not suffix and "".join(start).lstrip().startswith("{")):
            yield from json_records(source, lines)
            return
        header, rows = under_header(source, delimited_rows(source, lines, needed), needed)
    for name in needed:
        Table(source, header, [], []).place(name)  # refuses twins
    names = {spelling(name): name for name in header}  # of twins that nothing needs, the last stands
    keys = [names[spelling(name)] for name in header]
    yield from ((number, dict(zip(keys, row, strict=True))) for number, row in rows)


def _from_grid(source: str, grid: Numbered, needed: Sequence[str]) -> Table:
    header, rows = under_header(source, grid, needed)
    numbered = list(rows)
    return Table(source, header, [row for _, row in numbered], [number for number, _ in numbered])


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
            header.setdefault(spelling(str(key)), str(key)): cell_text(value) for key, value in record.items()
        }
        if len(cells) < len(record):
            raise InputError(
                f"{source}, row {number}: two of {listed(map(str, record))} are one name. Rename one."
            )
        if any(len(cell) > MOST_CELL_CHARACTERS and not is_embedded(cell) for cell in cells.values()):
            raise cell_too_long(source, number)
        respelt.append(cells)
    names = list(header.values())
    require(source, names, needed)
    rows = [[cells.get(name, "") for name in names] for cells in respelt]
    return Table(source, names, rows, [number for number, _ in numbered])


def _parquet_records(path: Path) -> Iterable[tuple[int, dict[str, Any]]]:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            return enumerate(pyarrow.parquet.ParquetFile(file).read().to_pylist(), 1)
    except pyarrow.ArrowException:
        raise InputError(f"{path} is not a whole Parquet file. Save it again, or correct its name.") from None


def _sheet_rows(path: Path, needed: Sequence[str]) -> Numbered:
    """Of the one sheet that has the columns. The rows of a second would be lost without a word."""
    import openpyxl

    try:
        sheets = openpyxl.load_workbook(path, data_only=True).worksheets
    except (zipfile.BadZipFile, KeyError):
        raise InputError(f"{path} is not an Excel workbook. Save it again as .xlsx or CSV.") from None
    matches = [
        max((likeness(row, 0, needed)[0] for row in islice(sheet.values, TITLE_ROWS)), default=0)
        for sheet in sheets
    ]
    best = [sheet for sheet, match in zip(sheets, matches, strict=True) if match == max(matches)]
    if len(best) > 1 and max(matches):
        raise InputError(
            f"{path} has rows on the sheets {listed(sheet.title for sheet in best)}. Put them all on one."
        )
    for row in openpyxl.load_workbook(path)[best[0].title]:
        for cell in row:
            saved = best[0][cell.coordinate]
            if cell.data_type == "f" and (saved.value, saved.data_type) == (None, "n"):
                raise InputError(
                    f"{path}: cell {cell.coordinate} is a formula with no saved value. If it is a text, "
                    "write the rows as CSV. If not, open the file in a spreadsheet and save it."
                )
    return enumerate(best[0].values, 1)


def _folder_records(
    folder: Path, encoding: str, needed: Sequence[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """An image or `.txt` file per example. Its subfolder is its label; one directly in `folder` has none."""
    files = [path.relative_to(folder) for path in files_under(folder)]
    texts = [] if "image" in map(spelling, needed) else [f for f in files if f.suffix.casefold() == ".txt"]
    images = [file for file in files if file.suffix.casefold() not in _NOT_IMAGES]
    for number, file in enumerate(texts or images, 1):
        name, label = file.as_posix(), file.parts[0] if len(file.parts) > 1 else ""
        cells = (
            {"file": name, "text": "".join(lines_of(folder / file, encoding))} if texts else {"image": name}
        )
        yield number, {**cells, "label": label}


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, unless they lead back up. Hidden files and a drive's own folders are left out."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN")):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above:
            yield from files_under(path, above)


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
