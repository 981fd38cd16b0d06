"""The whole page."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import tomli_w
from rich.filesize import decimal

from fewfed.common.files import write_atomically
from fewfed.common.pages import render
from fewfed.common.wording import duration
from fewfed.server.report import charts
from fewfed.server.report import runs as details
from fewfed.server.report.runs import Run, by_recipe


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\n<title>fewfed: " in file.read(1000)


def write_report(folders: Sequence[Path], output: Path, evaluation: object = None) -> None:
    """With an `evaluation` of a file, the page shows its wrong rows."""
    write_atomically(output, report_of(folders, evaluation).encode())


def report_of(folders: Sequence[Path], evaluation: object = None) -> str:
    runs = list(map(Run.read, dict.fromkeys(folder.resolve() for folder in folders)))
    groups = by_recipe(runs)
    return render(
        "report.html",
        runs=runs,
        evaluation=evaluation,
        groups=groups,
        plots=charts.charts_of(groups),
        charts=charts,
        details=details,
        mean=_mean,
        percent=_percent,
        duration=duration,
        size=lambda count: decimal(round(count)),
        toml=tomli_w.dumps,
    )


def _mean(runs: Sequence[Run], key: str) -> float:
    return statistics.mean(run.summary[key] for run in runs)


def _percent(runs: Sequence[Run], key: str) -> str:
    values = [100 * run.summary[key] for run in runs if run.summary.get(key) is not None]
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{spread}" if values else "-"
