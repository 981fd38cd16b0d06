"""A board's temperature and supply, and whether its owner wants it to work now."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from fewfed.client.held.store import Store
from fewfed.client.meters.sensors import number_in, vcgencmd
from fewfed.client.settings import Limits

_CONDITIONS = ("under-voltage", "frequency capped", "throttled", "soft temperature limit")  # by bit


@dataclass(frozen=True)
class Health:
    celsius: float | None
    throttling: list[str] | None  # a Pi's conditions now

    @classmethod
    def of(cls, system: Path) -> "Health":
        temperatures, throttling = [], None
        for zone in system.glob("sys/class/thermal/thermal_zone*"):
            with suppress(OSError, ValueError):  # it is offline
                if not (zone / "type").read_text().startswith("PMIC"):  # a Jetson's is a constant 100
                    temperatures.append(number_in(zone / "temp") / 1000)
        with suppress(OSError, ValueError):
            bits = int(vcgencmd(system, "get_throttled").partition("=")[2], 16)
            throttling = [name for bit, name in enumerate(_CONDITIONS) if bits >> bit & 1]
        return cls(max(temperatures, default=None), throttling)


def reason_to_rest(health: Health, limits: Limits, store: Store) -> str | None:
    if health.celsius is not None and health.celsius >= limits.max_celsius:
        return f"it is at {health.celsius:.0f} °C"
    if _CONDITIONS[0] in (health.throttling or ()) and not limits.train_when_underpowered:
        return "it is short of power"
    if limits.daily_energy_j and _spent_today_j(store) >= limits.daily_energy_j:
        return "it has spent today's energy budget"
    return None


def spend(store: Store, joules: float) -> None:
    store.set_note("energy", json.dumps({date.today().isoformat(): _spent_today_j(store) + joules}).encode())


def _spent_today_j(store: Store) -> float:
    return json.loads(store.note("energy") or "{}").get(date.today().isoformat(), 0.0)
