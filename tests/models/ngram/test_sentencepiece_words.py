"""N-gram models over SentencePiece pieces, against the sentencepiece and kenlm libraries."""

import io
import math

import pytest
import sentencepiece
import tiny

import lmppl

TEXTS = [*tiny.SENTENCES[:6], "", "The  猫猫 boat\nwaits, ﬁne.", tiny.TRAIN * 4]


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.SENTENCES), model_writer=buffer, vocab_size=300, minloglevel=2
    )
    (path := tmp_path_factory.mktemp("pieces") / "en.sp.model").write_bytes(buffer.getvalue())
    return path, sentencepiece.SentencePieceProcessor(model_proto=buffer.getvalue())


def test_pieces_as_words_give_ccnets_perplexity(pieces, tmp_path):
    kenlm = pytest.importorskip("kenlm")
    path, model = pieces
    split = [" ".join(model.encode_as_pieces(text)) for text in [*tiny.SENTENCES, "猫猫"]]
    lmppl.train("ngram:3", split, tmp_path / "3.arpa")
    peer = kenlm.Model(str(tmp_path / "3.arpa"))
    rows = lmppl.evaluate(tmp_path / "3.arpa", TEXTS, tokenizer=path, per="document").rows
    for row, text in zip(rows, TEXTS, strict=True):
        line = " ".join(model.encode_as_pieces(text))
        assert row["tokens"] == len(line.split()) + 1
        assert row["log_likelihood"] / math.log(10) == pytest.approx(
            sum(s[0] for s in peer.full_scores(line))
        )


def test_a_model_fitted_on_pieces_keeps_them(pieces, tmp_path):
    path, model = pieces
    fitted = lmppl.train("ngram:2", tiny.SENTENCES, tmp_path / "2.lmppl", tokenizer=path)
    actual, expected = (
        lmppl.evaluate(source, TEXTS, per="token").rows for source in (tmp_path / "2.lmppl", fitted)
    )
    assert [row["token_id"] for row in actual] == [token for text in TEXTS for token in model.encode(text)]
    assert [row["log_likelihood"] for row in actual] == [row["log_likelihood"] for row in expected]
    assert "".join(row["text"] for row in actual) == "".join(TEXTS)
