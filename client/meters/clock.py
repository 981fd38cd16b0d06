"""One request's time: how much of it is spent, and the waits that slow a worker down."""

import os
import time
from collections.abc import Callable

from fewfed.client.settings import DeviceSettings

_NAP_S = 0.2


class CancelledError(Exception):
    """Nobody is waiting for the reply any more."""


class Clock:
    """A worker slows itself by sleeping between steps. That needs no privilege, and stops no process."""

    def __init__(
        self,
        settings: DeviceSettings,
        flops: Callable[[], int],
        size_bytes: int,
        deadline_s: float,
        left_s: float,
    ) -> None:
        """`left_s` is what remains of the deadline. The reply is taken to be the size of the request."""
        self._settings, self._flops, self._size_bytes = settings, flops, 2 * size_bytes
        self._deadline_s, self._left_s = deadline_s, max(min(left_s, deadline_s), 1e-9)
        self._began, self._cpu_began, self._flops_began = time.monotonic(), time.process_time(), flops()

    def spent(self) -> float:
        """An emulated board's time comes from counted work, so that every engine does the same work."""
        return max(self._elapsed_s() / self._left_s, self._modelled_s() / self._deadline_s)

    def keep_pace(self, wanted: Callable[[], bool]) -> None:
        share = self._settings.limits.cpu_share
        fair_s = (time.process_time() - self._cpu_began) / (share * (os.cpu_count() or 1)) if share < 1 else 0
        due_s = max(fair_s, self._modelled_s() if self._settings.throttled else 0)
        while wanted() and self._modelled_s() <= self._deadline_s:
            if (early_s := due_s - self._elapsed_s()) <= 0:
                return
            time.sleep(min(early_s, _NAP_S))
        raise CancelledError("the deadline passed")

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._began

    def _modelled_s(self) -> float:
        work = self._flops() - self._flops_began, self._size_bytes
        return self._settings.profile.time_s(*work) if self._settings.modelled else 0.0
