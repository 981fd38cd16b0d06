"""A pretrained encoder as a classifier: label words at a prompt's mask, or a new head on its features."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewfed.common.backends.torch import loading
from fewfed.common.backends.torch.batches import MOST_TOKEN_LAYERS, SCORING_TOKENS, Batch, in_parts
from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.backends.torch.text.packed import PackedLayers, StockLayers, family_of
from fewfed.common.data.examples import Inputs
from fewfed.common.models.encoder import Embedded, Encoder
from fewfed.common.models.source import Source
from fewfed.common.models.tokens import TextEncoder, varied
from fewfed.common.portable.filling import Tokens
from fewfed.common.portable.pooling import pooled
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task, Tune, View

_DROPPED_TOKENS = 0.4  # in a strong view


class TextClassifier(Classifier):
    def __init__(self, source: Source, task: Task, tune: Tune) -> None:
        super().__init__(source, task, tune)
        self.model = loading.load_pretrained(source, masked=task.prompted, depth=tune.depth)
        tokenizer = loading.load_tokenizer(source)
        config, layers = self.model.config, loading.find_layers(self.model)
        positions = getattr(config, "max_position_embeddings", 514) - 2  # RoBERTa spends two on padding
        token_types = getattr(config, "type_vocab_size", 1)
        self.text = TextEncoder(tokenizer, task, positions, source.reading, token_types)
        self._dense = {name: tensor.to(self.device) for name, tensor in loading.load_dense(source).items()}
        loading.choose_trainable(self.model, layers, tune)
        self.frozen_width = config.hidden_size
        self._token_ids: Tensor | None = None
        if task.prompted:
            self.feature_width = 2 * config.hidden_size
            self.label_tokens, shares = self.text.verbalizer()
            self._token_ids = torch.tensor(self.label_tokens, device=self.device)
            self._shares = torch.tensor(shares, device=self.device)
            # What training adds to the label words' output bias; the rest of the vocabulary stays home.
            self.word_bias = nn.Parameter(torch.zeros(len(self.label_tokens)))
        else:
            self.feature_width = self._pool([torch.ones(1, config.hidden_size, device=self.device)]).shape[1]
            self._add_head()
        self._settle()

        family, frozen = family_of(config), loading.frozen_depth(tune, len(layers))
        packed = family and PackedLayers(self.model, layers, family, frozen, self._pool)
        self.layers = packed or StockLayers(self.model, self._pool)
        self.fast, self.cut, self.tuned_depth = family is not None, self.layers.cut, len(layers) - frozen
        # Of each layer: the values in its matrices, and those of them that are trained.
        matrices = [[tensor for tensor in layer.parameters() if tensor.ndim == 2] for layer in layers]
        self._sizes = [
            (sum(each.numel() for each in own), sum(each.numel() for each in own if each.requires_grad))
            for own in matrices
        ]

    def encode(self, inputs: Inputs) -> Tokens:
        return self.text.encode(inputs)

    @torch.no_grad()
    def frozen(self, items: Sequence[Tokens]) -> list[Tensor]:
        assert isinstance(self.layers, PackedLayers)
        lengths = [text.length for text in items]
        self.work.flops += sum(self._flops(self._sizes[: self.cut], length) for length in lengths)
        return list(self.layers.lower(items).split(lengths))

    def collate(
        self, items: Sequence[Tokens], frozen: Tensor | None, view: View, random: np.random.Generator
    ) -> Batch:
        """The weak view is the text. The strong one drops tokens, above the cut, so the cache serves both."""
        if view != "strong":
            return Batch(items, frozen)
        texts, masks = [], []
        for text in items:
            kept = random.random(text.length) >= _DROPPED_TOKENS
            kept[[0, -1, text.mask_at or 0]] = True
            places = (at and int(kept[:at].sum()) for at in (text.mask_at, text.second_at))
            texts.append(Tokens(list(compress(text.ids, kept)), *places))
            masks.append(kept)
        return Batch(texts, None if frozen is None else frozen[torch.from_numpy(np.concatenate(masks))])

    def forward(self, items: Sequence[Tokens], tensor: Tensor | None) -> tuple[Tensor, Tensor]:
        training, tuned = torch.is_grad_enabled(), self._sizes[self.cut :]
        at_mask = self.fast and self.task.prompted
        self.work.flops += sum(self._flops(tuned, text.length, training, at_mask) for text in items)
        dropout = training and not self.in_eval_mode
        return self._classified(*self.layers.upper(items, tensor, self._token_ids, dropout))

    def side_by_side(self, depths: Sequence[int]) -> Encoder:
        return Depths(self, depths) if len(depths) > 1 else self

    @torch.no_grad()
    def at_depths(self, items: Sequence[Tokens], depths: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Its own logits, and side by side the features of each of `depths`, which begin with its own."""
        assert isinstance(self.layers, PackedLayers)
        prompted = self.task.prompted
        for text in items:
            self.work.flops += self._flops(self._sizes, text.length, at_mask=prompted)
            taps = (self._flops(self._sizes[at - 1 : at], text.length, at_mask=True) for at in depths[1:])
            self.work.flops += prompted * sum(taps)
        outputs = self.layers.at_depths(items, depths, self._token_ids)
        return self._classified(*outputs[0])[0], torch.cat([each.float() for _, each in outputs], 1)

    def _classified(self, token_logits: Tensor | None, features: Tensor) -> tuple[Tensor, Tensor]:
        if token_logits is None:
            return self._under_head(features)
        with torch.autocast(self.device.type, enabled=False):
            return (token_logits + self.word_bias) @ self._shares.T, features

    def training_flops(self, length: int) -> int:
        """Of one text, once the frozen layers are cached."""
        return self._flops(self._sizes[self.cut :], length, backward=True)

    def export(self, folder: Path) -> tuple[dict[str, Any], Arrays]:
        loading.save_stock(self.model, folder)
        loading.load_tokenizer(self.source).save_pretrained(folder)
        settings = {"max_length": self.text.max_length, "reading": asdict(self.source.reading)}
        if self._token_ids is None:
            dense = {name: tensor.cpu().numpy() for name, tensor in self._dense.items()}
            return settings, super().export(folder)[1] | dense
        shares, bias = self._shares.cpu().numpy(), self.word_bias.detach().cpu().numpy()
        settings |= {"template": self.task.template, "token_ids": self._token_ids.tolist()}
        return settings | {"transformed": self.fast}, {"weight": shares, "bias": shares @ bias}

    def variants(self, examples: Sequence[Inputs], count: int, random: np.random.Generator) -> list[Inputs]:
        return varied(examples, count, self.text.words, self.text.max_length, random)

    def _flops(
        self, sizes: list[tuple[int, int]], length: int, backward: bool = False, at_mask: bool = False
    ) -> int:
        """Of one text. Embeddings and heads, under a hundredth of the whole, are left out.

        With `at_mask`, the last layer needs a key and a value for every token, and the rest for one.
        """
        total, keys_and_values = 0, 2 * self.frozen_width**2
        for at, (values, trained) in enumerate(sizes, 1):
            queries = 1 if at_mask and at == len(sizes) else length
            products = 2 * (length * keys_and_values + queries * (values - keys_and_values))
            attention = 4 * queries * length * self.frozen_width
            gradients = products + products * trained // values + 2 * attention
            total += products + attention + backward * gradients
        return total

    def _activation_bytes(self, batch: int) -> int:
        """For the longest texts."""
        config, length, depth = self.model.config, self.text.max_length, self.tuned_depth
        token_layers = max(length * depth, min(MOST_TOKEN_LAYERS, batch * length * depth))
        training = token_layers * (16 * config.hidden_size + 3 * config.num_attention_heads * length)
        scoring = SCORING_TOKENS * (14 * config.hidden_size + (0 if self.fast else config.vocab_size))
        return 4 * max(training, scoring)

    def _pool(self, texts: Sequence[Tensor]) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return pooled(texts, self.source.reading, self._dense)


class Depths(Encoder):
    """Its features are those of the classifier cut to each of `depths`, side by side, the deepest first."""

    def __init__(self, classifier: TextClassifier, depths: Sequence[int]) -> None:
        super().__init__(classifier.source, classifier.task, classifier.tune)
        self._classifier, self._depths = classifier, list(depths)
        self.feature_width = len(depths) * classifier.feature_width

    def embed(self, rows: Sequence[Inputs], precision: str) -> Embedded:
        classifier, items = self._classifier, list(map(self._classifier.encode, rows))
        with classifier.autocast(precision):
            parts = [classifier.at_depths(items[at], self._depths) for at in in_parts(items, SCORING_TOKENS)]
        logits, features = (torch.cat(each).float().cpu().numpy() for each in zip(*parts, strict=True))
        return features, logits

    def weights(self) -> np.ndarray:
        return self._classifier.weights()

    def cache_space(self, precision: str) -> str:
        return f"{self._classifier.cache_space(precision)} {self._depths}"
