"""A model's answers as CSV."""

from fewfed.common.data.cells import csv_text
from fewfed.common.data.pictures import is_embedded
from fewfed.deploy.workflows.predict import Predictions

_ADDED = ["prediction", "confidence"]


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
