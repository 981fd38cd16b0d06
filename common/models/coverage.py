"""How much of some text a model's tokenizer cannot read."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import BertWordPieceTokenizer, Tokenizer

from fewfed.common.errors import InputError
from fewfed.common.models.source import Source, find_files, public_name

MOST_UNREADABLE = 0.3  # of the characters
MULTILINGUAL_MASKED = "FacebookAI/xlm-roberta-base"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SAMPLE = 500  # texts, evenly spaced
_CHARACTERS = 500  # of each
_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"  # a piece that borrows its first letter's place
_FILES = ["tokenizer.json", "vocab.txt"]


def unreadable_share(model: Source | str, texts: Sequence[str]) -> float:
    """Of the characters. Given a Hub name, it downloads only the tokenizer. With no tokenizer it is 0."""
    folder = model.folder if isinstance(model, Source) else find_files(model, None, _FILES)
    if not (tokenizer := _tokenizer(folder)):
        return 0.0
    sample = [texts[at][:_CHARACTERS] for at in range(0, len(texts), len(texts) // SAMPLE + 1)]
    unread = sum(_unreadable(tokenizer, text) for text in sample)
    return unread / max(1, sum(not character.isspace() for text in sample for character in text))


def refusal(model: str, share: float, *, prompted: bool) -> str:
    """What to say of a share above `MOST_UNREADABLE`."""
    other = MULTILINGUAL_MASKED if prompted else MULTILINGUAL_ENCODER
    return (
        f"{public_name(model)} cannot read {share:.0%} of the text, which is outside its vocabulary. "
        f'Choose a model that knows the script, such as "{other}".'
    )


@lru_cache(1)
def _tokenizer(folder: Path) -> Any:
    whole, vocabulary = (folder / name for name in _FILES)
    try:
        if not whole.is_file():
            return BertWordPieceTokenizer(str(vocabulary)) if vocabulary.is_file() else None
        tokenizer = Tokenizer.from_file(str(whole))
    except Exception:  # tokenizers raises no narrower kind
        raise InputError(f"The tokenizer of {folder.name} is damaged. Fetch or copy it again.") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _unreadable(tokenizer: Any, text: str) -> int:
    """Characters that become the unknown token, letters split into bytes, and words spelt letter by letter.

    English vocabularies hold the Cyrillic and Arabic letters, though hardly a word of those languages.
    """
    encoding = tokenizer.encode(text, add_special_tokens=False)
    unknown = {tokenizer.token_to_id(name) for name in ("[UNK]", "<unk>")}
    spans = (range(*span) for span in encoding.offsets)
    every = zip(encoding.ids, encoding.tokens, spans, strict=True)
    tokens = [(token, span) for token, piece, span in every if piece != _WORD_START]
    unread = {at for token, span in tokens if token in unknown for at in span}
    pieces = Counter(at for _, span in tokens for at in span)
    unread |= {at for at, count in pieces.items() if count > 1 and _is_letter(text[at])}
    alone = {span[0] for _, span in tokens if len(span) == 1 and _is_letter(text[span[0]])}
    alone = {at for at in alone if not unicodedata.name(text[at], "").startswith(("CJK", "HANGUL"))} | unread
    unread |= {at + step for at in alone if {at + 1, at + 2} <= alone for step in range(3)}
    return sum(not text[at].isspace() for at in unread)


def _is_letter(character: str) -> bool:
    """Beyond ASCII, and counting the marks that some scripts write their vowels with."""
    return not character.isascii() and unicodedata.category(character)[0] in "LM"
