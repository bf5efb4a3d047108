"""Test document truncation, token positions, intervals by context length and window sweeps."""

from unittest import mock

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import lmppl
from lmppl.tokenization import segmentation
from lmppl.windowing import chunk_stream

SCORER = tiny.Spy()
TEXTS = ["Rain", "", "日本語 café", tiny.TEST[:200], tiny.TEST[:1500], tiny.TRAIN[:2500]]


def get_token_rows(data, scorer=SCORER, **settings):
    rows = lmppl.evaluate(scorer, data, per="token", **settings).rows
    return [
        (row["document"], row["position"], row["token_id"], row["text"], row["log_likelihood"])
        for row in rows
    ]


@settings(max_examples=40)
@given(
    texts=st.lists(st.sampled_from(TEXTS), max_size=4),
    limit=st.integers(2, 12) | st.integers(2, 700),
    chunk_bytes=st.sampled_from([1, 700, 10**6]),
    protocol=st.fixed_dictionaries({"eos": st.booleans(), "bos": st.sampled_from(["every", "none"])}),
)
def test_truncation_keeps_the_first_tokens_of_each_document(texts, limit, chunk_bytes, protocol):
    texts = [*texts, "The end."]
    all_rows = get_token_rows(texts, window=16, **protocol)
    for document in range(len(texts)):
        positions = [row[1] for row in all_rows if row[0] == document]
        assert positions == list(range(len(positions)))
    with (
        mock.patch.multiple(chunk_stream, FIRST_CHUNK_BYTES=chunk_bytes, MAX_CHUNK_BYTES=chunk_bytes),
        mock.patch.object(segmentation, "SEGMENT_CHARS", 256),
    ):
        actual = get_token_rows(texts, window=16, max_document_tokens=limit, **protocol)
    assert actual == [row for row in all_rows if row[1] < limit]


def test_truncation_equals_scoring_truncated_token_ids():
    model, tokenizer = tiny.create_model(), tiny.create_tokenizer()
    scorer, texts = lmppl.load(model, tokenizer=tokenizer, window=32), [tiny.TEST, "Rain", tiny.TRAIN * 4]
    expected = lmppl.evaluate(scorer, [tokenizer.encode(text)[:100] for text in texts])
    for data in (texts, [tokenizer.encode(text) for text in texts]):
        actual = lmppl.evaluate(scorer, data, max_document_tokens=100)
        assert (actual.log_likelihood, actual.tokens, actual.bytes, actual.left_out_tokens) == (
            pytest.approx(expected.log_likelihood), expected.tokens, expected.bytes, 0,
        )  # fmt: skip


def test_the_rest_of_a_truncated_document_is_not_tokenized():
    with mock.patch.object(
        chunk_stream, "tokenize_segments", wraps=chunk_stream.tokenize_segments
    ) as tokenize:
        result = lmppl.evaluate("uniform", [tiny.TRAIN * 100] * 2, tokenizer="byte", max_document_tokens=50)
    char_count = sum(len(segment.text) for call in tokenize.call_args_list for segment in call.args[0])
    assert (result.tokens, result.documents) == (100, 2)
    assert char_count < 5 * segmentation.SEGMENT_CHARS


@pytest.mark.parametrize("settings", [{}, {"join": " ", "join_by": "file"}])
def test_the_document_after_a_truncated_stream_is_read_from_its_start(saved, settings):
    texts = [tiny.TRAIN * 9, tiny.TEST * 40]
    paths = [saved(f"{index}.txt", text) for index, text in enumerate(texts)]
    assert get_token_rows(paths, max_document_tokens=9, **settings) == get_token_rows(
        [text[:200] for text in texts], max_document_tokens=9
    )


def test_both_token_limits_apply_together():
    rows = get_token_rows([tiny.TEST] * 3, max_document_tokens=3, max_tokens=5)
    assert [row[:2] for row in rows] == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]


def test_a_context_counts_toward_position_but_not_toward_the_limit():
    context_length = len(tiny.create_tokenizer().encode("The river"))
    rows = get_token_rows(
        [{"q": "The river", "text": " runs to the sea."}], context_column="q", max_document_tokens=2
    )
    assert [row[1] for row in rows] == [context_length, context_length + 1]


@pytest.mark.parametrize("prefix", ["", "<|endoftext|>"])
def test_a_conversations_position_excludes_its_start_token(prefix):
    tokenizer = tiny.create_tokenizer(
        chat_template=prefix + "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    )
    messages = [{"role": "user", "content": "Say yes."}, {"role": "assistant", "content": "yes"}]
    rows = get_token_rows([{"messages": messages}], tiny.Spy(tokenizer))
    assert rows[0][1] == len(tokenizer.encode("Say yes.\n"))


def test_a_limit_that_truncates_nothing_keeps_the_last_words_boundary(checkpoint):
    scorer, text = lmppl.load(checkpoint, per="word", word_boundary="trailing"), "The river runs."
    expected = lmppl.evaluate(scorer, [text])
    assert lmppl.evaluate(scorer, [text], max_document_tokens=expected.tokens).rows == expected.rows


def test_word_rows_keep_a_field_named_position():
    (row,) = lmppl.evaluate(SCORER, [{"text": "Rain", "position": 7}], per="word", keep="position").rows
    assert row["position"] == 7


class NoisyScorer(lmppl.Scorer):
    """The expected loss is 4, minus a quarter for each doubling of the context. Each window adds its own offset."""

    tokenizer = lmppl.load("uniform", tokenizer="byte").tokenizer
    name, rng = "noisy", np.random.default_rng(0)

    def identity(self):
        return {}

    def log_probs(self, inputs, targets):
        losses = 4 - np.floor(np.log2(np.arange(len(inputs)) + 1))[-len(targets) :] / 4
        return -losses * self.rng.exponential(size=len(targets)) * self.rng.uniform(0.7, 1.3)


def test_intervals_by_context_cover_the_true_loss():
    rows = [
        row for _ in range(40) for row in lmppl.evaluate(NoisyScorer(), ["a" * 127] * 40, base=2).by_context
    ]
    lows, highs = np.array([row["cross_entropy_interval"] for row in rows]).T
    expected = (4 - np.log2([row["min_context"] for row in rows]) / 4) / np.log(2)
    assert 0.92 <= np.mean((lows < expected) & (expected < highs)) < 1


def test_a_context_bin_with_few_documents_and_blocks_has_no_interval():
    rows = lmppl.evaluate(NoisyScorer(), [tiny.TRAIN * 3], window=100, stride=30).by_context
    assert [row["min_context"] for row in rows if row["cross_entropy_interval"]] == [64]


def run_sweep(models, **settings):
    return lmppl.run(
        {"models": models, "data": [{"data": [tiny.TEST[:300]] * 30}], "window": [8, 32, 128]}, **settings
    )


def test_a_window_sweep_gets_paired_verdicts_and_a_curve(tmp_path):
    models = [{"model": NoisyScorer(), "name": name} for name in ("first", "second")]
    results = run_sweep(models, output=tmp_path / "out")
    assert [result.comparison and result.comparison["with"] for result in results] == [
        None, *["first window=8 stride=4"] * 2, *["first"] * 3,
    ]  # fmt: skip
    assert [result.comparison["verdict"] for result in results[1:3]] == ["better", "better"]
    assert results[5].comparison["difference"] == pytest.approx(results[5].loss - results[2].loss)
    lmppl.write_report(tmp_path / "out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Sweep: window" in page and "Difference from first window=8" in page


@pytest.mark.parametrize("protocol", ["gptq", "llama.cpp"])
def test_windows_that_score_different_tokens_get_no_verdict(protocol):
    assert [result.comparison for result in run_sweep([NoisyScorer()], protocol=protocol)] == [None] * 3
