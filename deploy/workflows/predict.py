"""`fewfed predict`: a prediction and its confidence for each row of a file."""

from dataclasses import dataclass, replace
from pathlib import Path

from fewfed.client.statistics.recorder import Recorder
from fewfed.common.data.inputs import stored_inputs
from fewfed.common.data.table import Table
from fewfed.common.data.windows import read_for
from fewfed.common.models.bundle import read_task
from fewfed.common.models.model import Prediction, Predictor, answer_keys
from fewfed.common.recipe.schema import Task
from fewfed.deploy.workflows.observer import SILENT, Observer


@dataclass(frozen=True)
class Predictions:
    table: Table
    task: Task
    answers: dict[int, Prediction]  # by row
    top: int = 1  # classes to show


def predict(
    run: Path,
    source: str,
    encoding: str,
    level: int | None = None,
    observer: Observer = SILENT,
    recorder: Recorder | None = None,
    top: int = 1,
) -> Predictions:
    """A row with no input, or a broken image, is named in a notice, and gets no answer."""
    task = read_task(run)
    answer_keys(task, top)  # so that it is refused before any work
    table = read_for(task, source, encoding, split="test", overlap=True)
    (stored, faults), predictor = stored_inputs(table, task), Predictor(run, level)
    usable = predictor.answerable(stored)
    if blank := len(stored) - len(usable):
        faults.append(f"{blank:,} of {source}'s rows, whose only values are in columns that never varied.")
    observer.left_out(table.notes, faults)
    inputs = list(usable.values())
    summed, new = recorder.sample_of_file(inputs) if recorder else ([], 0)
    with observer.progress("predicting") as callback:
        answers = predictor.classify(inputs, callback, keep_features=set(summed))
    if recorder:
        recorder.record("classified", [answers[at] for at in summed], new)
    return Predictions(without_readings(table, task), task, dict(zip(usable, answers, strict=True)), top)


def without_readings(table: Table, task: Task) -> Table:
    """A window's start and end say more than its values do."""
    if not task.window:
        return table
    kept = [at for at in range(len(table.header)) if at not in map(table.place, task.columns)]
    header, rows = [table.header[at] for at in kept], [[row[at] for at in kept] for row in table.rows]
    return replace(table, header=header, rows=rows)
