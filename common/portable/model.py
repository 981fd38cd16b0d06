"""An exported model: `Model(folder).predict(rows)`. It needs torch and, if pretrained, transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from .exported import Exported, Feeds, Preprocessor, read_settings
from .familiar import unfamiliar
from .head import apply_head
from .networks import IMAGE_BODIES, NUMBER_BODIES
from .pooling import pooled
from .reading import Reading

HEAD, BODY = "head.safetensors", "body.safetensors"


class Model(Exported):
    def __init__(self, folder: str | Path) -> None:
        super().__init__(folder)
        self._members = [Member(each) for each in self.folders]
        self.preprocessors = [member.preprocess for member in self._members]

    def outputs(self, feeds: Sequence[Feeds]) -> tuple[np.ndarray, bool | None]:
        heads = [member.head for member in self._members]
        each = [member.outputs(own) for member, own in zip(self._members, feeds, strict=True)]
        logits = [apply_head(head, *own)[0] for head, own in zip(heads, each, strict=True)]
        return np.sum(logits, axis=0), unfamiliar(heads[0], each[0][1])[0]


class Member(nn.Module):
    """One network, up to its closed-form head. An ensemble has several."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.settings = settings = read_settings(folder)
        self.head = safetensors.numpy.load_file(folder / HEAD)
        self._tensors = {name: torch.tensor(array) for name, array in self.head.items()}
        self._reading = Reading(**settings.get("reading", {}))
        self.body: Any = nn.Identity()  # of fixed features
        self.tokenizer: Any = None
        if not (network := settings["network"]):
            import transformers

            kind = transformers.AutoModelForMaskedLM if settings["template"] else transformers.AutoModel
            self.body = kind.from_pretrained(folder, dtype=torch.float32)
            if settings["kind"] == "text":
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
                settings["token_types"] = getattr(self.body.config, "type_vocab_size", 1)
        self.preprocess = Preprocessor(settings, self.head, self.tokenizer)
        if network in NUMBER_BODIES | IMAGE_BODIES:
            shape = self.preprocess.channels.shape if network in NUMBER_BODIES else ()
            self.body = (NUMBER_BODIES | IMAGE_BODIES)[network](*shape)
            self.body.load_state_dict(safetensors.torch.load_file(folder / BODY))
        self.eval()

    @torch.no_grad()
    def outputs(self, feeds: Feeds) -> list[np.ndarray]:
        return [each.numpy() for each in self({name: torch.tensor(feeds[name]) for name in feeds})]

    def forward(self, feeds: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Class logits and features."""
        if "mask_at" in feeds:
            outputs, features = self._at_mask(feeds["ids"], feeds["mask_at"])
        elif "ids" in feeds:
            outputs = features = self._pooled(feeds["ids"], feeds["types"])
        else:
            features = self._seen(feeds["pixels"]) if "pixels" in feeds else self.body(feeds["values"])
            outputs = features
        return functional.linear(outputs, self._tensors["weight"], self._tensors["bias"]), features

    def _pooled(self, ids: Tensor, types: Tensor) -> Tensor:
        pair = {"token_type_ids": types[None]} if self.settings["token_types"] > 1 else {}
        return pooled(self.body(input_ids=ids, **pair).last_hidden_state, self._reading, self._tensors)

    def _at_mask(self, ids: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
        """The label words' logits, and the features."""
        decoder, words, seen = self.body.get_output_embeddings(), self.settings["token_ids"], []
        with decoder.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            output = self.body(input_ids=ids, output_hidden_states=True)
        *_, below, last = output.hidden_states
        if self.settings["transformed"]:  # a graph can then leave the rest of the vocabulary out
            at_mask = seen[0][0, at]
            logits = functional.linear(at_mask, decoder.weight[words], decoder.bias[words])
        else:
            at_mask, logits = last[0, at], output.logits[0, at][:, words]
        return logits, torch.cat([at_mask, below.mean(dim=1)], dim=1)

    def _seen(self, pixels: Tensor) -> Tensor:
        mean, spread = self._tensors["input_scale"]
        hidden = self.body(((pixels.float() / 255 - mean) / spread).permute(0, 3, 1, 2))
        if self.settings["network"]:
            return hidden
        hidden = hidden.last_hidden_state  # a ResNet's maps, or a transformer's tokens
        if hidden.ndim == 4:
            return hidden.mean(dim=(2, 3))
        return torch.cat([hidden[:, 0], hidden[:, 1:].mean(dim=1)], dim=1)
