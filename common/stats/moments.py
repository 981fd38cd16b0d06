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
from fewfed.common.protocol.auto import GROUPS, SPLITS, ClassSums, MomentSums, SumClasses

_CHUNK_ROWS = 256
# A held-out label is taken to be random this often, so that one wrong label cannot veto a candidate.
_LABEL_NOISE = 0.02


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
    classes, projection = request.teacher.shape[-1], request.projection.astype(np.float64)
    total: dict[str, Any] = defaultdict(float)
    for chunk in _chunks(blocks, classes):
        if chunk.x.shape[1] != len(projection):
            raise ValueError(f"Got {chunk.x.shape[1]} features, not {len(projection)}; use the same model.")
        f = (chunk.x - request.centre) @ projection
        f = unit_rows(f) if request.unit else f
        z = np.zeros((len(f), classes)) if chunk.z is None else chunk.z
        ones = np.ones((len(f), 1))
        rows, inputs = np.hstack([f, z, ones]), np.hstack([f, ones])
        group = np.where(chunk.gold >= 0, chunk.fold // (FOLDS // GROUPS), -1)

        labels = softmax(inputs @ request.teacher + request.teacher_prompt_weight * z)
        for split in range(SPLITS):
            # Hidden gold rows keep their soft label, so all splits share the one scatter matrix.
            shown = (group >= 0) & (group != split)
            labels[split, shown] = np.eye(classes)[chunk.gold[shown]]
        _add(total, count=len(f), scatter=pack(f.T @ f), soft=labels.swapaxes(1, 2) @ rows)

        if (known := group >= 0).any():
            gold = np.zeros((GROUPS, classes, rows.shape[1]))
            np.add.at(gold, (group[known], chunk.gold[known]), rows[known])
            scatters = [pack(f[group == each].T @ f[group == each]) for each in range(GROUPS)]
            _add(total, gold=gold, gold_scatter=np.stack(scatters))
        for held_out in np.unique(group[known]) if request.candidates.size else ():
            mine = group == held_out
            log_likelihood, hits = _scores(request, held_out, inputs[mine], z[mine], chunk.gold[mine])
            _add(total, scored=mine.sum(), log_likelihood=log_likelihood, hits=hits)
    return ClassSums(**total)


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


def _scores(
    request: SumClasses, split: int, inputs: np.ndarray, z: np.ndarray, gold: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The summed log likelihood and hits of gold rows that ``split`` has not seen."""
    count, classes = z.shape
    prompt = request.prompt_weights[:, None, None] * (z - request.prompt_offset[split])
    rest = prompt + request.log_shares[split]
    log_likelihood, hits = [], []
    for candidate in request.candidates[:, split]:
        probabilities = softmax(request.scales[:, None, None, None] * (inputs @ candidate) + rest)
        of_truth = probabilities[..., np.arange(count), gold]
        log_likelihood.append(np.log((1 - _LABEL_NOISE) * of_truth + _LABEL_NOISE / classes).sum(axis=-1))
        hits.append((probabilities.argmax(axis=-1) == gold).sum(axis=-1, dtype=np.float64))
    return np.stack(log_likelihood), np.stack(hits)


def _add(total: dict[str, Any], **parts: Any) -> None:
    for name, part in parts.items():
        total[name] += part
