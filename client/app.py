"""The Flower ClientApp. Flower starts a process for every message, so it only relays bytes to the worker."""

import os
import time
from pathlib import Path
from typing import cast

from flwr.app import ConfigRecord, Context, Message
from flwr.clientapp import ClientApp

from fewfed.common.flower.messages import unwrap, wrap
from fewfed.common.protocol.worker_socket import SOCKET_VARIABLE, relayed

app = ClientApp()
_REMEMBERED = 100  # messages; few enough that the two clocks hardly drift over them


@app.train()
def relay(message: Message, context: Context) -> Message:
    sent_at, ttl = message.metadata.created_at, message.metadata.ttl
    waited_s = _server_time(sent_at, context) - sent_at
    left_s = ttl - waited_s if 0 < waited_s < ttl else ttl
    reply = relayed(Path(os.environ[SOCKET_VARIABLE]), unwrap(message.content), left_s)
    return Message(wrap(reply), reply_to=message)


def _server_time(sent_at: float, context: Context) -> float:
    """Our clock may be minutes behind the server's. No message arrives before it was sent, so the quickest
    of the latest ones shows how late it is there at least.
    """
    now, record = time.monotonic(), context.state.config_records.get("clock", ConfigRecord())
    offsets = [*cast(list[float], record.get("offsets", [])), sent_at - now][-_REMEMBERED:]
    context.state["clock"] = ConfigRecord({"offsets": offsets})
    return max(time.time(), now + max(offsets))
