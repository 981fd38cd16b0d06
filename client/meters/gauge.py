"""Joules so far, from a sensor that is polled while the device works."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fewfed.client.meters.sensors import Sensor

log = logging.getLogger(__name__)


@contextmanager
def polling(poll: Callable[[], None], period_s: float) -> Iterator[None]:
    """In a thread, for as long as the block lasts."""
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(period_s):
            poll()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()


class Gauge:
    def __init__(self, sensor: Sensor, clock: Callable[[], float] = time.monotonic) -> None:
        self.sensor, self._clock, self._lock = sensor, clock, threading.RLock()
        self.sound = True  # every reading of this spell of work succeeded
        self._joules, self._watts, self._read_at, self._warned = 0.0, 0.0, clock(), False

    def joules(self) -> float:
        """Power is taken to hold between readings, so that asking costs none."""
        with self._lock:
            if self.sensor.cumulative:
                self.poll()
                return self._joules
            return self._joules + self._watts * (self._clock() - self._read_at)

    def poll(self) -> None:
        with self._lock:
            try:
                reading = self.sensor.read()
            except (OSError, ValueError) as error:
                if not self._warned:
                    remedy = self.sensor.remedy
                    log.warning("Energy is modelled, since the sensor failed (%s): %s.", error, remedy)
                self.sound, self._warned = False, True
                return
            if self.sensor.cumulative:
                self._joules = reading
            else:
                self._hold(reading)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.sound = True
        self.poll()
        try:
            with polling(self.poll, self.sensor.period_s):
                yield
        finally:
            self._hold(0.0)

    def _hold(self, watts: float) -> None:
        now = self._clock()
        self._joules += self._watts * (now - self._read_at)
        self._watts, self._read_at = watts, now
