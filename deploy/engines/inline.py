"""Engine `inline`: the same devices and the same bytes, in this process."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, NoReturn

from flwr.app import Message
from flwr.serverapp import Grid

from fewfed.common.flower.commands import act_as_server, unwrap, with_id, wrap
from fewfed.deploy.engines.engine import Engine
from fewfed.deploy.simulation.emulated import settings_of
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.job import Job

if TYPE_CHECKING:  # these bring torch, which a mistake in the recipe should not wait for
    from fewfed.client.device import Device
    from fewfed.server.run.models import Classifiers

Node = Callable[[Message], Message | None]  # None: it never replies


class InlineGrid(Grid):
    """Each node answers as its message is pushed."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        act_as_server()
        self.nodes = dict(enumerate(nodes, 2))  # 1 is the SuperLink's own id
        self._ids = map(str, count())
        self._replies: dict[str, Message] = {}

    def get_node_ids(self) -> Iterable[int]:
        return list(self.nodes)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            ids.append(next(self._ids))
            if reply := self.nodes[message.metadata.dst_node_id](with_id(message, ids[-1])):
                self._replies[ids[-1]] = reply
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return (self._replies.pop(sent) for sent in message_ids if sent in self._replies)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return list(self.pull_messages(self.push_messages(messages)))

    def _unsupported(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("an inline grid belongs to no Flower run")

    create_message = set_run = _unsupported
    run = property(_unsupported)


def node_of(device: "Device") -> Node:
    """Devices take turns here, so each one's deadline counts from its own start."""

    def answer(message: Message) -> Message:
        give_up = time.monotonic() + message.metadata.ttl
        reply = device.answer(
            unwrap(message.content), lambda: time.monotonic() < give_up, message.metadata.ttl
        )
        return Message(wrap(reply), reply_to=message)

    return answer


class Inline(Engine):
    name, window = "inline", 4

    def run(self, folder: RunFolder, job: Job, classifiers: "Classifiers") -> None:
        from fewfed.client.device import Device
        from fewfed.client.model_cache import ModelCache
        from fewfed.server.driver import Driver

        model_cache, log = ModelCache(shared=True), logging.getLogger("fewfed.client")
        grid = InlineGrid(
            [node_of(Device(settings, model_cache, None)) for settings in settings_of(folder, job)]
        )
        handler = logging.FileHandler(folder.logs / "devices.log")
        log.addHandler(handler)
        try:
            Driver(folder, job, grid, classifiers).run()
        finally:
            log.removeHandler(handler)
            handler.close()
