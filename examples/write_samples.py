"""Write the tutorials' files into a folder: `python examples/write_samples.py tutorial`.

The texts are the demo's, which are model-written and model-labelled. The sensor logs are simulated.
"""

import csv
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

DEMO = Path(__file__).with_name("demo")
RATE_HZ = 50
STRETCH = 512  # readings in one state
SHAKING = {"idle": (3, 0.05), "running": (12, 0.5), "rattling": (19, 0.6)}  # in Hz, and in g
LOG_HEADER = ["timestamp", "pump", "x", "y", "z"]


def write(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_texts(folder: Path) -> None:
    with (DEMO / "train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))[1:]
    write(folder / "texts.csv", ["text"], ([text] for _, text, _ in rows))
    write(folder / "labels.csv", ["text", "label"], ([text, label] for _, text, label in rows if label))
    for phone in {phone for phone, _, _ in rows}:
        own = ([text] for owner, text, label in rows if owner == phone and not label)
        write(folder / f"{phone}.csv", ["text"], own)
    for name in ("test.csv", "new.csv"):
        (folder / name).write_bytes((DEMO / name).read_bytes())


def readings(pump: str, day: int, states: Sequence[str], seed: int) -> Iterator[list[object]]:
    """An accelerometer on a pump that goes through `states`. In any other state, its sensor is stuck."""
    random, start = np.random.default_rng(seed), datetime.fromisoformat(f"2025-03-{day:02}T08:00:00Z")
    for at, state in enumerate(states):
        seconds = (at * STRETCH + np.arange(STRETCH)) / RATE_HZ
        values = np.full((STRETCH, 3), 2.0)
        if state in SHAKING:
            hertz, size = np.array(SHAKING[state]) * random.uniform(0.95, 1.05, 2)
            waves = size * np.sin(2 * np.pi * hertz * seconds[:, None] + [0, 1, 2])
            values = waves + random.normal([0, 0, 1], 0.15, (STRETCH, 3))
        for second, row in zip(seconds, values.round(3), strict=True):
            time = start + timedelta(seconds=second)
            yield [time.isoformat(timespec="milliseconds"), pump, *row, state]


def write_logs(folder: Path) -> None:
    rows = [
        [*row[:-1], row[-1] if at < 6 * STRETCH else ""]  # someone watched each pump for a minute
        for seed, pump in enumerate(["north", "south", "west"])
        for at, row in enumerate(readings(pump, 3, [*SHAKING] * 6, seed))
    ]
    write(folder / "log.csv", [*LOG_HEADER, "label"], rows)
    write(folder / "log-test.csv", [*LOG_HEADER, "label"], readings("east", 4, [*SHAKING] * 3, 3))
    later = readings("north", 5, ["running", "rattling", "stuck"], 4)
    write(folder / "log-new.csv", LOG_HEADER, (row[:-1] for row in later))


if __name__ == "__main__":
    (out := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    write_texts(out)
    write_logs(out)
