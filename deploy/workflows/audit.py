"""`fewfed audit`: a file's labelled rows, the likeliest mistakes first.

A run's model would repeat any label that it has fitted, and so would features that it has tuned. So each row
is judged by the file's other labels, on features that no label has shaped.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fewfed.common.data.examples import Example, Inputs, tag_of
from fewfed.common.data.inputs import stored_examples
from fewfed.common.data.table import Table
from fewfed.common.data.windows import read_for
from fewfed.common.errors import InputError, listed
from fewfed.common.models.bundle import read_task
from fewfed.common.models.embedder import Embedder
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.features import EXACT, Features
from fewfed.common.models.saved import Members, build_encoder, finite
from fewfed.common.models.source import find_model
from fewfed.common.portable.head import apply_head
from fewfed.common.progress import ProgressCallback
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task, Tune
from fewfed.common.stats.doubt import held_out_probabilities, held_out_values, name_logits
from fewfed.common.wording import counted
from fewfed.deploy.workflows.observer import SILENT, Observer
from fewfed.deploy.workflows.predict import without_readings
from fewfed.server.run.folder import RunFolder
from fewfed.strategies.auto.names import embedded_names

_DEEPEST = 10  # of a logit below its row's greatest


@dataclass(frozen=True)
class Audit:
    table: Table  # the labelled rows, in the order of the next two
    suggested: list[str | float]
    doubts: list[float]  # from 0 to 1, falling


@dataclass(frozen=True)
class _Evidence:
    """Of the rows, from one member of the model."""

    features: np.ndarray
    priors: list[np.ndarray]  # the logits of a prompt or of the classes' names
    logits: np.ndarray  # the trained model's, which count only for rows that it has not fitted


def audit(
    run: Path, source: str, encoding: str, level: int | None = None, observer: Observer = SILENT
) -> Audit:
    task = read_task(run)
    table = read_for(task, source, encoding, labelled=True)
    usable, faults = stored_examples(table, task, keep_unknown=True)
    labelled = {at: example for at, example in usable.items() if example.label is not None}
    examples = list(labelled.values())
    unknown = set() if task.range else {str(each.label) for each in examples} - set(task.classes)
    if all(each.label in unknown for each in examples):
        wanted = "a label" if task.range else f"one of the model's labels ({listed(task.classes)})"
        raise InputError(f"No row of {source} has {wanted}. Label some.")
    observer.left_out(table.notes, faults)
    if unknown:
        observer.say(f"The model has no class {listed(sorted(unknown))}, so those rows come first.")

    rows, new = [example.inputs for example in examples], _surely_new(RunFolder(run), examples)
    with observer.progress("auditing") as bar:
        evidence = Members(run, level).each(partial(_evidence, rows=rows, any_new=bool(new.any()), bar=bar))
    judge = _numbers if task.range else _classes
    suggested, doubts = judge(task, examples, evidence, new)
    order = np.argsort(-doubts, kind="stable").tolist()
    disputed = sum(ours != example.label for ours, example in zip(suggested, examples, strict=True))
    if not task.range:
        observer.say(f"Of {counted(len(examples), 'label')}, it suggests another class for {disputed:,}.")
    shown = without_readings(table, task).only(np.array(list(labelled))[order].tolist())
    return Audit(shown, [suggested[at] for at in order], doubts[order].tolist())


def _surely_new(folder: RunFolder, examples: Sequence[Example]) -> np.ndarray:
    recorded, fitted = folder.records_all_fitted(), folder.read_fitted()
    return np.array([recorded and tag_of(example.inputs) not in fitted for example in examples])


def _evidence(
    trained: Encoder, model: Arrays, rows: Sequence[Inputs], any_new: bool, bar: ProgressCallback
) -> _Evidence:
    encoder, task = _untaught(trained, rows), trained.task
    blocks = Embedder(encoder, precision=EXACT).outputs(rows, bar)
    features = finite(np.concatenate([block.features for block in blocks]))
    prior, priors = np.concatenate([block.logits for block in blocks]), []
    if task.prompted:
        priors = [prior - prior.mean(axis=0)]  # without the label words' bias
    elif task.kind == "text" and not task.range:
        priors = [name_logits(features, embedded_names(encoder))]
    if not any_new:
        return _Evidence(features, priors, np.zeros_like(prior))
    if encoder is trained:
        return _Evidence(features, priors, apply_head(model, prior, features))
    return _Evidence(features, priors, finite(Features(trained, rows, callback=bar).logits(model)))


def _untaught(trained: Encoder, rows: Sequence[Inputs]) -> Encoder:
    """As it was before any label. In place of a network of numbers, fixed features scaled to these rows."""
    source, task = trained.source, trained.task
    if not trained.shapes:
        return trained
    if task.kind != "numbers":
        return build_encoder(source, task, trained.tune)
    fixed = find_model("summary" if (task.length or 1) > 1 else "kernel")
    encoder = build_encoder(fixed, task, Tune(rule="head"))
    Embedder(encoder).scale_to(rows)
    return encoder


def _classes(
    task: Task, examples: Sequence[Example], evidence: Sequence[_Evidence], new: np.ndarray
) -> tuple[list, np.ndarray]:
    """Labels that are no class make one more, so that they teach none of the real ones."""
    places = {name: at for at, name in enumerate(task.classes)}
    labels = np.array([places.get(str(example.label), len(places)) for example in examples])
    spare, features = int(labels.max() == len(places)), np.hstack([each.features for each in evidence])

    def judged(priors: list[np.ndarray]) -> np.ndarray:
        widened = [np.pad(each, ((0, 0), (0, spare)), "minimum") for each in priors]
        return held_out_probabilities(features, labels, len(places) + spare, widened)

    priors = [prior for each in evidence for prior in each.priors]
    found = judged(priors)
    if new.any():
        logits = np.sum([each.logits for each in evidence], axis=0)
        # A class that the model rules out would swamp the differences between the others.
        logits = np.maximum(logits - logits.max(axis=1, keepdims=True), -_DEEPEST)
        found[new] = judged([*priors, logits * new[:, None]])[new]
    found[:, len(places) :] = 0
    return [task.classes[at] for at in found.argmax(axis=1)], 1 - found[np.arange(len(labels)), labels]


def _numbers(
    task: Task, examples: Sequence[Example], evidence: Sequence[_Evidence], new: np.ndarray
) -> tuple[list, np.ndarray]:
    """A doubt is the gap between label and suggestion, as a share of the task's range."""
    values, (low, high) = np.array([example.label for example in examples], float), task.range
    guesses = held_out_values(evidence[0].features, values).clip(low, high)
    guesses[new] = [task.number(output) for output in evidence[0].logits[new, 0].tolist()]
    return guesses.tolist(), abs(guesses - values) / (high - low)
