"""From a row's cells to token ids."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .reading import Reading
from .template import Piece, Template

_CHARACTERS_PER_TOKEN = 40  # text beyond this could never fit, so it is not tokenised

Owned = list[tuple[int, int | None]]  # each token, and which slot of the template it came from


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    mask_at: int | None
    second_at: int | None = None  # where the second of a pair starts, if the model has a token type for it

    @property
    def length(self) -> int:
        return len(self.ids)

    @property
    def types(self) -> list[int]:
        first = self.length if self.second_at is None else self.second_at
        return [0] * first + [1] * (self.length - first)


class Filler:
    """Puts cells into a template or, with none, side by side."""

    def __init__(
        self,
        tokenizer: Any,
        template: str | None,
        columns: Sequence[str],
        max_length: int,
        reading: Reading,
        token_types: int,
    ) -> None:
        """`tokenizer` needs only these three attributes. `token_types` is how many the model knows."""
        self._mask_id, self._joint = tokenizer.mask_token_id, [tokenizer.sep_token_id]
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        framed = self._backend.encode("a")
        plain = [at for at, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        self._start, self._end = framed.ids[: plain[0]], framed.ids[plain[-1] + 1 :]
        self._second: int | None = None  # how far into the first joint the second token type starts
        if template:
            self._joint = [self._mask_id]
        elif reading.paired:
            self._follow_pairs(token_types)
        self._backend.encode_special_tokens = True  # "<mask>" in a user's text is only text
        self._template = Template.parse(template) if template else None
        self._columns, self.max_length = columns, max_length
        self._prefix, self._lowercase = reading.prefix, reading.lowercase

    def encode(self, inputs: Sequence[str]) -> Tokens:
        limit = self.max_length * _CHARACTERS_PER_TOKEN
        cells = {column: cell[:limit] for column, cell in zip(self._columns, inputs, strict=True)}
        if self._lowercase:
            cells = {column: cell.lower() for column, cell in cells.items()}
        if self._template:
            before, after = self._template.before, self._template.after
            parts = [self._fill(before, cells, 0), self._fill(after, cells, len(before))]
        else:
            pieces = [Piece("" if at else self._prefix, column) for at, column in enumerate(self._columns)]
            parts = [self._fill([piece], cells, slot) for slot, piece in enumerate(pieces)]
        room = self.max_length - len(self._start) - len(self._end) - len(self._joint) * (len(parts) - 1)
        first, *rest = _truncate(parts, room)
        ids = self._start + first
        mask_at = len(ids) if self._template else None
        second_at = len(ids) + self._second if rest and self._second is not None else None
        for part in rest:
            ids += [*self._joint, *part]
        return Tokens(ids + self._end, mask_at, second_at)

    def _follow_pairs(self, token_types: int) -> None:
        """A tokenizer with no template for pairs puts nothing between them, so its separator stays."""
        pair = self._backend.encode("a", "a")
        start, end = len(pair.ids) - pair.sequence_ids[::-1].index(0), pair.sequence_ids.index(1)
        self._joint = pair.ids[start:end] or [token for token in self._joint if token is not None]
        if token_types > 1 and start < end and 1 in pair.type_ids:
            self._second = pair.type_ids.index(1) - start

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
