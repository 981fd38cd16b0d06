"""An estimate as `fewfed run --dry-run` prints it."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from fewfed.common.wording import counted, duration, table_text


def estimate_text(figures: Mapping[str, Any]) -> str:
    slowest = sorted(figures["devices"], key=lambda each: -each["time_s"])[:10]
    rows = [
        [
            each["name"],
            each["board"],
            f"{each['rows']:,}",
            duration(each["time_s"]),
            f"{each['energy_j']:,.0f} J",
            decimal(each["memory_bytes"]) + " (too much)" * (not each["fits"]),
            decimal(each["bytes_up"]),
            decimal(each["bytes_down"]),
        ]
        for each in slowest
    ]
    whose = (
        f"each kind of board, with {figures['assumed_rows']:,} rows"
        if figures["assumed_rows"]
        else f"the slowest {len(rows)} of {len(figures['devices']):,}"
    )
    return (
        f"At most {counted(figures['rounds'], 'round')}. Modelled costs, of {whose}:\n\n"
        f"{table_text(['Device', 'Board', 'Rows', 'Time', 'Energy', 'Memory', 'Up', 'Down'], rows)}\n\n"
        "Memory includes Flower. Time leaves out its several seconds an exchange. Nothing was run."
    )
