"""The example in docs/extending.md, as if its files were in the source tree."""

import ast
import re
import tomllib
from importlib import import_module

import numpy as np
import pytest
from helpers import ROOT, lines_of, write_number_project

import fewfed
from fewfed.common import rules
from fewfed.common.models.bundle import read_tensors
from fewfed.common.protocol import message


def test_a_new_message_and_method_need_only_what_the_manual_shows(tmp_path, monkeypatch):
    files = dict(re.findall(r"```\w+\n# ([\w/.]+).*\n([^`]*)```", (ROOT / "docs/extending.md").read_text()))
    for name, builder in ast.literal_eval(files.pop("common/rules.py")).items():
        monkeypatch.setitem(rules._BUILT_IN["stage"], name, builder)
    stages = tomllib.loads(files.pop("common/presets/prior.toml"))["stages"]
    for name, code in files.items():
        (path := tmp_path / name).parent.mkdir(parents=True)
        path.write_text(code)
        package = import_module("fewfed." + ".".join(name.split("/")[:-1]))
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(path.parent)])
    monkeypatch.setattr(message, "_requests", message._requests.__wrapped__)

    overrides = ["method=fedavg", f"stages={stages}", "split.labels=30", "split.balanced=true"]
    fewfed.run(
        write_number_project(tmp_path), tmp_path / "run", engine="inline", overrides=overrides, quiet=True
    )
    assert np.exp(read_tensors(tmp_path / "run")["head_bias"]) == pytest.approx([1 / 3] * 3)
    senders = lines_of(tmp_path / "run")[-1]["devices"]
    assert all(each["contributed"] and "count" in each["phases"] for each in senders) and len(senders) > 1
