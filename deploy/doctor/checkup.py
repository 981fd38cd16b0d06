"""`doctor`'s checks of a device that is up, made now and then, with their faults worded for the server.

The worker itself tells of its data file and its store, which a check from here would keep locked. A device
that is heard at all has a sound link and clock.
"""

import signal
import time
from collections.abc import Iterator

from fewfed.client.meters.health import NotedFaults
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.doctor.device import device_damage
from fewfed.deploy.doctor.machine import library_findings, room_findings

_SOONEST_S = 60
_REST = 500  # times the CPU time that the checks took, since they read every stored model
_FILES = ("owner.toml", "kit.toml", "device.json", "node.key", "ca.crt", "masks.db", "privacy.db")
_PROBLEMS = {
    "disk": "its disk is nearly full",
    "memory": "it has too little memory",
    "torch": "torch does not work on it",
    "onnxruntime": "ONNX Runtime does not work on it",
}


class Checkup:
    def __init__(self, device: DeviceFolder) -> None:
        self._device, self._due_at = device, 0.0
        self._of_libraries: list[str] | None = None

    def look(self, worker_status: int | None = None) -> None:
        """Trying the libraries takes a worker's memory, so that is done once, and only if it has crashed."""
        if self._of_libraries is None and worker_status not in (None, -signal.SIGKILL, -signal.SIGTERM):
            found = library_findings()
            self._of_libraries = [_PROBLEMS[each.check] for each in found if each.state == "fault"]
            self._due_at = 0
        if time.monotonic() < self._due_at:
            return
        began = time.process_time()
        if faults := list(self._faults()):  # a file that was being written is sound by now
            faults = [each for each in dict.fromkeys(self._faults()) if each in faults]
        NotedFaults(self._device.path).write(faults + (self._of_libraries or []))
        self._due_at = time.monotonic() + max(_SOONEST_S, _REST * (time.process_time() - began))

    def _faults(self) -> Iterator[str]:
        """A finding's own text may hold a path, so only fixed words leave."""
        try:
            room = room_findings(self._device.path)
            yield from (_PROBLEMS[each.check] for each in room if each.state == "fault")
            for damage in device_damage(self._device, store=False):
                name = min((name for name in _FILES if name in damage), key=damage.index, default=None)
                yield f"its {name} is damaged or wrong" if name else "one of its stored files is damaged"
        except Exception:  # a check must never stop the device
            yield "its folder cannot be checked"
