"""The final heads: a weighted sum of experts' logits, under the guard.

Each model offers up to three experts: its gold labels alone, and each of its tracks. They share no class
shares and no soft labels, so the guard can drop a prior, self-training or a whole model without a trace.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fewfed.common.protocol.auto import GROUPS, SPLITS, Panel, Scores
from fewfed.common.protocol.payload import Arrays
from fewfed.strategies.auto import fit, guard
from fewfed.strategies.auto.fit import NEVER, Fit

_GOLD_ONLY, _BLIND, _INFORMED = range(3)
_SILENT = {"prompt_weight": np.zeros(1)}  # the head of a model that has no expert yet


@dataclass(frozen=True)
class Blend:
    panels: list[Panel]  # one for each model
    kinds: np.ndarray  # of all their experts
    fits: list[Fit]  # the track that each comes from

    @classmethod
    def of(cls, members: Sequence[list[Fit]], classes: int) -> "Blend":
        informed = any(each.informed for fits in members for each in fits)
        panels, kinds, origins = [], [], []
        for fits in members:
            own, first = _experts(fits), fits[0]
            maps = [
                (fit.gold_only(each), 0.0) if kind == _GOLD_ONLY else fit.taught(each) for kind, each in own
            ]
            shape = len(own), SPLITS, len(first.projection.T) + 1, classes
            linear = np.reshape([linear for linear, _ in maps], shape)
            if informed:  # A class with no gold label may yet be known by a prior, so nobody may veto it.
                linear[:, :, -1] -= (linear[:, :, -1] < NEVER / 2) * (NEVER + np.log(classes))
            weights = [weight for _, weight in maps]
            panels.append(Panel(first.centre, first.projection, first.unit, linear, weights))
            kinds += [kind for kind, _ in own]
            origins += [each for _, each in own]
        return cls(panels, np.array(kinds), origins)

    @property
    def settings(self) -> np.ndarray:
        return guard.blends(len(self.kinds))

    def belief(self, scores: Scores) -> np.ndarray:
        caution = self.settings @ ((self.kinds == _GOLD_ONLY).astype(int) - (self.kinds == _INFORMED))
        labels = max(1, *(each.gold_count for each in self.fits)) / self.panels[0].linear.shape[-1]
        return guard.blend_posterior(scores.log_likelihood if scores.scored else 0, caution, labels)

    def heads(self, scores: Scores, split: int = GROUPS) -> list[Arrays]:
        """One for each model, all empty until there is a prior or a gold label to go by.

        Split 0 has the same weights, but was fitted without the gold labels of folds 0 and 1.
        """
        if not self.kinds.size:
            return [{} for _ in self.panels]
        weights = self.belief(scores) @ self.settings
        shares = np.split(weights, np.cumsum([len(panel.linear) for panel in self.panels])[:-1])
        return [_head(panel, own, split) for panel, own in zip(self.panels, shares, strict=True)]

    def class_shares(self, scores: Scores) -> list[float] | None:
        """Among all examples, as the tracks' soft labels have them."""
        if not (known := [at for at, each in enumerate(self.fits) if each.shares.size]):
            return None
        weights = (self.belief(scores) @ self.settings)[known]
        return np.average([self.fits[at].shares for at in known], axis=0, weights=weights + 1e-12).tolist()


def gold_only_heads(members: Sequence[list[Fit]]) -> list[Arrays]:
    """The baseline that uses neither a prior nor self-training. Models with gold labels weigh the same."""
    share, heads = np.ones(1) / max(1, sum(bool(fits[0].gold_count) for fits in members)), []
    for first, *_ in members:
        linear = fit.gold_only(first)[None] if first.gold_count else np.empty(0)
        heads.append(_head(Panel(first.centre, first.projection, first.unit, linear, [0]), share, GROUPS))
    return heads


def _experts(fits: list[Fit]) -> list[tuple[int, Fit]]:
    blind = [each for each in fits if each.gold_count and not each.informed]
    informed = [(_INFORMED, each) for each in fits if each.informed]
    return [(kind, each) for each in blind for kind in (_GOLD_ONLY, _BLIND)] + informed


def _head(panel: Panel, weights: np.ndarray, split: int) -> Arrays:
    """As `apply_head` reads it. It is float64, since the bias cancels the features' large offsets."""
    if not panel.linear.size:
        return _SILENT
    linear = np.tensordot(weights, panel.linear[:, split], axes=1)
    head = {"prompt_weight": np.array([weights @ panel.prompt_weights], float)}
    if panel.unit:
        basis = {"head_centre": panel.centre, "head_projection": panel.projection}
        return head | basis | {"head_weight": np.ascontiguousarray(linear[:-1].T), "head_bias": linear[-1]}
    weight = np.ascontiguousarray((panel.projection @ linear[:-1]).T)
    return head | {"head_weight": weight, "head_bias": linear[-1] - weight @ panel.centre}
