"""Whether a finished run's model does any better than guessing."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewfed.common.data.examples import Example
from fewfed.common.models.model import Predictor
from fewfed.common.protocol.payload import SERVER
from fewfed.common.recipe.schema import Task
from fewfed.common.seeds import sample
from fewfed.common.stats.measures import confusion_of, count_of, kappa_of
from fewfed.common.wording import counted
from fewfed.deploy.workflows.dataset import Dataset
from fewfed.server.run.summary import Results, Summary

_LEAST_SKILL, _AMPLE_SKILL = 0.1, 0.5  # where 0 is guessing, and 1 is always right
_EVIDENCE = 1.65  # standard errors
_GOLD_ROWS = 200
_REMEDY = (
    "Do not rely on it. Check that the labels follow from the inputs and that every class has some, "
    "add labels, or try another method."
)
Verdict = tuple[bool | None, str]  # whether it is at chance, and on what


def mark_chance(summary: Summary, run: Path, dataset: Dataset) -> str:
    """Set `at_chance`, which is None where no label could tell. Return a warning, if one is due."""
    models: dict[int | None, Results] = {int(depth): own for depth, own in (summary["levels"] or {}).items()}
    verdicts, sentences = [], []
    for level, results in (models or {None: summary}).items():
        at_chance, evidence = _verdict(summary, results, run, dataset, level)
        results["at_chance"] = at_chance
        verdicts += [] if at_chance is None else [at_chance]
        if at_chance:
            model = f"The model of level {level}" if level else "The model"
            sentences.append(f"{model} cannot be told from guessing {evidence}.")
    summary["at_chance"] = max(verdicts, default=None)
    return " ".join(["Warning:", *sentences, _REMEDY]) if sentences else ""


def guesses(skill: float | None, rows: int, error: float = 1) -> bool:
    """`error` is that of the skill of a model that guesses, on one row."""
    return bool((skill or 0) < np.clip(_EVIDENCE * error / rows**0.5, _LEAST_SKILL, _AMPLE_SKILL))


def confusion_guesses(confusion: np.ndarray) -> bool:
    """Cohen's kappa sees through a model that always answers with the commonest class."""
    rows, error = count_of(confusion), 1.0
    if confusion.ndim == 2:
        agreement = confusion.sum(axis=0) @ confusion.sum(axis=1) / rows**2
        error = min(1, agreement / max(1 - agreement, 1e-9)) ** 0.5
    return guesses(kappa_of(confusion), rows, error)


def _verdict(summary: Summary, results: Results, run: Path, dataset: Dataset, level: int | None) -> Verdict:
    """By the best evidence that there is. Labels that a model has fitted flatter it, so they come last."""
    task, rows = dataset.recipe.task, summary["test_rows"]
    if (pearson := results.get("pearson")) is not None:
        return guesses(pearson, rows), f"on {counted(rows, 'test row')}"
    if cells := results.get("confusion"):
        true, predicted, counts = np.transpose(cells)
        confusion = np.zeros((len(task.classes) + 1,) * 2)
        confusion[true, predicted] = counts
        return confusion_guesses(confusion), f"on {counted(rows, 'test row')}"
    interval, shares = results.get("estimated_accuracy_interval"), results.get("class_shares")
    if interval and shares and not _tuned(summary, level):  # the estimate is of the head before tuning
        return bool(interval[0] <= np.dot(shares, shares)), "by cross-validation on the labels"
    skill = (summary.get("publication") or {}).get("skill")
    if gold := _gold(dataset):
        confusion = _confusion(run, level, task, gold)
        return confusion_guesses(confusion), f"on {counted(len(gold), 'labelled row')}"
    return None if skill is None else skill < _LEAST_SKILL, "on the fleet's labelled rows"


def _tuned(summary: Summary, level: int | None) -> bool:
    if not (levels := summary["levels"]):
        return bool(summary.get("tuning_kept"))
    return levels[str(level)].get("serves") in (summary.get("tuned_levels") or [])


def _gold(dataset: Dataset) -> list[Example]:
    """Of the files that the run read. Under differential privacy, devices' rows may show in no figure."""
    shares = [
        own for name, own in dataset.shares.items() if name == SERVER or not dataset.recipe.privacy.epsilon
    ]
    gold = [example for own in shares for example in own if example.label is not None]
    return [gold[at] for at in sample(len(gold), _GOLD_ROWS, 0, "chance")]


def _confusion(run: Path, level: int | None, task: Task, gold: Sequence[Example]) -> np.ndarray:
    answers = Predictor(run, level).classify([example.inputs for example in gold])
    return confusion_of(task, [str(example.label) for example in gold], [each.value for each in answers])
