"""A real fleet under faults, and over many rounds: `python -m benchmarks.faults [campaign|soak] [--seed N]`.

Both train a linear model, so that nearly all the time is Flower's and ours. They exit 1 if a promise is
broken.
"""

import argparse
import random
import sqlite3
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from benchmarks.frame import print_table
from fewfed.server.run.folder import RunFolder
from tests.rig import FEWFED, Rig, until

RECIPE = """method = "fedavg"
model = "linear"
threads = 1
task = { inputs = ["x"], labels = { low = "low", high = "high" } }
round.deadline_s = 45
"""
FAULTS = [
    "launcher",
    "server",
    "server in a save",
    "superlink",
    "supernode",
    "executor",
    "worker",
    "worker in a save",
    "device",
    "link",
]
_HANG_S = 400


def _rows(path: Path, start: int, count: int) -> Path:
    path.write_text(
        "x,label\n"
        + "".join(f"{at},{'high' if at % 100 > 50 else 'low'}\n" for at in range(start, start + count))
    )
    return path


class Site:
    """A run that goes on for as long as we like, and is resumed whenever it ends."""

    def __init__(self, stack: ExitStack, out: Path, devices: list[str]) -> None:
        self.rig = rig = Rig(stack, out)
        self.run = RunFolder(rig.home / "run")
        (rig.home / "recipe.toml").write_text(RECIPE)
        for name in devices:
            rig.install(name, "--data", _rows(rig.home / f"{name}.csv", 0, 100))
        self.starts = 0
        self._launcher: subprocess.Popen[bytes] | None = None

    def advance(self, rounds: int, *, all_present: int = 0) -> None:
        """Until there are so many, and the last had so many devices."""

        def reached() -> bool:
            if self._launcher is None or self._launcher.poll() is not None:
                words = [
                    "run",
                    self.rig.home / "recipe.toml",
                    "--fleet",
                    self.rig.fleet,
                    "--out",
                    self.run.path,
                    "--resume",
                ]
                self._launcher, self.starts = (
                    self.rig.start("run", [*FEWFED, *words, "--set", "rounds=100000"]),
                    self.starts + 1,
                )
            lines = self.run.read_rounds()
            return (
                len(lines) >= rounds
                and sum(each["contributed"] for each in lines[-1]["devices"]) >= all_present
            )

        until(reached, _HANG_S)

    def stored(self, name: str) -> set[str]:
        with closing(sqlite3.connect(self.rig.device(name) / "examples.db", timeout=60)) as database:
            return {cells for [cells] in database.execute("SELECT cells FROM examples")}


def _kill(processes: list[psutil.Process]) -> None:
    if not processes:
        raise SystemExit("There was nothing to kill.")
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _when(path: Path) -> bool:
    """Spins, since a save takes milliseconds. Whether it saw one."""
    give_up = time.monotonic() + 60
    while not path.exists():
        if time.monotonic() > give_up:
            return False
    return True


def _strike(site: Site, fault: str, name: str, trial: int) -> None:
    rig = site.rig
    if fault == "link":
        rig.cut(name)
    elif fault in ("launcher", "device"):
        rig.group.children["run" if fault == "launcher" else name].kill()
        if fault == "device":
            rig.group.children[name].wait()
            rig.power_on(name)
    elif fault.startswith("server"):
        server = psutil.Process(int(site.run.server_pid.read_text()))
        if fault.endswith("save") and not _when(
            site.run.checkpoint.with_name(f".{site.run.checkpoint.name}.draft")
        ):
            raise SystemExit("No save of the checkpoint was seen.")
        _kill([server])
    elif fault == "superlink":
        _kill(rig.processes("fleet", "flower-superlink"))
    else:
        word = {"supernode": "flower-supernode", "executor": "flower-superexec"}.get(
            fault, "fewfed.client.worker"
        )
        victims = rig.processes(name, word)
        if fault.endswith("save"):
            rows = _rows(rig.home / "more.csv", 10_000 * (trial + 1), 3000)
            rig.start(
                "feed", [rig.home / name / "fewfed", "device", "feed", rig.device(name), "--input", rows]
            )
            if not _when(rig.device(name) / "examples.db-journal"):
                raise SystemExit("No save of examples was seen.")
        _kill(victims)


def campaign(out: Path, seed: int, trials: int) -> None:
    """After each fault, the run must come to a round in which every device counts, with nothing lost."""
    chance, devices, recoveries = random.Random(seed), ["a", "b"], {}
    order = chance.sample(FAULTS * -(-trials // len(FAULTS)), trials)
    with ExitStack() as stack:
        site = Site(stack, out, devices)
        site.advance(2, all_present=2)
        for trial, fault in enumerate(order):
            name, done = chance.choice(devices), site.run.read_rounds()
            stored = {each: site.stored(each) for each in devices}
            time.sleep(chance.uniform(0.5, 5))
            _strike(site, fault, name, trial)
            began, starts = time.monotonic(), site.starts
            site.advance(len(site.run.read_rounds()) + 2, all_present=2)
            lines = site.run.read_rounds()
            if lines[: len(done)] != done or [line["round"] for line in lines] != list(
                range(1, len(lines) + 1)
            ):
                raise SystemExit(f"Trial {trial + 1}, {fault}: a completed round was lost.")
            if any(not stored[each] <= site.stored(each) for each in devices):
                raise SystemExit(f"Trial {trial + 1}, {fault}: a stored example was lost.")
            recoveries.setdefault(fault, []).append((time.monotonic() - began, site.starts > starts))
            print(
                f"Trial {trial + 1}, {fault}: whole again after {time.monotonic() - began:.0f} s", flush=True
            )
    rows = [
        [fault, len(own), sum(resumed for _, resumed in own), f"{max(own)[0]:.0f}"]
        for fault in FAULTS
        if (own := recoveries.get(fault))
    ]
    print_table(["Killed or cut", "Trials", "That needed `--resume`", "Longest recovery, s"], rows)


def soak(out: Path, rounds: int) -> None:
    words = {
        "SuperLink": ("fleet", "flower-superlink"),
        "SuperNode": ("a", "flower-supernode"),
        "Worker": ("a", "client.worker"),
    }
    with ExitStack() as stack:
        site, rows = Site(stack, out, ["a"]), []
        for at in range(1, rounds + 1):
            site.advance(at)
            if at in (10, *range(50, rounds + 1, 50)):
                processes = [site.rig.processes(*each)[0] for each in words.values()]
                processes.append(psutil.Process(int(site.run.server_pid.read_text())))
                disk = [
                    sum(
                        path.stat().st_size
                        for path in folder.rglob("*")
                        if path.is_file() and (path.suffix in (".log", ".old")) == logs
                    )
                    for logs in (False, True)
                    for folder in (site.rig.fleet, site.rig.device("a"))
                ]
                rows.append(
                    [
                        at,
                        *(f"{each.memory_info().rss / 1e6:.0f}" for each in processes),
                        *(f"{size / 1e6:.2f}" for size in disk),
                    ]
                )
                print(rows[-1], flush=True)
    print_table(
        ["Round", *words, "ServerApp", "Fleet's folder", "Device's folder", "Fleet's logs", "Device's logs"],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["campaign", "soak"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, help="default: 30 trials, or 200 rounds")
    parser.add_argument("--out", type=Path, default=Path("runs/faults"), help="for the logs")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.what == "soak":
        soak(arguments.out, arguments.count or 200)
    else:
        campaign(arguments.out, arguments.seed, arguments.count or 30)
