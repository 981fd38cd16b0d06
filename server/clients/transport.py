"""Requests out and replies back over a Flower grid, each within its deadline."""

import os
import tempfile
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid
from safetensors import SafetensorError

from fewfed.common.flower.messages import MESSAGE_TYPE, cause_of, unwrap, wrap
from fewfed.common.protocol.checks import UNREADABLE
from fewfed.common.protocol.payload import MOST_MESSAGE_BYTES, Arrays, Payload

Value = TypeVar("Value")
OWN_NODE = 0  # stands for the worker that holds the server's labels, where it has no SuperNode
UNNEEDED = "the round had enough replies without it"
_POLL_S, _SLOWEST_POLL_S = 0.1, 2  # each poll costs the SuperLink a query, so a long wait polls less
_HELD_BYTES = 64e6  # of one exchange's replies; the rest wait on disk
_LINGER_S = 120  # after its deadline, for which a late reply is still collected so that Flower deletes it


class Transport:
    def __init__(
        self,
        grid: Grid,
        scratch: Path | None = None,
        window: int | None = None,
        own: Callable[[bytes, float], bytes] | None = None,
        on_wait: Callable[[Collection[int]], None] = lambda _: None,
    ) -> None:
        """`window` bounds the requests under way, where devices take turns anyway.

        `on_wait` is told again and again which nodes `send` is waiting for, and at last that there are none.
        """
        self._grid, self._scratch, self._window, self._own = grid, scratch, window, own
        self.on_wait = on_wait
        self._late: dict[str, float] = {}
        self._posted: dict[int, tuple[str, float, Payload]] = {}  # its id, its due time and its failure

    def nodes(self) -> set[int]:
        return {*self._grid.get_node_ids(), *[OWN_NODE] * bool(self._own)}

    def send(
        self,
        requests: Mapping[int, Payload],
        deadline_s: float,
        spare: Collection[set[int]] = (),
        enough: int = 0,
    ) -> dict[int, Payload]:
        """Of the `spare` groups, only whole ones with `enough` nodes in all need answer.

        Every node gets a reply or a failure.
        """
        # Popped from the end, with our own worker last, since calling it blocks.
        unsent = sorted(requests, reverse=True, key=bool)[::-1]
        replies, spill = dict[int, Payload](), _SpillFile(self._scratch)
        waiting: dict[str, tuple[int, float]] = {}
        optional, answered, began = set[int]().union(*spare), set(), time.monotonic()
        while unsent or waiting:
            while unsent and len(waiting) < (self._window or len(requests)):
                node = unsent.pop()
                if node == OWN_NODE and self._own:
                    replies[node] = _opened(self._own(requests[node].to_bytes(), deadline_s))
                    continue
                replies[node], due = _no_reply(deadline_s), time.monotonic() + deadline_s
                if sent := self._push(node, requests[node], deadline_s):
                    waiting[sent] = node, due
            now, before = time.monotonic(), len(waiting)
            for sent, reply in self._pull(waiting):
                node, _ = waiting.pop(sent)
                replies[node] = spill.held(reply)
                answered |= set() if reply.error else {node}
            sated = sum(len(group) for group in spare if group <= answered) >= enough
            for sent, (node, due) in list(waiting.items()):
                unneeded = sated and node in optional
                if unneeded or now >= due:
                    replies[node] = Payload.failure(UNNEEDED) if unneeded else replies[node]
                    self._give_up(sent, waiting.pop(sent)[1])
            self.on_wait([node for node, _ in waiting.values()])
            if waiting and len(waiting) == before:
                time.sleep(min(_POLL_S + (now - began) / 10, _SLOWEST_POLL_S))
        return replies

    def post(self, node: int, request: Payload, deadline_s: float) -> None:
        """Send without waiting. It takes the place of any earlier one to that node."""
        if earlier := self._posted.get(node):
            self._give_up(*earlier[:2])
        sent = self._push(node, request, deadline_s)
        self._posted[node] = sent, time.monotonic() + deadline_s if sent else 0, _no_reply(deadline_s)

    def collect(self) -> dict[int, Payload]:
        """The replies to posted requests that have come, and a failure for each that is overdue."""
        now, nodes = time.monotonic(), {sent: node for node, (sent, *_) in self._posted.items() if sent}
        replies = {nodes[sent]: reply for sent, reply in self._pull(nodes)}
        for node, (sent, due, failure) in self._posted.items():
            if node not in replies and now >= due:
                replies[node] = failure
                self._give_up(sent, due)
        self._posted = {node: each for node, each in self._posted.items() if node not in replies}
        return replies

    def _give_up(self, sent: str, due: float) -> None:
        self._late[sent] = due + _LINGER_S

    def _push(self, node: int, request: Payload, deadline_s: float) -> str:
        """The message's id, which is empty if the SuperLink did not take it."""
        message = Message(wrap(request.to_bytes()), node, MESSAGE_TYPE, ttl=deadline_s)
        return next(filter(None, self._grid.push_messages([message])), "")

    def _pull(self, waiting: Collection[str]) -> Iterator[tuple[str, Payload]]:
        """The SuperLink's own error replies do not carry the node's id, so match on the message's."""
        self._late = {sent: until for sent, until in self._late.items() if until > time.monotonic()}
        for message in self._grid.pull_messages([*waiting, *self._late]) if waiting else ():
            sent = message.metadata.reply_to_message_id
            self._late.pop(sent, None)
            if sent in waiting:
                yield sent, _unwrapped(message)


def _no_reply(deadline_s: float) -> Payload:
    return Payload.failure(f"no reply within {deadline_s:g} s", absent=True)


def _unwrapped(message: Message) -> Payload:
    if message.has_error():
        return Payload.failure(cause_of(message.error), absent=True)
    try:
        return _opened(unwrap(message.content))
    except KeyError:
        return Payload.failure(UNREADABLE)


def _opened(content: bytes) -> Payload:
    if len(content) > MOST_MESSAGE_BYTES:
        return Payload.failure("its reply was too large")
    with suppress(KeyError, ValueError, RecursionError, SafetensorError):
        if isinstance((reply := Payload.from_bytes(content)).fields, dict):
            return reply
    return Payload.failure(UNREADABLE)


class _SpillFile:
    """Replies cannot be summed as they come, since each is first compared with the others. So once they are
    large they wait in an unnamed file, from which a running sum reads one at a time.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._bytes = folder, 0
        self._file: IO[bytes] | None = None

    def held(self, reply: Payload) -> Payload:
        self._bytes += sum(array.nbytes for array in reply.arrays.values())
        if self._bytes <= _HELD_BYTES:
            return reply
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (closed with its last reply)
            weakref.finalize(self, self._file.close)
        places = {}
        for name, array in reply.arrays.items():
            places[name] = self._file.tell(), array.nbytes, array.dtype, array.shape
            self._file.write(array.tobytes())
        self._file.flush()
        return Payload(reply.fields, cast(Arrays, LazyDict(lambda place: self._read(*place), places)))

    def _read(self, offset: int, size: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        assert self._file is not None
        return np.frombuffer(os.pread(self._file.fileno(), size, offset), dtype).reshape(shape)


class LazyDict(Mapping[str, Value]):
    """Each value is made when it is looked up, so that they need not all be in memory."""

    def __init__(self, fetch: Callable[[Any], Value], sources: Mapping[str, Any]) -> None:
        self._fetch, self._sources = fetch, sources

    def __getitem__(self, name: str) -> Value:
        return self._fetch(self._sources[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)
