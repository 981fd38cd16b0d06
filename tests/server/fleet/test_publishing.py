"""What a fleet keeps of the models that it has published."""

import shutil

from helpers import plant, write_number_project

import fewfed
from fewfed.deploy.fleet.enrolment import create
from fewfed.deploy.fleet.status import status_of
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.fleet.publishing import publish


def test_models_share_a_graph_unless_it_differs_and_all_outlive_their_runs(tmp_path):
    recipe, fleet, graphs = write_number_project(tmp_path), FleetFolder(tmp_path / "fleet"), []
    create(fleet, "localhost:9092", None, None)
    for seed, content in enumerate(["sound", "other", "sound"]):
        overrides = ["model=kernel", "method=moments", f"seed={seed}"]
        fewfed.run(recipe, run := tmp_path / "run", engine="inline", overrides=overrides, quiet=True)
        plant(run, {"model/graphs/abc/model.onnx": content})
        graphs.append(fleet.model(publish(fleet, run).id) / "model/graphs/abc/model.onnx")
        shutil.rmtree(run)
    assert [each.read_text().strip() for each in graphs] == ["sound", "other", "sound"]
    assert [each.stat().st_nlink for each in graphs] == [2, 1, 2]
    first = fleet.history().publications[0].id
    assert publish(fleet, fleet.model(first)).id == first == fleet.published().id
    shutil.rmtree(fleet.model(fleet.history().publications[2].id))  # as the manual allows
    assert graphs[0].read_text().strip() == "sound"
    assert [bool(each.command) for each in status_of(fleet).publications] == [False, True, False, False]
