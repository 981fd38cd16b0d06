"""A board's temperature, supply and noted faults, and whether its owner wants it to work now."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from fewfed.client.meters.sensors import number_in, polling, vcgencmd
from fewfed.client.settings import DeviceSettings, Limits
from fewfed.client.storage.store import Store
from fewfed.common.files import Subpath, write_atomically

_CONDITIONS = ("under-voltage", "frequency capped", "throttled", "soft temperature limit")  # by bit
_SINCE_BOOT = 16  # bits further on, each says whether its condition has ever held
_SAMPLE_S, _REST_S = 1, 600


@dataclass(frozen=True)
class Health:
    celsius: float | None
    throttling: list[str] | None  # a Pi's conditions: now, or else since it started

    @classmethod
    def of(cls, system: Path) -> "Health":
        temperatures = []
        for zone in system.glob("sys/class/thermal/thermal_zone*"):
            with suppress(OSError, ValueError):  # it is offline
                if not (zone / "type").read_text().startswith("PMIC"):  # a Jetson's is a constant 100
                    temperatures.append(number_in(zone / "temp") / 1000)
        bits = _throttled(system)
        return cls(max(temperatures, default=None), None if bits is None else list(_conditions(bits)))


@contextmanager
def watching_supply(settings: DeviceSettings, store: Store) -> Iterator[None]:
    """A weak supply sags only under load, so sample it during work, and note when it last did."""
    if not settings.real or (before := _throttled(settings.system)) is None:
        yield
        return
    # The bit that stays set catches a sag between samples, but only the first since the board started.
    signs, samples = 1 | (1 << _SINCE_BOOT & ~before), set[int | None]()
    try:
        with polling(lambda: samples.add(_throttled(settings.system)), _SAMPLE_S):
            yield
    finally:
        if any(bits & signs for bits in [*samples, _throttled(settings.system)] if bits):
            store.set_note("under-voltage", str(time.time()).encode())


def reason_to_rest(health: Health, limits: Limits, store: Store) -> str | None:
    if health.celsius is not None and health.celsius >= limits.max_celsius:
        return f"it is at {health.celsius:.0f} °C"
    sagged = abs(time.time() - float(store.note("under-voltage") or 0)) < _REST_S  # a Pi's clock may go back
    if (sagged or _CONDITIONS[0] in (health.throttling or ())) and not limits.train_when_underpowered:
        return "it is short of power"
    if limits.daily_energy_j and _spent_today_j(store) >= limits.daily_energy_j:
        return "it has spent today's energy budget"
    return None


def spend(store: Store, joules: float) -> None:
    store.set_note("energy", json.dumps({date.today().isoformat(): _spent_today_j(store) + joules}).encode())


def _spent_today_j(store: Store) -> float:
    return json.loads(store.note("energy") or "{}").get(date.today().isoformat(), 0.0)


def _throttled(system: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int(vcgencmd(system, "get_throttled").partition("=")[2], 16)
    return None


def _conditions(bits: int) -> Iterator[str]:
    for bit, name in enumerate(_CONDITIONS):
        if bits >> bit & 1:
            yield name
        elif bits >> (_SINCE_BOOT + bit) & 1:
            yield f"{name} earlier"


@dataclass(frozen=True)
class NotedFaults:
    """Those that `device up` found. They are for the server, so they hold no path and none of the data."""

    path: Path  # the device's folder
    _file = Subpath("faults.json")

    def read(self) -> list[str]:
        with suppress(OSError, ValueError):
            return json.loads(self._file.read_bytes())
        return []

    def write(self, faults: list[str]) -> None:
        with suppress(OSError):  # a device goes on serving from a disk that is full or has become read-only
            if not faults:
                self._file.unlink(missing_ok=True)
            elif faults != self.read():
                write_atomically(self._file, json.dumps(faults).encode())
