"""The slow path: any model's own forward pass, padded per batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fewfed.common.backends.torch.text.packed import Pool
from fewfed.common.portable.filling import Tokens


class StockLayers:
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

        def mean(states: Tensor) -> Tensor:
            return (states.float() * present[..., None]).sum(1) / present.sum(1, keepdim=True)

        if token_ids is None:
            states = zip(output.last_hidden_state, batch, strict=True)
            return None, self._pool([each[: text.length] for each, text in states])
        masks = torch.arange(len(batch)), torch.tensor([text.mask_at for text in batch])
        *_, before_last, last = output.hidden_states
        return output.logits[masks][:, token_ids].float(), torch.cat([last[masks], mean(before_last)], dim=1)
