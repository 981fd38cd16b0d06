"""What kind of input a table's cells are, and those cells as a model stores them."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from fewfed.common.data.examples import Example, Inputs, inputs_of, labels_of
from fewfed.common.data.numbers import (
    MOST_VALUES,
    BadNumberError,
    has_decimal_commas,
    stored_numbers,
    values_in,
)
from fewfed.common.data.pictures import SUFFIXES, BrokenPictureError, is_embedded, stored_picture
from fewfed.common.data.table import Table
from fewfed.common.errors import InputError, listed
from fewfed.common.recipe.schema import Kind, Task

_GLANCE = 200  # rows


def kind_of(table: Table, columns: Sequence[str]) -> Kind:
    def mostly_pictures(column: str) -> bool:
        cells = [cell.strip() for cell in table.column(column)[:_GLANCE] if cell.strip()]
        pictures = sum(is_embedded(cell) or cell[-5:].casefold().endswith(SUFFIXES) for cell in cells)
        return 2 * pictures > len(cells)

    def numeric(column: str) -> bool:
        cells = [cell.strip() for cell in table.column(column)[:_GLANCE]]
        commas = bool(has_decimal_commas(cells))
        try:
            values = [value for cell in cells for value in values_in(cell, commas)]
        except BadNumberError:
            return False
        return not all(map(math.isnan, values))

    return (
        "image" if any(map(mostly_pictures, columns)) else "numbers" if all(map(numeric, columns)) else "text"
    )


def length_of(table: Table, columns: Sequence[str]) -> int:
    """The commonest number of values in a cell."""
    lengths: Counter[int] = Counter()
    for cell in (cell for row in inputs_of(table, columns)[:_GLANCE] for cell in row if cell):
        with suppress(BadNumberError):  # it is reported with its row
            lengths[len(values_in(cell, bool(has_decimal_commas([cell]))))] += 1
    length = max(lengths, key=lengths.__getitem__, default=1)
    if length * len(columns) > MOST_VALUES:
        raise InputError(
            f"{table.source} has over {MOST_VALUES:,} values in a row. Cut the series into windows."
        )
    return length


def stored_inputs(
    table: Table, task: Task, rows: Iterable[int] | None = None
) -> tuple[dict[int, Inputs], list[str]]:
    """The usable ones among these rows, by position, and a sentence on each of the others."""
    cells = inputs_of(table, task.columns)
    rows = range(len(cells)) if rows is None else rows
    if task.kind == "numbers":
        return _stored_numbers(table, task, cells, rows), []
    if task.kind != "image":
        if any(is_embedded(cell) for row in cells[:_GLANCE] for cell in row):
            raise InputError(
                f"{table.source} holds images under {listed(task.columns)}, and the model reads text. "
                'Give inputs = ["image"] and no template.'
            )
        return {row: cells[row] for row in rows}, []
    usable: dict[int, Inputs] = {}
    faults = []
    for row in rows:
        [cell] = cells[row]
        try:
            usable[row] = (stored_picture(cell, table.folder),)
        except BrokenPictureError as error:
            name = f"row {table.numbers[row]}" if is_embedded(cell) or not cell else repr(cell[:200])
            faults.append(f"{table.source}, {name}: {error}.")
    return usable, faults


def stored_labels(table: Table, task: Task, *, keep_unknown: bool = False) -> list[str | None]:
    table = table.with_column(task.label_column)
    return _numeric_labels(table, task) if task.range else labels_of(table, task, keep_unknown=keep_unknown)


def stored_examples(
    table: Table, task: Task, rows: Iterable[int] | None = None, *, keep_unknown: bool = False
) -> tuple[dict[int, Example], list[str]]:
    """As `stored_inputs`, with labels if the table has them. Every row's label is checked."""
    labels = stored_labels(table, task, keep_unknown=keep_unknown)
    usable, faults = stored_inputs(table, task, rows)
    return {row: Example(inputs, labels[row]) for row, inputs in usable.items()}, faults


def _numeric_labels(table: Table, task: Task) -> list[str | None]:
    cells, (low, high) = [cell for [cell] in inputs_of(table, [task.label_column])], task.range
    commas, labels = has_decimal_commas(cells), list[str | None]()
    for number, cell in zip(table.numbers, cells, strict=True):
        try:
            [value] = json.loads(stored_numbers(cell, 1, commas))
            if value < low or value > high:
                raise BadNumberError(f"{value:g} is outside task.range. Correct it, or widen the range")
        except BadNumberError as error:
            raise InputError(
                f"{table.source}, row {number}, column {task.label_column!r}: {error}."
            ) from None
        labels.append(None if math.isnan(value) else repr(value))
    return labels


def _stored_numbers(table: Table, task: Task, cells: list[Inputs], rows: Iterable[int]) -> dict[int, Inputs]:
    columns, commas = task.columns, [has_decimal_commas(column) for column in zip(*cells, strict=True)]

    def stored(row: int, at: int) -> str:
        try:
            return stored_numbers(cells[row][at], task.length or 1, commas[at])
        except BadNumberError as error:
            raise InputError(
                f"{table.source}, row {table.numbers[row]}, column {columns[at]!r}: {error}."
            ) from None

    return {row: tuple(stored(row, at) for at in range(len(columns))) for row in rows}
