"""How the processor time of `fewfed init` grows with a table's columns and rows, apart from its start."""

import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.frame import print_table
from fewfed.deploy.workflows.init import write_recipe


def cost_s(rows: int, columns: int) -> float:
    """The least of three tries."""
    readings, costs = np.random.default_rng(0).normal(50, 9, (rows, columns)).round(2), []
    lines = [[*(f"c{at}" for at in range(columns)), "label"]]
    lines += [[*map(str, row), "ab"[at % 2]] for at, row in enumerate(readings)]
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "table.csv")).write_text("\n".join(map(",".join, lines)))
        for attempt in range(3):
            began = time.process_time()
            write_recipe([str(data)], Path(folder, f"{attempt}.toml"))
            costs.append(time.process_time() - began)
    return min(costs)


def main() -> None:
    table = []
    for small, large in [((10, 100), (10, 1000)), ((200, 100), (200, 1000)), ((2000, 10), (20_000, 10))]:
        before, after = cost_s(*small), cost_s(*large)
        shapes = [f"{rows:,} x {columns:,}" for rows, columns in (small, large)]
        table.append([shapes[0], f"{before:.2f} s", shapes[1], f"{after:.2f} s", f"{after / before:.1f}"])
    print_table(["Rows x columns", "Time", "Ten times that", "Time", "Ratio"], table)


if __name__ == "__main__":
    main()
