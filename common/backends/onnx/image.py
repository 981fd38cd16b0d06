"""A ViT, DINOv2 or ResNet as a graph, from bytes to the features that the torch back end gives."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from fewfed.common.backends.onnx.graph import Graph, array, parameters, parts_of
from fewfed.common.backends.onnx.probes import pictures
from fewfed.common.backends.onnx.session import Feeds
from fewfed.common.backends.torch.classifier import counted
from fewfed.common.backends.torch.image.pretrained import _preprocessing
from fewfed.common.backends.torch.loading import find_layers, load_pretrained
from fewfed.common.models.source import Source


class ImageModel:
    least_cosine = 0.95  # the probes drift about five times as far as photographs do

    def __init__(self, source: Source) -> None:
        self._side, self._mean, self._spread = _preprocessing(source)
        self._model = load_pretrained(source, masked=False)
        self._config = self._model.config
        self._convolutional = self._config.model_type == "resnet"
        self.quantises = not self._convolutional  # fast int8 convolutions need scales from real images
        self.settings: dict[str, Any] = {"side": self._side}
        self._blank = torch.zeros(1, 3, self._side, self._side)
        self._flops = counted(self._features, self._blank)[1]

    def write_files(self, folder: Path) -> None:
        """It needs none but the graph."""

    @torch.no_grad()
    def probes(self) -> list[tuple[Feeds, np.ndarray]]:
        pixels = pictures(self._side)
        scaled = ((torch.from_numpy(pixels) / 255 - self._mean) / self._spread).permute(0, 3, 1, 2)
        return [({"pixels": pixels[at, None]}, each) for at, each in enumerate(array(self._features(scaled)))]

    def build(self, graph: Graph) -> tuple[dict[str, str], tuple[int, int, int]]:
        pixels = graph.input("pixels", [1, self._side, self._side, 3], TensorProto.UINT8)
        centred = graph.op("Sub", graph.op("Cast", pixels, to=TensorProto.FLOAT), array(255 * self._mean))
        maps = graph.op("Transpose", graph.op("Div", centred, array(255 * self._spread)), perm=[0, 3, 1, 2])
        body = self._resnet if self._convolutional else self._transformer
        return {"features": body(graph, maps)}, (self._flops, 0, 0)

    def _transformer(self, graph: Graph, maps: str) -> str:
        config, embeddings = self._config, self._model.embeddings
        projection = embeddings.patch_embeddings.projection
        patches = graph.op("Conv", maps, array(projection.weight), strides=projection.stride)
        patches = graph.op("Reshape", patches, np.array([1, config.hidden_size, -1]))
        no_patch = np.zeros((1, 1, config.hidden_size), np.float32)
        states = graph.op("Concat", no_patch, graph.op("Transpose", patches, perm=[0, 2, 1]), axis=1)
        # What a blank image gives: the class token, the projection's bias, and positions fitted to this side.
        states = graph.op("Add", states, array(embeddings(self._blank)))
        for layer in find_layers(self._model):
            *projections, merge, widen, narrow = parts_of(layer, nn.Linear, 6)
            first_norm, second_norm = parts_of(layer, nn.LayerNorm, 2)
            if config.model_type == "dinov2":
                merge, narrow = _scaled(merge, layer.layer_scale1), _scaled(narrow, layer.layer_scale2)
            normed = graph.norm(states, first_norm)
            attended = graph.attention(normed, projections, config.num_attention_heads)
            states = graph.op("Add", states, graph.linear(attended, merge))
            change = graph.feed_forward(graph.norm(states, second_norm), widen, config.hidden_act, narrow)
            states = graph.op("Add", states, change)
        states = graph.norm(states, self._model.layernorm)
        patches = graph.op("Slice", states, *np.array([[1], [self._side**2], [1]]))
        return graph.op("Concat", graph.token(states, 0), graph.mean(patches), axis=1)

    def _resnet(self, graph: Graph, maps: str) -> str:
        def convolved(maps: str, unit: Any) -> str:
            fused = fuse_conv_bn_eval(unit.convolution, unit.normalization)
            return graph.op("Conv", maps, *parameters(fused), strides=fused.stride, pads=fused.padding * 2)

        activation = self._config.hidden_act
        maps = graph.activation(convolved(maps, self._model.embedder.embedder), activation)
        maps = graph.op("MaxPool", maps, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for block in (block for stage in self._model.encoder.stages for block in stage.layers):
            shortcut = maps if isinstance(block.shortcut, nn.Identity) else convolved(maps, block.shortcut)
            *inner, last = block.layer
            for unit in inner:
                maps = graph.activation(convolved(maps, unit), "relu")
            maps = graph.activation(graph.op("Add", convolved(maps, last), shortcut), activation)
        return graph.op("ReduceMean", maps, axes=[2, 3], keepdims=0)

    def _features(self, scaled: Tensor) -> Tensor:
        if self._convolutional:
            return self._model.encoder(self._model.embedder(scaled)).last_hidden_state.mean(dim=(2, 3))
        hidden = self._model(scaled).last_hidden_state
        return torch.cat([hidden[:, 0], hidden[:, 1:].mean(dim=1)], dim=1)


def _scaled(linear: Any, layer_scale: Any) -> nn.ParameterDict:
    """The two as one linear layer."""
    scale = layer_scale.lambda1
    return nn.ParameterDict({"weight": linear.weight * scale[:, None], "bias": linear.bias * scale})
