"""Entropy, top-k tokens and word boundaries match a full softmax."""

from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import tiny
import torch

import lmppl
from lmppl.models.neural.lm_head import chunked
from lmppl.windowing import chunk_stream

TEXTS = [*tiny.SENTENCES[:6], tiny.SENTENCES[0][:-1] + " again", "Rain"]


def compute_full_log_probs(model, text):
    ids = [0, *tiny.create_tokenizer().encode(text)]
    with torch.no_grad():
        return ids[1:], model(torch.tensor([ids])).logits[0].double().log_softmax(-1)


@pytest.mark.parametrize("tile", [(1024, 512), (7, 3)])
@pytest.mark.parametrize("paired", [False, True])
def test_entropy_and_top_k_equal_a_full_softmax(tile, paired):
    model, tokenizer = tiny.create_model(), tiny.create_tokenizer()
    texts = [TEXTS[0][:60], TEXTS[0][:30] + " again", "Rain"]  # several blocks of 7 rows, and a branch
    settings = {
        "per": "token",
        "entropy": True,
        "top_k": 5,
        "base": 2,
        "reference": tiny.create_model(seed=1) if paired else None,
    }
    with mock.patch.object(chunked, "CPU_TILE", tile):
        rows = lmppl.evaluate(model, texts, tokenizer=tokenizer, **settings).rows
    expected = torch.cat([compute_full_log_probs(model, text)[1][:-1] for text in texts])
    assert [row["entropy"] for row in rows] == pytest.approx(
        (-(expected.exp() * expected).sum(1) / np.log(2)).tolist(), abs=1e-4
    )
    for row, values, ids in zip(rows, *expected.topk(5), strict=True):
        assert [prediction["token"] for prediction in row["top_k"]] == tokenizer.convert_ids_to_tokens(ids)
        assert [prediction["log_likelihood"] for prediction in row["top_k"]] == pytest.approx(
            values.tolist(), abs=1e-4
        )


def test_the_columns_are_stored_and_printed_and_require_token_rows(cli, checkpoint, tmp_path):
    command = ["score", "--text", "Rain falls.", "-m", checkpoint, "--entropy", "--top-k", 2, "-o", tmp_path]
    assert "Add --per token" in cli(*command).err
    first, again = (cli(*command, "--per", "token", "--json").rows for _ in range(2))
    assert (first, len(first[0]["top_k"])) == (again, 2)
    assert cli(*command, "--per", "token", "--csv").status == cli(*command, "--per", "token").status == 0


def test_a_word_includes_the_probability_of_its_trailing_space():
    model, tokenizer = tiny.create_model(), tiny.create_tokenizer()
    word_start_ids = [token for piece, token in tokenizer.get_vocab().items() if piece.startswith("Ġ")]
    expected = []
    for text in TEXTS:
        ids, log_probs = compute_full_log_probs(model, text)
        boundary = log_probs[:, word_start_ids].logsumexp(1)
        word_starts = [0, *(index for index, token in enumerate(ids) if token in word_start_ids), len(ids)]
        for start, end in pairwise(word_starts):
            word_log_prob = log_probs[range(start, end), ids[start:end]].sum()
            expected.append((word_log_prob + boundary[end] - boundary[start] * bool(start)).item())
    result = lmppl.evaluate(model, [*TEXTS, ""], tokenizer=tokenizer, per="word", word_boundary="trailing")
    assert [row["log_likelihood"] for row in result.rows] == pytest.approx(expected, abs=1e-4)
    plain = lmppl.evaluate(model, TEXTS, tokenizer=tokenizer)
    assert (result.tokens, result.log_likelihood) == (plain.tokens, pytest.approx(plain.log_likelihood))


def test_a_boundary_between_two_chunks_is_moved_too(checkpoint):
    def score_words(size):
        with mock.patch.multiple(chunk_stream, FIRST_CHUNK_BYTES=size, MAX_CHUNK_BYTES=size):
            rows = lmppl.evaluate(
                checkpoint, [tiny.TRAIN * 4], per="word", word_boundary="trailing", window=16, stride=16
            ).rows
        return [row["log_likelihood"] for row in rows]

    assert score_words(1) == pytest.approx(score_words(10**7), abs=1e-3)
