"""How a round's pseudo labels went. Like test scores, these figures are reported and steer nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fewfed.common.protocol.payload import Payload
from fewfed.server.run.folder import RunFolder


def labelling_figures(
    records: Sequence[Mapping[str, Any]], folder: RunFolder, hidden: Mapping[str, Sequence[int]]
) -> dict[str, float | None]:
    """No message carries a pseudo label: their accuracy is read from emulated devices' own snapshots."""
    labellers = [record for record in records if "status" in record and "pseudo" in record]
    hits: list[bool] = []
    for record in labellers:
        path = folder.device(record["name"]) / "snapshots" / str(record.get("snapshot"))
        if record["name"] in hidden and path.name == record.get("snapshot") and path.is_file():
            snapshot = Payload.from_bytes(path.read_bytes()).arrays
            truth = np.array(hidden[record["name"]])[snapshot["pseudo_ids"] - 1]  # a store's ids start at 1
            hits += (truth == snapshot["pseudo_labels"])[truth >= 0].tolist()
    pool = sum(record["pool"] for record in labellers)
    return {
        "pseudo_coverage": sum(record["pseudo"] for record in labellers) / pool if pool else None,
        "pseudo_accuracy": float(np.mean(hits)) if hits else None,
    }
