"""A fair lock on a device's model, which training hands on between steps."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class FairLock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._issued = self._served = 0

    @contextmanager
    def taken(self) -> Iterator[None]:
        self._wait()
        try:
            yield
        finally:
            self._pass_on()

    @property
    def awaited(self) -> bool:
        return self._issued > self._served + 1

    def give_way(self) -> None:
        """Go to the back of the queue."""
        self._pass_on()
        self._wait()

    def _wait(self) -> None:
        with self._changed:
            ticket, self._issued = self._issued, self._issued + 1
            self._changed.wait_for(lambda: self._served == ticket)

    def _pass_on(self) -> None:
        with self._changed:
            self._served += 1
            self._changed.notify_all()
