"""Classifies a sample of the rows and labels that a device has been given since its model came."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

from fewfed.client.statistics.recorder import Recorder, some_of
from fewfed.client.statistics.tally import Tally
from fewfed.client.storage.store import Store
from fewfed.common.data.examples import class_finder, is_unlabelled
from fewfed.common.models.model import Prediction, Predictor

_SAMPLE, _AT_ONCE = 100, 16


@dataclass(frozen=True)
class Arrivals:
    """By id."""

    rows: list[int]
    labels: dict[int, str]


def take_arrivals(tally: Tally, model: str, store: Store) -> Arrivals:
    """Those since it was last called. The first call under a model finds none: they may have trained it."""
    with tally.noting(model) as notes:
        gold, before, known = store.gold(), notes.last_row, set(notes.labelled)
        notes.last_row = max(before or 0, store.value("SELECT max(id) FROM examples") or 0)
        notes.labelled = list(gold)
    if before is None:
        return Arrivals([], {})
    query = "SELECT id FROM examples WHERE id > ? AND id <= ? ORDER BY id"
    rows = [at for [at] in store.database.execute(query, [before, notes.last_row])]
    return Arrivals(rows, {at: label for at, label in gold.items() if at not in known})


def review(
    arrivals: Arrivals,
    store: Store,
    model: Predictor,
    recorder: Recorder,
    turn: Callable[[], AbstractContextManager[None]],
) -> None:
    """It takes a `turn` for a few rows at a time, so that an app's predictions do not wait long."""
    unlabelled, class_of = is_unlabelled(model.task), class_finder(model.task)
    labelled = [at for at, label in arrivals.labels.items() if not unlabelled(label)]
    rows, judged = some_of(arrivals.rows, _SAMPLE), some_of(labelled, _SAMPLE)
    ids, found = sorted({*rows, *judged}), dict[int, Prediction]()
    for start in range(0, len(ids), _AT_ONCE):
        inputs = {}
        for at in ids[start : start + _AT_ONCE]:
            with suppress(KeyError):  # it has just been deleted, or has other columns than the model reads
                inputs[at] = store.inputs(at, model.task.columns)
        with turn():
            inputs = model.answerable(inputs) if inputs else {}
            found |= zip(inputs, model.classify(list(inputs.values()), keep_features=True), strict=True)
    recorder.record("fed", [found[at] for at in rows if at in found], len(arrivals.rows))
    judged = [at for at in judged if at in found]
    labels = [class_of(arrivals.labels[at]) for at in judged]
    recorder.record_labels([found[at] for at in judged], labels, len(labelled))
