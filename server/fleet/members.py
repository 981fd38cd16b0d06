"""The devices behind a Flower grid, by name: joining, deadlines and the checks on replies."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib.metadata import version
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid
from safetensors import SafetensorError

from fewfed.common.errors import RunError
from fewfed.common.flower import MESSAGE_TYPE, unwrap, wrap
from fewfed.common.messages import SERVER, Packet
from fewfed.common.recipe.setup import Setup
from fewfed.server.costs import Ledger
from fewfed.strategies.exchange import Exchange, Replies

_POLL_S = 0.2
_JOIN_S = 300


class Fleet:
    def __init__(self, grid: Grid, setup: Setup, deadline_s: float) -> None:
        self._grid, self._deadline_s = grid, deadline_s
        self._setup = setup.model_dump(exclude_none=True)
        self._nodes: dict[str, int] = {}
        self._met: set[int] = set()  # a restarted device's old node lingers for a minute
        self._identities: dict[str, str] = {}  # of real devices
        self._boards: dict[str, str] = {}
        self._teachers: set[str] = set()  # who hold gold labels
        self._failures: dict[str, str] = {}  # of those whose last exchange failed

    def wait_for(self, count: int) -> None:
        give_up = time.monotonic() + _JOIN_S
        while len(list(self._grid.get_node_ids())) < count and time.monotonic() < give_up:
            time.sleep(_POLL_S)

    def greet(self, ledger: Ledger, again: Iterable[str] = ()) -> Replies:
        """Ask new nodes to describe themselves, and `again` those of these that can have been fed since."""
        request = Packet({"verb": "describe"})
        strangers = sorted(set(self._grid.get_node_ids()) - self._met)
        fed = [self._nodes[name] for name in again if name in self._identities and name not in self._failures]
        replies = {}
        for node, reply in self._send(dict.fromkeys([*fed, *strangers], request), _JOIN_S).items():
            if "error" in reply.fields:
                continue  # it is asked again before the next round
            name = reply.fields["name"]
            if reply.fields["version"] != version("fewfed"):
                raise RunError(
                    f"{name} runs fewfed {reply.fields['version']} and the server {version('fewfed')}. "
                    "Install the same version on both."
                )
            if (identity := reply.fields.get("identity")) and self._identities.setdefault(
                name, identity
            ) != identity:
                raise RunError(f"Two devices are called {name}. Restart one with another --name.")
            self._nodes[name], self._boards[name], replies[name] = node, reply.fields["board"], reply
            self._met.add(node)
            self._teachers |= {name} if reply.fields["gold"] else set()
        ledger.enter(
            self._boards, {name: _costs("describe", request, reply) for name, reply in replies.items()}
        )
        if not self._nodes:
            raise RunError("No device joined.")
        return dict(sorted(replies.items()))

    def exchange(
        self, exchange: Exchange, turn: list[Any], keep: Callable[[str], Iterable[str]], ledger: Ledger
    ) -> Replies:
        """`turn` seeds the devices; `keep` gives the snapshots that a device must not delete."""
        common = {"turn": turn, "setup": self._setup}
        requests = {
            name: Packet(
                {
                    **exchange.fields_for(name),
                    **common,
                    "snapshot": snapshot,
                    "keep": sorted(set(keep(name))),
                },
                exchange.arrays_for(name),
            )
            for name, snapshot in exchange.snapshots.items()
            if name in self._nodes
        }
        answers = self._send(
            {self._nodes[name]: request for name, request in requests.items()}, self._deadline_s
        )
        replies, costs = {}, {}
        for name in exchange.snapshots:
            reply = answers[self._nodes[name]] if name in requests else _failure("it has not rejoined")
            if name in requests:
                costs[name] = _costs(exchange.verb, requests[name], reply)
            if fault := _fault(reply, exchange.shapes_for(name)):
                self._failures[name] = fault
                ledger.exclude(name, fault)
            else:
                self._failures.pop(name, None)
                ledger.accept(name, reply.fields)
                replies[name] = reply
            if level := exchange.fields_for(name).get("level"):
                ledger.place(name, level)
        ledger.enter(self._boards, costs)
        self._require_life(exchange.snapshots)
        return replies

    def _require_life(self, asked: Collection[str]) -> None:
        devices = set(self._nodes) - {SERVER}
        if devices and devices <= set(self._failures):
            name = min(devices & set(asked) or devices)
            raise RunError(f"Every device has failed. {name}: {self._failures[name]}.")
        if self._teachers and {*self._teachers, *asked} <= set(self._failures):
            name = min(self._teachers)
            raise RunError(f"Every holder of gold labels has failed. {name}: {self._failures[name]}.")

    def _send(self, requests: Mapping[int, Packet], deadline_s: float) -> dict[int, Packet]:
        if not requests:
            return {}
        give_up = time.monotonic() + deadline_s
        # The SuperLink's own error replies do not carry the node's id, so match on the message's.
        waiting: dict[str, int] = {}
        for node, request in requests.items():  # one by one, since each may carry a whole model
            message = Message(wrap(request.to_bytes()), node, MESSAGE_TYPE, ttl=deadline_s)
            waiting |= {sent: node for sent in self._grid.push_messages([message]) if sent}
        replies = dict.fromkeys(requests, _failure(f"no reply within {deadline_s:g} s"))
        while True:
            for message in self._grid.pull_messages(list(waiting)):
                replies[waiting.pop(message.metadata.reply_to_message_id)] = _opened(message)
            if not waiting or time.monotonic() >= give_up:
                return replies
            time.sleep(_POLL_S)


def _failure(reason: str) -> Packet:
    return Packet({"error": reason})


def _opened(message: Message) -> Packet:
    if message.has_error():
        return _failure(f"Flower reported error {message.error.code}: {(message.error.reason or '')[:200]}")
    try:
        return Packet.from_bytes(unwrap(message.content))
    except (KeyError, ValueError, SafetensorError):
        return _failure("its reply was unreadable")


def _fault(reply: Packet, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    if "error" in reply.fields:
        return str(reply.fields["error"])
    if any(name not in reply.arrays or reply.arrays[name].shape != shape for name, shape in shapes.items()):
        return "its reply had the wrong shape"
    return None if reply.finite else "its reply was not finite; if all are so, lower update.rate"


def _costs(verb: str, request: Packet, reply: Packet) -> dict[str, dict[str, Any]]:
    """The meter's own readings are not counted as payload, since their length varies with the clock."""
    phases = reply.fields.pop("phases", None)
    traffic = {"bytes_down": request.size_bytes, "bytes_up": 0 if phases is None else reply.size_bytes}
    return {**(phases or {}), verb: {**(phases or {}).get(verb, {}), **traffic}}
