import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from fewfed.common.models.tokens import varied, words_of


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


def test_a_quarter_of_the_words_that_could_fit_are_replaced():
    [(long, empty)] = varied([("old " * 3000, "")], 1, ["new"], 2000, np.random.default_rng(0))
    assert len(long.split()) == 2000 and long.count("new") == pytest.approx(500, abs=60) and not empty


def test_texts_are_drawn_by_their_length_and_empty_ones_too():
    drawn = varied([("a b c",), ("",)], 1000, [], 9, np.random.default_rng(0))
    assert set(drawn) == {("a b c",), ("",)} and drawn.count(("",)) == pytest.approx(250, abs=45)
