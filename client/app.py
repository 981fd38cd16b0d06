"""The Flower ClientApp. Flower starts it afresh for every message, so it only relays bytes to the worker."""

import os
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fewfed.common.flower import unwrap, wrap
from fewfed.common.link import SOCKET_VARIABLE, calling
from fewfed.common.messages import Packet

app = ClientApp()


@app.train()
def relay(message: Message, context: Context) -> Message:
    try:
        with calling(Path(os.environ[SOCKET_VARIABLE]), "Exchange", message.metadata.ttl) as call:
            reply = call(unwrap(message.content))
    except ConnectionError as error:
        reply = Packet({"error": str(error)}).to_bytes()
    return Message(wrap(reply), reply_to=message)
