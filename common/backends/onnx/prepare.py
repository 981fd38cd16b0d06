"""Turn a pretrained model into the fastest graph whose features match its own, once."""

import hashlib
import pickle
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fewfed.common.backends.onnx.prepared import (
    GRAPH,
    PRECISIONS,
    Manifest,
    Precision,
    Prepared,
    open_prepared,
    write_manifest,
)
from fewfed.common.errors import DamagedError, InputError
from fewfed.common.files import make_folder, new_folder, writing
from fewfed.common.models.declared import PROCESSOR
from fewfed.common.models.source import CACHE_VARIABLE, Source, has_torch, public_name

_VERSION = 1  # raise it when the same model would give another graph


def prepare(
    source: Source,
    cache: Path,
    *,
    masked: bool = False,
    depth: int | None = None,
    precision: Precision = "int8",
) -> Prepared:
    """`precision` is the first to try, and the manifest's `note` tells of a fallback."""
    origin = public_name(source.name), source.revision, source.fingerprint, source.reading, masked, depth
    folder = cache / hashlib.sha256(repr((_VERSION, precision, origin)).encode()).hexdigest()[:32]
    if folder.exists():
        with suppress(DamagedError):
            return open_prepared(folder, None)
        shutil.rmtree(folder)
    if not has_torch():
        raise InputError(
            f"Preparing {public_name(source.name)} needs torch, which this machine lacks. Copy the run's "
            "folder whole, with model/graphs, or give this device a new kit with --model."
        )
    with writing(cache, f"Set {CACHE_VARIABLE} to a folder that you can write to."):
        make_folder(cache)
    try:
        with new_folder(folder) as draft:
            _write_apart(draft, source, masked, depth, PRECISIONS[PRECISIONS.index(precision) :])
    except InputError:
        if not folder.exists():  # else another process finished first
            raise
    return open_prepared(folder, None)


def centred_cosine(found: np.ndarray, wanted: np.ndarray) -> float:
    """The mean over rows. What all rows share would hide the drift, and a head ignores it."""
    found, wanted = found - found.mean(axis=0), wanted - wanted.mean(axis=0)
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(wanted, axis=1)
    return float(np.mean((found * wanted).sum(axis=1) / lengths))


def _write_apart(*arguments: Any) -> None:
    """In another process, so that this one need not keep torch's memory for the rest of its life."""
    if "torch" in sys.modules:
        return _write(*arguments)
    command = [sys.executable, "-P", "-m", __name__]
    if (child := subprocess.run(command, input=pickle.dumps(arguments), stdout=subprocess.PIPE)).returncode:
        died = "The model could not be prepared for ONNX Runtime. Check that there is free memory and disk."
        raise InputError(child.stdout.decode() or died)


def _write(
    folder: Path, source: Source, masked: bool, depth: int | None, precisions: Sequence[Precision]
) -> None:
    # Late, so that a cached model needs no torch.
    from fewfed.common.backends.onnx.graph import Graph, UnsupportedError
    from fewfed.common.backends.onnx.image import ImageModel
    from fewfed.common.backends.onnx.session import start_runtime
    from fewfed.common.backends.onnx.text import TextModel

    name = public_name(source.name)
    try:
        if not source.pretrained:
            raise UnsupportedError("no pretrained weights")
        of_images = (source.folder / PROCESSOR).is_file()
        model = ImageModel(source) if of_images else TextModel(source, masked, depth)
        feeds, wanted = zip(*model.probes(), strict=True)
        drifted: list[Precision] = []
        for precision in precisions if model.quantises else PRECISIONS[-1:]:
            outputs, flops = model.build(graph := Graph(precision))
            (folder / GRAPH).write_bytes(graph.serialised(outputs))
            runtime = start_runtime(folder / GRAPH, threads=1)
            found = np.concatenate([runtime.run(["features"], each)[0] for each in feeds])
            least = 0.9999 if precision == "fp32" else model.least_cosine
            if centred_cosine(found, np.stack(wanted)) >= least:
                break
            drifted.append(precision)
        else:
            raise UnsupportedError("layers that differ from its family's")
    except UnsupportedError as error:
        raise InputError(
            f"The model {name} has {error}, so it cannot run on ONNX Runtime. Run it on torch, with "
            'backend = "torch", or choose a model such as intfloat/e5-small-v2 or facebook/dinov2-small.'
        ) from None
    model.write_files(folder)
    origin = name, source.revision, source.fingerprint, source.reading, masked, depth
    manifest = Manifest(*origin, precision, tuple(drifted), found.shape[1], flops, **model.settings)
    write_manifest(folder, manifest)


if __name__ == "__main__":
    try:
        _write(*pickle.load(sys.stdin.buffer))
    except InputError as error:
        sys.stdout.buffer.write(str(error).encode())
        sys.exit(2)
