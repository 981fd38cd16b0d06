"""What `adapt` refuses."""

import pytest

from fewfed import InputError
from fewfed.common.models.saved import build_encoder, save_model
from fewfed.common.models.source import ensemble, find_model
from fewfed.common.recipe.schema import Task, Tune
from fewfed.deploy.workflows.adapt import adapt


def test_an_ensemble_is_not_cut_down_to_its_first_member(tmp_path):
    task = Task(kind="numbers", inputs=["a"], labels={"x": "x", "y": "y"})
    encoder = build_encoder(ensemble([find_model("kernel")] * 2), task, Tune(rule="head"))
    save_model(tmp_path / "run" / "model", encoder, encoder.loaded())
    with pytest.raises(InputError, match="is an ensemble"):
        adapt(tmp_path / "run", "labels.csv", tmp_path / "mine", "utf-8")
