"""A table's numbers and categories as a device stores them."""

import math
from collections.abc import Iterable, Sequence
from functools import cache

from fewfed.common.data.examples import Inputs
from fewfed.common.data.table import Table
from fewfed.common.errors import InputError, listed
from fewfed.common.portable.numbers import BadNumberError, UnreadableError, is_missing, marks_in, values_in
from fewfed.common.portable.values import Channels, stored_numbers, word_key
from fewfed.common.recipe.schema import Task

_FEW = 2  # so many bad cells never make a column unreadable


def channels_of(task: Task) -> Channels:
    return Channels(task.columns, task.categories, task.length, task.scale)


def numbers_in(cells: Sequence[str]) -> list[list[float] | None]:
    """For a look at one column: each cell's values, or None if it is no number. Nothing is refused."""
    marks = {max(marks_in(cells), default=".")}

    @cache
    def read(cell: str) -> list[float] | None:
        try:
            return values_in(cell, marks)
        except BadNumberError:
            return None

    return list(map(read, cells))


def numeric_rows(
    table: Table, task: Task, cells: Sequence[Inputs], rows: Iterable[int], *, storing: bool
) -> tuple[dict[int, Inputs], list[str]]:
    """Those of these rows that have a value, and a sentence on each column's cells that count as missing."""
    rows, words, length = list(rows), channels_of(task).words, task.length or 1
    columns = dict(zip(task.columns, zip(*cells, strict=True), strict=False))
    marks = {name: marks_in(column) for name, column in columns.items() if name not in words}
    beside, empty = set[str]().union(*marks.values()), stored_numbers("", length, ())
    stored, filled, faults = list[list[str]](), set[int](), []
    for name, column in columns.items():
        bad: dict[int, str] = {}
        if name in words:
            stored.append([column[row] for row in rows])
            known = {row for row in rows if word_key(column[row]) in words[name]}
            for row in (row for row in rows if row not in known and not is_missing(column[row])):
                bad[row] = f"{column[row][:40]!r} is none of {listed(task.categories[name])}"
            filled.update(known, bad if storing else ())
        else:
            stored.append([])
            for row in rows:
                try:
                    cell = stored_numbers(column[row], length, marks[name] or beside)
                except UnreadableError as error:
                    cell, bad[row] = empty, str(error)
                except BadNumberError as error:
                    raise InputError(f"{table.where(row, name)}: {error}.") from None
                stored[-1].append(cell)
                filled.update([row] if cell != empty else ())
            if bad and _mostly_unreadable(list(set(column)) if storing else column):
                raise InputError(
                    f"{table.where(min(bad), name)}: {bad[min(bad)]}, and most of that column is "
                    "unreadable. Correct it, list its words in task.categories, or leave the column out."
                )
        if bad:
            first, *more = bad
            others = f" The same goes for {len(more):,} more, in {row_numbers(table, more)}." if more else ""
            fault = f"a cell of {table.where(first, name)}: {bad[first]}, so it counts as missing."
            faults.append(fault + others)
    every = zip(rows, zip(*stored, strict=True), strict=True)
    return {row: inputs for row, inputs in every if row in filled}, faults


def row_numbers(table: Table, rows: Sequence[int]) -> str:
    shown = ", ".join(str(table.numbers[row]) for row in rows[:10])
    return f"row{'s' * (len(rows) > 1)} {shown}{' and others' * (len(rows) > 10)}"


def _mostly_unreadable(cells: Sequence[str]) -> bool:
    read = [values for values in numbers_in(cells) if values is None or not all(map(math.isnan, values))]
    return read.count(None) > max(_FEW, len(read) / 2)
