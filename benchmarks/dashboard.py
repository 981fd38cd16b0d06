"""What the dashboard costs for 100 and for 1,000 devices. The fleets are simulated: only their folders exist.

python -m benchmarks.dashboard [--figure docs/figures/dashboard.png]
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright
from pydantic import TypeAdapter

from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.payload import PROTOCOL
from fewfed.common.stats.drift import Monitor
from fewfed.common.stats.serving import DAY_S, day_of
from fewfed.common.wording import table_text
from fewfed.deploy.fleet import enrolment
from fewfed.deploy.fleet.dashboard import dashboard
from fewfed.deploy.fleet.metrics import metrics_text
from fewfed.deploy.fleet.status import FleetStatus, status_of
from fewfed.server.fleet import folder as records
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.waiting import Waiting

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
PLACES = ["kitchen", "lobby", "garage", "office", "store", "workshop"]
CLASSES = {"billing": 0.4, "delivery": 0.3, "repair": 0.2, "other": 0.1}
_DRIFT_DAYS = 6
_REPEATS = 7


@contextmanager
def simulated_fleet(path: Path, count: int, days: int = 90) -> Iterator[FleetFolder]:
    """It is up, in a run, and has drifted. Of every six devices in its first sixty, two are in trouble."""
    enrolment.create(fleet := FleetFolder(path / "fleet"), "10.0.0.5:9092", None, None)
    names = [PLACES[at % 6] + (f"-{at // 6}" if count > 6 else "") for at in range(count)]
    _write_devices(fleet, names)
    _write_runs(fleet, names, days)
    _write_statistics(fleet, count, days)
    with fleet.lock("service"), fleet.lock("run"):
        yield fleet


def _write_devices(fleet: FleetFolder, names: list[str]) -> None:
    now, rng, reports = time.time(), np.random.default_rng(0), {}
    for at, name in enumerate(names):
        board, trouble = ["pi4", "pi5", "zero2"][at % 3], at % 6 if at < 60 else None
        fleet.save(records.Enrolled(name=name, board=board, public_key="", node=at + 2))
        said = Description(
            name=name,
            version=version("fewfed"),
            protocol=PROTOCOL,
            board=board,
            gold=int(rng.integers(30)),
            pool=int(rng.integers(2000, 9000)),
            celsius=rng.uniform(44, 66),
            throttling=["under-voltage earlier"] * (trouble == 5),
            consent=Consent(epsilon=8 if at % 6 == 3 else None),
            served="model-1",
            fault="its data file is missing or has no rows" if trouble == 4 else None,
        )
        seen_at = now - 3 * 3600 * (trouble == 2)
        reports[name] = records.Report(
            seen_at=seen_at, asked_at=seen_at - rng.uniform(0, 60), online=trouble != 2, said=said
        )
    fleet.save(records.Reports(devices=reports, at=now + DAY_S))  # so that it never seems stalled
    fleet.save(records.Pods(pods=[dict.fromkeys(names[at : at + 3], "") for at in range(0, len(names), 3)]))


def _write_runs(fleet: FleetFolder, names: list[str], days: int) -> None:
    now, runs, publications = time.time(), [], []
    scores = "it gets {} of 24 held-out labels right, and the current model {}".format
    past = [("first", days, "the fleet had no other model"), ("second", 45, scores(22, 20))]
    for at, (name, age, reason) in enumerate([*past, ("third", 20, scores(19, 22)), ("fourth", 0.002, None)]):
        (folder := RunFolder(fleet.path.parent / "runs" / name)).work.mkdir(parents=True)
        folder.recipe.touch()
        entry = records.RunEntry(id=name, path=folder.path, method="auto", began_at=now - age * DAY_S)
        score = {"estimated_accuracy": [0.86, 0.91, 0.84, None][at], "masked": True, "reason": reason}
        ended = {"state": "finished", "ended_at": entry.began_at + 400, "model": f"model-{at}", "rounds": 4}
        ended |= score | {"published": at < 2, "devices_contributed": len(names)}
        runs.append(entry.model_copy(update=ended if reason else {}))
        if at < 2:
            fleet.model(f"model-{at}").mkdir(parents=True)
            publications.append(records.Publication(id=f"model-{at}", run=name, at=entry.began_at, **score))
    fleet.save(records.Runs(runs=runs))
    fleet.save(records.History(publications=publications))
    devices = [
        {"name": name, "contributed": at >= 3, "excluded": None, "phases": {"sums": {"time_s": at % 6}}}
        for at, name in enumerate(names)
    ]
    devices[2]["excluded"] = "it is offline"
    line = {"stage": "moments", "most_rounds": 4, "wall_s": 62, "loss": None, "devices": devices}
    folder.rounds.write_text(
        "".join(json.dumps(line | {"round": n, "stage_round": n}) + "\n" for n in (1, 2))
    )
    folder.waiting.write_text(Waiting(names=[names[5]], since=now - 48).model_dump_json())


def _write_statistics(fleet: FleetFolder, devices: int, days: int) -> None:
    today, rng, periods = day_of(time.time()), np.random.default_rng(0), []
    for day in range(today - days, today):
        drifted, rows = day >= today - _DRIFT_DAYS, rng.poisson(devices * (22 if day % 7 in (2, 3) else 38))
        shares = rng.multinomial(
            rows, np.add([*CLASSES.values()], np.array([-0.1, -0.05, 0, 0.15]) * drifted)
        )
        shared = {"day": day, "model": f"model-{int(day > today - 45)}", "devices": devices, "masked": True}
        periods.append(
            records.Period(
                **shared,
                source="classified",
                count=rows,
                shares=dict(zip(CLASSES, shares / rows, strict=True)),
                confidence=rng.normal(0.9 - 0.08 * drifted, 0.01),
                unfamiliar=rng.binomial(rows, 0.21 if drifted else 0.04) / rows,
                shift=rng.normal(0.07 + 0.25 * drifted, 0.012),
                alert=day > today - _DRIFT_DAYS,
            )
        )
        if day % 7 == 0:
            agreement = rng.binomial(30, 0.72 if drifted else 0.9) / 30
            periods.append(records.Period(**shared, source="labelled", count=30, agreement=agreement))
    alert = {"change": "unfamiliar", "source": "classified", "since": today - _DRIFT_DAYS + 1}
    alert["what"] = "21% of the classified rows are unfamiliar, where 4% is usual."
    alert["advice"] = "Label some on the devices, add any new class, and retrain."
    monitors = {"classified": Monitor(source="classified", alert=alert)}
    fleet.save(records.Statistics(periods=periods, model="model-1", monitors=monitors))


def _cpu_ms(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    spent = []
    for _ in range(_REPEATS):
        began = clock()
        work()
        spent.append(clock() - began)
    return 1000 * statistics.median(spent)


def costs(browser: Browser, count: int) -> dict[str, float]:
    """The browser's are the CPU time of the page's own thread: scripts, style and layout."""
    encode = TypeAdapter(FleetStatus).dump_json
    with (
        tempfile.TemporaryDirectory() as scratch,
        simulated_fleet(Path(scratch), count) as fleet,
        dashboard(fleet, 0) as url,
    ):
        page = browser.new_page()
        (session := page.context.new_cdp_session(page)).send("Performance.enable")

        def thread_s() -> float:
            metrics = session.send("Performance.getMetrics")["metrics"]
            return next(each["value"] for each in metrics if each["name"] == "ThreadTime")

        def opened() -> None:
            page.goto(url)
            page.wait_for_selector("#devices tbody")

        def searched() -> None:
            for text in ("workshop-15", ""):
                page.fill("#search", text)

        page.add_init_script("window.setTimeout = () => 0")  # it updates only when told to
        opened()
        found = {
            "Browser, an update, ms": _cpu_ms(lambda: page.evaluate("refresh()"), thread_s),
            "Browser, a search, ms": _cpu_ms(searched, thread_s) / 2,
            "Server, an update, ms": _cpu_ms(lambda: encode(status_of(fleet))),
            "Server, /metrics, ms": _cpu_ms(lambda: metrics_text(status_of(fleet))),
            "An update, kB": len(encode(status_of(fleet))) / 1000,
            "Elements on the page": page.locator("*").count(),
        }
        page.close()
    return found


def write_figure(browser: Browser, path: Path) -> None:
    from PIL import Image

    with (
        tempfile.TemporaryDirectory() as scratch,
        simulated_fleet(Path(scratch), 6) as fleet,
        dashboard(fleet, 0) as url,
    ):
        page = browser.new_page(viewport={"width": 1160, "height": 800})
        page.goto(url)
        plots = page.wait_for_selector(".plots").bounding_box()
        clip = {"x": 0, "y": 0, "width": 1160, "height": plots["y"] + plots["height"] + 24}
        page.screenshot(path=path, full_page=True, clip=clip)
    Image.open(path).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", type=Path, help="only draw the page of a small fleet, into this file")
    figure = parser.parse_args().figure
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        if figure:
            return write_figure(browser, figure)
        small, large = costs(browser, 100), costs(browser, 1000)
    rows = [
        [key, f"{small[key]:,.0f}", f"{large[key]:,.0f}", f"{large[key] / small[key]:.1f}"] for key in small
    ]
    print(table_text(["", "100 devices", "1,000 devices", "Ratio"], rows))


if __name__ == "__main__":
    main()
