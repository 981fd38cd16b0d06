"""The Flower ClientApp. Flower starts a process for every message, so it only relays bytes to the worker."""

import os
import time
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fewfed.common.flower import unwrap, wrap
from fewfed.common.link import SOCKET_VARIABLE, relayed

app = ClientApp()


@app.train()
def relay(message: Message, context: Context) -> Message:
    # Authentication keeps clocks within seconds of each other. Without it they may be anything.
    waited_s, ttl = time.time() - message.metadata.created_at, message.metadata.ttl
    left_s = ttl - waited_s if 0 < waited_s < ttl else ttl
    reply = relayed(Path(os.environ[SOCKET_VARIABLE]), unwrap(message.content), left_s)
    return Message(wrap(reply), reply_to=message)
