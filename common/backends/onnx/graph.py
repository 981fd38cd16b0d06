"""Write an ONNX graph from torch's layers, already fused and quantised. The same calls give the same bytes.

Each operator here was chosen by timing: on a CPU, SkipLayerNormalization is several times as slow as Add and
LayerNormalization, and static scales, 4-bit weights and unsigned weights all lose speed or accuracy.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from fewfed.common.backends.onnx.check import CONTRIB, OPERATORS
from fewfed.common.backends.onnx.prepared import Precision

Value = str | np.ndarray | np.generic  # a name in the graph, or a constant
_BLOCK = 128  # of inputs that share a scale
_GELU_DIP = 0.17  # how far below zero a GELU goes


class UnsupportedError(Exception):
    """Its text is what the model has."""


class Graph:
    """Tokens' states are [1, tokens, width]."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.flops = 0  # of one token, in the matrices so far
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []

    def input(self, name: str, shape: Sequence[int | str], kind: int = TensorProto.INT64) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        self._constants.append(numpy_helper.from_array(np.asarray(value), f"w{len(self._constants)}"))
        return self._constants[-1].name

    def op(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        return self._node(operator, inputs, 1, attributes)[0]

    def serialised(self, outputs: dict[str, str]) -> bytes:
        """`outputs` maps each public name to a [1, width] value that no node reads."""
        for node in self._nodes:
            node.output[0] = next((key for key in outputs if outputs[key] == node.output[0]), node.output[0])
        described = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None]) for name in outputs]
        graph = helper.make_graph(self._nodes, "encoder", self._inputs, described, self._constants)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(CONTRIB, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()

    def table(self, weight: Tensor) -> Callable[[str], str]:
        """A look-up of its rows, which are stored as bytes with a scale each."""
        rows = array(weight)
        if self.precision == "fp32":
            whole = self.name(rows)
            return lambda ids: self.op("Gather", whole, ids)
        scales = _scales(abs(rows).max(axis=1, keepdims=True))
        levels, steps = self.name((rows / scales).round().astype(np.int8)), self.name(scales)
        return lambda ids: self.op(
            "Mul",
            self.op("Cast", self.op("Gather", levels, ids), to=TensorProto.FLOAT),
            self.op("Gather", steps, ids),
        )

    def norm(self, states: str, layer: Any) -> str:
        return self.op(
            "LayerNormalization", states, array(layer.weight), array(layer.bias), epsilon=layer.eps
        )

    def exact(self, states: str, weight: np.ndarray, bias: np.ndarray) -> str:
        """A linear layer in fp32. `weight` is [outputs, inputs]."""
        self.flops += 2 * weight.size
        return self.op("Add", self.op("MatMul", states, weight.T), bias)

    def linear(self, states: str, *layers: Any, role: Literal["qkv", "narrow"] | None = None) -> str:
        """Several layers become one product, with their outputs side by side."""
        weight, bias = (np.concatenate(parts) for parts in zip(*map(parameters, layers), strict=True))
        if self.precision == "fp32":
            return self.exact(states, weight, bias)
        self.flops += 2 * weight.size
        if self.precision == "int8-blocks" or (self.precision, role) == ("int8-mixed", "qkv"):
            return self._in_blocks(states, weight, bias)
        levels, scales = quantised(weight)
        if role != "narrow":
            return self.op("DynamicQuantizeMatMul", states, levels.T, scales, "", bias)
        # A few tokens have huge activations here, which would flatten the rest if all shared one scale.
        peaks = self.op("Max", self.op("ReduceMax", states, axes=[-1]), np.float32(10 * _GELU_DIP))
        product = self.op("DynamicQuantizeMatMul", self.op("Div", states, peaks), levels.T, scales)
        return self.op("Add", self.op("Mul", product, peaks), bias)

    def attention(self, states: str, projections: Sequence[Any], heads: int, bias: str | None = None) -> str:
        parts = self._node("Split", [self.linear(states, *projections, role="qkv")], 3, {"axis": -1})
        return self.op("MultiHeadAttention", *parts, *(["", "", bias] if bias else []), num_heads=heads)

    def feed_forward(self, states: str, widen: Any, activation: str, narrow: Any) -> str:
        return self.linear(self.activation(self.linear(states, widen), activation), narrow, role="narrow")

    def activation(self, states: str, name: str) -> str:
        """FastGelu's error is far below that of int8."""
        operators = dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "FastGelu")
        gelu = "Gelu" if self.precision == "fp32" else "FastGelu"
        operators |= {"gelu": gelu, "relu": "Relu", "tanh": "Tanh"}
        if name not in operators:
            raise UnsupportedError(f"the activation {name}")
        return self.op(operators[name], states)

    def mean(self, states: str) -> str:
        return self.op("ReduceMean", states, axes=[1], keepdims=0)

    def token(self, states: str, at: int) -> str:
        return self.op("Gather", states, np.int64(at), axis=1)

    def _in_blocks(self, states: str, weight: np.ndarray, bias: np.ndarray) -> str:
        """Activations too get a scale per block, which confines an outlying channel's harm."""
        outputs, inputs = weight.shape
        blocks = np.pad(weight, [(0, 0), (0, -inputs % _BLOCK)]).reshape(outputs, -1, _BLOCK)
        scales = _scales(abs(blocks).max(axis=2))
        levels = ((blocks / scales[..., None]).round() + 128).astype(np.uint8)
        shape = {"K": inputs, "N": outputs, "bits": 8, "block_size": _BLOCK}
        return self.op("MatMulNBits", states, levels, scales, "", "", bias, accuracy_level=4, **shape)

    def _node(self, operator: str, inputs: Sequence[Value], count: int, attributes: Any) -> list[str]:
        outputs = [f"n{len(self._nodes)}.{at}" for at in range(count)]
        domain = CONTRIB if operator in OPERATORS[CONTRIB] else None
        self._nodes.append(
            helper.make_node(operator, [*map(self.name, inputs)], outputs, domain=domain, **attributes)
        )
        return outputs


def quantised(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Signed bytes, and a scale per output, whose products are exact on every processor.

    x86 without VNNI adds the products of two neighbouring inputs in 16 bits, and saturates unless their
    weights sum to 128 or less. Bounding those sums keeps more precision than 7-bit weights would.
    """
    pairs = np.pad(weight, [(0, 0), (0, weight.shape[1] % 2)]).reshape(len(weight), -1, 2)
    scales = _scales(np.maximum(abs(weight).max(axis=1), abs(pairs[..., 0] + pairs[..., 1]).max(axis=1)))
    return (weight / scales[:, None]).round().astype(np.int8), scales


def array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()


def parameters(layer: Any) -> tuple[np.ndarray, np.ndarray]:
    weight = array(layer.weight)
    return weight, np.zeros(len(weight), np.float32) if layer.bias is None else array(layer.bias)


def parts_of(module: nn.Module, kind: type, count: int) -> list[Any]:
    """In the order of their use. Names differ between families and between releases of transformers."""
    parts = [part for part in module.modules() if isinstance(part, kind)]
    if len(parts) != count:
        raise UnsupportedError(f"a {type(module).__name__} with {len(parts)} of {kind.__name__}")
    return parts


def _scales(peaks: np.ndarray) -> np.ndarray:
    return np.maximum(peaks / 127, np.finfo(np.float32).tiny)
