"""A store as it was when a stage began. Two masked totals that differed by one new row would reveal it."""

import json
from pathlib import Path

import numpy as np

from fewfed.client.storage.store import Store


class HeldStore(Store):
    """New rows and new labels wait for the next stage. A deleted row goes at once."""

    def __init__(self, folder: Path, stage: str) -> None:
        super().__init__(folder)
        held = json.loads(self.note("held") or b"{}")
        if held.get("stage") != stage:
            last = self.value("SELECT coalesce(max(id), 0) FROM examples")
            held = {"stage": stage, "last": last, "gold": [*super().gold().items()]}
            self.set_note("held", json.dumps(held).encode())
        self._last, self._gold = held["last"], dict[int, str](held["gold"])

    def gold(self) -> dict[int, str]:
        return {at: self._gold[at] for at in super().gold() if at in self._gold}

    def pool(self) -> np.ndarray:
        labelled_since = np.array([*super().gold().keys() - self._gold.keys()], np.int64)
        ids = np.union1d(super().pool(), labelled_since)
        return ids[ids <= self._last]
