"""`fewfed evaluate`: a model's scores on a labelled file, or on a fleet's own gold labels."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fewfed.common.data.examples import class_finder, tag_of
from fewfed.common.data.inputs import stored_examples
from fewfed.common.data.windows import read_for
from fewfed.common.errors import InputError, RunError, listed
from fewfed.common.models.bundle import read_task
from fewfed.common.models.model import Predictor
from fewfed.common.recipe.schema import Publish, Task
from fewfed.common.stats.measures import class_scores, confusion_of, count_of, error_of, kappa_of, wilson
from fewfed.common.wording import counted
from fewfed.deploy.workflows.observer import SILENT, Observer
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.fleet.tasks import ask_devices, assessment, confusions_in, require_up
from fewfed.server.run.folder import RunFolder


@dataclass(frozen=True)
class ClassifierScores:
    rows: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    macro_f1: float
    classes: list[dict[str, Any]]  # of class_scores


@dataclass(frozen=True)
class RegressionScores:
    rows: int
    root_mean_square_error: float
    r_squared: float | None


Scores = ClassifierScores | RegressionScores


@dataclass(frozen=True)
class FileEvaluation:
    scores: Scores  # on the rows that the model has not fitted, unless it has fitted all
    fitted: Scores | None
    all_fitted: bool


@dataclass(frozen=True)
class FleetEvaluation:
    scores: Scores
    devices: int
    left_out: list[str]
    held_out: Scores | None  # on the labels that no run fits


def on_file(
    run: Path, source: str, encoding: str, level: int | None = None, observer: Observer = SILENT
) -> FileEvaluation:
    """Rows that the model has fitted are scored apart, since it knows their labels."""
    task, fitted = read_task(run), RunFolder(run).read_fitted()
    table = read_for(task, source, encoding, labelled=True, split="test")
    usable, faults = stored_examples(table, task, keep_unknown=True)
    examples = [example for example in usable.values() if example.label is not None]
    labels, class_of = [str(example.label) for example in examples], class_finder(task)
    unknown = sorted({label for label in labels if class_of(label) is None})
    if all(label in unknown for label in labels):
        raise InputError(
            f"No row of {source} has one of the model's labels ({listed(task.classes)}). Label some."
        )
    observer.left_out(table.notes, faults)
    if len(examples) < len(usable):
        observer.say(f"Left out: {counted(len(usable) - len(examples), 'row')} with no label.")
    if unknown:
        observer.say(f"The model has no class {listed(unknown)}, so those rows count as wrong.")

    with observer.progress("scoring") as bar:
        answers = Predictor(run, level).classify([example.inputs for example in examples], bar)
    pairs = list(zip(labels, (each.value for each in answers), strict=True))
    seen = [tag_of(example.inputs) in fitted for example in examples]

    def scored(wanted: bool) -> Scores:
        own = [pair for pair, known in zip(pairs, seen, strict=True) if known == wanted]
        return _scores(confusion_of(task, *zip(*own, strict=True)), task)

    return FileEvaluation(scored(all(seen)), scored(True) if any(seen) else None, all(seen))


def on_fleet(
    run: Path, fleet: FleetFolder, level: int | None = None, observer: Observer = SILENT
) -> FleetEvaluation:
    task, folder = read_task(run), RunFolder(run)
    share = Publish(**folder.read_recipe()["publish"] if folder.recipe.exists() else {}).held_out
    require_up(fleet)
    total = confusions_in(ask_devices(fleet, assessment(run, task, share, level)), task, observer.say)
    senders, fitted, reserved = total.senders, total.sums.fitted, total.sums.reserved
    enrolled = [name for name, record in fleet.enrolled().items() if not record.revoked]
    if unknown := [name for name, said in senders.items() if said.unknown]:
        observer.say(f"Left out: labels of classes that the model lacks, on {listed(unknown)}.")
    if not count_of(fitted + reserved):
        raise RunError(f"{counted(len(senders), 'device')} answered, and none has a gold label. Use --input.")
    held_out = _scores(reserved, task) if count_of(reserved) else None
    left_out = [name for name in enrolled if name not in senders]
    return FleetEvaluation(_scores(fitted + reserved, task), len(senders), left_out, held_out)


def _scores(confusion: np.ndarray, task: Task) -> Scores:
    count = count_of(confusion)
    if task.range:
        return RegressionScores(count, (error_of(confusion) / count) ** 0.5, kappa_of(confusion))
    accuracy, classes = 1 - error_of(confusion) / count, class_scores(confusion, task.classes)
    macro_f1 = statistics.mean([each["f1"] for each in classes if each["f1"] is not None] or [0.0])
    return ClassifierScores(count, accuracy, wilson(accuracy, count), macro_f1, classes)
