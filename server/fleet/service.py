"""Looks after a fleet between runs: notes how its devices are, and brings each the published model.

Only a ServerApp can reach devices, so this is one that never ends.
"""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NoReturn

from flwr.serverapp import Grid

from fewfed.common.errors import DamagedError
from fewfed.common.files import write_atomically
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.serving import Assess, Confusions, Describe, Publish
from fewfed.server.clients.aggregator import OFFLINE, Aggregation, Replies
from fewfed.server.clients.pods import Pod, dealt, intact, new_token
from fewfed.server.clients.transport import Transport
from fewfed.server.fleet.folder import FleetFolder, Pods, Report, Reports
from fewfed.server.run.costs import Readings

TASK_S = 1800
_TICK_S = 1
_ASK_EVERY_S = 600  # each message wakes a board's worker and starts a process
_ASK_AGAIN_S = 30  # after no answer
_SAVE_EVERY_S = 30
_DESCRIBE_S, _PUBLISH_S = 60, 900


class FleetService:
    def __init__(self, folder: FleetFolder, grid: Grid) -> None:
        self._folder, self._transport = folder, Transport(grid, folder.path)
        self._reports = Reports()
        with suppress(DamagedError):  # the devices will say it all again
            self._reports = folder.reports()
        self._due: dict[str, float] = {}  # when each is next asked how it is
        self._saved_at = 0.0

    def run(self) -> NoReturn:
        with self._folder.lock("service"):
            while True:
                self.tick()
                time.sleep(_TICK_S)

    def tick(self) -> None:
        roster, nodes = self._folder.roster(), self._transport.nodes()
        online, changed = {node: name for node, name in roster.items() if node in nodes}, False
        for node, name in roster.items():
            report = self._reports.devices.setdefault(name, Report())
            if report.online != (node in online):
                report.online, changed, self._due[name] = node in online, True, 0
            report.seen_at = time.time() if report.online else report.seen_at
        if changed or time.time() > self._saved_at + _SAVE_EVERY_S:
            self._save()
        # A node answers one message at a time, and a run has deadlines.
        busy = self._folder.is_held("run")
        self._ask({node: name for node, name in online.items() if not busy or self._hindrance(name)})
        self._run_tasks(online)
        self._deliver(online)

    def _hindrance(self, name: str) -> str | None:
        """Why it must not be sent a model, which another version might misread."""
        said = self._reports.devices[name].said
        if said is None:
            return "it has not described itself"
        return said.other_version and f"it {said.other_version}"

    def _send(
        self, requests: Mapping[int, Payload], names: Mapping[int, str], limit_s: float
    ) -> dict[int, Payload]:
        held = {node: Payload.failure(why) for node in requests if (why := self._hindrance(names[node]))}
        sendable = {node: request for node, request in requests.items() if node not in held}
        return held | self._transport.send(sendable, limit_s)

    def _ask(self, online: Mapping[int, str]) -> None:
        due = [node for node, name in online.items() if time.time() >= self._due.get(name, 0)]
        requests = dict.fromkeys(due, Describe().payload())
        for node, reply in self._transport.send(requests, _DESCRIBE_S).items():
            report, said = self._reports.devices[online[node]], Description.of(reply)
            self._due[online[node]] = time.time() + (_ASK_EVERY_S if said else _ASK_AGAIN_S)
            if said:
                report.fault = None if said.served and said.served == report.refused else report.fault
                report.said, report.asked_at, report.refused = said, time.time(), None
                self._save()

    def _deliver(self, online: Mapping[int, str]) -> None:
        """One that refuses is offered the model again once it has next described itself."""
        if (published := self._folder.published()) is None:
            return
        reports = {node: self._reports.devices[name] for node, name in online.items()}
        if self._reports.offered_at != published.at:  # what was said of an earlier offer no longer holds
            self._reports.offered_at = published.at
            for report in self._reports.devices.values():
                report.fault = report.refused = None
            self._save()
        served = {node: each.said and each.said.served for node, each in reports.items()}
        behind = [node for node, each in reports.items() if published.id not in (each.refused, served[node])]
        if not behind:
            return
        try:
            bundle = self._folder.bundle(published.id)
        except DamagedError as error:
            replies = dict.fromkeys(behind, Payload.failure(str(error)))
        else:
            request = Publish(**bundle.fields).payload(bundle.arrays)
            requests = {node: _at_level(request, published.levels, online[node]) for node in behind}
            replies = self._send(requests, online, _PUBLISH_S)
        for node, reply in replies.items():
            report, said = reports[node], Description.of(reply)
            report.said, report.asked_at = said or report.said, time.time() if said else report.asked_at
            taken = said and said.served == published.id
            report.refused = None if taken else published.id
            report.fault = None if taken else reply.error or "it serves another model"
            if reply.absent:
                self._due[online[node]] = time.time() + _ASK_AGAIN_S
        self._save()

    def _run_tasks(self, online: Mapping[int, str]) -> None:
        for path in sorted(self._folder.tasks.glob("*/request")):
            with suppress(FileNotFoundError):  # whoever asked has given up
                request = Payload.from_bytes(path.read_bytes())
                path.unlink()
                write_atomically(path.with_name("total"), self._assessed(request, online).to_bytes())

    def _assessed(self, task: Payload, online: Mapping[int, str]) -> Payload:
        """The total, with who is in it and why others are not. No device's own reply is written down."""
        levels, names = task.fields.pop("levels"), task.fields.pop("names")
        nodes = {name: node for node, name in online.items() if names is None or name in names}
        request, pods = Assess.model_validate(task.fields), self._pods(nodes)
        layout = Confusions.layout_for(request.task)
        aggregation = Aggregation(request, Parameters(), layout, nodes, pods, new_token())
        hindered = dict.fromkeys(aggregation.names - nodes.keys(), OFFLINE)
        if pods and not levels:  # a small level has no pod, and never will
            hindered |= dict.fromkeys(aggregation.clear, Payload.failure("it has no pod yet"))

        def ask(requests: Replies) -> Replies:
            replies = self._send({nodes[name]: each for name, each in requests.items()}, online, TASK_S)
            for reply in replies.values():
                Readings.taken_from(reply)  # no run is charged for this
            return {online[node]: reply for node, reply in replies.items()}

        requests = {}
        for name, masking in aggregation.due(hindered).items():
            requests[name] = _at_level(masking.attached(task) if masking else task, levels, name)
        aggregation.settle(ask(requests), ask)
        total = aggregation.total()
        senders = {name: said.model_dump() for name, said in total.senders.items()}
        faults = {name: failure.error for name, failure in sorted(aggregation.failures.items())}
        return Payload({"senders": senders, "faults": faults}, total.sums.arrays())

    def _pods(self, online: Collection[str]) -> list[Pod]:
        """The fleet's, and new ones for those of these devices that have none. An absence breaks no pod."""
        reports = {name: self._reports.devices[name] for name in self._folder.roster().values()}
        devices = {name: each.said for name, each in reports.items() if each.said}
        kept = [pod for pod in self._folder.pods() if intact(pod, devices, {})]
        present = {
            name: said for name, said in devices.items() if name in online and not self._hindrance(name)
        }
        if (pods := dealt(kept, present, {}, fixed=True)) != kept:
            self._folder.save(Pods(pods=pods))
        return pods

    def _save(self) -> None:
        self._folder.save(self._reports)
        self._saved_at = time.time()


def _at_level(request: Payload, levels: Mapping[str, int], name: str) -> Payload:
    """A device that the run never placed gets the shallowest, which is the likeliest to fit."""
    own = {"level": levels.get(name, min(levels.values()))} if levels else {}
    return Payload(request.fields | own, request.arrays)
