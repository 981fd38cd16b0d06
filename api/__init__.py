"""Train a classifier across small devices from a few dozen labels.

The names in `__all__`, here and in `fewfed.flower`, are the public Python API. The subpackages are private.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewfed.common.errors import InputError, RunError

if TYPE_CHECKING:
    from fewfed.common.models.model import TrainedModel

__all__ = ["InputError", "RunError", "load", "run"]

# Flower reads these as it is imported, which any of our modules may do first.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")


def run(
    recipe: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    engine: str = "local",
    overrides: Iterable[str] = (),
    resume: bool = False,
    quiet: bool = False,
    start_from: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Train as `fewfed run` does, and return the run's summary.

    `overrides` are `KEY=VALUE` strings, as for `--set`, and `start_from` is `--from`. Raises `InputError`
    for bad input, before anything starts, and `RunError` if the run fails.
    """
    from fewfed.common.recipe.reading import read_recipe
    from fewfed.deploy.cli.display import Display
    from fewfed.deploy.workflows.observer import SILENT
    from fewfed.deploy.workflows.run import launch

    return launch(
        read_recipe(Path(recipe), overrides),
        Path(out),
        engine,
        resume=resume,
        observer=SILENT if quiet else Display(),
        earlier=Path(start_from) if start_from else None,
    )


def load(run: str | os.PathLike[str], *, level: int | None = None) -> "TrainedModel":
    """The model in a run folder. It has `classes`, and `predict(rows)`, which maps dicts to dicts.

    Of a run with levels, it is the deepest unless `level` names another depth.
    """
    from fewfed.common.models.model import TrainedModel

    return TrainedModel(Path(run), level, resident=True)
