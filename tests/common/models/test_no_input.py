"""A row that says nothing gets no prediction, from fewfed or from an export."""

import numpy as np
import pytest
from helpers import classifier_of

import fewfed
from fewfed.common.models.saved import build_encoder, save_model
from fewfed.common.models.source import find_model
from fewfed.common.portable.model import Model
from fewfed.common.recipe.schema import Task, Tune
from fewfed.deploy.workflows.export import export


def loaded_and_exported(folder, encoder, **arrays):
    save_model(folder / "run" / "model", encoder, encoder.loaded() | arrays)
    export(folder / "run", folder / "out")
    return fewfed.load(folder / "run"), Model(folder / "out")


def answered(model, rows):
    return [row["prediction"] is not None for row in model.predict(rows)]


def test_an_empty_container_is_no_text(tiny_model, tmp_path):
    empty, full = [[], {}, [""], [[], None], "[]", '[" ", {}]'], [["cat"], "[cat]", '[""] cat', {"cat": 1}]
    for model in loaded_and_exported(tmp_path, classifier_of(tiny_model)):
        assert answered(model, [{"text": cell} for cell in empty + full]) == [False] * 6 + [True] * 4


@pytest.fixture
def with_a_constant_column(tmp_path):
    task = Task(kind="numbers", inputs=["a", "firmware"], labels={"x": "x", "y": "y"})
    encoder = build_encoder(find_model("mlp"), task, Tune(rule="all"))
    return loaded_and_exported(tmp_path, encoder, input_scale=np.array([[0, 2024], [1, 0]], np.float32))


def test_a_column_that_never_varied_is_no_input(with_a_constant_column):
    for model in with_a_constant_column:
        assert answered(model, [{"a": None, "firmware": 2024}, {"a": 1, "firmware": None}]) == [False, True]


def test_an_export_names_its_columns_when_one_is_misspelt(with_a_constant_column):
    with pytest.raises(ValueError, match=r"firmwear.*reads \['a', 'firmware'\]"):
        with_a_constant_column[1].predict([{"a": 1, "firmwear": 2}])
