"""`fewfed predict`: a file in, the same rows out with a prediction and its confidence."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, TaskID

from fewfed.common.data.examples import inputs_of
from fewfed.common.data.table import read_table
from fewfed.common.features import Watcher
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
    columns = read_task(run).columns
    table = read_table(source, columns, encoding=encoding, hub_split="test")
    texts, model, console = inputs_of(table, columns), Model(run), Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        answers = model._classify(texts, _Bar(progress, progress.add_task("predicting", total=len(texts))))
    header = [f"input_{name}" if name in _ADDED else name for name in table.header]
    rows = [
        [*row, name, f"{confidence:.4f}"] for row, (name, confidence) in zip(table.rows, answers, strict=True)
    ]
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(inert, row) for row in [header + _ADDED, *rows])
    return output.getvalue()


def inert(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
    return ("'" * risky + cell).replace("\r", "\n")
