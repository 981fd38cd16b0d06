"""Rows as CSV that a spreadsheet will not run."""

import csv
import io
import re
from collections.abc import Iterable

from fewfed.common.data.cells import FORMULA_SIGNS
from fewfed.common.data.pictures import is_embedded
from fewfed.deploy.workflows.predict import Predictions

_ADDED = ["prediction", "confidence"]
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def predictions_csv(found: Predictions) -> str:
    added = {
        at: [f"{answer:.6g}", ""] if confidence is None else [str(answer), f"{confidence:.4f}"]
        for at, (answer, confidence) in found.answers.items()
    }
    header = [f"input_{name}" if name in _ADDED else name for name in found.table.header]
    rows = (
        ["(image)" if is_embedded(cell) else cell for cell in row] + added.get(at, ["", ""])
        for at, row in enumerate(found.table.rows)
    )
    return csv_text([header + _ADDED, *rows])


def csv_text(rows: Iterable[Iterable[str]]) -> str:
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return output.getvalue()


def inert(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    risky = cell.lstrip().startswith(FORMULA_SIGNS) and not _NUMBER.fullmatch(cell)
    return ("'" * risky + cell).replace("\r", "\n")
