"""The fast path: a BERT-like model's own submodules, run on texts laid end to end.

With no padding, each linear layer is one matrix product and only attention is per text. Under a prompt, the
last layer computes keys and values for every token and the rest at the mask alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from fewfed.common.backends.torch.batches import MOST_TOKEN_LAYERS
from fewfed.common.portable.filling import Tokens

LONGEST_KEPT_ATTENTION = 128  # in tokens
Pool = Callable[[Sequence[Tensor]], Tensor]  # from each text's states to its features
Parts = Sequence[Callable[[Tensor], Tensor]]  # of one layer, in the order that `Family` names them


@dataclass(frozen=True)
class Family:
    """Where a family of models keeps its parts."""

    projections: tuple[str, str, str]  # query, key, value
    after_attention: tuple[str, str]  # dense, norm
    feed_forward: tuple[str, str, str, str]  # dense, activation, dense, norm
    mask_head: tuple[str, ...]  # the language-model head before its output matrix
    dropouts: tuple[str | None, str, str]  # in the config: after attention, of attention, elsewhere
    positions_follow_padding: bool = False


_BERT = Family(
    ("attention.self.query", "attention.self.key", "attention.self.value"),
    ("attention.output.dense", "attention.output.LayerNorm"),
    ("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense", "output.LayerNorm"),
    ("cls.predictions.transform",),
    ("hidden_dropout_prob", "attention_probs_dropout_prob", "hidden_dropout_prob"),
)
_GELU = "gelu"  # RoBERTa's head calls it as a function
_LM_HEAD = ("lm_head.dense", _GELU, "lm_head.layer_norm")
_ROBERTA = replace(_BERT, mask_head=_LM_HEAD, positions_follow_padding=True)
_FAMILIES = {
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "bert": _BERT,
    "distilbert": Family(
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        ("attention.out_lin", "sa_layer_norm"),
        ("ffn.lin1", "ffn.activation", "ffn.lin2", "output_layer_norm"),
        ("vocab_transform", "activation", "vocab_layer_norm"),
        (None, "attention_dropout", "dropout"),
    ),
}


def family_of(config: Any) -> Family | None:
    ordinary = getattr(config, "position_embedding_type", "absolute") == "absolute"
    return _FAMILIES.get(config.model_type) if ordinary and not getattr(config, "is_decoder", False) else None


class PackedLayers:
    """`model` stays in evaluation mode: dropout is applied here, and never in the `cut` frozen layers."""

    def __init__(self, model: Any, layers: Sequence[Any], family: Family, cut: int, pool: Pool) -> None:
        self.cut, self._pool = cut, pool
        parts_of = attrgetter(*family.projections, *family.after_attention, *family.feed_forward)
        self._model, self._layers, self._family = model, [parts_of(layer) for layer in layers], family
        self._dropouts = [getattr(model.config, name) if name else 0.0 for name in family.dropouts]
        self._first_position = model.config.pad_token_id + 1 if family.positions_follow_padding else 0

    def lower(self, batch: Sequence[Tokens]) -> Tensor:
        """The frozen layers' output: [tokens of all texts, width]."""
        hidden, lengths = self._embed(batch), [text.length for text in batch]
        for layer in self._layers[: self.cut]:
            hidden = self._layer(layer, hidden, lengths, training=False)
        return hidden

    def upper(
        self, batch: Sequence[Tokens], hidden: Tensor | None, token_ids: Tensor | None, training: bool
    ) -> tuple[Tensor | None, Tensor]:
        """From the frozen layers' output, if there are any, to the logits of `token_ids` and the features."""
        if hidden is None:
            hidden = functional.dropout(self._embed(batch), self._dropouts[2], training)
        lengths = [text.length for text in batch]
        *middle, last = self._layers[self.cut :]
        # A batch can go in parts, but one long text cannot: its layers run again in the backward pass.
        remade = training and len(hidden) * (len(middle) + 1) > MOST_TOKEN_LAYERS
        for layer in middle:
            if remade:
                again = partial(self._layer, _pinned(layer), remade=True)
                hidden = checkpoint(again, hidden, lengths, training, use_reentrant=False)
            else:
                hidden = self._layer(layer, hidden, lengths, training)
        if token_ids is None:
            return None, self._pool(self._layer(last, hidden, lengths, training).split(lengths))
        return self._at_mask(last, batch, hidden, token_ids, training)

    def at_depths(
        self, batch: Sequence[Tokens], depths: Sequence[int], token_ids: Tensor | None
    ) -> list[tuple[Tensor | None, Tensor]]:
        """What `upper` would give if the model were cut to each of `depths`, from one pass."""
        hidden, lengths, outputs = self._embed(batch), [text.length for text in batch], {}
        for depth, layer in enumerate(self._layers[: max(depths)], 1):
            if token_ids is not None and depth in depths:
                outputs[depth] = self._at_mask(layer, batch, hidden, token_ids, training=False)
            if token_ids is None or depth < max(depths):
                hidden = self._layer(layer, hidden, lengths, training=False)
            if token_ids is None and depth in depths:
                outputs[depth] = None, self._pool(hidden.split(lengths))
        return [outputs[depth] for depth in depths]

    def _at_mask(
        self, last: Parts, batch: Sequence[Tokens], hidden: Tensor, token_ids: Tensor, training: bool
    ) -> tuple[Tensor | None, Tensor]:
        lengths = [text.length for text in batch]
        starts = torch.tensor([0, *lengths[:-1]]).cumsum(0)
        masks = (starts + torch.tensor([text.mask_at for text in batch])).to(hidden.device)
        at_mask = self._layer(last, hidden, lengths, training, only=masks)
        with torch.autocast(hidden.device.type, enabled=False):  # few rows, and logits need every bit
            for name in self._family.mask_head:
                at_mask = (functional.gelu if name == _GELU else attrgetter(name)(self._model))(at_mask)
            output = self._model.get_output_embeddings()
            logits = functional.linear(at_mask, output.weight[token_ids], output.bias[token_ids])
        return logits, torch.cat([at_mask, torch.stack([text.mean(0) for text in hidden.split(lengths)])], 1)

    def _embed(self, batch: Sequence[Tokens]) -> Tensor:
        device = self._model.device
        ids = torch.tensor([[token for text in batch for token in text.ids]], device=device)
        positions = torch.cat([torch.arange(text.length, device=device) for text in batch])[None]
        inputs = {"input_ids": ids, "position_ids": positions + self._first_position}
        if any(text.second_at for text in batch):
            types = [kind for text in batch for kind in text.types]
            inputs["token_type_ids"] = torch.tensor([types], device=device)
        return self._model.base_model.embeddings(**inputs)[0]

    def _layer(
        self,
        layer: Parts,
        hidden: Tensor,
        lengths: list[int],
        training: bool,
        only: Tensor | None = None,
        remade: bool = False,
    ) -> Tensor:
        """One post-norm layer. `only` holds the one position per text whose output is wanted."""
        query, key, value, merge, first_norm, widen, activation, narrow, second_norm = layer
        after_attention, of_attention, elsewhere = self._dropouts if training else (0.0, 0.0, 0.0)
        heads = self._model.config.num_attention_heads

        def per_text(projected: Tensor, sizes: list[int]) -> list[Tensor]:
            return [part.unflatten(1, (heads, -1)).transpose(0, 1)[None] for part in projected.split(sizes)]

        wanted, asking = (hidden, lengths) if only is None else (hidden[only], [1] * len(lengths))
        queries = per_text(query(wanted), asking)
        triples = zip(queries, per_text(key(hidden), lengths), per_text(value(hidden), lengths), strict=True)
        attended = [_attend(*triple, of_attention, remade) for triple in triples]
        wanted = first_norm(wanted + functional.dropout(merge(torch.cat(attended)), after_attention))
        return second_norm(wanted + functional.dropout(narrow(activation(widen(wanted))), elsewhere))


def _pinned(layer: Parts) -> Parts:
    """Held to the weights that it has now, which may be stand-ins that are gone by the backward pass."""
    return [
        partial(torch.func.functional_call, part, dict(part.named_parameters()))
        if isinstance(part, torch.nn.Module)
        else part
        for part in layer
    ]


def _attend(query: Tensor, key: Tensor, value: Tensor, dropout: float, remade: bool) -> Tensor:
    """One text's attention. Dropout keeps three maps of length squared, so a long text's are made again."""
    attention = partial(functional.scaled_dot_product_attention, dropout_p=dropout)
    if dropout and not remade and query.shape[2] > LONGEST_KEPT_ATTENTION:
        attention = partial(checkpoint, attention, use_reentrant=False)
    return attention(query, key, value)[0].transpose(0, 1).flatten(1)


class StockLayers:
    """The slow path, for any other family: its own forward pass, padded per batch."""

    cut = 0  # nothing can be cached

    def __init__(self, model: Any, pool: Pool) -> None:
        self._model, self._pool = model, pool

    def upper(
        self, batch: Sequence[Tokens], hidden: Tensor | None, token_ids: Tensor | None, training: bool
    ) -> tuple[Tensor | None, Tensor]:
        """As `PackedLayers.upper`, except that the mask's features are taken before the model's head."""
        texts = [torch.tensor(text.ids, device=self._model.device) for text in batch]
        ids = pad_sequence(texts, batch_first=True, padding_value=self._model.config.pad_token_id or 0)
        present = pad_sequence([torch.ones_like(text) for text in texts], batch_first=True)
        inputs = {"input_ids": ids, "attention_mask": present}
        if any(text.second_at for text in batch):
            types = [torch.tensor(text.types, device=ids.device) for text in batch]
            inputs["token_type_ids"] = pad_sequence(types, batch_first=True)
        output = self._model.train(training)(**inputs, output_hidden_states=True)
        if token_ids is None:
            states = zip(output.last_hidden_state, batch, strict=True)
            return None, self._pool([each[: text.length] for each, text in states])
        masks = torch.arange(len(batch)), torch.tensor([text.mask_at for text in batch])
        *_, before_last, last = output.hidden_states
        mean = (before_last.float() * present[..., None]).sum(1) / present.sum(1, keepdim=True)
        return output.logits[masks][:, token_ids].float(), torch.cat([last[masks], mean], dim=1)
