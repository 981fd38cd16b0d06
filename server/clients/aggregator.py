"""The one place where the server adds devices' replies, or hands them on one by one."""

from collections.abc import Mapping

from fewfed.common.protocol.message import Envelope, Layout, R, envelope_of
from fewfed.common.protocol.payload import Payload
from fewfed.server.clients.transport import LazyDict
from fewfed.strategies.core.exchange import Each, Total


def total_of(kind: type[R], layout: Layout, replies: Mapping[str, Payload]) -> Total[R]:
    """Of sound replies. Adding in name order makes the result independent of who answered first."""
    return Total(_senders(replies), kind.total((replies[name].arrays for name in sorted(replies)), layout))


def each_of(kind: type[R], layout: Layout, replies: Mapping[str, Payload]) -> Each[R]:
    replies = dict(sorted(replies.items()))
    return Each(_senders(replies), LazyDict(lambda reply: kind.from_arrays(reply.arrays, layout), replies))


def _senders(replies: Mapping[str, Payload]) -> dict[str, Envelope]:
    return {name: envelope_of(replies[name]) for name in sorted(replies)}
