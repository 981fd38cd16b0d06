"""`fewfed evaluate`: a model's scores on a labelled file, or on a fleet's own gold labels."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fewfed.common.data.examples import class_finder, tag_of
from fewfed.common.data.inputs import stored_examples
from fewfed.common.data.table import read_table
from fewfed.common.errors import InputError, RunError, listed
from fewfed.common.models.bundle import read_task
from fewfed.common.recipe.schema import Publish, Task
from fewfed.common.stats.confusion import class_scores, confusion_of, count_of, error_of, kappa_of, wilson
from fewfed.common.wording import counted, say, say_left_out, table_text
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.fleet.tasks import SIDES, ask_devices, assessment, confusions_in, require_up
from fewfed.server.run.folder import RunFolder


def on_file(run: Path, source: str, encoding: str, level: int | None = None) -> dict[str, Any]:
    """Rows that the model has fitted are scored apart, since it knows their labels."""
    task, fitted = read_task(run), RunFolder(run).read_fitted()
    table = read_table(source, [*task.columns, task.label_column], encoding=encoding, hub_split="test")
    usable, faults = stored_examples(table, task, keep_unknown=True)
    examples = [example for example in usable.values() if example.label is not None]
    labels, class_of = [str(example.label) for example in examples], class_finder(task)
    unknown = sorted({label for label in labels if class_of(label) is None})
    if all(label in unknown for label in labels):
        raise InputError(
            f"No row of {source} has one of the model's labels ({listed(task.classes)}). Label some."
        )
    say_left_out(table.notes, faults)
    if len(examples) < len(usable):
        say(f"Left out: {counted(len(usable) - len(examples), 'row')} with no label.")
    if unknown:
        say(f"The model has no class {listed(unknown)}, so those rows count as wrong.")

    from fewfed.common.models.model import Predictor
    from fewfed.deploy.cli.output import progress_bar

    with progress_bar("scoring") as bar:
        answers = Predictor(run, level).classify([example.inputs for example in examples], bar)
    pairs = list(zip(labels, (name for name, _ in answers), strict=True))
    seen = [tag_of(example.inputs) in fitted for example in examples]

    def scored(wanted: bool) -> dict[str, Any] | None:
        own = [pair for pair, known in zip(pairs, seen, strict=True) if known == wanted]
        return _scores(confusion_of(task, *zip(*own, strict=True)), task) if own else None

    on_fitted = scored(True)
    return {**(scored(False) or on_fitted or {}), "fitted": on_fitted, "all_fitted": all(seen)}


def on_fleet(run: Path, fleet: FleetFolder, level: int | None = None) -> dict[str, Any]:
    task, folder = read_task(run), RunFolder(run)
    share = Publish(**folder.read_recipe()["publish"] if folder.recipe.exists() else {}).held_out
    require_up(fleet)
    replies = ask_devices(fleet, assessment(run, task, share, level))
    confusions = confusions_in(replies, task, say)
    enrolled = [name for name, record in fleet.enrolled().items() if not record.revoked]
    if unknown := [name for name in confusions if replies[name].fields.get("unknown")]:
        say(f"Left out: labels of classes that the model lacks, on {listed(unknown)}.")
    fitted, reserved = (
        sum((each[side] for each in confusions.values()), confusion_of(task, [], [])) for side in SIDES
    )
    if not count_of(fitted + reserved):
        raise RunError(
            f"{counted(len(confusions), 'device')} answered, and none has a gold label. Use --input."
        )
    held_out = _scores(reserved, task) if count_of(reserved) else None
    devices = {"devices": len(confusions), "left_out": [name for name in enrolled if name not in confusions]}
    return _scores(fitted + reserved, task) | devices | {"held_out": held_out}


def scores_text(scores: Mapping[str, Any]) -> str:
    lines = [_headline(scores)]
    if "devices" in scores:
        lines[0] += f" from {counted(scores['devices'], 'device')}, most of which a run may have fitted"
        lines += [f"On those that no run fits: {_headline(scores['held_out'])}"] if scores["held_out"] else []
        lines += [f"Devices left out: {', '.join(scores['left_out'])}"] if scores["left_out"] else []
    elif scores["all_fitted"]:
        lines += ["The model has fitted every one of these, so this says nothing of new rows. Label others."]
    elif scores["fitted"]:
        lines += [f"Left out, since the model has fitted them: {_headline(scores['fitted'])}"]
    rows = [
        [
            each["class"],
            each["rows"],
            _percent(each["precision"]),
            _percent(each["recall"]),
            _interval(each["recall_interval"]),
            _percent(each["f1"]),
        ]
        for each in scores.get("classes", ())
    ]
    header = ["Class", "Rows", "Precision", "Recall", "Its 95% interval", "F1"]
    return "\n".join(lines + (["", table_text(header, rows)] if rows else []))


def _scores(confusion: np.ndarray, task: Task) -> dict[str, Any]:
    count = count_of(confusion)
    if task.range:
        return {
            "rows": count,
            "root_mean_square_error": (error_of(confusion) / count) ** 0.5,
            "r_squared": kappa_of(confusion),
        }
    accuracy, classes = 1 - error_of(confusion) / count, class_scores(confusion, task.classes)
    return {
        "rows": count,
        "accuracy": accuracy,
        "accuracy_interval": wilson(accuracy, count),
        "macro_f1": statistics.mean([each["f1"] for each in classes if each["f1"] is not None] or [0.0]),
        "classes": classes,
    }


def _headline(scores: Mapping[str, Any]) -> str:
    labels = counted(scores["rows"], "label")
    if "accuracy" not in scores:
        fit = "" if scores["r_squared"] is None else f", R² {scores['r_squared']:.3f},"
        return f"Root mean square error {scores['root_mean_square_error']:.3g}{fit} on {labels}"
    return (
        f"Accuracy {scores['accuracy']:.1%} (95% interval {_interval(scores['accuracy_interval'])}), "
        f"macro F1 {scores['macro_f1']:.1%}, on {labels}"
    )


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}"


def _interval(ends: tuple[float, float] | None) -> str | None:
    return ends and f"{ends[0]:.1%} to {ends[1]:.1%}"
