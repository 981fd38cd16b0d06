"""What being watched costs an idle device, on real processes: `python -m benchmarks.watching`. Linux only."""

import sqlite3
import statistics
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from fewfed.server.fleet.folder import FleetFolder
from tests.rig import Rig, until

_QUESTIONS = 4


def _cpu_s(rig: Rig, name: str) -> float:
    """With that of the processes that have ended."""
    spent = 0.0
    for process in [psutil.Process(rig.group.children[name].pid), *rig.processes(name)]:
        with suppress(psutil.NoSuchProcess):
            spent += sum(process.cpu_times()[:4])
    return spent


def _rows(fleet: FleetFolder) -> dict[str, int]:
    with closing(sqlite3.connect(fleet.database, timeout=60)) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {name: database.execute(f'SELECT count(*) FROM "{name}"').fetchone()[0] for [name] in tables}


def main() -> None:
    with ExitStack() as stack:
        rig = Rig(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        (data := rig.home / "rows.csv").write_text("x\n" + "".join(f"{at}\n" for at in range(1000)))
        rig.install("north", "--data", data)
        fleet = FleetFolder(rig.fleet)

        def answered() -> float:
            report = fleet.reports().devices.get("north")
            return report.asked_at if report else 0

        def sample(pause_s: float) -> tuple[float, float]:
            time.sleep(pause_s)
            return time.monotonic(), _cpu_s(rig, "north")

        until(answered)
        questions_s, idle_shares, periods_s, rows = [], [], [], []
        for _ in range(_QUESTIONS):
            last, (began, first), (quiet, second) = answered(), sample(10), sample(30)
            rows.append(_rows(fleet))
            until(lambda: answered() > last, 900)  # noqa: B023
            ended, third = sample(5)
            idle_shares.append(share := (second - first) / (quiet - began))
            questions_s.append(third - second - share * (ended - quiet))
            periods_s.append(answered() - last)
        grown = {name: count - rows[0][name] for name, count in rows[-1].items() if count != rows[0][name]}
    print(f"Between questions: {statistics.median(idle_shares):.1%} of a core.")
    print(
        f"A question: {statistics.median(questions_s):.2f} CPU-s, every {statistics.median(periods_s):.0f} s."
    )
    print(f"Rows that the SuperLink's database gained: {grown or 'none'}.")


if __name__ == "__main__":
    main()
