"""Segmentation preserves token ids, and a tokenizer's saved options do not affect the score."""

import math
import pickle
import random
import re
from functools import cache, partial
from unittest import mock

import pytest
import tiny
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import lmppl
from lmppl.data.documents import Document, TextSegment
from lmppl.tokenization import huggingface, segmentation, word_cache
from lmppl.tokenization.huggingface import HuggingFaceTokenizer

NAMES = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "EleutherAI/pythia-14m",
    "google-t5/t5-small",
    "distilbert/distilbert-base-uncased",
]
PIECES = [
    " the",
    " river",
    "word",
    "'s",
    " ",
    "   ",
    "\n",
    "\n\n",
    " \n",
    "\t",
    "1234567",
    "。",
    "，",
    "中文没有空格",
]
PIECES += [
    "e\u0301",
    "हिन्दी",
    "👩‍👩‍👧",
    "<|endoftext|>",
    "</s>",
    "[SEP]",
    "...",
    "a" * 70,
    "=" * 90,
    "\u00a0",
]


@cache
def load_tokenizer(name):
    if name != "sentencepiece-bpe":
        return transformers.AutoTokenizer.from_pretrained(name)
    # As in Llama 2: no pre-tokenizer, and a space put before every text.
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, special_tokens=["<unk>", "</s>"], show_progress=False
    )
    backend.train_from_iterator([*tiny.SENTENCES, *PIECES, "".join(PIECES)], trainer)
    return transformers.TokenizersBackend(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")


@cache
def create_spy(name):
    return tiny.Spy(load_tokenizer(name))


def score_token_ids(scorer, text, **settings):
    return [row["token_id"] for row in lmppl.evaluate(scorer, [text], per="token", **settings).rows]


def tokenize_in_segments(name, texts, segment_chars):
    """Return the ids that are scored for each text, if a segment has about `segment_chars` characters."""
    scorer, ids = create_spy(name), [[] for _ in texts]
    with (
        mock.patch.object(segmentation, "SEGMENT_CHARS", segment_chars),
        mock.patch.object(scorer, "score", wraps=scorer.score) as score,
    ):
        lmppl.evaluate(scorer, texts)
    for (chunk,), _ in score.call_args_list:
        targets = chunk.tokens[chunk.target_indices]
        for document, token_id in zip(targets.document.tolist(), targets.id.tolist(), strict=True):
            ids[chunk.first_document + document].append(token_id)
    return ids


@pytest.mark.parametrize("name", [*NAMES, "sentencepiece-bpe"])
def test_segmentation_preserves_token_ids(name):
    rng = random.Random(0)
    texts = ["A" + "".join(rng.choices(PIECES, k=rng.randint(60, 200))) for _ in range(60)]
    expected = load_tokenizer(name)(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
    assert tokenize_in_segments(name, texts, 130) == expected.input_ids


@pytest.mark.parametrize("name", [*NAMES, "sentencepiece-bpe"])
def test_segmentation_preserves_token_ids_of_real_text(corpora, name):
    file_names = ("zh_gsdsimp_dev.txt", "hi_pud.txt", "tinyshakespeare.txt")
    texts = [(corpora / "text" / file_name).read_text("utf-8")[:40_000] for file_name in file_names]
    expected = load_tokenizer(name)(texts, add_special_tokens=False, verbose=False)
    assert tokenize_in_segments(name, texts, 500) == expected.input_ids


def test_text_without_a_word_boundary_is_rejected():
    with pytest.raises(lmppl.InputError, match="4,194,304 characters with no word boundary"):
        lmppl.evaluate(tiny.Spy(), ["acgt" * 1_200_000])


@pytest.mark.parametrize("name", [*NAMES, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_loading_without_transformers_gives_the_same_ids(name):
    standalone, wrapped = HuggingFaceTokenizer.load(name), create_spy(name).tokenizer
    assert (standalone.start, standalone.eos_id, standalone.unk_id) == (
        wrapped.start,
        wrapped.eos_id,
        wrapped.unk_id,
    )
    assert score_token_ids(tiny.Spy(standalone), tiny.TEST) == score_token_ids(create_spy(name), tiny.TEST)


def test_end_of_text_is_the_fallback_eos_only_for_baselines(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<|endoftext|>": 1}, unk_token="a"))
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(path := str(tmp_path / "tokenizer.json"))
    standalone = HuggingFaceTokenizer.load(path)
    wrapped = tiny.Spy(transformers.TokenizersBackend(tokenizer_object=backend)).tokenizer
    assert (standalone.start, standalone.eos_id) == (1, 1)
    assert (wrapped.start, wrapped.eos_id) == (1, None)


def test_a_tokenizer_config_that_is_not_an_object_is_rejected(saved, tmp_path):
    tiny.create_tokenizer().save_pretrained(tmp_path)
    saved("tokenizer_config.json", "[]")
    with pytest.raises(lmppl.InputError, match=r"tokenizer_config\.json must be a JSON object, not \[\]"):
        HuggingFaceTokenizer.load(str(tmp_path))


def test_fine_tuned_model_uses_the_bos_of_its_base():
    tokenizer = create_spy("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer
    assert tokenizer.id_to_token(tokenizer.start) == "<|endoftext|>"


def test_bos_is_not_duplicated():
    scorer = tiny.Spy(tiny.create_tokenizer("<s> $A", bos_token="<s>"))
    score_token_ids(scorer, "The river")
    score_token_ids(scorer, "<s>The river", special_tokens=True)
    assert scorer.seen[0] == scorer.seen[1]
    assert scorer.seen[0][0].count(1) == 1 == scorer.seen[0][0][0]


def test_literal_special_token_is_plain_text_by_default():
    assert 0 not in score_token_ids(tiny.Spy(), "a<|endoftext|>b")
    assert 0 in score_token_ids(tiny.Spy(), "a<|endoftext|>b", special_tokens=True)


def test_first_token_is_context_without_bos():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    scorer = tiny.Spy(transformers.TokenizersBackend(tokenizer_object=backend))
    result = lmppl.evaluate(scorer, ["a b a", "b"], per="document")
    assert [row["tokens"] for row in result.rows] == [2, 0]
    assert (result.left_out_tokens, result.resolved["bos"]) == (2, "none")
    with pytest.raises(lmppl.InputError, match="scores none"):
        lmppl.evaluate(scorer, ["a"])


def test_saved_truncation_and_padding_are_ignored_and_kept():
    tokenizer = tiny.create_tokenizer(pad_token="<|endoftext|>", padding_side="left")
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=600, direction="left")
    before = tokenizer.backend_tokenizer.to_str()
    assert score_token_ids(tiny.Spy(tokenizer), tiny.TEST) == score_token_ids(tiny.Spy(), tiny.TEST)
    assert tokenizer.backend_tokenizer.to_str() == before


def test_bits_per_byte_is_null_for_lossy_tokenization():
    assert lmppl.evaluate(create_spy(NAMES[4]), ["The river"]).bits_per_byte is None  # uncased
    assert lmppl.evaluate(create_spy(NAMES[3]), ["The 猫"]).bits_per_byte is None  # an unknown token
    result = lmppl.evaluate(create_spy(NAMES[3]), ["The cat"])
    assert result.bits_per_byte == pytest.approx(-result.log_likelihood / math.log(2) / 7)


def test_a_tokenizer_written_in_python_works():
    tokenizer, text = transformers.ByT5Tokenizer(), "The café sat."
    result = lmppl.evaluate(tiny.Spy(tokenizer), [text], per="word")
    assert score_token_ids(tiny.Spy(tokenizer), text) == tokenizer.encode(text, add_special_tokens=False)
    assert (result.bytes, len(result.rows)) == (14, 3)


@pytest.mark.parametrize("name", [*NAMES, "sentencepiece-bpe"])
@given(
    st.lists(st.lists(st.sampled_from([*PIECES, "\x04"]), max_size=12).map("".join), min_size=1),
    st.booleans(),
)
def test_offsets_from_byte_lengths_match_backend_offsets(name, texts, special_tokens):
    tokenizer = create_spy(name).tokenizer
    batch = [
        TextSegment(Document(""), text, left_context=" a" * (index % 2)) for index, text in enumerate(texts)
    ]
    expected = tokenizer.encode(batch, special_tokens)
    with mock.patch.object(huggingface, "MIN_FAST_PATH_CHARS", 0):
        actual = tokenizer.encode(batch, special_tokens)
    for column in ("ids", "ends", "counts"):
        assert getattr(actual, column).tolist() == getattr(expected, column).tolist()
    assert tokenizer._preserves_bytes == (name in NAMES[:3])


WORDS = ["the", "The", "'s", "river", "1984", "12", ".", "—", "é", "猫", "<|endoftext|>", "x" * 20]
SEPARATORS = [" "] * 6 + ["", "  ", "\n", " \n", "\n ", "\t", "\u00a0", " \u3000"]


@pytest.mark.parametrize("name", NAMES[:3])
@pytest.mark.parametrize("max_cache_bytes", [300, 1 << 21])
def test_word_cache_matches_uncached_ids(name, max_cache_bytes, monkeypatch):
    monkeypatch.setattr(word_cache, "MAX_CACHE_BYTES", max_cache_bytes)
    tokenizer, cache, rng = create_spy(name).tokenizer, word_cache.WordCache(), random.Random(0)
    assert tokenizer._splits_at_spaces

    def encode_uncached(texts):
        return huggingface._concatenate_ids(
            tokenizer._special_token_backend.encode_batch_fast(texts, add_special_tokens=False)
        )

    def draw_text():
        return "".join(map(rng.choice, [SEPARATORS, WORDS, SEPARATORS] * rng.randint(0, 9)))

    for _ in range(60):
        texts = [draw_text() for _ in range(rng.randint(1, 5))] * 3
        actual = cache.encode_texts(
            list(map(str.encode, texts)), encode_uncached, tokenizer._token_byte_lengths
        )
        assert [array.tolist() for array in actual] == [array.tolist() for array in encode_uncached(texts)]
        assert len(cache._table.data) <= max_cache_bytes


def test_a_word_is_tokenized_once_across_batches_and_is_not_pickled():
    tokenizer, cache = tiny.Spy().tokenizer, word_cache.WordCache()
    encode = mock.Mock(
        side_effect=lambda texts: huggingface._concatenate_ids(tokenizer._backend.encode_batch_fast(texts))
    )
    cache.encode_texts([b"the river the sea"] * 3, encode, tokenizer._token_byte_lengths)
    cache.encode_texts([b"the sea rose"] * 3, encode, tokenizer._token_byte_lengths)
    encode.assert_called_with([" rose"])
    assert pickle.dumps(cache) == pickle.dumps(word_cache.WordCache())


def test_the_word_cache_separates_special_tokens_from_text():
    scorer, text = tiny.Spy(), "a <|endoftext|> b " * 4000
    assert [0 in score_token_ids(scorer, text, special_tokens=flag) for flag in (False, True, False)] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("name", NAMES[:3])
@given(
    pieces=st.lists(
        st.tuples(st.sampled_from(SEPARATORS), st.sampled_from(WORDS)).map("".join), min_size=2, max_size=12
    )
)
def test_a_known_boundary_changes_no_token(name, pieces):
    text, encode = "".join(pieces), partial(load_tokenizer(name).encode, add_special_tokens=False)
    offsets = [i for i in range(len(text)) if create_spy(name).tokenizer.is_known_boundary(text, i)]
    assert offsets == [match.start() for match in re.finditer("(?<=[!-~]) (?=[!-~])", text)]
    for offset in offsets:
        assert encode(text[:offset]) + encode(text[offset:]) == encode(text)
