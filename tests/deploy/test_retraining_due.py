"""The weekly example's own shell line, with the real `fleet due` and a stand-in for `fewfed run`."""

import os
import re
import shlex
import subprocess
import time

from helpers import FEWFED, ROOT, plant

from fewfed.common.protocol.description import Description
from fewfed.common.stats.drift import Alert, Monitor
from fewfed.server.fleet.folder import (
    Enrolled,
    FleetFolder,
    History,
    Publication,
    Report,
    Reports,
    RunEntry,
    Runs,
    Settings,
    Statistics,
)


def test_the_example_retrains_only_for_new_labels_or_drift(tmp_path, cli):
    stand_in = f'#!/bin/sh\n[ "$1" = run ] || exec {FEWFED} "$@"\necho trained'
    plant(tmp_path, {"recipe.toml": 'data.server = "labels.csv"', "labels.csv": "", "bin/fewfed": stand_in})
    (tmp_path / "bin/fewfed").chmod(0o755)
    unit = (ROOT / "examples/systemd/fewfed-retrain.service").read_text().replace("\\\n", "")
    line = re.search("^ExecStart=(.*)", unit, re.M)[1].replace("$$", "$").replace("%%", "%")
    command = shlex.split(line.replace("/opt/fewfed-server", str(tmp_path)))
    (fleet := FleetFolder(tmp_path / "fleet")).save(Settings(address="a:1", listen="a:1", control_port=2))
    fleet.save(Enrolled(name="a", board="pi4", public_key="", node=1))
    fleet.save(History(publications=[Publication(id="m", run="first", at=0)]))

    def due(gold=5, correction="before"):
        said = Description(name="a", version="1", board="pi4", gold=gold, correction=correction)
        fleet.save(Reports(devices={"a": Report(said=said)}))
        status, output, _ = cli("fleet", "due", fleet.path, tmp_path / "recipe.toml")
        assert not status
        return output

    def weekly():
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    assert "no record" in due()
    labels = {"a": 5, "since revoked": 100}
    finished = RunEntry(
        id="r", path=tmp_path, method="auto", began_at=time.time() + 1, state="finished", gold=labels
    )
    finished.corrections = {"a": "before"}
    fleet.save(Runs(runs=[finished, finished.model_copy(update={"state": "failed", "gold": {}})]))
    assert due(gold=4) == due(correction=None) == due() == weekly() == ""
    assert due(correction="since") == "Labels have been corrected on 'a'.\n"
    assert due(gold=7) == "The devices have 2 new labels.\n" and weekly().endswith("labels.\ntrained\n")
    alert = Alert(change="mix", source="fed", since=0, what="The mix has changed.", advice="")
    fleet.save(Statistics(model="m", monitors={"fed": Monitor(source="fed", alert=alert)}))
    assert due() == "The mix has changed.\n"
    os.utime(tmp_path / "labels.csv", (0, time.time() + 60))
    assert "labels.csv have changed" in due()
