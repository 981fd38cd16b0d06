"""The model that a device serves. A link names it, so that a switch is atomic."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from fewfed.common.errors import InputError
from fewfed.common.files import Subpath, reading, sync, write_atomically
from fewfed.common.models.bundle import bundle_id, read_task, read_tensors, unbundle
from fewfed.common.models.source import Source
from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.schema import Task

_REMEDY = "Leave the device up, and its fleet sends the model again."


@dataclass(frozen=True)
class Served:
    path: Path  # the device's folder
    _link = Subpath("served")

    @property
    def id(self) -> str | None:
        return self._link.resolve().name if self._link.exists() else None

    def current(self) -> tuple[Path, int | None]:
        """A folder that reads like a run's, and the level that suits this device."""
        if not os.path.lexists(self._link):
            raise InputError(
                "No model has been published to this device yet. Run `fewfed run --fleet` on the server."
            )
        folder = self._link.resolve()
        with reading(folder / "served.json", _REMEDY):
            return folder, json.loads((folder / "served.json").read_bytes())["level"]

    def verified_task(self) -> Task | None:
        """None if nothing has been published. Reads all of the model's files."""
        if not os.path.lexists(self._link):
            return None
        folder, _ = self.current()
        read_tensors(folder)
        return read_task(folder)

    def switch(self, bundle: Payload, source: Source, level: int | None) -> None:
        """The model before it stays, since a prediction may be reading it."""
        models, name, before = self.path / "models", bundle_id(bundle), self.id
        unbundle(bundle, source, models / name)
        write_atomically(models / name / "served.json", json.dumps({"level": level}).encode())
        (draft := self.path / ".served").unlink(missing_ok=True)
        draft.symlink_to(Path("models") / name)
        draft.replace(self._link)
        sync(self.path)  # before the model that the old link named can go
        for folder in models.iterdir():
            if folder.name not in (name, before):
                shutil.rmtree(folder)
