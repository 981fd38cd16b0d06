"""Install the last commit outside the checkout, from a wheel and from its git URL, and use it as a new user.

Both installations make a model, and follow the fleet tutorial's "Without boards" with the real default model.
The first kit installs its own pins, as x86 wheels, since a stand-in for `uname` tells it that this is ARM.
"""

import argparse
import csv
import json
import re
import sqlite3
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import httpx

from benchmarks.machine import CHECKOUT, Machine
from tests.rig import until

_URL = r"(http://\S+)\n"
_DEVICES = ["a", "b", "c"]


def install(machine: Machine, source: str) -> None:
    if source == "wheel":
        machine.run(f"git clone {CHECKOUT} clone && {sys.executable} -m build -o . clone && rm -rf clone")
    machine.install("fewfed-*.whl" if source == "wheel" else f"git+file://{CHECKOUT}")
    where = machine.run("python -c 'import fewfed; print(fewfed.__file__)'")
    machine.check(
        where.startswith(str(machine.home)), f"{machine.run('fewfed --version').strip()} ({source})"
    )
    machine.run(f"python {CHECKOUT}/examples/write_samples.py tutorial")
    machine.folder = machine.home / "tutorial"


def ask(url: str, route: str, body: dict | None = None) -> httpx.Response:
    """`url` is a page's, with its token."""
    base, _, token = url.partition("/?token=")
    headers, method = {"authorization": f"Bearer {token}"}, "POST" if body else "GET"
    reply = httpx.request(method, base + route, json=body, headers=headers, trust_env=False, timeout=120)
    return reply.raise_for_status()


def check_page(machine: Machine, url: str, name: str) -> None:
    files = re.findall(r'"(/static/[^"?]+)', ask(url, "/").text)
    machine.check(
        files and all(ask(url, each).content for each in files), f"{name} has its {len(files)} files"
    )


def label_a_row(machine: Machine, command: str, name: str) -> None:
    check_page(machine, url := machine.start("label", command, _URL), name)
    until(lambda: ask(url, "/api/status").json()["status"]["ready"])
    row = ask(url, "/api/next", {"tab": "1"}).json()["row"]
    status = ask(url, "/api/label", {"key": row["key"], "label": "money"}).json()["status"]
    machine.check(status["labelled"] == 1 and not status["fault"], f"{name} takes a label")
    machine.group.stop("label")


def check_answers(machine: Machine, command: str, claim: str) -> None:
    answers = list(csv.DictReader(machine.run(command).splitlines()))
    machine.check(all(row["prediction"] for row in answers) and answers[-1]["unfamiliar"] == "true", claim)


def make_a_model(machine: Machine) -> None:
    machine.run("fewfed init labels.csv --out recipe.toml")
    machine.run("fewfed run recipe.toml --out runs/first")
    machine.check((machine.folder / "runs/first/report.html").exists(), "`init` and `run` write a report")
    check_answers(
        machine, "fewfed predict runs/first --input new.csv", "`predict` answers, and flags nonsense"
    )
    label_a_row(machine, "fewfed label phone-a.csv --classes money,work", "`label`")


def save_as_a_spreadsheet(path: Path) -> None:
    """With a title, a counter, a padded header, semicolons and an empty row."""
    _, *rows = csv.reader(path.read_text(encoding="utf-8").splitlines())
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        table = [["Notifications"], [], ["No", " Text "], *enumerate((text for [text] in rows), 1), ["", ""]]
        csv.writer(file, delimiter=";").writerows(table)


def start_a_fleet(machine: Machine) -> str:
    """Gives the dashboard's address."""
    save_as_a_spreadsheet(machine.folder / "phone-b.csv")
    machine.run(f"fewfed fleet init fleet --address {machine.address} --control-port {machine.control_port}")
    for name in _DEVICES:
        own = f"--data $PWD/phone-{name}.csv --out phone-{name}.tar.gz"
        machine.run(f"fewfed fleet add fleet phone-{name} --board pi4 --light {own}")
    check_page(
        machine, url := machine.start("fleet", "fewfed fleet up fleet --dashboard 0", _URL), "The dashboard"
    )
    machine.run("mkdir arm && printf '#!/bin/sh\\necho aarch64' >arm/uname && chmod +x arm/uname")
    for name in _DEVICES:
        installer = f"{name}/fewfed-kit/install.sh --prefix {name}"
        machine.run(f"mkdir {name} && tar -xzf phone-{name}.tar.gz -C {name}")
        machine.run(f"PATH=$PWD/arm:$PATH {installer}" if name == "a" else f"{installer} --environment a/env")
        machine.start(name, f"{name}/fewfed device up {name}/device", "is up")
    machine.check(not [*machine.folder.glob("a/env/lib/*/site-packages/torch*")], "The kit installs no torch")
    until(lambda: all(each["version"] for each in ask(url, "/status").json()["devices"]))
    machine.check(" answers" in machine.run("a/fewfed doctor"), "Three light kits join, and pass `doctor`")
    return url


def use_the_fleet(machine: Machine, url: str) -> None:
    machine.run("fewfed init labels.csv --out fleet.toml --fleet fleet")
    machine.run("fewfed run fleet.toml --fleet fleet --out runs/fleet")
    summary = json.loads((machine.folder / "runs/fleet/summary.json").read_text())
    machine.check(summary["masked"] and summary["devices_contributed"] == 3, "They train, masked")
    machine.run("fewfed fleet status fleet")
    serving = [each["serving"] for each in ask(url, "/status").json()["publications"]]
    machine.check(serving == [3] and "fewfed_fleet_up 1" in ask(url, "/metrics").text, "All serve the model")
    label_a_row(machine, "a/fewfed device label a/device", "`device label`")
    with closing(sqlite3.connect(f"file:{machine.folder}/a/device/examples.db?mode=ro", uri=True)) as store:
        labels = store.execute("SELECT label FROM examples WHERE label IS NOT NULL").fetchall()
    machine.check(labels == [("money",)], "That label is in the device's store")
    machine.group.stop("c")
    until(lambda: ask(url, "/status").json()["alerts"])
    alerts = [(each["kind"], each["devices"]) for each in ask(url, "/status").json()["alerts"]]
    machine.check(alerts == [("offline", ["phone-c"])], "An alert names a device that has stopped")
    machine.group.stop("fleet")
    check_answers(machine, "a/fewfed device predict a/device --input new.csv", "A device needs no server")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", choices=["wheel", "git"], help="default: both")
    parser.add_argument("--out", type=Path, default=Path("runs/installing"), help="for the logs")
    arguments, failed = parser.parse_args(), 0
    for source in [arguments.source] if arguments.source else ["wheel", "git"]:
        with ExitStack() as stack:
            install(machine := Machine(stack, arguments.out / source), source)
            make_a_model(machine)
            use_the_fleet(machine, start_a_fleet(machine))
            failed += machine.failed
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
