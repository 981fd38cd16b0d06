"""The ClientApp's reckoning of the time that is left."""

from types import SimpleNamespace

import pytest
from flwr.app import Context, Message, Metadata, RecordDict

from fewfed.client import app as relaying
from fewfed.common.flower.messages import wrap
from fewfed.common.protocol.worker_socket import SOCKET_VARIABLE


@pytest.mark.parametrize("behind_s", [(0, 0), (300, 300), (300, 0)])
def test_the_time_left_does_not_depend_on_the_devices_clock(monkeypatch, behind_s):
    """In the last case, the clock is set between the two messages."""
    context, left = Context(1, 2, {}, RecordDict(), {}), []
    monkeypatch.setenv(SOCKET_VARIABLE, "unused")
    monkeypatch.setattr(relaying, "relayed", lambda socket, request, left_s: left.append(left_s) or b"reply")
    for sent_at, waited_s, lag_s in zip((2e9, 2e9 + 50), (1, 40), behind_s, strict=True):
        now = sent_at + waited_s
        clocks = SimpleNamespace(time=lambda: now - lag_s, monotonic=lambda: now - 1e9)  # noqa: B023
        monkeypatch.setattr(relaying, "time", clocks)
        metadata = Metadata(1, "id", 1, 2, "", "", sent_at, 100, "train")
        relaying.app(Message(wrap(b"request"), metadata=metadata), context)
    assert left == pytest.approx([99, 60], abs=1)
