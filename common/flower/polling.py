"""Long polling. A stock SuperNode sleeps for 3 s after an empty poll, and so hears of a message late.

Our SuperLink holds an empty poll for that time instead, and ends it when a message comes. An idle node polls
as seldom as before, and either side works with a stock partner.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

POLL_S = 3
_MOST_HELD = 500  # each takes one of the SuperLink's 1,000 threads


class HeldPolls:
    """The SuperLink's side: wrappers for storing a message, and for answering a poll."""

    def __init__(self, most: int = _MOST_HELD) -> None:
        self._arrivals = defaultdict[int, threading.Event](threading.Event)
        self._places = threading.Semaphore(most)

    def announcing(self, store: Callable[..., Any]) -> Callable[..., Any]:
        def announce(state: object, message: Any) -> Any:
            if stored := store(state, message):
                self._arrivals[message.metadata.dst_node_id].set()
            return stored

        return announce

    def holding(self, pull: Callable[..., Any]) -> Callable[..., Any]:
        """A held poll stays empty: a message given to a node that has gone meanwhile would be lost."""

        def hold(servicer: object, request: Any, context: object) -> Any:
            (arrival := self._arrivals[request.node.node_id]).clear()
            response = pull(servicer, request, context)
            if not response.messages_list and self._places.acquire(blocking=False):
                arrival.wait(POLL_S)
                self._places.release()
            return response

        return hold


def paced(poll: Callable[..., int | None]) -> Callable[..., int | None]:
    """The SuperNode's side. One early, empty answer means that a message waits; two, that none is held."""
    early = False

    def pace(**arguments: object) -> int | None:
        nonlocal early
        due = time.monotonic() + POLL_S
        run = poll(**arguments)
        left_s = max(due - time.monotonic(), 0) if run is None else 0
        time.sleep(left_s if early else 0)
        early = left_s > 0
        return run

    return pace
