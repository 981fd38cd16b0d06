"""Which row is most worth a label now: the one that stands for most rows that no label stands for yet."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np

from fewfed.common.seeds import generator
from fewfed.common.stats.picking import nearest_centres, spread_out

_WIDTH = 0.5  # of the kernel, in cosine distance
_NEAR_SHARE, _FEWEST_NEAR = 1 / 16, 16  # of the rows, that one can stand for
_SURE = 0.2  # the weight of a row whose guess is certain, beside a doubt of 0 to 1
_GROUPS, _TYPICAL = 8, 3


class Sample:
    """Some rows, and how alike each is to its nearest neighbours."""

    def __init__(self, keys: Sequence[int], features: np.ndarray) -> None:
        self.keys, self._points = keys, spread_out(features).astype(np.float32)
        cosines = self._points @ self._points.T
        count = min(len(keys), max(_FEWEST_NEAR, int(_NEAR_SHARE * len(keys))))
        self._near = np.argpartition(cosines, -count, axis=1)[:, -count:].copy()
        self._likeness = np.exp((np.take_along_axis(cosines, self._near, axis=1) - 1) / _WIDTH)

    def best(
        self, taken: Collection[int], unusable: Collection[int], doubt: Mapping[int, float]
    ) -> int | None:
        """Greedy facility location, where rows count by the doubt in their guess. None if all are taken."""
        done = np.array([key in taken for key in self.keys])
        if not (free := ~done & [key not in unusable for key in self.keys]).any():
            return None
        covered = np.zeros(len(self.keys), np.float32)
        np.maximum.at(covered, self._near[done].ravel(), self._likeness[done].ravel())
        weights = _SURE + np.array([doubt.get(key, 0.5) for key in self.keys], np.float32)
        gains = (np.maximum(self._likeness - covered[self._near], 0) * weights[self._near]).sum(axis=1)
        return self.keys[int(np.where(free, gains, -1).argmax())]

    @cached_property
    def groups(self) -> list[tuple[float, list[int]]]:
        """Each cluster's share of the rows, the largest first, and the keys of its most typical ones."""
        points, count = self._points, min(_GROUPS, max(1, len(self.keys) // _TYPICAL))
        centres = nearest_centres(points, np.ones(len(points)), points[:0], count, generator("groups"))
        members, groups = (points @ points[centres].T).argmax(axis=1), []
        for rows in (np.flatnonzero(members == each) for each in np.unique(members)):
            typical = rows[np.argsort(-points[rows] @ points[rows].mean(axis=0))[:_TYPICAL]]
            groups.append((len(rows) / len(points), [self.keys[at] for at in typical]))
        return sorted(groups, reverse=True)
