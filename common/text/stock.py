"""The slow path: any model's own forward pass, padded per batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fewfed.common.portable.filling import Tokens


class StockEncoder:
    cut = 0  # nothing can be cached

    def __init__(self, model: Any) -> None:
        self._model = model

    def upper(
        self, batch: Sequence[Tokens], hidden: Tensor | None, token_ids: Tensor | None, training: bool
    ) -> tuple[Tensor | None, Tensor]:
        """As `PackedEncoder.upper`, except that the mask's features are taken before the model's head."""
        texts = [torch.tensor(text.ids, device=self._model.device) for text in batch]
        ids = pad_sequence(texts, batch_first=True, padding_value=self._model.config.pad_token_id or 0)
        present = pad_sequence([torch.ones_like(text) for text in texts], batch_first=True)
        output = self._model.train(training)(input_ids=ids, attention_mask=present, output_hidden_states=True)

        def mean(states: Tensor) -> Tensor:
            return (states.float() * present[..., None]).sum(1) / present.sum(1, keepdim=True)

        if token_ids is None:
            return None, mean(output.last_hidden_state)
        masks = torch.arange(len(batch)), torch.tensor([text.mask_at for text in batch])
        *_, before_last, last = output.hidden_states
        return output.logits[masks][:, token_ids].float(), torch.cat([last[masks], mean(before_last)], dim=1)
