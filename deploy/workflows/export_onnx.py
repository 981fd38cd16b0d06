"""The graph of `fewfed export --format onnx`: each member's network, then the sum of their heads."""

import shutil
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import GraphProto, TensorProto, numpy_helper
from onnx.compose import add_prefix_graph

from fewfed.common.backends.onnx.encoder import OnnxEncoder, OnnxTextEncoder
from fewfed.common.backends.onnx.graph import Graph
from fewfed.common.backends.onnx.session import start_runtime
from fewfed.common.errors import InputError
from fewfed.common.models.tokens import Verbalizer
from fewfed.common.portable.exported import Feeds
from fewfed.common.portable.familiar import LIMIT, without_usual
from fewfed.common.portable.model import Member
from fewfed.common.portable.onnx_model import ARRAYS, GRAPH, TOKENIZER
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task

_OPSET = 17  # that of a prepared graph
_LARGEST_FILE = 2_000_000_000  # protobuf's limit, less room for the nodes
_TOKEN_AXES = {"ids": {1: "tokens"}, "types": {0: "tokens"}}
_PROBE = "of to the and in "


def prepared(encoder: OnnxEncoder, folder: Path) -> tuple[dict[str, Any], GraphProto]:
    """The settings and graph on which it was trained. Any tokenizer goes into `folder`."""
    source, manifest = encoder.source, encoder.session.manifest
    graph, settings = onnx.load(source.folder / GRAPH).graph, {"reading": asdict(source.reading)}
    if not isinstance(encoder, OnnxTextEncoder):
        return settings | {"side": manifest.side}, graph
    shutil.copyfile(source.folder / TOKENIZER, folder / TOKENIZER)
    text: dict[str, Any] = {key: getattr(manifest, key) for key in ("special_tokens", "token_types")}
    if encoder.task.prompted:
        text["template"] = encoder.task.template
        _fix_label_words(graph, encoder.text.verbalizer())
    return settings | text | {"max_length": encoder.text.max_length}, graph


def traced(stock: Path, folder: Path) -> tuple[dict[str, Any], GraphProto]:
    """The settings and graph of the export in `stock`. What its preprocessing reads goes into `folder`."""
    member = Member(stock)
    settings = member.settings
    if settings["kind"] == "text":
        tokenizer = member.tokenizer
        special = "mask_token_id", "sep_token_id"
        settings["special_tokens"] = {key: getattr(tokenizer, key) for key in special}
        (folder / TOKENIZER).write_bytes(tokenizer.backend_tokenizer.to_str().encode())
    elif settings["kind"] == "numbers":
        np.savez(folder / ARRAYS, allow_pickle=False, **without_usual(member.head))
    try:
        _trace(member, stock / GRAPH)
    except Exception as error:  # torch and ONNX Runtime share no base for their errors
        reason = str(error).partition("\n")[0][:200]
        raise InputError(f"This model has no ONNX graph: {reason} Use --format transformers.") from None
    return settings, onnx.load(stock / GRAPH).graph


def write_graph(path: Path, members: Sequence[tuple[GraphProto, Arrays]], task: Task) -> list[str]:
    """Each member's graph gives `features`, and perhaps `logits`. Returns the names of the inputs."""
    head, terms, flag = Graph("fp32"), [], {}
    for at, (graph, arrays) in enumerate(members):
        add_prefix_graph(graph, f"member{at}.", rename_inputs=at > 0, inplace=True)
        found = {each.name.partition(".")[2]: each.name for each in graph.output}
        terms += _head_terms(head, arrays, **found)
        if LIMIT in arrays:
            flag = {"unfamiliar": _unfamiliar(head, arrays, found["features"])}
    logits = head.op("Sum", np.zeros((1, task.outputs)), *terms)
    if task.range:
        low, high = np.array(task.range, float)
        share = head.op("Clip", logits, np.float64(-1), np.float64(1))
        outputs = {"value": head.op("Add", head.op("Mul", share, (high - low) / 2), (high + low) / 2)}
    else:
        outputs = {"probabilities": head.op("Softmax", logits)}
    outputs = {
        name: head.op("Cast", each, to=TensorProto.FLOAT)
        for name, each in (outputs | {"logits": logits} | flag).items()
    }
    model = onnx.load_from_string(head.serialised(outputs))
    last = list(model.graph.node)
    model.graph.ClearField("node")
    for graph, _ in members:
        for field in ("input", "initializer", "node"):  # merging it whole would meet protobuf's limit
            getattr(model.graph, field).extend(getattr(graph, field))
    model.graph.node.extend(last)
    size = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    onnx.save(model, path, save_as_external_data=size > _LARGEST_FILE, location=f"{path.name}_data")
    return [each.name for each in model.graph.input]


def _fix_label_words(graph: GraphProto, words: Verbalizer) -> None:
    """A prepared graph gives the logits of whichever `words` it is fed. This makes them the classes'."""
    graph.input.remove(next(each for each in graph.input if each.name == "words"))
    constants = {"words": np.array(words.token_ids, np.int64), "shares": words.shares.T}
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    next(node for node in graph.node if node.output[0] == "logits").output[0] = "word_logits"
    graph.node.append(onnx.helper.make_node("MatMul", ["word_logits", "shares"], ["logits"]))


def _head_terms(graph: Graph, arrays: Arrays, features: str, logits: str | None = None) -> list[str]:
    """What `apply_head` adds up, in float64 as it does."""
    head = {name: array.astype(float) for name, array in arrays.items()}
    features, terms = graph.op("Cast", features, to=TensorProto.DOUBLE), []
    if logits:
        logits = graph.op("Cast", logits, to=TensorProto.DOUBLE)
        terms.append(graph.op("Mul", logits, head.get("prompt_weight", np.ones(1))))
    if "head_projection" in head:
        centred = graph.op("Sub", features, head["head_centre"])
        features = graph.op("LpNormalization", graph.op("MatMul", centred, head["head_projection"]))
    if "head_weight" in head:
        terms.append(graph.op("MatMul", features, head["head_weight"].T))
    if "head_bias" in head:
        terms.append(graph.name(head["head_bias"]))
    return terms


def _unfamiliar(graph: Graph, arrays: Arrays, features: str) -> str:
    """`portable.familiar.unfamiliar`, of one row."""
    features = graph.op("Cast", features, to=TensorProto.DOUBLE)
    centred = graph.op("Cast", graph.op("Sub", features, arrays["usual_centre"]), to=TensorProto.FLOAT)
    row = graph.op("Cast", graph.op("MatMul", centred, arrays["usual_whitening"]), to=TensorProto.DOUBLE)
    distances = graph.op("ReduceSumSquare", graph.op("Sub", row, arrays["usual_means"]), axes=[1])
    zeros = graph.op("Cast", graph.op("Equal", features, np.float64(0)), to=TensorProto.DOUBLE)
    charges = graph.op("MatMul", zeros, arrays["usual_charges"][:, None])
    return graph.op("Greater", graph.op("Add", graph.op("ReduceMin", distances), charges), arrays[LIMIT])


def _trace(member: Member, path: Path) -> None:
    """A trace may fix what should vary with the row, so it is checked on others."""
    first, *others = _probes(member)
    tensors = {name: torch.tensor(array) for name, array in first.items()}
    names: dict[str, Any] = {"input_names": list(first), "output_names": ["logits", "features"]}
    # The newer exporter would need onnxscript.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            member, (tensors, {}), path, dynamo=False, opset_version=_OPSET, dynamic_axes=_TOKEN_AXES, **names
        )
    runtime = start_runtime(path, threads=1)
    for feeds in others:
        found = runtime.run(None, {each.name: feeds[each.name] for each in runtime.get_inputs()})
        for ours, theirs in zip(found, member.outputs(feeds), strict=True):
            if not abs(ours - theirs).max() <= 1e-3 * max(1, abs(theirs).max()):
                raise ValueError("its trace computes something else.")


def _probes(member: Member) -> list[Feeds]:
    settings, random = member.settings, np.random.default_rng(0)
    if settings["kind"] == "text":
        texts = _PROBE, "a", _PROBE * settings["max_length"]
        return [member.preprocess([text] * len(settings["columns"])) for text in texts]
    if settings["kind"] == "image":
        pictures = random.integers(256, size=(2, 1, settings["side"], settings["side"], 3), dtype=np.uint8)
        return [{"pixels": each} for each in pictures]
    rows = random.standard_normal((2, *member.preprocess.channels.shape), np.float32)
    return list(map(member.preprocess.of_values, rows))
