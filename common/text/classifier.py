"""A pretrained encoder as a classifier: label words at a prompt's mask, or a new head on its mean vector."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from fewfed.common.errors import InputError
from fewfed.common.messages import Arrays
from fewfed.common.recipe.schema import Task, Tune
from fewfed.common.text import work
from fewfed.common.text.packed import PackedEncoder, family_of
from fewfed.common.text.source import Source
from fewfed.common.text.stock import StockEncoder
from fewfed.common.text.tokens import TextEncoder, Tokens
from fewfed.common.text.tuning import choose_trainable, find_layers, frozen_depth


class TextClassifier(nn.Module):
    """Its trainable tensors travel as one flat float32 vector, in the order of their names."""

    def __init__(self, source: Source, task: Task, tune: Tune) -> None:
        super().__init__()
        self.source, self.task, self.tune = source, task, tune
        tokenizer, self.model = _load(source, task.prompted)
        config, layers = self.model.config, find_layers(self.model)
        # RoBERTa spends two of its positions on padding.
        self.text = TextEncoder(tokenizer, task, getattr(config, "max_position_embeddings", 514) - 2)
        choose_trainable(self.model, layers, tune)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

        self._token_ids: Tensor | None = None
        if task.prompted:
            verbalizer = self.text.verbalizer()
            self._token_ids = torch.tensor(verbalizer.token_ids, device=self.device)
            self._shares = torch.tensor(verbalizer.shares, device=self.device)
            # What training adds to the label words' output bias; the rest of the vocabulary stays home.
            self.word_bias = nn.Parameter(torch.zeros(len(verbalizer.token_ids)))
        else:
            self.head = nn.Linear(config.hidden_size, len(task.classes))
            nn.init.zeros_(self.head.weight)
            nn.init.zeros_(self.head.bias)
        self.to(self.device)

        family, frozen = family_of(config), frozen_depth(tune, len(layers))
        self.encoder = (
            PackedEncoder(self.model, layers, family, frozen) if family else StockEncoder(self.model)
        )
        self.trainable = {
            name: tensor for name, tensor in sorted(self.named_parameters()) if tensor.requires_grad
        }
        self.tuned_depth = len(layers) - frozen
        self.feature_width = config.hidden_size * (2 if task.prompted else 1)
        self.work = work.Counter()
        self._layer_work = [work.LayerWork.of(layer, config.hidden_size) for layer in layers]

    @property
    def fast(self) -> bool:
        return isinstance(self.encoder, PackedEncoder)

    @torch.no_grad()
    def frozen(self, batch: Sequence[Tokens]) -> list[Tensor]:
        """Each text's [tokens, width] output of the layers below `encoder.cut`."""
        assert isinstance(self.encoder, PackedEncoder)
        lengths = [len(text.ids) for text in batch]
        self.work.flops += work.flops(
            self._layer_work[: self.encoder.cut], lengths, backward=False, ends_at_mask=False
        )
        return list(self.encoder.lower(batch).split(lengths))

    def forward(self, batch: Sequence[Tokens], frozen: Tensor | None) -> tuple[Tensor, Tensor]:
        """Class logits and features. `frozen` joins the texts' `frozen` outputs; None where the cut is 0.

        Dropout is on whenever gradients are.
        """
        training = torch.is_grad_enabled()
        self.work.flops += work.flops(
            self._layer_work[self.encoder.cut :],
            [len(text.ids) for text in batch],
            backward=training,
            ends_at_mask=self.fast and self.task.prompted,
        )
        token_logits, features = self.encoder.upper(batch, frozen, self._token_ids, training)
        with torch.autocast(self.device.type, enabled=False):
            if token_logits is None:
                return self.head(features), features
            return (token_logits + self.word_bias) @ self._shares.T, features

    def weights(self) -> np.ndarray:
        return torch.cat([tensor.detach().flatten() for tensor in self.trainable.values()]).cpu().numpy()

    def named(self, weights: np.ndarray) -> Arrays:
        """Views of a flat vector, by tensor name."""
        ends = np.cumsum([tensor.numel() for tensor in self.trainable.values()])
        parts = zip(self.trainable.items(), np.split(weights, ends[:-1]), strict=True)
        return {name: part.reshape(tuple(tensor.shape)) for (name, tensor), part in parts}

    @torch.no_grad()
    def set_weights(self, weights: np.ndarray) -> None:
        for name, values in self.named(weights).items():
            self.trainable[name].copy_(torch.tensor(values))


def sentence_encoder(source: Source, task: Task) -> TextClassifier:
    """A model whose features are the mean vector of the task's columns."""
    return TextClassifier(source, task.model_copy(update={"prompt": False}), Tune(rule="all"))


def _load(source: Source, masked: bool) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModelForMaskedLM if masked else transformers.AutoModel
    folder: Path = source.folder
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model, report = kind.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:  # transformers, tokenizers and safetensors share no base for their errors
        reason = str(error).partition("\n")[0][:200]
        raise InputError(
            f"Cannot load {source.name} as {'a masked language model' if masked else 'an encoder'}: {reason} "
            "Choose a model such as FacebookAI/roberta-base."
        ) from None
    if any("pooler" not in name for name in report["missing_keys"]):
        raise InputError(
            f"{source.name} has no trained {'language-model head' if masked else 'encoder'}. Choose a masked "
            "language model such as FacebookAI/roberta-base, or replace the template with task.inputs."
        )
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise InputError(f"{source.name} has no usable tokenizer. Add its tokenizer.json to the folder.")
    if getattr(model, "pooler", None) is not None:
        model.pooler = None  # unused, and untrained in many checkpoints
    return tokenizer, model.eval()
