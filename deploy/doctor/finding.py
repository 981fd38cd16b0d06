"""The result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    found: str
    state: Literal["ok", "note", "fault"] = "ok"
    remedy: str | None = None


def note(check: str, found: str, remedy: str | None = None) -> Finding:
    return Finding(check, found, "note", remedy)


def fault(check: str, found: str, remedy: str | None = None) -> Finding:
    return Finding(check, found, "fault", remedy)


def fault_unless(sound: bool, check: str, found: str, remedy: str) -> Finding:
    return Finding(check, found) if sound else fault(check, found, remedy)
