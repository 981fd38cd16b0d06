"""The resident process that does a device's learning: `python -m fewfed.client.worker SETTINGS SOCKET`."""

import logging
import sys
from pathlib import Path

from fewfed.client.desk import Desk
from fewfed.client.device import Device
from fewfed.client.meters.meter import PeakMemory
from fewfed.client.settings import DeviceSettings
from fewfed.client.shelf import Shelf
from fewfed.common.link import serve

_TIDY_S = 30


def main(settings_file: str, socket: str) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    device = Device(
        DeviceSettings.model_validate_json(Path(settings_file).read_bytes()), Shelf(), PeakMemory()
    )
    desk = Desk(device)
    server = serve(
        Path(socket), device.answer, {"Feed": desk.feed, "Predict": desk.predict, "Erase": desk.erase}
    )
    while server.wait_for_termination(_TIDY_S if device.settings.data else None):
        desk.tidy()


if __name__ == "__main__":
    main(*sys.argv[1:])
