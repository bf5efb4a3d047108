"""Under `--protocol lm-eval`, a text with a context is scored as by lm-eval's `loglikelihood`."""

import pytest
import tiny
from harness_peer import PAIRS, TOKENIZER_OPTIONS, create_hf_model, create_requests, create_tokenizer

import lmppl

SETTINGS = {"protocol": "lm-eval", "context_column": "context", "separator": "", "per": "document"}


def create_records(pairs):
    return [{"context": context, "text": text} for context, text in pairs]


@pytest.mark.parametrize("kind", TOKENIZER_OPTIONS)
def test_each_document_equals_lm_evals_loglikelihood(kind):
    model = tiny.create_model()
    pairs = PAIRS + [
        (tiny.TEST[:900] + ".", ending) for ending in (" Rain.", " The river.")
    ]  # a shared prefix
    peer = create_hf_model(model, create_tokenizer(kind), max_length=32)
    expected = [score for score, _ in peer.loglikelihood(create_requests(*pairs), disable_tqdm=True)]
    result = lmppl.evaluate(
        model, create_records(pairs), tokenizer=create_tokenizer(kind), window=32, **SETTINGS
    )
    assert [row["log_likelihood"] for row in result.rows] == pytest.approx(expected, rel=1e-5)
    # Without a context, a leading special token may be the prefix, which has no bytes.
    sizes = [
        (row["bytes"], len(text.encode()))
        for row, (context, text) in zip(result.rows, pairs, strict=True)
        if context
    ]
    assert all(actual == size for actual, size in sizes)
    assert "window of 32" in result.notes[0]


def test_a_real_model_reads_no_start_token_before_a_context():
    result = lmppl.evaluate("EleutherAI/pythia-14m", create_records([("New York", " City")]), **SETTINGS)
    assert result.log_likelihood == pytest.approx(-5.90, abs=0.01)  # from lm-eval 0.4.13


@pytest.mark.parametrize(
    ("settings", "start_ids"), [({}, []), ({"bos": "first"}, [0]), ({"start_token": "<s>"}, [1])]
)
def test_an_explicit_start_token_overrides_the_rule(settings, start_ids):
    spy, ids = tiny.Spy(), tiny.create_tokenizer().encode("The river is")
    lmppl.evaluate(spy, create_records([("The river", " is")]), **SETTINGS, **settings)
    assert spy.seen == [(start_ids + ids[:-1], ids[-1:])]


@pytest.mark.parametrize("pair", [(" ", "Rain."), ("The rive", "r"), ("The river", tiny.TEST[:400])])
def test_a_request_that_lm_eval_rejects_is_scored_completely(pair):
    result = lmppl.evaluate(tiny.Spy(), create_records([pair]), window=16, **SETTINGS)
    assert (result.bytes, result.left_out_tokens) == (len(pair[1].encode()), 0)


def test_the_rows_by_token_cover_the_text():
    records = create_records([("The rive", "r is deep."), ("Answer:\n", "Rain.")])
    rows = lmppl.evaluate(tiny.Spy(), records, **SETTINGS | {"per": "token"}).rows
    assert "".join(row["text"] for row in rows) == "r is deep.Rain."
