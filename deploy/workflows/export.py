"""`fewfed export`: a folder that predicts without fewfed."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from onnx import GraphProto

from fewfed.common import portable
from fewfed.common.backends.onnx.encoder import OnnxEncoder
from fewfed.common.errors import InputError
from fewfed.common.files import FORMAT, new_folder
from fewfed.common.models.bundle import read_members, read_task
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.saved import build_encoder, load_model
from fewfed.common.models.source import find_recorded, public_name
from fewfed.common.pages import render
from fewfed.common.portable.exported import SETTINGS
from fewfed.common.portable.familiar import LIMIT
from fewfed.common.portable.model import HEAD
from fewfed.common.portable.onnx_model import GRAPH
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task, Tune
from fewfed.deploy.workflows.export_onnx import prepared, traced, write_graph
from fewfed.server.run.folder import RunFolder

_NEED_TORCH = "model.py", "networks.py", "pooling.py"


def export(
    run: Path, out: Path, level: int | None = None, format: Literal["transformers", "onnx"] = "transformers"
) -> None:
    onnx, task, members = format == "onnx", read_task(run), read_members(run)
    places = [".", *(f"member{at}" for at in range(1, len(members)))]
    with new_folder(out) as folder:
        graphs, flags = [], False
        for at, place in enumerate(places):
            encoder, model = load_model(run, level, at)
            flags |= LIMIT in model
            (own := folder / place).mkdir(exist_ok=True)
            settings = _task_settings(task) | ({} if at else {"members": places})
            if onnx:
                graphs.append((_write_onnx(own, encoder, model, settings), model))
            else:
                _write_stock(own, _on_torch(encoder), model, settings)
        inputs = write_graph(folder / GRAPH, graphs, task) if onnx else []
        _copy_code(folder / "classifier", onnx)
        summary = RunFolder(run).read_summary() if RunFolder(run).summary.exists() else {}
        card = render(
            "model-card.md",
            task=task,
            members=dict(zip(places, members, strict=True)),
            base=" and ".join(public_name(each.name) for each in members),
            pretrained=encoder.source.pretrained,
            depth=encoder.tune.depth,
            onnx=onnx,
            flags=flags,
            inputs=inputs,
            summary=summary | (summary.get("levels") or {}).get(str(encoder.tune.depth), {}),
        )
        (folder / "README.md").write_text(card, "utf-8")


def _task_settings(task: Task) -> dict[str, Any]:
    settings = {"format": FORMAT, "network": None, "template": None, "kind": task.kind or "text"}
    keys = "columns", "classes", "range", "length", "scale", "categories"
    return settings | {key: getattr(task, key) for key in keys}


def _on_torch(encoder: Encoder) -> Encoder:
    """A prepared graph is frozen, so the pretrained model can stand in for it."""
    if not encoder.source.graph:
        return encoder
    with suppress(InputError):
        if source := find_recorded(replace(encoder.source, backend="torch")):
            return build_encoder(source, encoder.task, Tune(rule="head", depth=encoder.tune.depth))
    raise InputError(
        f"This format needs the files of {encoder.source.name} as they were in training, and they have "
        "changed or cannot be found. Restore them, or use --format onnx."
    )


def _write_stock(folder: Path, encoder: Encoder, model: Arrays, settings: dict[str, Any]) -> None:
    """What a `portable.model.Member` reads."""
    own_settings, head = encoder.export(folder)
    head |= {name: array for name, array in model.items() if name not in ("weights", "statistics")}
    (folder / SETTINGS).write_text(json.dumps(settings | own_settings, indent=2))
    arrays = {name: np.ascontiguousarray(array) for name, array in head.items()}
    (folder / HEAD).write_bytes(safetensors.numpy.save(arrays))


def _write_onnx(folder: Path, encoder: Encoder, model: Arrays, settings: dict[str, Any]) -> GraphProto:
    """What a member's preprocessing reads. Its graph is returned, to be joined to the others."""
    if isinstance(encoder, OnnxEncoder):
        own_settings, graph = prepared(encoder, folder)
    else:
        with TemporaryDirectory(dir=folder) as stock:
            _write_stock(Path(stock), encoder, model, settings)
            own_settings, graph = traced(Path(stock), folder)
    (folder / SETTINGS).write_text(json.dumps(settings | own_settings, indent=2))
    return graph


def _copy_code(folder: Path, onnx: bool) -> None:
    """In either format, `classifier.model` has the `Model`."""
    unused = _NEED_TORCH if onnx else ("onnx_model.py",)
    ignored = shutil.ignore_patterns("__pycache__", *unused)
    shutil.copytree(Path(portable.__file__).parent, folder, ignore=ignored)
    if onnx:
        (folder / "onnx_model.py").rename(folder / "model.py")
