"""In a grid of cells, which row is the header and which rows are examples."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise, starmap, tee
from operator import eq
from statistics import fmean
from typing import Any

from fewfed.common.data.cells import (
    LABEL_COLUMNS,
    NO_VALUE,
    TEXT_NAME,
    Absent,
    MissingColumnError,
    cell_text,
    require,
    spelling,
)
from fewfed.common.errors import InputError, listed

TITLE_ROWS = 20  # how far down the header may be
_USUAL_COLUMNS = (*LABEL_COLUMNS, "text", "image")  # which show the header, where no column is asked for
_SENTENCE_WORDS = 4
_MOST_NOTES = 10
_NUMERIC = re.compile(r"\W*\d[\W\deETZ]*")  # a number, a time or a series, in any notation
_RULE = re.compile(r":?[-=_*\N{EN DASH}\N{EM DASH}]+:?")
_FENCE = "```"  # which closes a table copied from Markdown

Numbered = Iterable[tuple[int, Sequence[Any]]]
Row = tuple[int, list[str]]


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
    source: str, grid: Numbered, needed: Sequence[str], notes: list[str], *, wait: bool = True
) -> tuple[list[str], Iterator[Row]]:
    """The header, and the examples below it, each of its length. `notes` grows as rows are left out.

    Without `wait`, a row that has all the needed columns is the header, whatever may follow it.
    """
    texts, ahead = tee((number, [cell_text(cell) for cell in cells]) for number, cells in grid)
    filled, top = (row for row in ahead if _filled(row[1])), []
    for row in islice(filled, TITLE_ROWS):
        top.append(row)
        if is_header(row[1], needed):
            break
    if not top:
        raise InputError(
            f"{source} is empty. Give it a header with {listed(needed) or 'its columns'}, then the rows."
        )
    scores = [likeness(cells, place, needed) for place, cells in top]
    at = scores.index(max(scores)) if max(scores)[0] or not needed else _past_titles(top)
    at = at if needed else _guessed(source, top, at)
    top.extend(islice(filled, TITLE_ROWS if wait else 0))
    _refuse_an_example(source, top[at], [cells for _, cells in top[at + 1 :]], needed)
    header = [cell.strip() for cell in top[at][1]]
    while not header[-1]:
        header.pop()
    require(source, header, needed)

    def fitted(number: int, cells: list[str]) -> Row:
        if _filled(cells[len(header) :]):
            raise InputError(
                f"{source}, row {number}: {len(cells)} cells under a header of {len(header)}. "
                "Put quotes around a text that contains the separator."
            )
        return number, cells[: len(header)] + [Absent()] * (len(header) - len(cells))

    titles, below = [cells for _, cells in top[:at]], (row for row in texts if row[0] > top[at][0])
    return header, starmap(fitted, _examples(source, header, titles, below, notes))


def _filled(cells: Sequence[str]) -> list[str]:
    return list(filter(None, map(str.strip, cells)))


def _past_titles(top: Sequence[Row]) -> int:
    """The first row that is as long as most are."""
    lengths = [len(cells) for _, cells in top]
    usual = max(lengths, key=lengths.count)
    return next(at for at, length in enumerate(lengths) if length >= usual)


def _guessed(source: str, top: Sequence[Row], at: int) -> int:
    """With no column asked for, one usual name in a later row may be a class's, such as "Target"."""
    number, cells = top[at]
    usual = [place for place, cell in enumerate(cells) if spelling(cell) in _USUAL_COLUMNS]
    widths = [len(_filled(row)) for _, row in top]
    first = next(place for place, width in enumerate(widths) if width >= widths[at])
    if len(usual) != 1 or first == at or widths[at] == 1:
        return at
    if any(row[usual[0] :][:1] == [cells[usual[0]]] for _, row in top[at + 1 :]):
        return first
    raise InputError(
        f"{source}: either row {top[first][0]} or row {number} could be the header. "
        "Delete any title above it, or name a column, as `fewfed init --label` does."
    )


def _refuse_an_example(source: str, first: Row, below: Sequence[list[str]], needed: Sequence[str]) -> None:
    """The would-be header is an example if some of its cells look like data, and none like a name."""
    number, cells = first[0], [cell.strip() for cell in first[1]]
    asked, spelt = set(map(spelling, needed)), list(map(spelling, cells))
    below = [row for row in below if list(map(spelling, row)) != spelt]
    columns = [_filled([row[at] for row in below if at < len(row)]) for at in range(len(cells))]
    recurs = any(cell in column for cell, column in zip(cells, columns, strict=True))
    for cell, name, column in zip(cells, spelt, columns, strict=True):
        named = name in asked or name in _USUAL_COLUMNS or TEXT_NAME.fullmatch(name)
        if cell not in column and (named or (cell and column and _stands_out(cell, column, recurs))):
            return
    numbers = [cell for cell in cells if _NUMERIC.fullmatch(cell)]
    # Columns may be named 0, 1, 2, or by year or wavelength, and those rise.
    rising = all(a < b for a, b in pairwise((len(each.partition(".")[0]), each) for each in numbers))
    axis = rising and len(numbers) > (2 if all(map(str.isdigit, numbers)) else 7)
    if axis and len(numbers) == len(_filled(cells)):
        return
    sentence = any(len(cell.split()) >= _SENTENCE_WORDS for cell in cells)
    # A column may be named after one of its classes, as `spam` is.
    if not (sentence or (numbers and not axis) or (recurs and asked.isdisjoint(spelt))):
        return
    message = f"{source} has no header: row {number} ({listed(_filled(cells), 3)}) looks like an example. "
    if cells[0].startswith("__label__"):
        message += "It is in fastText's format: save it as CSV, with the columns 'text' and 'label'."
    else:
        message += f"Add a first row that names the columns, such as {listed(needed or ['text', 'label'])}."
    if not needed and len(cells) > 1:
        message += " If it does have a header, name its column of labels with --label."
    missing = next((name for name in needed if spelling(name) not in spelt), None)
    raise MissingColumnError(message, missing) if missing else InputError(message)


def _stands_out(cell: str, column: Sequence[str], doubted: bool) -> bool:
    """As a name does above numbers, or one word above codes or sentences. A text may be one word, too."""
    traits = [_NUMERIC.fullmatch]
    if " " not in cell:
        traits.append(re.compile(r"^\S*\d\S*$" if doubted else r"[\d ]").search)
    return any(not has(cell) and fmean(bool(has(each)) for each in column) > 0.5 for has in traits)


def _examples(
    source: str, header: list[str], titles: Sequence[list[str]], rows: Iterator[Row], notes: list[str]
) -> Iterator[Row]:
    """Files joined with `cat` repeat their titles, header and units. Only a doubtful row is held back."""

    def skip(number: int, what: str) -> None:
        if len(notes) <= _MOST_NOTES:
            more = " Later such rows are not named." * (len(notes) == _MOST_NOTES)
            notes.append(f"{source}, row {number} is skipped: it is {what}.{more}")

    names = [name for name in map(spelling, header) if name]
    known = set() if all(map(_NUMERIC.fullmatch, names)) else set(names)  # a row may well be 0, 1, 2
    title_shapes = {(len(cells), len(_filled(cells))) for cells in titles}
    held: deque[Row] = deque()  # titles, if a header follows
    units: Row | None = None  # if numbers follow
    at_top, empty, between = True, 0, 0  # empty rows at the end are not worth a note
    for number, cells in rows:
        if not (filled := _filled(cells)):
            empty += 1
            continue
        between = empty
        ruled = len(header) > 1 and (len(filled) > 1 or len(cells) == 1)  # else "-" may be a text
        if ruled and set(filled) == {"-"} and not (at_top or units):  # no readings, and `predict` keeps it
            cells = [""] * len(cells)
        elif filled == [_FENCE] or (ruled and all(map(_RULE.fullmatch, filled))):
            skip(number, "a rule")
            continue
        if units and _are_units(units[1], cells):
            skip(units[0], "a row of units")
        elif units:
            yield units
        units = None
        again = list(map(spelling, filled)) if spelling(filled[0]) in known else []
        if again and (set(again) == known or sum(map(eq, again, names)) > max(1, len(names) / 2)):
            if again != names:
                raise InputError(
                    f"{source}, row {number} repeats the header with other names, or in another order. "
                    "Give the rows below it the first header's columns, or keep them in a file of their own."
                )
            while held:
                skip(held.popleft()[0], "a title")
            skip(number, "a repeated header")
            at_top = True
            continue
        if at_top and _could_be_units(header, cells):
            units = number, cells
        else:
            held.append((number, cells))
            while len(held) > (len(titles) if (len(cells), len(filled)) in title_shapes else 0):
                yield held.popleft()
        at_top = False
    if between:
        notes.append(f"Left out {between:,} empty row{'s' * (between > 1)} of {source}.")
    yield from [units] if units else held


def _could_be_units(header: Sequence[str], cells: Sequence[str]) -> bool:
    """Short words. Those under a lone text and its label are an example, unless they are in brackets."""
    words = [(name, cell.strip()) for name, cell in zip(header, cells, strict=False)]
    return all(
        len(word) <= 26
        and not _NUMERIC.fullmatch(word)
        and (len(header) > 2 or word[0] in "[(" or spelling(name) not in _USUAL_COLUMNS)
        for name, word in words
        if not NO_VALUE.fullmatch(word)
    )


def _are_units(cells: Sequence[str], below: Sequence[str]) -> bool:
    """Words above numbers. Beside just one, a word above a word is a label or a text, unless in brackets."""
    pairs = zip(map(str.strip, cells), map(str.strip, below), strict=False)
    worded = [(cell, under) for cell, under in pairs if not NO_VALUE.fullmatch(cell)]
    units = {cell for cell, under in worded if _NUMERIC.fullmatch(under)}
    others = (cell for cell, under in worded if cell not in units and cell[0] not in "[(" and under)
    return len(units) > 1 or (len(units) == 1 and not any(others))
