"""Whether a finished run's model does any better than guessing."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fewfed.common.data.examples import Example
from fewfed.common.models.model import Predictor
from fewfed.common.protocol.payload import SERVER
from fewfed.common.recipe.schema import Task
from fewfed.common.seeds import sample
from fewfed.common.stats.measures import confusion_of, count_of, kappa_of
from fewfed.common.wording import counted
from fewfed.deploy.workflows.dataset import Dataset

_LEAST_SKILL, _AMPLE_SKILL = 0.1, 0.5  # where 0 is guessing, and 1 is always right
_EVIDENCE = 1.65  # standard errors
_GOLD_ROWS = 200
_REMEDY = (
    "Do not rely on it. Check that the labels follow from the inputs and that every class has some, "
    "add labels, or try another method."
)
Verdict = tuple[bool, str]  # whether it is at chance, and on what


def checked_for_chance(summary: dict[str, Any], run: Path, dataset: Dataset) -> tuple[dict[str, Any], str]:
    """The summary with `at_chance`, which is None where no label could tell; and a warning, if one is due."""
    levels = summary["levels"] or {}
    verdicts = {
        depth: _verdict(summary, scores, run, dataset, int(depth) if depth else None)
        for depth, scores in (levels or {"": summary}).items()
    }
    found = {depth: own and own[0] for depth, own in verdicts.items()}
    marked = {depth: own | {"at_chance": found[depth]} for depth, own in levels.items()}
    at_chance = max((each for each in found.values() if each is not None), default=None)
    sentences = [
        f"{f'The model of level {depth}' if depth else 'The model'} cannot be told from guessing {own[1]}."
        for depth, own in verdicts.items()
        if own and own[0]
    ]
    warning = " ".join(["Warning:", *sentences, _REMEDY]) if sentences else ""
    return summary | {"at_chance": at_chance, "levels": marked or None}, warning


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


def _verdict(
    summary: Mapping[str, Any], scores: Mapping[str, Any], run: Path, dataset: Dataset, level: int | None
) -> Verdict | None:
    """By the best evidence that there is. Labels that a model has fitted flatter it, so they come last."""
    task, rows = dataset.recipe.task, summary["test_rows"]
    if scores.get("pearson") is not None:
        return guesses(scores["pearson"], rows), f"on {counted(rows, 'test row')}"
    if scores.get("confusion"):
        true, predicted, counts = np.transpose(scores["confusion"])
        confusion = np.zeros((len(task.classes) + 1,) * 2)
        confusion[true, predicted] = counts
        return confusion_guesses(confusion), f"on {counted(rows, 'test row')}"
    if scores.get("estimated_accuracy") is not None and (shares := summary["class_shares"]):
        low, by_chance = summary["estimated_accuracy_interval"][0], np.dot(shares, shares)
        return bool(low <= by_chance), "by cross-validation on the labels"
    skill = (summary.get("publication") or {}).get("skill")
    if gold := _gold(dataset):
        confusion = _confusion(run, level, task, gold)
        return confusion_guesses(confusion), f"on {counted(len(gold), 'labelled row')}"
    return None if skill is None else (skill < _LEAST_SKILL, "on the fleet's labelled rows")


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
