"""What each phase of a request cost. A phase inside another is charged to the inner one alone."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


class PeakMemory:
    """This process's peak resident memory, where the system reports it."""

    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        self._proc = proc

    def take_bytes(self) -> int | None:
        """The peak since the last call."""
        try:
            peak = re.search(r"VmHWM:\s*(\d+) kB", (self._proc / "status").read_text())
        except OSError:
            return None
        with suppress(OSError):  # if it cannot be reset, the figure is the peak so far
            (self._proc / "clear_refs").write_text("5")
        return int(peak[1]) * 1024 if peak else None


class Meter:
    def __init__(
        self,
        flops: Callable[[], int],
        memory: PeakMemory | None,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.process_time,
        joules: Callable[[], float] | None = None,
    ) -> None:
        self.phases: dict[str, dict[str, Any]] = {}
        self._counters: dict[str, Callable[[], float]] = {"time_s": clock, "cpu_s": cpu_clock, "flops": flops}
        self._counters |= {"measured_j": joules} if joules else {}
        self._memory = memory
        self._open: list[str] = []
        self._readings: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._charge()
        self._open.append(name)
        try:
            yield
        finally:
            self._charge()
            self._open.pop()

    def _charge(self) -> None:
        before, self._readings = self._readings, {name: read() for name, read in self._counters.items()}
        if not self._open:
            return
        cost = self.phases.setdefault(self._open[-1], {**dict.fromkeys(before, 0), "peak_rss_bytes": None})
        for name, reading in self._readings.items():
            cost[name] = round(cost[name] + reading - before[name], 6)
        if self._memory and (peak := self._memory.take_bytes()):
            cost["peak_rss_bytes"] = max(peak, cost["peak_rss_bytes"] or 0)
