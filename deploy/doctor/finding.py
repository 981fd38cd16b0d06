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

    def __str__(self) -> str:
        line = f"{self.state.upper() if self.state == 'fault' else self.state:<7}{self.check:<13}{self.found}"
        return f"{line}\n{'':<20}{self.remedy}" if self.remedy else line
