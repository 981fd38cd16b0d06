import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from fewfed.common.text.variants import varied, words_of


@pytest.mark.parametrize(
    ("decoder", "tokens"),
    [
        (decoders.ByteLevel(), ["Ġgood", "ness", "ĠParis", "Ġ12", "Ġ", "Ġbad"]),
        (decoders.WordPiece(), ["good", "##ness", "Paris", "12", "[MASK]", "bad"]),
        (decoders.Metaspace(), ["▁good", "ness", "▁Paris", "▁12", "▁", "▁bad"]),
    ],
)
def test_only_whole_words_with_no_capitals_are_drawn(decoder, tokens):
    tokenizer = Tokenizer(models.WordLevel({token: at for at, token in enumerate(tokens)}))
    tokenizer.decoder = decoder
    assert words_of(tokenizer) == ["good", "bad"]


def test_a_quarter_of_each_cell_is_replaced():
    random = np.random.default_rng(0)
    long, empty = varied(("old " * 2000, ""), ["new"], random)
    assert len(long.split()) == 2000 and long.count("new") == pytest.approx(500, abs=60) and not empty
    assert varied(("a b c d e f g h",), [], random) == ("a b c d e f g h",)
