"""The default protocol and the presets, for any length, window and stride."""

import math
from unittest import mock

import pytest
import reference
import tiny
from hypothesis import assume, given
from hypothesis import strategies as st

import lmppl
from lmppl.tokenization import segmentation
from lmppl.windowing import chunk_stream

TOKENIZER = tiny.create_tokenizer()
SPY = tiny.Spy(TOKENIZER)
texts = st.lists(st.integers(0, 900).map(lambda n: tiny.TRAIN[n : 2 * n]), min_size=1, max_size=4).filter(
    lambda documents: max(map(len, documents)) > 12
)
shapes = st.integers(1, 90).flatmap(lambda window: st.tuples(st.just(window), st.integers(1, window)))


def record_windows(documents, chunk_bytes, **settings):
    """Return the result and the windows that the model received. A nonzero `chunk_bytes` forces many chunks."""
    SPY.seen = []
    with (
        mock.patch.multiple(
            chunk_stream, FIRST_CHUNK_BYTES=chunk_bytes or 1 << 17, MAX_CHUNK_BYTES=chunk_bytes or 1 << 20
        ),
        mock.patch.multiple(segmentation, SEGMENT_CHARS=40, MARGIN_CHARS=30),
    ):
        return lmppl.evaluate(SPY, documents, per="token", **settings), SPY.seen


@given(
    texts, shapes, st.sampled_from(["every", "first", "none"]), st.booleans(), st.sampled_from([0, 1, 150])
)
def test_every_token_is_scored_once_in_the_window_that_the_protocol_gives(
    documents, shape, bos, eos, chunk_bytes
):
    window, stride = shape
    result, windows = record_windows(documents, chunk_bytes, window=window, stride=stride, bos=bos, eos=eos)
    sequences = [[0] * (bos != "none") + TOKENIZER.encode(text) + [0] * eos for text in documents]
    window_bos_id = 0 if bos == "every" else None
    assert windows == [w for s in sequences for w in reference.iter_windows(s, window, stride, window_bos_id)]
    assert result.tokens == sum(max(0, len(sequence) - 1) for sequence in sequences)
    assert result.documents == len(documents)
    for index, text in enumerate(documents):
        rows = [row for row in result.rows if row["document"] == index]
        assert "".join(row["text"] for row in rows) == text
        assert all(text[row["start"] : row["end"]] == row["text"] for row in rows)
    if bos != "none":
        assert result.bytes == sum(len(text.encode()) for text in documents)
        assert result.words == sum(len(text.split()) for text in documents)


def iter_reference_windows(ids, length, stride, drop_tail=False, second_half=False):
    scored_end = 0
    for begin in range(0, len(ids), stride):
        window = ids[begin : begin + length]
        if drop_tail and len(window) < length:
            return
        first = max(scored_end - begin, length // 2 + 1 if second_half else 1)
        if first < len(window):
            yield window[:-1], window[first:]
        if (scored_end := begin + len(window)) == len(ids):
            return


@given(texts, shapes, st.sampled_from(["hf", "gptq", "llama.cpp"]), st.sampled_from([0, 1, 150]))
def test_chunked_presets_follow_their_descriptions(documents, shape, protocol, chunk_bytes):
    window, stride = shape[0] + 2, shape[1] if protocol == "hf" else shape[0] + 2
    text = "\n\n".join(documents)
    if protocol == "llama.cpp":
        documents, text = [text + "\n"], text
    ids = TOKENIZER.encode(text)
    expected = list(iter_reference_windows(ids, window, stride, protocol != "hf", protocol == "llama.cpp"))
    assume(expected)
    result, windows = record_windows(documents, chunk_bytes, protocol=protocol, window=window, stride=stride)
    assert windows == expected
    assert result.tokens + result.left_out_tokens == len(ids)


@given(texts, st.integers(1, 400), st.sampled_from([0, 150]))
def test_max_tokens_scores_the_first_tokens_and_counts_their_text(documents, count, chunk_bytes):
    expected_rows = record_windows(documents, chunk_bytes, window=500, stride=500)[0].rows[:count]
    result = record_windows(documents, chunk_bytes, window=500, stride=500, max_tokens=count)[0]
    assert result.rows == expected_rows
    assert result.bytes == sum(len(row["text"].encode()) for row in expected_rows)


DOCUMENTS = [*tiny.SENTENCES[:30], "A river", "", tiny.TEST]


@pytest.fixture(scope="module")
def scorer():
    return lmppl.load(tiny.create_model(), tokenizer=TOKENIZER)


def score_documents(scorer, documents, **settings):
    rows = lmppl.evaluate(scorer, documents, per="document", window=64, **settings).rows
    return [row["log_likelihood"] for row in rows]


@pytest.fixture(scope="module")
def separate_scores(scorer):
    return {text: score_documents(scorer, [text])[0] if text else 0 for text in DOCUMENTS}


@given(
    documents=st.lists(st.sampled_from(DOCUMENTS), min_size=1, max_size=30).filter(any),
    batch_tokens=st.sampled_from([1, 100, 10_000]),
)
def test_a_score_depends_on_no_batch_size_order_or_other_document(
    scorer, separate_scores, documents, batch_tokens
):
    actual = score_documents(scorer, documents, batch_tokens=batch_tokens)
    assert actual == pytest.approx([separate_scores[text] for text in documents], rel=1e-6, abs=1e-4)


def test_metrics_are_pooled_and_match_their_definitions():
    documents = ["The cat sat on the mat.", "Ещё 猫", ""]
    result = lmppl.evaluate(SPY, documents, per="document", base=2)
    nats = -sum(row["log_likelihood"] for row in result.rows)
    assert result.log_likelihood == pytest.approx(-nats)
    assert result.perplexity == pytest.approx(math.exp(nats / result.tokens))
    assert 2 ** result.cross_entropy() == pytest.approx(10 ** result.cross_entropy(10)) == result.perplexity
    assert result.cross_entropy("e") == pytest.approx(nats / result.tokens)
    assert result.bits_per_byte == pytest.approx(nats / math.log(2) / 33)
    assert result.word_perplexity == pytest.approx(math.exp(nats / 8))
    assert result.bits_per_document == pytest.approx(sum(row["bits"] for row in result.rows) / 3)
    assert (result.rows[2]["tokens"], result.rows[2]["perplexity"]) == (0, None)


def test_word_rows_add_up_to_the_total():
    text = "The  unlikeliest 猫\nsat, 12 times. "
    result = lmppl.evaluate(SPY, [text], per="word", eos=True)
    assert [row["text"] for row in result.rows] == [*text.split(), " ", "<|endoftext|>"]
    assert all(text[row["start"] : row["end"]] == row["text"] for row in result.rows[:-1])
    assert sum(row["surprisal"] for row in result.rows) == pytest.approx(-result.log_likelihood)


def test_signature_changes_with_every_setting_that_affects_the_score():
    changes = [{}, {"window": 7}, {"stride": 3}, {"bos": "first"}, {"eos": True}, {"start_token": "<s>"}]
    changes += [{"join": " "}, {"limit": 1}, {"max_tokens": 5}, {"special_tokens": True}, {"protocol": "hf"}]
    signatures = [lmppl.evaluate(SPY, tiny.SENTENCES[:2], **change).signature for change in changes]
    signatures += [lmppl.evaluate(SPY, documents).signature for documents in (["a b", "c"], ["a", " bc"])]
    assert len(set(signatures)) == len(signatures)
    assert lmppl.evaluate(SPY, tiny.SENTENCES[:2], base=2, per="word").signature == signatures[0]
