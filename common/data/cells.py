"""Cells as text, and finding the header in a grid of them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from PIL import Image

from fewfed.common.data.pictures import bytes_of, embedded
from fewfed.common.errors import InputError, listed, suggest

MOST_CELL_CHARACTERS = 1_000_000
MOST_ROW_CHARACTERS = 8_000_000  # in a line of a text file
LABEL_COLUMNS = ("label", "labels", "class", "category", "target", "topic", "sentiment", "intent")
_USUAL_COLUMNS = (*LABEL_COLUMNS, "text", "image")  # which show the header, where no column is asked for
FORMULA_SIGNS = ("=", "+", "-", "@")
TITLE_ROWS = 20  # how far down the header may be

Numbered = Iterable[tuple[int, Sequence[Any]]]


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


def unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it, so that our own CSV reads back."""
    return cell[1:] if cell[:1] == "'" and cell[1:].lstrip().startswith(FORMULA_SIGNS) else cell


def spelling(name: str) -> str:
    return " ".join(unguarded(name).replace("_", " ").split()).casefold()


class MissingColumnError(InputError):
    column: str


def missing_column(source: str, name: str, header: Sequence[str]) -> InputError:
    hint = suggest(name, header)
    error = MissingColumnError(
        f"{source} has no column {name!r}; it has {listed(header)}. "
        f"Rename the column, or correct the recipe. {hint if hint.endswith('?') else ''}".strip()
    )
    error.column = name
    return error


def cell_too_long(source: str, number: int) -> InputError:
    return InputError(
        f"{source}, row {number}: a cell is longer than {MOST_CELL_CHARACTERS:,} characters. "
        "Shorten it, or close its quote."
    )


def require(source: str, header: Sequence[str], needed: Sequence[str]) -> None:
    for name in needed:
        if spelling(name) not in map(spelling, header):
            raise missing_column(source, name, header)


def likeness(cells: Sequence[Any], place: int, needed: Sequence[str]) -> tuple[int, int, int]:
    """How much a row looks like the header. A later one may be data that happens to name a column."""
    names = {spelling(cell_text(cell)) for cell in cells} - {""}
    found = len(names & set(map(spelling, needed or _USUAL_COLUMNS)))
    if not (found or needed):  # then it is the first row that is more than a title
        return 0, -place if len(names) > 1 else -(10**9), len(names)
    return found, -place if found else 0, len(names)


def is_header(cells: Sequence[Any], needed: Sequence[str]) -> bool:
    """No later row could be likelier, so a reader need not wait for one."""
    return 0 < likeness(cells, 0, needed)[0] == len(set(map(spelling, needed)))


def under_header(
    source: str, grid: Numbered, needed: Sequence[str]
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header, and the rows below it that are not empty, each of its length."""
    texts = ((number, [cell_text(cell) for cell in cells]) for number, cells in grid)
    filled, top = ((number, cells) for number, cells in texts if any(cell.strip() for cell in cells)), []
    for row in islice(filled, TITLE_ROWS):
        top.append(row)
        if is_header(row[1], needed):
            break
    if not top:
        raise InputError(
            f"{source} is empty. Give it a header with {listed(needed) or 'its columns'}, then the rows."
        )
    scores = [likeness(cells, place, needed) for place, cells in top]
    at = scores.index(max(scores)) if max(scores)[0] or not needed else 0
    at = at if needed else _guessed(source, top, at)
    header = [cell.strip() for cell in top[at][1]]
    while not header[-1]:
        header.pop()
    require(source, header, needed)

    def fitted(number: int, cells: list[str]) -> tuple[int, list[str]]:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{source}, row {number}: {len(cells)} cells under a header of {len(header)}. "
                "Put quotes around a text that contains the separator."
            )
        return number, (cells + [""] * len(header))[: len(header)]

    return header, (fitted(*row) for row in chain(top[at + 1 :], filled))


def _guessed(source: str, top: Sequence[tuple[int, list[str]]], at: int) -> int:
    """With no column asked for, one usual name in a later row may be a class's, such as "Target"."""
    number, cells = top[at]
    usual = [place for place, cell in enumerate(cells) if spelling(cell) in _USUAL_COLUMNS]
    widths = [sum(bool(cell.strip()) for cell in row) for _, row in top]
    first = next(place for place, width in enumerate(widths) if width >= widths[at])
    if len(usual) != 1 or first == at or widths[at] == 1:
        return at
    if any(row[usual[0] :][:1] == [cells[usual[0]]] for _, row in top[at + 1 :]):
        return first
    raise InputError(
        f"{source}: either row {top[first][0]} or row {number} could be the header. "
        "Delete any title above it, or name a column, as `fewfed init --label` does."
    )
