"""Refuse a graph that could do more than compute, before ONNX Runtime parses it.

Devices lack the onnx package, and a protobuf parser would copy the weights, so this walks the file's fields.
Whatever it does not know is refused. A trusted domain is not enough: com.microsoft.EPContext loads files.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

from fewfed.common.backends.onnx.prepared import REMEDY
from fewfed.common.errors import InputError
from fewfed.common.files import reading

CONTRIB = "com.microsoft"
OPERATORS = {
    "": {
        *("Add", "Sub", "Mul", "Div", "Max", "MatMul", "Conv", "MaxPool", "Relu", "Tanh", "Cast"),
        *("Gather", "Concat", "Split", "Slice", "Reshape", "Transpose", "Unsqueeze"),
        *("ReduceMax", "ReduceMean", "LayerNormalization", "LpNormalization"),
    },
    CONTRIB: {"DynamicQuantizeMatMul", "MatMulNBits", "MultiHeadAttention", "Gelu", "FastGelu"},
}

# The allowed fields of each message, by their numbers in onnx.proto, with the message that each one holds.
_FIELDS: dict[str, dict[int, str | None]] = {
    "model": {1: None, 7: "graph", 8: None},
    "graph": {1: "node", 2: None, 5: "tensor", 11: None, 12: None},
    "node": {1: None, 2: None, 4: None, 5: "attribute", 7: None},
    "attribute": {1: None, 2: None, 3: None, 8: None, 20: None},  # numbers: no tensors, text or subgraphs
    "tensor": {1: None, 2: None, 8: None, 9: None},
}
_OPERATOR, _DOMAIN, _EXTERNAL = 4, 7, (13, 14)
_VARINT, _SIZED, _FLOAT = 0, 2, 5  # protobuf's wire types


def check_graph(path: Path) -> None:
    with (
        reading(path, REMEDY),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        if fault := next(_faults(content, "model", slice(0, len(content))), None):
            raise InputError(f"{path} {fault}, which fewfed does not run. {REMEDY}")


def _faults(content: mmap.mmap, message: str, span: slice) -> Iterator[str]:
    last: dict[int, slice] = {}  # as protobuf reads a field that is given twice
    for number, value in _fields(content, span):
        if message == "tensor" and number in _EXTERNAL:
            yield "keeps weights in an outside file"
        elif number not in _FIELDS[message]:
            yield f"has a {message} with field {number} of the ONNX format"
        elif inner := _FIELDS[message][number]:
            yield from _faults(content, inner, value or slice(0, 0))
        if value:
            last[number] = value
    if message == "node":
        domain, operator = (content[last.get(at, slice(0))].decode() for at in (_DOMAIN, _OPERATOR))
        if operator not in OPERATORS.get(domain, ()):
            yield f"has the operator {f'{domain}.{operator}'.lstrip('.')[:80]!r}"


def _fields(content: mmap.mmap, span: slice) -> Iterator[tuple[int, slice | None]]:
    """Each field's number and, unless it holds a number, where its bytes lie."""
    at = span.start
    while at < span.stop:
        key, at = _varint(content, at)
        number, wire = divmod(key, 8)
        if wire not in (_VARINT, _SIZED, _FLOAT):
            raise ValueError
        size, start = (4, at) if wire == _FLOAT else _varint(content, at)
        if (at := start if wire == _VARINT else start + size) > span.stop:
            raise ValueError
        yield number, slice(start, at) if wire == _SIZED else None


def _varint(content: mmap.mmap, start: int) -> tuple[int, int]:
    value = 0
    for at, byte in enumerate(content[start : start + 10]):
        value |= (byte & 127) << 7 * at
        if byte < 128:
            return value, start + at + 1
    raise ValueError
