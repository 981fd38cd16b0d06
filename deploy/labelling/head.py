"""The moment head, fitted in one process by the steps that a run takes with its devices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fewfed.common.portable.head import apply_head, softmax
from fewfed.common.protocol.auto import Scores
from fewfed.common.protocol.payload import Arrays
from fewfed.common.stats import moments
from fewfed.strategies.auto import fit, tracks
from fewfed.strategies.auto.blend import Blend
from fewfed.strategies.auto.names import Member, in_words


@dataclass(frozen=True)
class Head:
    classes: Sequence[str]
    arrays: Arrays
    held_out: np.ndarray  # [labelled rows, classes]: probabilities, from fits without the row's label

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return softmax(apply_head(self.arrays, np.zeros((len(features), len(self.classes))), features))


def phrases_of(classes: Sequence[str]) -> list[str]:
    """What is embedded for each."""
    return list(map(in_words, classes))


def fit_head(
    classes: Sequence[str], names: np.ndarray, features: np.ndarray, gold: np.ndarray, folds: np.ndarray
) -> Head | None:
    """`gold` is -1 for an unlabelled row, and `names` may be empty. None if there is too little to go by."""
    count, known = len(classes), gold >= 0
    if count < 2 or len(features) < 2 or not (names.size or len(set(gold[known])) > 1):
        return None
    rows = [moments.Block(features, None, gold, folds)]
    total = moments.feature_moments(rows, count)
    fits = tracks.begun(fit.Fit(), total, count, Member(names=names.astype(float)))
    while not fit.finished(fits[0]):
        asked = tracks.request(fits, count)
        fits = tracks.refitted(fits, asked, moments.class_sums(asked, rows))
    blend = Blend.of([fits], count)
    if not known.any():
        return Head(classes, blend.heads(Scores())[0], np.empty((0, count)))
    labelled = moments.Block(features[known], None, gold[known], folds[known])
    experts = moments.held_out_logits(blend.panels[0], [labelled])
    scores = moments.blend_scores(blend.settings, [(experts, labelled.gold)])
    held_out = np.tensordot(blend.belief(scores) @ blend.settings, experts, axes=1)
    return Head(classes, blend.heads(scores)[0], softmax(held_out))
