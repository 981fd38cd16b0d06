"""From a row's cells to token ids, and from label words to rows of the vocabulary."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from fewfed.common.data.examples import Inputs
from fewfed.common.errors import InputError
from fewfed.common.recipe.schema import Task
from fewfed.common.text.template import Piece, Template

_CHARACTERS_PER_TOKEN = 40  # text beyond this could never fit, so it is not tokenised

Owned = list[tuple[int, int | None]]  # each token, and which slot of the template it came from


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    mask_at: int | None

    @property
    def length(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Verbalizer:
    """Class logits are `token_logits @ shares.T`: a mean over words of the mean over their tokens."""

    token_ids: list[int]
    shares: np.ndarray  # [classes, tokens]


class TextEncoder:
    def __init__(self, tokenizer: Any, task: Task, most_positions: int) -> None:
        self._task = task
        self._mask_id, self._unknown_id = tokenizer.mask_token_id, tokenizer.unk_token_id
        self._separator_id = tokenizer.sep_token_id
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        framed = self._backend.encode("a")
        plain = [at for at, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        self._start, self._end = framed.ids[: plain[0]], framed.ids[plain[-1] + 1 :]
        self._backend.encode_special_tokens = True  # "<mask>" in a user's text is only text
        self._template = Template.parse(task.template or "") if task.prompted else None
        self._columns = task.columns
        self.max_length = min(task.max_length, most_positions)
        if self._template and self._mask_id is None:
            raise InputError(
                "This model has no mask token. Choose a masked language model, or use no template."
            )
        if (bare := len(self.encode(("",) * len(self._columns)).ids)) + len(self._columns) > self.max_length:
            raise InputError(
                f"The template takes {bare} of the {self.max_length} tokens allowed, which leaves no room "
                "for the text. Shorten it, or raise task.max_length."
            )

    def encode(self, inputs: Inputs) -> Tokens:
        limit = self.max_length * _CHARACTERS_PER_TOKEN
        cells = {column: cell[:limit] for column, cell in zip(self._columns, inputs, strict=True)}
        if self._template:
            before = self._fill(self._template.before, cells, first_slot=0)
            after = self._fill(self._template.after, cells, first_slot=len(self._template.before))
            parts = [before, after]
        else:
            parts = [
                self._fill([Piece("", column)], cells, slot) for slot, column in enumerate(self._columns)
            ]
        room = self.max_length - len(self._start) - len(self._end) - (len(parts) - 1)
        first, *rest = _truncate(parts, room)
        ids = self._start + first
        mask_at = len(ids) if self._template else None
        for part in rest:
            ids += [self._mask_id if self._template else self._separator_id, *part]
        return Tokens(ids + self._end, mask_at)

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

    def _fill(self, pieces: Sequence[Piece], cells: dict[str, str], first_slot: int) -> Owned:
        text = ""
        edges: list[int] = []  # where each cell starts and ends in `text`
        for piece in pieces:
            cell = cells[piece.column] if piece.column else ""
            text += piece.literal + cell
            edges += [len(text) - len(cell), len(text)]
        encoding = self._backend.encode(text.rstrip(" "), add_special_tokens=False)
        owned: Owned = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            edge = bisect_right(edges, max(start, end - 1))
            owned.append((token, first_slot + edge // 2 if edge % 2 else None))
        return owned


def _truncate(parts: list[Owned], room: int) -> list[list[int]]:
    """Drop tokens from the end of whichever cell is longest, until all fit."""
    kept = Counter(slot for part in parts for _, slot in part if slot is not None)
    for _ in range(min(sum(map(len, parts)) - room, kept.total())):
        kept[max(kept, key=kept.__getitem__)] -= 1
    shortened: list[list[int]] = []
    for part in parts:
        shortened.append([])
        for token, slot in part:
            if slot is not None:
                kept[slot] -= 1
            if slot is None or kept[slot] >= 0:
                shortened[-1].append(token)
    return shortened
