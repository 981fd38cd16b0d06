"""What an app on the board may send its device: a JSON list of rows."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from fewfed.client.storage.store import Store
from fewfed.common.data.examples import Example, Inputs, tag_of
from fewfed.common.data.inputs import stored_inputs, stored_labels
from fewfed.common.data.table import Table, table_of_records
from fewfed.common.data.windows import Record, are_readings, continued, spans_of
from fewfed.common.errors import InputError
from fewfed.common.models.model import answer_keys
from fewfed.common.recipe.schema import Task

MOST_ROWS, MOST_BYTES = 1000, 16_000_000  # in one request
ROW_ID = "row_id"  # the column by which a suggested row is known again


@dataclass(frozen=True)
class FedRows:
    examples: list[Example]
    answers: dict[str, str]  # labels of suggested rows, by row id
    rows: int
    skipped: list[str]  # rows with no input, and cells that count as missing
    waiting: Sequence[Record] = ()  # a log's readings that do not fill a window yet


def row_id(example_id: int, inputs: Inputs) -> str:
    """With part of the example's tag, so that it fits no other device's row. No spreadsheet alters it."""
    return _row_id(example_id, tag_of(inputs))


def _row_id(example_id: int, tag: int) -> str:
    return f"row-{example_id}-{tag % 16**6:06x}"


def waiting_readings(store: Store, task: Task) -> list[Record]:
    """None, if they were fed for other columns."""
    columns, readings = json.loads(store.note("readings") or "[[], []]")
    return readings if task.window and columns == [*task.columns, *task.window.time] else []


def keep_waiting(store: Store, task: Task, readings: Sequence[Record]) -> None:
    """Not committed, so that they change together with the windows that are stored next."""
    if task.window:
        note = json.dumps([[*task.columns, *task.window.time], readings]).encode()
        store.database.execute("REPLACE INTO notes VALUES ('readings', ?)", [note])


def arrivals_in(request: bytes, task: Task, waiting: Sequence[Record] = ()) -> FedRows:
    """All of them, or an error."""
    if not (rows := _rows(_parsed(request), task)):
        return FedRows([], {}, 0, [], waiting)
    if are_readings(rows, task) and not any(ROW_ID in row for row in rows):
        windows, waiting = continued(waiting, rows, task)
        examples, _, faults = sorted_rows(windows, task, range(len(windows.rows)))
        notes = [note.removeprefix("Skipped ") for note in windows.notes]
        return FedRows(examples, {}, len(rows), notes + faults, waiting)
    answering = {ROW_ID: "", **dict.fromkeys(task.columns)} if any(ROW_ID in row for row in rows) else {}
    records = enumerate((answering | row if ROW_ID in row else row for row in rows), 1)
    table = table_of_records("The request", records, task.columns)
    examples, answers, faults = sorted_rows(table, task, range(len(rows)))
    if faults and task.kind == "image":
        raise InputError(f"{faults[0]} Send an image's absolute path, or a data: URI.")
    return FedRows(examples, answers, len(rows), faults, waiting)


def sorted_rows(table: Table, task: Task, rows: range) -> tuple[list[Example], dict[str, str], list[str]]:
    """New examples, answers to suggestions, and a sentence on what was skipped."""
    ids = [cell.strip().casefold() for cell in table.with_column(ROW_ID).column(ROW_ID)]
    suggested = {row for row in rows if re.fullmatch(r"row-\d{1,18}-[0-9a-f]{6}", ids[row])}
    labels = stored_labels(table, task, keep_unknown=True)
    usable, faults = stored_inputs(table, task, [row for row in rows if row not in suggested], storing=True)
    answers = {ids[row]: label for row in sorted(suggested) if (label := labels[row]) is not None}
    spans = spans_of(table, task)
    return [Example(inputs, labels[row], spans[row]) for row, inputs in usable.items()], answers, faults


def take_answers(store: Store, task: Task, answers: Mapping[str, str]) -> int:
    """How many were of rows that the store has, or remembers: an absent row has its label on return."""
    taken = 0
    with store.database as database:
        for name, label in answers.items():
            try:
                tag = tag_of(store.inputs(example_id := int(name.split("-")[1]), task.columns))
            except KeyError:
                tag = store.value("SELECT tag FROM absent WHERE id = ?", example_id)
            if tag is not None and _row_id(example_id, tag) == name:
                database.execute("UPDATE examples SET label = ? WHERE id = ?", [label, example_id])
                database.execute("REPLACE INTO answers VALUES (?, ?)", [tag, label])
                store.outdate_snapshots()
                taken += 1
    return taken


def query_in(request: bytes, task: Task) -> tuple[list[dict[str, Any]], int]:
    """The rows to classify, and how many classes to give for each."""
    query = _parsed(request)
    if isinstance(query, dict) and query.keys() <= {"rows", "top"}:
        answer_keys(task, top := query.get("top", 1))  # a refusal must come before the rows are counted
        return _rows(query.get("rows"), task), top
    return _rows(query, task), 1


def _parsed(request: bytes) -> object:
    try:
        return json.loads(request) if len(request) <= MOST_BYTES else None
    except (ValueError, RecursionError):
        return None


def _rows(rows: object, task: Task) -> list[dict[str, Any]]:
    if not (isinstance(rows, list) and len(rows) <= MOST_ROWS and all(isinstance(row, dict) for row in rows)):
        raise InputError(
            f"Send a JSON list of at most {MOST_ROWS:,} objects and {MOST_BYTES // 10**6} MB, such as "
            f"{json.dumps([dict.fromkeys([*task.columns[:2], task.label_column], '...')])}."
        )
    for row in rows if task.kind == "numbers" else ():  # several times quicker than `str` on a long series
        row |= {key: to_json(value).decode() for key, value in row.items() if isinstance(value, list)}
    return rows
