"""Drift alerts on a simulated clock, with six devices and 200 rows a day in all.

python -m benchmarks.drift --data FOLDER [--table NAME]...

`alerts` serves test rows, and `tuning` train rows that the model has not seen. Each row is classified once,
and days draw from those with replacement. `year` takes every day through three devices' files, masks and the
fleet's folder. `cost` is the CPU time of keeping the statistics.
"""

import json
import pickle
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import numpy as np

import fewfed
from benchmarks.defaults import Case
from benchmarks.frame import Bench, main, print_table
from benchmarks.sets import folder_of, held_out, rows_of, write_set
from fewfed.client.device import Device
from fewfed.client.local_api import LocalApi
from fewfed.client.model_cache import ModelCache
from fewfed.client.settings import DeviceSettings
from fewfed.client.statistics.recorder import Recorder
from fewfed.client.statistics.tally import Change, Tally
from fewfed.client.storage.served import Served
from fewfed.common.data.examples import Inputs
from fewfed.common.data.inputs import stored_inputs
from fewfed.common.data.numbers import channels_of
from fewfed.common.data.table import table_of_records
from fewfed.common.models.bundle import read_task
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.model import Prediction, Predictor
from fewfed.common.models.reference import reference_of
from fewfed.common.protocol.consent import SMALLEST_POD
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.serving import Describe
from fewfed.common.protocol.statistics import FEWEST_ROWS
from fewfed.common.recipe.schema import Task
from fewfed.common.seeds import generator, sample
from fewfed.common.stats.drift import Monitor
from fewfed.common.stats.serving import DAY_S, Source, Sums
from fewfed.deploy.workflows.init import write_recipe
from fewfed.server.fleet.collector import collect
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.fleet.publishing import publish
from fewfed.server.run.costs import Readings

DEVICES, ROWS_A_DAY, DAYS, DRAWS, WITHIN_DAYS = 6, 200, 90, 20, 3
SETS = ["clinc150", "agnews", "uci_har"]
TEXTS_CUT = {"clinc150": (4000, 500), "agnews": (1200, 500)}  # as `benchmarks.defaults` cuts them
SERVED_ROWS = 900
VOLUME = np.array([1.2] * 5 + [0.5] * 2)  # by weekday
WEEKEND_SWING, DAILY_SWING, DEVICE_SKEW = 0.3, 0.1, 0.5  # deviations of the logarithm of a class's weight
ABSENCE = 0.03  # of a device, at a day's collection
_CACHE_BYTES = 10**9


@dataclass(frozen=True)
class Pool:
    """Rows that the model has not seen."""

    labels: np.ndarray
    users: np.ndarray  # zeros, where there are none
    usual: list[Prediction]
    changed: dict[str, list[Prediction]]  # the same rows altered, or other rows


def trained(bench: Bench, name: str) -> tuple[Path, dict[str, list[dict]]]:
    """A run with nothing edited, and by part the rows that it was not given: of other users, if any."""
    folder = bench.out / "drift" / name
    if name not in TEXTS_CUT:
        source = folder_of(name, bench.data)
        given, rest = held_out(rows_of(source, "train"))
        given = [given[at] for at in generator("drift").permutation(len(given))[:1000]]
        train = [row if at < 64 else row | {"label": None} for at, row in enumerate(given)]
        test = rows_of(source, "test")
    else:
        train, test = Case(name).rows(bench, 0)
        texts, among = {row["text"] for row in train}, bench.cut(name, *TEXTS_CUT[name]).data
        rest = [row for row in rows_of(folder_of(name, among), "train") if row["text"] not in texts]
    if not (folder / "run" / "summary.json").exists():
        write_set(folder, train, [])
        (recipe := folder / "recipe.toml").unlink(missing_ok=True)
        write_recipe(
            [str(folder / "train.parquet")],
            recipe,
            classes=",".join(sorted({row["label"] for row in test + rest})),
        )
        settings = [f"cache.folder={bench.out / 'cache'}", "threads=1", *bench.overrides]
        fewfed.run(recipe, folder / "run", engine="inline", overrides=settings, resume=True, quiet=True)
    return folder / "run", {"train": _some(rest, SERVED_ROWS), "test": _some(test, SERVED_ROWS)}


def _some(rows: list[dict], most: int) -> list[dict]:
    return [rows[at] for at in sample(len(rows), most, 0, "served")]


def pool_of(bench: Bench, name: str, part: str) -> tuple[Path, Pool]:
    run = bench.out / "drift" / name / "run"
    if not (kept := run / f"served-{part}.pickle").exists():
        rows, task = trained(bench, name)[1][part], read_task(run)
        changed = dict(_miswired(usual := _stored(rows, task), task))
        if name == "clinc150":
            strays = _some(rows_of(folder_of(name, bench.data), f"out_of_scope_{part}"), 400)
            changed["A fifth out of scope"] = _stored(strays, task)
        with closing(FeatureCache(bench.out / "cache", _CACHE_BYTES)) as cache:
            classified = partial(Predictor(run, threads=1).classify, cache=cache, keep_features=True)
            pool = Pool(
                np.unique([row["label"] for row in rows], return_inverse=True)[1],
                np.array([row.get("user", 0) for row in rows]),
                classified(usual),
                {change: classified(each) for change, each in changed.items()},
            )
        kept.write_bytes(pickle.dumps(vars(pool)))
    return run, Pool(**pickle.loads(kept.read_bytes()))


def _stored(rows: list[dict], task: Task) -> list[Inputs]:
    table = table_of_records("The set", enumerate(rows, 1), task.columns)
    return list(stored_inputs(table, task)[0].values())


def _miswired(rows: list[Inputs], task: Task) -> Iterator[tuple[str, list[Inputs]]]:
    if task.kind != "numbers":
        return
    for axes in map("".join, combinations("xyz", 2)):
        swap = str.maketrans(axes, axes[::-1])
        order = [task.columns.index(column[:-1] + column[-1].translate(swap)) for column in task.columns]
        yield f"Axes {' and '.join(axes)} swapped", [tuple(row[at] for at in order) for row in rows]
    units = [[9.81 if column.startswith("acc") else 1] for column in task.columns]
    values = (channels_of(task).values(row) * units for row in rows)
    yield (
        "From g to m/s²",
        _stored([dict(zip(task.columns, each.tolist(), strict=True)) for each in values], task),
    )


class Traffic:
    """One draw: devices differ in volume, class mix and user, and weekends in volume and class mix."""

    def __init__(self, pool: Pool, draw: int) -> None:
        self._pool, self.random = pool, generator("drift", draw)
        random, classes, users = self.random, pool.labels.max() + 1, np.unique(pool.users)
        self._first_day, self._doubled = random.integers(7), random.integers(classes)
        self._volumes = ROWS_A_DAY * random.dirichlet([4] * DEVICES)
        self._skews = random.normal(0, DEVICE_SKEW, (DEVICES, classes))
        self._weekend = random.normal(0, WEEKEND_SWING, classes)
        wearers = random.choice(users, DEVICES, replace=len(users) < DEVICES)
        self._rows = [np.flatnonzero(pool.users == user) for user in wearers]

    def day(self, day: int, change: str | None = None) -> list[list[Prediction]]:
        """Each device's predictions."""
        pool, random, weekday = self._pool, self.random, (self._first_day + day) % 7
        swing = random.normal(0, DAILY_SWING, len(self._weekend)) + self._weekend * (weekday >= 5)
        found = []
        for rows, volume, skew in zip(self._rows, self._volumes, self._skews, strict=True):
            weights = np.exp(swing + skew)[pool.labels[rows]]
            weights /= weights.sum()
            if change == "One class doubles":
                own = pool.labels[rows] == self._doubled
                share = weights[own].sum()
                weights *= np.where(own, min(2, 1 / share), max(0, 1 - 2 * share) / (1 - share))
            drawn = random.choice(rows, random.poisson(volume * VOLUME[weekday]), p=weights)
            other = pool.changed.get(change or "", pool.usual)
            if len(other) == len(pool.usual):
                found.append([other[at] for at in drawn])
            else:
                strays = random.random(len(drawn)) < 0.2
                found.append([pool.usual[at] for at in drawn[~strays]])
                found[-1] += [other[at] for at in random.integers(len(other), size=strays.sum())]
        return found


class _Unstored(Tally):
    def add(self, model: str, source: Source, size: int, change: Change) -> None:
        change(total := [0.0] * size)
        self.last = Sums.of(np.array(total))


@dataclass(frozen=True)
class _Fleet:
    monitor: Monitor
    unsent: Sequence[list[Prediction]] = ([],) * DEVICES


def alerts(part: str, bench: Bench) -> None:
    quiet, found = [], []
    for task in SETS:
        run, pool = pool_of(bench, task, part)
        changes = list(pool.changed) or ["One class doubles"]
        step, raised, days_on = _stepper(run), [], []
        hits = defaultdict[tuple[str, int], int](int)
        for draw in bench.seeds(DRAWS):
            traffic, states = Traffic(pool, draw), [_Fleet(Monitor(source="classified"))]
            for day in range(DAYS):
                states.append(step(states[-1], traffic, day, None))
            on = np.array([bool(each.monitor.alert) for each in states])
            raised.append((on[1:] & ~on[:-1]).sum())
            days_on.append(on.sum())
            for when, start in enumerate([0, *traffic.random.integers([7, 28], [14, DAYS])]):
                for change in changes:
                    fleet = states[start]
                    for day in range(start, start + WITHIN_DAYS):
                        fleet = step(fleet, traffic, day, change)
                    hits[change, when] += bool(fleet.monitor.alert) and not on[start]
        quiet.append([f"`{task}`", f"{np.mean(raised):.2f}", f"{np.mean(days_on):.1f}"])
        found += [[f"`{task}`", change, *(hits[change, when] for when in (2, 1, 0))] for change in changes]
    print_table(["No change", f"Alerts in {DAYS} days", "Days under one"], quiet)
    print(f"Of {len(bench.seeds(DRAWS))} draws, those with a new alert standing after {WITHIN_DAYS} days:")
    print_table(["", "Change", "After four weeks", "In the second week", "From the first day"], found)


def _stepper(run: Path) -> Callable[[_Fleet, Traffic, int, str | None], _Fleet]:
    """The product's sums and monitor. Who is in a total follows the devices' rules, with no masks."""
    recorder, reference = Recorder(tally := _Unstored(run), run, None), reference_of(run)

    def step(fleet: _Fleet, traffic: Traffic, day: int, change: str | None) -> _Fleet:
        unsent = [old + new for old, new in zip(fleet.unsent, traffic.day(day, change), strict=True)]
        ready = [len(rows) >= FEWEST_ROWS and traffic.random.random() > ABSENCE for rows in unsent]
        if sum(ready) < SMALLEST_POD:
            return _Fleet(fleet.monitor, unsent)
        recorder.record(
            "classified", [row for rows, sent in zip(unsent, ready, strict=True) for row in rows * sent]
        )
        left = [[] if sent else rows for rows, sent in zip(unsent, ready, strict=True)]
        return _Fleet(fleet.monitor.after(day, tally.last, reference), left)

    return step


def _serving(folder: Path, model: Path, clock: Callable[[], float] = time.time) -> Device:
    shutil.copytree(model / "model", folder / "models" / model.name / "model")
    (folder / "models" / model.name / "served.json").write_text('{"level": null}')
    settings = DeviceSettings(
        name=folder.name,
        identity=folder.name,
        folder=folder,
        board="pi4",
        threads=1,
        progress_file=folder / "progress",
        system=folder / "none",
    )
    device = Device(settings, ModelCache(), None, clock)
    with device.local_data():
        (folder / "served").symlink_to(Path("models") / model.name)
    return device


def year(bench: Bench) -> None:
    run, pool = pool_of(bench, "uci_har", "test")
    shutil.rmtree(home := bench.out / "drift" / "year", ignore_errors=True)
    (fleet := FleetFolder(home / "fleet")).path.mkdir(parents=True)
    model, traffic, now = (
        fleet.model(publish(fleet, run).id),
        Traffic(pool, 0),
        [time.time() // DAY_S * DAY_S],
    )
    devices = {f"d{at}": _serving(home / f"d{at}", model, lambda: now[0]) for at in range(SMALLEST_POD)}
    recorders = [Recorder(each.tally, *Served(each.settings.folder).current()) for each in devices.values()]

    def ask(requests: dict[str, Payload]) -> dict[str, Payload]:
        replies = {
            name: Payload.from_bytes(devices[name].answer(requests[name].to_bytes())) for name in requests
        }
        for reply in replies.values():
            Readings.taken_from(reply)
        return replies

    def size(folder: Path) -> str:
        files = [each for each in folder.rglob("*") if each.is_file() and "models" not in each.parts]
        return f"{sum(each.stat().st_size for each in files) / 1000:,.0f}"

    replies = ask(dict.fromkeys(devices, Describe().payload()))
    said, sizes = {name: Description.model_validate(reply.fields) for name, reply in replies.items()}, []
    for day in range(1, 441):
        for recorder, rows in zip(recorders, traffic.day(day), strict=False):
            recorder.record("classified", rows)
        now[0] += DAY_S
        collect(fleet, said, ask, now[0] + 3600)
        if day in (30, 365, 420, 440):
            sizes.append([day, len(fleet.statistics().periods), size(home / "d0"), size(fleet.path)])
    print_table(["Day", "Totals kept", "A device's folder, kB", "The fleet's, kB"], sizes)


def cost(bench: Bench) -> None:
    """The time spent recording, over the rest of the call without its socket."""
    table, recording, record = [], [0.0], Recorder.record
    cases = {  # rows in a call, calls, and seconds between them
        "One row a second": (1, 60, 1),
        "One row, in a burst": (1, 200, 0),
        "32 rows": (32, 10, 0),
    }

    def timed(recorder: Recorder, source: Source, predictions: Sequence[Prediction]) -> None:
        began = time.thread_time()
        record(recorder, source, predictions)
        recording[0] += time.thread_time() - began

    for task in ["clinc150", "uci_har", "iscx_vpn"]:
        run, rows = trained(bench, task)
        shutil.rmtree(home := bench.out / "drift" / "cost", ignore_errors=True)
        api, found = LocalApi(_serving(home, run)), []
        api.predict(json.dumps(rows["test"][:1]).encode())  # which loads the model
        for batch, calls, pause_s in cases.values():
            requests = [json.dumps(rows["test"][at * batch :][:batch]).encode() for at in range(calls)]
            recording[0], calling = 0, 0.0
            with patch.object(Recorder, "record", timed):
                for request in requests:
                    time.sleep(pause_s)
                    began = time.thread_time()
                    api.predict(request)
                    calling += time.thread_time() - began
            rest = calling - recording[0]
            found.append(f"{recording[0] / rest:.1%} of {1000 * rest / calls:.1f} ms")
        table.append([f"`{task}`", *found])
    print_table(["", *cases], table)


if __name__ == "__main__":
    tables = {
        "alerts": partial(alerts, "test"),
        "tuning": partial(alerts, "train"),
        "year": year,
        "cost": cost,
    }
    main(__doc__, tables)
