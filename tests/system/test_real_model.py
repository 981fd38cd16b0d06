"""Prompts and traffic on roberta-base, which is downloaded."""

import numpy as np
import pytest
import torch
import transformers
from helpers import classifier_of
from hypothesis import given
from hypothesis import strategies as st

from fewfed.common.errors import InputError
from fewfed.common.models.features import EXACT, Features
from fewfed.common.models.source import find_model
from fewfed.common.models.tokens import TextEncoder
from fewfed.common.portable.reading import Reading
from fewfed.common.recipe.schema import Task

pytestmark = pytest.mark.system
MODEL = "FacebookAI/roberta-base"


@pytest.fixture(scope="module")
def tokenizers():
    """One for us to take over, and a stock one."""
    return [transformers.AutoTokenizer.from_pretrained(find_model(MODEL).folder) for _ in range(2)]


@pytest.fixture(scope="module")
def encoder(tokenizers):
    def encoder(template, labels=None, max_length=32):
        return TextEncoder(
            tokenizers[0],
            Task(template=template, labels=labels or {}, max_length=max_length),
            512,
            Reading(),
            1,
        )

    return encoder


@pytest.mark.parametrize("template", ["{mask} News: {a} {b}", '"{a}" ? {mask}, "{b}"', "{a} ({mask}) {b}"])
def test_tokens_are_those_of_the_filled_template(encoder, tokenizers, template):
    filled = template.format(mask="<mask>", a="Oil climbs.", b="Prices rose 3% in Zürich")
    assert (
        encoder(template).encode(("Oil climbs.", "Prices rose 3% in Zürich")).ids
        == tokenizers[1](filled).input_ids
    )


@pytest.mark.parametrize(
    ("template", "token"), [("{mask}: {a}", "Sports"), ("{a} {mask}", "ĠSports"), ("{a} ({mask})", "Sports")]
)
def test_words_are_encoded_as_they_stand_at_the_mask(encoder, tokenizers, template, token):
    ids = encoder(template, {"s": "Sports"}).verbalizer().token_ids
    assert tokenizers[1].convert_ids_to_tokens(ids) == [token]


def test_labels_of_several_tokens_and_words(encoder, tokenizers):
    verbalizer = encoder("{a} {mask}", {"+": "very good", "-": ["very bad", "awful"]}).verbalizer()
    tokens = tokenizers[1].convert_ids_to_tokens(verbalizer.token_ids)
    good, bad = (
        {token: share for token, share in zip(tokens, row, strict=True) if share} for row in verbalizer.shares
    )
    assert good == {"Ġvery": 0.5, "Ġgood": 0.5}
    assert bad == {"Ġvery": 0.25, "Ġbad": 0.25, "Ġawful": 0.5}


def test_classes_that_cannot_differ_are_refused_by_name(encoder):
    with pytest.raises(InputError, match="'x' and 'y'"):
        encoder("{a} {mask}", {"x": "good news", "y": "news good"}).verbalizer()


@given(
    st.lists(st.sampled_from(["<mask>", "</s>", "<pad>", "{x}", "word " * 5000, " ", "🙂", "\n"]), max_size=4)
)
def test_any_text_gives_one_mask_and_the_whole_template(encoder, tokenizers, parts):
    text = "".join(parts).strip()
    tokens = encoder("Say: {a} It was {mask}. {b} The end").encode((text, text))
    assert len(tokens.ids) <= 32
    specials = [token for token in tokens.ids if token in tokenizers[1].all_special_ids]
    assert specials == [0, tokenizers[1].mask_token_id, 2]
    assert tokenizers[1].decode(tokens.ids[tokens.mask_at - 2 : tokens.mask_at + 2]) == " It was<mask>."
    assert tokenizers[1].decode(tokens.ids[-3:]) == " The end</s>"


def test_the_longest_column_is_cut(encoder, tokenizers):
    ids = encoder("{a} {mask} {b}", max_length=10).encode(("one two three four five six seven", "a b")).ids
    assert tokenizers[1].decode(ids) == "<s>one two three four five<mask> a b</s>"


def test_a_template_that_leaves_no_room_is_refused(encoder):
    with pytest.raises(InputError, match="no room"):
        encoder("word " * 40 + "{a} {mask}")


def test_the_fast_path_matches_the_real_model(tokenizers):
    labels = {"bad": "terrible", "good": "great"}
    classifier = classifier_of(MODEL, {"layers": 4}, template="{text} It was {mask}.", labels=labels)
    texts = ["A dull, overlong mess.", "I have rarely laughed so much at a film about tax law."]
    batch = tokenizers[1]([f"{text} It was <mask>." for text in texts], padding=True, return_tensors="pt")
    words = tokenizers[1].convert_tokens_to_ids(["Ġterrible", "Ġgreat"])
    with torch.no_grad():
        stock = classifier.model(**batch.to(classifier.device)).logits[
            batch.input_ids == tokenizers[1].mask_token_id
        ]
    for precision, bound in [(EXACT, 1e-4), ("fp32", 1e-2)]:
        [block] = Features(classifier, [(text,) for text in texts], precision).outputs()
        np.testing.assert_allclose(block.logits, stock[:, words].cpu(), atol=bound, rtol=0)


def test_every_layers_biases_fit_half_a_megabyte():
    assert 400_000 < classifier_of(MODEL, {"rule": "bias"}).weights().nbytes < 490_000
