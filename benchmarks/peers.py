"""One encoder on the same texts in three libraries, run by `benchmarks.light` in an environment of its own.

Reads a JSON list of texts from standard input, and writes its result to a file.
"""

import json
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np

from fewfed.common.backends.onnx.prepare import centred_cosine
from fewfed.common.backends.onnx.session import Session
from fewfed.common.models.choice import graph_for
from fewfed.common.portable.filling import Filler

MODEL = "sentence-transformers/all-MiniLM-L6-v2"  # which all three can run
_EXPORTS = "Xenova/all-MiniLM-L6-v2"
_TURN = 50  # texts; the libraries take turns, so that a busy machine slows them alike

Embed = Callable[[list[str]], list[np.ndarray]]


def contenders() -> dict[str, Embed]:
    """The first is the reference."""
    import torch
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import snapshot_download
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(1)
    stock, found = SentenceTransformer(MODEL, device="cpu"), dict[str, Embed]()
    for batch in (1, 8):
        name = f"sentence-transformers {version('sentence-transformers')}, fp32, batches of {batch}"
        found[name] = lambda texts, batch=batch: list(stock.encode(texts, batch_size=batch))
    for precision, file in {"fp32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}.items():
        folder = snapshot_download(_EXPORTS, allow_patterns=["*.json", file])
        TextEmbedding.add_custom_model(precision, PoolingType.MEAN, True, ModelSource(_EXPORTS), 384, file)
        peer = TextEmbedding(precision, threads=1, specific_model_path=folder)
        for batch in (1, 8):
            name = f"FastEmbed {version('fastembed')}, {precision}, batches of {batch}"
            found[name] = lambda texts, peer=peer, batch=batch: list(peer.embed(texts, batch_size=batch))
    graph = graph_for(MODEL)
    session, manifest = Session(graph.folder, graph.fingerprint), graph.manifest
    filler = Filler(session.tokenizer(), None, ["text"], 256, manifest.reading, manifest.token_types)
    found[f"fewfed, {manifest.precision}"] = lambda texts: [
        session.text(filler.encode([text]))[0] for text in texts
    ]
    return found


def main(result: str) -> None:
    texts, embeds = json.load(sys.stdin), contenders()
    spent, features = dict.fromkeys(embeds, 0.0), {name: [] for name in embeds}
    for embed in embeds.values():
        embed(texts[:1])
    for start in range(0, len(texts), _TURN):
        for name, embed in embeds.items():
            began = time.process_time()
            features[name] += embed(texts[start : start + _TURN])
            spent[name] += time.process_time() - began
    unit = {name: rows / np.linalg.norm(rows, axis=1, keepdims=True) for name, rows in features.items()}
    reference = next(iter(unit.values()))
    rows = {name: [spent[name] / len(texts), centred_cosine(unit[name], reference)] for name in embeds}
    Path(result).write_text(json.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
