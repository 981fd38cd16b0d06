"""A log's times, in their usual spellings, as seconds."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np

from fewfed.common.data.table import Table
from fewfed.common.recipe.schema import Window

PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_CLOCK = re.compile(
    r"(?P<date>.*?)[ ,T_]*(?<!\d)(?P<hour>\d\d?):(?P<minute>\d\d)(:(?P<second>\d\d)([.,:](?P<part>\d+))?)?"
    r" ?((?P<half>[ap])\.?m\.?)? ?(z|utc|gmt)?(?P<zone>[+-]\d\d(:?\d\d)?)?",
    re.IGNORECASE,
)
_COMPACT = re.compile(r"((?:19|20)\d{6})[_ ]?(\d{6})")
_DATES = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")


def time_cells(table: Table, columns: Sequence[str]) -> list[str]:
    """A date and a time of day are joined."""
    return [" ".join(map(str.strip, row)).strip() for row in zip(*map(table.column, columns), strict=True)]


def seconds_in(cells: Sequence[str], window: Window) -> np.ndarray:
    """NaN where a cell is no time. One with no zone is taken as UTC."""
    return np.array([_seconds(cell, PER_SECOND[window.unit], window.day_first) for cell in cells], float)


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", cell, re.IGNORECASE)) and cell.count(".") < 2


def _seconds(cell: str, per_second: float, day_first: bool) -> float:
    if compact := _COMPACT.fullmatch(cell):
        cell = "T".join(compact.groups())
    with suppress(ValueError):
        return number / per_second if math.isfinite(number := float(cell.replace(",", "."))) else math.nan
    with suppress(ValueError):
        moment = datetime.fromisoformat(cell)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not (clock := _CLOCK.fullmatch(cell)):
        return _midnight(cell, day_first)
    hour, zone = int(clock["hour"]), (clock["zone"] or "+00").replace(":", "")
    hour = hour % 12 + 12 * (clock["half"] in "pP") if clock["half"] else hour
    minutes = 60 * (hour - int(zone[:3])) + int(clock["minute"]) - int(zone[0] + (zone[3:] or "0"))
    day = _midnight(clock["date"], day_first) if clock["date"] else 0
    return day + 60 * minutes + float(f"{clock['second'] or 0}.{clock['part'] or 0}")


@lru_cache(maxsize=256)
def _midnight(date: str, day_first: bool) -> float:
    order, plain = "%d %m" if day_first else "%m %d", " ".join(re.findall(r"[^\W_]+", date))
    for form in (f"{order} %Y", f"{order} %y", *_DATES):
        with suppress(ValueError):
            return datetime.strptime(plain, form).replace(tzinfo=UTC).timestamp()
    return math.nan
