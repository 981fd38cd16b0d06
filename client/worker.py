"""The resident process that does a device's learning: `python -m fewfed.client.worker SETTINGS SOCKET`."""

import logging
import sys
from pathlib import Path

from fewfed.client.device import Device
from fewfed.client.labelling import LabellingApi
from fewfed.client.local_api import LocalApi
from fewfed.client.meters.meter import PeakMemory
from fewfed.client.model_cache import ModelCache
from fewfed.client.settings import DeviceSettings
from fewfed.client.statistics.tally import Tally
from fewfed.common.protocol.worker_socket import serve

_TIDY_S = 30


def main(settings_file: str, socket: str) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    settings = DeviceSettings.model_validate_json(Path(settings_file).read_bytes())
    device = Device(settings, ModelCache(), PeakMemory())
    local_api = LocalApi(device)
    if not settings.consent.statistics:
        Tally(settings.folder).erase()
    calls = {"Feed": local_api.feed, "Predict": local_api.predict, "Erase": local_api.erase}
    server = serve(Path(socket), device.answer, calls | {"Label": LabellingApi(device).answer})
    while server.wait_for_termination(_TIDY_S if settings.real else None):
        local_api.tidy()


if __name__ == "__main__":
    main(*sys.argv[1:])
