"""How a model's inputs are prepared, and its outputs pooled. It needs nothing but Python."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Reading:
    """A saved model records it. The defaults are how those of format 1, which do not, were trained."""

    # Of text.
    max_length: int | None = None  # in tokens
    prefix: str = ""
    lowercase: bool = False
    paired: bool = False  # whether columns are joined by the tokenizer's template for pairs
    pooling: Literal["mean", "cls", "max", "lasttoken"] = "mean"
    dense: tuple[Literal["Identity", "Tanh", "ReLU", "GELU"], ...] = ()  # each layer's activation
    normalised: bool = False

    # Of images.
    resize: int | None = None  # the shorter side, before the middle is cut out; None: fit the thumbnail
    squeeze: bool = False  # whether both sides become `resize`
    resample: int = 3  # Pillow's filter
