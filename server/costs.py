"""Costs per device and phase, and their sums over a round and a run."""

from collections.abc import Iterable, Mapping
from typing import Any

from fewfed.common.boards import BOARDS
from fewfed.common.messages import SERVER

Cost = dict[str, Any]
_SUMMED = ("device_cpu_s", "flops", "bytes_up", "bytes_down", "energy_j", "modelled_s")


def _add(first: Mapping[str, Any], second: Mapping[str, Any]) -> Cost:
    """Peaks take the larger, and unknown stays None."""
    total = dict(first)
    for key, value in second.items():
        known = [each for each in (total.get(key), value) if each is not None]
        total[key] = (max(known) if key.startswith("peak") else sum(known)) if known else None
    return total


class Ledger:
    """One round's costs. Energy and `modelled_s` come from counted work and each device's board profile."""

    def __init__(self) -> None:
        self._records: dict[str, dict[str, Any]] = {}
        self._modelled_s = 0.0

    def enter(self, boards: Mapping[str, str], costs: Mapping[str, Mapping[str, Cost]]) -> None:
        """One exchange's costs, by holder and phase. It lasts as long as its slowest device."""
        slowest_s = 0.0
        for name, phases in costs.items():
            record, board, device_s = self._record(name), BOARDS[boards[name]], 0.0
            for phase, cost in phases.items():
                work = cost.get("flops", 0), cost.get("bytes_up", 0) + cost.get("bytes_down", 0)
                modelled = {"modelled_s": board.time_s(*work), "energy_j": board.energy_j(*work)}
                record["phases"][phase] = _add(record["phases"].get(phase, {}), {**cost, **modelled})
                device_s += modelled["modelled_s"]
            record |= {"board": boards[name], "energy_source": "modelled"}
            slowest_s = max(slowest_s, 0 if name == SERVER else device_s)
        self._modelled_s += slowest_s

    def accept(self, name: str, figures: Mapping[str, Any]) -> None:
        """A reply to a labelling also says how it went."""
        record = self._record(name)
        record["contributed"] = True
        if "status" in figures:
            record |= {key: figures[key] for key in ("status", "pseudo", "pool", "snapshot")}

    def place(self, name: str, level: int) -> None:
        self._record(name)["level"] = level

    def exclude(self, name: str, reason: str) -> None:
        self._record(name)["excluded"] = reason

    def line(self) -> dict[str, Any]:
        """The server's own worker is listed apart, and left out of the sums."""
        devices = [record for name, record in sorted(self._records.items()) if name != SERVER]
        total: Cost = {}
        for record in devices:
            for cost in record["phases"].values():
                total = _add(total, cost)
        total |= {"device_cpu_s": total.get("cpu_s", 0), "modelled_s": self._modelled_s}
        return {**totals([total]), "devices": devices, "server": self._records.get(SERVER)}

    def _record(self, name: str) -> dict[str, Any]:
        return self._records.setdefault(
            name, {"name": name, "contributed": False, "excluded": None, "phases": {}}
        )


def totals(lines: Iterable[Mapping[str, Any]]) -> Cost:
    total: Cost = {**dict.fromkeys(_SUMMED, 0), "peak_rss_bytes": None}
    for line in lines:
        total = _add(total, {key: line.get(key) for key in total})
    return {**total, "energy_source": "modelled"}


def level_totals(lines: Iterable[Mapping[str, Any]], level: int) -> Cost:
    """Of the devices at one level, their leading of the level below included."""
    records = [record for line in lines for record in line["devices"] if record.get("level") == level]
    total = totals(
        {**cost, "device_cpu_s": cost.get("cpu_s")} for each in records for cost in each["phases"].values()
    )
    del total["modelled_s"]  # devices work side by side
    return {"devices": len({record["name"] for record in records}), **total}
