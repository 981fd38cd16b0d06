"""A prompt's text, split at its mask."""

import string
from dataclasses import dataclass

MASK = "mask"


@dataclass(frozen=True)
class Piece:
    """Literal text, then the column that follows it, if any."""

    literal: str
    column: str | None


@dataclass(frozen=True)
class Template:
    before: tuple[Piece, ...]
    after: tuple[Piece, ...]

    @classmethod
    def parse(cls, text: str) -> "Template":
        try:
            fields = list(string.Formatter().parse(text))
        except ValueError:
            remedy = "write a literal one twice: {{"
            raise ValueError(f"the template {text!r} has an unmatched brace; {remedy}") from None
        if any(name == "" or spec or conversion for _, name, spec, conversion in fields):
            raise ValueError(f"in the template {text!r}, put only a column's name or mask between braces")
        pieces = [Piece(literal, name and name.strip()) for literal, name, _, _ in fields]
        masks = [at for at, piece in enumerate(pieces) if (piece.column or "").casefold() == MASK]
        if len(masks) != 1:
            raise ValueError(
                f"the template {text!r} has {len(masks) or 'no'} {{mask}}; write it exactly once, "
                'where the label word belongs, as in "{text} It is about {mask}."'
            )
        at = masks[0]
        template = cls((*pieces[:at], Piece(pieces[at].literal, None)), tuple(pieces[at + 1 :]))
        if not template.columns:
            raise ValueError(f"the template {text!r} reads no column; add one, such as {{text}}")
        return template

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(piece.column for piece in self.before + self.after if piece.column))

    @property
    def space_before_mask(self) -> bool:
        return self.before[-1].literal.endswith(" ")
