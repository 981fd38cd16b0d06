"""For `init`: whether tables are raw logs and, if so, how to cut them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fewfed.common.data.cells import NO_VALUE, spelling
from fewfed.common.data.examples import label_key
from fewfed.common.data.folders import FILE
from fewfed.common.data.readings import Readings, labelled_by, parted, span_columns, values_of
from fewfed.common.data.roles import Column, described_columns
from fewfed.common.data.table import Table
from fewfed.common.data.times import PER_SECOND, is_number, seconds_in, time_cells
from fewfed.common.data.windows import holds_series, windowed
from fewfed.common.errors import InputError, listed
from fewfed.common.recipe.schema import Task, Window

_LENGTHS = (128, 64, 32, 16, 8)  # 128 readings hold a few cycles of what a sensor's rate was chosen for
_FEWEST_WINDOWS = 3  # of each class
_FEWEST_UNLABELLED = 48  # windows, to choose some to label from
_EVEN = 0.5  # the share of a log's steps that are near its interval
_LONGEST_WHOLE = 1000  # readings of a recording that is one window
_SLOW_S = 10  # readings so far apart may as well be separate cases
_GAP = 2.5  # usual steps, which leaves room for jitter and for one lost reading
_RECORDING = re.compile(
    r"(device|user|subject|participant|patient|person|session|recording|trial|run|take|series|"
    r"experiment|node|machine|board) ?(id|no|nr|name|number)?"
)
_DATE = re.compile(r"\d{8}|[^:]+[-/. ]\w+[-/., ]+\d+")


def as_windows(
    tables: Sequence[Table], label: str, named: Sequence[str]
) -> tuple[list[Table], dict[str, Any]]:
    """Logs as tables of series, with the task's key that cuts them so. Other tables stay as they are."""
    parts = [parted(table, named) for table in tables if not holds_series(_but(table, label))]
    logs, spans = [log for log, _ in parts if log.rows], [own for _, own in parts if own.rows]
    columns = described_columns(logs, label) if logs else []
    by = [column.name for column in columns if _names_recordings(column, logs) and column.name not in named]
    if not (inputs := _inputs([column for column in columns if column.name not in by], named)):
        return list(tables), {}
    window, notes = _clock(logs, spans, columns)
    cells = [log.with_column(label).column(label) for log in logs]
    # One file a recording, and so one label a file.
    recorded = all(
        log.files and len(set(log.files)) == len(set(zip(log.files, own, strict=True)))
        for log, own in zip(logs, cells, strict=True)
    )
    if not (window.time or recorded):
        return list(tables), {}
    marks = sorted(cell for cell in set[str]().union(*cells) if NO_VALUE.fullmatch(cell.strip()))
    task = Task(inputs=inputs, kind="numbers", label_column=label, unlabelled=marks)
    window, evenness = _paced(logs, window, by)
    for name in (each.name for each in columns if each.role == "category" and each.name not in by):
        apart, evenness_apart = _paced(logs, window, [*window.by, name])
        if evenness_apart > evenness - 0.02:  # its words may name devices, whose readings take turns
            window, evenness = apart, evenness_apart
    found = [Readings.of(log, window) for log in labelled_by(spans, logs, window, label)]
    sizes = _stretch_sizes(found, task, window)
    if not sizes and evenness > _EVEN:
        length = _unlabelled_length(found, task, window)
        return _cut(tables, task, window, length, notes, columns, named) if length else (list(tables), {})
    length, short = _length(sizes, recorded), [name for name in sizes if not _fits(_LENGTHS[-1], sizes[name])]
    lack = f"the labelled stretches of {listed(short)} are too few or short"
    if not length and short and (spans or recorded):
        enough = f"{_FEWEST_WINDOWS} stretches of {_LENGTHS[-1]} readings"
        raise InputError(f"In {tables[-1].source}, {lack}. Give each class at least {enough}.")
    if not (length and (spans or recorded or _is_signal(found, task, window))):
        why = "no column follows its last value" if length else lack
        note = f"Each row is classified alone, since {why}. For windows, add [task.window] to the recipe."
        notes = [note] * (len(sizes) - len(short) > 1)
        return [replace(tables[0], notes=(*tables[0].notes, *notes)), *tables[1:]], {}
    return _cut(tables, task, window, length, notes, columns, named)


def _cut(
    tables: Sequence[Table],
    task: Task,
    window: Window,
    length: int,
    notes: list[str],
    columns: Sequence[Column],
    named: Sequence[str],
) -> tuple[list[Table], dict[str, Any]]:
    window = window.model_copy(update={"length": length, "step": length // 2})
    first, *rest = windowed(tables, task.model_copy(update={"window": window, "length": length}))
    order = f"in order of {listed(window.time)}" if window.time else "in their order"
    apart_for = f", apart for each {listed(window.by)}" if window.by else ""
    notes.insert(0, f"This is a raw log, so a row here is a window of {length} readings, {order}{apart_for}.")
    for column in () if named else columns:
        if column.name not in (*task.columns, *window.time, *window.by, FILE):
            notes.append(f"Left out the column {column.name!r}: {column.why or 'the model reads series'}.")
    keys = {"window": window.model_dump(exclude_defaults=True)}
    return [replace(first, notes=(*notes, *first.notes)), *rest], keys


def _but(table: Table, label: str) -> list[str]:
    """The first row, without its label, which may be a list too."""
    return [cell for name, cell in zip(table.header, table.rows[0], strict=True) if name != label]


def _inputs(columns: Sequence[Column], named: Sequence[str]) -> list[str]:
    """The columns of readings, unless the model would read something else."""
    usable = [column for column in columns if not column.why]
    numbers = [column.name for column in usable if column.role == "number"]
    if named:
        return list(named) if set(map(spelling, named)) <= set(map(spelling, numbers)) else []
    return [] if any(column.role in ("text", "image") for column in usable) else numbers


def _names_recordings(column: Column, logs: Sequence[Table]) -> bool:
    named = column.role == "identifier" or _RECORDING.fullmatch(spelling(column.name))
    if not named or column.name == FILE or not all(log.has(column.name) for log in logs):
        return False
    cells = [cell for log in logs for cell in log.column(column.name)]
    return len(set(cells)) * _LENGTHS[-1] <= len(cells)


def _clock(
    logs: Sequence[Table], spans: Sequence[Table], columns: Sequence[Column]
) -> tuple[Window, list[str]]:
    """The finest column of times, or a date with a time of day, and how it is spelt."""
    firsts = {
        column.name: next(filter(None, time_cells(logs[0], [column.name])), "")
        for column in columns
        if column.role == "time" or (column.role == "constant" and not column.numeric)
    }
    dates = [name for name, cell in firsts.items() if _DATE.fullmatch(cell)]
    clocks = [name for name, cell in firsts.items() if re.match(r"\d\d?:\d\d", cell)]
    best, cells = list[str](), [""]
    for names in [*([date, clock] for date in dates for clock in clocks), *([name] for name in firsts)]:
        own = list(dict.fromkeys(cell for log in logs for cell in time_cells(log, names) if cell))
        if len(own) > len(cells) and min(np.isnan(each).mean() for each in _either_way(own)) < 0.2:
            best, cells = names, own
    if not best:
        return Window(length=2), []
    cells += [cell for table in spans for name in span_columns(table) for cell in time_cells(table, [name])]
    days, months = _either_way(cells)
    # Read the wrong way round, dates are impossible, or else lie further apart.
    by_day, by_month = ((np.isnan(each).sum(), np.ptp(np.nan_to_num(each))) for each in (days, months))
    day_first, unit, notes = bool(by_day <= by_month), "s", []
    if by_day[0] == by_month[0] and not np.array_equal(days, months, equal_nan=True):
        notes.append(
            f"{cells[0]!r} may have the day or the month first, and is read with the "
            f"{'day' if day_first else 'month'} first. If that is wrong, set task.window.day_first to "
            f"{str(not day_first).lower()}."
        )
    if is_number(cells[0]) and len(best) == 1:
        since_1970 = [name for name, count in PER_SECOND.items() if 9e8 < np.nanmedian(days) / count < 4e9]
        name = spelling(best[0]).replace("millis", "ms").replace("micros", "us")
        if units := since_1970 or re.findall(r"\b[mun]?s\b", name):
            unit = units[0]
        else:
            notes.append(f"{best[0]!r} has no unit, so it is read as seconds. Later logs need the same unit.")
    return Window.model_validate({"length": 2, "time": best, "unit": unit, "day_first": day_first}), notes


def _either_way(cells: list[str]) -> list[np.ndarray]:
    """A sample's times with the day first, and with the month first."""
    sample = cells[:: len(cells) // 1000 + 1] + cells[-1:]
    return [seconds_in(sample, Window(length=2, day_first=first)) for first in (True, False)]


def _paced(logs: Sequence[Table], window: Window, by: list[str]) -> tuple[Window, float]:
    """With the interval and the gap in those recordings, and the share of steps near that interval."""
    window = window.model_copy(update={"by": by, "interval_s": None, "gap_s": None})
    found = [Readings.of(log, window) for log in logs]
    steps = np.concatenate([each.steps() for each in found])
    written = np.concatenate([np.diff(each.times[np.sort(own)]) for each in found for own in each.recordings])
    if (written >= 0).sum() > 0.9 * len(written):  # sorting would hide a clock that starts again
        steps = written
    if not (window.time and (steps > 0).any()):
        return window, 0
    gap = _GAP * np.quantile(steps[steps > 0], 0.85, method="lower")
    interval = abs(steps[abs(steps) <= gap].mean()) or gap
    keys = {"interval_s": float(f"{interval:.3g}"), "gap_s": float(f"{gap:.3g}")}
    return window.model_copy(update=keys), float(np.mean(abs(steps / interval - 1) < 0.4))


def _stretch_sizes(found: Sequence[Readings], task: Task, window: Window) -> dict[str, np.ndarray]:
    """By class."""
    sizes = defaultdict[str, list[int]](list)
    for each in found:
        labels = each.table.with_column(task.label_column).column(task.label_column)
        for rows in each.stretches(task, window):
            if labels[rows[0]] not in task.unlabelled:
                sizes[label_key(labels[rows[0]])].append(len(rows))
    return {name: np.array(own) for name, own in sizes.items()}


def _length(sizes: dict[str, np.ndarray], recorded: bool) -> int | None:
    """That of short recordings that are all alike; else the longest that fits every class."""
    if len(classes := list(sizes.values())) < 2:
        return None
    shortest, longest = min(map(min, classes)), max(map(max, classes))
    alike = 2 <= shortest <= _LONGEST_WHOLE and longest <= 1.1 * shortest
    if recorded and alike and min(map(len, classes)) > 1:
        return int(shortest)
    return next((length for length in _LENGTHS if all(_fits(length, own) for own in classes)), None)


def _unlabelled_length(found: Sequence[Readings], task: Task, window: Window) -> int | None:
    """With no label to show that rows belong together, the readings must: a signal, and enough windows."""
    sizes = np.array([len(rows) for each in found for rows in each.stretches(task, window)])
    enough = (each for each in _LENGTHS if _fits(each, sizes) and (sizes // each).sum() >= _FEWEST_UNLABELLED)
    length = next(enough, None)
    return length if length and _follows_itself(found, task, window) else None


def _fits(length: int, sizes: np.ndarray) -> bool:
    return sizes[sizes >= length].sum() >= 0.8 * sizes.sum() and (sizes // length).sum() >= _FEWEST_WINDOWS


def _is_signal(found: Sequence[Readings], task: Task, window: Window) -> bool:
    """Slow rows may be separate cases that were collected class by class. A signal follows its last value."""
    first = found[0]
    in_seconds = np.nanmedian(first.times) > 9e8 or not is_number(time_cells(first.table, window.time)[0])
    if not (window.gap_s and in_seconds and window.gap_s >= _GAP * _SLOW_S):
        return bool(window.gap_s)
    return _follows_itself(found, task, window)


def _follows_itself(found: Sequence[Readings], task: Task, window: Window) -> bool:
    parts = []
    for each in found:
        values = values_of(each.table, task, range(len(each.table.rows)))[0]
        for own in (values[rows] for rows in each.stretches(task, window) if len(rows) >= _LENGTHS[-1]):
            means = np.nansum(own, axis=0) / np.maximum(1, np.isfinite(own).sum(axis=0))
            parts.append(np.nan_to_num(own - means))
    centred = np.concatenate(parts)
    following, beyond_chance = (centred[1:] * centred[:-1]).sum(axis=0), 0.2 + 3 / len(centred) ** 0.5
    return bool((abs(following) > beyond_chance * (centred**2).sum(axis=0)).any())
