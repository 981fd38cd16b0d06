"""The one place where a table of readings becomes a table of series.

Windows that are stored or scored never overlap. So no reading lies on both sides of a fold, or of the
labels kept back for publishing, wherever its window goes.
"""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fewfed.common.data.cells import cell_text, require, spelling
from fewfed.common.data.examples import END, START, inputs_of
from fewfed.common.data.readings import Readings, labelled_by, measured, naming, parted, values_of
from fewfed.common.data.table import Table, read_table, table_of_records
from fewfed.common.data.times import time_cells
from fewfed.common.errors import InputError
from fewfed.common.recipe.schema import Task, Window

log = logging.getLogger(__name__)
Record = Mapping[str, Any]
_MOST_WAITING = 20_000  # readings, over all of a feed's unfinished recordings


class NoWindowError(InputError):
    """Too few readings lie together."""


def read_for(
    task: Task,
    source: str,
    encoding: str,
    *,
    labelled: bool = False,
    split: str = "train",
    overlap: bool = False,
) -> Table:
    """A file's rows as the task's model reads them. `overlap` is for predicting."""
    needed = [*task.columns, *[task.label_column] * labelled]
    table = read_table(source, needed, encoding=encoding, hub_split=split)
    return windowed([table], task, overlap=overlap)[0]


def windowed(
    tables: Sequence[Table], task: Task, *, overlap: bool = False, by: str | None = None
) -> list[Table]:
    """Tables of series stay as they are, and those of spans label the logs. `by` names rows' devices."""
    if not (tables and (window := _window(task, by))):
        return list(tables)
    step = window.step or window.length
    step = step if overlap else max(step, window.length)
    logs = [_cut(each, task, window, step)[0] for each in _logs(tables, task, window)]
    found = logs + [table for table in tables if not is_log(table, task)]
    if not any(table.rows for table in found):
        raise NoWindowError(
            f"{tables[0].source} has no window: the model reads {window.length} readings in a row, with no "
            "gap and no change of label or recording. Give more readings, or train with a shorter "
            "task.window.length."
        )
    notes = tuple(note for table in found if not table.rows for note in table.notes)
    first, *rest = (table for table in found if table.rows)
    return [replace(first, notes=first.notes + notes), *rest]


def window_records(rows: Sequence[Record], task: Task) -> list[Record]:
    """A program's readings as windows to predict. Any other rows stay as they are."""
    if not are_readings(rows, task):
        return list(rows)
    [table] = windowed([table_of_records("The input", enumerate(rows, 1), task.columns)], task, overlap=True)
    for note in table.notes:
        log.warning("%s", note)
    return [
        {
            name: json.loads(cell) if cell[:1] == "[" and name in task.columns else cell
            for name, cell in zip(table.header, row, strict=True)
        }
        for row in table.rows
    ]


def continued(waiting: Sequence[Record], rows: Sequence[Record], task: Task) -> tuple[Table, list[Record]]:
    """The windows that newly fed readings complete, and the readings that then wait for more."""
    window = _window(task)
    assert window
    new = table_of_records("The request", enumerate(rows, 1), task.columns)
    records, notes = plain_records(new, task, range(len(rows)), in_order=False)
    table = table_of_records(new.source, enumerate([*waiting, *records], 1 - len(waiting)), task.columns)
    windows, left = _cut(table, task, window, window.length)
    return replace(windows, notes=tuple(notes)), [[*waiting, *records][at] for at in left[-_MOST_WAITING:]]


def plain_records(
    table: Table, task: Task, rows: Sequence[int] | None = None, *, in_order: bool = True
) -> tuple[list[Record], list[str]]:
    """Readings that mean the same apart from their file, and sentences on what was skipped."""
    window = _window(task)
    assert window
    [table] = _logs([table], task, window) if rows is None else [table]
    readings = Readings.of(table, window, rows)
    order = np.concatenate([np.empty(0, int), *readings.recordings]).tolist()
    values, faults = values_of(table, task, order)
    words = [name for name in (*window.time, *naming(table, window), task.label_column) if table.has(name)]
    places = list(map(table.place, words))
    records: list[Record] = [
        {name: table.rows[row][at] for name, at in zip(words, places, strict=True)}
        | dict(zip(measured(task), values[row].tolist(), strict=True))
        for row in (order if in_order else sorted(order))
    ]
    return records, [*table.notes, *readings.notes, *faults]


def spans_of(table: Table, task: Task) -> list[tuple[str, ...]]:
    """Each window's start and end. Other rows have none."""
    known = task.window and table.has(START) and table.has(END)
    return inputs_of(table, [START, END]) if known else [()] * len(table.rows)


def holds_series(cells: Iterable[Any]) -> bool:
    return any(cell_text(cell).lstrip().startswith("[") for cell in cells)


def is_log(table: Table, task: Task) -> bool:
    columns = (table.column(name)[:100] for name in task.columns if table.has(name))
    return bool(task.window) and not any(map(holds_series, columns))


def are_readings(rows: Sequence[Record], task: Task) -> bool:
    inputs = set(map(spelling, task.columns))
    cells = (cell for row in rows[:100] for key, cell in row.items() if spelling(str(key)) in inputs)
    return bool(task.window) and not holds_series(cells)


def _window(task: Task, by: str | None = None) -> Window | None:
    """A window has one word of each category."""
    if not task.window:
        return None
    return task.window.model_copy(update={"by": [*task.window.by, *task.categories, *filter(None, [by])]})


def _logs(tables: Sequence[Table], task: Task, window: Window) -> list[Table]:
    parts = [parted(table, task.columns) for table in tables if is_log(table, task)]
    logs = [each for each, own in parts if each.rows or not own.rows]
    spans = [own for _, own in parts if own.rows]
    for table in logs or spans:
        require(table.source, table.header, [*task.columns, *window.time])
    return labelled_by(spans, logs, window, task.label_column)


def _cut(table: Table, task: Task, window: Window, step: int) -> tuple[Table, list[int]]:
    """The windows, and the rows after them that later readings could still complete."""
    readings, length = Readings.of(table, window), window.length
    readings.require_rate(window)
    rows = np.concatenate([np.empty(0, int), *readings.recordings])
    values, faults = values_of(table, task, rows.tolist())
    stretches = readings.stretches(task, window)
    windows = [each[at : at + length] for each in stretches for at in range(0, len(each) - length + 1, step)]
    times = time_cells(table, window.time) or list(map(str, table.numbers))
    same = [*naming(table, window), *[task.label_column] * table.has(task.label_column)]
    places, cells = list(map(table.place, same)), []
    for own in windows:
        first, series = table.rows[own[0]], map(json.dumps, values[own].T.tolist())
        cells.append([times[own[0]], times[own[-1]], *(first[at] for at in places), *series])
    notes = [*table.notes, *readings.notes, *faults]
    if short := sum(len(each) for each in stretches if len(each) < length):
        notes.append(
            f"Left out {short:,} readings of {table.source}, in stretches shorter than a window of {length}."
        )
    firsts = table.only([own[0] for own in windows])
    newest = {row for own in readings.recordings for row in np.sort(own)[-length:].tolist()}
    left = [each[len(each) - len(each) % length :].tolist() for each in stretches]
    waiting = sorted(row for own in left if not newest.isdisjoint(own) for row in own)
    header = [START, END, *same, *measured(task)]
    return replace(firsts, header=header, rows=cells, notes=tuple(notes)), waiting
