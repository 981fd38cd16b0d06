"""For `init`: whether tables are raw logs and, if so, how to cut them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fewfed.common.data.cells import NO_VALUE
from fewfed.common.data.examples import label_key
from fewfed.common.data.folders import FILE
from fewfed.common.data.readings import Readings, labelled_by, parted, span_columns, values_of
from fewfed.common.data.roles import Column, described_columns
from fewfed.common.data.table import Table
from fewfed.common.data.times import PER_SECOND, is_number, seconds_in, time_cells
from fewfed.common.data.windows import windowed
from fewfed.common.errors import InputError, listed
from fewfed.common.recipe.schema import Task, Window

_LENGTHS = (128, 64, 32, 16, 8)  # 128 readings hold a few cycles of what a sensor's rate was chosen for
_FEWEST_WINDOWS = 3  # of each class
_LONGEST_WHOLE = 1024  # readings of a recording that is one window
_SLOW_S = 10  # readings so far apart may as well be separate cases
_RECORDING = re.compile(
    r"(.*[ _-])?(device|user|subject|participant|patient|person|session|recording|trial|run|take|series|"
    r"experiment|node|sensor|machine|unit|board)[ _-]?(id|no|nr|name|number)?",
    re.IGNORECASE,
)


def as_windows(
    tables: Sequence[Table], label: str, named: Sequence[str]
) -> tuple[list[Table], dict[str, Any]]:
    """Logs as tables of series, with the task's key that cuts them so. Other tables stay as they are."""
    tables = list(tables)
    parts = [
        parted(table, named)
        for table in tables
        if not any(cell[:1] == "[" and "," in cell for cell in table.rows[0])
    ]
    logs, spans = [log for log, _ in parts if log.rows], [own for _, own in parts if own.rows]
    columns = described_columns(logs, label) if logs else []
    roles = {column.role for column in columns if not column.why and not named}
    by = [column.name for column in columns if _names_recordings(column, logs) and column.name not in named]
    numbers = [column.name for column in columns if column.role == "number" and not column.why]
    inputs = list(named) or [name for name in numbers if name not in by]
    if (
        not inputs
        or roles & {"text", "image"}
        or not all(logs[0].has(name) and logs[0].header[logs[0].place(name)] in numbers for name in inputs)
    ):
        return tables, {}
    window, notes = _clock(logs, spans, columns)
    recorded = all(Path(log.source).is_dir() for log in logs)
    if not (window.time or recorded):
        return tables, {}
    marks = {
        cell
        for log in logs
        if log.has(label)
        for cell in set(log.column(label))
        if NO_VALUE.fullmatch(cell.strip())
    }
    task = Task(inputs=inputs, kind="numbers", label_column=label, unlabelled=sorted(marks))
    words = [column.name for column in columns if column.role == "category" and column.name not in by]
    for names in ([*by, *words], by) if words else (by,):  # a column of words may name devices, too
        paced = _paced(logs, window.model_copy(update={"by": names}))
        found = [Readings.of(log, paced) for log in labelled_by(spans, logs, paced, label)]
        length = _length(found, task, paced, recorded)
        if length and (spans or recorded or _is_signal(found, task, paced)):
            break
    else:
        if spans:
            raise InputError(
                f"The spans of {spans[0].source} are too few or short. Label at least {_FEWEST_WINDOWS} "
                f"stretches of {_LENGTHS[-1]} readings for each class."
            )
        return tables, {}
    keys = {"length": length, "step": length // 2} | paced.model_dump(
        exclude_defaults=True, exclude={"length"}
    )
    first, *rest = windowed(tables, task.model_copy(update={"window": Window(**keys), "length": length}))
    order = f"in order of {listed(paced.time)}" if paced.time else "in their order"
    each = f", apart for each {listed(paced.by)}" if paced.by else ""
    notes.insert(0, f"This is a raw log, so each row below is a window of {length} readings, {order}{each}.")
    unread = [column for column in columns if column.name not in (*inputs, *paced.time, *paced.by, FILE)]
    notes += [
        f"Left out the column {each.name!r}: {each.why or 'the model reads series'}."
        for each in unread
        if not named
    ]
    return [replace(first, notes=(*notes, *first.notes)), *rest], {"window": keys}


def _names_recordings(column: Column, logs: Sequence[Table]) -> bool:
    if column.name == FILE or not all(log.has(column.name) for log in logs):
        return False
    cells = [cell for log in logs for cell in log.column(column.name)]
    whole = not (column.numeric and any("." in label_key(cell) for cell in set(cells)))
    named = column.role == "identifier" or bool(_RECORDING.fullmatch(column.name))
    measured = (
        column.role == "number"
        and np.mean(np.array(cells[1:]) != np.array(cells[:-1])) > 1 / _LENGTHS[-1]
        and "sensor" in column.name.casefold()
    )
    return named and whole and not measured and len(set(cells)) * _LENGTHS[-1] <= len(cells)


def _clock(
    logs: Sequence[Table], spans: Sequence[Table], columns: Sequence[Column]
) -> tuple[Window, list[str]]:
    """The finest column of times, and how it is spelt."""
    window, filled = Window(length=2), dict[str, str]()
    for column in columns:
        if column.role in ("time", "constant"):
            cell = next(filter(None, time_cells(logs[0], [column.name])), "")
            filled |= {column.name: cell} if column.role == "time" or not is_number(cell) else {}
    clocks = [name for name, cell in filled.items() if re.match(r"\d\d?:\d\d", cell)]
    dates = [
        name
        for name, cell in filled.items()
        if ":" not in cell
        and re.search(r"\d{4}|\d[/.-]\d+[/.-]", cell)
        and not re.fullmatch(r"[\d.]{11,}|\d+\.\d+", cell)
    ]
    best, most = list[str](), _LENGTHS[-1] - 1 if not spans else 1
    for names in [*([date, clock] for date in dates for clock in clocks), *([name] for name in filled)]:
        cells = sorted({cell for log in logs for cell in time_cells(log, names)})
        sample = cells[:: len(cells) // 100 + 1]
        readable = max(
            np.isfinite(seconds_in(sample, Window(length=2, day_first=first))).mean()
            for first in (True, False)
        )
        best, most = (
            (names, len(cells)) if readable > 0.8 and len(cells) > max(1, most * bool(best)) else (best, most)
        )
    if not best:
        return window, []
    cells = [cell for log in logs for cell in time_cells(log, best)]
    cells += [cell for table in spans for name in span_columns(table) for cell in time_cells(table, [name])]
    sample = cells[:: len(cells) // 1000 + 1] + cells[-1:]
    days, months = (seconds_in(sample, Window(length=2, day_first=first)) for first in (True, False))
    # Read the wrong way round, dates are impossible, or else lie further apart.
    unread, spread = (
        [measure(each) for each in (days, months)]
        for measure in (lambda each: np.isnan(each).sum(), lambda each: np.ptp(np.nan_to_num(each)))
    )
    day_first = bool((unread[0], spread[0]) <= (unread[1], spread[1]))
    notes = []
    if unread[0] == unread[1] and not np.array_equal(days, months, equal_nan=True):
        notes.append(
            f"The date in {cells[0]!r} may have the day or the month first. It is read with the "
            f"{'day' if day_first else 'month'} first; if that is wrong, set task.window.day_first = {str(not day_first).lower()}."
        )
    unit = "s"
    if is_number(cells[0]):
        since_1970 = [name for name, count in PER_SECOND.items() if 9e8 < np.nanmedian(days) / count < 4e9]
        said = re.findall(
            r"(?<![a-z])(ms|us|ns)(?![a-z])",
            best[0].casefold().replace("millis", "ms").replace("micros", "us"),
        )
        unit = [*since_1970, *said, "s"][0]
        if not (since_1970 or said):
            notes.append(f"{best[0]!r} has no unit, so it is read as seconds. Later logs need the same unit.")
    return Window.model_validate({"length": 2, "time": best, "unit": unit, "day_first": day_first}), notes


def _paced(logs: Sequence[Table], window: Window) -> Window:
    """With its interval, and a gap that leaves room for jitter and for one lost reading."""
    found = [Readings.of(log, window) for log in logs]
    as_written = np.concatenate(
        [np.diff(each.times[np.sort(rows)]) for each in found for rows in each.recordings]
    )
    # Sorting would hide a clock that starts again.
    steps = (
        as_written
        if len(as_written) and np.mean(as_written >= 0) > 0.9
        else np.concatenate([each.steps() for each in found])
    )
    if not (window.time and (steps > 0).any()):
        return window
    gap = 2.5 * np.quantile(steps[steps > 0], 0.85, method="lower")
    interval = steps[abs(steps) <= gap].mean()
    return window.model_copy(
        update={"interval_s": float(f"{abs(interval) or gap:.3g}"), "gap_s": float(f"{gap:.3g}")}
    )


def _length(found: Sequence[Readings], task: Task, window: Window, recorded: bool) -> int | None:
    """The longest window that fits in most of every class's labelled stretches, and gives it a few."""
    sizes = defaultdict[str, list[int]](list)
    for each in found:
        labels = each.table.with_column(task.label_column).column(task.label_column)
        for rows in each.stretches(task, window):
            sizes["" if labels[rows[0]] in task.unlabelled else label_key(labels[rows[0]])].append(len(rows))
    classes = [np.array(own) for name, own in sizes.items() if name]
    every = np.concatenate([[], *classes])
    if len(classes) < 2:
        return None
    if (
        recorded
        and 2 <= every.min() <= _LONGEST_WHOLE
        and every.max() <= 1.1 * every.min()
        and len(every) > len(classes)
    ):
        return int(every.min())
    fitting = (
        length
        for length in _LENGTHS
        if all(
            own[own >= length].sum() >= 0.8 * own.sum() and (own // length).sum() >= _FEWEST_WINDOWS
            for own in classes
        )
    )
    return next(fitting, None)


def _is_signal(found: Sequence[Readings], task: Task, window: Window) -> bool:
    """Slow rows may be separate cases that were collected class by class. A signal follows its last value."""
    if not (window.interval_s and window.gap_s):
        return False
    dated = np.nanmedian(found[0].times) > 9e8 or not is_number(time_cells(found[0].table, window.time)[0])
    if not dated or window.gap_s < 2.5 * _SLOW_S:
        return True
    products, squares, count = 0.0, 0.0, 0
    for each in found:
        values = values_of(each.table, task, range(len(each.table.rows)))[0]
        for rows in each.stretches(task, window):
            if len(rows) >= _LENGTHS[-1]:
                own = np.nan_to_num(values[rows] - np.nan_to_num(values[rows]).mean(axis=0))
                products, squares, count = (
                    products + (own[1:] * own[:-1]).sum(axis=0),
                    squares + (own**2).sum(axis=0),
                    count + len(rows),
                )
    return bool((abs(products) > (0.2 + 3 / count**0.5) * squares).any())
