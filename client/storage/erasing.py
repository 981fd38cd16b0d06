"""Delete every row that a device holds, and what it has derived from them."""

from contextlib import closing, suppress
from pathlib import Path

from fewfed.client.storage.store import Store
from fewfed.common.database import shred
from fewfed.common.errors import DamagedError
from fewfed.common.models.cache import FeatureCache

_KEPT_NOTES = ("task", "energy")


def erase(folder: Path) -> None:
    """It works on a damaged store too. The store goes last, so that an interrupted erasure shows."""
    kept = {}
    with suppress(DamagedError), closing(Store(folder)) as store:
        kept = {name: note for name in _KEPT_NOTES if (note := store.note(name))}
    FeatureCache(folder / "cache", 0).erase()
    for path in [*folder.glob("snapshots/*"), *folder.glob("personal/**/*")]:
        if path.is_file():
            shred(path)
    for log in folder.glob("logs/worker.*"):  # it may quote a row, and the worker holds it open
        log.write_bytes(b"")
    with closing(Store(folder, afresh=True)) as store:
        for name, note in kept.items():
            store.set_note(name, note)
