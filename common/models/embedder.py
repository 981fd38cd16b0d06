"""An encoder's features where there is no run to ask for them: before there are labels, or even classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fewfed.common.data.examples import Inputs
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.features import EXACT, Features, Outputs
from fewfed.common.progress import ProgressCallback
from fewfed.common.stats.spread import exact_sums, input_scale, pooled, spread_sums

SCALING_ROWS = 1024
_AT_ONCE = 256


@dataclass(frozen=True)
class Embedder:
    encoder: Encoder
    cache: FeatureCache | None = None
    precision: str = "auto"

    def outputs(self, examples: Sequence[Inputs], bar: ProgressCallback | None = None) -> list[Outputs]:
        features = Features(self.encoder, examples, self.precision, self.cache, bar, shared_cache=True)
        return list(features.outputs(cache_outputs=self.cache is not None))

    def rows(self, examples: Sequence[Inputs], bar: ProgressCallback | None = None) -> np.ndarray:
        """[examples, width]"""
        blocks = (block.features for block in self.outputs(examples, bar))
        return np.concatenate([np.empty((0, self.encoder.feature_width), np.float32), *blocks])

    def names(self, phrases: Sequence[str]) -> np.ndarray:
        """Of classes' names, which stand in the first column."""
        rest = ("",) * (len(self.encoder.task.columns) - 1)
        return Embedder(self.encoder, precision=EXACT).rows([(phrase, *rest) for phrase in phrases])

    def names_if_used(self, phrases: Sequence[str]) -> np.ndarray:
        """Empty if a run would not go by them."""
        task = self.encoder.task
        return self.names(phrases if task.names and not task.prompted else [])

    def scale_to(self, examples: Sequence[Inputs]) -> None:
        """For fixed features of numbers: what a run's first two rounds would set."""
        encoder = self.encoder
        parts = [examples[at : at + _AT_ONCE] for at in range(0, len(examples), _AT_ONCE)]
        for name, logs in {"input_logs": True, "input_scale": False}.items():
            total = pooled([spread_sums(encoder.unscaled(part, logs=logs)) for part in parts])
            encoder.load(encoder.loaded() | {name: input_scale(*exact_sums(total))})
