"""Costs per device and phase, and their sums over a round and a run, against its budget."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from fewfed.common.boards import BOARDS
from fewfed.common.protocol.description import Description, Line
from fewfed.common.protocol.message import Envelope
from fewfed.common.protocol.payload import SERVER, Payload
from fewfed.common.recipe.schema import Amount, Recipe, Whole

Cost = dict[str, Any]
MODELLED = "modelled"
_SUMMED = ("device_cpu_s", "flops", "bytes_up", "bytes_down", "energy_j", "modelled_s")


class _Phase(BaseModel):
    time_s: Amount = 0
    cpu_s: Amount = 0
    flops: Whole = 0
    peak_rss_bytes: Whole | None = None
    measured_j: Amount | None = None


class Readings(BaseModel):
    phases: Annotated[dict[Line, _Phase], Field(max_length=20)] = {}
    sensor: tuple[Line, Line] | None = None  # its source and coverage

    @classmethod
    def taken_from(cls, reply: Payload) -> "Readings":
        try:
            return cls(**{key: reply.fields.pop(key) for key in cls.model_fields if key in reply.fields})
        except ValidationError:
            return cls()


def _add(first: Mapping[str, Any], second: Mapping[str, Any]) -> Cost:
    """Peaks take the larger, and unknown stays None."""
    total = dict(first)
    for key, value in second.items():
        known = [each for each in (total.get(key), value) if each is not None]
        total[key] = (max(known) if key.startswith("peak") else sum(known)) if known else None
    return total


class Ledger:
    """One round's costs. `modelled_s`, and energy that no sensor measured, come from counted work."""

    def __init__(self) -> None:
        self._records: dict[str, dict[str, Any]] = {}
        self._modelled_s = self._slowest_s = 0.0

    def note(self, name: str, device: Description, phase: str, request: Payload, reply: Payload) -> None:
        """Takes the meter's readings out of the reply, since their length varies with the clock."""
        readings = Readings.taken_from(reply)
        phases = readings.model_dump(exclude_unset=True).get("phases", {})
        bytes_up = reply.size_bytes if readings.model_fields_set else 0
        phases[phase] = phases.get(phase, {}) | {"bytes_down": request.size_bytes, "bytes_up": bytes_up}
        record, board, device_s = self._record(name), BOARDS[device.board], 0.0
        board = replace(board, flops_per_s=device.flops_per_s or board.flops_per_s)
        source, coverage = readings.sensor or (MODELLED, "the board")
        for each, cost in phases.items():
            work = cost.get("flops", 0), cost.get("bytes_up", 0) + cost.get("bytes_down", 0)
            joules = (cost.get("measured_j") or 0) if readings.sensor else board.energy_j(*work)
            cost |= {"modelled_s": board.time_s(*work), "energy_j": joules}
            record["phases"][each] = _add(record["phases"].get(each, {}), cost)
            device_s += cost["modelled_s"]
        source = _joined([record.get("energy_source"), source])
        record |= {"board": device.board, "energy_source": source, "energy_coverage": coverage}
        self._slowest_s = max(self._slowest_s, 0 if name == SERVER else device_s)

    def close_exchange(self) -> None:
        """It lasts as long as its slowest device."""
        self._modelled_s, self._slowest_s = self._modelled_s + self._slowest_s, 0.0

    def accept(self, name: str, said: Envelope) -> None:
        """A reply to a labelling also says how it went."""
        record = self._record(name)
        record["contributed"] = True
        labelled = {"pseudo", "pool", "snapshot"} if said.pseudo is not None and said.pool else set()
        record |= said.model_dump(include={"work_done", "status", *labelled}, exclude_none=True)

    def place(self, name: str, level: int | None) -> None:
        if level:
            self._record(name)["level"] = level

    def exclude(self, name: str, reason: str) -> None:
        self._record(name)["excluded"] = reason

    def line(self) -> dict[str, Any]:
        """The server's own worker is listed apart, and left out of the sums."""
        devices = [record for name, record in sorted(self._records.items()) if name != SERVER]
        total: Cost = reduce(_add, (cost for record in devices for cost in record["phases"].values()), {})
        total |= {"device_cpu_s": total.get("cpu_s", 0), "modelled_s": self._modelled_s}
        total |= {"energy_source": _joined(record.get("energy_source") for record in devices)}
        return {**totals([total]), "devices": devices, "server": self._records.get(SERVER)}

    def _record(self, name: str) -> dict[str, Any]:
        blank = {"name": name, "contributed": False, "excluded": None, "phases": {}}
        return self._records.setdefault(name, blank)


def totals(lines: Iterable[Mapping[str, Any]]) -> Cost:
    total: Cost = {**dict.fromkeys(_SUMMED, 0), "peak_rss_bytes": None}
    sources = set()
    for line in lines:
        total = _add(total, {key: line.get(key) for key in total})
        sources |= {line.get("energy_source")} if line.get("energy_j") else set()
    return {**total, "energy_source": _joined(sources)}


def _joined(sources: Iterable[str | None]) -> str:
    return "+".join(sorted({part for source in sources if source for part in source.split("+")})) or MODELLED


def level_totals(lines: Iterable[Mapping[str, Any]], level: int) -> Cost:
    """Of the devices at one level, their leading of the level below included."""
    records = [record for line in lines for record in line["devices"] if record.get("level") == level]
    total = totals(
        {**cost, "device_cpu_s": cost.get("cpu_s"), "energy_source": each.get("energy_source")}
        for each in records
        for cost in each["phases"].values()
    )
    del total["modelled_s"]  # devices work side by side
    return {"devices": len({record["name"] for record in records}), **total}


def exhausted(recipe: Recipe, lines: Sequence[Mapping[str, Any]], wall_s: float, stage: str) -> str | None:
    """The budget that one more round like the last would break.

    Time is the boards' modelled time where the recipe names a board, and the clock's where it does not.
    """
    budget = recipe.budget
    like_next = lines[-1] if lines and lines[-1]["stage"] == stage else {}
    clock = "modelled_s" if recipe.split.board else "wall_s"
    spent_s = sum(line["modelled_s"] for line in lines) if recipe.split.board else wall_s
    if budget.time_s and spent_s + like_next.get(clock, 0) > budget.time_s:
        return "time budget"
    spent_j = sum(line["energy_j"] for line in lines)
    if budget.energy_j and spent_j + like_next.get("energy_j", 0) > budget.energy_j:
        return "energy budget"
    return None
