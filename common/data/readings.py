"""A raw log's readings: in order, labelled, and parted into the stretches that a window may lie in."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from fewfed.common.data.cells import spelling
from fewfed.common.data.examples import class_finder, is_unlabelled, label_key
from fewfed.common.data.folders import FILE
from fewfed.common.data.inputs import stored_inputs
from fewfed.common.data.numbers import row_numbers
from fewfed.common.data.table import Table
from fewfed.common.data.times import seconds_in, time_cells
from fewfed.common.errors import InputError
from fewfed.common.recipe.schema import Task, Window

_ENDS = [
    re.compile(rf"(time |t )?({names})(ed)?\W*(time(stamp)?|at)?\W*(m?s|sec)?\W*")
    for names in ("start|begin", "end|stop")
]
_RUN = 8  # so many readings in order show that a clock has started again
_RATE_STEPS, _RATE_FACTOR = 30, 1.6  # the fewest steps that show a rate, and how far off it may be


@dataclass(frozen=True)
class Readings:
    table: Table
    times: np.ndarray  # of each row, in seconds
    recordings: list[np.ndarray]  # the rows of each, in order of time
    notes: list[str]

    @classmethod
    def of(cls, table: Table, window: Window, rows: Sequence[int] | None = None) -> "Readings":
        rows = range(len(table.rows)) if rows is None else rows
        cells = time_cells(table, window.time)
        times = seconds_in(cells, window) if window.time else np.arange(len(table.rows), dtype=float)
        notes = []
        if lost := [row for row in rows if math.isnan(times[row])]:
            if 2 * len(lost) > len(rows):
                order = "day" if window.day_first else "month"
                raise InputError(
                    f"{table.where(lost[0], window.time[0])}: {cells[lost[0]][:40]!r} is not a time. Write "
                    f"it as 2025-01-31 08:00:00.25, as a number, or with the {order} first."
                )
            notes.append(f"Skipped readings of {table.source} with no time: {row_numbers(table, lost)}.")
        names = [list(map(cache(label_key), table.column(name))) for name in naming(table, window)]
        groups = defaultdict[tuple[str, ...], list[int]](list)
        for row in sorted(set(rows) - set(lost)):
            groups[tuple(column[row] for column in names)].append(row)
        parts = [part for own in groups.values() for part in _by_clock(np.array(own), times, window)]
        return cls(table, times, [part[np.argsort(times[part], kind="stable")] for part in parts], notes)

    def steps(self) -> np.ndarray:
        return np.concatenate([[], *(np.diff(self.times[rows]) for rows in self.recordings)])

    def stretches(self, task: Task, window: Window) -> list[np.ndarray]:
        """The rows between one gap or change of label and the next."""
        class_of, unlabelled = class_finder(task), is_unlabelled(task)
        named = cache(lambda cell: "" if unlabelled(cell) else class_of(cell) or label_key(cell))
        cells = self.table.with_column(task.label_column).column(task.label_column)
        labels, gap = np.array(list(map(named, cells)), object), window.gap_s or math.inf
        stretches = []
        for rows in self.recordings:
            ends = (np.diff(self.times[rows]) > gap) | (labels[rows[1:]] != labels[rows[:-1]])
            stretches += np.split(rows, np.flatnonzero(ends) + 1)
        return stretches

    def require_rate(self, window: Window) -> None:
        """At another rate the same movement is another series."""
        wanted, gap, steps = window.interval_s, window.gap_s or math.inf, self.steps()
        if not (wanted and window.time) or len(steps) < max(_RATE_STEPS, 4 * (window.gap_s or 0) / wanted):
            return
        found = steps[steps <= gap].mean() if np.median(steps) <= gap else np.median(steps)
        if not 1 / _RATE_FACTOR < found / wanted < _RATE_FACTOR:
            raise InputError(
                f"{self.table.source} has a reading every {found:.3g} s, with numbers read as {window.unit}, "
                f"and task.window.interval_s is {wanted:g}. Give readings at that rate and in that unit, "
                "and name each one's device in a column of task.window.by."
            )


def naming(table: Table, window: Window) -> list[str]:
    """The columns of this table that tell its recordings apart."""
    return list({spelling(name): name for name in (FILE, *window.by) if table.has(name)}.values())


def _by_clock(rows: np.ndarray, times: np.ndarray, window: Window) -> list[np.ndarray]:
    """Parted where the clock starts again. Unlike late rows, those go over times that are already taken."""
    own, gap, starts = times[rows], window.gap_s or math.inf, [0]
    steps = np.diff(own)
    for at in (np.flatnonzero(steps < -(window.gap_s or 0)) + 1).tolist():
        ahead, before = steps[at : at + _RUN - 1], own[starts[-1] : at]
        if len(ahead) == _RUN - 1 and ahead.min() >= 0 and ahead.max() <= gap:
            taken = (before >= own[at]) & (before <= own[at + _RUN - 1])
            starts += [at] * bool(2 * taken.sum() >= _RUN)
    return np.split(rows, starts[1:])


def measured(task: Task) -> list[str]:
    """The inputs that hold numbers."""
    return [name for name in task.columns if name not in task.categories]


def values_of(table: Table, task: Task, rows: Sequence[int]) -> tuple[np.ndarray, list[str]]:
    """[rows of the table, columns of numbers], with NaN for what is missing, and sentences on that."""
    names = measured(task)
    with suppress(ValueError):  # most logs are plain, and very long
        if (abs(values := np.array([table.column(name) for name in names], float).T) < 1e30).all():
            return values, []
    single = Task(inputs=names, kind="numbers", length=1, label_column=task.label_column)
    usable, faults = stored_inputs(table, single, rows, storing=True)
    values = np.full((len(table.rows), len(names)), math.nan)
    for row, cells in usable.items():
        values[row] = [json.loads(cell)[0] for cell in cells]
    return values, [f"Skipped {fault}" for fault in faults]


def span_columns(table: Table) -> list[str]:
    """Those of a start and an end, if it has both."""
    found = [next((name for name in table.header if end.fullmatch(spelling(name))), "") for end in _ENDS]
    return found if all(found) else []


def parted(table: Table, inputs: Sequence[str] = ()) -> tuple[Table, Table]:
    """Its readings, and its spans: rows with a start, an end and no input. A folder may hold both."""
    if not (ends := list(map(table.place, span_columns(table)))):
        return table, table.only([])
    read = [table.place(name) for name in inputs if table.has(name)]
    spans = [all(row[at].strip() for at in ends) and not any(row[at] for at in read) for row in table.rows]
    readings = table.only([at for at, span in enumerate(spans) if not span])
    return readings, table.only([at for at, span in enumerate(spans) if span])


def labelled_by(spans: Sequence[Table], logs: Sequence[Table], window: Window, label: str) -> list[Table]:
    """A span labels the readings from its start to its end, in the recordings that it names."""
    if not spans:
        return list(logs)
    if not window.time:
        raise InputError(f"{spans[0].source} has starts and ends. Name the times in task.window.time.")
    logs = [log.with_column(label) for log in logs]
    logs = [replace(log, rows=[list(row) for row in log.rows]) for log in logs]
    found = [Readings.of(log, window) for log in logs]
    for table in spans:
        date = window.time[:-1] if table.has(window.time[0]) else []
        starts, ends = (seconds_in(time_cells(table, [*date, name]), window) for name in span_columns(table))
        labels, idle = table.column(label), []
        for at in np.argsort(starts).tolist():
            if not starts[at] <= ends[at]:
                raise InputError(
                    f"{table.where(at)}: write a start and a later end, as the log writes times."
                )
            hits = [_mark(each, table, at, starts[at], ends[at], window, label) for each in found]
            idle += [at] * bool(labels[at].strip() and not any(hits))
        if idle and len(idle) == sum(bool(cell.strip()) for cell in labels):
            raise InputError(f"No reading lies in a span of {table.source}. Write times as the log does.")
        unused = (f"No reading lies in {row_numbers(table, idle)} of {table.source}.",) if idle else ()
        logs[0] = replace(logs[0], notes=(*logs[0].notes, *unused))
    return logs


def _mark(log: Readings, spans: Table, at: int, start: float, end: float, window: Window, label: str) -> int:
    """Where one span ends as the next starts, the reading goes to the later."""
    table, span, marked = log.table, spans.rows[at], 0
    place, name = table.place(label), span[spans.place(label)].strip()
    wanted = {column: label_key(span[spans.place(column)]) for column in naming(spans, window)}
    if spans.files and spans.files[at].endswith(f"/{span[spans.place(FILE)]}"):  # it names only itself
        del wanted[FILE]
    for rows in log.recordings if name else ():
        own = {each: table.rows[rows[0]][table.place(each)] for each in naming(table, window)}
        own.setdefault(FILE, table.source.rpartition("/")[2])
        if all(label_key(own.get(column, key)) == key for column, key in wanted.items() if key):
            for row in rows[(log.times[rows] >= start) & (log.times[rows] <= end)].tolist():
                had = table.rows[row][place]
                if had.strip() and log.times[row] > start and label_key(had) != label_key(name):
                    raise InputError(
                        f"{spans.where(at)} gives {name!r} to {table.where(row)}, which has {had!r}. "
                        "Correct the span, or name its recording."
                    )
                table.rows[row][place], marked = name, marked + 1
    return marked
