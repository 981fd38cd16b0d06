"""Text files, a line at a time: CSV in its dialects, and JSON Lines."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fewfed.common.data.cells import (
    MOST_CELL_CHARACTERS,
    MOST_ROW_CHARACTERS,
    TITLE_ROWS,
    cell_too_long,
    is_header,
    likeness,
)
from fewfed.common.errors import InputError

STANDARD_INPUT = "standard input"
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"


def is_pipe(source: str) -> bool:
    """Whether it can be read only once."""
    return source == STANDARD_INPUT or Path(source).is_fifo() or Path(source).is_char_device()


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(f"Unknown encoding {encoding!r}. Use one such as utf-8, cp1252 or utf-16.") from None


def lines_of(path: Path | None, encoding: str) -> Iterator[str]:
    """Of a file, or of standard input."""
    name = path or STANDARD_INPUT
    check_encoding(encoding)
    try:
        with open(path or 0, encoding=encoding, closefd=path is not None) as file:
            for at, line in enumerate(iter(partial(file.readline, MOST_ROW_CHARACTERS + 1), "")):
                if len(line) > MOST_ROW_CHARACTERS:
                    raise InputError(
                        f"{name}, line {at + 1} is longer than {MOST_ROW_CHARACTERS:,} characters. "
                        "Put each row on a line of its own."
                    )
                if "\0" in line:
                    raise UnicodeError
                yield line if at else line.removeprefix("\ufeff")
    except UnicodeError:
        raise InputError(
            f"{name} is not {encoding} text. Save it as UTF-8, or name its encoding, such as cp1252 or "
            "utf-16, with data.encoding in the recipe or --encoding after the command."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from None


def json_records(source: str, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f'{source}, row {number} is not a JSON object. Write one per line: {{"text": "..."}}'
            )
        yield number, record


def delimited_rows(
    source: str, lines: Iterator[str], needed: Sequence[str]
) -> Iterator[tuple[int, list[str]]]:
    """The separator is the one that first splits a line into the most needed columns."""
    csv.field_size_limit(MOST_CELL_CHARACTERS)
    top, splits = [], []
    for at, text in enumerate(islice(lines, TITLE_ROWS)):
        top.append(text)
        for separator in _SEPARATORS:
            cells = next(csv.reader([text[:10_000]], delimiter=separator, skipinitialspace=True), [])
            splits.append((cells, at, separator))
        if any(is_header(cells, needed) for cells, _, _ in splits[-len(_SEPARATORS) :]):
            break
    header, _, separator = max(
        splits, key=lambda each: likeness(each[0], each[1], needed), default=([], 0, ",")
    )
    if len(header) == 1:
        separator = _NO_SEPARATOR  # in a file of one column, commas are text
    reader, line = csv.reader(chain(top, lines), delimiter=separator, strict=True, skipinitialspace=True), 1
    try:
        for cells in reader:
            if separator == "\t" and any(_holds_rows(cell, len(header)) for cell in cells):
                raise InputError(
                    f"{source}, rows {line} to {reader.line_num}: a text's opening quote joins them. "
                    "Remove that quote or, if they are one row, save the file as CSV."
                )
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "limit" in str(error):
            raise cell_too_long(source, line) from None
        raise InputError(
            f"{source}, row {line}: a cell starts with a quote and does not end with one. "
            'Put the whole cell in quotes, and double each quote inside it: "a ""word"" here".'
        ) from None


def _holds_rows(cell: str, width: int) -> bool:
    """Tab-separated files are often written with no quoting, so that a text's own quote opens a cell."""
    return "\n" in cell and cell.count("\t") >= width - 1
