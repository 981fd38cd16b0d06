"""Texts with words replaced at random. A teacher's answers on them show what it knows of words not seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fewfed.common.data.examples import Inputs

_REPLACED = 0.25


def words_of(backend: Any) -> list[str]:
    """A tokenizer's whole words with no capitals. Only a word's start is decoded with a space before it."""
    doubled = backend.decode_batch([[token, token] for token in range(backend.get_vocab_size())])
    pairs = (text.split() for text in doubled)
    return [pair[1] for pair in pairs if len(pair) == 2 and pair[1].isalpha() and pair[1] == pair[1].lower()]


def varied(
    examples: Sequence[Inputs], count: int, words: Sequence[str], most_words: int, random: np.random.Generator
) -> list[Inputs]:
    """Long texts are drawn more often, since a shallow model has more to learn from them."""

    def chosen(word: str) -> str:
        return words[int(random.integers(len(words)))] if words and random.random() < _REPLACED else word

    texts = [[cell.split()[:most_words] for cell in inputs] for inputs in examples]
    lengths = np.array([sum(map(len, cells)) for cells in texts]).clip(1, most_words)
    drawn = random.choice(len(texts), count, p=lengths / lengths.sum())
    return [tuple(" ".join(map(chosen, cell)) for cell in texts[at]) for at in drawn]
