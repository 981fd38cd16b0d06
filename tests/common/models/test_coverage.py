import pytest
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer

from fewfed.common.models.coverage import MOST_UNREADABLE, MULTILINGUAL_ENCODER, unreadable_share

ENGLISH = ["the pump is very loud today 😂", "we met at the café, and it was good 👍🎉"]
FOREIGN = [
    "ปั๊มน้ำมีเสียงดังมากในวันนี้ กรุณาส่งช่างมาตรวจสอบ",
    "今天水泵的声音很响，请派人来检查。",  # noqa: RUF001
    "Сегодня насос очень шумит, пришлите мастера.",
    "المضخة صاخبة جدا اليوم، يرجى إرسال فني",
]


@pytest.mark.parametrize("kind", [BertWordPieceTokenizer, ByteLevelBPETokenizer])
def test_an_english_vocabulary_cannot_read_other_scripts_even_with_their_letters(tmp_path, kind):
    tokenizer = kind()
    letters = {"initial_alphabet": list(FOREIGN[2])} if kind is BertWordPieceTokenizer else {}
    singly = [f"x{letter}" for letter in set(FOREIGN[2].lower())] if letters else []
    plain = [text.encode("ascii", "ignore").decode() for text in ENGLISH]
    tokenizer.train_from_iterator([*plain, *plain, *singly], show_progress=False, **letters)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert unreadable_share(str(tmp_path), ENGLISH) < MOST_UNREADABLE / 2
    assert min(unreadable_share(str(tmp_path), [text]) for text in FOREIGN) > 2 * MOST_UNREADABLE


@pytest.mark.system
def test_the_recommended_encoder_reads_them_all():
    assert max(unreadable_share(MULTILINGUAL_ENCODER, [text]) for text in ENGLISH + FOREIGN) < MOST_UNREADABLE
