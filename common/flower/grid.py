"""A Flower grid whose nodes are functions in this process."""

import time
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, NoReturn

from flwr.app import Message, Metadata
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

Node = Callable[[Message], Message | None]  # None: it never replies


class InlineGrid(Grid):
    """Each node answers as its message is pushed."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1  # or no message can be made
        self.nodes = dict(enumerate(nodes, 2))  # 1 is the SuperLink's own id
        self._ids = map(str, count())
        self._replies: dict[str, Message] = {}

    def get_node_ids(self) -> Iterable[int]:
        return list(self.nodes)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            ids.append(next(self._ids))
            if reply := self.nodes[message.metadata.dst_node_id](_delivered(message, ids[-1])):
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


def _delivered(message: Message, message_id: str) -> Message:
    """`message` as a SuperLink would deliver it, with its time to live starting now."""
    sent = message.metadata
    route = sent.run_id, message_id, sent.src_node_id, sent.dst_node_id
    metadata = Metadata(*route, "", sent.group_id, time.time(), sent.ttl, sent.message_type)
    return Message(message.content, metadata=metadata)  # type: ignore[call-overload]
