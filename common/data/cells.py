"""Cells as text, and columns' names however they were typed."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from fewfed.common.data.pictures import bytes_of, embedded
from fewfed.common.errors import InputError, listed, suggest

MOST_CELL_CHARACTERS = 1_000_000
MOST_ROW_CHARACTERS = 8_000_000  # in a line of a text file
LABEL_COLUMNS = ("label", "labels", "class", "category", "target", "topic", "sentiment", "intent")
TEXT_NAME = re.compile(
    r"(.* )?(text|message|sms|e?mail|tweet|headline|sentence|review|query|question|utterance)|title|body"
)
FORMULA_SIGNS = ("=", "+", "-", "@")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")
NO_VALUE = re.compile(  # as people, spreadsheets, databases, R and Python write it
    r"[-?_.\"\N{EN DASH}\N{EM DASH}]*|\[\]|\\n|#[a-z/0]+[!?]|character\(0\)|[<(](none|blank|empty)[>)]|"
    r"[#<(]?(n[./]?a\.?|n/d|k\.a\.|nan|null|nil|undefined|tb[cd]|(un|not.)labell?ed|no.label|not set)[>)]?",
    re.IGNORECASE,
)


class Absent(str):
    """An empty cell that pads a row shorter than its header."""


def cell_text(value: Any) -> str:
    """A list or an object becomes JSON."""
    if isinstance(value, Absent):
        return value
    text = value if isinstance(value, str) else _as_text(value)
    return text.replace("\r\n", "\n").encode(errors="replace").decode()


def _as_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:  # an image, as the Hub stores it
        value = value["bytes"] or value["path"] or ""
    if isinstance(value, Image.Image):
        value = bytes_of(value)
    if isinstance(value, bytes):
        return embedded(value)
    if isinstance(value, (list, tuple, dict, np.ndarray)):
        return json.dumps(value, ensure_ascii=False, skipkeys=True, default=_plain)
    return str(value)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def csv_text(rows: Iterable[Iterable[str]]) -> str:
    """Which a spreadsheet will not run."""
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return output.getvalue()


def inert(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    risky = cell.lstrip().startswith(FORMULA_SIGNS) and not _NUMBER.fullmatch(cell)
    return ("'" * risky + cell).replace("\r", "\n")


def unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it, so that our own CSV reads back."""
    return cell[1:] if cell[:1] == "'" and cell[1:].lstrip().startswith(FORMULA_SIGNS) else cell


def spelling(name: str) -> str:
    return " ".join(unguarded(name).replace("_", " ").split()).casefold()


class MissingColumnError(InputError):
    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


def missing_column(source: str, name: str, header: Sequence[str]) -> InputError:
    hint = suggest(name, header)
    remedy = f"Rename the column, or correct the recipe. {hint if hint.endswith('?') else ''}".strip()
    return MissingColumnError(f"{source} has no column {name!r}; it has {listed(header)}. {remedy}", name)


def cell_too_long(source: str, number: int) -> InputError:
    return InputError(
        f"{source}, row {number}: a cell is longer than {MOST_CELL_CHARACTERS:,} characters. "
        "Shorten it, or close its quote."
    )


def require(source: str, header: Sequence[str], needed: Sequence[str]) -> None:
    names = set(map(spelling, header))
    for name in needed:
        if spelling(name) not in names:
            raise missing_column(source, name, header)
