"""The device half of the moment head: sums over examples, and nothing else.

A request without ``projection`` asks for the moments of the raw features. One with it asks for class sums of
the projected features, and for held-out scores if it also has ``candidates``. Each reply is complete in
itself, so a device keeps nothing between requests.

Shapes: d raw features, k projected features, C classes, G groups of folds, S = G + 1 splits. Split s < G
hides the gold labels of group s, and the last split hides none. A *row* is ``[f, z, 1]``, so a weighted sum
of rows carries the features, the prompt's logits (zeros without a prompt) and the total weight.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from fewfed.common.data.examples import FOLDS, HELD_OUT_FOLDS
from fewfed.common.protocol.payload import Arrays

GROUPS = FOLDS // HELD_OUT_FOLDS  # Group 0 is the validation fold.
SPLITS = GROUPS + 1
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


def sums(request: Arrays, blocks: Iterable[Block]) -> Arrays:
    """Answer a request in one pass over ``blocks``, in memory that does not grow with their number.

    A device without examples replies with a ``count`` of zero alone. Raises ValueError on a bad block.
    """
    chunks = _chunks(blocks, classes=int(request["classes"][0]))
    reply = _class_sums(request, chunks) if "projection" in request else _moments(chunks)
    return reply or {"count": np.zeros(1)}


def softmax(logits: np.ndarray) -> np.ndarray:
    """Softmax over the last axis."""
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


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


def _moments(chunks: Iterable[Block]) -> Arrays:
    """``count`` and ``labelled`` [1], ``sum`` [d], and the packed ``scatter`` about zero, all in float64.

    With a prompt there is also ``z`` [C], the sum of its logits. Different devices' replies add up.
    """
    total: Arrays = {}
    for chunk in chunks:
        x = chunk.x
        _add(total, {"count": np.array([float(len(x))]), "sum": x.sum(axis=0), "scatter": x.T @ x})
        _add(total, {"labelled": np.array([float((chunk.gold >= 0).sum())])})
        if chunk.z is not None:
            _add(total, {"z": chunk.z.sum(axis=0)})
    return total and total | {"scatter": pack(total["scatter"])}


def _class_sums(request: Arrays, chunks: Iterable[Block]) -> Arrays:
    """``count`` [1], packed ``scatter`` of f, and ``soft`` [S, C, k + C + 1]: rows summed by soft label.

    A device with gold labels adds `_gold_sums`, and `_scores` if there are candidates.
    """
    classes = int(request["classes"][0])
    projection = request["projection"].astype(np.float64)
    total: Arrays = {}
    for chunk in chunks:
        if chunk.x.shape[1] != len(projection):
            raise ValueError(f"Got {chunk.x.shape[1]} features, not {len(projection)}; use the same model.")
        f = (chunk.x - request["centre"]) @ projection
        f = unit_rows(f) if "unit" in request else f
        z = np.zeros((len(f), classes)) if chunk.z is None else chunk.z
        ones = np.ones((len(f), 1))
        rows, inputs = np.hstack([f, z, ones]), np.hstack([f, ones])
        group = np.where(chunk.gold >= 0, chunk.fold // (FOLDS // GROUPS), -1)

        labels = softmax(inputs @ request["teacher"] + request["teacher_prompt_weight"] * z)
        for split in range(SPLITS):
            # Hidden gold rows keep their soft label, so all splits share the one scatter matrix.
            shown = (group >= 0) & (group != split)
            labels[split, shown] = np.eye(classes)[chunk.gold[shown]]
        _add(
            total, {"count": ones.sum(axis=0), "scatter": pack(f.T @ f), "soft": labels.swapaxes(1, 2) @ rows}
        )

        if (group >= 0).any():
            _add(total, _gold_sums(rows, chunk.gold, group, classes))
        if "candidates" in request:
            for held_out in np.unique(group[group >= 0]):
                mine = group == held_out
                _add(total, _scores(request, held_out, inputs[mine], z[mine], chunk.gold[mine]))
    return {name: np.ascontiguousarray(array, dtype=np.float32) for name, array in total.items()}


def _gold_sums(rows: np.ndarray, gold: np.ndarray, group: np.ndarray, classes: int) -> Arrays:
    """Per group: ``gold`` [G, C, k + C + 1], rows summed by label, and the packed ``gold_scatter`` of f."""
    by_class = np.zeros((GROUPS, classes, rows.shape[1]))
    known = group >= 0
    np.add.at(by_class, (group[known], gold[known]), rows[known])
    features = [rows[group == g, : -classes - 1] for g in range(GROUPS)]
    return {"gold": by_class, "gold_scatter": np.stack([pack(f.T @ f) for f in features])}


def _scores(request: Arrays, split: int, inputs: np.ndarray, z: np.ndarray, gold: np.ndarray) -> Arrays:
    """Summed ``log_likelihood`` and ``hits``, each [M, A, B], of gold rows that ``split`` has not seen.

    Entry (m, a, b) has logits ``scales[a] * candidate m + prompt_weights[b] * (z - offset) + log shares``.
    """
    count, classes = z.shape
    prompt = request["prompt_weights"][:, None, None] * (z - request["prompt_offset"][split])
    rest = prompt + request["log_shares"][split]
    log_likelihood, hits = [], []
    for candidate in request["candidates"][:, split]:
        probabilities = softmax(request["scales"][:, None, None, None] * (inputs @ candidate) + rest)
        of_truth = probabilities[..., np.arange(count), gold]
        log_likelihood.append(np.log((1 - _LABEL_NOISE) * of_truth + _LABEL_NOISE / classes).sum(axis=-1))
        hits.append((probabilities.argmax(axis=-1) == gold).sum(axis=-1, dtype=np.float64))
    return {
        "scored": np.array([float(count)]),
        "log_likelihood": np.stack(log_likelihood),
        "hits": np.stack(hits),
    }


def _add(total: Arrays, part: Arrays) -> None:
    for name, array in part.items():
        if name in total:
            total[name] += array
        else:
            total[name] = array
