"""What a saved model leads one to expect of the rows that it will serve."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from fewfed.common.models.bundle import read_task, read_tensors
from fewfed.common.portable.familiar import FALSE_ALARMS, LIMIT
from fewfed.common.stats.serving import WIDTH, Reference

PARTS = 5  # of a number's range, which stand for classes


def reference_of(run: Path) -> Reference:
    task, tensors = read_task(run), read_tensors(run)
    edges = np.linspace(task.range[0], task.range[1], PARTS + 1) if task.range else np.empty(0)
    return Reference(
        classes=[f"{low:g} to {high:g}" for low, high in pairwise(edges)] or task.classes,
        shares=tensors["usual_shares"].tolist() if "usual_shares" in tensors else None,
        unfamiliar=FALSE_ALARMS if LIMIT in tensors else None,
        whitened=min(WIDTH, len(tensors["usual_axes"].T)) if "usual_axes" in tensors else 0,
        numbers=task.kind == "numbers",
    )
