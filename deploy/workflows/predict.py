"""`fewfed predict`: a file in, the same rows out with a prediction and its confidence."""

import sys
from pathlib import Path

from fewfed.common.data.inputs import stored_inputs
from fewfed.common.data.pictures import is_embedded
from fewfed.common.data.table import read_table
from fewfed.common.models.bundle import read_task
from fewfed.common.models.model import Predictor
from fewfed.deploy.cli.output import csv_text, progress_bar

_ADDED = ["prediction", "confidence"]


def predict_csv(run: Path, source: str, encoding: str, level: int | None = None) -> str:
    """A row with no input, or a broken image, is named on standard error, and gets no prediction."""
    task = read_task(run)
    table = read_table(source, task.columns, encoding=encoding, hub_split="test")
    usable, faults = stored_inputs(table, task)
    for note in [*table.notes, *(f"Skipped {fault}" for fault in faults)]:
        print(note, file=sys.stderr)
    with progress_bar("predicting") as bar:
        answers = Predictor(run, level).classify(list(usable.values()), bar)
    added = {
        at: [f"{answer:.6g}", ""] if confidence is None else [answer, f"{confidence:.4f}"]
        for at, (answer, confidence) in zip(usable, answers, strict=True)
    }
    header = [f"input_{name}" if name in _ADDED else name for name in table.header]
    rows = (
        ["(image)" if is_embedded(cell) else cell for cell in row] + added.get(at, ["", ""])
        for at, row in enumerate(table.rows)
    )
    return csv_text([header + _ADDED, *rows])
