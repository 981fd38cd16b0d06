"""For a real fleet: a day of use, and all that its server then receives and stores of it."""

import json
import time
from pathlib import Path

import numpy as np
from rig import until

from fewfed.common.protocol.description import Description
from fewfed.common.protocol.fixed_point import FixedPoint, intact
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.statistics import ServingSums
from fewfed.common.protocol.worker_socket import calling
from fewfed.common.stats.serving import Sums
from fewfed.server.fleet.folder import FleetFolder


def record_replies(monkeypatch, folder):
    """Before the fleet starts."""
    folder.mkdir()
    monkeypatch.setenv("RECEIVED", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "system/recording"))


def serve_a_day(rig, texts):
    """Each device classifies its own texts, and their sums are then dated yesterday."""
    for name, own in texts.items():
        with calling(rig.device(name) / "worker.sock", "Predict", 300) as call:
            call(json.dumps([{"text": text} for text in own]).encode())
        for path in (rig.device(name) / "statistics").glob("*.classified.*"):
            day, rest = path.name.split(".", 1)
            path.rename(path.with_name(f"{int(day) - 1}.{rest}"))
    (rig.fleet / "statistics.json").unlink(missing_ok=True)  # or it would not ask again for hours


def check_only_a_total_left(rig, received, texts):
    fleet, path = FleetFolder(rig.fleet), rig.fleet / "statistics.json"

    def totals():
        found = [each for each in fleet.statistics().periods if each.source == "classified"]
        if not found and path.exists() and time.time() - path.stat().st_mtime > 120:
            path.unlink()  # it had asked while the devices were being prepared
        return found

    until(totals, 600)
    [period], rows = totals(), sum(map(len, texts.values()))
    assert (period.count, period.devices, period.masked) == (rows, len(texts), True)
    [kept] = fleet.statistics().monitors["classified"].recent

    layout = ServingSums.layout({"size": Sums.size(len(kept.sums.mix))})
    fixed = FixedPoint(ServingSums, layout, len(texts))
    replies = [Payload.from_bytes(each.read_bytes()) for each in received.iterdir()]
    replies = [each for each in replies if not (each.error or Description.of(each))]
    assert {name for each in replies for name in each.arrays} == {"words"}
    visible = {"gold", "pool", "snapshot", "unknown", "phases", "sensor", "tickets"}
    assert {name for each in replies for name in each.fields} <= visible
    masked = [words for each in replies if len(words := each.arrays.get("words", ())) == fixed.words]
    assert len(masked) == len(texts) and intact(total := np.sum(masked, axis=0))
    assert Sums.of(fixed.decoded(total)["vector"]) == kept.sums
    for words in masked:  # neither one device's reply, nor the others' without it
        assert all(np.median(abs(fixed.decoded(each)["vector"])) > 1e20 for each in (words, total - words))

    name, own = list(texts.items())[-1]
    figures = json.loads(rig.on_device(name, "status", "--json"))["figures"]
    assert figures["classified"]["7 days"]["count"] == len(own)
