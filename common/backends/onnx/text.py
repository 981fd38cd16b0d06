"""A BERT-like model as a graph, with the features that the torch back end gives."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fewfed.common.backends.onnx.graph import Graph, UnsupportedError, array, parameters, parts_of
from fewfed.common.backends.onnx.prepared import TOKENIZER
from fewfed.common.backends.onnx.probes import TEXTS
from fewfed.common.backends.onnx.session import Feeds, text_feeds
from fewfed.common.backends.torch.loading import find_layers, load_dense, load_pretrained, load_tokenizer
from fewfed.common.models.source import Source
from fewfed.common.portable.filling import Filler, Tokens
from fewfed.common.portable.pooling import pooled

_FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet")
_PROBE_TEMPLATE = "{text} It is about {mask}."


class TextModel:
    quantises, least_cosine = True, 0.985

    def __init__(self, source: Source, masked: bool, depth: int | None) -> None:
        self._model = load_pretrained(source, masked=masked, depth=depth)
        self._config = config = self._model.config
        if config.model_type not in _FAMILIES:
            raise UnsupportedError(f"the architecture {config.model_type}")
        self._masked, self._reading, self._dense = masked, source.reading, load_dense(source)
        self._tokenizer = load_tokenizer(source)
        self._tokenizer_text = self._tokenizer.backend_tokenizer.to_str()  # before a `Filler` changes it
        self._transformed = config.model_type != "mpnet"  # whether the mask's features pass the model's head
        special = ("mask_token_id", "sep_token_id", "unk_token_id")
        self.settings: dict[str, Any] = {
            "positions": config.max_position_embeddings - 2,
            "token_types": getattr(config, "type_vocab_size", 1),
            "special_tokens": {name: getattr(self._tokenizer, name) for name in special},
        }
        if masked and self._tokenizer.mask_token_id is None:
            raise UnsupportedError("no mask token")

    def write_files(self, folder: Path) -> None:
        (folder / TOKENIZER).write_bytes(self._tokenizer_text.encode())

    def probes(self) -> list[tuple[Feeds, np.ndarray]]:
        """Each one's inputs, and its features by the model's own forward pass."""
        template = _PROBE_TEMPLATE if self._masked else None
        filler = Filler(self._tokenizer, template, ["text"], self.settings["positions"], self._reading, 1)
        texts = [filler.encode([text]) for text in TEXTS]
        return [(text_feeds(text), self._reference(text)) for text in texts]

    def build(self, graph: Graph) -> tuple[dict[str, str], tuple[int, int, int]]:
        """The outputs, and the manifest's counts of operations."""
        config, base = self._config, self._model.base_model
        words = graph.table(base.embeddings.word_embeddings.weight)
        positions = graph.input("positions", ["tokens"])
        states = self._embed(graph, words(graph.input("ids", [1, "tokens"])), positions)
        bias = self._position_bias(graph, positions) if config.model_type == "mpnet" else None
        activation = config.activation if config.model_type == "distilbert" else config.hidden_act
        layers, per_token = find_layers(self._model), None
        for layer in layers:
            *projections, merge, widen, narrow = parts_of(layer, nn.Linear, 6)
            first_norm, second_norm = parts_of(layer, nn.LayerNorm, 2)
            below, attended = states, graph.attention(states, projections, config.num_attention_heads, bias)
            if self._masked and layer is layers[-1]:  # only the mask goes on
                at, per_token = graph.input("mask_at", [1]), graph.flops
                states, attended = (graph.op("Gather", each, at, axis=1) for each in (states, attended))
            states = graph.norm(graph.op("Add", states, graph.linear(attended, merge)), first_norm)
            change = graph.feed_forward(states, widen, activation, narrow)
            states = graph.norm(graph.op("Add", states, change), second_norm)
        per_token = per_token or graph.flops
        if self._masked:
            at_mask = graph.token(states, 0)
            transformed = self._transform(graph, at_mask, activation)
            own = transformed if self._transformed else at_mask
            features = graph.op("Concat", own, graph.mean(below), axis=1)
            outputs = {"features": features, "logits": self._logits(graph, transformed, words)}
        else:
            outputs = {"features": self._pool(graph, states)}
        return outputs, (graph.flops - per_token, per_token, 4 * config.hidden_size * len(layers))

    def _embed(self, graph: Graph, words: str, positions: str) -> str:
        embeddings = self._model.base_model.embeddings
        first = getattr(embeddings, "padding_idx", -1) + 1  # RoBERTa and MPNet count from after the padding
        added = graph.op("Gather", array(embeddings.position_embeddings.weight)[first:], positions)
        types = np.int64(0) if self._masked else graph.input("types", ["tokens"])
        if hasattr(embeddings, "token_type_embeddings"):
            by_type = graph.op("Gather", array(embeddings.token_type_embeddings.weight), types)
            added = graph.op("Add", added, by_type)
        return graph.norm(graph.op("Add", words, added), embeddings.LayerNorm)

    def _position_bias(self, graph: Graph, positions: str) -> str:
        """[1, heads, tokens, tokens], from a table of every distance. Negative ones count from its end."""
        encoder, most = self._model.base_model.encoder, self._config.max_position_embeddings
        buckets = encoder.relative_position_bucket(torch.cat([torch.arange(most), torch.arange(-most, 0)]))
        distances = graph.op("Sub", positions, graph.op("Unsqueeze", positions, np.array([1])))
        return graph.op("Gather", array(encoder.relative_attention_bias(buckets)).T[None], distances, axis=2)

    def _transform(self, graph: Graph, at_mask: str, activation: str) -> str:
        """The language-model head before its output matrix."""
        head = nn.ModuleList(part for part in self._model.children() if part is not self._model.base_model)
        [dense, _], [norm] = parts_of(head, nn.Linear, 2), parts_of(head, nn.LayerNorm, 1)
        activation = activation if self._config.model_type in ("bert", "distilbert") else "gelu"
        return graph.norm(graph.activation(graph.exact(at_mask, *parameters(dense)), activation), norm)

    def _logits(self, graph: Graph, transformed: str, embed: Any) -> str:
        output, words = self._model.get_output_embeddings(), graph.input("words", ["words"])
        tied = torch.equal(output.weight, self._model.get_input_embeddings().weight)
        rows = graph.op("Transpose", (embed if tied else graph.table(output.weight))(words))
        product = graph.op("MatMul", transformed, rows)
        return graph.op("Add", product, graph.op("Gather", array(output.bias), words))

    def _pool(self, graph: Graph, states: str) -> str:
        features = {
            "mean": lambda: graph.mean(states),
            "cls": lambda: graph.token(states, 0),
            "max": lambda: graph.op("ReduceMax", states, axes=[1], keepdims=0),
            "lasttoken": lambda: graph.token(states, -1),
        }[self._reading.pooling]()
        width = self._config.hidden_size
        for at, activation in enumerate(self._reading.dense):
            weight = array(self._dense[f"dense_{at}_weight"])
            bias = self._dense.get(f"dense_{at}_bias", torch.zeros(width := len(weight)))
            features = graph.exact(features, weight, array(bias))
            if activation != "Identity":
                features = graph.activation(features, activation.lower())
        if self._reading.normalised:
            return graph.op("Mul", graph.op("LpNormalization", features), np.float32(width**0.5))
        return features

    @torch.no_grad()
    def _reference(self, text: Tokens) -> np.ndarray:
        ids = torch.tensor([text.ids])
        if text.mask_at is None:
            return array(pooled(self._model(input_ids=ids).last_hidden_state, self._reading, self._dense)[0])
        seen: list[torch.Tensor] = []

        def keep(_: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            seen.extend(inputs)
            return inputs[0][:, :0]  # the vocabulary's logits are not wanted

        with self._model.get_output_embeddings().register_forward_pre_hook(keep):
            *_, below, last = self._model(input_ids=ids, output_hidden_states=True).hidden_states
        return array(torch.cat([(seen[0] if self._transformed else last)[0, text.mask_at], below[0].mean(0)]))
