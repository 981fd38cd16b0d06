"""SHIM."""

from typing import Any


def worker_bytes(classifier: Any, batch: int) -> int:
    return classifier.worker_bytes(batch)
