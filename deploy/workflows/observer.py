"""How a workflow tells its caller what is going on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from fewfed.common.models.features import ProgressCallback


class Observer:
    """This one ignores it all."""

    def say(self, text: str) -> None:
        """A notice, in whole sentences."""

    def progress(self, activity: str) -> AbstractContextManager[ProgressCallback]:
        """Held for a pass over examples."""
        return nullcontext(ProgressCallback())

    def following(self, run: Path) -> AbstractContextManager[object]:
        """Held while rounds are written to that run folder."""
        return nullcontext()

    def left_out(self, notes: Sequence[str], faults: Sequence[str]) -> None:
        for note in [*notes, *(f"Skipped {fault}" for fault in faults)]:
            self.say(note)


SILENT = Observer()
