"""The device half of the moment head: sums over examples, in memory that does not grow with their number.

Shapes are as in `common.protocol.auto`. A bad block raises ValueError.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fewfed.common.data.examples import FOLDS
from fewfed.common.portable.head import softmax
from fewfed.common.protocol.auto import (
    GROUPS,
    SPLITS,
    ClassSums,
    MomentSums,
    Panel,
    Scores,
    SumClasses,
    Track,
)

_CHUNK_ROWS = 256
# A held-out label is taken to be random this often, so that one wrong label cannot veto a candidate.
_LABEL_NOISE = 0.02
_ROUNDING = 1e-6  # A spread below this fraction of a feature's mean is rounding, not signal.
_STEP = 2.0**-24  # A device's sums are trusted no more finely than this.
_MANY_DEVICES = 1024


@dataclass(frozen=True)
class Block:
    """Some of a device's examples."""

    x: np.ndarray  # [n, d] features
    z: np.ndarray | None  # [n, C] logits of the label words; None without a prompt
    gold: np.ndarray  # [n] class index, or -1 where there is no label
    fold: np.ndarray  # [n] in 0..7, the same for a row wherever it is held


def feature_moments(blocks: Iterable[Block], classes: int) -> MomentSums:
    total: dict[str, Any] = defaultdict(float)
    for chunk in _chunks(blocks, classes):
        x = chunk.x
        _add(total, count=len(x), labelled=(chunk.gold >= 0).sum(), sum=x.sum(axis=0), scatter=x.T @ x)
        if chunk.z is not None:
            _add(total, z=chunk.z.sum(axis=0))
    return MomentSums(devices=1, scatter=pack(total.pop("scatter")), **total) if total else MomentSums()


def class_sums(request: SumClasses, blocks: Iterable[Block]) -> ClassSums:
    classes, tracks = request.teachers.shape[-1], request.tracks
    total: dict[str, Any] = defaultdict(float)
    for chunk in _chunks(blocks, classes):
        inputs, z, group = _projected(request, chunk, classes)
        f, known = inputs[:, :-1], group >= 0
        rows = np.hstack([f, z, inputs[:, -1:]]) if request.prompted else inputs
        z = f @ request.names if request.names.size else z

        labels = softmax(np.stack([inputs @ each.teacher + each.teacher_prior_weight * z for each in tracks]))
        for split in range(SPLITS):
            # Hidden gold rows keep their soft label, so all splits share the one scatter matrix.
            shown = known & (group != split)
            labels[:, split, shown] = np.eye(classes)[chunk.gold[shown]]
        _add(total, count=len(f), scatter=pack(f.T @ f), soft=labels.swapaxes(-1, -2) @ rows)

        if known.any():
            gold = np.zeros((GROUPS, classes, rows.shape[1]))
            np.add.at(gold, (group[known], chunk.gold[known]), rows[known])
            scatters = [pack(f[group == each].T @ f[group == each]) for each in range(GROUPS)]
            _add(total, gold=gold, gold_scatter=np.stack(scatters))
        for held_out in np.unique(group[known]) if request.candidates.size else ():
            mine = group == held_out
            settings = _settings(tracks, request.scales, held_out, inputs[mine], z[mine])
            _add(total, **_scores(settings, chunk.gold[mine]))
    return ClassSums(**total)


def held_out_logits(panel: Panel, gold: Iterable[Block]) -> np.ndarray:
    """[experts, rows, C], each gold row under the split that hides it."""
    classes, parts = panel.linear.shape[-1], []
    for chunk in _chunks(gold, classes):
        inputs, z, group = _projected(panel, chunk, classes)
        parts.append(np.multiply.outer(panel.prompt_weights, z))
        for split in range(GROUPS):
            parts[-1][:, group == split] += inputs[group == split] @ panel.linear[:, split]
    return np.concatenate(parts, axis=1)


def blend_scores(blends: np.ndarray, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> Scores:
    """A batch is all the experts' `held_out_logits` of some rows, and those rows' labels."""
    total: dict[str, Any] = defaultdict(float)
    for logits, gold in batches:
        _add(total, **_scores((np.tensordot(blend, logits, axes=1)[None] for blend in blends), gold))
    return Scores(**total)


def covariance_of(total: MomentSums) -> np.ndarray:
    centre = total.sum / total.count
    return unpack(total.scatter) / total.count - np.outer(centre, centre)


def standardising(total: MomentSums) -> np.ndarray:
    """What gives each feature a variance of 1, or 0 for a constant one."""
    rows, centre, variance = total.count, total.sum / total.count, covariance_of(total).diagonal()
    # Each device adds a step of error. Allowing for the most there could be keeps the split out of it.
    floor = max(total.devices, min(rows, _MANY_DEVICES)) * _STEP * (1 + 2 * abs(centre)) / rows
    live = variance > np.maximum(floor, (_ROUNDING * centre) ** 2)
    return live / np.sqrt(np.where(live, variance, 1))


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def pack(symmetric: np.ndarray) -> np.ndarray:
    """The upper triangles of [..., n, n] matrices, as [..., n (n + 1) / 2]."""
    return symmetric[..., ~np.tri(symmetric.shape[-1], k=-1, dtype=bool)]


def unpack(triangle: np.ndarray) -> np.ndarray:
    """The inverse of `pack`, in float64."""
    size = int(np.sqrt(2 * triangle.shape[-1]))
    upper = ~np.tri(size, k=-1, dtype=bool)
    symmetric = np.empty((*triangle.shape[:-1], size, size))
    symmetric[..., upper] = triangle
    symmetric.swapaxes(-1, -2)[..., upper] = triangle
    return symmetric


def _chunks(blocks: Iterable[Block], classes: int) -> Iterator[Block]:
    """Checked float64 pieces of bounded size, with each example's logits centred on zero."""
    for block in blocks:
        for first in range(0, len(block.x), _CHUNK_ROWS):
            part = slice(first, first + _CHUNK_ROWS)
            x, gold, fold = block.x[part].astype(np.float64), block.gold[part], block.fold[part]
            z = None if block.z is None else block.z[part].astype(np.float64)
            if not np.isfinite(x).all() or (z is not None and not np.isfinite(z).all()):
                raise ValueError("Features or logits hold NaN or infinity; check the model and its inputs.")
            if z is not None and z.shape != (len(x), classes):
                raise ValueError(f"Logits have shape {z.shape}; give one for each of {classes} classes.")
            if gold.min() < -1 or gold.max() >= classes:
                raise ValueError(f"Gold labels span {gold.min()}..{gold.max()}; use -1..{classes - 1}.")
            if fold.min() < 0 or fold.max() >= FOLDS:
                raise ValueError(f"Folds span {fold.min()}..{fold.max()}; use 0..{FOLDS - 1}.")
            yield Block(x, None if z is None else z - z.mean(axis=1, keepdims=True), gold, fold)


def _projected(basis: SumClasses | Panel, chunk: Block, classes: int) -> tuple[np.ndarray, ...]:
    """``[f, 1]``, the prompt's logits or zeros, and each row's group: -1 where it has no label."""
    if chunk.x.shape[1] != len(basis.projection):
        raise ValueError(f"Got {chunk.x.shape[1]} features, not {len(basis.projection)}; use the same model.")
    f = (chunk.x - basis.centre) @ basis.projection
    inputs = np.hstack([unit_rows(f) if basis.unit else f, np.ones((len(f), 1))])
    z = np.zeros((len(f), classes)) if chunk.z is None else chunk.z
    return inputs, z, np.where(chunk.gold >= 0, chunk.fold // (FOLDS // GROUPS), -1)


def _settings(
    tracks: list[Track], scales: list[float], split: int, inputs: np.ndarray, z: np.ndarray
) -> Iterator[np.ndarray]:
    """The logits [prior weights, rows, C] of each candidate at each scale."""
    for track in tracks:
        rest = np.multiply.outer(track.prior_weights, z - track.prior_offset[split]) + track.log_shares[split]
        for candidate in track.candidates[:, split]:
            logits = inputs @ candidate
            yield from (scale * logits + rest for scale in scales)


def _scores(settings: Iterable[np.ndarray], gold: np.ndarray) -> dict[str, Any]:
    """The summed log likelihood and hits of each setting, from batches of their logits."""
    log_likelihood, hits = [], []
    for logits in settings:
        of_truth = softmax(logits)[:, np.arange(len(gold)), gold]
        noisy = (1 - _LABEL_NOISE) * of_truth + _LABEL_NOISE / logits.shape[-1]
        log_likelihood.append(np.log(noisy).sum(axis=-1))
        hits.append((logits.argmax(axis=-1) == gold).sum(axis=-1, dtype=np.float64))
    return {
        "scored": len(gold),
        "log_likelihood": np.concatenate(log_likelihood),
        "hits": np.concatenate(hits),
    }


def _add(total: dict[str, Any], **parts: Any) -> None:
    for name, part in parts.items():
        total[name] += part
