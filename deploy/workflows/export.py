"""`fewfed export`: a folder that predicts without fewfed."""

import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from fewfed.common import portable
from fewfed.common.files import FORMAT, new_folder
from fewfed.common.models.saved import load_model
from fewfed.common.models.source import public_name
from fewfed.common.pages import render
from fewfed.common.portable.model import HEAD, SETTINGS
from fewfed.server.run.folder import RunFolder


def export(run: Path, out: Path, level: int | None = None) -> None:
    with new_folder(out) as folder:
        encoder, model = load_model(run, level)
        task, source = encoder.task, encoder.source
        settings = {"format": FORMAT, "network": None, "template": None, "kind": task.kind or "text"}
        keys = "columns", "classes", "range", "length", "scale", "categories"
        settings |= {key: getattr(task, key) for key in keys}
        own_settings, head = encoder.export(folder)
        head |= {name: array for name, array in model.items() if name not in ("weights", "statistics")}
        (folder / SETTINGS).write_text(json.dumps(settings | own_settings, indent=2))
        (folder / HEAD).write_bytes(
            safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in head.items()})
        )
        shutil.copytree(
            Path(portable.__file__).parent,
            folder / "classifier",
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        summary = RunFolder(run).read_summary() if RunFolder(run).summary.exists() else {}
        card = render(
            "model-card.md",
            task=task,
            base=public_name(source.name),
            pretrained=source.pretrained,
            depth=encoder.tune.depth,
            summary=summary | (summary.get("levels") or {}).get(str(encoder.tune.depth), {}),
        )
        (folder / "README.md").write_text(card, "utf-8")
