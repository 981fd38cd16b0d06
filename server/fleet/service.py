"""Looks after a fleet: watches its devices, has them score models, and collects their statistics.

Only a ServerApp can reach devices, so this is one that never ends.
"""

import logging
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import NoReturn

from flwr.serverapp import Grid

from fewfed.common.errors import InputError
from fewfed.common.files import write_atomically
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.serving import Assess, Confusions
from fewfed.server.clients.aggregator import OFFLINE, Aggregation, Replies
from fewfed.server.clients.pods import Pod, dealt, intact, new_token
from fewfed.server.clients.transport import Transport
from fewfed.server.fleet.collector import collect, collection_due
from fewfed.server.fleet.folder import FleetFolder, Pods
from fewfed.server.fleet.watcher import Watcher, at_level
from fewfed.server.run.costs import Readings

log = logging.getLogger(__name__)
TASK_S = 1800
_TICK_S = 1
_COLLECT_EVERY_S, _COLLECT_S = 60, 120
_GREETING_S = 60


class FleetService:
    def __init__(self, folder: FleetFolder, grid: Grid) -> None:
        self._folder, self._watcher = folder, Watcher(folder, Transport(grid))
        self._transport = Transport(grid, folder.path, on_wait=self._watch_meanwhile)
        self._look_at, self._collect_at = 0.0, time.monotonic() + _COLLECT_EVERY_S
        self._warn = lru_cache(1)(log.warning)  # not twice in a row

    def run(self) -> NoReturn:
        with self._folder.lock("service"):
            threading.Thread(target=self._stand_by, daemon=True).start()
            while True:
                self.tick()
                time.sleep(_TICK_S)

    def tick(self) -> None:
        self._watcher.look()
        self._run_tasks()
        if time.monotonic() >= self._collect_at and not self._folder.is_held("run"):
            self._collect_at = time.monotonic() + _COLLECT_EVERY_S
            self._collect()

    def _stand_by(self) -> NoReturn:
        while True:
            time.sleep(_TICK_S)
            with suppress(Exception):  # a lasting fault ends the main thread too, which reports it
                self._watcher.stand_in()

    def _watch_meanwhile(self, awaited: Collection[int]) -> None:
        if awaited and time.monotonic() >= self._look_at:
            self._watcher.look(awaited)
            self._look_at = time.monotonic() + _TICK_S

    def _online(self) -> dict[str, int]:
        """Once those that have just come have said who they are."""
        newcomers, give_up = self._watcher.newcomers, time.monotonic() + _GREETING_S
        while newcomers & self._watcher.newcomers and time.monotonic() < give_up:
            time.sleep(_TICK_S / 5)
            self._watcher.look()
        return {name: node for node, name in self._watcher.online.items()}

    def _ask(self, nodes: Mapping[str, int], limit_s: float, requests: Replies) -> Replies:
        held = {name: Payload.failure(why) for name in requests if (why := self._watcher.hindrance(name))}
        sendable = {nodes[name]: request for name, request in requests.items() if name not in held}
        replies = self._transport.send(sendable, limit_s)
        for reply in replies.values():
            Readings.taken_from(reply)  # no run is charged for this
        return {name: held.get(name) or replies[nodes[name]] for name in requests}

    def _described(self, names: Collection[str]) -> dict[str, Description]:
        """Those of them that can be sent work."""
        watcher = self._watcher
        said = {name: watcher.reports.devices[name].said for name in names if not watcher.hindrance(name)}
        return {name: each for name, each in said.items() if each}

    def _collect(self) -> None:
        """`fleet status` names a damaged file, and all else must go on."""
        try:
            if collection_due(self._folder, time.time()):
                nodes = self._online()
                ask = partial(self._ask, nodes, _COLLECT_S)
                collect(self._folder, self._described(nodes), ask, time.time())
        except InputError as error:
            self._warn("%s", str(error))

    def _run_tasks(self) -> None:
        for path in sorted(self._folder.tasks.glob("*/request")):
            with suppress(FileNotFoundError):  # whoever asked has given up
                request = Payload.from_bytes(path.read_bytes())
                path.unlink()
                write_atomically(path.with_name("total"), self._assessed(request).to_bytes())

    def _assessed(self, task: Payload) -> Payload:
        """The total, with who is in it and why others are not. No device's own reply is written down."""
        levels, names = task.fields.pop("levels"), task.fields.pop("names")
        nodes = {name: node for name, node in self._online().items() if names is None or name in names}
        request, pods = Assess.model_validate(task.fields), self._pods(nodes)
        layout = Confusions.layout_for(request.task)
        aggregation = Aggregation(request, Parameters(), layout, nodes, pods, new_token())
        hindered = dict.fromkeys(aggregation.names - nodes.keys(), OFFLINE)
        if pods and not levels:  # a small level has no pod, and never will
            hindered |= dict.fromkeys(aggregation.clear, Payload.failure("it has no pod yet"))
        ask = partial(self._ask, nodes, TASK_S)
        requests = {}
        for name, masking in aggregation.due(hindered).items():
            requests[name] = at_level(masking.attached(task) if masking else task, levels, name)
        aggregation.settle(ask(requests), ask)
        total = aggregation.total()
        senders = {name: said.model_dump() for name, said in total.senders.items()}
        faults = {name: failure.error for name, failure in sorted(aggregation.failures.items())}
        return Payload({"senders": senders, "faults": faults}, total.sums.arrays())

    def _pods(self, online: Collection[str]) -> list[Pod]:
        """The fleet's, and new ones for those of these devices that have none. An absence breaks no pod."""
        names, reports = set(self._folder.roster().values()), self._watcher.reports.devices.items()
        devices = {name: each.said for name, each in reports if name in names and each.said}
        kept = [pod for pod in self._folder.pods() if intact(pod, devices, {})]
        if (pods := dealt(kept, self._described(online), {}, fixed=True)) != kept:
            self._folder.save(Pods(pods=pods))
        return pods
