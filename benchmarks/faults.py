"""A real fleet under faults, and over many rounds: `python -m benchmarks.faults [campaign|soak] [--seed N]`.

Both train a linear model, so that nearly all the time is Flower's and ours. They exit 1 if a promise is
broken. The campaign runs masked, on two pods. It notes each trial under --out, and goes on from there when it
is started again.
"""

import argparse
import json
import random
import sqlite3
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from benchmarks.frame import print_table
from fewfed.server.run.checkpoint import cohort_of
from fewfed.server.run.folder import RunFolder
from tests.rig import FEWFED, Rig, until

RECIPE = """method = "fedavg"
model = "linear"
threads = 1
task = { inputs = ["x"], labels = { low = "low", high = "high" } }
round.deadline_s = 30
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
    "worker before repair",
    "device before repair",
    "server before repair",
]
PODS = ["abc", "def"]
_HANG_S = 400
_STALL_S = 10  # after which a round waits only for a worker that is held, and is within its deadline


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
            rig.install(name, "--data", _rows(rig.home / f"{name}.csv", 0, 100), allow_clear=len(devices) < 3)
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

    def nonces(self, name: str) -> set[tuple[str, str]]:
        """Each with the one request that it answers. One that the device forgot could be used again."""
        with closing(sqlite3.connect(self.rig.device(name) / "masks.db", timeout=60)) as database:
            return set(database.execute("SELECT nonce, request FROM nonces"))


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
    if fault.endswith("before repair"):
        _before_repair(site, fault.split()[0], name, trial)
    elif fault == "link":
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
        victims = rig.processes(name, "fewfed.client.worker" if "worker" in fault else "flower-supernode")[:1]
        victims = victims[0].children() if fault == "executor" else victims  # which the SuperNode forks
        if fault.endswith("save"):
            rows = _rows(rig.home / "more.csv", 10_000 * (trial + 1), 3000)
            rig.start(
                "feed", [rig.home / name / "fewfed", "device", "feed", rig.device(name), "--input", rows]
            )
            if not _when(rig.device(name) / "examples.db-journal"):
                raise SystemExit("No save of examples was seen.")
        _kill(victims)


def _before_repair(site: Site, fault: str, name: str, trial: int) -> None:
    """The other pod's worker is held until `name` has replied and the fault has struck, and then killed."""
    [other] = [pod[0] for pod in PODS if name not in pod]
    [held] = site.rig.processes(other, "fewfed.client.worker")
    held.suspend()
    time.sleep(_STALL_S)
    _strike(site, fault, name, trial)
    _kill([held])


def campaign(out: Path, seed: int, trials: int, part: int | None, faults: list[str]) -> None:
    """After each fault, the run must come to a round in which every device counts, with nothing lost."""
    order = random.Random(seed).sample(faults * -(-trials // len(faults)), trials)
    (path := out / f"campaign-{seed}.jsonl").touch()
    if due := list(enumerate(order))[len(path.read_text().splitlines()) :][:part]:
        with ExitStack() as stack, path.open("a", buffering=1) as notes:
            site = Site(stack, out, [*"".join(PODS)])
            site.advance(2, all_present=6)
            for trial, fault in due:
                print(outcome := _trial(site, fault, trial, random.Random(f"{seed} {trial}")), flush=True)
                notes.write(json.dumps(outcome) + "\n")
    outcomes, rows = [json.loads(line) for line in path.read_text().splitlines()], []
    for fault in FAULTS:
        if own := [each for each in outcomes if each["fault"] == fault]:
            sums = [sum(each[key] for each in own) for key in ("resumed", "repaired")]
            rows.append([fault, len(own), *sums, f"{max(each['recovery_s'] for each in own):.0f}"])
    print_table(
        ["Killed or cut", "Trials", "That needed `--resume`", "With a repair", "Longest recovery, s"], rows
    )


def _trial(site: Site, fault: str, trial: int, chance: random.Random) -> dict[str, object]:
    devices, done = "".join(PODS), site.run.read_rounds()
    time.sleep(chance.uniform(0.5, 5))
    kept = {each: (site.stored(each), site.nonces(each)) for each in devices}
    _strike(site, fault, chance.choice(devices), trial)
    began, starts = time.monotonic(), site.starts
    site.advance(len(site.run.read_rounds()) + 2, all_present=len(devices))
    lines, cohort = site.run.read_rounds(), cohort_of(site.run)
    numbered = [line["round"] for line in lines] == list(range(1, len(lines) + 1))
    promises = {
        "a completed round was lost": lines[: len(done)] == done and numbered,
        "a stored example was lost": all(kept[each][0] <= site.stored(each) for each in devices),
        "a used nonce was forgotten": all(kept[each][1] <= site.nonces(each) for each in devices),
        "the run left its masks or its pods": cohort.masked and list(map("".join, cohort.pods)) == PODS,
    }
    if broken := [text for text, held in promises.items() if not held]:
        raise SystemExit(f"Trial {trial + 1}, {fault}: {'; '.join(broken)}.")
    repaired = any("reveal" in each["phases"] for line in lines[len(done) :] for each in line["devices"])
    recovery_s = round(time.monotonic() - began)
    return {"fault": fault, "recovery_s": recovery_s, "resumed": site.starts > starts, "repaired": repaired}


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
    parser.add_argument("--count", type=int, help="default: 100 trials, or 200 rounds")
    parser.add_argument("--part", type=int, metavar="TRIALS", help="stop after so many more")
    parser.add_argument("--fault", action="append", choices=FAULTS, help="default: all of them")
    parser.add_argument("--out", type=Path, default=Path("runs/faults"), help="for the logs")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.what == "soak":
        soak(arguments.out, arguments.count or 200)
    else:
        campaign(
            arguments.out, arguments.seed, arguments.count or 100, arguments.part, arguments.fault or FAULTS
        )
