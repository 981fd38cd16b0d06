"""How far a long piece of work has got."""

import json
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

_EVERY_S = 0.5


@dataclass(frozen=True)
class Step:
    activity: str
    done: int
    total: int
    remaining_s: float | None


class ProgressCallback:
    """Told how a pass is going. This one ignores it."""

    def phase(self, name: str) -> AbstractContextManager[object]:
        return nullcontext()

    def advance(self, done: int, total: int) -> None:
        """May raise, to cancel the pass."""

    def time_spent(self) -> float:
        """As a share of the time allowed."""
        return 0.0


class ProgressFile(ProgressCallback):
    """For the launcher to show."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._activity = ""
        self._written = 0.0
        self._first: tuple[float, int] | None = None  # when this piece's first step ended, and its count

    def begin(self, activity: str) -> None:
        self._activity, self._first = activity, None

    def advance(self, done: int, total: int) -> None:
        """The pace is taken from the first step on, since loading or other work may come before it."""
        now = time.monotonic()
        since, before = self._first = self._first or (now, done)
        if done >= total:
            self.end()
        elif now - self._written >= _EVERY_S:
            self._written = now
            remaining_s = (now - since) * (total - done) / (done - before) if done > before else None
            with suppress(OSError):  # a full disk is for the writers that matter to report
                self._path.write_text(json.dumps(asdict(Step(self._activity, done, total, remaining_s))))

    def end(self) -> None:
        self._first = None
        self._path.unlink(missing_ok=True)


def read_step(path: Path) -> Step | None:
    try:
        return Step(**json.loads(path.read_text()))
    except (FileNotFoundError, json.JSONDecodeError):  # finished, or being written
        return None
