"""`fewfed evaluate`: a model's scores on a labelled file, or on a fleet's own gold labels."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fewfed.common.data.examples import class_finder, tag_of
from fewfed.common.data.inputs import stored_examples
from fewfed.common.data.pictures import is_embedded
from fewfed.common.data.table import Table
from fewfed.common.data.windows import read_for
from fewfed.common.errors import InputError, RunError, listed
from fewfed.common.models.bundle import read_task
from fewfed.common.models.model import Predictor
from fewfed.common.recipe.schema import Publish, Task
from fewfed.common.stats.measures import (
    CONFIDENCES,
    class_scores,
    confused_pairs,
    confusion_of,
    count_of,
    error_of,
    kappa_of,
    set_aside,
    wilson,
)
from fewfed.common.wording import counted
from fewfed.deploy.workflows.observer import SILENT, Observer
from fewfed.deploy.workflows.predict import Predictions, without_readings
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.fleet.tasks import ask_devices, assessment, confusions_in, require_up
from fewfed.server.run.folder import RunFolder

_EXCERPT = 200  # characters


@dataclass(frozen=True)
class ClassifierScores:
    rows: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    macro_f1: float
    classes: list[dict[str, Any]]  # of class_scores
    confused: list[dict[str, Any]]  # of confused_pairs
    set_aside: list[dict[str, float]]


@dataclass(frozen=True)
class RegressionScores:
    rows: int
    root_mean_square_error: float
    r_squared: float | None


Scores = ClassifierScores | RegressionScores


@dataclass(frozen=True)
class Mistake:
    row: int  # where it stands in the file
    label: str
    prediction: str | float
    confidence: float | None


@dataclass(frozen=True)
class WrongRows:
    """What the mistaken rows hold. It is kept apart, so that scores can be shared without it."""

    predictions: Predictions
    excerpts: list[str]


@dataclass(frozen=True)
class FileEvaluation:
    scores: Scores  # on the rows that the model has not fitted, unless it has fitted all
    fitted: Scores | None
    all_fitted: bool
    wrong: list[Mistake]  # among the rows of `scores`, the surest first or, of numbers, the furthest off
    wrong_rows: WrongRows = field(compare=False)  # it follows from `wrong`, and holds arrays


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
    places = [at for at, example in usable.items() if example.label is not None]
    examples = [usable[at] for at in places]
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
    seen = np.array([tag_of(example.inputs) in fitted for example in examples])
    right = np.array([each.value == label for each, label in zip(answers, labels, strict=True)])
    confidences = np.array([each.confidence or 0 for each in answers])

    def scored(own: np.ndarray) -> Scores:
        rows = np.flatnonzero(own)
        confusion = confusion_of(task, [labels[at] for at in rows], [answers[at].value for at in rows])
        return _scores(confusion, task, set_aside(confidences[own], np.ones(len(rows)), right[own]))

    counts = seen if seen.all() else ~seen
    badness = confidences
    if task.range:
        badness = abs(np.array(labels, float) - [each.value for each in answers])
        right = badness == 0
    order = [at for at in np.argsort(-badness, kind="stable").tolist() if counts[at] and not right[at]]
    shown = without_readings(table, task).only([places[at] for at in order])
    wrong = [
        Mistake(row, labels[at], answers[at].value, answers[at].confidence)
        for row, at in zip(shown.numbers, order, strict=True)
    ]
    predictions = Predictions(shown, task, dict(enumerate(answers[at] for at in order)))
    wrong_rows = WrongRows(predictions, [_excerpt(shown, row, task) for row in range(len(order))])
    known = scored(seen) if seen.any() else None
    return FileEvaluation(scored(counts), known, bool(seen.all()), wrong, wrong_rows)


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
        raise RunError(f"{counted(len(senders), 'device')} answered, and none has a label. Use --input.")
    held_out = _scores(reserved, task) if count_of(reserved) else None
    left_out = [name for name in enrolled if name not in senders]
    curve = set_aside(CONFIDENCES, *total.sums.sureness)
    return FleetEvaluation(_scores(fitted + reserved, task, curve), len(senders), left_out, held_out)


def _scores(confusion: np.ndarray, task: Task, curve: Sequence[dict[str, float]] = ()) -> Scores:
    count = count_of(confusion)
    if task.range:
        return RegressionScores(count, (error_of(confusion) / count) ** 0.5, kappa_of(confusion))
    accuracy, classes = 1 - error_of(confusion) / count, class_scores(confusion, task.classes)
    macro_f1 = statistics.mean([each["f1"] for each in classes if each["f1"] is not None] or [0.0])
    confused = confused_pairs(confusion, task.classes)
    interval = wilson(accuracy, count)
    return ClassifierScores(count, accuracy, interval, macro_f1, classes, confused, list(curve))


def _excerpt(table: Table, row: int, task: Task) -> str:
    """Safe to print. A window has no inputs left, and shows its other cells."""
    cells = table.rows[row] if task.window else [table.rows[row][table.place(name)] for name in task.columns]
    text = " | ".join("(image)" if is_embedded(cell) else cell[:_EXCERPT] for cell in cells if cell.strip())
    text = "".join(filter(str.isprintable, " ".join(text.split())))
    return text if len(text) < _EXCERPT else f"{text[: _EXCERPT - 3]}..."
