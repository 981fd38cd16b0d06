"""What commands write: CSV that a spreadsheet will not run, and a progress bar."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.progress import Progress, TaskID

from fewfed.common.data.cells import FORMULA_SIGNS
from fewfed.common.models.features import ProgressCallback

_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


@dataclass(frozen=True)
class _Bar(ProgressCallback):
    progress: Progress
    task: TaskID

    def advance(self, done: int, total: int) -> None:
        self.progress.update(self.task, completed=done, total=total)


@contextmanager
def progress_bar(activity: str) -> Iterator[ProgressCallback]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        yield _Bar(progress, progress.add_task(activity, total=None))


def csv_text(rows: Iterable[Iterable[str]]) -> str:
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return output.getvalue()


def inert(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    risky = cell.lstrip().startswith(FORMULA_SIGNS) and not _NUMBER.fullmatch(cell)
    return ("'" * risky + cell).replace("\r", "\n")
