"""The least that a back end must give: a bag of words, in numpy."""

import zlib
from dataclasses import replace

import numpy as np

from fewfed.common.models.encoder import Encoder
from fewfed.common.models.source import find_model

BACKEND = "word-counts"


class WordCounts(Encoder):
    feature_width = 128

    def __init__(self, source, task, tune, seed=0):
        super().__init__(source, task, tune)

    def embed(self, rows, precision):
        features = np.zeros((len(rows), self.feature_width))
        for counts, cells in zip(features, rows, strict=True):
            for word in " ".join(cells).split():
                counts[zlib.crc32(word.encode()) % len(counts)] += 1
                self.work.flops += 1
        return features, None


def on_word_counts(name, revision=None, backend=BACKEND):
    return replace(find_model(name, revision), backend=backend)
