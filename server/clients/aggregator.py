"""The one place where the server adds devices' replies, or hands them on one by one."""

from collections.abc import Iterator, Mapping

from fewfed.common.protocol.message import Envelope, Layout, R, envelope_of
from fewfed.common.protocol.payload import Payload
from fewfed.strategies.core.exchange import Each, Total


def total_of(kind: type[R], layout: Layout, replies: Mapping[str, Payload]) -> Total[R]:
    """Of sound replies. Adding in name order makes the result independent of who answered first."""
    return Total(_senders(replies), kind.total((replies[name].arrays for name in sorted(replies)), layout))


def each_of(kind: type[R], layout: Layout, replies: Mapping[str, Payload]) -> Each[R]:
    return Each(_senders(replies), _Decoded(kind, layout, replies))


def _senders(replies: Mapping[str, Payload]) -> dict[str, Envelope]:
    return {name: envelope_of(replies[name]) for name in sorted(replies)}


class _Decoded(Mapping[str, R]):
    """Each when it is looked up, since large replies wait on disk."""

    def __init__(self, kind: type[R], layout: Layout, replies: Mapping[str, Payload]) -> None:
        self._kind, self._layout, self._replies = kind, layout, replies

    def __getitem__(self, name: str) -> R:
        return self._kind.from_arrays(self._replies[name].arrays, self._layout)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._replies))

    def __len__(self) -> int:
        return len(self._replies)
