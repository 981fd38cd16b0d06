"""`fewfed device feed`: send a file or standard input to the running worker, in memory that does not grow."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fewfed.client.storage.intake import MOST_BYTES, MOST_ROWS, ROW_ID, sorted_rows
from fewfed.common.data.batches import batches
from fewfed.common.data.folders import FILE
from fewfed.common.data.lines import is_pipe
from fewfed.common.data.table import Table, read_table
from fewfed.common.data.windows import is_log, plain_records
from fewfed.common.errors import InputError, RunError
from fewfed.common.protocol.worker_socket import calling
from fewfed.common.recipe.schema import Task
from fewfed.deploy.device.folder import DeviceFolder

Rows = list[dict[str, Any]]
_PATIENCE_S = 3600  # for one batch to be judged


@dataclass
class Fed:
    judged: int = 0
    labelled: int = 0
    stored: int = 0
    answered: int = 0  # suggested rows that now have their label
    unmatched: int = 0  # and those that the device no longer has
    unknown_labels: list[str] = field(default_factory=list)


def feed(folder: DeviceFolder, source: str, encoding: str, say: Callable[[str], None]) -> Fed:
    """A file is checked whole before a row of it is sent."""
    fed = Fed()
    with folder.local_data() as local_data:
        task = local_data.require_task()
    try:
        with calling(folder.socket, "Feed", _PATIENCE_S) as call:
            fed.stored = json.loads(call(b"[]"))["stored"]
            for _ in () if is_pipe(source) else _rows(source, task, encoding, lambda _: None):
                pass
            for rows in _rows(source, task, encoding, say):
                for request, sent in _requests(rows):
                    reply = json.loads(call(request))
                    fed.stored, fed.judged = reply["stored"], fed.judged + len(sent)
                    fed.labelled += sum(row[task.label_column] is not None for row in sent)
                    fed.answered += reply.get("answered", 0)
                    fed.unmatched += reply.get("unmatched", 0)
                    fed.unknown_labels = sorted({*fed.unknown_labels, *reply.get("unknown_labels", ())})[:100]
    except InputError as error:
        raise InputError(f"{error} {_so_far(fed)}") from None
    except ConnectionError as error:
        raise RunError(
            f"Cannot feed {folder.path}: {error}. {_so_far(fed)} Start it with `fewfed device up`, "
            f"or see {folder.logs}."
        ) from None
    return fed


def _so_far(fed: Fed) -> str:
    return f"Rows taken before it: {fed.judged:,}." if fed.judged else "No row was taken."


def _rows(source: str, task: Task, encoding: str, say: Callable[[str], None]) -> Iterator[Rows]:
    names = [*task.columns, task.label_column]
    if task.window and not is_pipe(source):  # whole, since its rows may be in any order
        table = read_table(source, task.columns, encoding=encoding)
        if is_log(table, task):
            yield from _readings(table, task, None, say)
            return
    for table, rows in batches(source, task, encoding):
        if is_log(table, task):
            yield from _readings(table, task, rows, say)
            continue
        examples, answers, faults = sorted_rows(table, task, rows)
        for note in [*table.notes, *(f"Skipped {fault}" for fault in faults)]:
            say(note)
        new: Rows = [dict(zip(names, [*each.inputs, each.label], strict=True)) for each in examples]
        yield new + [{ROW_ID: row, task.label_column: label} for row, label in answers.items()]


def _readings(table: Table, task: Task, rows: range | None, say: Callable[[str], None]) -> Iterator[Rows]:
    """The device cuts them, so that a window may begin in one feed and end in the next."""
    records, notes = plain_records(table, task, rows)
    for note in notes:
        say(note)
    # With no times, only its name parts one file from the next.
    named = {} if task.window and task.window.time else {FILE: table.source}
    label = task.label_column
    readings = [{**named, **each, label: each.get(label) or None} for each in records]
    yield from (readings[at : at + MOST_ROWS] for at in range(0, len(readings), MOST_ROWS))


def _requests(rows: Rows) -> Iterator[tuple[bytes, Rows]]:
    if len(request := json.dumps(rows)) <= MOST_BYTES or len(rows) == 1:
        yield request.encode(), rows
    else:
        yield from _requests(rows[: len(rows) // 2])
        yield from _requests(rows[len(rows) // 2 :])
