"""What a task makes of a vocabulary: its checks, its label words, and texts with words replaced."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fewfed.common.data.examples import Inputs
from fewfed.common.errors import InputError
from fewfed.common.portable.filling import Filler
from fewfed.common.portable.reading import Reading
from fewfed.common.recipe.schema import Task

_REPLACED = 0.25  # of a variant's words


class Verbalizer(NamedTuple):
    """Class logits are `token_logits @ shares.T`: a mean over words of the mean over their tokens."""

    token_ids: list[int]
    shares: np.ndarray  # [classes, tokens]


class TextEncoder(Filler):
    def __init__(
        self, tokenizer: Any, task: Task, most_positions: int, reading: Reading, token_types: int
    ) -> None:
        template = task.template if task.prompted else None
        length = min(task.max_length, most_positions, reading.max_length or most_positions)
        super().__init__(tokenizer, template, task.columns, length, reading, token_types)
        self._task, self._unknown_id = task, tokenizer.unk_token_id
        if self._template and self._mask_id is None:
            raise InputError(
                "This model has no mask token. Choose a masked language model, or use no template."
            )
        if (bare := len(self.encode(("",) * len(self._columns)).ids)) + len(self._columns) > self.max_length:
            raise InputError(
                f"The template takes {bare} of the {self.max_length} tokens allowed, which leaves no room "
                "for the text. Shorten it, or raise task.max_length."
            )

    @cached_property
    def words(self) -> list[str]:
        return words_of(self._backend)

    def verbalizer(self) -> Verbalizer:
        """Each word is encoded as it would stand at the mask: after a space only if the mask is."""
        space = " " if self._template and self._template.space_before_mask else ""
        by_class: dict[str, dict[int, float]] = {}
        for name, words in self._task.labels.items():
            shares: dict[int, float] = {}
            for word in words:
                ids = self._backend.encode(space + word.strip(), add_special_tokens=False).ids
                if not word.strip() or not ids or self._unknown_id in ids:
                    raise InputError(
                        f"The label word {word!r} of class {name!r} is not in the model's vocabulary. "
                        "Choose another in [task.labels]."
                    )
                for token in ids:
                    shares[token] = shares.get(token, 0) + 1 / (len(ids) * len(words))
            rounded = {token: round(share, 9) for token, share in shares.items()}
            if twin := next((other for other, theirs in by_class.items() if theirs == rounded), None):
                raise InputError(
                    f"The classes {twin!r} and {name!r} have label words with the same tokens, so the model "
                    "cannot tell them apart. Give one another word in [task.labels]."
                )
            by_class[name] = rounded
        token_ids = sorted({token for shares in by_class.values() for token in shares})
        matrix = [[shares.get(token, 0) for token in token_ids] for shares in by_class.values()]
        return Verbalizer(token_ids, np.array(matrix, np.float32))


def words_of(backend: Any) -> list[str]:
    """A tokenizer's whole words with no capitals. Only a word's start is decoded with a space before it."""
    doubled = backend.decode_batch([[token, token] for token in range(backend.get_vocab_size())])
    pairs = (text.split() for text in doubled)
    return [pair[1] for pair in pairs if len(pair) == 2 and pair[1].isalpha() and pair[1] == pair[1].lower()]


def varied(
    examples: Sequence[Inputs], count: int, words: Sequence[str], most_words: int, random: np.random.Generator
) -> list[Inputs]:
    """They show what a teacher knows of words not seen. Long texts, which teach more, are drawn more."""

    def chosen(word: str) -> str:
        return words[int(random.integers(len(words)))] if words and random.random() < _REPLACED else word

    texts = [[cell.split()[:most_words] for cell in inputs] for inputs in examples]
    lengths = np.array([sum(map(len, cells)) for cells in texts]).clip(1, most_words)
    drawn = random.choice(len(texts), count, p=lengths / lengths.sum())
    return [tuple(" ".join(map(chosen, cell)) for cell in texts[at]) for at in drawn]
