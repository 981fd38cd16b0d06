"""Scores on the validation fold of the gold labels."""

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.common.data.examples import HELD_OUT_FOLDS
from fewfed.common.protocol.model import NONE
from fewfed.common.protocol.validation import Score, ScoreSums

_TEACHER = "teacher_errors"  # in the snapshot


def score(request: Score, context: RequestContext) -> ScoreSums:
    probabilities, truth = _held_out(context)
    if request.measure == "probability":
        values = probabilities[truth]
    elif len(teacher := context.snapshot.get(_TEACHER, NONE)) == len(truth):
        values = teacher - _brier(probabilities, truth)
    else:  # it missed the teacher, or has gained labels since
        values = NONE
    return ScoreSums(count=len(values), sum=values.sum(), squares=values @ values)


def note_teacher(context: RequestContext) -> None:
    """Later gains are measured against this request's model."""
    context.snapshot = context.snapshot | {_TEACHER: _brier(*_held_out(context, cache_outputs=True))}


def _held_out(context: RequestContext, *, cache_outputs: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The model's probabilities, and a mask of the true classes."""
    held_out = np.flatnonzero(context.gold_folds < HELD_OUT_FOLDS)
    features = context.features(context.gold_ids[held_out])
    predicted = context.probabilities(features, cache_outputs=cache_outputs)
    return predicted, context.gold_labels[held_out, None] == np.arange(predicted.shape[1])


def _brier(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return ((probabilities - truth) ** 2).sum(axis=1)
