"""A workflow's notices and progress bar, on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.progress import Progress, TaskID

from fewfed.common.models.features import ProgressCallback
from fewfed.deploy.cli.terminal import say
from fewfed.deploy.workflows.observer import Observer


@dataclass(frozen=True)
class _Bar(ProgressCallback):
    progress: Progress
    task: TaskID

    def advance(self, done: int, total: int) -> None:
        self.progress.update(self.task, completed=done, total=total)


class Terminal(Observer):
    def say(self, text: str) -> None:
        say(text)

    @contextmanager
    def progress(self, activity: str) -> Iterator[ProgressCallback]:
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            yield _Bar(progress, progress.add_task(activity, total=None))
