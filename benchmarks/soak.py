"""What a real fleet's processes and folders weigh over many rounds of a linear model, on one device."""

import argparse
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.frame import print_table
from fewfed.server.run.folder import RunFolder
from tests.rig import FEWFED, Rig, until

_RECIPE = """method = "fedavg"
model = "linear"
rounds = 100000
threads = 1
task = { inputs = ["x"], labels = { low = "low", high = "high" } }
"""
_PROCESSES = {
    "SuperLink": ("fleet", "flower-superlink"),
    "SuperNode": ("a", "flower-supernode"),
    "Worker": ("a", "client.worker"),
}
_FOLDERS = ["Fleet's folder", "Device's folder", "Fleet's logs", "Device's logs"]


def _size(folder: Path, *, logs: bool) -> int:
    files = (path for path in folder.rglob("*") if path.is_file())
    return sum(path.stat().st_size for path in files if (path.suffix in (".log", ".old")) == logs)


def soak(out: Path, rounds: int) -> None:
    with ExitStack() as stack:
        rig, rows = Rig(stack, out), []
        recipe, data, run = rig.home / "recipe.toml", rig.home / "a.csv", RunFolder(rig.home / "run")
        recipe.write_text(_RECIPE)
        data.write_text("x,label\n" + "".join(f"{at},{'high' if at > 50 else 'low'}\n" for at in range(100)))
        rig.install("a", "--data", data)
        rig.start("run", [*FEWFED, "run", recipe, "--fleet", rig.fleet, "--out", run.path])
        for at in 10, *range(50, rounds + 1, 50):
            until(lambda at=at: len(run.read_rounds()) >= at, 900)
            processes = [rig.processes(*each)[0] for each in _PROCESSES.values()]
            processes.append(psutil.Process(int(run.server_pid.read_text())))
            memory = [f"{each.memory_info().rss / 1e6:.0f}" for each in processes]
            disk = [_size(each, logs=logs) for logs in (False, True) for each in (rig.fleet, rig.device("a"))]
            rows.append([at, *memory, *(f"{size / 1e6:.2f}" for size in disk)])
    print_table(["Round", *_PROCESSES, "ServerApp", *_FOLDERS], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("runs/soak"), help="for the logs")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    soak(arguments.out, arguments.rounds)
