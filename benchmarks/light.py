"""A light device: its CPU and memory beside version 0.1's, its accuracy, its peers, and its kits under qemu.

python -m benchmarks.light --release CHECKOUT [--data FOLDER] [--table NAME]...

CHECKOUT holds commit 8a7fd30, after `make setup`. All is on one thread. `cost` and `memory` need Linux and
root, since Flower's executor hides its memory from others. `boards` needs what benchmarks/arm.py does.
"""

import argparse
import csv
import json
import os
import shutil
import site
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from flwr.app import Message

import fewfed
from benchmarks import arm
from benchmarks.footprint import peak_bytes
from benchmarks.frame import add_data_argument, print_table, spread
from benchmarks.sets import folder_of, rows_of
from fewfed.client.device import Device
from fewfed.client.model_cache import ModelCache
from fewfed.common.flower.grid import InlineGrid
from fewfed.common.flower.messages import unwrap, wrap
from fewfed.common.models.bundle import bundle_of
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.serving import Publish
from fewfed.common.protocol.worker_socket import calling, relayed
from fewfed.common.recipe.reading import LIGHT_MODEL, read_recipe
from fewfed.common.seeds import sample
from fewfed.deploy.engines.inline import Inline, node_of
from fewfed.deploy.fleet import enrolment
from fewfed.deploy.processes.group import ProcessGroup, environment
from fewfed.deploy.simulation.emulated import settings_of
from fewfed.deploy.workflows.run import launch
from fewfed.server.driver import Driver
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.job import Job
from fewfed.server.run.models import Models

FEWFED = Path(sysconfig.get_path("scripts"), "fewfed")
SETS = ["agnews", "sst2_sentences", "yahoo"]
_LABELS, _PATIENCE_S = 64, 3600


@dataclass(frozen=True)
class Study:
    data: Path | None
    out: Path
    release: Path | None

    def once(self, name: str, measure: Callable[[Path], dict]) -> dict:
        """A measurement, in a folder of its own. One that was finished is only read."""
        if not (result := self.out / f"{name}.json").exists():
            shutil.rmtree(folder := self.out / name, ignore_errors=True)
            folder.mkdir(parents=True)
            result.write_text(json.dumps(measure(folder)))
        return json.loads(result.read_text())

    def rows(self, task: str, count: int | None, part: str = "train") -> list[dict]:
        rows = rows_of(folder_of(task, self.data), part)
        return [rows[at] for at in sample(len(rows), count, 0, "cut")]


def write_table(path: Path, rows: Sequence[dict], labels: int = _LABELS) -> Path:
    kept = set(sample(len(rows), labels, 0, "labels"))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row if at in kept else row | {"label": ""} for at, row in enumerate(rows))
    return path


def initialised(program: Path, folder: Path, rows: Sequence[dict], labels: int = _LABELS) -> Path:
    table, recipe = write_table(folder / "train.csv", rows, labels), folder / "recipe.toml"
    subprocess.run([program, "init", table, "--out", recipe], check=True, stdout=subprocess.DEVNULL)
    return recipe


def init_and_run(program: Path, rows: Sequence[dict], settings: Sequence[str], folder: Path) -> dict:
    """On one device with real processes. Either version's files can be read this way."""
    recipe, run = initialised(program, folder, rows), RunFolder(folder / "run")
    overrides = [f"--set={each}" for each in ["threads=1", *settings]]
    memory = peak_bytes([program, "run", recipe, "--out", run.path, *overrides])
    summary, rounds = json.loads(run.summary.read_text()), run.rounds.read_text().splitlines()
    moments_s = sum(each["device_cpu_s"] for each in map(json.loads, rounds) if each["stage"] == "moments")
    return {
        "cpu_s": summary["device_cpu_s"],
        "moments_s": moments_s,
        "worker_bytes": summary["peak_rss_bytes"],
        "memory": memory,
    }


def _light_run(study: Study, name: str, rows: Sequence[dict], *settings: str) -> dict:
    return study.once(name, partial(init_and_run, FEWFED, rows, ["method=moments", *settings]))


def _megabytes(size: float) -> str:
    return f"{size / 1e6:.0f}"


def cost(study: Study) -> None:
    if not study.release:
        raise SystemExit("The table `cost` needs --release.")
    rows, program = study.rows("agnews", 1000), study.release.resolve() / ".venv/bin/fewfed"
    before = study.once("release", partial(init_and_run, program, rows, ["precision=fp32"]))
    now = _light_run(study, "light", rows)
    lines = [["Device CPU, s", *(f"{each['cpu_s']:.1f}" for each in (before, now))]]
    lines += [["... in the stage `moments`", *(f"{each['moments_s']:.1f}" for each in (before, now))]]
    lines += [["Worker's peak, MB", *(_megabytes(each["worker_bytes"]) for each in (before, now))]]
    print_table(["1,000 `agnews` texts", "8a7fd30: `init` and `run`", "Light: `moments`"], lines)


def memory(study: Study) -> None:
    rows = study.rows("agnews", None)
    halves = {" ".join(each["text_b"].split()[at : at + 3]): each["label"] for at in (0, 3) for each in rows}
    short = [{"text": text, "label": label} for text, label in halves.items() if text][:20_000]
    long = [
        {"text": " ".join(each["text_b"] for each in rows[at : at + 20]), "label": rows[at]["label"]}
        for at in range(0, 2000, 20)
    ]
    runs = {
        "1,000 `agnews` texts": _light_run(study, "light", study.rows("agnews", 1000)),
        "20,000 texts of three words": _light_run(study, "many", short),
        "100 texts of 256 tokens": _light_run(study, "long", long, "task.max_length=256"),
    }
    lines = [
        [
            name,
            *map(_megabytes, [each["worker_bytes"], sum(each["memory"].values()), *each["memory"].values()]),
        ]
        for name, each in runs.items()
    ]
    print_table(
        ["MB", "Worker's peak", "Whole device", "Its worker", "Its Flower", "Its mapped files"], lines
    )


def _scores(study: Study, task: str, folder: Path) -> dict:
    """Over three draws of the labels, which share a cache of features."""
    rows, test = study.rows(task, 500), study.rows(task, 500, "test")
    recipe, scores = initialised(FEWFED, folder, rows, len(rows)), {}
    common = [f"data.test={write_table(folder / 'test.csv', test, len(test))}", f"split.labels={_LABELS}"]
    common += ["method=moments", "threads=1", f"cache.folder={folder / 'cache'}"]
    for backend, precision in {"onnx": "auto", "torch": "fp32"}.items():
        own = [*common, f"backend={backend}", f"precision={precision}"]
        recipes = [read_recipe(recipe, [*own, f"seed={seed}"]) for seed in range(3)]
        runs = [launch(each, folder / f"{backend}-{each.seed}", "inline", resume=False) for each in recipes]
        scores[backend] = [each["accuracy"] for each in runs]
    return scores


def accuracy(study: Study) -> None:
    scores = {f"`{task}`": study.once(task, partial(_scores, study, task)) for task in SETS}
    lines = [[name, *map(spread, each.values())] for name, each in scores.items()]
    means = [[score for each in scores.values() for score in each[backend]] for backend in ("onnx", "torch")]
    lines.append(["Mean", *(f"{100 * statistics.mean(each):.1f}" for each in means)])
    print_table(["", "int8 on ONNX Runtime", "fp32 on torch"], lines)


class WithWorker(Inline):
    """The first device is a worker that `python` starts. After training, it serves the model."""

    def __init__(self, python: list[str], approved: list[str], asked: list[dict], stack: ExitStack) -> None:
        self._python, self._approved, self._asked, self._stack = python, approved, asked, stack
        self.predictions: list[str] = []
        self.waits_s: list[float] = []

    def run(self, folder: RunFolder, job: Job, models: Models) -> None:
        first, *others = settings_of(folder, job)
        group = self._stack.enter_context(ProcessGroup(folder.logs))
        self._socket, file = group.scratch / "worker.sock", group.scratch / "settings.json"
        file.write_text(
            first.model_copy(update={"model": None, "approved": self._approved}).model_dump_json()
        )
        command = [*self._python, "-m", "fewfed.client.worker", str(file), str(self._socket)]
        self._worker = psutil.Process(group.start("worker", command, environment(group.scratch)).pid)
        group.wait(self._socket.exists, "the worker")

        def relay(message: Message) -> Message:
            return Message(
                wrap(relayed(self._socket, unwrap(message.content), _PATIENCE_S)), reply_to=message
            )

        nodes = [relay, *(node_of(Device(each, ModelCache(), None)) for each in others)]
        Driver(folder, job, InlineGrid(nodes), models).run()

    def finish(self, folder: RunFolder, job: Job) -> None:
        bundle = bundle_of(folder.path)
        request = Publish(**bundle.fields).payload(bundle.arrays).to_bytes()
        if error := Payload.from_bytes(relayed(self._socket, request, _PATIENCE_S)).error:
            raise SystemExit(f"The worker refused the model: {error}")
        with calling(self._socket, "Predict", _PATIENCE_S) as call:
            call(json.dumps(self._asked[:1]).encode())  # loads it
            spent = sum(self._worker.cpu_times()[:2])
            for row in self._asked:
                began = time.perf_counter()
                [answer] = json.loads(call(json.dumps([row]).encode()))
                self.waits_s.append(time.perf_counter() - began)
                self.predictions.append(answer["prediction"])
            self.cpu_s = (sum(self._worker.cpu_times()[:2]) - spent) / len(self._asked)


def _served(python: list[str], kit: Path, rows: list[dict], asked: list[dict], folder: Path) -> dict:
    """Four devices run `moments`. The first has only the kit's model, and the rest are full ones here."""
    settings = ["method=moments", "threads=1", "split.devices=4", f"round.deadline_s={_PATIENCE_S}"]
    recipe = read_recipe(initialised(FEWFED, folder, rows), settings)
    asked = [{column: row[column] for column in recipe.task.columns} for row in asked]
    with ExitStack() as stack:
        engine = WithWorker(python, list(map(str, kit.glob("pretrained/*"))), asked, stack)
        summary = launch(recipe, folder / "run", engine, resume=False)
    here = [row["prediction"] for row in fewfed.load(folder / "run").predict(asked)]
    return {
        "contributed": summary["devices_contributed"],
        "asked": len(asked),
        "agreed": sum(ours == theirs for ours, theirs in zip(here, engine.predictions, strict=True)),
        "wait_s": statistics.median(engine.waits_s),
        "cpu_s": engine.cpu_s,
    }


def _kit(board: str, folder: Path, *, offline: bool) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        enrolment.create(fleet := FleetFolder(Path(scratch, "fleet")), "127.0.0.1:9092", None, None)
        archive = folder / "kit.tar.gz"
        enrolment.add(fleet, board, board, archive, None, None, [LIGHT_MODEL], offline=offline, light=True)
    return arm.install(archive, folder)


def _emulated(study: Study, board: str, count: int, folder: Path) -> dict:
    """Short sentences, since qemu is hundreds of times slower."""
    rows, asked = (
        [row for row in study.rows("sst2_sentences", None, part) if len(row["text"].split()) <= most]
        for part, most in [("train", 4), ("test", 10)]
    )
    kit = _kit(board, folder, offline=True)
    found = _served(arm.python_on(board, kit, study.out), kit, rows[:64], asked[:count], folder)
    return found | {"wheels": len([*kit.glob("wheels/*")]), "bytes": (folder / "kit.tar.gz").stat().st_size}


def boards(study: Study) -> None:
    lines = []
    for board, count in {"pi4": 100, "tx2": 10}.items():
        found = study.once(board, partial(_emulated, study, board, count))
        counts = f"{found['contributed']} of 4", f"{found['agreed']} of {found['asked']}"
        lines.append([f"`{board}`", found["wheels"], _megabytes(found["bytes"]), *counts])
    print_table(
        ["Light kit", "Wheels", "Offline, MB", "Devices that contributed", "Predictions as on x86"], lines
    )


def latency(study: Study) -> None:
    def measure(folder: Path) -> dict:
        rows, asked = study.rows("agnews", 100), study.rows("agnews", 200, "test")
        return _served([sys.executable], _kit("pi4", folder, offline=False), rows, asked, folder)

    found = study.once("latency", measure)
    line = ["One `agnews` text", *(f"{1000 * found[key]:.0f}" for key in ("wait_s", "cpu_s"))]
    print_table(["On the socket", "Median wait, ms", "Worker's CPU, ms"], [line])


def peers(study: Study) -> None:
    def measure(folder: Path) -> dict:
        """In an environment that sees our packages, so that torch and ONNX Runtime are the same."""
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        [packages], python = folder.glob("lib/*/site-packages"), folder / "bin/python"
        (packages / "ours.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
        wanted = ["fastembed", "sentence-transformers", "tokenizers<1"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *wanted], check=True)
        texts = json.dumps([f"{row['text']} {row['text_b']}" for row in study.rows("agnews", 200)])
        variables = os.environ | {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
        command = [python, "-m", "benchmarks.peers", result := folder / "result.json"]
        subprocess.run(command, input=texts, text=True, check=True, env=variables)
        return json.loads(result.read_text())

    found = study.once("peers", measure).items()
    lines = [[name, f"{1000 * cpu_s:.1f}", f"{cosine:.3f}"] for name, (cpu_s, cosine) in found]
    print_table(["all-MiniLM-L6-v2, 200 `agnews` texts", "CPU, ms a text", "Centred cosine to fp32"], lines)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (cost, memory, accuracy, boards, latency, peers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--table", action="append", choices=list(tables), help="default: all of them")
    add_data_argument(parser)
    parser.add_argument("--release", type=Path, metavar="CHECKOUT", help="for the table `cost`")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/light"), help="a stopped benchmark resumes here"
    )
    arguments = parser.parse_args()
    for name in arguments.table or tables:
        tables[name](Study(arguments.data, arguments.out.resolve(), arguments.release))
