"""Against the tools themselves, and against published values."""

import json
import math

import pytest
import tiny
import torch
from harness_peer import create_hf_model, create_requests

import lmppl

SMALL = "distilbert/distilgpt2"
BERT = "distilbert/distilbert-base-uncased"
WIKITEXT = """ \n = Locks = \n \n A lock ( or " pound lock " ) is 22 @.@ 5 m long , and N boats fit ; \
it 's narrow . \n \n\
 = = Gates = = \n \n The boats ' crews turn them by 90 ° , two @-@ handed [ sic ] . \n \n = Mills = \n \n\
 It ground 1 @,@ 200 sacks ! \n \n"""


def create_harness(real, **options):
    return create_hf_model(*real(SMALL), **options)


@pytest.mark.peer
def test_lm_eval(real):
    texts = [tiny.TEST, f"{tiny.SENTENCES[0]}<|endoftext|>Rain."]
    expected = create_harness(real, max_length=128).loglikelihood_rolling(
        create_requests(*zip(texts)), disable_tqdm=True
    )
    rows = lmppl.evaluate(real(SMALL)[0], texts, protocol="lm-eval", window=128, per="document").rows
    assert [row["log_likelihood"] for row in rows] == pytest.approx(expected, rel=3e-5)


@pytest.mark.peer
def test_lm_eval_wikitext(real, tmp_path):
    task = pytest.importorskip("lm_eval.tasks.wikitext.preprocess_wikitext")
    first, second = WIKITEXT.removeprefix(" \n").split("\n = Mills")
    pages = [{"page": first}, {"page": " = Mills" + second}]
    texts = [(task.wikitext_detokenizer(page),) for page in pages]
    scores = create_harness(real).loglikelihood_rolling(create_requests(*texts), disable_tqdm=True)
    counts = [task.process_results(page, [score]) for page, score in zip(pages, scores, strict=True)]
    (tmp_path / "wiki.raw").write_text(WIKITEXT)
    rows = ["" if line.isspace() else line for line in WIKITEXT.splitlines(keepends=True)]  # as on the Hub
    for data in (tmp_path / "wiki.raw", rows):
        result = lmppl.evaluate(real(SMALL)[0], data, protocol="lm-eval-wikitext")
        assert result.log_likelihood == pytest.approx(sum(scores), rel=3e-5)
        assert result.words == sum(count["word_perplexity"][1] for count in counts)
        assert result.bytes == sum(count["bits_per_byte"][1] for count in counts)


@pytest.mark.peer
def test_lambada_and_contexts(real):
    texts = [sentence.rstrip(".") for sentence in tiny.SENTENCES[:24]]
    pairs = [(text[: text.rindex(" ")], text[text.rindex(" ") :]) for text in texts]
    scores, greedy = zip(
        *create_harness(real).loglikelihood(create_requests(*pairs), disable_tqdm=True), strict=True
    )
    result = lmppl.evaluate(real(SMALL)[0], texts, protocol="lambada")
    assert result.perplexity == pytest.approx(math.exp(-sum(scores) / 24), rel=1e-4)
    assert 0 < result.accuracy == sum(greedy) / 24
    # A prompt's trailing space goes with the token that it begins, as in lm-eval.
    records = [{"prompt": prompt + " ", "text": word[1:]} for prompt, word in pairs]
    result = lmppl.evaluate(real(SMALL)[0], records, context_column="prompt", bos="none")
    assert result.log_likelihood == pytest.approx(sum(scores), rel=3e-5)
    assert (result.measure, result.bytes) == ("conditional likelihood", sum(len(r["text"]) for r in records))


@torch.no_grad()
def test_hf_is_the_exact_mean_of_the_models_own_loss(real, tmp_path):
    model, tokenizer = real(SMALL)
    (tmp_path / "wiki.raw").write_text(WIKITEXT)
    rows = ["" if line.isspace() else line for line in WIKITEXT.splitlines(keepends=True)]
    ids = torch.tensor([tokenizer.encode("\n\n".join(rows))])
    nats, done = 0.0, 0
    for begin in range(0, ids.shape[1] - 16, 16):
        window = ids[:, begin : begin + 32]
        labels = window.clone()
        labels[:, : done - begin] = -100
        nats += model(window, labels=labels).loss.item() * (labels[:, 1:] >= 0).sum().item()
        done = begin + 32
    for data in (tmp_path / "wiki.raw", rows):
        result = lmppl.evaluate(model, data, protocol="hf", window=32, stride=16)
        assert (result.log_likelihood, result.tokens) == (pytest.approx(-nats, rel=3e-5), ids.shape[1] - 1)


@torch.no_grad()
def test_evaluate_reports_the_mean_of_perplexities(real):
    model, tokenizer = real(SMALL)
    each = [torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(text)]]) for text in tiny.SENTENCES[:3]]
    expected = sum(model(ids, labels=ids).loss.exp().item() for ids in each) / 3
    result = lmppl.evaluate(model, tiny.SENTENCES[:3], protocol="evaluate")
    assert result.mean_perplexity == pytest.approx(expected, rel=1e-4) != result.perplexity


@pytest.mark.parametrize(
    ("masking", "metric"), [("within-word", "within_word_l2r"), ("original", "original")]
)
@pytest.mark.peer
def test_minicons(real, masking, metric):
    scorer = pytest.importorskip("minicons.scorer")
    model, tokenizer = real(BERT, "AutoModelForMaskedLM")
    tokenizer.batch_encode_plus = tokenizer.__call__  # which transformers 5 dropped
    texts = ["The undersides of unremarkable bridges.", "Surveyors triangulate.", "Rain"]
    peer = scorer.MaskedLMScorer(model, tokenizer=tokenizer)
    expected = peer.sequence_score(texts, reduction=lambda scores: scores.sum().item(), PLL_metric=metric)
    result = lmppl.evaluate(BERT, texts, masking=masking, per="document")
    assert [row["log_likelihood"] for row in result.rows] == pytest.approx(expected, rel=3e-5)
    assert (result.measure, result.bits_per_byte) == ("pseudo-likelihood", None)


def read_first_lines(path, count):
    return path.read_text("utf-8").splitlines(keepends=True)[:count]


@pytest.mark.parametrize(
    ("name", "tokens", "expected"),
    [
        (SMALL, 3188, [-11955.675, -12551.304, -12533.199]),
        ("EleutherAI/pythia-70m", 3185, [-12522.188, -13143.578, -13062.085]),
        ("HuggingFaceTB/SmolLM2-135M", 3379, [-9642.544, -10218.990, -10148.274]),
    ],
)
@pytest.mark.peer
def test_default_protocol_on_wikitext(corpora, name, tokens, expected):
    scorer = lmppl.load(name, window=512, precision="exact")
    text = "".join(read_first_lines(corpora / "wikitext-2-raw/wiki.test.raw", 60))
    results = [
        lmppl.evaluate(scorer, [text], **s) for s in ({}, {"stride": 512}, {"stride": 512, "bos": "first"})
    ]
    assert [result.log_likelihood for result in results] == pytest.approx(expected, rel=3e-5)
    assert {result.tokens for result in results} == {tokens}


@pytest.mark.peer
def test_published_wikitext_articles(corpora):
    data = corpora / "wikitext-2-raw/wiki.test.raw"
    settings = {"protocol": "lm-eval-wikitext", "limit": 3, "per": "document", "precision": "exact"}
    rows = lmppl.evaluate("EleutherAI/pythia-70m", data, **settings).rows
    assert [row["log_likelihood"] for row in rows] == pytest.approx(
        [-3603.633, -19779.240, -8834.165], rel=3e-5
    )


def test_published_token_counts(corpora):
    data = corpora / "wikitext-2-raw/wiki.test.raw"
    result = lmppl.evaluate("uniform", data, tokenizer=SMALL, protocol="hf", window=1024, stride=1024)
    assert (result.tokens, result.tokens + result.left_out_tokens) == (287_363, 287_644)


@pytest.mark.peer
def test_lambada_value(corpora):
    records = map(json.loads, read_first_lines(corpora / "lambada/lambada_test.jsonl", 100))
    result = lmppl.evaluate("openai-community/gpt2", records, protocol="lambada", precision="exact")
    assert (result.perplexity, result.accuracy) == (pytest.approx(45.2201, rel=1e-4), 0.36)


@pytest.mark.peer
def test_llama_cpp_value(corpora):
    settings = {"protocol": "llama.cpp", "window": 1024, "max_tokens": 4096, "precision": "exact"}
    result = lmppl.evaluate(
        "HuggingFaceTB/SmolLM2-135M", corpora / "wikitext-2-raw/wiki.test.raw", **settings
    )
    assert (result.perplexity, result.tokens) == (pytest.approx(13.3866, rel=1e-4), 4 * 511)


@pytest.mark.peer
def test_minicons_values(corpora):
    scorer = lmppl.load(BERT, lines=True, limit=10, precision="exact")
    results = [
        lmppl.evaluate(scorer, corpora / "text/en_pud.txt", masking=m) for m in ("original", "within-word")
    ]
    assert [result.log_likelihood for result in results] == pytest.approx([-561.246, -600.494], rel=3e-5)
    assert results[0].tokens == 247


@pytest.mark.peer
def test_corrected_word_surprisal_equals_minicons(real):
    from minicons import scorer

    model, tokenizer = real("distilbert/distilgpt2")
    texts = ["The old man the boats.", "Unbelievably, ptarmigans overwinter here"]
    rows = lmppl.evaluate(model, texts, tokenizer=tokenizer, per="word", word_boundary="trailing").rows
    peer, expected = scorer.IncrementalLMScorer("distilbert/distilgpt2", "cpu"), []
    for scores in peer.token_score(texts, bos_token=True, bow_correction=True):
        for number, (token, value) in enumerate(scores[1:]):
            expected += [0.0] * (number == 0 or token.startswith(("Ġ", " ")))
            expected[-1] += value
    assert [row["log_likelihood"] for row in rows] == pytest.approx(expected, abs=2e-4)
