"""Make a fleet with version 0.1, and upgrade it to the last commit by the changelog's steps alone.

It has three devices on loopback and a tiny model. An app on each asks for predictions throughout.
"""

import argparse
import csv
import json
import sqlite3
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from benchmarks.machine import CHECKOUT, Machine
from fewfed.common.errors import InputError
from fewfed.common.protocol.worker_socket import calling
from fewfed.deploy.simulation.tiny import write_model, write_texts
from tests.rig import until

_DEVICES = ["north", "south", "west"]
_RECIPE = """model = "tiny-model"
rounds = 1
threads = 1
task.template = "{text} it is {mask}"
data.server = "labels.csv"
"""
_ASKED = [{"text": "the apple is a plum"}, {"text": "one owl one fox"}, {"text": "very red pink cat"}]
_IN_FILE, _SUGGESTED, _FED = 60, 4, 6


class App(threading.Thread):
    """Asks a device's socket once a second. It may go unanswered only while the device restarts."""

    def __init__(self, device: Path) -> None:
        super().__init__(daemon=True)
        self._socket, self._turn = device / "worker.sock", threading.Lock()
        self.over, self.answers, self.refusals = threading.Event(), [self.ask()], list[str]()

    def ask(self) -> list[dict]:
        with calling(self._socket, "Predict", 300) as call:
            return json.loads(call(json.dumps(_ASKED).encode()))

    def run(self) -> None:
        while not self.over.wait(1):
            with self._turn:
                try:
                    self.answers.append(self.ask())
                except (ConnectionError, InputError) as error:
                    self.refusals.append(str(error))

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._turn:
            yield

    def is_as_first(self, answers: list[dict]) -> bool:
        return all(
            now["prediction"] == then["prediction"] and abs(now["confidence"] - then["confidence"]) < 1e-3
            for now, then in zip(answers, self.answers[0], strict=True)
        )


def write_rows(path: Path, rows: list[list[str]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def status(machine: Machine) -> dict:
    return json.loads(machine.run("fewfed fleet status fleet --json"))


def reported(machine: Machine, key: str, value: object) -> bool:
    time.sleep(3)  # each look starts a process
    return all(each["state"] == "online" and each[key] == value for each in status(machine)["devices"])


def start_device(machine: Machine, name: str) -> None:
    machine.start(name, f"{name}/fewfed device up {name}/device", "is up")


def install_kit(machine: Machine, name: str, kit: str) -> None:
    """Each is unpacked in the same place, as on a board."""
    installer = f"{name}/fewfed-kit/install.sh --prefix {name} --environment board"
    machine.run(f"mkdir -p {name} && tar -xzf {kit} -C {name} && {installer}")


def make_fleet(machine: Machine, release: Path) -> None:
    home = machine.home
    machine.install(f"git+file://{release}")
    machine.install(f"-r {release}/pyproject.toml", "board")
    write_model(home / "tiny-model"), write_texts(home / "labels.csv", 40)
    (home / "recipe.toml").write_text(_RECIPE)
    machine.run(f"fewfed fleet init fleet --address {machine.address} --control-port {machine.control_port}")
    machine.start("fleet", "fewfed fleet up fleet", "is up")
    truth, unseen = {}, {}
    for name in _DEVICES:
        data = write_texts(home / f"{name}.csv", _IN_FILE + _FED)
        _, *rows = csv.reader(data.read_text().splitlines())
        write_rows(data, [["text"], *(row[:1] for row in rows[:_IN_FILE])])
        truth, unseen[name] = truth | dict(rows), rows[_IN_FILE:]
        own = f"--data {data} --model {home}/tiny-model --out {name}.tar.gz"
        machine.run(f"fewfed fleet add fleet {name} --board pi4 {own}")
        install_kit(machine, name, f"{name}.tar.gz")
        owner = home / name / "device/owner.toml"
        owner.write_text(f"threads = 1\n{owner.read_text()}max_celsius = 150.0\n")
        start_device(machine, name)
    machine.run("fewfed run recipe.toml --fleet fleet --out runs/first")
    for name in _DEVICES:
        suggested = machine.run(f"{name}/fewfed device suggest {name}/device --count {_SUGGESTED}")
        header, *rows = csv.reader(suggested.splitlines())
        filled = [[text, truth[text], row_id] for text, _, row_id in rows]
        write_rows(home / "fed.csv", [header, *filled, *([*row, ""] for row in unseen[name])])
        machine.run(f"{name}/fewfed device feed {name}/device --input fed.csv")


def holdings(machine: Machine) -> dict[str, object]:
    """All that must not be lost."""
    patterns = ["fleet/ca.*", "fleet/models/**/*", "runs/first/model/*", "runs/first/summary.json"]
    patterns += [f"*/device/{each}" for each in ("node.key", "owner.toml", "served/*", "served/*/*")]
    files = (path for pattern in patterns for path in machine.home.glob(pattern) if path.is_file())
    found: dict[str, object] = {str(path): path.read_bytes() for path in files}
    for name in _DEVICES:
        with closing(
            sqlite3.connect(f"file:{machine.home / name}/device/examples.db?mode=ro", uri=True)
        ) as store:
            rows = store.execute("SELECT id, cells, label FROM examples ORDER BY id").fetchall()
        assert (len(rows), sum(bool(row[2]) for row in rows)) == (_IN_FILE + _FED, _SUGGESTED + _FED), rows
        found[name] = rows
    return found


def upgrade(machine: Machine, apps: dict[str, App]) -> None:
    """The changelog's three steps."""
    machine.group.stop("fleet")
    machine.run(f"pip install --upgrade git+file://{CHECKOUT}")
    machine.start("fleet", "fewfed fleet up fleet", "is up")
    until(lambda: reported(machine, "version", "0.1.0"))
    refusal = machine.run("fewfed run recipe.toml --fleet fleet --out runs/early", 1)
    alerts = [(each["kind"], each["devices"]) for each in status(machine)["alerts"]]
    machine.check(alerts == [("version", _DEVICES)], "The old devices join the new server, which names them")
    machine.check(refusal.count("runs fewfed 0.1.0") == len(_DEVICES), "A run refuses them, and says why")
    machine.install(f"-r {CHECKOUT}/pyproject.toml", "board")
    for name, app in apps.items():
        machine.run(f"fewfed fleet add fleet {name} --board pi4 --out {name}-0.2.tar.gz")
        with app.paused():
            machine.group.stop(name)
            install_kit(machine, name, f"{name}-0.2.tar.gz")
            start_device(machine, name)
    until(lambda: reported(machine, "version", status(machine)["version"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a git checkout of version 0.1")
    parser.add_argument("--out", type=Path, default=Path("runs/upgrade"), help="for the logs")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        make_fleet(machine := Machine(stack, arguments.out), arguments.release.resolve())
        before, [published] = holdings(machine), status(machine)["publications"]
        apps = {name: App(machine.home / name / "device") for name in _DEVICES}
        for app in apps.values():
            stack.callback(app.over.set)
            app.start()
        upgrade(machine, apps)
        now = status(machine)
        machine.check(not now["alerts"], f"All run {now['version']}, with no alert")
        machine.check(holdings(machine) == before, "Rows, labels, keys, settings and models are as they were")
        machine.check(
            [(each["id"], each["serving"]) for each in now["publications"]] == [(published["id"], 3)],
            "All still serve the published model",
        )
        for name, app in apps.items():
            machine.check(all(map(app.is_as_first, [*app.answers, app.ask()])), f"{name} answers as it did")

        machine.run("fewfed run recipe.toml --fleet fleet --from runs/first --out runs/second")
        summary = json.loads((machine.home / "runs/second/summary.json").read_text())
        machine.check(summary["masked"] and summary["devices_contributed"] == 3, "The next run is masked")
        machine.check(all(holdings(machine)[name] == before[name] for name in apps), "The rows outlast it")
        print(f"{'':<8}It was {summary['publication']['verdict']}")
        for run, old in [("runs/second", False), ("runs/first", True)]:
            machine.run(f"fewfed fleet publish fleet {run}")
            machine.check(all(app.is_as_first(app.ask()) == old for app in apps.values()), f"All take {run}")
        answered, refused = (
            sum(len(getattr(app, key)) for app in apps.values()) for key in ("answers", "refusals")
        )
        machine.check(
            not refused, f"Apart from restarts, {answered} requests were answered, and {refused} not"
        )
    sys.exit(bool(machine.failed))


if __name__ == "__main__":
    main()
