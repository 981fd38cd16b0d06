"""Text files, a line at a time: CSV in its dialects, and JSON."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fewfed.common.data.cells import MOST_CELL_CHARACTERS, MOST_ROW_CHARACTERS, cell_too_long
from fewfed.common.data.grid import TITLE_ROWS, is_header, likeness
from fewfed.common.errors import InputError, listed

STANDARD_INPUT = "standard input"
_JSON = (".json", ".jsonl", ".ndjson")
TEXT_FORMATS = (*_JSON, ".csv", ".tsv", ".txt", "")
_HOW = "with data.encoding in the recipe or --encoding after the command"
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_WRAPPED = re.compile(r'\{\s*"[^"]*"\s*:\s*(\[\s*\{|\{\s*"0")')  # rows under a key, or pandas' columns


def is_pipe(source: str) -> bool:
    """Whether it can be read only once."""
    return source == STANDARD_INPUT or Path(source).is_fifo() or Path(source).is_char_device()


def format_of(path: Path) -> str:
    """Its suffix, or the one before `.gz`."""
    return Path(path.name.casefold().removesuffix(".gz")).suffix


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(f"Unknown encoding {encoding!r}. Use one such as utf-8, cp1252 or utf-16.") from None


def lines_of(path: Path | None, encoding: str) -> Iterator[str]:
    """Of a file, or of standard input."""
    name = path or STANDARD_INPUT
    check_encoding(encoding)
    most = 2**30 if path and format_of(path) == ".json" else MOST_ROW_CHARACTERS  # an array is often one line
    try:
        with (
            gzip.open(path, "rt", encoding=encoding)
            if path and path.suffix.casefold() == ".gz"
            else open(path or 0, encoding=encoding, closefd=path is not None)
        ) as file:
            for at, line in enumerate(iter(partial(file.readline, most + 1), "")):
                if len(line) > most:
                    raise InputError(
                        f"{name}, line {at + 1} is longer than {most:,} characters. "
                        "Put each row on a line of its own."
                    )
                if "\0" in line:
                    raise InputError(
                        f"{name}, line {at + 1} has a NUL character. Remove it or, if the file is not "
                        f"{encoding} text, name its encoding, such as utf-16, {_HOW}."
                    )
                yield line.removeprefix("\ufeff")  # files joined with `cat` have several
    except UnicodeError:
        raise InputError(
            f"{name} is not {encoding} text. Save it as UTF-8, or name its encoding, such as cp1252 or "
            f"utf-16, {_HOW}."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{name} is not a whole gzip file. Copy it again, or correct its name.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from None


def opened(source: str, encoding: str) -> tuple[Iterator[str], Iterator[tuple[int, dict[str, Any]]] | None]:
    """Its lines and, if it is JSON, the records in them. With no suffix, its first line tells."""
    lines, start = lines_of(None if source == STANDARD_INPUT else Path(source), encoding), []
    for line in lines:
        start.append(line)
        if line.strip():
            break
    lines, first, suffix = chain(start, lines), "".join(start).strip(), format_of(Path(source))
    if suffix in _JSON or (not suffix and re.match(r"\{|\[\s*(\{|$)", first)):
        whole = first == "{" or first.startswith("[") or (suffix == ".json" and _WRAPPED.match(first))
        return lines, _json_records(source, lines, bool(whole))
    return lines, None


def _json_records(source: str, lines: Iterator[str], whole: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    """Of one `whole` array, or of one object a line."""
    remedy = 'Write a list of objects, [{"text": "..."}, ...], or one object per line.'

    def parsed(text: str, fault: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source}{fault} ({error}). {remedy}") from None

    rows = parsed("".join(lines), " is not valid JSON") if whole else lines
    if isinstance(rows, dict):
        raise InputError(f"{source} is one object, with the keys {listed(rows)}. {remedy}")
    for number, row in enumerate(rows, 1):
        if whole or row.strip():
            fault = f", row {number} is not a JSON object"
            if not isinstance(record := row if whole else parsed(row, fault), dict):
                raise InputError(f"{source}{fault}. {remedy}")
            yield number, record


def delimited_rows(
    source: str, lines: Iterator[str], needed: Sequence[str]
) -> Iterator[tuple[int, list[str]]]:
    """The separator is the one that first splits a line into the most needed columns."""
    csv.field_size_limit(MOST_CELL_CHARACTERS)
    top, splits, rows_of = [], [], partial(csv.reader, skipinitialspace=True)
    for at, text in enumerate(islice(lines, TITLE_ROWS)):
        top.append(text)
        for separator in _SEPARATORS:
            cells = next(rows_of([text[:MOST_CELL_CHARACTERS]], delimiter=separator), [])
            splits.append((cells, at, separator))
        if any(is_header(cells, needed) for cells, _, _ in splits[-len(_SEPARATORS) :]):
            break
    header, _, separator = max(
        splits, key=lambda each: likeness(each[0], each[1], needed), default=([], 0, ",")
    )
    if len(header) == 1:
        separator = _NO_SEPARATOR  # in a file of one column, commas are text
    reader, line = rows_of(chain(top, lines), delimiter=separator, strict=True), 1
    try:
        for cells in reader:
            # Tab-separated files are often written with no quoting, so that a text's own quote opens a cell.
            joined = (cell for cell in cells if "\n" in cell and cell.count("\t") >= len(header) - 1)
            if separator == "\t" and any(joined):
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
