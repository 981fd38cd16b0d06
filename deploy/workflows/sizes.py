"""The text models that `init --size` stands for, and what they would cost a device."""

from collections.abc import Sequence
from dataclasses import dataclass

from fewfed.common.boards import BOARDS
from fewfed.common.models.coverage import MULTILINGUAL_ENCODER
from fewfed.common.recipe.reading import BASE_MODEL, LIGHT_MODEL
from fewfed.common.recipe.schema import Task

SIZES = ("small", "best")
_MASKED = "FacebookAI/roberta-base"
_MULTILINGUAL_BASE = "sentence-transformers/paraphrase-multilingual-mpnet-base-v2"
# Each one's width, and the bytes of its graph. All have twelve layers.
_SHAPES = {
    LIGHT_MODEL: (384, 34e6),
    BASE_MODEL: (768, 111e6),
    _MASKED: (768, 131e6),
    MULTILINGUAL_ENCODER: (384, 119e6),
    _MULTILINGUAL_BASE: (768, 280e6),
}
_LAYERS = 12
_BYTES_A_TOKEN, _FRAME_TOKENS = 4.3, 6


@dataclass(frozen=True)
class Cost:
    """Of one pass over some texts on a Pi 4, which is nearly all of a run."""

    size: str
    models: list[str]
    time_s: float
    energy_j: float
    model_bytes: float


def models_of(size: str, *, multilingual: bool, prompted: bool) -> list[str]:
    """A prompt would have to be in the text's language, so only English gets one."""
    if size == "small":
        return [MULTILINGUAL_ENCODER if multilingual else LIGHT_MODEL]
    return [_MULTILINGUAL_BASE] if multilingual else [BASE_MODEL, *[_MASKED] * prompted]


def cost_of(size: str, models: list[str], texts: Sequence[str]) -> Cost:
    """From the models' shapes and the texts' lengths, so that nothing need be downloaded."""
    most = Task().max_length
    lengths = [min(len(text.encode()) / _BYTES_A_TOKEN + _FRAME_TOKENS, most) for text in texts]
    tokens, pairs = sum(lengths), sum(length**2 for length in lengths)
    widths, sizes = zip(*map(_SHAPES.__getitem__, models), strict=True)
    flops = sum(_LAYERS * (24 * width**2 * tokens + 4 * width * pairs) for width in widths)
    return Cost(size, models, BOARDS["pi4"].time_s(flops), BOARDS["pi4"].energy_j(flops), sum(sizes))
