"""A model's answers as CSV."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from fewfed.common.data.cells import csv_text
from fewfed.common.data.pictures import is_embedded
from fewfed.common.data.table import Table
from fewfed.common.models.model import answer_keys, answer_of
from fewfed.deploy.workflows.predict import Predictions

if TYPE_CHECKING:  # a light kit has no server
    from fewfed.deploy.workflows.audit import Audit


def predictions_csv(found: Predictions, *, sorted_rows: bool = False) -> str:
    answers = (answer_of(found.answers.get(at), found.task, found.top) for at in range(len(found.table.rows)))
    cells = ([_cell(key, value) for key, value in answer.items()] for answer in answers)
    return _extended(found.table, answer_keys(found.task, found.top), cells, sorted_rows=sorted_rows)


def audit_csv(found: "Audit") -> str:
    pairs = zip(found.suggested, found.doubts, strict=True)
    cells = ([_cell("prediction", suggested), f"{doubt:.4f}"] for suggested, doubt in pairs)
    return _extended(found.table, ["suggested", "doubt"], cells, sorted_rows=True)


def _cell(key: str, value: str | float | bool | None) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.4f}" if key.startswith("confidence") else f"{value:.6g}"
    return value or ""


def _extended(table: Table, added: Sequence[str], cells: Iterable[list[str]], *, sorted_rows: bool) -> str:
    """Among sorted rows, an image that the file itself holds can be found only by its row."""
    header = [_unused(name, [*table.header, *added]) if name in added else name for name in table.header]
    images = (f"(image in row {number})" if sorted_rows else "(image)" for number in table.numbers)
    rows = (
        [image if is_embedded(cell) else cell for cell in row] + own
        for row, image, own in zip(table.rows, images, cells, strict=True)
    )
    return csv_text([[*header, *added], *rows])


def _unused(name: str, taken: Sequence[str]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name
