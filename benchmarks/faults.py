"""A real fleet of two masked pods under faults. It exits 1 if a promise is broken.

It trains `kernel`, which needs no torch, run after run. After each round, several faults strike together.
`traps/sitecustomize.py` shortens the processes' waits, and kills them at exact moments. The campaign is noted
under --out, and goes on from there when it is started again.
"""

import argparse
import json
import math
import os
import random
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.frame import print_table
from fewfed.common.protocol.worker_socket import calling
from fewfed.deploy.processes.group import alive
from fewfed.server.run.checkpoint import cohort_of
from fewfed.server.run.folder import RunFolder
from tests.rig import FEWFED, Rig, until

# A name of several words is that of a trap.
IN_A_REPLY = ["worker in a save", "worker before sending"]
ON_A_DEVICE = ["link", "device", "supernode", "executor", "worker", "worker in a feed"]
ON_THE_SERVER = ["launcher", "server", "server in a save", "superlink"]
BEFORE_REPAIR = ["worker", "server", "device"]
PODS = ["abc", "def"]
DEVICES = [*"".join(PODS)]
_RECIPE = """method = "moments"
model = "kernel"
threads = 1
task = { inputs = ["x", "y"], labels = { low = "low", high = "high" } }
"""
_HOOKS = Path(__file__).with_name("traps")
_FILED, _FED = 200, 5  # rows in a device's file, and in one feed
_HANG_S = 180


def _rows(count: int) -> list[dict[str, Any]]:
    """Two overlapping clouds, of which a fifth is labelled."""
    rows = []
    for at in range(count):
        x, y = (random.gauss(at % 2 * 2, 1) for _ in "xy")
        rows.append({"x": x, "y": y, "label": "" if at % 5 else ["low", "high"][at % 2]})
    return rows


class _HookedRig(Rig):
    def power_on(self, name: str) -> None:
        shutil.copy(_HOOKS / "sitecustomize.py", self.home / name / "code")  # a kit's whole PYTHONPATH
        super().power_on(name)


class Site:
    """Whenever it waits, it restarts a dead device, resumes a stopped run, and follows one that has ended."""

    def __init__(self, stack: ExitStack, out: Path) -> None:
        self.traps = out / "traps"
        shutil.rmtree(self.traps, ignore_errors=True)
        self.traps.mkdir()
        os.environ |= {"PYTHONPATH": str(_HOOKS), "TRAPS": str(self.traps)}
        self.rig = rig = _HookedRig(stack, out)
        stack.callback(self._keep_logs, out)
        (rig.home / "recipe.toml").write_text(_RECIPE)
        for name in DEVICES:
            lines = ["x,y,label", *(",".join(map(str, row.values())) for row in _rows(_FILED))]
            (data := rig.home / f"{name}.csv").write_text("\n".join(lines))
            rig.install(name, "--data", data, allow_clear=False)
        self.counts = Counter[str]()
        self.stops: list[str] = []  # why each launch failed
        self.last_counted: list[str] = []  # the devices of the latest round
        self._lines: list[dict[str, Any]] = []
        self._stored = {name: set[str]() for name in DEVICES}
        self._given = dict.fromkeys(DEVICES, _FILED)
        self._launch()

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.rig.home / f"run-{self.counts['runs']}")

    def wait(self, ready: Callable[[], Any]) -> None:
        until(lambda: self._tend() or ready(), _HANG_S)

    def advance(self, count: str) -> None:
        """Until one more of the "rounds" or "runs" has ended."""
        self._tend()
        before = self.counts[count]
        self.wait(lambda: self.counts[count] > before)

    def feed(self, name: str) -> None:
        with suppress(ConnectionError), calling(self.rig.device(name) / "worker.sock", "Feed", 60) as call:
            call(json.dumps(_rows(_FED)).encode())
            self._given[name] += _FED

    def check_devices(self) -> None:
        for name in DEVICES:
            with closing(sqlite3.connect(self.rig.device(name) / "examples.db", timeout=60)) as database:
                stored = {cells for [cells] in database.execute("SELECT cells FROM examples")}
            _require(self._stored[name] <= stored and len(stored) >= self._given[name], "A row was lost.")
            self._stored[name] = stored
        replies = (self.traps / "replies").read_text().split("\n")[:-1]
        nonces = {reply.rpartition(" ")[0] for reply in replies}
        _require(len(nonces) == len(set(replies)), "A device gave two different replies under one nonce.")
        self.counts["masked replies"], self.counts["sent again"] = len(replies), len(replies) - len(nonces)

    def _keep_logs(self, out: Path) -> None:
        for logs in [self.rig.fleet / "logs", *self.rig.home.glob("*/device/logs")]:
            shutil.copytree(logs, out / logs.relative_to(self.rig.home), dirs_exist_ok=True)

    def _launch(self) -> None:
        options = ["--fleet", self.rig.fleet, "--out", self.run.path, "--set", f"seed={self.counts['runs']}"]
        self.rig.start("run", [*FEWFED, "run", self.rig.home / "recipe.toml", "--resume", *options])

    def _tend(self) -> None:
        children = self.rig.group.children
        for name in DEVICES:
            if children[name].poll() is not None:  # as its service would
                self.rig.power_on(name)
        status = children["run"].poll()
        self._check_rounds()
        if status == 0:
            _require(self.run.read_summary()["masked"], "A run ended without masks.")
            self.counts["runs"] += 1
            self._lines = []
        elif status:
            self.counts["resumes"] += 1
            log = self.rig.group.log("run").read_text()
            self.stops.append("killed" if status < 0 else log.rpartition("fewfed: ")[2].partition("\n")[0])
            _require("The server failed" not in log and "Traceback" not in log, "A run crashed.")
        if status is not None:
            self._launch()

    def _check_rounds(self) -> None:
        lines, known = self.run.read_rounds(), len(self._lines)
        numbered = [line["round"] for line in lines] == list(range(1, len(lines) + 1))
        _require(numbered and lines[:known] == self._lines, "A finished round was lost.")
        for line in lines[known:]:
            self._check_masks(line)
            self.counts["rounds"] += 1
            self.counts["repaired rounds"] += any("reveal" in each["phases"] for each in line["devices"])
            self.last_counted = [each["name"] for each in line["devices"] if each["contributed"]]
        self._lines = lines

    def _check_masks(self, line: dict[str, Any]) -> None:
        cohort = cohort_of(self.run)
        pods = sorted("".join(sorted(pod)) for pod in cohort.pods)
        _require(cohort.masked and pods == PODS, f"A run left its masks or its pods: {pods}.")
        wrong = "looked wrong" in self.run.notices.read_text() or "failed the checks" in str(line)
        _require(not wrong, "Masks did not cancel.")


def _require(promise: object, otherwise: str) -> None:
    if not promise:
        raise SystemExit(otherwise)


def _in_one_pod(site: Site, turn: int, chance: random.Random) -> list[str]:
    """The other pod's replies must be repaired."""
    faults = [IN_A_REPLY[turn % len(IN_A_REPLY)], *chance.sample(ON_A_DEVICE, 2)]
    return _struck(site, faults, chance.sample(chance.choice(PODS), 3))


def _on_the_server(site: Site, turn: int, chance: random.Random) -> list[str]:
    time.sleep(chance.uniform(0, 3))
    faults = [ON_THE_SERVER[turn % len(ON_THE_SERVER)], *chance.sample(ON_A_DEVICE, 4)]
    return _struck(site, faults, chance.sample(DEVICES, len(faults)))


def _before_repair(site: Site, turn: int, chance: random.Random) -> list[str]:
    """A worker dies at work. The other pod has replied, and is about to be asked for its seeds."""
    dropping, replied = (chance.sample(pod, 3) for pod in chance.sample(PODS, 2))
    dropout, held = site.traps / f"worker at work {dropping[0]}", site.traps / "held"
    (site.traps / "hold").touch()
    site.wait(lambda: dropout.touch() or (held.exists() and held.read_text()))
    dropout.unlink()
    if (victim := BEFORE_REPAIR[turn % len(BEFORE_REPAIR)]) == "server":
        psutil.Process(int(held.read_text())).kill()  # in publishing, that is the fleet's service
    else:
        _struck(site, [victim], replied[:1])
    others = _struck(site, chance.sample(ON_A_DEVICE, 4), replied[1:] + dropping[1:])
    held.unlink()
    return ["worker at work", *(f"{fault}, before a repair" for fault in [victim, *others])]


def _struck(site: Site, faults: list[str], names: list[str]) -> list[str]:
    for fault, name in zip(faults, names, strict=True):
        if " " in fault:
            (site.traps / (f"{fault} {name}" if "worker" in fault else fault)).touch()
        site.wait(partial(_has_struck, site, fault, name))
    return faults


def _has_struck(site: Site, fault: str, name: str) -> bool:
    if fault == "worker in a feed":
        site.feed(name)
    if " " in fault:
        return not any(site.traps.glob(f"{fault}*"))
    if fault == "link":
        site.rig.cut(name)
        return True
    return _killed(site, fault, name)


def _killed(site: Site, victim: str, name: str) -> bool:
    """False if it is not running just now."""
    rig = site.rig
    with suppress(psutil.NoSuchProcess, FileNotFoundError, IndexError):
        if victim in ("launcher", "device"):
            process = psutil.Process(rig.group.children["run" if victim == "launcher" else name].pid)
        elif victim == "server":
            process = psutil.Process(int(site.run.server_pid.read_text()))
        elif victim == "superlink":
            process = rig.processes("fleet", "flower-superlink")[0]
        else:
            process = rig.processes(name, "client.worker" if victim == "worker" else "flower-supernode")[0]
            process = process.children()[0] if victim == "executor" else process  # which the SuperNode forks
        if alive(process.pid):
            process.kill()
            return True
    return False


def _volley(site: Site, at: int, seed: int) -> dict[str, Any]:
    chance, stops = random.Random(f"{seed} {at}"), len(site.stops)
    volleys = [_in_one_pod, _on_the_server, _before_repair]
    site.feed(chance.choice(DEVICES))
    turn, kind = divmod(at, len(volleys))
    faults, struck = volleys[kind](site, turn, chance), time.monotonic()
    site.advance("rounds")
    site.check_devices()
    return {"faults": faults, "pause_s": round(time.monotonic() - struck), "stops": site.stops[stops:]}


def campaign(out: Path, seed: int, wanted: int, minutes: float) -> None:
    """A part is noted only once every device has counted again."""
    path, stop_at = out / f"campaign-{seed}.json", time.monotonic() + 60 * minutes
    done = json.loads(path.read_text()) if path.exists() else {"volleys": [], "counts": {}}
    volleys = done["volleys"]

    def struck() -> Counter[str]:
        return Counter(fault for each in volleys for fault in each["faults"])

    if struck().total() < wanted:
        with ExitStack() as stack:
            site = Site(stack, out)
            site.advance("rounds")
            while struck().total() < wanted and time.monotonic() < stop_at:
                volleys.append(_volley(site, len(volleys), seed))
                print(time.strftime("%X"), struck().total(), volleys[-1], flush=True)
            site.wait(lambda: site.last_counted == DEVICES)
            site.check_devices()
        done["counts"] = Counter(done["counts"]) + site.counts
        path.write_text(json.dumps(done))
    print_table(["Killed or cut", "Times"], sorted(struck().items()))
    print(", ".join(f"{name}: {count}" for name, count in done["counts"].items()))
    print(f"The longest wait for the next round: {max(each['pause_s'] for each in volleys)} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=100, help="at least")
    parser.add_argument("--minutes", type=float, default=math.inf, help="after which it strikes no more")
    parser.add_argument("--out", type=Path, default=Path("runs/faults"), help="for the notes and the logs")
    arguments = parser.parse_args()
    (out := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    campaign(out, arguments.seed, arguments.faults, arguments.minutes)
