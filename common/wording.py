"""Figures and tables as people read them."""

from collections.abc import Sequence


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def table_text(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """An unknown cell is a dash."""
    filled = (["-" if cell is None else str(cell) for cell in row] for row in [header, *rows])
    lines = [[" ".join(cell.split()) for cell in row] for row in filled]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
