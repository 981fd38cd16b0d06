"""`fewfed predict`: a file in, the same rows out with a prediction and its confidence."""

import csv
import io
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, TaskID

from fewfed.common.data.inputs import stored_inputs
from fewfed.common.data.pictures import is_embedded
from fewfed.common.data.table import read_table
from fewfed.common.models.features import Watcher
from fewfed.server.model import Model, read_task

_ADDED = ["prediction", "confidence"]
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


@dataclass(frozen=True)
class _Bar(Watcher):
    progress: Progress
    task: TaskID

    def advance(self, done: int, total: int) -> None:
        self.progress.update(self.task, completed=done, total=total)


def predict_csv(run: Path, source: str, encoding: str) -> str:
    """A row whose image is broken is named on standard error, and gets no prediction."""
    task, console = read_task(run), Console(stderr=True)
    table = read_table(source, task.columns, encoding=encoding, hub_split="test")
    usable, faults = stored_inputs(table, task)
    for fault in faults:
        print(f"Skipped {fault}", file=sys.stderr)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = _Bar(progress, progress.add_task("predicting", total=len(usable)))
        answers = Model(run)._classify(list(usable.values()), bar)
    added = {at: [name, f"{confidence:.4f}"] for at, (name, confidence) in zip(usable, answers, strict=True)}
    header = [f"input_{name}" if name in _ADDED else name for name in table.header]
    rows = (
        ["(image)" if is_embedded(cell) else cell for cell in row] + added.get(at, ["", ""])
        for at, row in enumerate(table.rows)
    )
    return csv_text([header + _ADDED, *rows])


def csv_text(rows: Iterable[Iterable[str]]) -> str:
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return output.getvalue()


def inert(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
    return ("'" * risky + cell).replace("\r", "\n")
