"""The word, character and byte tokenizers."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmppl
from lmppl.data.documents import Document, TextSegment
from lmppl.data.writing_systems import is_unsegmented_text
from lmppl.tokenization.basic import ByteTokenizer, CharacterTokenizer, WordTokenizer

texts = st.lists(st.text("ab é猫😀\n\t\u00a0\u2028.", max_size=30), min_size=1, max_size=5)


def score_tokens(text, tokenizer="word", train=("a b c",), **settings):
    result = lmppl.evaluate("uniform", [text], train=train, tokenizer=tokenizer, per="token", **settings)
    return [row["token"] for row in result.rows]


def encode_documents(tokenizer, documents):
    """Return the `(id, end_offset)` pairs of each document."""
    result = tokenizer.encode([TextSegment(Document(text), text) for text in documents])
    pairs = zip(result.ids.tolist(), result.ends.tolist(), strict=True)
    return [[next(pairs) for _ in range(count)] for count in result.counts]


@given(texts)
def test_word_tokens_match_a_reference_loop(documents):
    tokenizer = WordTokenizer(lambda: ["a", "é", "ab"])
    for text, tokens in zip(documents, encode_documents(tokenizer, documents), strict=True):
        expected, word = [], ""
        terminated_text = text + "\n" * bool(text.split("\n")[-1].strip(" \t"))
        for offset, character in enumerate(terminated_text):
            if character not in " \t\n":
                word += character
                continue
            expected += [(word if word in ("a", "é", "ab") else "<unk>", offset)] * bool(word)
            expected += [("</s>", min(offset + 1, len(text)))] * (character == "\n")
            word = ""
        assert [(tokenizer.id_to_token(token), end) for token, end in tokens] == expected


@given(texts)
def test_character_and_byte_offsets_are_character_ends(documents):
    characters = encode_documents(CharacterTokenizer(lambda: ["猫"]), documents)
    for text, by_character, by_byte in zip(
        documents, characters, encode_documents(ByteTokenizer(), documents), strict=True
    ):
        assert by_character == [({"\n": 1, "猫": 2}.get(c, 0), end) for end, c in enumerate(text, 1)]
        assert by_byte == [(byte, end) for end, c in enumerate(text, 1) for byte in c.encode()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a b", "a b </s>"),
        ("a b\n", "a b </s>"),
        ("a\n\nb \n  ", "a </s> </s> b </s>"),
        ("a <unk> z", "a <unk> <unk> </s>"),
        ("<s> a b </s>\n<s> c </s>", "a b </s> c </s>"),
        ("a <s> b </s> c", "a <unk> b <unk> c </s>"),
        ("a\u00a0b c", "<unk> c </s>"),
    ],
)
def test_a_line_is_a_sentence(text, expected):
    assert score_tokens(text) == score_tokens(text, eos=True) == expected.split()


def test_eos_of_characters_and_bytes_is_a_newline():
    assert score_tokens("aé", "char", eos=True) == ["a", "<unk>", "\n"]
    assert score_tokens("aé", "byte", train=None, eos=True) == ["a", "<0xC3>", "<0xA9>", "\n"]


@pytest.mark.parametrize("tokenizer", ["char", "byte"])
def test_characters_need_no_word_boundary_to_be_streamed(tokenizer, monkeypatch):
    monkeypatch.setattr("lmppl.tokenization.segmentation.MAX_UNSPLIT_CHARS", 1 << 15)
    genome = ["ACGT" * 25_000]
    result = lmppl.evaluate("ngram:2", genome, train=genome, tokenizer=tokenizer, smoothing="mle")
    assert result.tokens == 100_000
    assert result.log_likelihood == pytest.approx(24_999 * math.log(24_999 / 25_000))


def test_the_fingerprint_depends_on_the_set_of_words():
    first, same, other = (WordTokenizer(words.split).fingerprint for words in ("a b c", "c a b", "a b d"))
    assert first == same != other
    assert first != CharacterTokenizer("a b c".split).fingerprint


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("今天天气很好，我们去公园散步。\n他在2020年买了一台 iPhone 手机。", True),
        ("今天 天气 很 好 ， 我们 去 公园 散步 。", False),
        ("今日はとても良い天気ですね。", True),
        ("วันนี้อากาศดีมากเราจะไปเดินเล่น", True),
        ("วันนี้ อากาศ ดี มาก", False),
        ("오늘은 날씨가 아주 좋습니다", False),
        ("The sign over the door of the old shop on the corner read 天下第一家老字号.", False),
        ("Donaudampfschifffahrtsgesellschaftskapitän", False),
        ("", False),
    ],
)
def test_unsegmented_text_is_detected(text, expected):
    assert is_unsegmented_text(text) == expected
