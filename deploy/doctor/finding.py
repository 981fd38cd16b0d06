"""The result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    found: str
    state: Literal["ok", "note", "fault"] = "ok"
    remedy: str | None = None

    @classmethod
    def unless(cls, sound: bool, check: str, found: str, remedy: str) -> "Finding":
        return cls(check, found) if sound else cls(check, found, "fault", remedy)
