"""What an app on the board may feed its device: a JSON list of rows."""

import json

from pydantic_core import to_json

from fewfed.common.data.examples import Example
from fewfed.common.data.inputs import stored_examples
from fewfed.common.data.table import table_of_records
from fewfed.common.errors import InputError
from fewfed.common.recipe.schema import Task

MOST_ROWS, MOST_BYTES = 1000, 16_000_000  # in one request


def examples_in(request: bytes, task: Task) -> list[Example]:
    """All of them, or an error."""
    try:
        rows = json.loads(request) if len(request) <= MOST_BYTES else None
    except (ValueError, RecursionError):
        rows = None
    if not (isinstance(rows, list) and len(rows) <= MOST_ROWS and all(isinstance(row, dict) for row in rows)):
        raise InputError(
            f"Send a JSON list of at most {MOST_ROWS:,} objects and {MOST_BYTES // 10**6} MB, such as "
            f"{json.dumps([dict.fromkeys([*task.columns[:2], task.label_column], '...')])}."
        )
    if not rows:
        return []
    for row in rows if task.kind == "numbers" else ():  # several times quicker than `str` on a long series
        row |= {key: to_json(value).decode() for key, value in row.items() if isinstance(value, list)}
    usable, faults = stored_examples(table_of_records("The request", enumerate(rows, 1), task.columns), task)
    if faults:
        raise InputError(f"{faults[0]} Send an image's absolute path, or a data: URI.")
    return list(usable.values())
