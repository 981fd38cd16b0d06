"""An emulated device's share as a stream that advances by round."""

from collections.abc import Iterator

import numpy as np

from fewfed.common.recipe.schema import Stream
from fewfed.common.seeds import generator

_AT_ONCE = 256


def arrivals(
    labels: np.ndarray, seen: int, clock: int, settings: Stream, seed: object
) -> Iterator[np.ndarray]:
    """Positions in the share, from the `seen`-th arrival to the last of round `clock`, in batches."""
    size = len(labels)
    due = clock * size // (settings.period or 1)
    while seen < due:
        lap, start = divmod(seen, size)
        random = generator(seed, "lap", lap)
        order = np.arange(size) if settings.order == "file" else random.permutation(size)
        if settings.order == "class":
            turns = random.permutation(labels.max() + 2)
            order = order[np.argsort(turns[labels[order]], kind="stable")]
        batch = order[start : start + min(_AT_ONCE, due - seen)]
        seen += len(batch)
        yield batch
