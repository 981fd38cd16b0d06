"""What a run needs of an engine, and the engines by name."""

from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name

from fewfed.common.errors import InputError, suggest
from fewfed.common.recipe.schema import Recipe
from fewfed.deploy.workflows.dataset import Dataset, load_dataset
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.job import Job, Joining
from fewfed.server.run.models import Models

_EMULATING = {"local": "local:Local", "inline": "inline:Inline", "ray": "ray:Ray"}


class Engine:
    """The defaults are those of an engine that emulates its devices."""

    name: str | None = None  # None for real devices
    window: int | None = None

    def dataset(self, recipe: Recipe) -> Dataset:
        return load_dataset(recipe)

    def check(self, dataset: Dataset, models: Models) -> None:
        """Refuse what could not run."""

    def claimed(self) -> AbstractContextManager[object]:
        """Held while the run lasts."""
        return nullcontext()

    def joining(self, dataset: Dataset) -> Joining:
        return Joining(awaited=len(dataset.shares), window=self.window)

    def run(self, folder: RunFolder, job: Job, models: Models) -> None:
        """Until the folder has a summary."""
        raise NotImplementedError

    def finish(self, folder: RunFolder, job: Job) -> None:
        """What follows training. It may be cut off, and called again."""


def engine_named(name: str) -> Engine:
    if name not in _EMULATING:
        raise InputError(f"Unknown engine {name!r}. {suggest(name, _EMULATING)}")
    return resolve_name(f"fewfed.deploy.engines.{_EMULATING[name]}")()
