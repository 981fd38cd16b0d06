"""How much memory a worker needs for a text model."""

from typing import Any

from fewfed.common.backends.torch.text.classifier import TextClassifier
from fewfed.common.models.features import MOST_TOKEN_LAYERS, SCORING_TOKENS

_RUNTIME_BYTES = 430e6  # Python, torch, transformers and a tokenizer
_COPIES_OF_TRAINED = 9  # gradients, AdamW's two moments, and the messages in and out
_MARGIN = 1.05


def worker_bytes(classifier: TextClassifier, batch: int) -> int:
    """An upper estimate, for the longest texts."""
    config: Any = classifier.model.config
    weights = sum(tensor.nbytes for tensor in classifier.parameters())
    trained = sum(tensor.nbytes for tensor in classifier.trainable.values())
    length, depth = classifier.text.max_length, classifier.tuned_depth
    token_layers = max(length * depth, min(MOST_TOKEN_LAYERS, batch * length * depth))
    training = 4 * token_layers * (16 * config.hidden_size + 3 * config.num_attention_heads * length)
    scoring = 4 * SCORING_TOKENS * (14 * config.hidden_size + (0 if classifier.fast else config.vocab_size))
    return round(_MARGIN * (_RUNTIME_BYTES + weights + _COPIES_OF_TRAINED * trained + max(training, scoring)))
