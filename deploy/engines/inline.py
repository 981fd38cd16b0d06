"""Engine `inline`: the same devices and the same bytes, in this process."""

import logging
import time
from collections.abc import Callable

from flwr.app import Message

from fewfed.client.device import Device
from fewfed.client.model_cache import ModelCache
from fewfed.common.flower.grid import InlineGrid
from fewfed.common.flower.messages import unwrap, wrap
from fewfed.deploy.engines.engine import Engine
from fewfed.deploy.simulation.emulated import settings_of
from fewfed.server.driver import Driver
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.job import Job
from fewfed.server.run.models import Models


def node_of(device: Device) -> Callable[[Message], Message]:
    """Devices take turns here, so each one's deadline counts from its own start."""

    def answer(message: Message) -> Message:
        ttl = message.metadata.ttl
        give_up = time.monotonic() + ttl
        reply = device.answer(unwrap(message.content), lambda: time.monotonic() < give_up, ttl)
        return Message(wrap(reply), reply_to=message)

    return answer


class Inline(Engine):
    name, window = "inline", 4

    def run(self, folder: RunFolder, job: Job, models: Models) -> None:
        model_cache, log = ModelCache(shared=True), logging.getLogger("fewfed.client")
        nodes = [node_of(Device(settings, model_cache, None)) for settings in settings_of(folder, job)]
        handler = logging.FileHandler(folder.logs / "devices.log")
        log.addHandler(handler)
        try:
            Driver(folder, job, InlineGrid(nodes), models).run()
        finally:
            log.removeHandler(handler)
            handler.close()
