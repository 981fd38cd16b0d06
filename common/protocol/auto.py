"""The moment head's messages. Each reply is complete in itself, so a device keeps nothing between them.

Shapes: d raw features, k projected features, C classes, G groups of folds, S = G + 1 splits, T tracks of
self-training. Split s < G hides the gold labels of group s, and the last split hides none. z is a prior's
logits: a prompt's, or nearness to the classes' names. A *row* is ``[f, z, 1]``, so a weighted sum of rows
carries the features, the prior and the total weight. Devices leave z out unless it is a prompt's.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

from fewfed.common.data.examples import FOLDS, HELD_OUT_FOLDS
from fewfed.common.models.ref import ModelRef
from fewfed.common.protocol.message import Array, Reply, Request, Rows, Scope, Sizes
from fewfed.common.protocol.model import NONE

GROUPS = FOLDS // HELD_OUT_FOLDS  # Group 0 is the validation fold.
SPLITS = GROUPS + 1


class MomentSums(Reply):
    devices: Annotated[float, Array(least=0, most=1)] = 0  # that have examples
    count: Rows = 0
    labelled: Rows = 0
    sum: Annotated[np.ndarray, Array("width", dtype=np.float64)] = NONE
    scatter: Annotated[np.ndarray, Array("packed", dtype=np.float64)] = NONE  # about zero
    z: Annotated[np.ndarray, Array("classes", dtype=np.float64)] = NONE  # the prompt's logits


class FeatureMoments(Request[MomentSums]):
    """Of the raw features. Only this first request costs a pass over the examples."""

    verb, phase, reply = "moments", "sums", MomentSums

    def sizes(self, scope: Scope) -> Sizes:
        return super().sizes(scope) | {"packed": _triangle(scope.width)}

    def possible(self, reply: MomentSums, rows: int) -> bool:
        return _counts_examples(reply.count, reply.scatter)


class Track(NamedTuple):
    """One course of self-training: what gives its soft labels, and the settings that it wants scored.

    Setting (m, a, b) is ``scales[a] * candidate m + prior_weights[b] * (z - offset) + log shares``.
    """

    teacher: np.ndarray  # [S, k + 1, C]
    teacher_prior_weight: float
    candidates: np.ndarray  # [M, G, k + 1, C]
    prior_weights: list[float]
    prior_offset: np.ndarray  # [S, C], like the next
    log_shares: np.ndarray


class Scores(Reply):
    """Of gold rows, each under the split that hides it."""

    scored: Rows = 0
    log_likelihood: Annotated[np.ndarray, Array("settings", compared=False)] = NONE
    hits: Annotated[np.ndarray, Array("settings")] = NONE


class ClassSums(Scores):
    """Its settings are those of each track in turn, flattened."""

    count: Rows = 0
    scatter: Annotated[np.ndarray, Array("packed")] = NONE  # of f
    soft: Annotated[np.ndarray, Array("tracks", SPLITS, "classes", "row")] = NONE  # rows, by soft label
    gold: Annotated[np.ndarray, Array(GROUPS, "classes", "row")] = NONE  # rows, by gold label
    gold_scatter: Annotated[np.ndarray, Array(GROUPS, "packed")] = NONE


class SumClasses(Request[ClassSums]):
    """Of the features f = (x - centre) @ projection, with held-out scores if there are `candidates`."""

    verb, reply = "sums", ClassSums

    centre: np.ndarray
    projection: np.ndarray
    unit: bool  # f is scaled to length 1
    prompted: bool
    names: np.ndarray = NONE  # [k, C]: z = f @ names
    scales: list[float]

    # The tracks' fields, stacked.
    teachers: np.ndarray
    teacher_prior_weights: list[float]
    candidates: np.ndarray = NONE
    candidate_counts: list[int]
    prior_weights: list[list[float]]
    prior_offsets: np.ndarray
    log_shares: np.ndarray

    @classmethod
    def of(cls, tracks: Sequence[Track], **shared: Any) -> Self:
        each = Track(*zip(*tracks, strict=True))._asdict()
        return cls(
            teachers=np.stack(each["teacher"], dtype=np.float32),
            teacher_prior_weights=each["teacher_prior_weight"],
            candidates=np.concatenate(each["candidates"], dtype=np.float32),
            candidate_counts=list(map(len, each["candidates"])),
            prior_weights=each["prior_weights"],
            prior_offsets=np.stack(each["prior_offset"]),
            log_shares=np.stack(each["log_shares"]),
            **shared,
        )

    @property
    def tracks(self) -> list[Track]:
        candidates = np.split(self.candidates, np.cumsum(self.candidate_counts)[:-1])
        rest = self.prior_weights, self.prior_offsets, self.log_shares
        return list(map(Track, self.teachers, self.teacher_prior_weights, candidates, *rest))

    @property
    def grids(self) -> list[tuple[int, int, int]]:
        """The shape of each track's settings."""
        return [(len(track.candidates), len(self.scales), len(track.prior_weights)) for track in self.tracks]

    def sizes(self, scope: Scope) -> Sizes:
        classes, width = len(scope.setup.task.classes), self.projection.shape[1]
        return {
            "tracks": len(self.teachers),
            "classes": classes,
            "row": width + classes * self.prompted + 1,
            "packed": _triangle(width),
            "settings": int(np.prod(self.grids, axis=1).sum()),
        }

    def possible(self, reply: ClassSums, rows: int) -> bool:
        return _counts_examples(reply.count, reply.soft)


class Panel(NamedTuple):
    """The experts that read one model. Expert e gives ``[f, 1] @ linear[e] + prompt_weights[e] * z``."""

    centre: np.ndarray
    projection: np.ndarray
    unit: bool
    linear: np.ndarray  # [E, G or S, k + 1, C]
    prompt_weights: list[float]


class ScoreBlends(Request[Scores]):
    """Held-out scores of weighted sums of experts' logits. It reads gold rows, by one model at a time."""

    verb, phase, reply = "blends", "sums", Scores

    blends: np.ndarray  # [settings, all the panels' experts]
    refs: list[ModelRef]  # of each panel's model, whose arrays are those of that member of the run's model

    # The panels' fields. Their arrays differ in size, so they are flattened and joined.
    arrays_joined: np.ndarray
    shapes: list[list[list[int]]]
    units: list[bool]
    prompt_weights: list[list[float]]

    @classmethod
    def of(cls, panels: Sequence[Panel], refs: list[ModelRef], blends: np.ndarray) -> Self:
        arrays = [(panel.centre, panel.projection, panel.linear[:, :GROUPS]) for panel in panels]
        return cls(
            blends=blends,
            refs=refs,
            arrays_joined=np.concatenate([each.ravel() for own in arrays for each in own]),
            shapes=[[list(each.shape) for each in own] for own in arrays],
            units=[panel.unit for panel in panels],
            prompt_weights=[panel.prompt_weights for panel in panels],
        )

    @property
    def panels(self) -> list[Panel]:
        shapes = [shape for own in self.shapes for shape in own]
        parts = np.split(self.arrays_joined, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        arrays = list(map(np.reshape, parts, shapes))
        return list(map(Panel, arrays[::3], arrays[1::3], self.units, arrays[2::3], self.prompt_weights))

    def sizes(self, scope: Scope) -> Sizes:
        return {"settings": len(self.blends)}


class Teach(Request[Reply]):
    """Label the pool with this model, and note how it does on held-out labels, for `Score` to compare."""

    verb = "teach"

    pools: list[str]  # the devices that label


def _counts_examples(count: float, sums: np.ndarray) -> bool:
    return count % 1 == 0 and bool(count or not sums.any())


def _triangle(size: int) -> int:
    return size * (size + 1) // 2
