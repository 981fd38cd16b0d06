"""The `uci_har` signals as a raw log with times, through `init` and `run` with nothing edited.

python -m benchmarks.logs --data FOLDER
"""

import csv
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import fewfed
from benchmarks.frame import Bench, main, percent, print_table
from benchmarks.sets import folder_of, rows_of
from fewfed.common.seeds import generator, sample
from fewfed.deploy.workflows.init import write_recipe
from fewfed.server.run.folder import RunFolder

CHANNELS = [f"{sensor}_{axis}" for sensor in ("acc", "gyro") for axis in "xyz"]
HALF, INTERVAL_MS, PAUSE_MS = 64, 20, 5000
WINDOWS, LABELS = 2000, 64


def stretches_of(windows: Sequence[dict]) -> list[list[dict]]:
    """Within one, each window begins with the second half of the last."""
    stretches = [[windows[0]]]
    for window in windows[1:]:
        if all(window[name][:HALF] == stretches[-1][-1][name][HALF:] for name in CHANNELS):
            stretches[-1].append(window)
        else:
            stretches.append([window])
    return stretches


def write_log(path: Path, stretches: Sequence[list[dict]], shown: set[int] | None = None) -> None:
    """Only the readings of the `shown` windows have their label. Default: all."""
    time, first = 1_700_000_000_000, 0
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["timestamp", "user", *CHANNELS, "label"])
        for own in stretches:
            signal = [
                [value for each in own for value in each[name][:HALF]] + own[-1][name][HALF:]
                for name in CHANNELS
            ]
            halves = {
                at + half for at in range(len(own)) if shown is None or first + at in shown for half in (0, 1)
            }
            for at, values in enumerate(zip(*signal, strict=True)):
                label = own[0]["label"] if at // HALF in halves else ""
                writer.writerow(
                    [time := time + INTERVAL_MS, own[0]["user"], *(f"{each:.5g}" for each in values), label]
                )
            time, first = time + PAUSE_MS, first + len(own)


def table(bench: Bench) -> None:
    source, out, summaries = folder_of("uci_har", bench.data), bench.out / "logs", []
    out.mkdir(parents=True, exist_ok=True)
    write_log(out / "test.csv", stretches_of(rows_of(source, "test")))
    stretches = stretches_of(rows_of(source, "train"))
    for seed in bench.seeds(3):
        log, recipe, run = out / f"{seed}.csv", out / f"{seed}.toml", RunFolder(out / str(seed))
        if not recipe.exists():
            drawn = [stretches[at] for at in generator(seed, "rows").permutation(len(stretches))]
            drawn = drawn[: sum(total <= WINDOWS for total in accumulate(map(len, drawn)))]
            write_log(log, drawn, set(sample(sum(map(len, drawn)), LABELS, seed, "labels")))
            write_recipe([str(log)], recipe)
        if not run.summary.exists():
            overrides = [f"data.test={out / 'test.csv'}", "data.test_every=0", *bench.overrides]
            fewfed.run(recipe, run.path, engine="inline", overrides=overrides, resume=True)
        summaries.append(run.read_summary())
    scores = [percent(summaries, key) for key in ("accuracy", "gold_only_accuracy")]
    print_table(
        ["", "Labelled windows", "Default", "Its labels alone"], [["`uci_har` as a log", LABELS, *scores]]
    )


if __name__ == "__main__":
    main(__doc__, {"few": table})
