"""A table's inputs and labels as a model stores them."""

import json
import math
from collections.abc import Iterable, Sequence

from fewfed.common.data.examples import Example, Inputs, inputs_of, is_unlabelled, labels_of
from fewfed.common.data.numbers import numeric_rows, row_numbers
from fewfed.common.data.pictures import BrokenPictureError, is_embedded, stored_picture
from fewfed.common.data.table import Table
from fewfed.common.errors import InputError, listed
from fewfed.common.portable.numbers import BadNumberError, UnreadableError, marks_in
from fewfed.common.portable.values import is_blank, stored_numbers
from fewfed.common.recipe.schema import Task

_GLANCE = 200  # rows


def stored_inputs(
    table: Table, task: Task, rows: Iterable[int] | None = None, *, storing: bool = False
) -> tuple[dict[int, Inputs], list[str]]:
    """The usable ones among these rows, by position, and sentences on the rows and cells that were skipped.

    `storing` is for a device, which takes a file in batches and keeps rows for later runs. A stretch of one
    bad reading then does not condemn its column, and a word that this task lacks still counts as input.
    """
    cells = inputs_of(table, task.columns)
    rows = list(range(len(cells)) if rows is None else rows)
    given = [row for row in rows if not all(map(is_blank, cells[row]))]
    usable, faults = dict[int, Inputs](), []
    if task.kind == "image":
        for row in given:
            [cell] = cells[row]
            try:
                usable[row] = (stored_picture(cell, table.folder),)
            except BrokenPictureError as error:
                name = f"row {table.numbers[row]}" if is_embedded(cell) else repr(cell[:200])
                faults.append(f"{table.source}, {name}: {error}.")
    elif task.kind == "numbers":
        # Any of a short row's cells may be the lost one, and the rest out of place.
        short = sorted(set(table.short_rows(task.columns)).intersection(given))
        usable, faults = numeric_rows(table, task, cells, sorted(set(given) - set(short)), storing=storing)
        faults += _skipped(table, short, "fewer cells than the header")
        given = [*usable, *short]
    elif any(is_embedded(cell) for row in cells[:_GLANCE] for cell in row):
        raise InputError(
            f"{table.source} holds images under {listed(task.columns)}, and the model reads text. "
            'Give inputs = ["image"] and no template.'
        )
    else:
        usable = {row: cells[row] for row in given}
    empty = sorted(set(rows) - set(given))
    return usable, faults + _skipped(table, empty, f"no input under {listed(task.columns)}")


def _skipped(table: Table, rows: Sequence[int], trait: str) -> list[str]:
    count = f"{len(rows):,} row{'s' * (len(rows) > 1)}"
    return [f"{count} of {table.source} with {trait}: {row_numbers(table, rows)}."] if rows else []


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
    unlabelled, (low, high) = is_unlabelled(task), task.range
    cells = ["" if unlabelled(cell) else cell for [cell] in inputs_of(table, [task.label_column])]
    marks, labels = marks_in(cells), list[str | None]()
    for row, cell in enumerate(cells):
        try:
            [value] = json.loads(stored_numbers(cell, 1, marks))
            if value < low or value > high:
                raise BadNumberError(f"{value:g} is outside task.range. Correct it, or widen the range")
        except BadNumberError as error:
            remedy = " Correct it or empty it." if isinstance(error, UnreadableError) else ""
            raise InputError(f"{table.where(row, task.label_column)}: {error}.{remedy}") from None
        labels.append(None if math.isnan(value) else repr(value))
    return labels
